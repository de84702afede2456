"""Fixed-size binary records, cut into slice files."""

from aiocache.records._capture import CaptureReport, capture_streams
from aiocache.records._reader import DamageError, read_records

__all__ = ["CaptureReport", "DamageError", "capture_streams", "read_records"]
