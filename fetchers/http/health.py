"""What a job has seen of each host, over all of its processes on the machine.

Workers are new in each epoch, so none of this can be kept in a process. Times are on the machine's
monotonic clock, and 0 is never.
"""

from __future__ import annotations

import asyncio
import ctypes
import functools
import logging
import time
from typing import Protocol

from aiocache.fetchers import urls

#: The name of the record that sums all hosts. When that is down, the network is.
NETWORK = b""
#: Records that hold only a witness: of the busiest host, and of the last three new ones.
WITNESSES = b"\0busiest", b"\0a", b"\0b", b"\0c"
#: A process reports a host's replies after so many, or after so many seconds.
_REPORT_EVERY, _REPORT_WITHIN = 64, 0.05
_LONGEST_WITNESS = 256
#: A host that refuses over a fifth of a second's requests is then sent half again what it served,
#: if there were enough of both to tell. The excess is how a limit that has risen is found.
_PACE_WINDOW, _HEADROOM, _ENOUGH = 1.0, 1.5, 8
#: A second with no refusal only doubles the rate, which may have been set too low by a pause of our
#: own. At so many requests a second it is lifted.
_UNPACED = 10_000

log = logging.getLogger("aiocache")


class JobBoard(Protocol):
    def row(self, name: bytes, *, writes: bool) -> memoryview | None: ...
    def failure(self, name: bytes) -> tuple[int, int, int] | None: ...
    def remember(self, name: bytes, due: int, cause: int, tries: int) -> None: ...


class Record(ctypes.Structure):
    replies: float
    answered_at: float
    #: When a request that had failed last succeeded, which shows that failures here pass.
    recovered_at: float
    #: When its outage began, was last confirmed, may next be probed, and was last logged.
    down_since: float
    down_at: float
    next_probe: float
    logged_at: float
    #: Until when it has said that it will be away.
    away_until: float
    #: Requests a second that it is held to. The window's start, `replies` then, and refusals since.
    rate: float
    window_at: float
    window_replies: float
    refusals: float
    #: For `NETWORK`: hosts that have answered, and whether any failure is remembered.
    hosts: float
    has_failures: float
    #: For `NETWORK`: when the latest request that was answered had been sent. A reply to an earlier
    #: one may be read after the network has gone. And when its last outage ended.
    reached_at: float
    back_at: float
    #: A URL with no secret in it, that it has answered.
    witness: bytes

    _fields_ = (
        *((name, ctypes.c_double) for name in (
            "replies", "answered_at", "recovered_at", "down_since", "down_at", "next_probe",
            "logged_at", "away_until", "rate", "window_at", "window_replies",
            "refusals", "hosts", "has_failures", "reached_at", "back_at",
        )),
        ("witness", ctypes.c_char * _LONGEST_WITNESS),
    )  # fmt: skip


class Heard:
    """What one process has seen of a host."""

    def __init__(self, name: str) -> None:
        self.name, self.tag = name, name.encode()
        #: Requests that it has served, and how many of them are in its record.
        self.served = self.reported = 0
        #: The count and the time at which the record is next brought up to date.
        self.report_at, self.report_by = 0, 0.0
        #: Since its last answer: failed attempts, and the links for which a gateway found it down.
        self.failing = self.unavailable = 0
        #: When it last answered, and the last two URLs.
        self.answered_at = 0.0
        self.witnesses: tuple[str, ...] = ()

    @functools.cached_property
    def asking(self) -> asyncio.Lock:
        return asyncio.Lock()

    @functools.cached_property
    def gate(self) -> asyncio.Lock:
        return asyncio.Lock()


class Health:
    def __init__(self, board: JobBoard) -> None:
        self.board = board
        #: The tasks that ask for a witness.
        self.probes: set[object] = set()

    def read(self, name: bytes) -> Record:
        row = self.board.row(name, writes=False)
        return Record() if row is None else Record.from_buffer_copy(row)

    def write(self, name: bytes) -> Record:
        """Its fields are the shared memory itself. It must not be kept across a wait."""
        row = self.board.row(name, writes=True)
        assert row is not None
        return Record.from_buffer(row)

    def is_probing(self) -> bool:
        return bool(self.probes) and asyncio.current_task() in self.probes

    def answered(
        self, host: Heard, sent_at: float, url: str = "", *, is_retry: bool = False
    ) -> None:
        """`host` has given a reply that is no passing failure, to a request sent at that time."""
        now, record, network = time.monotonic(), self.write(host.tag), self.write(NETWORK)
        news, host.reported, host.failing = host.served - host.reported, host.served, 0
        host.answered_at = now
        host.report_at, host.report_by = host.served + _REPORT_EVERY, now + _REPORT_WITHIN
        if host.unavailable and not self.is_probing():
            host.unavailable = 0
        if url and url not in host.witnesses:
            host.witnesses = url, *host.witnesses[:1]
            if not record.witness and len(url) < _LONGEST_WITNESS and url.isascii():
                record.witness = url.encode() if urls.redact(url) == url else b""
        if not record.answered_at:
            network.hosts += 1
            if record.witness:
                self.write(WITNESSES[1 + int(network.hosts) % 3]).witness = record.witness
        network.reached_at = max(network.reached_at, sent_at)
        for each, name in (record, host.name), (network, "The network"):
            each.replies, each.answered_at = each.replies + news, now
            if each.down_since:
                _end_outage(each, name, now)
        if network.hosts > 1 and record.replies > self.read(WITNESSES[0]).replies:
            busiest = self.write(WITNESSES[0])
            busiest.replies, busiest.witness = record.replies, record.witness
        record.away_until = 0
        if is_retry:
            record.recovered_at = now
        # A cause that is due at no time is no failure.
        if network.has_failures and (found := self.board.failure(host.tag)) and found[0]:
            self.board.remember(host.tag, 0, 0, 0)

    def recall(self, host: Heard) -> None:
        """Other handles may have pushed out the record of a host that has been idle."""
        if host.answered_at and not self.read(host.tag).answered_at:
            self.write(host.tag).answered_at = host.answered_at

    def throttled(self, host: Heard) -> None:
        _set_pace(record := self.write(host.tag))
        record.refusals += 1

    def rate(self, host: Heard) -> float:
        """Requests a second that the machine may send it, or 0 for any number."""
        if (record := self.read(host.tag)).rate:
            _set_pace(record := self.write(host.tag))
        return record.rate

    def is_troubled(self, host: Heard) -> bool:
        record = self.read(host.tag)
        return bool(record.rate or record.down_since)


def _set_pace(record: Record) -> None:
    """If the window is over. Processes that do this at once go by the same copy."""
    seen, now = Record.from_buffer_copy(record), time.monotonic()
    if (seconds := now - seen.window_at) < _PACE_WINDOW:
        return
    record.window_at, record.window_replies, record.refusals = now, seen.replies, 0
    served = seen.replies - seen.window_replies
    if seconds > 4 * _PACE_WINDOW:
        record.rate = 0
    elif not seen.refusals:
        record.rate = 2 * seen.rate if 2 * seen.rate < _UNPACED else 0
    elif min(served, seen.refusals) >= _ENOUGH and 4 * seen.refusals > served:
        record.rate = _HEADROOM * served / seconds
    elif served >= _ENOUGH:
        record.rate = _HEADROOM * seen.rate


def _end_outage(record: Record, name: str, now: float) -> None:
    seconds, was_logged = now - record.down_since, record.logged_at > record.down_since
    record.down_since = record.rate = record.refusals = record.logged_at = 0
    record.back_at = now
    if was_logged:
        log.warning("%s is back after %.0f s.", name, seconds)
