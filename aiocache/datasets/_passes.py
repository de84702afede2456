"""Which epoch a pass over the data is, and how far it has come.

Each pass is the next epoch, until `set_epoch` is called: from then on only that changes the epoch.
A pass that delivered no more than one batch was a peek, and the next starts where it did. So a rank
that looks at a batch stays in step with the others. Under Lightning, the Trainer's epoch is taken.
"""

from __future__ import annotations

import dataclasses
import enum
import operator
import weakref
from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar

from aiocache.datasets._frameworks import callers

T = TypeVar("T")

_LAST_EPOCH = 2**31 - 1
#: More peeks in a row are a loop that takes each batch from a new iterator, and must get new ones.
_MOST_PEEKS = 3


class Moves(enum.Enum):
    """Whether a pass lets a dataset put other samples at its indices, as a label dataset can."""

    #: The sampler may pick by index, or know something of the sample at each.
    NEVER = enum.auto()
    #: The sampler goes through all indices and shuffles them, so only new samples are worth it.
    FOR_NEW_SAMPLES = enum.auto()
    ALWAYS = enum.auto()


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
    #: Whatever else its owner needs to describe a position in this pass.
    notes: Any = None
    #: Why it must not go on.
    refusal: str | None = None
    iterator: weakref.ref[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "iterator": None, "notes": None}

    @classmethod
    def of_caller(cls) -> Self:
        ahead = int(callers.find("DataLoaderAdapter", "accelerate") is not None)
        if (loader := callers.loader()) is None:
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
    def took_all(self) -> bool:
        return self.ran_out and (self.delivered == self.given or not self.is_exact)

    @property
    def is_peek(self) -> bool:
        return self.delivered <= 1 and not self.took_all

    @property
    def is_live(self) -> bool:
        """Whether more batches may yet be taken from it."""
        return (
            bool(self.given and self.iterator and self.iterator() is not None) and not self.took_all
        )


class Counted(Generic[T]):
    """An iterator that keeps a tally. A batch that failed counts once a later one is given."""

    def __init__(self, batches: Iterator[T], tally: Tally) -> None:
        self.batches, self.tally = batches, tally
        tally.iterator = weakref.ref(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        tally = self.tally
        if tally.refusal:
            raise RuntimeError(tally.refusal)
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
    def __init__(self, *, is_elastic: bool = False) -> None:
        #: Whether the order counts on every rank and run having the same samples at the indices.
        self.is_elastic = is_elastic
        #: Of the latest pass, or of the next if there has been none since they were set.
        self.epoch = self.start = 0
        self.tally: Tally | None = None
        #: Whether `set_epoch` has ever been called, and whether since the latest pass began.
        self.is_manual = self._is_set = False
        self._peeks = 0
        #: The pass before the latest, if that began while it was live.
        self._interrupted: tuple[int, int, Tally] | None = None

    def begin(self, tally: Tally) -> None:
        self.settle()
        if (last := self.tally) is not None and (last.asked or last.ran_out):
            self._interrupted = (self.epoch, self.start, last) if last.is_live else None
            self._peeks = self._peeks + 1 if last.is_peek else 0
            if not last.is_peek or self._peeks > _MOST_PEEKS:
                self.epoch, self.start = self.epoch + (not self.is_manual), 0
        if not self.is_manual and (epoch := lightning_epoch()) is not None:
            # A state that has just been loaded is ahead of a Trainer that has yet to catch up.
            if epoch > self.epoch or (epoch < self.epoch and last is not None and last.asked):
                self.epoch, self.start = epoch, 0
        self.tally, self._is_set = tally, False

    def settle(self) -> None:
        """If the latest pass was a peek in the middle of another, go back to that one."""
        if self._interrupted and (latest := self.tally) and latest.given and latest.is_peek:
            earlier = self._interrupted[2]
            if not latest.is_live and (earlier.is_live or earlier.took_all):
                (self.epoch, self.start, self.tally), self._interrupted = self._interrupted, None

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
            self.epoch, self.start, self.tally, self._interrupted = epoch, 0, None, None

    def load(self, epoch: int, start: int, *, is_at_end: bool = False) -> None:
        """A state from the end of an epoch gives way if `set_epoch` has just asked for a later."""
        if not (is_at_end and self._is_set and self.epoch > epoch):
            self.epoch, self.start, self.tally, self._interrupted = epoch, start, None, None
            self._peeks = 0


def lightning_epoch() -> int | None:
    """The epoch, if Lightning's training loop is calling."""
    trainer = callers.lightning_trainer()
    return trainer.current_epoch if trainer and trainer.training else None


def is_wrappers_count(epoch: int, set_before: int | None) -> bool:
    """Whether this call of `set_epoch` should be ignored.

    Accelerate's and Fabric's loaders make one at each `iter`, with a count of their own. It would
    undo a loaded state, and Fabric's counts peeks. But Accelerate's is right when it counts on from
    an epoch that the user set through it.
    """
    for frame in callers.frames():
        package, name = callers.package_of(frame), frame.f_code.co_name
        if package != "aiocache" and name not in ("set_epoch", "_set_sampler_epoch"):
            if name == "__iter__" and package == "accelerate":
                return set_before is None or epoch <= set_before
            return name == "__iter__" and package in callers.LIGHTNING
    return False


def check_state(state: Any, kind: str, numbers: tuple[str, ...]) -> None:
    """`numbers` name the entries that must be whole numbers from 0."""
    if not isinstance(state, dict) or (state.get("kind"), state.get("format")) != (kind, 1):
        raise ValueError(
            f"This state was not saved by this kind of loader ({kind!r}, format 1). Make the loader"
            " as it was then, with or without sampler=. If a newer aiocache saved it, upgrade"
            " aiocache-loader."
        )
    for name in numbers:
        if type(state.get(name)) is not int or state[name] < 0:
            raise ValueError(f"This state is damaged: its {name!r} is {state.get(name)!r}.")


def check_unchanged(state: dict[str, Any], present: dict[str, Any], remedy: str) -> None:
    for name, value in present.items():
        if state.get(name, value) != value:
            raise ValueError(
                f"This state was saved with {name} = {state[name]}, but now it is {value}. {remedy}"
            )
