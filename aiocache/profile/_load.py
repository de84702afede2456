"""From a trace's slice files to the tables of schema.sql, a batch of records at a time."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import importlib.resources
import itertools
import json
import os
import sqlite3
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocache import _trace
from aiocache.errors import FormatError
from aiocache.fetchers import urls
from aiocache.records import DamageError, read_records

Records = NDArray[Any]

DTYPE = np.dtype(
    [
        ("magic", "<u2"),
        ("kind", "u1"),
        ("detail", "u1"),
        ("id", "<u4"),
        ("time", "<i8"),
        ("key", "<i8"),
        ("value", "<i8"),
    ]
)
#: Of bytes or nanoseconds. Anything more is damage, and would overflow the sums.
_LARGEST_VALUE = 1 << 46

TIERS = ("memory", "shared", "disk")
_DOWNLOADS, _OUTCOMES = ("whole", "range", "renewal"), ("done", "failed", "cancelled")
_SETTINGS = ("policy", "memory", "shared", "disk", "concurrency", "per_host", "rate")
_TEXT = struct.Struct("<3q")

#: Detail, id, time, key, value.
Handler = Callable[[int, int, float, int, int], None]


class ProcessTrace(NamedTuple):
    """One process's slices, and their beginning on two clocks, in nanoseconds."""

    wall: int
    monotonic: int
    pid: int
    slices: list[str]


def find_traces(directory: str) -> list[ProcessTrace]:
    """In the order in which they began."""
    traces = collections.defaultdict(list)
    for name in sorted(os.listdir(directory)):
        if match := _trace.SLICE_NAME.fullmatch(name):
            path = os.path.join(directory, name)
            if int(match[1]) != _trace.VERSION:
                raise FormatError(
                    f"this trace has format {match[1]}, and this aiocache reads format"
                    f" {_trace.VERSION}. Use the aiocache that wrote it.",
                    file=path,
                )
            traces[match[2]].append(path)
    found = sorted(filter(None, map(_with_clock, traces.values())))
    if any(trace.pid for trace in found):
        return found
    raise FormatError(
        f"there is no trace here. Run the job with AIOCACHE_TRACE={directory} first.",
        file=directory,
    )


def events(
    slices: list[str], on_damage: Callable[[DamageError], object], batch_size: int = 65536
) -> Iterator[Records]:
    magic = _trace.MAGIC.to_bytes(2, "little")
    for batch in read_records(
        slices, DTYPE, magic=magic, check=_is_valid, on_damage=on_damage, batch_size=batch_size
    ):
        if len(written := batch[batch["kind"] != _trace.BLANK]):
            yield written


def _is_valid(batch: Records) -> NDArray[np.bool_]:
    kind, value = batch["kind"], batch["value"]
    any_value = np.isin(kind, (_trace.CLOCK, _trace.CACHE, _trace.URL))
    plausible = any_value | ((value >= 0) & (value < _LARGEST_VALUE))
    valid: NDArray[np.bool_] = (kind <= _trace.AHEAD) & (batch["detail"] <= 2) & plausible
    return valid


def _with_clock(slices: list[str]) -> ProcessTrace | None:
    """None for a process that was killed before its first event. The pid is 0 if it is lost."""
    lost = None
    for batch in events(slices, lambda _: None, 1024):
        for clock in batch[batch["kind"] == _trace.CLOCK]:
            return ProcessTrace(int(clock["value"]), int(clock["time"]), int(clock["id"]), slices)
        lost = ProcessTrace(0, 0, 0, slices)
    return lost


@dataclasses.dataclass(slots=True)
class _RequestState:
    id: int
    handle: int
    cache: int
    key: int
    url: str
    is_range: int
    began: float
    sent: float | None = None
    replied: float | None = None
    size: int = 0
    retries: int = 0
    throttled: int = 0
    #: Seconds of failed attempts and the pauses after them: to errors, and to throttling.
    lost: list[float] = dataclasses.field(default_factory=lambda: [0.0, 0.0])
    #: Since when time is being lost, and whether to throttling.
    losing_since: float | None = None
    was_throttled: bool = False

    def send(self, time: float) -> None:
        """A redirect is sent too, and is part of the latency."""
        if self.replied is None and (self.sent is None or self.losing_since is not None):
            self.sent = time
        self._settle(time)

    def fail(self, time: float, *, throttled: bool) -> None:
        if self.losing_since is None:
            unanswered = self.replied is None and self.sent is not None
            self.losing_since = self.sent if unanswered else time
        self.was_throttled |= throttled
        self.throttled += throttled

    def _settle(self, time: float) -> None:
        if self.losing_since is not None:
            self.lost[self.was_throttled] += time - self.losing_since
        self.losing_since, self.was_throttled = None, False

    def reply(self, time: float) -> None:
        if self.sent is None:  # Files and commands have no gate to wait at.
            self.sent = self.began
        self.replied = time
        self._settle(time)

    def row(self, process: int, ended: float, outcome: str) -> tuple[Any, ...]:
        if outcome == "failed" and self.replied is None:  # A last attempt is followed by no retry.
            self.sent = self.began if self.sent is None else self.sent
            self.fail(ended, throttled=False)
        if self.losing_since is not None and self.replied is None:
            self.sent = None
        self._settle(ended)
        return (
            self.id, process, self.handle, self.cache, self.key, host_of(self.url), self.url,
            self.is_range, self.began, self.sent, self.replied, ended, self.size, self.retries,
            self.throttled, *self.lost, outcome,
        )  # fmt: skip


