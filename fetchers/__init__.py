"""Bytes from a source: HTTP(S), buckets, files and commands. Nothing here knows of caching."""

from aiocache.fetchers._registry import register
from aiocache.fetchers.options import HttpOptions

__all__ = ["HttpOptions", "register"]
