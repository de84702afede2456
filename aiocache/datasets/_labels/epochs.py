"""Which lines an epoch takes and in what order: chosen by one process, read by all.

There are two slots. The next epoch is written into the one that is not in use, and then one word
is changed. So a worker that is still busy with an abandoned epoch never reads half of each.
"""

from __future__ import annotations

import itertools
import math
import numbers
import random
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from aiocache._process.shareable import SharedBuffer
from aiocache._sizes import format_size
from aiocache.datasets._order.permutation import draw, shuffled
from aiocache.stores.budgets import usable_memory

Numbers = NDArray[np.integer[Any]]

#: What a sample of an epoch may take: its place in both slots, and the arrays that draw it.
_BYTES_EACH = 32


class FileLines(NamedTuple):
    """One file's lines, and how many of them an epoch takes."""

    lines: range | array[int]
    ratio: float

    @property
    def taken(self) -> int:
        return round(len(self.lines) * self.ratio)

    def numbers(self) -> NDArray[np.int64]:
        lines = self.lines
        return np.arange(lines.start, lines.stop) if isinstance(lines, range) else np.asarray(lines)


class Epoch(NamedTuple):
    number: int
    #: Stands for the seed and the number in all that is drawn during this epoch.
    key: int
    #: The line at each index, and the index at each rank if the dataset has ranks.
    lines: memoryview
    ranked: memoryview

    def draw(self, index: int, purpose: int = 0) -> int:
        return xxh3_64_intdigest(b"%d %d" % (index, purpose), self.key)


class Epochs:
    """One buffer, since each costs a descriptor: the counts of changes and of draws, then the two
    slots."""

    def __init__(self, length: int, lines: int) -> None:
        if (needed := length * _BYTES_EACH) > usable_memory() // 2:
            raise ValueError(
                f"An epoch of {length:,} samples needs {format_size(needed)}, which is over half"
                " of the memory here. Lower the ratios, and train for more epochs."
            )
        code = "I" if max(length, lines) < 2**32 else "Q"
        # Pages take no memory until they are written, so ranks cost only those who use them.
        size = 16 + 2 * length * array(code).itemsize
        self.__setstate__((SharedBuffer(16 + 2 * size), code))

    def __getstate__(self) -> tuple[SharedBuffer, str]:
        return self._state

    def __setstate__(self, state: tuple[SharedBuffer, str]) -> None:
        self._state = state
        self._changes = memoryview(state[0].memory)[:16].cast("q")
        self._known: tuple[int, Epoch] | None = None

    def _slot(self, changes: int) -> tuple[memoryview, memoryview, memoryview]:
        buffer, code = self._state
        size = (len(buffer.memory) - 16) // 2
        memory = memoryview(buffer.memory)[16 + changes % 2 * size :][:size]
        body = memory[16:].cast(code)  # type: ignore[call-overload]
        return memory[:16].cast("q"), body[: len(body) // 2], body[len(body) // 2 :]

    def current(self) -> Epoch:
        """The same object until the epoch changes."""
        changes, known = self._changes[0], self._known
        if known is None or known[0] != changes:
            head, lines, ranked = self._slot(changes)
            self._known = known = changes, Epoch(head[0], head[1], lines, ranked)
        return known[1]

    def publish(self, number: int, key: int, lines: Numbers, ranked: Numbers | None) -> None:
        changes = self._changes[0] + 1
        head, own_lines, own_ranked = self._slot(changes)
        head[0], head[1] = number, key
        np.asarray(own_lines)[:] = lines
        if ranked is not None:
            np.asarray(own_ranked)[:] = ranked
        self._changes[0], self._changes[1] = changes, self._changes[1] + 1

    @property
    def draws(self) -> int:
        """How often lines have been published."""
        return self._changes[1]

    def rekey(self, number: int, key: int) -> None:
        """Keep the lines, and change all else that is drawn."""
        changes = self._changes[0]
        head = self._slot(changes)[0]
        head[0], head[1] = number, key
        self._changes[0] = changes + 2  # The same slot.


def key_of(seed: int, epoch: int) -> int:
    return xxh3_64_intdigest(b"%d %d" % (seed, epoch)) >> 1


def default_order(files: Sequence[FileLines], shuffle: bool, key: int) -> Numbers:
    """Unshuffled, lines keep their order. A ratio above 1 takes them all, and then more again."""
    # Unlike numpy's newer generators, this one gives the same numbers in every version.
    generator = np.random.RandomState([key >> 32, key & 0xFFFFFFFF])
    parts = []
    for file in filter(lambda file: file.taken, files):
        lines = file.numbers()
        passes, more = divmod(file.taken, len(lines))
        parts += [lines] * passes
        if more:
            chosen = np.arange(len(lines)) < more
            generator.shuffle(chosen)
            parts.append(lines[chosen])
    order = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if shuffle:
        generator.shuffle(order)
    return order


def paddleocr_order(
    files: Sequence[FileLines], training: bool, shuffle: bool, seed: int
) -> Numbers:
    order = array("q")
    for file in files:
        drawn = training or file.ratio < 1
        order.extend(random.Random(seed).sample(file.lines, file.taken) if drawn else file.lines)
    if training and shuffle:
        random.Random(seed).shuffle(order)
    return np.frombuffer(order, np.int64)


def split_lines(
    files: Sequence[FileLines], names: Sequence[str], sizes: Iterable[float], seed: int
) -> list[list[FileLines]]:
    """For each part, its lines of each file. A file that is named twice is divided only once."""
    firsts, total = {}, 0
    for name, file in zip(names, files, strict=True):
        if name not in firsts:
            firsts[name], total = total, total + len(file.lines)
    counts = _counts(list(sizes), total)
    owners = np.empty(total, np.intp)
    owners[shuffled(total, draw(seed, "split"))] = np.repeat(np.arange(len(counts)), counts)

    def part_of(file: FileLines, name: str, part: int) -> FileLines:
        chosen = owners[firsts[name] :][: len(file.lines)] == part
        return file._replace(lines=array("q", file.numbers()[chosen].tobytes()))

    named = list(zip(files, names, strict=True))
    return [[part_of(*each, part) for each in named] for part in range(len(counts))]


def _counts(sizes: list[float], total: int) -> list[int]:
    if all(isinstance(size, numbers.Real) and size > 0 for size in sizes):
        if all(isinstance(size, numbers.Integral) for size in sizes) and sum(sizes) == total:
            return list(map(int, sizes))
        if math.isclose(sum(sizes), 1):
            ends = [round(end * total) for end in itertools.accumulate(sizes)]
            return np.diff([0, *ends[:-1], total]).tolist()  # type: ignore[no-any-return]
    raise ValueError(
        f"The sizes {sizes} must be fractions that add up to 1, or numbers of lines that add up to"
        f" {total}."
    )
