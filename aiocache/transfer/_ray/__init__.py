"""The back end for a Ray cluster."""
