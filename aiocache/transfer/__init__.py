"""Hand batches between pipeline stages by metadata, on one machine or on Ray."""

from typing import TYPE_CHECKING, Any

from aiocache.errors import EvictedError
from aiocache.transfer._backend import QueueFullError
from aiocache.transfer._client import TransferQueueClient
from aiocache.transfer._joining import close, get_client, init
from aiocache.transfer._samplers import (
    BaseSampler,
    GRPOGroupNSampler,
    RankAwareSampler,
    SequentialSampler,
)
from aiocache.transfer.metadata import BatchMeta

if TYPE_CHECKING:
    from aiocache.transfer._dataset import StreamingDataset

__all__ = [
    "BaseSampler",
    "BatchMeta",
    "EvictedError",
    "GRPOGroupNSampler",
    "QueueFullError",
    "RankAwareSampler",
    "SequentialSampler",
    "StreamingDataset",
    "TransferQueueClient",
    "close",
    "get_client",
    "init",
]


def __getattr__(name: str) -> Any:
    """`StreamingDataset` imports torch, which the other stages of a pipeline may not want."""
    if name != "StreamingDataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from aiocache.transfer._dataset import StreamingDataset

    return StreamingDataset