def host_of(url: str) -> str:
    if url.startswith(urls.PIPE):
        return urls.PIPE
    return urls.split(url)[0].replace("***@", "") or "local files"


def load(traces: list[ProcessTrace], database: sqlite3.Connection) -> None:
    database.executescript(
        importlib.resources.files(__package__).joinpath("schema.sql").read_text()
    )
    tables = _Tables(database)
    for lost in (each.slices[0] for each in traces if not each.pid):
        message = f"{lost}: this process's clock record is lost, so its events cannot be placed."
        tables.rows["damage"].append((message.encode(errors="replace").decode(), None))
    traces = [each for each in traces if each.pid]
    began = traces[0].wall
    for number, (wall, monotonic, pid, slices) in enumerate(traces, 1):
        _Process(tables, number, pid, monotonic - (wall - began)).read(slices)
    database.execute(
        "INSERT INTO trace SELECT ?, max(ended), ? FROM processes", (began / 1e9, tables.events)
    )


class _Tables:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.events = 0
        self.handle_ids, self.request_ids = itertools.count(1), itertools.count(1)
        self.caches: dict[tuple[str, str], int] = {}
        self.rows: dict[str, list[tuple[Any, ...]]] = collections.defaultdict(list)
        self._database = database

    def insert(self, table: str, width: int, rows: Iterable[tuple[Any, ...]]) -> None:
        self._database.executemany(f"INSERT INTO {table} VALUES ({','.join('?' * width)})", rows)

    def flush(self) -> None:
        for table, rows in self.rows.items():
            if rows:
                self.insert(table, len(rows[0]), rows)
                rows.clear()


