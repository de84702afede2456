"""Datasets that read through the cache. They work with PyTorch's DataLoader, and need no torch."""

from aiocache.datasets._lookahead import Lookahead
from aiocache.datasets._remote import RemoteDataset
from aiocache.datasets._urls import UrlDataset

__all__ = ["Lookahead", "RemoteDataset", "UrlDataset"]
