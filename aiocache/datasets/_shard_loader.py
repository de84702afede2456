"""What a `ShardDataset` learns of the DataLoader that reads it, and how it makes itself known."""

from __future__ import annotations

import sys
from typing import NamedTuple

from aiocache.datasets import _callers


class Loader(NamedTuple):
    batch_size: int = 1
    #: Batches that it asks of each worker before it delivers any.
    prefetch: int = 2

    def peek(self, worker: int, workers: int, extra: int) -> int:
        """How many samples a worker is asked for when `1 + extra` batches are taken."""
        if not workers:
            return (1 + extra) * self.batch_size
        return (self.prefetch + len(range(worker, 1 + extra, workers))) * self.batch_size


def calling() -> Loader | None:
    """The DataLoader that is starting a pass. A forked worker sees it too."""
    loader = _callers.loader()
    if loader is None or not hasattr(loader, "prefetch_factor"):
        return None
    return Loader(getattr(loader, "batch_size", None) or 1, loader.prefetch_factor or 2)


def iterable_base(kind: type) -> type | None:
    """Have `kind` pass for a framework's `IterableDataset`. Call it from `__class__`.

    `isinstance` asks for that, so it is the one moment at which the framework is sure to have been
    imported without our importing it. torch's class takes a registration. Paddle's does not, and is
    returned if Paddle is asking.
    """
    if base := getattr(sys.modules.get("torch.utils.data.dataset"), "IterableDataset", None):
        base.register(kind)
    if _callers.is_called_from("paddle"):
        return sys.modules["paddle.io"].IterableDataset  # type: ignore[no-any-return]
    return None
