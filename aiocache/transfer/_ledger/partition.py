"""The rows of one partition, in columns. No I/O.

A row has a *slot* in every column. Slots are in the order of the global indexes, so bisection finds
them. A cleared row keeps its slot until half of them are dead. For each field a row has a *cell*: 0
if it lacks the field, else the number of a piece and its position there.

No call's cost depends on the number of rows, other than amortized, unless it returns them all.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocache.transfer._codec.layout import parse

Numbers = NDArray[np.int64]

#: What a row is to a task.
FREE, CONSUMED, LEASED = 0, 1, 2
_SMALLEST, _WATCHES, _RANGES = 256, 64, 1024


class _Watch:
    """The slots that one task could fetch with one set of fields. It is derived, never stored."""

    def __init__(self, ready: NDArray[np.bool_]) -> None:
        self._bytes = bytearray(ready.data)
        self._mask = np.frombuffer(self._bytes, np.bool_)
        self.count = int(np.count_nonzero(ready))
        self._lowest = 0

    def update(self, slots: Numbers, ready: NDArray[np.bool_]) -> None:
        now = int(np.count_nonzero(ready))
        others = self.count - int(np.count_nonzero(self._mask[slots]))
        self._mask[slots] = ready
        self.count = others + now
        if now:
            lowest = int(slots[ready].min())
            self._lowest = min(self._lowest, lowest) if others else lowest

    def first(self, limit: int) -> Numbers:
        parts, missing = [np.empty(0, np.int64)], min(limit, self.count)
        at = self._lowest
        while missing:
            at = self._bytes.find(1, at)
            if len(parts) == 1:
                self._lowest = at
            width = max(missing, _SMALLEST)
            parts.append(self._mask[at : at + width].nonzero()[0][:missing] + at)
            missing -= len(parts[-1])
            at += width
        return np.concatenate(parts)


class Partition:
    def __init__(self) -> None:
        #: Slots in use, rows that are not cleared, and rows ever added.
        self.used = self.live = self.added = 0
        self.index: Numbers = np.zeros(_SMALLEST, np.int64)
        self.ordinal: Numbers = np.zeros(_SMALLEST, np.int64)
        self.alive = np.zeros(_SMALLEST, np.bool_)
        self.cells: dict[str, Numbers] = {}
        self.states: dict[str, NDArray[np.int8]] = {}
        #: Living rows that have each field, and that each task has consumed.
        self.filled: dict[str, int] = {}
        self.consumed: dict[str, int] = {}
        #: The layout that each field was last put with, but the last typed one if it had any.
        self.layouts: dict[str, str] = {}
        self.custom: dict[int, dict[str, str]] = {}
        #: The rows that have a key, both ways.
        self.rows_by_key: dict[str, int] = {}
        self.keys: dict[int, str] = {}
        #: By task, then by rank: each numbered batch's rows, and the numbers whose rows have gone,
        #: as the start and stop of each range in turn.
        self.batches: dict[str, dict[int, dict[int, list[int]]]] = {}
        self.forgotten: dict[str, dict[int, list[int]]] = {}
        self._watches: dict[tuple[str, tuple[str, ...]], _Watch] = {}

    def find(self, rows: Sequence[int]) -> tuple[Numbers, NDArray[np.bool_]]:
        """The rows' slots, and which of them are still here."""
        wanted = np.array(rows, np.int64)
        slots = np.minimum(self.index[: self.used].searchsorted(wanted), len(self.index) - 1)
        return slots, (self.index[slots] == wanted) & self.alive[slots]

    def slots_left(self, rows: Sequence[int]) -> Numbers:
        slots, here = self.find(rows)
        return slots[here]

    def all_slots(self) -> Numbers:
        return self.alive.nonzero()[0]

    def has(self, field: str, slots: Numbers) -> NDArray[np.bool_]:
        cells = self.cells.get(field)
        return np.zeros(len(slots), np.bool_) if cells is None else cells[slots] != 0

    def state(self, task: str, slots: Numbers) -> NDArray[np.int8]:
        states = self.states.get(task)
        return np.zeros(len(slots), np.int8) if states is None else states[slots]

    def watch(self, task: str, fields: tuple[str, ...]) -> _Watch:
        if (watch := self._watches.get((task, fields))) is None:
            if len(self._watches) >= _WATCHES:
                del self._watches[next(iter(self._watches))]
            ready = self._are_ready(task, fields, np.arange(len(self.alive)))
            watch = self._watches[task, fields] = _Watch(ready)
        return watch

    def _are_ready(self, task: str, fields: Iterable[str], slots: Numbers) -> NDArray[np.bool_]:
        ready: NDArray[np.bool_] = self.alive[slots] & (self.state(task, slots) == FREE)
        for field in fields:
            ready &= self.has(field, slots)
        return ready

    def changed(self, slots: Numbers, task: str | None = None) -> None:
        for key, watch in self._watches.items():
            if task is None or task == key[0]:
                watch.update(slots, self._are_ready(*key, slots))

    def add(self, first: int, count: int) -> Numbers:
        if self.used + count > len(self.index):
            self._repack(count)
        steps, new = np.arange(count), slice(self.used, self.used + count)
        self.index[new], self.ordinal[new] = steps + first, steps + self.added
        self.alive[new] = True
        self.used, self.live, self.added = new.stop, self.live + count, self.added + count
        return np.arange(new.start, new.stop)

    def name(self, rows: Sequence[int], keys: Sequence[str]) -> None:
        self.keys.update(zip(rows, keys, strict=True))
        self.rows_by_key.update(zip(keys, rows, strict=True))

    def common_fields(self, slots: Numbers) -> list[str]:
        return [field for field, cells in self.cells.items() if cells[slots].all()]

    def renumber(self, shift: int) -> None:
        """Raise every index."""
        self.index[: self.used] += shift
        self.custom = {row + shift: values for row, values in self.custom.items()}
        named, self.keys = self.keys, {}
        self.name([row + shift for row in named], list(named.values()))
        for ranks in self.batches.values():
            for rank, batches in ranks.items():
                ranks[rank] = {n: [row + shift for row in rows] for n, rows in batches.items()}

    def note(self, field: str, layout: str) -> None:
        if (last := self.layouts.get(field)) != layout:
            if last is None or parse(layout).is_typed() or not self.filled.get(field):
                self.layouts[field] = layout

    def fill(self, field: str, slots: Numbers, cells: Numbers) -> Numbers:
        """Returns the cells that were there before."""
        if field not in self.cells:
            self.cells[field], self.filled[field] = np.zeros(len(self.index), np.int64), 0
        before: Numbers = self.cells[field][slots[self.has(field, slots)]]
        self.cells[field][slots] = cells
        self.filled[field] += len(slots) - len(before)
        return before

    def mark(self, task: str, slots: Numbers, state: int) -> None:
        if task not in self.states:
            self.states[task], self.consumed[task] = np.zeros(len(self.index), np.int8), 0
        before = int(np.count_nonzero(self.states[task][slots] == CONSUMED))
        self.states[task][slots] = state
        self.consumed[task] += len(slots) * (state == CONSUMED) - before
        self.changed(slots, task)

    def reset(self, task: str | None) -> None:
        for by_task in (self.states, self.consumed, self.batches, self.forgotten):
            for name in [name for name in by_task if task in (None, name)]:
                del by_task[name]
        self._watches.clear()

    def remove(self, slots: Numbers) -> list[Numbers]:
        """Returns the rows' cells."""
        self.alive[slots] = False
        self.live -= len(slots)
        released = []
        for field, cells in self.cells.items():
            released.append((held := cells[slots])[held != 0])
            self.filled[field] -= len(released[-1])
        for task, states in self.states.items():
            self.consumed[task] -= int(np.count_nonzero(states[slots] == CONSUMED))
        for row in self.index[slots].tolist() if self.custom or self.keys else ():
            self.custom.pop(row, None)
            # In a replay, a later row may have taken the key already.
            if (key := self.keys.pop(row, None)) is not None and self.rows_by_key.get(key) == row:
                del self.rows_by_key[key]
        self.changed(slots)
        if self.used > max(2 * self.live, _SMALLEST):
            self._repack(0)
        return released

    def _repack(self, extra: int) -> None:
        keep = self.all_slots()
        size = max(_SMALLEST, 2 * len(keep) + extra)

        def moved(column: NDArray[Any]) -> NDArray[Any]:
            return _padded(column[keep], size)

        any_dead, self.used = len(keep) < self.used, len(keep)
        self.index, self.ordinal, self.alive = map(moved, (self.index, self.ordinal, self.alive))
        self.cells = {name: moved(each) for name, each in self.cells.items() if self.filled[name]}
        self.filled = {name: self.filled[name] for name in self.cells}
        self.layouts = {name: self.layouts[name] for name in self.cells}
        tasks = {name: moved(each) for name, each in self.states.items()}
        self.states = {name: each for name, each in tasks.items() if each.any()}
        self.consumed = {name: self.consumed[name] for name in self.states}
        self._watches.clear()
        if any_dead:
            self._forget_batches()

    def _forget_batches(self) -> None:
        for task, ranks in self.batches.items():
            for rank, batches in ranks.items():
                for number in [n for n, rows in batches.items() if not len(self.slots_left(rows))]:
                    del batches[number]
                    _include(self.forgotten.setdefault(task, {}).setdefault(rank, []), number)

    def has_forgotten(self, task: str, rank: int, number: int) -> bool:
        return bisect.bisect(self.forgotten.get(task, {}).get(rank, []), number) % 2 == 1

    def dump(self) -> tuple[list[Any], list[bytes]]:
        """Plain values and raw columns."""
        batches = [
            [task, rank, list(numbered.items())]
            for task, ranks in self.batches.items()
            for rank, numbered in ranks.items()
        ]
        forgotten = {task: list(ranks.items()) for task, ranks in self.forgotten.items()}
        counts = [len(self.index), self.used, self.live, self.added]
        named = [self.filled, self.consumed, self.layouts, list(self.custom.items())]
        columns: list[NDArray[Any]] = [self.index, self.ordinal, self.alive]
        columns += [*self.cells.values(), *self.states.values()]
        keys = [list(self.keys), list(self.keys.values())]
        return [counts, *named, batches, forgotten, keys], [
            c[: self.used].tobytes() for c in columns
        ]

    @classmethod
    def load(cls, values: list[Any], raw: Iterable[memoryview]) -> Partition:
        self, buffers = cls(), iter(raw)
        counts, self.filled, self.consumed, self.layouts, custom, batches, forgotten, keys = values
        self.name(*keys)
        size, self.used, self.live, self.added = counts

        def column(dtype: type) -> NDArray[Any]:
            return _padded(np.frombuffer(next(buffers), dtype), size)

        self.index, self.ordinal, self.alive = column(np.int64), column(np.int64), column(np.bool_)
        self.cells = {name: column(np.int64) for name in self.filled}
        self.states = {name: column(np.int8) for name in self.consumed}
        self.custom = dict(custom)
        for task, rank, numbered in batches:
            self.batches.setdefault(task, {})[rank] = dict(numbered)
        self.forgotten = {task: dict(ranks) for task, ranks in forgotten.items()}
        return self


def _include(bounds: list[int], number: int) -> None:
    if (at := bisect.bisect(bounds, number)) % 2:
        return
    low, high = max(at - 1, 0), at + 1  # A bound that it shares with a neighbour cancels out.
    bounds[low:high] = sorted({*bounds[low:high]} ^ {number, number + 1})
    if len(bounds) > 2 * _RANGES:
        del bounds[1:3]  # Numbers that skip would otherwise take memory for ever.


def _padded(values: NDArray[Any], size: int) -> NDArray[Any]:
    column = np.zeros(size, values.dtype)
    column[: len(values)] = values
    return column
