"""Counts over time, in equal steps, for the report's charts and Perfetto's counters."""

from __future__ import annotations

import sqlite3
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocache.profile._load import TIERS

Values = NDArray[np.float64]


class Series:
    """Each method gives amounts per second."""

    def __init__(self, database: sqlite3.Connection, seconds: float, steps: int) -> None:
        self._database = database
        self.edges = np.linspace(0, max(seconds, 1e-3), steps + 1)
        self._step = float(self.edges[1])
        self._hits = self._binned("tier, count(*), total(bytes) FROM hits", "tier")

    def _binned(self, selection: str, group: str = "NULL") -> list[Any]:
        query = f"SELECT min(max(0, cast(time / ? AS INTEGER)), ?), {selection} GROUP BY 1, {group}"
        return self._database.execute(query, (self._step, len(self.edges) - 2)).fetchall()

    def _rates(self, amounts: list[Any]) -> Values:
        values = np.zeros(len(self.edges) - 1)
        for step, amount in amounts:
            values[step] += amount
        return values / self._step

    def reads(self) -> dict[str, Values]:
        served = {t: self._rates([(r[0], r[2]) for r in self._hits if r[1] == t]) for t in TIERS}
        return {**served, "source": self._rates(self._binned("count(*) FROM misses"))}

    def read_bytes(self) -> Values:
        missed = self._binned(
            "total(bytes) FROM (SELECT time, bytes FROM misses JOIN objects USING (cache, key)"
            " WHERE NOT is_range UNION ALL SELECT time, bytes FROM downloads WHERE kind = 'range')"
        )
        return self._rates([(row[0], row[3]) for row in self._hits] + missed)

    def downloaded_bytes(self) -> Values:
        return self._rates(self._binned("total(bytes) FROM arrivals"))

    def moved_bytes(self, kind: str) -> Values:
        return self._rates(self._binned(f"total(bytes) FROM moves WHERE kind = '{kind}'"))


def process_names(database: sqlite3.Connection) -> dict[int, str]:
    rows = database.execute("SELECT id, pid, machine, name, rank FROM processes").fetchall()
    several = len({row[2] for row in rows if row[2]}) > 1
    return {
        id: " ".join(filter(None, [machine * several, rank and f"rank {rank}", name, f"({pid})"]))
        for id, pid, machine, name, rank in rows
    }
