"""Hand batches between pipeline stages by metadata, on one machine or on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from aiocache.errors import EvictedError
from aiocache.transfer._backend import QueueFullError
from aiocache.transfer._checkpoints import load_checkpoint, save_checkpoint
from aiocache.transfer._client import TransferQueueClient
from aiocache.transfer._joining import close, get_client, get_metrics_endpoint, init
from aiocache.transfer._key_value import (
    async_kv_batch_get,
    async_kv_batch_get_by_meta,
    async_kv_batch_put,
    async_kv_clear,
    async_kv_list,
    async_kv_put,
    kv_batch_get,
    kv_batch_get_by_meta,
    kv_batch_put,
    kv_clear,
    kv_list,
    kv_put,
)
from aiocache.transfer._keyed_meta import KVBatchMeta
from aiocache.transfer._ledger.terms import StorageKeyNotFoundError
from aiocache.transfer._samplers import (
    BaseSampler,
    GRPOGroupNSampler,
    RankAwareSampler,
    SeqlenBalancedSampler,
    SequentialSampler,
)
from aiocache.transfer.metadata import BatchMeta

if TYPE_CHECKING:
    from aiocache.transfer._dataset import StreamingDataset
    from aiocache.transfer._loader import StreamingDataLoader

__all__ = [
    "BaseSampler",
    "BatchMeta",
    "EvictedError",
    "GRPOGroupNSampler",
    "KVBatchMeta",
    "QueueFullError",
    "RankAwareSampler",
    "SeqlenBalancedSampler",
    "SequentialSampler",
    "StorageKeyNotFoundError",
    "StreamingDataLoader",
    "StreamingDataset",
    "TransferQueueClient",
    "async_kv_batch_get",
    "async_kv_batch_get_by_meta",
    "async_kv_batch_put",
    "async_kv_clear",
    "async_kv_list",
    "async_kv_put",
    "close",
    "get_client",
    "get_metrics_endpoint",
    "init",
    "kv_batch_get",
    "kv_batch_get_by_meta",
    "kv_batch_put",
    "kv_clear",
    "kv_list",
    "kv_put",
    "load_checkpoint",
    "save_checkpoint",
]


def __getattr__(name: str) -> Any:
    """These import torch, which the other stages of a pipeline may not want."""
    modules = {"StreamingDataset": "_dataset", "StreamingDataLoader": "_loader"}
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{modules[name]}"), name)
