"""`Cached`: samples decoded once per machine."""
