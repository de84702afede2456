"""`on_error`, the same for every dataset."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from aiocache._sync import SyncCache
from aiocache.fetchers.urls import scrub
from aiocache.stores.machine import Count

T = TypeVar("T")
OnError = str | Callable[[Exception], object]

#: A sample is given up, and its own error raised, when this many others have failed in its place
#: or when trying them has taken this many seconds.
MOST_SUBSTITUTES, LONGEST_SEARCH = 20, 30.0
_LOGGED = 10

log = logging.getLogger("aiocache")


class ErrorPolicy:
    """`go_on` is the word that this kind of dataset has for going on: "substitute" or "skip"."""

    def __init__(self, on_error: OnError, go_on: str) -> None:
        if not callable(on_error) and on_error not in ("raise", go_on):
            raise ValueError(
                f'on_error={on_error!r} is not known here. Use "raise", "{go_on}", or a function of'
                " the exception that returns True to go on."
            )
        self._on_error = on_error
        self._passed = 0

    def passes_over(self, error: Exception, cache: SyncCache) -> bool:
        """Whether to go on without the sample. If so, it is counted and logged."""
        on_error = self._on_error
        if not (on_error(error) if callable(on_error) else on_error != "raise"):
            return False
        cache._handle.attach().counts[Count.bad_samples] += 1
        self._passed += 1
        if self._passed <= _LOGGED or self._passed & (self._passed - 1) == 0:
            log.warning(
                "Passed over a bad sample (%d so far in this process): %s: %s",
                self._passed,
                type(error).__name__,
                scrub(str(error)),
            )
        return True

    def load(self, load: Callable[[int], T], index: int, length: int, cache: SyncCache) -> T:
        """`load(index)`, or failing that a substitute that depends on the index alone."""
        try:
            return load(index)
        except Exception as error:
            if not self.passes_over(error, cache):
                raise
            first = error
        tried, deadline = 0, time.monotonic() + LONGEST_SEARCH
        for other in substitutes(index, length):
            tried += 1
            try:
                return load(other)
            except Exception as error:
                if not self.passes_over(error, cache):
                    raise
            if time.monotonic() > deadline:
                break
        first.add_note(f"{tried} other samples were tried in its place, and all failed too.")
        raise first


def substitutes(index: int, length: int) -> list[int]:
    """Distinct other indices, spread over the dataset since bad samples often lie together."""
    chosen = {index: None}
    draw = 0
    while len(chosen) < min(length, MOST_SUBSTITUTES + 1):
        chosen[xxh3_64_intdigest(b"%d" % index, draw) % length] = None
        draw += 1
    return list(chosen)[1:]
