"""PyTorch's DataLoader, with look-ahead, the split over ranks and exact resume."""

from aiocache.torch._loader import DataLoader

__all__ = ["DataLoader"]
