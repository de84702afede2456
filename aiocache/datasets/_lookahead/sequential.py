"""Look-ahead with no plan, for access that is plainly in order. No I/O.

A process that reads in order sees *runs* of evenly spaced indices: one long run without workers,
or one per batch, at even intervals, with them. A shuffled order never looks like either.
"""

from __future__ import annotations

from typing import NamedTuple

#: A run this long is no coincidence, nor a glance at the first few samples. Workers do not glance.
_CONVINCING, _CONVINCING_IN_WORKER = 8, 3
#: Wider steps than this are not those of a rank or a worker.
_WIDEST_STEP = 4096


class _Run(NamedTuple):
    start: int
    step: int
    length: int


class Guesser:
    def __init__(self, *, in_worker: bool = False) -> None:
        self._in_worker = in_worker
        self._start = self._last = -1 - _WIDEST_STEP
        self._step = self._length = 0
        #: The run before this one, the distance between their starts, and whether they repeat.
        self._before = _Run(self._start, 0, 0)
        self._period = 0
        self._periodic = False
        self._guessed_to = -1
        self._unused = 0

    @property
    def is_sure(self) -> bool:
        needed = _CONVINCING_IN_WORKER if self._in_worker and self._step == 1 else _CONVINCING
        return self._periodic or self._length >= needed

    def saw(self, index: int) -> None:
        step, self._last = index - self._last, index
        self._unused -= 1
        if self._length == 1 and 0 < step <= _WIDEST_STEP:
            self._step = step
        if step == self._step and step > 0:
            self._length += 1
            self._periodic &= self._length <= self._before.length
            return
        run, period = _Run(self._start, self._step, self._length), index - self._start
        repeats = period == self._period and run[1:] == self._before[1:]
        whole_batches = run.length >= _CONVINCING and period % (run.step * run.length) == 0
        self._periodic = step > 0 and run.length > 1 and (repeats or whole_batches)
        if not (self._periodic and repeats):
            self._guessed_to, self._unused = index, 0
        self._before, self._period = run, period
        self._start, self._length = index, 1

    def is_due(self, window: int) -> bool:
        """Guesses are made in batches, as each costs a hop to the event loop."""
        return self.is_sure and self._unused <= self._reach(window) * 3 // 4

    def _reach(self, window: int) -> int:
        return window if self._periodic else min(window, 4 * max(self._length, _CONVINCING))

    def guess(self, window: int, length: int) -> list[int]:
        """Indices that should come within the next `window`, and were not guessed before."""
        reach = self._reach(window)
        if self._periodic:
            _, step, size = self._before
            turns = (divmod(self._length + n, size) for n in range(reach))
            coming = (self._start + run * self._period + at * step for run, at in turns)
        else:
            coming = (self._last + (n + 1) * self._step for n in range(reach))
        fresh = [index for index in coming if self._guessed_to < index < length]
        self._guessed_to, self._unused = max(fresh, default=self._guessed_to), reach
        return fresh
