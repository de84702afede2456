"""Sharing out each thread's waits among their causes.

Each moment of a wait goes to the oldest request that the process then needed, whichever process
made it; or failing that, as in a `prefetch`, to the oldest of its own. It is split as that
request's own time was. Its stage at the moment would mislead: the oldest of many is about to end.
"""

from __future__ import annotations

import collections
import heapq
import importlib.resources
import itertools
import math
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aiocache.profile._metrics import held_by_rate

#: Seconds after a refusal in which a queue for that host is put down to it.
_THROTTLED_FOR = 30.0
#: Shares below this would add rows and change no figure.
_NEGLIGIBLE = 0.002

_REQUESTS = """
SELECT r.*, p.machine, coalesce((
    SELECT max(time) FROM hints WHERE process = r.process AND key = r.key AND time <= r.began
    AND time > coalesce((
        SELECT max(ended) FROM requests q
        WHERE q.cache = r.cache AND q.key = r.key AND q.ended <= r.began
    ), -1)
), r.began) AS asked
FROM requests r JOIN processes p ON p.id = r.process
ORDER BY r.began
"""
_CANDIDATES = """
SELECT since, is_spare, began, ended, id, s.*, id IN repeats FROM (
    SELECT since, 0 AS is_spare, request FROM needs WHERE process = :process
    UNION ALL SELECT began, 1, id FROM requests WHERE process = :process
) JOIN requests ON id = request JOIN shares s USING (request) ORDER BY since
"""


class RequestTiming(NamedTuple):
    """A request's stages, and what went on around it. All in seconds."""

    #: From when it was first asked for, by a hint or a read, until its first attempt.
    queued: float
    first_byte: float
    body: float
    lost_to_errors: float
    lost_to_throttling: float
    #: How long its process had been at work when it was asked for.
    notice: float
    #: How long its host had stood idle before the requests that it is among.
    idle: float
    #: Whether a limit on requests was in force: the host's own, or `rate=`.
    held_back: bool


class Shares(NamedTuple):
    latency: float
    bandwidth: float
    throttling: float
    lookahead: float
    errors: float


def shares(timing: RequestTiming) -> Shares:
    """The parts of a wait for this request. They add up to 1.

    Asking sooner would have hidden the round trip only if there was a sooner, and no queue to wait
    in; and the body only as far as the link was idle. A queue is the fault of what drains it.
    """
    service, lost = (
        timing.first_byte + timing.body,
        timing.lost_to_errors + timing.lost_to_throttling,
    )
    latency, bandwidth, lookahead = timing.first_byte, timing.body, 0.0
    throttling, errors = timing.lost_to_throttling, timing.lost_to_errors
    if timing.held_back:
        throttling += timing.queued
    elif timing.queued > (service + lost) / 2:
        stretch = 1 + timing.queued / service if service else 1
        latency, bandwidth = latency * stretch, bandwidth * stretch
    if timing.queued <= service / 2 and timing.notice > service:
        hidden = min(timing.body, timing.idle)
        latency, bandwidth, lookahead = 0.0, bandwidth - hidden, latency + hidden
    parts = latency, bandwidth, throttling, lookahead, errors
    total = sum(parts)
    return Shares(*(part / total for part in parts)) if total > 0 else Shares(1, 0, 0, 0, 0)


class _Candidate(NamedTuple):
    """In the order of their claim to the blame."""

    is_spare: int
    began: float
    id: int
    ended: float
    causes: list[tuple[str, float]]


_Interval = tuple[float, float, _Candidate | None]


def attribute(database: sqlite3.Connection) -> None:
    database.executescript(importlib.resources.files(__package__).joinpath("links.sql").read_text())
    columns = ", ".join(f"{name} REAL" for name in Shares._fields)
    database.execute(f"CREATE TEMP TABLE shares (request INTEGER PRIMARY KEY, {columns})")
    database.executemany("INSERT INTO shares VALUES (?,?,?,?,?,?)", _all_shares(database))
    for (process,) in database.execute("SELECT DISTINCT process FROM waits").fetchall():
        waits = database.execute(
            "SELECT began, ended, thread, kind FROM waits WHERE process = ? AND kind != 'loop'"
            " ORDER BY began",
            (process,),
        )
        rows = _sweep(process, waits, _Timeline(_intervals(_candidates(database, process))))
        database.executemany("INSERT INTO blame VALUES (?,?,?,?,?,?,?)", rows)
    database.execute("CREATE INDEX blame_by_thread ON blame (process, thread, began)")


