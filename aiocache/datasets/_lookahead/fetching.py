"""What one process has fetched ahead of its reads of a dataset."""

from __future__ import annotations

import collections
import math
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence

from aiocache._core.client import Client, Slot, Target, drive
from aiocache._sizes import KIB
from aiocache._sync import SyncCache
from aiocache.fetchers.http.dead_links import HostShares
from aiocache.fetchers.urls import Url, as_text
from aiocache.stores.ipc.control_block import Count

#: What an object is taken to weigh until one has been downloaded.
_SIZE_GUESS = 512 * KIB
#: Objects in the window at first. It deepens by a part of each batch, so that filling it takes
#: little CPU from the batches that the job is waiting for, or at once if the reader has to wait.
_FIRST_DEPTH, _DEEPENING = 64, 0.25


class SampleWindow:
    """URLs are expected in the order in which they will be read, so to reach one is to have passed
    all before it."""

    def __init__(self, cache: SyncCache, shares: HostShares | None) -> None:
        self.cache = cache
        self._client = client = Client.of(cache)
        self._window = client.window(client.tiers.holding_room())
        self._window.shares = shares
        self.slots: collections.OrderedDict[str, Slot] = collections.OrderedDict()
        self._current: list[Slot] = []
        self._depth = math.inf
        #: Whether what was fetched ahead may be too old by the time that it is read.
        self._ages = client.settings.revalidate_after not in (None, math.inf)
        self._lock = threading.RLock()
        weakref.finalize(self, self._window.close)

    def capacity(self, size: float | None) -> int:
        """`size` is that of an object, if it is known."""
        tiers = self._client.tiers
        self._window.budget, downloads = tiers.holding_room(), tiers.counts[Count.downloads]
        mean = downloads and tiers.counts[Count.downloaded_bytes] / downloads
        return int(min(self._depth, self._window.capacity(size or mean or _SIZE_GUESS)))

    def expect(self, urls: Iterable[Url]) -> None:
        with self._lock:
            fresh = {url: None for url in _texts(urls) if url not in self.slots}
            self.slots.update(drive(self._window.add(fresh)))

    def reach(self, urls: Iterable[Url]) -> dict[str, Slot]:
        """These are about to be read. Returns the slots of those that were expected."""
        slots = self.slots
        with self._lock:
            self.done()
            if not (reached := {url: slots[url] for url in _texts(urls) if url in slots}):
                return reached
            passed = []
            while next(iter(slots)) not in reached:
                passed.append(slots.popitem(last=False)[1])
            self._current = [slots.pop(url) for url in reached]
            self._window.least = 2 * len(reached)
            if self._depth == math.inf:
                self._depth = max(_FIRST_DEPTH, 2 * len(reached))
            elif all(slot.is_done for slot in self._current):
                self._depth += _DEEPENING * len(reached)
            else:
                self._depth = sys.maxsize
        if passed and self._window.mean <= _SIZE_GUESS:  # Another reader may want them.
            self.cache.hint([slot.target.url for slot in passed if not slot.is_done])
        self._window.release(passed)
        return reached

    def missing(self, urls: Sequence[Url]) -> list[Target]:
        """`reach`, and then `locate` without hashing again what was expected."""
        client, reached = self._client, self.reach(urls)
        if self._ages:
            return client.locate(urls)
        holds = client.tiers.holds_quick
        coming = [
            slot.target
            for slot in reached.values()
            if not (slot.stays or (slot.is_done and holds(slot.target.key, slot.target.since)))
        ]
        if len(reached) == len(urls):
            return coming
        return coming + client.locate([url for url in _texts(urls) if url not in reached])

    def arrived(self) -> dict[str, Target]:
        """By URL, those last reached that are in the shared tier and may be read as they are."""
        if self._ages:
            return {}
        return {slot.target.url: slot.target for slot in self._current if slot.stays}

    def done(self) -> None:
        """What was last reached has been read."""
        if current := self._current:
            self._current = []
            self._window.release(current)


def _texts(urls: Iterable[Url]) -> list[str]:
    """What is no URL is left for the read itself to report."""
    return [
        url if type(url) is str else as_text(url)
        for url in urls
        if type(url) is str or isinstance(url, str | os.PathLike)
    ]
