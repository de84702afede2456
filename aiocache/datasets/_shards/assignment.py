"""Which samples one worker of one rank reads in an epoch. No I/O.

Given counts, the shards are dealt by the seed alone and cut into a share for each rank, so a rank
has the same samples in every epoch. Its share, in the epoch's order, forms a ring. It takes a whole
number of batches from the ring, and divides them among its workers. Padding, and whatever replaces
a skipped sample, is simply what comes next on the ring.

Without counts, whole shards are dealt out. If there are too few, those who share one take turns.

States of format 1 were saved when each epoch dealt the shards anew, with one ring for all ranks.
They finish their epoch that way.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from aiocache.datasets._order.permutation import draw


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

    def samples_per_rank(self, samples: int, ranks: int) -> int:
        whole, rest = divmod(samples, ranks * self.batch_size)
        return (whole + (rest > 0 and self.remainder == "pad")) * self.batch_size


class Dealing(NamedTuple):
    """The rest of what decides a pass."""

    epoch: int
    seat: Seat
    #: A worker gives a multiple of this many samples, except the one with the rank's last.
    unit: int
    fixed_shares: bool = True


class Leg(NamedTuple):
    """Some of a shard's samples. Without counts, `stop` is -1."""

    shard: int
    first: int
    stop: int


class Plan:
    """The legs, and how many samples to take from which sample of leg 0 on."""

    def __init__(
        self, order: Order, dealing: Dealing, shards: int, counts: Sequence[int] | None
    ) -> None:
        self._order, self._dealing = order, dealing
        self._is_fixed = dealing.fixed_shares and dealing.seat.ranks > 1
        self._legs = [Leg(n, 0, -1 if counts is None else counts[n]) for n in range(shards)]
        self._legs = [leg for leg in self._legs if leg.stop]
        self._shuffle("deal" if self._is_fixed else dealing.epoch)
        self.first = 0
        #: None if there are no counts.
        self.quota: int | None = None
        #: Of a shard's samples, those whose number leaves `turn` when divided by `sharers`.
        self.turn, self.sharers = 0, 1
        if counts is None:
            self._deal(dealing.seat)
        else:
            self._cut(dealing.seat)

    def _shuffle(self, key: object) -> None:
        if self._order.shuffle:
            self._legs.sort(key=lambda leg: draw(self._order.seed, key, leg.shard))

    def _deal(self, seat: Seat) -> None:
        place, places = seat.worker * seat.ranks + seat.rank, seat.ranks * max(1, seat.workers)
        if (shards := len(self._legs)) >= places:
            self._legs = self._legs[place::places]
            self._shuffle(self._dealing.epoch)
        else:
            self.turn, shared = divmod(place, shards)
            self._legs, self.sharers = [self._legs[shared]], len(range(shared, places, shards))

    def _firsts(self) -> list[int]:
        return list(itertools.accumulate((leg.stop - leg.first for leg in self._legs), initial=0))

    def _cut(self, seat: Seat) -> None:
        order, (epoch, _, unit, _) = self._order, self._dealing
        shards, total = len(self._legs), self._firsts()[-1]
        own = order.samples_per_rank(total, seat.ranks)
        each, more = divmod(-(-own // unit), max(1, seat.workers))
        start, stop = (
            min(own, (worker * each + min(worker, more)) * unit)
            for worker in (seat.worker, seat.worker + 1)
        )
        self.quota = stop - start
        if not self.quota:
            return
        if self._is_fixed:
            first = seat.rank * total // seat.ranks
            self._keep(first, max(first + 1, (seat.rank + 1) * total // seat.ranks))
            self._shuffle(epoch)
        else:
            start += seat.rank * own
        # Or else a lone shard would be divided, and its remainder dropped, alike in every epoch.
        if order.shuffle and shards < seat.ranks * max(1, seat.workers) + 1:
            start += draw(order.seed, epoch)
        firsts = self._firsts()
        leg = bisect.bisect_right(firsts, start % firsts[-1]) - 1
        self.first = self._legs[leg].first + start % firsts[-1] - firsts[leg]
        self._legs = self._legs[leg:] + self._legs[:leg]

    def _keep(self, start: int, stop: int) -> None:
        self._legs = [
            Leg(leg.shard, max(0, start - first), min(leg.stop, stop - first))
            for leg, first in zip(self._legs, self._firsts(), strict=False)
            if first < stop and first + leg.stop > start
        ]

    def leg(self, number: int) -> Leg | None:
        if self.quota is None:
            return self._legs[number] if number < len(self._legs) else None
        return self._legs[number % len(self._legs)]

    def after(self, number: int, sample: int, left: int) -> Iterator[int]:
        """The shards still to come, with `left` samples to read from `sample` of a leg on."""
        if self.quota is None:
            yield from (leg.shard for leg in self._legs[number + 1 :])
            return
        left -= self._legs[number % len(self._legs)].stop - sample
        while left > 0:
            number += 1
            leg = self._legs[number % len(self._legs)]
            left -= leg.stop - leg.first
            yield leg.shard
