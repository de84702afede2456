"""The caches of a Ray cluster's nodes, filled and read with one download of each object."""

from aiocache.cluster._data import read_shards, read_urls
from aiocache.cluster._driver import ClusterReport, prefetch

__all__ = ["ClusterReport", "prefetch", "read_shards", "read_urls"]
