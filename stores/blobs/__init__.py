"""Objects too large for a segment, each in a file of its own."""
