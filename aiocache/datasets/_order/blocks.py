"""The order over samples that lie in files: it needs only a window of blocks at a time.

Files are dealt into partitions, the same in every epoch, and one may straddle two. An epoch
shuffles a partition's files and takes them in *rounds*, so that no table grows with the samples.
A round shuffles its blocks and cuts them into *groups* of equal bytes. Each group's samples are
shuffled and spread evenly over the next `depth` *slices* of the order, and each slice is shuffled:

    slice     0   1   2   3   4
    group 0   a   a   a
    group 1       b   b   b
    group 2           c   c   c

So the window of `depth` groups slides by one group a slice, which spreads the downloads, and it
starts with one group, which gives an early first batch.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from aiocache._sizes import MIB
from aiocache.datasets._order.partitions import Order, run_of, running_total
from aiocache.datasets._order.permutation import Ints, draw, permute, scramble, shuffled
from aiocache.datasets._order.storage import Storage, first_of

_DEEPEST = 32
_ROUND_BLOCKS = 1 << 14
_MOST_AHEAD = 64 * MIB
#: A request for one sample is taken to cost as much as this many bytes. A subset that is sparser
#: is read sample by sample.
_REQUEST_COST = 2 * MIB


class _Spans(NamedTuple):
    """Runs of the dataset's samples, numbered in stored order, each within one file."""

    files: Ints
    starts: Ints
    stops: Ints

    def take(self, which: Ints | slice) -> _Spans:
        return _Spans(self.files[which], self.starts[which], self.stops[which])


