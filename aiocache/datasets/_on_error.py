"""`on_error`, the same for every dataset."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from aiocache._core.client import CacheBase, Client
from aiocache._sync import SyncCache
from aiocache.datasets._remote import ReadState, RemoteDataset
from aiocache.datasets._substitutes import substitutes
from aiocache.errors import FetchError, OutageError
from aiocache.fetchers.http import dead_links
from aiocache.fetchers.urls import scrub
from aiocache.stores.ipc.control_block import Count

T = TypeVar("T")
OnError = str | Callable[[Exception], object]

#: A sample is given up, and its own error raised, when trying others has taken this many seconds.
LONGEST_SEARCH = 30.0
#: A stream gives up when this many shards, or this many samples, have been skipped in a row.
MOST_SHARDS_SKIPPED, MOST_SAMPLES_SKIPPED = 20, 1000
_LOGGED = 10

log = logging.getLogger("aiocache")


class ErrorPolicy:
    """`go_on` is the word that this kind of dataset has for going on: "substitute" or "skip"."""

    def __init__(self, on_error: OnError, go_on: str, logger: logging.Logger | None = None) -> None:
        if not callable(on_error) and on_error not in ("raise", go_on):
            raise ValueError(
                f'on_error={on_error!r} is not known here. Use "raise", "{go_on}", or a function of'
                " the exception that returns True to go on."
            )
        self._on_error = on_error
        self.substitutes = go_on == "substitute" and on_error != "raise"
        self._log = logger or log
        self._passed = 0

    def passes_over(self, error: Exception, cache: CacheBase) -> bool:
        """Whether to go on without the sample. If so, it is counted and logged."""
        on_error = self._on_error
        if isinstance(error, OutageError):
            return False
        if not (on_error(error) if callable(on_error) else on_error != "raise"):
            return False
        Client.of(cache).tiers.counts[Count.bad_samples] += 1
        self._passed += 1
        if self._passed <= _LOGGED or self._passed & (self._passed - 1) == 0:
            self._log.warning(
                "Passed over a bad sample (%d so far in this process): %s: %s",
                self._passed,
                type(error).__name__,
                scrub(" ".join([str(error), *getattr(error, "__notes__", ())])),
            )
        return True

    def load(
        self,
        load: Callable[[int], T],
        index: int,
        dataset: RemoteDataset,
        others: Iterable[int] | None = None,
    ) -> T:
        """`load(index)`, or failing that a substitute from the same pass.

        `others` are the substitutes to try in place of the usual ones. It must bound itself.
        """
        if not self.substitutes:
            return load(index)
        state = dataset._read_state()
        token = dead_links.optional.set(state.shares or dataset._host_shares())
        try:
            return self._load_or_other(load, index, dataset, state, others)
        except FetchError as error:
            if not error.is_hasty:
                raise
        finally:
            dead_links.optional.reset(token)
        return load(index)  # It cannot be done without after all, so it gets every attempt.

    def _load_or_other(
        self,
        load: Callable[[int], T],
        index: int,
        dataset: RemoteDataset,
        state: ReadState,
        others: Iterable[int] | None,
    ) -> T:
        try:
            item = load(index)
            state.good.append(index)
            return item
        except Exception as error:
            if not self.passes_over(error, dataset.cache):
                raise
            first = error
        try:
            others = substitutes(dataset, index) if others is None else others
            return self._substitute(load, first, dataset.cache, others)
        finally:
            del first  # Its traceback holds this frame, and with it the failed sample's data.

    def _substitute(
        self, load: Callable[[int], T], first: Exception, cache: SyncCache, others: Iterable[int]
    ) -> T:
        tried, deadline = 0, time.monotonic() + LONGEST_SEARCH
        for other in others:
            tried += 1
            try:
                return load(other)
            except Exception as error:
                if not self.passes_over(error, cache):
                    raise
            if time.monotonic() > deadline:
                break
        first.add_note(
            f"{tried} other samples were tried in its place, and all failed too."
            if tried
            else "No substitute was tried, because this process does not know which other samples"
            " the pass uses. Use aiocache.torch.DataLoader or Lookahead, which tell it."
        )
        raise first


class Skipping:
    """`on_error` over one pass of a stream. A function that returns False ends the pass quietly."""

    def __init__(self, policy: ErrorPolicy, cache: CacheBase) -> None:
        self._policy = policy
        self._cache = cache
        self._shards = self._samples = 0
        self._good_before = 0

    def goes_on(self, error: Exception, good: int, *, is_shard: bool) -> bool:
        """`good` is how many samples the pass has given so far."""
        if good != self._good_before:
            self._good_before, self._shards, self._samples = good, 0, 0
        if not self._policy.passes_over(error, self._cache):
            if callable(self._policy._on_error) and not isinstance(error, OutageError):
                return False
            raise error
        self._shards += is_shard
        self._samples += not is_shard
        if self._shards > MOST_SHARDS_SKIPPED or self._samples > MOST_SAMPLES_SKIPPED:
            error.add_note(
                f"{self._shards} shards and {self._samples} samples failed in a row, so the error"
                " is raised in spite of on_error."
            )
            raise error
        return True
