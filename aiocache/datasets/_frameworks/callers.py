"""Finding out what has wrapped a dataset or a sampler, by looking at who is calling it.

Frameworks wrap what they are given and do not tell it: Accelerate splits a sampler again, a
`Subset` hides half of a dataset, a DataLoader draws batches that nobody will use. The call stack is
the one place where that shows, and reading it changes nothing in the user's process. It is done
once a pass, or after a failure. No framework is imported here.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def frames() -> Iterator[FrameType]:
    """From the caller outwards. A forked worker also has those of its parent."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def self_of(frame: FrameType) -> Any:
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def is_a(value: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def find(name: str, *packages: str) -> Any:
    """The nearest caller of the class `name` whose running method is in one of `packages`."""
    for frame in frames():
        if package_of(frame) in packages and is_a(caller := self_of(frame), name):
            return caller
    return None


def outside() -> FrameType:
    """The nearest caller that is not ours."""
    frame = sys._getframe(1)
    while frame.f_back is not None and package_of(frame) == "aiocache":
        frame = frame.f_back
    return frame


def is_called_from(package: str) -> bool:
    """Whether it is that package's code which has called ours."""
    return package_of(outside()) == package


def loader() -> Any:
    """The DataLoader whose own method is calling."""
    return find("DataLoader", "torch", "torchdata", "paddle")


def lightning_trainer() -> Any:
    """The Trainer, if one of its loops is calling."""
    return getattr(find("_Loop", *LIGHTNING), "trainer", None)


def is_lightning_fitting_a_stateful_loader() -> bool:
    """Whether Lightning is calling through torchdata's loader, as the one that it trains on."""
    return is_a(loader(), "StatefulDataLoader") and is_a(find("_Loop", *LIGHTNING), "_FitLoop")


def is_overfitting() -> bool:
    """Whether Lightning wants the same few batches in every epoch."""
    return bool(getattr(lightning_trainer(), "overfit_batches", 0))


def being_rebuilt(kind: type[T]) -> T | None:
    """Lightning makes a batch sampler anew as `cls(sampler, batch_size=, drop_last=)`. Called from
    such a constructor, this gives the one that is being replaced."""
    if package_of(frame := outside()) not in LIGHTNING:
        return None
    return next((each for each in frame.f_locals.values() if isinstance(each, kind)), None)


def reading_datasets() -> Iterator[Any]:
    """The datasets that a sample is being read through, from the innermost outwards."""
    for frame in frames():
        if frame.f_code.co_name in ("__getitem__", "__getitems__"):
            if (dataset := self_of(frame)) is not None:
                yield dataset
