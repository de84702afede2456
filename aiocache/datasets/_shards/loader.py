"""What a `ShardDataset` learns of the DataLoader that reads it, and how it makes itself known."""

from __future__ import annotations

import os
import sys
from typing import Any

from aiocache.datasets._frameworks import callers, wrapping
from aiocache.datasets._frameworks.ranks import Ranks, this_worker
from aiocache.datasets._passes import lightning_epoch


class Loader:
    """It is kept with the dataset, since a spawned or persistent worker cannot see for itself."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.batch_size = 1
        #: Batches that it asks of each worker before it delivers any, and that its wrapper holds.
        self._prefetch, self._held = 2, 0
        #: Whether Accelerate has rank 0 read for all, and whether this is one of the other ranks.
        self.reads_for_all = self.is_idle = False
        #: Whether it is our DataLoader, which says the epochs itself.
        self.is_ours = False
        self._epoch: int | None = None
        self._pid = os.getpid()

    def notice_accelerate(self, dataset: Any) -> None:
        is_whole = self.ranks.given is not None and self.ranks.given.ranks == 1
        if not is_whole and (job := wrapping.notice_accelerate_stream(dataset)):
            self.ranks.of_framework = job
        if (wrapper := callers.find("DataLoaderAdapter", "accelerate")) is not None:
            self._held, self.reads_for_all = 1, callers.is_a(wrapper, "DataLoaderDispatcher")
            self.is_idle = self.reads_for_all and wrapper.state.process_index > 0

    def notice_pass(self, dataset: Any) -> None:
        """A forked worker sees its parent's callers, but as they were at its first pass."""
        self.notice_accelerate(dataset)
        if hasattr(loader := callers.loader(), "prefetch_factor"):
            self.batch_size = getattr(loader, "batch_size", None) or 1
            self._prefetch = loader.prefetch_factor or 2
        if this_worker() is None:
            self._epoch = lightning_epoch()
        elif self._pid != os.getpid() and (epoch := lightning_epoch()) is not None:
            self._epoch = epoch
        self._pid = os.getpid()

    def take_epoch(self) -> int | None:
        """Lightning's, for the pass that is beginning, if it is known."""
        epoch, self._epoch = self._epoch, None
        return None if self.is_ours else epoch

    def peek(self, worker: int, workers: int) -> int:
        """How many samples a worker is asked for when the user takes one batch."""
        taken = 1 + self._held
        batches = self._prefetch + len(range(worker, taken, workers)) if workers else taken
        return batches * self.batch_size


def iterable_base(kind: type) -> type | None:
    """Have `kind` pass for a framework's `IterableDataset`. Call it from `__class__`.

    `isinstance` asks for that, so it is the one moment at which the framework is sure to have been
    imported without our importing it. torch's class takes a registration. Paddle's does not, and is
    returned if Paddle is asking.
    """
    if base := getattr(sys.modules.get("torch.utils.data.dataset"), "IterableDataset", None):
        base.register(kind)
    if callers.is_called_from("paddle"):
        return sys.modules["paddle.io"].IterableDataset  # type: ignore[no-any-return]
    return None
