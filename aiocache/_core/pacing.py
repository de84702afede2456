"""How many background fetches to keep in flight. No I/O.

More requests help only while the process is waiting out the latency. Once it, the network or the
server is the limit, each further connection costs a handshake and gains nothing. So the window
widens only while the loop's timer fires on time, few handshakes are going on, and replies come
about as quickly as they ever did.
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


def ceiling(most: int, mean_size: float) -> int:
    return max(1, min(most, int(_IN_FLIGHT / mean_size))) if mean_size else most


class Window:
    def __init__(self) -> None:
        self.size = _FIRST
        self._best = math.inf

    def look(self, signs: Signs) -> None:
        self._best = min(self._best * _FORGETTING, signs.quickest)
        if signs.flying >= self.size and self._may_widen(signs):
            self.size += _STEP

    def _may_widen(self, signs: Signs) -> bool:
        if signs.connecting > max(4, signs.flying // 4):
            return signs.silent > _LONG_SILENCE
        if signs.silent > SILENCE and signs.connecting <= 0:
            return True
        # Until the first reply both are infinite, and the timer alone decides.
        return signs.late < _ON_TIME and signs.quickest <= self._best * _QUEUED + _QUEUED_SECONDS
