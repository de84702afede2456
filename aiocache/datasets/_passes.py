"""Which epoch a pass over the data is, and how far it has come.

Each pass is the next epoch, until `set_epoch` is called: from then on only that changes the epoch.
A pass that delivered no more than one batch was a peek, and the next starts where it did. So a rank
that looks at a batch stays in step with the others.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

from aiocache.datasets import _callers

T = TypeVar("T")

_LAST_EPOCH = 2**31 - 1


@dataclasses.dataclass
class Tally:
    """The batches of one pass.

    A loader fills its queues with `ahead` batches, and then asks for another each time it delivers
    one, even after the last. So those asked for tell how many were delivered.
    """

    ahead: int = 0
    #: False if a thread fills the queues, so that `ahead` is only a bound.
    is_exact: bool = True
    asked: int = 0
    given: int = 0
    ran_out: bool = False

    @classmethod
    def of_caller(cls) -> Self:
        ahead = int(_callers.find("DataLoaderAdapter", "accelerate") is not None)
        if (loader := _callers.loader()) is None:
            return cls(ahead)
        if loader.num_workers or not hasattr(loader, "places"):
            return cls(ahead + loader.num_workers * (loader.prefetch_factor or 0))
        # Paddle without workers: its thread's queue, its reader's buffer, and one in each's hand.
        return cls(loader.prefetch_factor + getattr(loader, "reader_buffer_size", 2) + 2, False)

    @property
    def delivered(self) -> int:
        return min(self.given, max(0, self.asked - self.ahead))

    @property
    def is_finished(self) -> bool:
        """Whether the training loop has been told that the epoch is over."""
        return self.ran_out and not self.ahead

    @property
    def is_peek(self) -> bool:
        took_all = self.ran_out and (self.delivered == self.given or not self.is_exact)
        return self.delivered <= 1 and not took_all


class Counted(Generic[T]):
    """An iterator that keeps a tally. A batch that failed counts once a later one is given."""

    def __init__(self, batches: Iterator[T], tally: Tally) -> None:
        self.batches, self.tally = batches, tally

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        tally = self.tally
        tally.asked += 1
        try:
            batch = next(self.batches)
        except StopIteration:
            tally.ran_out = True
            raise
        tally.given = tally.asked
        return batch

    def close(self) -> None:
        getattr(self.batches, "close", int)()


class EpochCounter:
    def __init__(self) -> None:
        #: Of the latest pass, or of the next if there has been none since they were set.
        self.epoch = self.start = 0
        self.tally: Tally | None = None
        #: Whether `set_epoch` has ever been called, and whether since the latest pass began.
        self.is_manual = self._is_set = False

    def begin(self, tally: Tally) -> None:
        if self.tally is not None and not self.tally.is_peek:
            self.epoch, self.start = self.epoch + (not self.is_manual), 0
        self.tally, self._is_set = tally, False

    def set_epoch(self, epoch: int) -> None:
        if not 0 <= (epoch := operator.index(epoch)) <= _LAST_EPOCH:
            raise ValueError(f"The epoch {epoch} is not from 0 to {_LAST_EPOCH:,}.")
        if not is_wrappers_count(epoch, self.epoch if self.is_manual else None):
            self._is_set = True
            self.follow(epoch)

    def follow(self, epoch: int) -> None:
        """Somebody else counts the epochs."""
        self.is_manual = True
        if epoch != self.epoch:
            self.epoch, self.start, self.tally = epoch, 0, None

    def load(self, epoch: int, start: int, *, is_at_end: bool = False) -> None:
        """A state from the end of an epoch gives way if `set_epoch` has just asked for a later."""
        if not (is_at_end and self._is_set and self.epoch > epoch):
            self.epoch, self.start, self.tally = epoch, start, None


def is_wrappers_count(epoch: int, set_before: int | None) -> bool:
    """Whether this call of `set_epoch` should be ignored.

    Accelerate's and Fabric's loaders make one at each `iter`, with a count of their own. It would
    undo a loaded state, and Fabric's counts peeks. But Accelerate's is right when it counts on from
    an epoch that the user set through it.
    """
    for frame in _callers.frames():
        package, name = _callers.package_of(frame), frame.f_code.co_name
        if package != "aiocache" and name not in ("set_epoch", "_set_sampler_epoch"):
            if name == "__iter__" and package == "accelerate":
                return set_before is None or epoch <= set_before
            return name == "__iter__" and package in _callers.LIGHTNING
    return False


def check_state(state: Any, kind: str, numbers: tuple[str, ...]) -> None:
    """`numbers` name the entries that must be whole numbers from 0."""
    if not isinstance(state, dict) or (state.get("kind"), state.get("format")) != (kind, 1):
        raise ValueError(
            f"This is not a state of the kind {kind!r} in format 1. Load it into the same kind of"
            " loader as saved it. If a newer aiocache did, upgrade aiocache-loader."
        )
    for name in numbers:
        if type(state.get(name)) is not int or state[name] < 0:
            raise ValueError(f"This state is damaged: its {name!r} is {state.get(name)!r}.")
