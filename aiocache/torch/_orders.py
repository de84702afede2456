"""What decides a loader's batches, and knows how far they have come."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import Any

from aiocache.datasets import ElasticSampler, Lookahead
from aiocache.datasets._frameworks.wrapping import Splitting
from aiocache.datasets._passes import EpochCounter, Tally


class Order(abc.ABC):
    counter: EpochCounter

    def set_epoch(self, epoch: int) -> None:
        self.counter.set_epoch(epoch)

    @abc.abstractmethod
    def split_as(self, wrapper: Splitting) -> Any:
        """Do the splitting that Accelerate would have done. Returns the batch sampler that shows
        this to others, if it takes a new one."""

    @abc.abstractmethod
    def steps(self, by_torch: Callable[[], int]) -> int:
        """In a whole epoch."""

    def steps_done(self) -> int | None:
        """How many of those a loaded state leaves out, if that may differ from what was taken."""
        return None

    def real_in_last_step(self, size: int) -> int:
        """The last global batch's samples if padding follows them, or 0. A full one has `size`."""
        return 0

    @abc.abstractmethod
    def begin(self, tally: Tally) -> Iterator[list[Any]] | None:
        """Start a pass. Returns its batches of indices, if the dataset has indices."""

    def delivered(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Which of the batches that torch makes are for the training loop."""
        return batches

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class ElasticOrder(Order):
    def __init__(self, lookahead: Lookahead) -> None:
        self._lookahead = lookahead
        self._sampler: ElasticSampler = lookahead.batch_sampler
        self.counter = self._sampler._counter

    def split_as(self, wrapper: Splitting) -> None:
        self._sampler._split_as(wrapper)

    def steps(self, by_torch: Callable[[], int]) -> int:
        return len(self._sampler)

    def steps_done(self) -> int | None:
        start = self.counter.start
        return len(self._sampler) - self._sampler._steps_from(start) if start else None

    def real_in_last_step(self, size: int) -> int:
        left = len(self._sampler._dataset) - self.counter.start
        return left % size if self._sampler._split().remainder == "pad last" else 0

    def begin(self, tally: Tally) -> Iterator[list[Any]]:
        return (batch for batch, _ in self._lookahead._ahead_of(self._sampler._begin(tally)))

    def state_dict(self) -> dict[str, Any]:
        return self._sampler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sampler.load_state_dict(state)
