"""How a dataset's samples lie in files, as far as the order needs to know.

A *block* is a run of one file's samples that is read with one request. A file is cut into blocks
of equal sample counts, so that the sampler and the workers agree on them without the file's index.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np

from aiocache._sizes import KIB, MIB
from aiocache.datasets._order.partitions import running_total
from aiocache.datasets._order.permutation import Ints

N = TypeVar("N", int, Ints)

#: Long enough that a request's latency hardly counts, and short enough for a default window to mix
#: over a hundred.
BLOCK = 4 * MIB
#: What a sample is taken to weigh where nothing tells.
USUAL_SAMPLE = 100 * KIB
#: Small data is cut finer, so that a block which two machines need costs little: into this many
#: blocks, as long as each keeps this many samples.
_LEAST_BLOCKS, _LEAST_SAMPLES = 64, 16


class Storage(NamedTuple):
    """By file: its samples, its bytes and its blocks. Samples are numbered through all files."""

    counts: Ints
    sizes: Ints
    blocks: Ints
    #: The number of the sample at each of the dataset's indices. None if that is the index itself.
    picks: Ints | None = None
    #: Whether any sample costs its whole block, as in a table.
    has_only_blocks: bool = False

    @classmethod
    def of_files(cls, counts: Ints, sizes: Ints, can_cut: Ints) -> Self:
        """A file that cannot be read in parts is one block."""
        fine = np.ceil(sizes * (_LEAST_BLOCKS / max(1, int(sizes.sum())))).astype(np.int64)
        blocks = np.maximum(-(-sizes // BLOCK), np.minimum(fine, counts // _LEAST_SAMPLES))
        return cls(counts, sizes, np.maximum(1, np.minimum(blocks, counts) * can_cut))

    @classmethod
    def of_loose(cls, length: int) -> Self:
        """Samples that are not in files, for joining with some that are."""
        counts = np.diff([*range(0, length, 1 << 16), length])
        return cls.of_files(counts, counts * USUAL_SAMPLE, np.ones_like(counts))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        counts, sizes, blocks = (np.concatenate([part[n] for part in parts]) for n in range(3))
        has_only_blocks = any(part.has_only_blocks for part in parts)
        if all(part.picks is None for part in parts):
            return cls(counts, sizes, blocks, None, has_only_blocks)
        firsts = running_total(np.array([part.counts.sum() for part in parts]))
        picks = [
            (np.arange(part.counts.sum()) if part.picks is None else part.picks) + first
            for part, first in zip(parts, firsts, strict=False)
        ]
        return cls(counts, sizes, blocks, np.concatenate(picks), has_only_blocks)

    def subset(self, indices: Ints) -> Self:
        picks = indices % max(1, self.counts.sum()) if self.picks is None else self.picks[indices]
        return self._replace(picks=picks)

    def is_in_order(self) -> bool:
        """Whether the dataset's own order goes forward through the files."""
        return self.picks is None or bool((np.diff(self.picks) >= 0).all())


def block_of(sample: int, count: int, blocks: int) -> int:
    """In a file of `count` samples."""
    return sample * blocks // count


def first_of(block: N, count: N, blocks: N) -> N:
    """The first sample of a block."""
    return -(-block * count // blocks)
