"""Rows as bytes and back. Nothing is pickled."""