class BlockOrder(Order):
    """Without `shuffle`, each partition is one run of the files, read forward."""

    def __init__(
        self, storage: Storage, partitions: int, seed: int, window: int, shuffle: bool
    ) -> None:
        self._storage, self._seed, self._window, self._shuffle = storage, seed, window, shuffle
        #: Bytes to fetch ahead of the window.
        self.ahead = min(window // 8, _MOST_AHEAD)
        self.has_only_blocks = storage.has_only_blocks
        self._file_firsts = firsts = running_total(storage.counts)
        self._by_place = self._picks = None
        if storage.picks is not None:
            self._by_place = np.argsort(storage.picks, kind="stable")
            self._picks = storage.picks[self._by_place]
        bounds = self._count_before(firsts)
        super().__init__(int(bounds[-1]), partitions)
        files = shuffled(len(storage.counts), draw(seed, "deal"))
        files = files if shuffle else np.arange(len(files))
        files = files[np.diff(bounds)[files] > 0]
        self._dealt = _Spans(files, bounds[files], bounds[files + 1])
        self._dealt_firsts = running_total(self._dealt.stops - self._dealt.starts)
        self._partition_firsts = self._bounds()
        self._rounds_of = functools.lru_cache(2 * self.partitions)(self._find_rounds)
        self._round = functools.lru_cache(2 * self.partitions)(self._make_round)

    def _count_before(self, stored: Ints) -> Ints:
        """How many of the dataset's samples lie before each stored one."""
        return stored if self._picks is None else np.searchsorted(self._picks, stored)

    @functools.cached_property
    def block_size(self) -> int:
        """The mean, over the blocks that the dataset has samples in."""
        blocks, size = self._touched
        return max(1, size // max(1, blocks))

    @property
    def sample_size(self) -> int:
        """Bytes read for each sample."""
        return max(1, self._touched[1] // max(1, self.length))

    @functools.cached_property
    def _touched(self) -> tuple[int, int]:
        counts, sizes, blocks = self._storage[:3]
        if self._picks is None:
            return int(blocks[counts > 0].sum()), int(sizes[counts > 0].sum())
        touched, block_sizes = self._blocks(self._dealt)
        return len(touched.files), int(block_sizes.sum())

    def pays(self) -> bool:
        """Whether reading whole blocks is cheaper than a request for each sample."""
        if self.has_only_blocks:
            return True
        stored = int(self._storage.sizes.sum()) // max(1, int(self._file_firsts[-1]))
        return self.sample_size <= max(_REQUEST_COST, 2 * stored)

    def held(self, samples: int = 0) -> int:
        """Bytes of one partition that are in use at a time, by readers that many samples apart."""
        window = self._window * self._shuffle + 2 * self.ahead + self.block_size
        window += samples * self.sample_size
        return min(window, self._touched[1] // self.partitions) + self.block_size

    def indices(self, epochs: Ints, positions: Ints) -> Ints:
        offsets, parts = np.divmod(positions, self.partitions)
        if self._shuffle:
            found = np.empty_like(positions)
            pairs = epochs * self.partitions + parts
            for pair in np.unique(pairs).tolist():
                which = pairs == pair
                epoch, partition = divmod(pair, self.partitions)
                found[which] = self._shuffled(epoch, partition, offsets[which])
        else:
            found = self._partition_firsts[parts] + offsets
        return found if self._by_place is None else self._by_place[found]

    def _shuffled(self, epoch: int, partition: int, offsets: Ints) -> Ints:
        firsts = self._rounds_of(epoch, partition)[2]
        rounds, found = run_of(firsts, offsets), np.empty_like(offsets)
        for number in np.unique(rounds).tolist():
            which = rounds == number
            found[which] = self._round(epoch, partition, number).at(offsets[which] - firsts[number])
        return found

    def _find_rounds(self, epoch: int, partition: int) -> tuple[_Spans, Ints, Ints]:
        """The partition's files in this epoch's order, then each round's first file and sample."""
        start, stop = self._partition_firsts[partition : partition + 2]
        first, last = run_of(self._dealt_firsts, np.array([start, stop - 1]))
        files, starts, stops = (
            column.copy() for column in self._dealt.take(slice(first, last + 1))
        )
        starts[0] += start - self._dealt_firsts[first]
        stops[-1] -= self._dealt_firsts[last + 1] - stop
        order = shuffled(len(files), draw(self._seed, "files", epoch, partition))
        spans = _Spans(files, starts, stops).take(order)
        cuts = _cut(self._storage.blocks[spans.files], _ROUND_BLOCKS)
        return spans, cuts, running_total(spans.stops - spans.starts)[cuts]

    def _make_round(self, epoch: int, partition: int, number: int) -> _Round:
        spans, cuts, _ = self._rounds_of(epoch, partition)
        blocks, sizes = self._blocks(spans.take(slice(cuts[number], cuts[number + 1])))
        return _Round(blocks, sizes, self._window, draw(self._seed, epoch, partition, number))

    def _blocks(self, spans: _Spans) -> tuple[_Spans, Ints]:
        """The spans cut at their blocks' ends, and the bytes of those blocks."""
        counts, sizes, blocks = self._storage[:3]
        owners = np.repeat(np.arange(len(spans.files)), blocks[spans.files])
        numbers = np.arange(len(owners)) - running_total(blocks[spans.files])[owners]
        files, starts, stops = spans.take(owners)
        ends = (
            self._file_firsts[files] + first_of(numbers + n, counts[files], blocks[files])
            for n in (0, 1)
        )
        cut = _Spans(files, *(np.clip(self._count_before(end), starts, stops) for end in ends))
        cut = cut.take(np.flatnonzero(cut.stops > cut.starts))
        return cut, np.maximum(1, sizes[cut.files] // blocks[cut.files])


class _Round:
    def __init__(self, blocks: _Spans, sizes: Ints, window: int, key: int) -> None:
        order = shuffled(len(sizes), key)
        self._starts, sizes = blocks.starts[order], sizes[order]
        self._block_firsts = running_total(blocks.stops[order] - self._starts)
        self._group_key, self._slice_key = draw(key, "group"), draw(key, "slice")
        self._depth = depth = max(1, min(_DEEPEST, window * len(sizes) // int(sizes.sum())))
        self._group_firsts = self._block_firsts[_cut(sizes, max(1, window // depth))]
        self._group_counts = counts = np.diff(self._group_firsts)
        # Row s, column j: how many samples slice s has of group s - j.
        shares = np.zeros((len(counts) + depth - 1, depth), np.int64)
        for j in range(depth):
            shares[j : j + len(counts), j] = counts * (j + 1) // depth - counts * j // depth
        self._share_firsts = running_total(shares.ravel())
        self._slice_firsts = self._share_firsts[::depth]

    def at(self, offsets: Ints) -> Ints:
        slices = run_of(self._slice_firsts, offsets)
        firsts = self._slice_firsts[slices]
        counts = self._slice_firsts[slices + 1] - firsts
        offsets = firsts + permute(offsets - firsts, counts, scramble(self._slice_key, slices))

        shares = run_of(self._share_firsts, offsets)
        ages = shares % self._depth
        groups = slices - ages
        counts = self._group_counts[groups]
        within = counts * ages // self._depth + offsets - self._share_firsts[shares]
        within = permute(within, counts, scramble(self._group_key, groups))

        offsets = self._group_firsts[groups] + within
        blocks = run_of(self._block_firsts, offsets)
        found: Ints = self._starts[blocks] + offsets - self._block_firsts[blocks]
        return found


def _cut(weights: Ints, size: int) -> Ints:
    """The bounds of runs that weigh about `size`, none of them empty."""
    runs = running_total(weights)[:-1] // size
    return np.append(np.flatnonzero(np.diff(runs, prepend=-1)), len(weights))
