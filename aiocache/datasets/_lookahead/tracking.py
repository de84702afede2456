"""Wrapping a subclass's `__getitem__`, so that a worker learns how far it has come.

Paddle's loader and ConcatDataset ask for one sample at a time, so nothing else would tell it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any


class _Reading(threading.local):
    #: The dataset that this thread is inside. What it reads of itself is not the sampler's order.
    dataset: object = None
    #: The indices of that dataset's batch, if it was given one.
    batch: Sequence[Any] = ()
    #: Whether an outer dataset says what is to be fetched ahead.
    is_led = False
    #: If an outer dataset wants to know: the datasets and indices that are read.
    asked: list[tuple[object, Any]] | None = None

    def __reduce__(self) -> str:
        """cloudpickle sends a script's classes by value, with the globals of their methods."""
        return "reading"


reading = _Reading()


def track(cls: Any) -> None:
    """Have `cls` call `_reached` before each sample, and resolve its methods as it did."""
    if "__getitem__" in vars(cls):
        cls.__getitem__ = _tracking(cls.__getitem__)
    elif not hasattr(cls.__getitem__, "_tracks"):

        def __getitem__(self: Any, *args: Any, **kwargs: Any) -> Any:
            return super(cls, self).__getitem__(*args, **kwargs)

        cls.__getitem__ = _tracking(__getitem__)


def _tracking(getitem: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(getitem)
    def __getitem__(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer: Any = reading.dataset
        if outer is self:
            try:
                if len(args) == 1 and not kwargs:  # Each sample of a batch: unpacking would show.
                    return getitem(self, args[0])
                return getitem(self, *args, **kwargs)
            except Exception as error:
                if not (args and self._is_mended(error, args[0])):
                    raise
            return getitem(self, *args, **kwargs)
        if args:
            self._reached(args[:1])
            if reading.asked is not None:
                reading.asked.append((self, args[0]))
        outer_batch, reading.dataset, reading.batch = reading.batch, self, ()
        try:
            return __getitem__(self, *args, **kwargs)
        finally:
            reading.dataset, reading.batch = outer, outer_batch

    vars(__getitem__)["_tracks"] = True
    return __getitem__
