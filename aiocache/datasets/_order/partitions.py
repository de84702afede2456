"""Orders over samples that lie apart, so that any of them is as cheap to read as any other."""

from __future__ import annotations

import numpy as np

from aiocache.datasets._order.permutation import Ints, draw, permute, scramble


class Order:
    """The dataset's own order. Subclasses deal and shuffle."""

    #: Whether any sample costs its whole block.
    has_only_blocks = False

    def __init__(self, length: int, partitions: int = 1) -> None:
        self.length = length
        #: No partition is empty.
        self.partitions = max(1, min(partitions, length))

    def indices(self, epochs: Ints, positions: Ints) -> Ints:
        """The dataset's index at each position of the epoch beside it."""
        return positions

    def sizes(self, partitions: Ints) -> Ints:
        return (self.length - partitions + self.partitions - 1) // self.partitions

    def _bounds(self) -> Ints:
        """Where each partition would start, and the last end, if they lay one after another."""
        return running_total(self.sizes(np.arange(self.partitions)))


class Shuffled(Order):
    def __init__(self, length: int, partitions: int, seed: int) -> None:
        super().__init__(length, partitions)
        self._deal, self._shuffle = draw(seed, "deal"), draw(seed, "shuffle")

    def indices(self, epochs: Ints, positions: Ints) -> Ints:
        offsets, parts = np.divmod(positions, self.partitions)
        offsets = permute(offsets, self.sizes(parts), scramble(self._shuffle, epochs, parts))
        if self.partitions == 1:
            return offsets
        return permute(offsets * self.partitions + parts, self.length, self._deal)


class Redrawn(Order):
    """For a dataset that puts its samples at other indices in each epoch. `samples` says which is
    at each index now. They are dealt by that, so that a sample stays in its partition."""

    def __init__(self, samples: Ints, partitions: int, seed: int, shuffle: bool) -> None:
        super().__init__(len(samples), partitions)
        self._dealt = np.argsort(scramble(draw(seed, "deal"), samples), kind="stable")
        self._firsts = self._bounds()
        for part in np.split(self._dealt, self._firsts[1:-1]):
            part.sort()
        self._shuffle = draw(seed, "shuffle") if shuffle else None

    def indices(self, epochs: Ints, positions: Ints) -> Ints:
        offsets, parts = np.divmod(positions, self.partitions)
        if self._shuffle is not None:
            offsets = permute(offsets, self.sizes(parts), scramble(self._shuffle, epochs, parts))
        indices: Ints = self._dealt[self._firsts[parts] + offsets]
        return indices


def running_total(counts: Ints) -> Ints:
    """From 0, so it is one longer."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def run_of(firsts: Ints, values: Ints) -> Ints:
    """Which run each value lies in, given a running total of the runs' lengths."""
    return np.searchsorted(firsts, values, side="right") - 1
