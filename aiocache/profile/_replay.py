"""What other cache sizes and the other policy would have made of the same reads.

A first read is no test of a cache, so rates are of the reads after it. A long trace is replayed for
a sample of its keys, in caches that are smaller in proportion.
"""

from __future__ import annotations

import collections
import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

from aiocache.stores.log import policy

POLICIES = ("lru", "epoch")
_FRACTIONS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_READS, _LEAST_OBJECTS, _MOST_READS = 200_000, 2000, 1_000_000

_ALL_READS = """
SELECT time, key FROM hits WHERE cache = :cache AND key % :step = 0
UNION ALL
SELECT time, key FROM misses WHERE cache = :cache AND key % :step = 0 AND NOT is_range
UNION ALL
SELECT time, key FROM downloads WHERE cache = :cache AND key % :step = 0 AND kind = 'range'
"""

#: A key and its object's size.
Read = tuple[int, int]


class Replay(NamedTuple):
    """Of one cache on one machine. Sizes are in bytes."""

    id: int
    machine: str
    policy: str
    #: The tier with the largest budget, which the others mostly duplicate.
    tier: str
    budget: int
    objects: int
    working_set: int
    repeat_downloads: int
    repeat_bytes: int
    #: None if nothing was read twice.
    hit_rate: float | None
    sizes: list[int]
    #: For each policy, the hit rate at each of `sizes`, among which is the budget.
    rates: dict[str, list[float]]

    def rate_at_budget(self, name: str) -> float:
        return self.rates[name][self.sizes.index(self.budget)]


def lru_hits(reads: Sequence[Read], budget: float) -> int:
    held: collections.OrderedDict[int, int] = collections.OrderedDict()
    hits, used = 0, 0
    for key, size in reads:
        if key in held:
            held.move_to_end(key)
            hits += 1
        elif size <= budget:
            held[key] = size
            used += size
            while used > budget:
                used -= held.popitem(last=False)[1]
    return hits


def epoch_hits(reads: Sequence[Read], budget: float, staging: float) -> int:
    """What comes first stays, and the rest passes through the staging area."""
    kept, passing, free = set(), [], budget - staging
    hits = 0
    for read in reads:
        key, size = read
        if key in kept:
            hits += 1
        elif size <= free:
            kept.add(key)
            free -= size
        else:
            passing.append(read)
    return hits + lru_hits(passing, staging + free)


def replays(database: sqlite3.Connection) -> list[Replay]:
    """For each cache that held anything, the largest first."""
    caches = database.execute(
        "SELECT cache, count(*), sum(bytes) FROM objects WHERE cache IN (SELECT cache FROM handles)"
        " GROUP BY cache ORDER BY 3 DESC"
    ).fetchall()
    thrift = max(1, len(caches) // 4)  # A cluster's many caches share the effort.
    return [_replay(database, cache, count, size, thrift) for cache, count, size in caches]


def _replay(
    database: sqlite3.Connection, cache: int, objects: int, working_set: int, thrift: int
) -> Replay:
    machine, name, tier, budget = _settings(database, cache)
    count, read_objects = database.execute(
        f"SELECT count(*), count(DISTINCT key) FROM ({_ALL_READS}) WHERE key IN"
        " (SELECT key FROM objects WHERE cache = :cache)",
        {"cache": cache, "step": 1},
    ).fetchone()
    repeats, repeat_bytes = database.execute(
        "SELECT count(*), total(bytes) FROM downloads WHERE cache = ? AND is_repeat", (cache,)
    ).fetchone()
    hit_rate, sizes, rates = None, [], {}
    if count > read_objects:
        hit_rate = max(0.0, 1 - repeats / (count - read_objects))
        sizes = sorted({budget, *(round(working_set * part) for part in _FRACTIONS)})
        step = max(1, min(count * thrift // _READS, objects // _LEAST_OBJECTS))
        rates = _rates(database, cache, step, sizes, working_set)
    metrics = objects, working_set, repeats, int(repeat_bytes)
    return Replay(cache, machine, name, tier, budget, *metrics, hit_rate, sizes, rates)


def _settings(database: sqlite3.Connection, cache: int) -> tuple[str, str, str, int]:
    """Those of the handle in the process that ended last among those that read."""
    machine, name, *budgets = database.execute(
        "SELECT machine, policy, disk, shared, memory FROM handles h"
        " JOIN processes p ON p.id = process WHERE cache = :cache"
        " ORDER BY process IN (SELECT process FROM waits WHERE kind != 'loop') DESC, ended DESC",
        {"cache": cache},
    ).fetchone()
    return machine, name, ("disk", "shared", "memory")[budgets.index(max(budgets))], max(budgets)


def _rates(
    database: sqlite3.Connection, cache: int, step: int, sizes: list[int], working_set: int
) -> dict[str, list[float]]:
    arguments = {"cache": cache, "step": step}
    sampled = dict(
        database.execute(
            "SELECT key, bytes FROM objects WHERE cache = :cache AND key % :step = 0", arguments
        )
    )
    rows = database.execute(f"{_ALL_READS} ORDER BY time LIMIT {_MOST_READS}", arguments)
    reads = [(key, sampled[key]) for _, key in rows if key in sampled]
    scale = sum(sampled.values()) / working_set if step > 1 and working_set else 1
    again = max(1, len(reads) - len(set(reads)))
    return {
        "lru": [lru_hits(reads, size * scale + 0.5) / again for size in sizes],
        "epoch": [
            epoch_hits(reads, size * scale + 0.5, policy.staging_share(size) * scale) / again
            for size in sizes
        ],
    }
