"""What one process has fetched ahead of its reads of a dataset."""

from __future__ import annotations

import collections
import os
import threading
import weakref
from collections.abc import Iterable

from aiocache._core import seam
from aiocache._core.keys import Target, Url, as_text
from aiocache._core.schedule import lookup
from aiocache._core.window import Slot, Window
from aiocache._sizes import KIB
from aiocache._sync import SyncCache

#: What an object is taken to weigh until one has been downloaded.
_SIZE_GUESS = 512 * KIB


class SampleWindow:
    """URLs are expected in the order in which they will be read, so to reach one is to have passed
    all before it."""

    def __init__(self, cache: SyncCache) -> None:
        self.cache = cache
        operations = seam.operations(cache)
        self._handle = operations.handle
        self._window = Window(operations.runner, seam.holding_room(cache))
        self.slots: collections.OrderedDict[str, Slot] = collections.OrderedDict()
        self._current: list[Slot] = []
        self._lock = threading.RLock()
        weakref.finalize(self, self._window.close)

    def capacity(self, size: float | None) -> int:
        """`size` is that of an object, if it is known."""
        self._window.budget = seam.holding_room(self.cache)
        return self._window.capacity(size or seam.mean_download(self.cache) or _SIZE_GUESS)

    def expect(self, urls: Iterable[Url]) -> None:
        handle, window = self._handle, self._window
        with self._lock:
            fresh = {url: None for url in _texts(urls) if url not in self.slots}
            targets = lookup.to_fetch(handle.attach(), handle.keys, fresh)
            self.slots.update(added := {each.url: Slot(window, each) for each in targets})
            window.extend(list(added.values()))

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
        if passed and self._window.mean <= _SIZE_GUESS:  # Another reader may want them.
            self.cache.hint([slot.target.url for slot in passed if not slot.is_done])
        self._window.release(passed)
        return reached

    def missing(self, urls: list[Url]) -> list[Target]:
        """`reach`, and then `lookup.unfound` without hashing again what was expected."""
        tiers, keys, reached = self._handle.attach(), self._handle.keys, self.reach(urls)
        if keys.always_since is None:
            return lookup.unfound(tiers, keys, urls)
        holds = tiers.holds_quick
        coming = [s.target for s in reached.values() if not (s.is_done and holds(s.target.key))]
        return coming + lookup.unfound(tiers, keys, [u for u in _texts(urls) if u not in reached])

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