class _Process:
    """An event whose beginning was lost to damage is passed over."""

    def __init__(self, tables: _Tables, number: int, pid: int, zero: int) -> None:
        self._tables, self._rows = tables, tables.rows
        self._number, self._pid, self._zero = number, pid, zero
        self._began, self._ended = float("inf"), 0.0
        self._about = "", "", ""
        self._is_cut = False
        self._ahead = ""
        self._texts: dict[int, bytes] = collections.defaultdict(bytes)
        #: By a handle's id in the trace, its id and its cache's in the tables.
        self._handles: dict[int, tuple[int, int]] = {}
        self._attached: set[int] = set()
        self._waits: dict[int, tuple[int, float, str]] = {}
        self._requests: dict[int, _RequestState] = {}
        #: By size, the latest request for a range. Its download is counted right after it.
        self._ranges: dict[int, int] = {}
        self._handlers: dict[int, Handler] = {
            _trace.MISS: self._miss,
            _trace.HINT: self._hint,
            _trace.DOWNLOAD: self._download,
            _trace.SPILL: self._spill,
            _trace.EVICT: self._evict,
            _trace.WAIT: self._wait,
            _trace.WAITED: self._waited,
            _trace.LOCAL: self._local,
            _trace.REQUEST: self._request,
        }

    def read(self, slices: list[str]) -> None:
        for batch in events(slices, self._damaged):
            self._tables.events += len(batch)
            is_hit = batch["kind"] == _trace.HIT
            self._read_each(batch[~is_hit])
            self._read_hits(batch[is_hit])
            self._tables.flush()
        self._finish()

    def _damaged(self, error: DamageError) -> None:
        self._rows["damage"].append((str(error).encode(errors="replace").decode(), error.size))

    def _seconds(self, batch: Records) -> list[float]:
        times = (batch["time"] - float(self._zero)) / 1e9
        if len(real := times[~np.isin(batch["kind"], (_trace.URL, _trace.CACHE))]):
            self._began = min(self._began, float(real.min()))
            self._ended = max(self._ended, float(real.max()))
        return list(times.tolist())

    def _read_hits(self, hits: Records) -> None:
        ids, positions = np.unique(hits["id"], return_inverse=True)
        caches = np.array([self._handle(id)[1] for id in ids.tolist()], int)[positions].tolist()
        tiers = np.array(TIERS, object)[hits["detail"]].tolist()
        columns = caches, self._seconds(hits), hits["key"].tolist(), tiers, hits["value"].tolist()
        self._tables.insert("hits", 6, zip(itertools.repeat(self._number), *columns))

    def _read_each(self, batch: Records) -> None:
        for record, time in zip(batch.tolist(), self._seconds(batch), strict=True):
            _, kind, detail, id, raw_time, key, value = record
            if kind in (_trace.URL, _trace.CACHE):
                self._texts[id] += _TEXT.pack(raw_time, key, value)
                if kind == _trace.CACHE:
                    self._describe(id)
            elif handler := self._handlers.get(kind):
                handler(detail, id, time, key, value)
            elif kind == _trace.AHEAD:
                self._ahead = "shards" if detail == _trace.SHARDS else "stream"
            elif kind > _trace.REQUEST and id in self._requests:
                self._advance(kind, detail, id, time, value)
            elif kind == _trace.DETACH:
                self._attached.discard(id)
            elif kind == _trace.STOPPED:
                self._is_cut = True

    def _text(self, id: int) -> str:
        return self._texts.pop(id, b"").rstrip(b"\0").decode(errors="replace")

    def _describe(self, id: int) -> None:
        """It parses once all of it has come."""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            found = json.loads(self._texts[id].rstrip(b"\0"))
            settings, caches = [found[name] for name in _SETTINGS], self._tables.caches
            self._about = found["machine"], found["process"], found["rank"]
            cache = caches.setdefault((found["machine"], found["cache"]), len(caches) + 1)
            self._handles[id] = handle = next(self._tables.handle_ids), cache
            self._rows["handles"].append((handle[0], self._number, cache, *settings))
            self._attached.add(id)
            del self._texts[id]

    def _handle(self, id: int) -> tuple[int, int]:
        return self._handles.get(id, (0, 0))

    def _miss(self, detail: int, id: int, time: float, key: int, _: int) -> None:
        self._rows["misses"].append((self._number, self._handle(id)[1], time, key, detail))

    def _hint(self, _: int, id: int, time: float, key: int, __: int) -> None:
        self._rows["hints"].append((self._number, self._handle(id)[1], time, key))

    def _download(self, detail: int, id: int, time: float, key: int, size: int) -> None:
        request = self._ranges.pop(size, None) if detail == _trace.RANGE else None
        row = self._number, self._handle(id)[1], time, key, size, _DOWNLOADS[detail], request, 0
        self._rows["downloads"].append(row)

    def _spill(self, tier: int, evicted: int, time: float, _: int, size: int) -> None:
        kind = "spill" if evicted else "write"
        self._rows["moves"].append((self._number, time, kind, TIERS[tier], 1, size))

    def _evict(self, tier: int, count: int, time: float, _: int, size: int) -> None:
        self._rows["moves"].append((self._number, time, "evict", TIERS[tier], count, size))

    def _wait(self, detail: int, id: int, time: float, _: int, thread: int) -> None:
        self._waits[id] = thread, time, "loop" if detail == _trace.LOOP else "source"

    def _waited(self, _: int, id: int, time: float, *__: int) -> None:
        if wait := self._waits.pop(id, None):
            self._rows["waits"].append((self._number, wait[0], wait[1], time, wait[2]))

    def _local(self, _: int, thread: int, time: float, __: int, took: int) -> None:
        self._rows["waits"].append((self._number, thread, time - took / 1e9, time, "disk"))

    def _request(self, is_range: int, id: int, time: float, key: int, handle: int) -> None:
        number, url = next(self._tables.request_ids), self._text(id)
        self._requests[id] = _RequestState(number, *self._handle(handle), key, url, is_range, time)

    def _advance(self, kind: int, detail: int, id: int, time: float, size: int) -> None:
        request = self._requests[id]
        if kind == _trace.SEND:
            request.send(time)
        elif kind == _trace.REPLY:
            request.reply(time)
        elif kind == _trace.THROTTLE:
            request.fail(time, throttled=True)
        elif kind == _trace.RETRY:
            request.fail(time, throttled=False)
            request.retries += 1
            self._rows["retries"].append((request.id, time, request.was_throttled))
        elif size:
            request.size += size
            self._rows["arrivals"].append((request.id, time, size))
        if kind == _trace.END:
            del self._requests[id]
            self._rows["requests"].append(request.row(self._number, time, _OUTCOMES[detail]))
            if request.is_range:
                self._ranges[request.size] = request.id

    def _finish(self) -> None:
        """What a kill has left open lasted at least until the process's last event."""
        for id in list(self._waits):
            self._waited(0, id, self._ended)
        for request in self._requests.values():
            self._rows["requests"].append(request.row(self._number, self._ended, "open"))
        ending = "cut" if self._is_cut else "open" if self._attached else "closed"
        span = min(self._began, self._ended), self._ended
        row = self._number, self._pid, *self._about, *span, ending, self._ahead
        self._rows["processes"].append(row)
        self._tables.flush()
