"""Which lines an epoch takes and in what order: chosen by one process, read by all.

There are two slots. The next epoch is written into the one that is not in use, and then one word
is changed. So a worker that is still busy with an abandoned epoch never reads half of each.
"""

from __future__ import annotations

import random
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from aiocache.datasets._shareable import SharedBuffer, SharedEpoch

Numbers = NDArray[np.integer[Any]]


class Share(NamedTuple):
    """One file's lines, and how many of them an epoch takes."""

    lines: range
    ratio: float

    @property
    def taken(self) -> int:
        return round(len(self.lines) * self.ratio)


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
    def __init__(self, length: int, lines: int) -> None:
        code = "I" if max(length, lines) < 2**32 else "Q"
        # Pages take no memory until they are written, so ranks cost only those who use them.
        size = 16 + 2 * length * array(code).itemsize
        self.__setstate__((SharedEpoch(), SharedBuffer(size), SharedBuffer(size), code))

    def __getstate__(self) -> tuple[SharedEpoch, SharedBuffer, SharedBuffer, str]:
        return self._state

    def __setstate__(self, state: tuple[SharedEpoch, SharedBuffer, SharedBuffer, str]) -> None:
        self._state = state
        self._changes = state[0]
        self._known: tuple[int, Epoch] | None = None

    def _slot(self, changes: int) -> tuple[memoryview, memoryview, memoryview]:
        _, even, odd, code = self._state
        memory = memoryview((odd if changes % 2 else even).memory)
        body = memory[16:].cast(code)  # type: ignore[call-overload]
        return memory[:16].cast("q"), body[: len(body) // 2], body[len(body) // 2 :]

    def current(self) -> Epoch:
        """The same object until the epoch changes."""
        changes, known = self._changes.value, self._known
        if known is None or known[0] != changes:
            head, lines, ranked = self._slot(changes)
            self._known = known = changes, Epoch(head[0], head[1], lines, ranked)
        return known[1]

    def publish(self, number: int, key: int, lines: Numbers, ranked: Numbers | None) -> None:
        changes = self._changes.value + 1
        head, own_lines, own_ranked = self._slot(changes)
        head[0], head[1] = number, key
        np.asarray(own_lines)[:] = lines
        if ranked is not None:
            np.asarray(own_ranked)[:] = ranked
        self._changes.value = changes


def key_of(seed: int, epoch: int) -> int:
    return xxh3_64_intdigest(b"%d %d" % (seed, epoch)) >> 1


def quick_order(shares: Sequence[Share], shuffle: bool, key: int) -> Numbers:
    """Unshuffled, lines keep their order. A ratio above 1 takes them all, and then more again."""
    # Unlike numpy's newer generators, this one gives the same numbers in every version.
    generator = np.random.RandomState([key >> 32, key & 0xFFFFFFFF])
    parts = []
    for share in filter(lambda share: share.taken, shares):
        lines = np.arange(share.lines.start, share.lines.stop)
        passes, more = divmod(share.taken, len(lines))
        parts += [lines] * passes
        if more:
            chosen = np.arange(len(lines)) < more
            generator.shuffle(chosen)
            parts.append(lines[chosen])
    order = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if shuffle:
        generator.shuffle(order)
    return order


def paddleocr_order(shares: Sequence[Share], training: bool, shuffle: bool, seed: int) -> Numbers:
    order = array("q")
    for share in shares:
        drawn = training or share.ratio < 1
        order.extend(random.Random(seed).sample(share.lines, share.taken) if drawn else share.lines)
    if training and shuffle:
        random.Random(seed).shuffle(order)
    return np.frombuffer(order, np.int64)
