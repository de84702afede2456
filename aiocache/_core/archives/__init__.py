"""Members of zip archives, as a source whose own bytes come through the cache."""
