"""Which samples one worker of one rank reads in an epoch. No I/O.

Given counts, the shards in the epoch's order form a ring of samples. Each rank takes an equal arc,
a whole number of batches long, and divides it among its workers by whole batches. Padding, and
whatever replaces a skipped sample, is simply what comes next on the ring.

Without counts, whole shards are dealt out. If there are too few, those who share one take turns.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest


class Seat(NamedTuple):
    rank: int
    ranks: int
    worker: int
    #: 0 in a process that is no worker.
    workers: int


class Order(NamedTuple):
    """The arguments of a dataset that decide the order of its samples."""

    shuffle: bool
    buffer_size: int
    seed: int
    batch_size: int
    remainder: str

    def batches_per_rank(self, samples: int, ranks: int) -> int:
        whole, rest = divmod(samples, ranks * self.batch_size)
        return whole + (rest > 0 and self.remainder == "pad")


def draw(*numbers: object) -> int:
    """A random number that no version of Python or numpy can change."""
    return xxh3_64_intdigest(repr(numbers).encode())


class Plan:
    """The shard of each *leg*, and how many samples to take from which sample of leg 0 on."""

    def __init__(
        self, order: Order, epoch: int, seat: Seat, shards: int, counts: Sequence[int] | None
    ) -> None:
        self._legs = [n for n in range(shards) if counts is None or counts[n]]
        if order.shuffle:
            self._legs.sort(key=lambda number: draw(order.seed, epoch, number))
        self._counts = counts
        self.first = 0
        #: None if there are no counts.
        self.quota: int | None = None
        #: Of a shard's samples, those whose number leaves `turn` when divided by `sharers`.
        self.turn, self.sharers = 0, 1
        if counts is None:
            self._deal(seat)
        else:
            self._cut(order, epoch, seat, [counts[number] for number in self._legs])

    def _deal(self, seat: Seat) -> None:
        place, places = seat.worker * seat.ranks + seat.rank, seat.ranks * max(1, seat.workers)
        if (shards := len(self._legs)) >= places:
            self._legs = self._legs[place::places]
        else:
            self.turn, shared = divmod(place, shards)
            self._legs, self.sharers = [self._legs[shared]], len(range(shared, places, shards))

    def _cut(self, order: Order, epoch: int, seat: Seat, counts: list[int]) -> None:
        firsts = list(itertools.accumulate(counts, initial=0))
        batches = order.batches_per_rank(firsts[-1], seat.ranks)
        each, more = divmod(batches, max(1, seat.workers))
        self.quota = (each + (seat.worker < more)) * order.batch_size
        if not self.quota:
            return
        start = (
            seat.rank * batches + seat.worker * each + min(seat.worker, more)
        ) * order.batch_size
        # Or else a lone shard would be divided, and its remainder dropped, alike in every epoch.
        if order.shuffle and len(counts) < seat.ranks * max(1, seat.workers) + 1:
            start += draw(order.seed, epoch)
        leg = bisect.bisect_right(firsts, start % firsts[-1]) - 1
        self.first = start % firsts[-1] - firsts[leg]
        self._legs = self._legs[leg:] + self._legs[:leg]

    def shard(self, leg: int) -> int | None:
        if self._counts is None:
            return self._legs[leg] if leg < len(self._legs) else None
        return self._legs[leg % len(self._legs)]

    def after(self, leg: int, taken: int, left: int) -> Iterator[int]:
        """The shards still to come, when `left` samples follow the first `taken` of this leg."""
        if self._counts is None:
            yield from itertools.islice(self._legs, leg + 1, None)
            return
        left += taken
        while (left := left - self._counts[self._legs[leg % len(self._legs)]]) > 0:
            leg += 1
            yield self._legs[leg % len(self._legs)]
