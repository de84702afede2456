"""How many background fetches to keep in flight. No I/O.

More requests help only while the process is waiting for replies. Once it is short of CPU, each
further connection costs a handshake and gains nothing. So the window widens when the loop's timer
fires on time, which shows that it had nothing better to do.
"""

from __future__ import annotations

from aiocache._sizes import MIB

#: Seconds between looks, and how late one may come and still count as on time.
TICK, _ON_TIME = 0.005, 0.0015
_FIRST, _STEP = 32, 16
#: With no reply for this long, CPU is not what is lacking, however busy the machine is.
SILENCE = 0.25
#: Bytes in flight, judged by the sizes of recent objects.
_IN_FLIGHT = 64 * MIB


def ceiling(most: int, mean_size: float) -> int:
    return max(1, min(most, int(_IN_FLIGHT / mean_size))) if mean_size else most


class Window:
    def __init__(self) -> None:
        self.size = _FIRST

    def look(self, flying: int, late: float, silent: float) -> None:
        """The timer came `late` seconds late, `silent` seconds after the last reply."""
        if flying >= self.size and (late < _ON_TIME or silent > SILENCE):
            self.size += _STEP
