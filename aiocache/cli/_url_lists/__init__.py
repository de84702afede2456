"""Lists of URLs, read as people save them."""
