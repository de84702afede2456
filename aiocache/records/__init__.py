"""Fixed-size binary records, cut into slice files."""

from aiocache.records._reader import DamageError, read_records

__all__ = ["DamageError", "read_records"]
