"""How many downloads that nobody is waiting for yet to keep in flight.

More requests help only while the process is waiting out the latency. Once it, the network or the
server is the limit, each further connection costs a handshake and gains nothing. So the window
widens only while the loop's timer fires on time, few handshakes are going on, and replies come
about as quickly as they ever did.

A TLS handshake can cost the CPU of ten downloads, too much to find the limit by passing it. There
the window grows only to the size at which the loop's last round of downloads would have filled it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from aiocache._sizes import MIB
from aiocache.fetchers.http.host_limits import Limits

#: Seconds between looks, and how late one may come and still count as on time.
TICK, _ON_TIME = 0.005, 0.0015
_FIRST, _STEP = 32, 16
#: With no reply for this long, CPU is not what is lacking, however busy the machine is.
SILENCE = 0.25
#: After this long, the connections being made are to a dead host, and must not hold up the rest.
_LONG_SILENCE = 2.0
#: Replies that take this much longer than the best have waited in a queue. The best is slowly
#: forgotten, in case the latency itself has risen.
_QUEUED, _QUEUED_SECONDS, _FORGETTING = 1.2, 0.005, 1.001
#: Bytes in flight, judged by the sizes of recent objects.
_IN_FLIGHT = 64 * MIB
#: A round lasts this long at least. It lets the window grow if the loop's load was under `_SLACK`,
#: to twice its size, or after the long round of a far origin to `_MOST_GROWTH` times.
_ROUND, _LONG_ROUND, _SLACK, _MOST_GROWTH = 0.15, 0.19, 0.65, 3


class Observation(NamedTuple):
    """What one look shows. Times are in seconds."""

    running: int
    connecting: int
    #: How late the timer came, and how long ago the last download finished.
    late: float
    silent: float
    #: The quickest reply since the last look, or infinity.
    quickest: float


def ceiling(most: int, mean_size: float) -> int:
    return max(1, min(most, int(_IN_FLIGHT / mean_size))) if mean_size else most


class CongestionWindow:
    def __init__(self) -> None:
        self.size = _FIRST
        self._best = math.inf

    def look(self, seen: Observation, limit: float = math.inf) -> None:
        """Past `limit` no connection pays for its handshake, as long as replies are coming."""
        self._best = min(self._best * _FORGETTING, seen.quickest)
        if seen.running >= self.size and self._may_widen(seen):
            most = math.inf if seen.silent > SILENCE else max(self.size, limit)
            self.size = int(min(self.size + _STEP, most))

    def _may_widen(self, seen: Observation) -> bool:
        if seen.connecting > max(4, seen.running // 4):
            return seen.silent > _LONG_SILENCE
        if seen.silent > SILENCE and seen.connecting <= 0:
            return True
        # Until the first reply both are infinite, and the timer alone decides.
        return seen.late < _ON_TIME and seen.quickest <= self._best * _QUEUED + _QUEUED_SECONDS


class _Round(NamedTuple):
    """How things stood at its start."""

    time: float
    load: float
    answered: int
    window: int
    connecting: bool


class TlsLimit:
    """The window that would keep the loop busy, judged by rounds of a window's worth of replies.

    `load` gives the seconds for which the loop has been at work so far.
    """

    def __init__(self, load: Callable[[], float]) -> None:
        self.size = float(_FIRST)
        self._load = load
        self._round: _Round | None = None

    def look(self, now: float, answered: int, window: int, connecting: bool) -> None:
        """For while fetches wait their turn. `answered` counts all replies so far."""
        began = self._round
        if began and answered - began.answered >= began.window and now - began.time >= _ROUND:
            if (busy := (self._load() - began.load) / (now - began.time)) < _SLACK:
                growth = _MOST_GROWTH if now - began.time > _LONG_ROUND else 2
                self.size = max(self.size, began.window / max(busy, 1 / growth))
        elif began and (connecting or not began.connecting):
            return
        # A round also starts over once its handshakes are done: they say nothing of downloads.
        self._round = _Round(now, self._load(), answered, window, connecting)

    def pause(self) -> None:
        """Nothing waits, so an idle loop is no sign of too small a window."""
        self._round = None


class Congestion:
    """The two together, told of what the loop's connections show."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._window, self._tls = CongestionWindow(), TlsLimit(_load)
        self.size = self._window.size

    def look(self, running: int, stalled: int, late: float, silent: float, is_short: bool) -> None:
        """`stalled` of those running are to silent hosts. `is_short` says that more are waiting."""
        limits = self._limits
        connecting = limits.connecting - stalled - len(limits.dead_links)
        seen = Observation(running - stalled, connecting, late, silent, limits.quickest)
        limits.quickest = math.inf
        if not limits.uses_tls:
            self._window.look(seen)
        elif is_short:
            self._tls.look(time.monotonic(), limits.answered, self.size, seen.connecting > 0)
            self._window.look(seen, self._tls.size)
        else:
            self._tls.pause()
        self.size = self._window.size


def _load() -> float:
    """This thread's seconds of work. Waiting for a core counts twice, since a machine that has none
    to spare would take a handshake's time from the other workers too."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read(128).split()[1]) / 1e9
    except (OSError, LookupError, ValueError):
        queued = 0.0
    return time.thread_time() + 2 * queued
