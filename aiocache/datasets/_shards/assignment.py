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


class WorkerId(NamedTuple):
    rank: int
    ranks: int
    worker: int
    #: 0 in a process that is no worker.
    workers: int


class OrderSettings(NamedTuple):
    """The arguments of a dataset that decide the order of its samples."""

    shuffle: bool
    buffer_size: int
    seed: int
    batch_size: int
    remainder: str

    def samples_per_rank(self, samples: int, ranks: int) -> int:
        whole, rest = divmod(samples, ranks * self.batch_size)
        return (whole + (rest > 0 and self.remainder == "pad")) * self.batch_size


class PassSettings(NamedTuple):
    """The rest of what decides a pass."""

    epoch: int
    worker_id: WorkerId
    #: A worker gives a multiple of this many samples, except the one with the rank's last.
    unit: int
    fixed_shares: bool = True


class ShardPart(NamedTuple):
    """Some of a shard's samples. Without counts, `stop` is -1."""

    shard: int
    first: int
    stop: int


class Assignment:
    """The parts, and how many samples to take from which sample of part 0 on."""

    def __init__(
        self,
        order: OrderSettings,
        settings: PassSettings,
        shards: int,
        counts: Sequence[int] | None,
    ) -> None:
        self._order, self._settings = order, settings
        self._is_fixed = settings.fixed_shares and settings.worker_id.ranks > 1
        self._parts = [ShardPart(n, 0, -1 if counts is None else counts[n]) for n in range(shards)]
        self._parts = [part for part in self._parts if part.stop]
        self._shuffle("deal" if self._is_fixed else settings.epoch)
        self.first = 0
        #: None if there are no counts.
        self.quota: int | None = None
        #: Of a shard's samples, those whose number leaves `turn` when divided by `sharers`.
        self.turn, self.sharers = 0, 1
        rank, ranks, worker, workers = settings.worker_id
        (self._deal if counts is None else self._cut)(rank, ranks, worker, max(1, workers))

    def _shuffle(self, key: object) -> None:
        if self._order.shuffle:
            self._parts.sort(key=lambda part: draw(self._order.seed, key, part.shard))

    def _deal(self, rank: int, ranks: int, worker: int, workers: int) -> None:
        reader, readers = worker * ranks + rank, ranks * workers
        if (shards := len(self._parts)) >= readers:
            self._parts = self._parts[reader::readers]
            self._shuffle(self._settings.epoch)
        else:
            self.turn, shared = divmod(reader, shards)
            self._parts, self.sharers = [self._parts[shared]], len(range(shared, readers, shards))

    def _firsts(self) -> list[int]:
        return list(
            itertools.accumulate((part.stop - part.first for part in self._parts), initial=0)
        )

    def _cut(self, rank: int, ranks: int, worker: int, workers: int) -> None:
        order, (epoch, _, unit, _) = self._order, self._settings
        shards, total = len(self._parts), self._firsts()[-1]
        own = order.samples_per_rank(total, ranks)
        each, more = divmod(-(-own // unit), workers)
        start, stop = (min(own, (n * each + min(n, more)) * unit) for n in (worker, worker + 1))
        self.quota = stop - start
        if not self.quota:
            return
        if self._is_fixed:
            first = rank * total // ranks
            self._keep(first, max(first + 1, (rank + 1) * total // ranks))
            self._shuffle(epoch)
        else:
            start += rank * own
        # Or else a lone shard would be divided, and its remainder dropped, alike in every epoch.
        if order.shuffle and shards < ranks * workers + 1:
            start += draw(order.seed, epoch)
        firsts = self._firsts()
        part = bisect.bisect_right(firsts, start % firsts[-1]) - 1
        self.first = self._parts[part].first + start % firsts[-1] - firsts[part]
        self._parts = self._parts[part:] + self._parts[:part]

    def _keep(self, start: int, stop: int) -> None:
        self._parts = [
            ShardPart(part.shard, max(0, start - first), min(part.stop, stop - first))
            for part, first in zip(self._parts, self._firsts(), strict=False)
            if first < stop and first + part.stop > start
        ]

    def part(self, number: int) -> ShardPart | None:
        if self.quota is None:
            return self._parts[number] if number < len(self._parts) else None
        return self._parts[number % len(self._parts)]

    def after(self, number: int, sample: int, left: int) -> Iterator[int]:
        """The shards still to come, with `left` samples to read from `sample` of a part on."""
        if self.quota is None:
            yield from (part.shard for part in self._parts[number + 1 :])
            return
        left -= self._parts[number % len(self._parts)].stop - sample
        while left > 0:
            number += 1
            part = self._parts[number % len(self._parts)]
            left -= part.stop - part.first
            yield part.shard
