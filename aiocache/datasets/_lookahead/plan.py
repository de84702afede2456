"""The sampler's order, published by the training process and followed by its workers.

Wrappers and other frameworks strip anything attached to a batch of indices, so the order goes
through shared memory. A worker finds its place by the first index of the batch it is given, and
hints the batches that will come to it after that one: every n-th, for n workers. It marks them, so
that workers who are given batches out of turn share out the rest instead.

It is all advice. A batch that is overwritten or misread costs look-ahead and nothing else.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from aiocache._process.shareable import SharedBuffer
from aiocache._sizes import MIB
from aiocache.datasets._frameworks.ranks import worker_count

#: A dataset's number within the plan, and an index into it.
Sample = tuple[int, Hashable]

#: Batches published, the first of this pass, and whether a worker has followed the plan.
_PUBLISHED, _FIRST, _HAS_WORKERS = 0, 1, 2
_ENTRY = struct.Struct("<QIIQ")
MOST_BATCHES = 4096
#: Samples ahead over all workers, unless told otherwise. It covers 200 ms at 5,000 a second.
SAMPLES_AHEAD = 1024
#: The room of a dataset that only the plan limits.
ANY_NUMBER = 1 << 30
#: Fetched with a worker's first batch. More would take CPU from the batch that the job waits for.
_WITH_FIRST = 64
_MARKS_AT = 64
_ENTRIES_AT = _MARKS_AT + 2 * MOST_BATCHES * 8
_TEXT_AT = _ENTRIES_AT + 2 * MOST_BATCHES * _ENTRY.size
_TEXT = 8 * MIB
_NOTHING = b'[[],[],""]'
#: How far back from the newest batch a sample is looked for.
_SEARCHED = 64 * SAMPLES_AHEAD


class Plan:
    def __init__(self) -> None:
        self.__setstate__((SharedBuffer(_TEXT_AT + _TEXT), os.getpid()))

    def __getstate__(self) -> tuple[SharedBuffer, int]:
        return self._buffer, self.publisher

    def __setstate__(self, state: tuple[SharedBuffer, int]) -> None:
        self._buffer, self.publisher = state
        self._memory = self._buffer.memory
        self.words = memoryview(self._memory)[:_MARKS_AT].cast("Q")
        self._marks = memoryview(self._memory)[_MARKS_AT:_ENTRIES_AT].cast("Q")
        self._cursor = 0

    def begin(self) -> int:
        """Start a pass, which ends the one before. Returns the number of its first batch."""
        self.words[_FIRST], self.words[_HAS_WORKERS] = self.words[_PUBLISHED], 0
        return self.words[_FIRST]

    def abandon(self, first: int) -> None:
        if self.words[_FIRST] == first and self.publisher == os.getpid():
            self.begin()

    def is_marked(self, number: int) -> bool:
        return self._marks[number % len(self._marks)] == number + 1

    def mark(self, number: int) -> None:
        self._marks[number % len(self._marks)] = number + 1

    def publish(self, samples: Sequence[Sample], by_blocks: Sequence[bool] = ()) -> None:
        """`by_blocks` says of each sample whether to fetch its whole block."""
        flags = bytes(by_blocks).hex()
        try:
            columns = [*zip(*samples, strict=True)] or [(), ()]
            text = json.dumps([*columns, flags], separators=(",", ":"), default=_plain).encode()
        except (TypeError, ValueError):
            text = _NOTHING
        text = text if len(text) <= _TEXT // 4 else _NOTHING
        start = self._cursor if self._cursor + len(text) <= _TEXT else 0
        self._cursor = start + len(text)
        number = self.words[_PUBLISHED]
        self._memory[_TEXT_AT + start : _TEXT_AT + self._cursor] = text
        entry = number, start, len(text), xxh3_64_intdigest(text)
        _ENTRY.pack_into(self._memory, _entry_at(number), *entry)
        self.words[_PUBLISHED] = number + 1

    def read(self, number: int) -> tuple[list[Sample], bytes]:
        """What was published."""
        found, start, length, checksum = _ENTRY.unpack_from(self._memory, _entry_at(number))
        text = self._memory[_TEXT_AT + start : _TEXT_AT + start + length]
        if found != number or xxh3_64_intdigest(text) != checksum:
            return [], b""
        numbers, indices, flags = json.loads(text.decode())
        if list in set(map(type, indices)):
            indices = map(hashable, indices)
        return list(zip(numbers, indices, strict=True)), bytes.fromhex(flags)

    def batches_around(self, sample: Sample) -> Iterator[list[Sample]]:
        """The batch of this pass that has the sample, the later ones, and then the earlier ones.
        Nothing if the sample is not found."""
        stop, later, searched = self.words[_PUBLISHED], list[list[Sample]](), 0
        numbers = range(stop - 1, max(self.words[_FIRST], stop - MOST_BATCHES) - 1, -1)
        batches = (self.read(number)[0] for number in numbers)
        for batch in batches:
            later.append(batch)
            if sample in batch:
                yield from itertools.chain(reversed(later), batches)
            if (searched := searched + len(batch)) > _SEARCHED:
                return


def _entry_at(number: int) -> int:
    return _ENTRIES_AT + number % (2 * MOST_BATCHES) * _ENTRY.size


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()


def hashable(index: Any) -> Any:
    """An index as it is after its way through the plan."""
    index = index.tolist() if hasattr(index, "tolist") else index
    return tuple(map(hashable, index)) if isinstance(index, list | tuple) else index


class Follower:
    """One process's place in a plan. `hint` fetches samples, and `room` says how many of a
    dataset's may wait."""

    def __init__(
        self, plan: Plan, hint: Callable[[list[Sample]], None], room: Callable[[int], int]
    ) -> None:
        self._plan = plan
        self._hint = hint
        self._room = room
        self._in_publisher = plan.publisher == os.getpid()
        self._stride = 1 if self._in_publisher else worker_count()
        self._restart()

    def _restart(self) -> None:
        words = self._plan.words
        self._first = words[_FIRST]
        self._read = max(self._first, words[_PUBLISHED] - MOST_BATCHES)
        self._batches: dict[int, list[Sample]] = {}
        self._starting_with: dict[Sample, list[int]] = {}
        self._hinted: set[int] = set()
        #: With no limit on room: the first batch of this process's turn that it has not looked at.
        self._frontier = 0
        #: The samples of those batches whose whole blocks are wanted.
        self.by_blocks: set[Sample] = set()
        self._current: int | None = None
        self._rest: collections.deque[Sample] = collections.deque()

    def reached(self, sample: Sample, *, whole_batch: bool) -> bool:
        """Returns whether the sample is where the plan has it. With `whole_batch`, the samples
        after it in its batch will not be reported."""
        if not whole_batch and self._rest and self._rest[0] == sample:
            self._rest.popleft()
            return True
        words = self._plan.words
        if self._in_publisher and words[_HAS_WORKERS]:
            return False
        if words[_FIRST] != self._first:
            self._restart()
        self._catch_up(words[_PUBLISHED])
        try:
            candidates = self._starting_with.get(sample)
        except TypeError:
            return False
        if candidates:
            if not self._in_publisher:
                words[_HAS_WORKERS] = 1
            self._move_to(candidates, sample)
            if whole_batch:
                self._rest.clear()
            return True
        return False

    def _catch_up(self, published: int) -> None:
        for number in range(max(self._read, published - MOST_BATCHES), published):
            batch, flags = self._plan.read(number)
            if batch:
                with contextlib.suppress(TypeError):
                    self.by_blocks.update(itertools.compress(batch, flags))
                    self._starting_with.setdefault(batch[0], []).append(number)
                    self._batches[number] = batch
        self._read = published
        self._forget_before(published - MOST_BATCHES)

    def _forget_before(self, stop: int) -> None:
        while self._batches and (number := next(iter(self._batches))) < stop:
            batch = self._batches.pop(number)
            first = batch[0]
            if self.by_blocks:
                self.by_blocks.difference_update(batch)
            self._hinted.discard(number)
            self._starting_with[first].remove(number)
            if not self._starting_with[first]:
                del self._starting_with[first]

    def _move_to(self, candidates: list[int], sample: Sample) -> None:
        last, stride = self._current, self._stride
        expected = None if last is None or stride is None else last + stride
        self._current = number = expected if expected in candidates else candidates[0]
        if stride is None and last is not None:
            stride = number - last  # A loader that we do not know takes turns too, we assume.
        batch = self._batches[number]
        samples = [] if number in self._hinted else list(batch)
        if stride:
            skipped = last is not None and (number - last) % stride != 0
            out_of_turn = skipped or bool(samples and self._plan.is_marked(number))
            out_of_turn |= last is None and self._shares_turn(number, stride)
            step = 1 if out_of_turn else stride
            room = min(map(self._room, {owner for owner, _ in batch}))
            room = (min(room, _WITH_FIRST) if last is None else room) - len(batch)
            first = number + step
            if room > ANY_NUMBER // 2 and not out_of_turn:
                first = max(first, self._frontier - (self._frontier - first) % step)
                self._frontier = first + step * len(range(first, self._read, step))
            samples += self._take(first, step, room)
            if last is None and not out_of_turn and self._shares_turn(number, stride):
                samples += self._take(number + 1, 1, room)  # The other began at the same moment.
        self._rest = collections.deque(batch[1:])
        if samples:
            self._hint(samples)
        self._forget_before(number + 1)

    def _shares_turn(self, number: int, stride: int) -> bool:
        """Whether another worker, which was given a batch of this turn, has hinted some of it."""
        marked = filter(self._plan.is_marked, range(number, self._read, stride))
        return not self._hinted.issuperset(marked)

    def _take(self, first: int, step: int, room: int) -> list[Sample]:
        """Mark the batches that nobody has hinted yet, while there is room, and at least one."""
        samples: list[Sample] = []
        is_first = True
        for number in range(first, self._read, step):
            is_own = number in self._hinted
            if is_own or not self._plan.is_marked(number):
                batch = self._batches.get(number, [])
                room -= len(batch)
                if room < 0 and not is_first:
                    break
                is_first = False
                if not is_own and batch:
                    samples += batch
                    self._hinted.add(number)
                    self._plan.mark(number)
        return samples
