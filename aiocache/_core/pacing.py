"""How many background fetches to keep in flight. No I/O.

More requests help only while the process is waiting out the latency. Once it, the network or the
server is the limit, each further connection costs a handshake and gains nothing. So the window
widens only while the loop has time to spare, few handshakes are going on, and replies come about as
quickly as they ever did.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from aiocache._sizes import MIB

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
#: The share of its time that the loop may spend on a CPU or in line for one. Load comes in bursts,
#: so its mean rises within the first of these times and falls only within the second.
_SPARE, _RISING, _FALLING = 0.6, 0.1, 0.5
#: From this latency on, the load is mostly the handshakes themselves, and waiting it out loses.
_FAR = 0.1
#: Bytes in flight, judged by the sizes of recent objects.
_IN_FLIGHT = 64 * MIB


class Signs(NamedTuple):
    """What one look shows. Times are in seconds."""

    flying: int
    connecting: int
    #: How late the timer came, and how long ago the last flight landed.
    late: float
    silent: float
    #: The quickest reply since the last look, or infinity.
    quickest: float
    #: The time, and how much of it the loop's thread has ever spent on a CPU or in line for one.
    #: Without TLS a connection costs so little that they are left out.
    now: float = 0.0
    busy: float = 0.0


def ceiling(most: int, mean_size: float) -> int:
    return max(1, min(most, int(_IN_FLIGHT / mean_size))) if mean_size else most


class Window:
    def __init__(self) -> None:
        self.size = _FIRST
        self._best = math.inf
        self._load = 0.0
        self._last: Signs | None = None

    def look(self, signs: Signs) -> None:
        if (last := self._last) is not None and (passed := signs.now - last.now) > 0:
            load = (signs.busy - last.busy) / passed
            weight = passed / (_RISING if load > self._load else _FALLING)
            self._load += (load - self._load) * min(1.0, weight)
        self._last = signs
        self._best = min(self._best * _FORGETTING, signs.quickest)
        if signs.flying >= self.size and self._may_widen(signs):
            self.size += _STEP

    def _may_widen(self, signs: Signs) -> bool:
        if signs.connecting > max(4, signs.flying // 4):
            return signs.silent > _LONG_SILENCE
        if signs.silent > SILENCE and signs.connecting <= 0:
            return True
        if self._load > _SPARE and self._best < _FAR:
            return False
        # Until the first reply both are infinite, and the timer alone decides.
        return signs.late < _ON_TIME and signs.quickest <= self._best * _QUEUED + _QUEUED_SECONDS
