"""A profile's figures, from its tables: by host, in total and over time. Times are seconds."""

from __future__ import annotations

import collections
import itertools
import sqlite3
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocache.profile._load import TIERS
from aiocache.profile._replay import Replay, replays

MAX_HOSTS = 20

#: The causes of waiting, as people read them. The first five are what settings can change.
CAUSES = {
    "latency": "latency",
    "bandwidth": "bandwidth",
    "throttling": "throttling",
    "cache": "a cache too small",
    "lookahead": "too little look-ahead",
    "errors": "failed attempts",
    "disk": "local reads",
    "other": "other work",
}

Values = NDArray[np.float64]


class Host(NamedTuple):
    name: str
    requests: int
    bytes: int
    retries: int
    throttled: int
    failed: int
    #: The limits that the user had set.
    concurrency: int | None
    per_host: int | None
    rate: float | None
    #: From sending a request to its reply's headers: the 50th, 90th and 99th percentile.
    latency: list[float]
    #: On one machine, while it had any request out: bytes a second, and requests on average.
    speed: float
    in_flight: float
    in_flight_per_process: float
    #: Requests served a second to one machine, while it had any out or waiting.
    served: float


def hosts(database: sqlite3.Connection) -> list[Host]:
    """Those that were waited for longest."""
    waited = dict(
        database.execute(
            "SELECT host, sum(seconds) FROM blame JOIN requests r ON r.id = request GROUP BY host"
        )
    )
    counts = database.execute("SELECT host, count(*) FROM requests GROUP BY host").fetchall()
    counts.sort(key=lambda each: (-waited.get(each[0], 0), -each[1]))
    return [host(database, name) for name, _ in counts[:MAX_HOSTS]]


def host(database: sqlite3.Connection, name: str) -> Host:
    requests, size, retries, throttled, failed, concurrency, per_host, rate = database.execute(
        "SELECT count(*), sum(bytes), sum(retries), sum(throttled), sum(outcome = 'failed'),"
        " min(concurrency), min(per_host), min(rate)"
        " FROM requests LEFT JOIN handles h ON h.id = handle WHERE host = ?",
        (name,),
    ).fetchone()
    rows = database.execute(
        "SELECT cache, process, began, coalesce(sent, ended), coalesce(replied - sent, -1), ended"
        " FROM requests WHERE host = ?",
        (name,),
    )
    cache, process, began, sent, answers, ended = as_array(rows, 6).T
    answers = answers[answers >= 0]
    latency = np.percentile(answers, (50, 90, 99)).tolist() if len(answers) else []
    out, busy = float((ended - sent).sum()), covered(cache, sent, ended)
    return Host(
        name, requests, size, retries, throttled, failed, concurrency, per_host, rate, latency,
        speed=_ratio(size, busy),
        in_flight=_ratio(out, busy),
        in_flight_per_process=_ratio(out, covered(process, sent, ended)),
        served=_ratio(requests - failed, covered(cache, began, ended)),
    )  # fmt: skip


def held_by_rate(database: sqlite3.Connection) -> set[str]:
    """The hosts that were asked about as often as `rate=` allows."""
    names = database.execute(
        "SELECT DISTINCT host FROM requests JOIN handles h ON h.id = handle WHERE rate"
    ).fetchall()
    found = (host(database, name) for (name,) in names)
    return {each.name for each in found if each.rate and each.served > each.rate / 2}


def _ratio(amount: float, seconds: float) -> float:
    return amount / seconds if seconds > 0 else 0.0


class ReaderThread(NamedTuple):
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


class Metrics(NamedTuple):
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


def gather(database: sqlite3.Connection) -> Metrics:
    def one(query: str) -> Any:
        return database.execute(query).fetchone()

    def by_tier(query: str) -> dict[str, int]:
        return {**dict.fromkeys(TIERS, 0), **dict(database.execute(f"{query} GROUP BY tier"))}

    began, seconds, events = one("SELECT * FROM trace")
    downloads, size = one("SELECT count(*), total(bytes) FROM downloads")
    reads = by_tier("SELECT tier, count(*) FROM hits")
    return Metrics(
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


def readers(database: sqlite3.Connection) -> list[ReaderThread]:
    """Hits name no thread, so a thread spans its process's reads only if it alone has waited."""
    threads = collections.defaultdict(list)
    for row in database.execute(
        "SELECT process, thread, min(began), max(ended) FROM blame GROUP BY process, thread"
    ):
        threads[row[0]].append(ReaderThread(*row))
    for process, first, last in database.execute(
        "SELECT process, min(time), max(time) FROM hits GROUP BY process"
    ):
        only, *others = threads.get(process) or [ReaderThread(process, 0, first, last)]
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
    return disjoint(as_array(database.execute(query, (process,)), 2))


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


def as_array(rows: sqlite3.Cursor, width: int) -> Any:
    return np.fromiter(rows, np.dtype((float, width)))


def disjoint(spans: Any) -> Any:
    """Beginnings and ends, in order and without overlaps."""
    spans = spans[np.argsort(spans[:, 0])]
    spans[1:, 0] = np.maximum(spans[1:, 0], np.maximum.accumulate(spans[:-1, 1]))
    return spans[spans[:, 1] > spans[:, 0]]


def covered(groups: Any, began: Any, ended: Any) -> float:
    """The time that each group's spans cover, summed over the groups."""
    order = np.argsort(groups)
    starts = np.flatnonzero(np.diff(groups[order])) + 1
    parts = np.split(np.column_stack([began, ended])[order], starts)
    return sum(float(np.diff(disjoint(part)).sum()) for part in parts)


def accrued(spans: Any, amounts: Any, times: Any) -> Any:
    """The total by each of `times`, if each amount builds up evenly over its span."""
    after = np.cumsum(amounts)
    return np.interp(times, spans.ravel(), np.column_stack([after - amounts, after]).ravel())
