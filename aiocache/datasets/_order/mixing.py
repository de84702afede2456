"""The order over several sources, each with its weight.

A source is an endless stream of its own shuffled epochs, and a global batch takes the next few
samples of each. How many is decided as in systematic sampling: the weights lie end to end, the
batch's samples are evenly spaced over them, and an offset moves by the golden ratio at each step.
So every count is its weight's share rounded up or down, and the sum over any run of steps has a
closed form.

That leaves a machine a few samples of other partitions. Where one would cost a whole block, the
counts are decided for one partition's part of the batch, and all partitions take the same.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from aiocache.datasets._order.partitions import Order, running_total
from aiocache.datasets._order.permutation import Ints, draw, shuffled
from aiocache.datasets._order.steps import AT_ONCE, Batch, Steps, partitions_of, share

_ONE, _GOLDEN = 2**64, 0x9E3779B97F4A7C15


class Mark(NamedTuple):
    """How many samples each source had given at some position."""

    epoch: int
    position: int
    taken: list[int]


class MixOrder:
    def __init__(
        self, sources: Sequence[Order], weights: Sequence[float], partitions: int, seed: int
    ) -> None:
        self.sources, self.partitions, self._seed = sources, partitions, seed
        self._lengths = np.array([max(1, source.length) for source in sources])
        self._source_partitions = np.array([source.partitions for source in sources])
        self._parts_alike = partitions if any(each.has_only_blocks for each in sources) else 1
        sums = list(itertools.accumulate(map(Fraction, weights), initial=Fraction()))
        self._bounds = [round(each / sums[-1] * _ONE) for each in sums]

    def counts(self, first: int, steps: int, size: int) -> Ints:
        """What each source gives in all to a run of global batches of one size."""
        offset = _GOLDEN * first + draw(self._seed, "mix")
        parts = 1 if size % self._parts_alike else self._parts_alike
        size //= parts
        sums = [_floor_sum(steps, _ONE, _GOLDEN, bound * size + offset) for bound in self._bounds]
        return np.array([parts * (high - low) for low, high in itertools.pairwise(sums)])

    def _numbered(self, epoch: int, steps: Steps, whole: Steps) -> Iterator[tuple[int, int, int]]:
        """An epoch's steps as arguments of `counts`. `whole` are those of a whole epoch."""
        yield epoch * whole.full + steps.start // steps.size, steps.full, steps.size
        if steps.rest:
            yield epoch, 1, steps.rest

    def taken_in(self, epoch: int, steps: Steps, whole: Steps, done: int) -> Ints:
        """By the first `done` of `steps`."""
        taken = np.zeros_like(self._lengths)
        for first, count, size in self._numbered(epoch, steps, whole):
            taken += self.counts(first, min(count, done), size)
            done -= min(count, done)
        return taken

    def taken_in_epochs(self, first: int, stop: int, whole: Steps) -> Ints:
        runs = self._numbered(first, whole, whole)
        counts = (self.counts(at, n * (stop - first), size) for at, n, size in runs)
        return sum(counts, np.zeros_like(self._lengths))

    def batches(
        self, epoch: int, steps: Steps, whole: Steps, taken: Ints, rank: int, ranks: int
    ) -> Iterator[Batch]:
        """An index is a source's number and an index into that source."""
        own = partitions_of(rank, ranks, self.partitions)
        parts = self._parts(epoch, steps, whole, taken, rank, ranks)
        while some := list(itertools.islice(parts, max(1, AT_ONCE * ranks // steps.size))):
            sources, places = np.concatenate(some, axis=1)
            epochs, positions = np.divmod(places, self._lengths[sources])
            indices = np.empty_like(places)
            for number in np.unique(sources).tolist():
                which = sources == number
                indices[which] = self.sources[number].indices(epochs[which], positions[which])
            homes = (positions % self._source_partitions[sources]).tolist()
            samples = zip(zip(sources.tolist(), indices.tolist(), strict=True), homes, strict=True)
            for part in some:
                batch = list(itertools.islice(samples, part.shape[1]))
                yield [each for each, _ in batch], [each for each, at in batch if at not in own]

    def _parts(
        self, epoch: int, steps: Steps, whole: Steps, taken: Ints, rank: int, ranks: int
    ) -> Iterator[Ints]:
        """For each step, the source of each of the rank's samples, and its place in that stream."""
        for first, count, size in self._numbered(epoch, steps, whole):
            for step in range(first, first + count):
                counts = self.counts(step, 1, size)
                sources = np.repeat(np.arange(len(counts)), counts)
                places = np.arange(size) + (taken - running_total(counts)[:-1])[sources]
                taken = taken + counts
                order = shuffled(size, draw(self._seed, "batch", step))
                if self.partitions > 1:
                    homes = places % self._lengths[sources] % self._source_partitions[sources]
                    order = order[_in_equal_parts(homes[order], self.partitions)]
                # Padding repeats, or the streams would depend on the number of ranks.
                order = np.pad(order, (0, -size % ranks), "symmetric") if size % ranks else order
                part = share(len(order), rank, ranks)
                yield np.array([sources, places])[:, order[part.start : part.stop]]


def _in_equal_parts(homes: Ints, partitions: int) -> Ints:
    """An order by partition, in which what one has too many of fills the gaps of the others."""
    slots = np.arange(len(homes)) * partitions // len(homes)
    quotas, counts = (np.bincount(each, minlength=partitions) for each in (slots, homes))
    by_home = np.argsort(homes, kind="stable")
    turns = np.arange(len(homes)) - np.repeat(running_total(counts)[:-1], counts)
    sample_stays = turns < np.repeat(quotas, counts)
    slot_filled = np.arange(len(homes)) - running_total(quotas)[slots] < counts[slots]
    order = np.empty_like(by_home)
    order[slot_filled], order[~slot_filled] = by_home[sample_stays], by_home[~sample_stays]
    return order


def _floor_sum(count: int, divisor: int, slope: int, offset: int) -> int:
    """The sum of `(slope * n + offset) // divisor` for n below `count`, by Euclid's algorithm."""
    total = 0
    while count > 1:
        total += slope // divisor * (count * (count - 1) // 2) + offset // divisor * count
        slope, offset = slope % divisor, offset % divisor
        count, offset = divmod(slope * count + offset, divisor)
        divisor, slope = slope, divisor
    return total + (offset // divisor if count else 0)