def _all_shares(database: sqlite3.Connection) -> Iterator[tuple[Any, ...]]:
    cursor = database.cursor()
    cursor.row_factory = sqlite3.Row
    busy: dict[tuple[str, str], tuple[float, float]] = {}
    throttled: dict[str, float] = {}
    rated = held_by_rate(database)
    first_asked: dict[int, float] = {}
    first_hits = dict(database.execute("SELECT process, min(time) FROM hits GROUP BY process"))
    for row in cursor.execute(_REQUESTS):
        host, began, ended, asked = row["host"], row["began"], row["ended"], row["asked"]
        until, idle = busy.get((row["machine"], host), (began, 0.0))
        idle = began - until if began > until else idle
        busy[row["machine"], host] = max(until, ended), idle
        if row["throttled"]:
            throttled[host] = ended
        start = min(
            first_asked.setdefault(row["process"], asked), first_hits.get(row["process"], asked)
        )
        held_back = host in rated or asked < throttled.get(host, -math.inf) + _THROTTLED_FOR
        yield row["id"], *shares(RequestTiming(*_stages(row), asked - start, idle, held_back))


def _stages(row: sqlite3.Row) -> tuple[float, float, float, float, float]:
    ended, lost = row["ended"], (row["lost_to_errors"], row["lost_to_throttling"])
    replied = ended if row["replied"] is None else row["replied"]
    sent = replied if row["sent"] is None else row["sent"]
    # Time is lost before the reply, unless a body broke off.
    lost_before = min(sum(lost), sent - row["began"])
    queued = sent - row["asked"] - lost_before
    return queued, replied - sent, max(0.0, ended - replied - (sum(lost) - lost_before)), *lost


def _candidates(database: sqlite3.Connection, process: int) -> Iterator[tuple[float, _Candidate]]:
    rows = database.execute(_CANDIDATES, {"process": process})
    for since, is_spare, began, ended, id, _, *parts, is_repeat in rows:
        causes = [each for each in zip(Shares._fields, parts, strict=True) if each[1] > _NEGLIGIBLE]
        yield since, _Candidate(is_spare, began, id, ended, [("cache", 1)] if is_repeat else causes)


def _sweep(process: int, waits: Iterable[Any], timeline: _Timeline) -> Iterator[tuple[Any, ...]]:
    """Tasks of one event loop wait at the same time, and their thread loses that time once."""
    covered: dict[int, float] = {}
    for began, ended, thread, kind in waits:
        timeline.forget_before(began)
        if ended <= (began := max(began, covered.get(thread, began))):
            continue
        covered[thread] = ended
        if kind == "disk":
            yield process, thread, began, ended, "disk", ended - began, None
            continue
        for start, stop, blamed in timeline.within(began, ended):
            request, causes = (blamed.id, blamed.causes) if blamed else (None, [("other", 1.0)])
            for cause, share in causes:
                yield process, thread, start, stop, cause, share * (stop - start), request


def _intervals(candidates: Iterator[tuple[float, _Candidate]]) -> Iterator[_Interval]:
    """All time, in intervals that each have one request to blame or none."""
    active: list[_Candidate] = []
    now = -math.inf
    for since, candidate in itertools.chain(candidates, [(math.inf, None)]):
        while now < since:
            while active and active[0].ended <= now:
                heapq.heappop(active)
            stop = min(since, active[0].ended) if active else since
            yield now, stop, active[0] if active else None
            now = stop
        if candidate is not None:
            heapq.heappush(active, candidate)


class _Timeline:
    """It holds only the intervals that a wait may still ask for."""

    def __init__(self, intervals: Iterator[_Interval]) -> None:
        runs = itertools.groupby(intervals, key=lambda interval: interval[2] and interval[2].id)
        self._coming = (_joined(list(run)) for _, run in runs)
        self._held = collections.deque([next(self._coming)])

    def forget_before(self, time: float) -> None:
        while self._held[0][1] <= time:
            self._held.popleft()
            if not self._held:
                self._held.append(next(self._coming))

    def within(self, began: float, ended: float) -> list[_Interval]:
        while self._held[-1][1] < ended:
            self._held.append(next(self._coming))
        latest = itertools.takewhile(lambda interval: interval[1] > began, reversed(self._held))
        return [(max(a, began), min(b, ended), who) for a, b, who in latest if a < ended][::-1]


def _joined(intervals: list[_Interval]) -> _Interval:
    return intervals[0][0], intervals[-1][1], intervals[0][2]
