"""The figures of a profile, from its tables. Times are in seconds."""

from __future__ import annotations

import collections
import itertools
import sqlite3
from typing import Any, NamedTuple

import numpy as np

from aiocache.profile._causes import CAUSES
from aiocache.profile._hosts import Host, hosts
from aiocache.profile._load import TIERS
from aiocache.profile._replay import Replay, replays
from aiocache.profile._spans import accrued, apart, as_array


class Reader(NamedTuple):
    """A thread that reads through a cache, and the span in which it did."""

    process: int
    thread: int
    began: float
    ended: float


class Waiting(NamedTuple):
    #: "loop" if `watch` timed the training loop, else "readers". Both are summed over processes.
    who: str
    how_many: int
    seconds: float
    out_of: float
    #: Seconds by cause, the largest first.
    causes: dict[str, float]

    @property
    def share(self) -> float:
        return self.seconds / self.out_of if self.out_of else 0.0


class Facts(NamedTuple):
    began: float
    seconds: float
    events: int
    #: How many processes ended in each way.
    endings: dict[str, int]
    #: How many jobs, one after the other, wrote to the folder.
    runs: int
    #: The ways in which processes read ahead by themselves: "stream", "shards".
    ahead: set[str]
    damage: list[str]
    waiting: Waiting
    #: By the tier that served them, and "source" for misses.
    reads: dict[str, int]
    downloads: int
    downloaded_bytes: int
    hints: int
    #: Entries by tier.
    evicted: dict[str, int]
    spilled: dict[str, int]
    #: Those that were waited for longest.
    hosts: list[Host]
    caches: list[Replay]


def gather(database: sqlite3.Connection) -> Facts:
    def one(query: str) -> Any:
        return database.execute(query).fetchone()

    def by_tier(query: str) -> dict[str, int]:
        return {**dict.fromkeys(TIERS, 0), **dict(database.execute(f"{query} GROUP BY tier"))}

    began, seconds, events = one("SELECT * FROM trace")
    downloads, size = one("SELECT count(*), total(bytes) FROM downloads")
    reads = by_tier("SELECT tier, count(*) FROM hits")
    return Facts(
        began,
        seconds,
        events,
        dict(database.execute("SELECT ending, count(*) FROM processes GROUP BY ending")),
        _runs(database),
        {way for (way,) in database.execute("SELECT ahead FROM processes WHERE ahead != ''")},
        [message for (message,) in database.execute("SELECT message FROM damage")],
        _loop_waiting(database) or _reader_waiting(database),
        {**reads, "source": one("SELECT count(*) FROM misses")[0]},
        downloads,
        int(size),
        one("SELECT count(*) FROM hints")[0],
        by_tier("SELECT tier, sum(entries) FROM moves WHERE kind = 'evict'"),
        by_tier("SELECT tier, sum(entries) FROM moves WHERE kind = 'spill'"),
        hosts(database),
        replays(database),
    )


def _runs(database: sqlite3.Connection) -> int:
    """A run begins with a main process that finds all others of its machine and rank ended."""
    runs: collections.Counter[tuple[str, str]] = collections.Counter()
    until: dict[tuple[str, str], float] = {}
    for machine, rank, name, began, ended in database.execute(
        "SELECT machine, rank, name, began, ended FROM processes ORDER BY began"
    ):
        place = machine, rank
        runs[place] += place not in until or (name == "MainProcess" and began > until[place])
        until[place] = max(ended, until.get(place, ended))
    return max(runs.values())


def readers(database: sqlite3.Connection) -> list[Reader]:
    """Hits name no thread, so a thread spans its process's reads only if it alone has waited."""
    threads = collections.defaultdict(list)
    for row in database.execute(
        "SELECT process, thread, min(began), max(ended) FROM blame GROUP BY process, thread"
    ):
        threads[row[0]].append(Reader(*row))
    for process, first, last in database.execute(
        "SELECT process, min(time), max(time) FROM hits GROUP BY process"
    ):
        only, *others = threads.get(process) or [Reader(process, 0, first, last)]
        if not others:
            threads[process] = [
                only._replace(began=min(first, only.began), ended=max(last, only.ended))
            ]
    return sorted(itertools.chain.from_iterable(threads.values()))


def _ranked(causes: dict[str, float]) -> dict[str, float]:
    return dict(sorted(((c, s) for c, s in causes.items() if s > 0), key=lambda each: -each[1]))


def _reader_waiting(database: sqlite3.Connection) -> Waiting:
    causes = dict(database.execute("SELECT cause, sum(seconds) FROM blame GROUP BY cause"))
    found = readers(database)
    out_of = sum(reader.ended - reader.began for reader in found)
    return Waiting("readers", len(found), sum(causes.values()), out_of, _ranked(causes))


def _loop_waiting(database: sqlite3.Connection) -> Waiting | None:
    loops = database.execute(
        "SELECT process, machine, rank, max(w.ended) - min(w.began) FROM waits w"
        " JOIN processes p ON p.id = process WHERE kind = 'loop' GROUP BY process"
    ).fetchall()
    if not loops:
        return None
    totals = sum(_behind_loop(database, *loop[:3]) for loop in loops)
    causes = dict(zip(CAUSES, np.asarray(totals).tolist(), strict=True))
    out_of = sum(loop[3] for loop in loops)
    return Waiting("loop", len(loops), sum(causes.values()), out_of, _ranked(causes))


def loop_waits(database: sqlite3.Connection, process: int) -> Any:
    """Beginnings and ends, without overlaps: one watched loop may be inside another."""
    query = "SELECT began, ended FROM waits WHERE process = ? AND kind = 'loop'"
    return apart(as_array(database.execute(query, (process,)), 2))


def _behind_loop(database: sqlite3.Connection, process: int, machine: str, rank: str) -> Any:
    """Seconds of a loop's waits by cause. Each is taken to be for the reader that was held up most
    meanwhile. While that one was not held up, it was at other work, such as decoding."""
    waits = loop_waits(database, process)
    most = np.zeros((len(waits), len(CAUSES)))
    for reader, thread, began, ended in database.execute(
        "SELECT process, thread, min(b.began), max(b.ended) FROM processes p"
        " CROSS JOIN blame b ON p.id = process"
        " WHERE :machine = '' OR (machine = :machine AND rank = :rank) GROUP BY process, thread",
        {"machine": machine, "rank": rank},
    ).fetchall():
        during = slice(np.searchsorted(waits[:, 1], began), np.searchsorted(waits[:, 0], ended))
        held = np.diff(blamed_until(database, reader, thread, waits[during]), axis=1)[:, 0]
        worse = held.sum(axis=1) > most[during].sum(axis=1)
        most[during][worse] = held[worse]
    totals = most.sum(axis=0)
    totals[list(CAUSES).index("other")] += np.diff(waits).sum() - totals.sum()
    return totals


def blamed_until(database: sqlite3.Connection, process: int, thread: int, times: Any) -> Any:
    """The seconds that a thread had waited by each of `times`, with a last axis for the causes."""
    found = np.zeros((*times.shape, len(CAUSES)))
    for number, cause in enumerate(CAUSES):
        rows = database.execute(
            "SELECT began, ended, seconds FROM blame WHERE process = ? AND thread = ? AND cause = ?"
            " ORDER BY began",
            (process, thread, cause),
        )
        if len(spans := as_array(rows, 3)):
            found[..., number] = accrued(spans[:, :2], spans[:, 2], times)
    return found
