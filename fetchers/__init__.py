"""Bytes from a source: HTTP(S), local files and commands. Nothing here knows of caching."""

from aiocache.fetchers.options import HttpOptions

__all__ = ["HttpOptions"]
