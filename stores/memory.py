"""The memory tier: a byte-bounded LRU, private to one process."""

from __future__ import annotations

import threading
from collections import OrderedDict

from aiocache.stores.records import Entry

#: Python's own cost of holding one entry, so that tiny objects count for what they take.
OVERHEAD = 512


def _cost(entry: Entry) -> int:
    return len(entry.data) + len(entry.meta) + OVERHEAD


class MemoryTier:
    """Each entry is held with its key's version, and is a miss once that has changed."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self.evictions = 0
        self.entries: OrderedDict[bytes, tuple[Entry, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes, version: int) -> Entry | None:
        held = self.entries.get(key)
        if held is None or held[1] != version:
            return None
        try:
            self.entries.move_to_end(key)
        except KeyError:
            return held[0]  # Another thread has just evicted it.
        return held[0]

    def put(self, entry: Entry, version: int) -> list[tuple[Entry, int]]:
        """Returns what had to go. An entry larger than the tier bypasses it."""
        evicted = []
        with self._lock:
            self._remove(entry.key)
            if (cost := _cost(entry)) <= self.budget:
                while self.used + cost > self.budget:
                    evicted.append(self.entries.popitem(last=False)[1])
                    self.used -= _cost(evicted[-1][0])
                self.evictions += len(evicted)
                self.entries[entry.key] = entry, version
                self.used += cost
        return evicted

    def discard(self, key: bytes) -> None:
        if key in self.entries:
            with self._lock:
                self._remove(key)

    def clear(self) -> None:
        with self._lock:
            self.entries.clear()
            self.used = 0

    def _remove(self, key: bytes) -> None:
        if held := self.entries.pop(key, None):
            self.used -= _cost(held[0])
