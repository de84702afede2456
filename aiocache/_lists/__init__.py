"""Lists of URLs and label files, read as people save them."""
