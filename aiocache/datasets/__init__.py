"""Datasets that read through the cache. They work with PyTorch's DataLoader, and need no torch."""

import importlib
from typing import Any

_HOMES = {
    "IndexedShardDataset": "_indexed",
    "LabelFileDataset": "_labels",
    "Lookahead": "_lookahead",
    "RemoteDataset": "_remote",
    "ShardDataset": "_shards",
    "UrlDataset": "_urls",
    "aiter_samples": "_samples",
    "iter_samples": "_samples",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
