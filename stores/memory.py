"""The memory tier: a byte-bounded LRU, private to one process."""

from __future__ import annotations

import threading
from collections import OrderedDict

from aiocache.stores.ipc.control_block import is_value, version_at
from aiocache.stores.log.records import Entry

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
        #: The keys of the user's own values, by the version word that they share.
        self._values: dict[int, set[bytes]] = {}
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
                while self.entries and self.used + cost > self.budget:
                    key, held = self.entries.popitem(last=False)
                    self._release(key, held[0])
                    evicted.append(held)
                if not self.entries:
                    self.used = 0  # Ctrl-C can leave bytes counted that have gone.
                self.evictions += len(evicted)
                self.entries[entry.key] = entry, version
                self.used += cost
                if is_value(entry.key):
                    self._values.setdefault(version_at(entry.key), set()).add(entry.key)
        return evicted

    def replaced(self, key: bytes, before: int, after: int) -> None:
        """We changed a version for `key` alone, so the values that share it are still good."""
        if not self.entries:
            return
        with self._lock:
            self._remove(key)
            for other in self._values.get(version_at(key), ()):
                held = self.entries.get(other)
                if held is not None and held[1] == before:
                    self.entries[other] = held[0], after

    def clear(self) -> None:
        with self._lock:
            self.entries.clear()
            self._values.clear()
            self.used = 0

    def _remove(self, key: bytes) -> None:
        if held := self.entries.pop(key, None):
            self._release(key, held[0])

    def _release(self, key: bytes, entry: Entry) -> None:
        self.used -= _cost(entry)
        if is_value(key):
            self._values.get(version_at(key), set()).discard(key)
