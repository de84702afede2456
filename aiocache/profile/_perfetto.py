"""A profile in the Trace Event format, gzipped, which ui.perfetto.dev opens."""

from __future__ import annotations

import gzip
import itertools
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiocache.profile._metrics import CAUSES, Series, process_names

Event = dict[str, Any]

#: Of waits and of requests, the longest so many are kept. A browser tab holds no more with ease.
MOST = 100_000
_STEPS = 500


def write(database: sqlite3.Connection, seconds: float, path: Path) -> None:
    events = itertools.chain(
        _names(database), _waits(database), _requests(database), _counters(database, seconds)
    )
    with gzip.open(path, "wt", compresslevel=3) as file:
        file.write('{"traceEvents":[\n' + json.dumps(next(events)))
        file.writelines(f",\n{json.dumps(event)}" for event in events)
        file.write("\n]}\n")


def _micros(seconds: float) -> int:
    """Whole numbers, so that spans which touch cannot come to overlap."""
    return max(0, round(seconds * 1e6))


def _names(database: sqlite3.Connection) -> Iterator[Event]:
    """Processes go by their ids in the tables, since two machines may use the same pid."""
    names = process_names(database)
    for pid, name in {len(names) + 1: "all processes", **names}.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}


def _waits(database: sqlite3.Connection) -> Iterator[Event]:
    rows = database.execute(
        "SELECT b.process, thread, b.began, b.ended, cause, max(seconds), url FROM blame b"
        " LEFT JOIN requests r ON r.id = request GROUP BY b.process, thread, b.began"
        f" ORDER BY b.ended - b.began DESC LIMIT {MOST}"
    )
    for pid, tid, began, ended, cause, _, url in rows:
        start = _micros(began)
        if length := _micros(ended) - start:
            span = {"ph": "X", "cat": "wait", "pid": pid, "tid": tid, "ts": start, "dur": length}
            yield {**span, "name": f"wait: {CAUSES[cause]}", "args": {"url": url} if url else {}}
    for number, pid, began, ended in database.execute(
        "SELECT rowid, process, began, ended FROM waits WHERE kind = 'loop'"
        f" ORDER BY ended - began DESC LIMIT {MOST}"
    ):
        yield from _span({"cat": "loop", "pid": pid, "id": number}, "loop waits", began, ended, {})


def _span(track: Event, name: str, began: float, ended: float, args: Event) -> Iterator[Event]:
    local = {**track, "id2": {"local": hex(track["id"])}, "name": name}
    del local["id"]
    yield {**local, "ph": "b", "ts": _micros(began), "args": args}
    yield {**local, "ph": "e", "ts": _micros(ended)}


def _requests(database: sqlite3.Connection) -> Iterator[Event]:
    rows = database.execute(
        "SELECT id, process, host, began, sent, replied, ended, url, bytes, retries, throttled,"
        f" outcome FROM requests ORDER BY ended - began DESC LIMIT {MOST}"
    )
    for id, pid, host, began, sent, replied, ended, *rest in rows:
        args = dict(zip(("url", "bytes", "retries", "throttled", "outcome"), rest, strict=True))
        if replied is not None:
            stages = {"before_sending": sent - began, "first_byte": replied - sent}
            args |= {f"{name}_ms": round(took * 1000, 3) for name, took in stages.items()}
        yield from _span({"cat": "request", "pid": pid, "id": id}, host, began, ended, args)
    for pid, time, throttled, url in database.execute(
        "SELECT process, time, retries.throttled, url FROM retries"
        f" JOIN requests ON id = request LIMIT {MOST}"
    ):
        mark = {"ph": "i", "s": "p", "cat": "retry", "pid": pid, "ts": _micros(time)}
        yield {**mark, "name": "throttled" if throttled else "retry", "args": {"url": url}}


def _counters(database: sqlite3.Connection, seconds: float) -> Iterator[Event]:
    series = Series(database, seconds, _STEPS)
    (pid,) = database.execute("SELECT count(*) + 1 FROM processes").fetchone()
    moved = {"evicted": "evict", "spilled": "spill", "written behind": "write"}
    sizes = {"read": series.read_bytes(), "downloaded": series.downloaded_bytes()}
    sizes |= {name: series.moved_bytes(kind) for name, kind in moved.items()}
    for name, lines in (("reads/s", series.reads()), ("bytes/s", sizes)):
        for step, time in enumerate(series.edges[:-1].tolist()):
            values = {label: round(float(line[step])) for label, line in lines.items()}
            yield {"ph": "C", "name": name, "pid": pid, "ts": _micros(time), "args": values}
