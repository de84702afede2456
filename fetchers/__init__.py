"""Bytes from a source: HTTP(S), buckets, files and commands. Nothing here knows of caching."""

from aiocache.fetchers.options import HttpOptions
from aiocache.fetchers.registry import register

__all__ = ["HttpOptions", "register"]
