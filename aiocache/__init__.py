"""Asyncio I/O for training data: URLs through memory, shared memory and disk."""

from aiocache._cache import Cache
from aiocache._core.prefetching import PrefetchReport
from aiocache._core.references import Ref
from aiocache._sync import SyncCache
from aiocache.errors import (
    CacheError,
    CacheWarning,
    CorruptDataError,
    EvictedError,
    FetchError,
    FormatError,
    NotFoundError,
    OutageError,
)
from aiocache.fetchers.options import HttpOptions
from aiocache.stores.upkeep import Stats, TierStats, VerifyReport

__version__ = "2.0.0"

__all__ = [
    "Cache",
    "CacheError",
    "CacheWarning",
    "CorruptDataError",
    "EvictedError",
    "FetchError",
    "FormatError",
    "HttpOptions",
    "NotFoundError",
    "OutageError",
    "PrefetchReport",
    "Ref",
    "Stats",
    "SyncCache",
    "TierStats",
    "VerifyReport",
]
