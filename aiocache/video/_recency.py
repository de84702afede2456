"""Exact LRU order over stamps that other processes refresh without a lock."""

from __future__ import annotations

import numpy as np

from aiocache.video._catalog import LIVE, STAMP, STATE, Catalog


class Oldest:
    """Gives the least recently used row of one kind, in constant amortised time.

    It sorts out the oldest rows now and then. Stamps only rise, so the first of them whose stamp is
    still the same is the oldest of all. The list is private, and a kill leaves nothing to repair.
    """

    def __init__(self, catalog: Catalog, kind: int) -> None:
        self._catalog = catalog
        self._kind = kind
        self._waiting: list[tuple[int, int]] = []

    def take(self) -> int:
        """0 if there is none. The caller holds the writers' lock."""
        words, waiting = self._catalog.words, self._waiting
        while waiting:
            row, stamp = waiting.pop()
            if words[row + STAMP] == stamp and min(words[row + STATE], LIVE) == self._kind:
                return row
        self._waiting = self._sort_out()
        return self._waiting.pop()[0] if self._waiting else 0

    def _sort_out(self) -> list[tuple[int, int]]:
        table = self._catalog.table()
        chosen = np.minimum(table[:, STATE], LIVE) == self._kind
        rows, stamps = self._catalog.rows(chosen), table[chosen, STAMP]
        count = max(256, len(table) // 16)
        if count < len(rows):
            oldest = np.argpartition(stamps, count)[:count]
            rows, stamps = rows[oldest], stamps[oldest]
        order = np.argsort(stamps)[::-1]
        return list(zip(rows[order].tolist(), stamps[order].tolist(), strict=True))
