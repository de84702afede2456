"""The back end for one machine."""
