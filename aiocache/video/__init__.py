"""Random frames of videos: a shared store of groups of pictures, and a reader that fills it."""

from aiocache.video._catalog import GopRef
from aiocache.video._reader import VideoReader
from aiocache.video._store import SharedGopStore

__all__ = ["GopRef", "SharedGopStore", "VideoReader"]
