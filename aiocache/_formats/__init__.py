"""Reading what users store: tar, compression, text and brace patterns. No network and no cache."""
