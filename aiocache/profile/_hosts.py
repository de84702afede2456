"""What a profile knows of each host. Times are in seconds."""

from __future__ import annotations

import sqlite3
from typing import NamedTuple

import numpy as np

from aiocache.profile._spans import as_array, covered

MOST_HOSTS = 20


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
    return [host(database, name) for name, _ in counts[:MOST_HOSTS]]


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
