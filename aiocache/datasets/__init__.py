"""Datasets that read through the cache. They work with PyTorch's DataLoader, and need no torch."""

from aiocache.datasets._cached.dataset import Cached
from aiocache.datasets._elastic import ElasticSampler
from aiocache.datasets._folders import FolderDataset
from aiocache.datasets._labels.dataset import LabelFileDataset
from aiocache.datasets._lookahead.sampler import Lookahead
from aiocache.datasets._mix import Mix
from aiocache.datasets._remote import RemoteDataset
from aiocache.datasets._shards.indexed import IndexedShardDataset
from aiocache.datasets._shards.samples import aiter_samples, iter_samples
from aiocache.datasets._shards.streaming import ShardDataset
from aiocache.datasets._tables.dataset import TableDataset
from aiocache.datasets._urls import UrlDataset, list_urls
from aiocache.fetchers.http.pool import preload

__all__ = [
    "Cached",
    "ElasticSampler",
    "FolderDataset",
    "IndexedShardDataset",
    "LabelFileDataset",
    "Lookahead",
    "Mix",
    "RemoteDataset",
    "ShardDataset",
    "TableDataset",
    "UrlDataset",
    "aiter_samples",
    "iter_samples",
    "list_urls",
]

# Forked workers then inherit what each would import at its first request or retry, in every epoch.
preload()
