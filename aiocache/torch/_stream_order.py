"""The order of an iterable dataset. A pass is resumed by reading up to where it was."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch.utils.data

from aiocache.datasets import ShardDataset
from aiocache.datasets._frameworks.ranks import Job, Ranks
from aiocache.datasets._frameworks.wrapping import Splitting
from aiocache.datasets._passes import EpochCounter, Tally, check_state, check_unchanged
from aiocache.torch._orders import Order

_KIND = "stream"
_DEEPEST = 4


class StreamOrder(Order):
    def __init__(self, loader: Any, ranks: Ranks) -> None:
        self._dataset, self._ranks = loader.dataset, ranks
        self._shards = shards_in(loader.dataset)
        self._drops = loader.drop_last
        self._settings = {"batch_size": loader.batch_size, "num_workers": loader.num_workers}
        self.counter = EpochCounter()
        self._is_set_here = False
        #: Added to the epochs that are set, for a caller that counts from 0 after a resume.
        self.first_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.counter.set_epoch(self.first_epoch + epoch)
        self._is_set_here = self.counter.is_manual
        self._tell_datasets()

    def _tell_datasets(self) -> None:
        """At once, as Accelerate's `skip_first_batches` goes on with the dataset alone."""
        epoch = self.counter.epoch
        for dataset in self._shards:
            dataset._follow_epoch(epoch)
        if hasattr(self._dataset, "set_epoch") and not isinstance(self._dataset, ShardDataset):
            if self._is_set_here or (epoch and not self._shards):
                self._dataset.set_epoch(epoch)

    def split_as(self, wrapper: Splitting) -> None:
        if wrapper.divides_batches and wrapper.job.ranks > 1:
            raise ValueError(
                "Each rank reads its own batches of this dataset. Pass split_batches=False, and the"
                " batch size of one rank."
            )
        self._ranks.of_framework = wrapper.job

    def _dealing(self) -> Job:
        """Among whom the loader itself deals out the batches."""
        job = self._ranks.job()
        for dataset in self._shards:
            dataset._loader.ranks.of_framework = job
        if self._shards or job.ranks == 1:
            return Job(0, 1)
        if self._ranks.given is None:
            raise ValueError(
                f"This {type(self._dataset).__name__} has no indices, and may or may not split"
                f" itself over the {job.ranks} ranks. If it does, pass world_size=1. If not, pass"
                " rank= and world_size=, and each rank reads all of it and keeps its share."
            )
        return job

    def steps(self, by_torch: Callable[[], int]) -> int:
        ranks = self._dealing().ranks
        return by_torch() // ranks if self._drops else -(-by_torch() // ranks)

    def begin(self, tally: Tally) -> None:
        self._dealing()
        for dataset in self._shards[:1] if not self._is_set_here else ():
            if (epoch := dataset._epochs.set_by_user) is not None:
                self.counter.follow(epoch)
        self.counter.begin(tally)
        self._tell_datasets()

    def delivered(self, batches: Iterator[Any]) -> Iterator[Any]:
        job, counter = self._dealing(), self.counter
        assert counter.tally is not None
        return _OwnBatches(batches, job, self._drops, counter.start, counter.tally)

    def _fixed(self) -> dict[str, Any]:
        data = [dataset._settings() for dataset in self._shards]
        return {"data": data, "world_size": self._ranks.job().ranks, **self._settings}

    def state_dict(self) -> dict[str, Any]:
        self.counter.settle()
        counter, tally = self.counter, self.counter.tally
        epoch, batches = counter.epoch, counter.start + (tally.delivered if tally else 0)
        if tally and tally.took_all:
            epoch, batches = epoch + 1, 0
        return {"kind": _KIND, "format": 1, **self._fixed(), "epoch": epoch, "batches": batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_state(state, _KIND, ("epoch", "batches"))
        if state["batches"]:
            remedy = "For a stream it must stay the same. IndexedShardDataset has no such limit."
            check_unchanged(state, self._fixed(), remedy)
        self.counter.load(state["epoch"], state["batches"])
        self._tell_datasets()


class _OwnBatches:
    """One rank's batch of each step, from step `start`. Unlike a generator it goes on after an
    error, as torch's iterators do. A batch that fails counts as a step."""

    def __init__(
        self, batches: Iterator[Any], job: Job, drops: bool, start: int, tally: Tally
    ) -> None:
        self._batches, self._drops, self._tally = batches, drops, tally
        self._rank, self._ranks = job.own_rank(), job.ranks
        self._to_skip = start
        self._step: list[Any] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while self._to_skip:
            self._to_skip -= 1
            try:
                self._next_step()
            except StopIteration:
                raise
            except Exception:
                self._tally.asked -= 1  # The state has counted this step already.
                raise
        return self._next_step()

    def _next_step(self) -> Any:
        self._step += itertools.islice(self._batches, self._ranks - len(self._step))
        step, self._step = self._step, []
        if not step or (self._drops and len(step) < self._ranks):
            raise StopIteration
        return step[self._rank % len(step)]


def shards_in(value: Any, depth: int = 0) -> list[ShardDataset]:
    """Those that a stream is, or reads from."""
    if isinstance(value, ShardDataset):
        return [value]
    if depth > _DEEPEST:
        return []
    if isinstance(value, torch.utils.data.IterableDataset):
        value = list(getattr(value, "__dict__", {}).values())
    parts = value[:1024] if isinstance(value, list | tuple) else ()
    return [found for part in parts for found in shards_in(part, depth + 1)]
