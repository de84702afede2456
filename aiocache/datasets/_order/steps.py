"""Cutting an epoch into global batches, and those into the ranks' batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from aiocache.datasets._order.partitions import Order
from aiocache.datasets._order.permutation import Ints

#: What to do when the last global batch does not divide among the ranks.
Remainder = Literal["pad", "pad last", "drop", "keep"]
#: A rank's indices, and those among them that are of a partition which it seldom reads.
Batch = tuple[list[Any], list[Any]]

#: Samples whose indices are computed together.
AT_ONCE = 2048


class Steps(NamedTuple):
    """The rest of an epoch: `full` global batches of `size`, then one of each size in `tail`."""

    start: int
    size: int
    full: int
    tail: tuple[int, ...]
    #: The samples after the full batches that are taken, without padding.
    rest: int

    @classmethod
    def of(cls, start: int, length: int, batch_size: int, ranks: int, remainder: Remainder) -> Self:
        size = batch_size * ranks
        full, rest = divmod(max(0, length - start), size)
        if not rest or remainder == "drop":
            return cls(start, size, full, (), 0)
        if remainder != "keep":
            return cls(start, size, full, (rest + -rest % ranks,), rest)
        if rest < ranks and full and batch_size > 1:  # Each rank saves a sample for the last step.
            return cls(start, size, full - 1, (size - ranks, rest + ranks), size + rest)
        return cls(start, size, full, (rest,), rest)

    def count_for(self, rank: int, ranks: int) -> int:
        return self.full + sum(bool(share(size, rank, ranks)) for size in self.tail)

    def position_after(self, steps: int) -> int:
        whole = min(steps, self.full)
        return self.start + whole * self.size + sum(self.tail[: steps - whole])


def share(size: int, rank: int, ranks: int) -> range:
    """A rank's part of a global batch, whose samples are sorted by partition."""
    return range(-(-rank * size // ranks), -(-(rank + 1) * size // ranks))


def partitions_of(rank: int, ranks: int, partitions: int) -> range:
    """Those that a rank reads from at every step."""
    return range(rank * partitions // ranks, -(-(rank + 1) * partitions // ranks))


def batches(
    order: Order, epoch: int, steps: Steps, rank: int, ranks: int, remainder: Remainder
) -> Iterator[Batch]:
    count, own = order.partitions, partitions_of(rank, ranks, order.partitions)

    def rows(positions: Ints) -> Iterator[Batch]:
        flat = positions.ravel()
        indices: Any = order.indices(np.full_like(flat, epoch), flat).reshape(positions.shape)
        strays = (positions % count < own.start) | (positions % count >= own.stop)
        has_strays: Any = strays.any(axis=1).tolist()
        for number, row in enumerate(indices.tolist()):
            yield row, indices[number, strays[number]].tolist() if has_strays[number] else []

    # A rank's part of a full batch depends only on the partition that the batch starts with.
    patterns: dict[int, Ints] = {}
    together = max(1, AT_ONCE * ranks // steps.size)
    for step in range(0, steps.full, together):
        starts = steps.start + steps.size * np.arange(step, min(step + together, steps.full))
        firsts = (starts % count).tolist()
        for first in set(firsts) - patterns.keys():
            sorted_batch = _by_partition(first, first + steps.size, count)
            patterns[first] = sorted_batch[share(steps.size, rank, ranks)] - first
        yield from rows(starts[:, None] + np.array([patterns[first] for first in firsts]))
    for step, size in enumerate(steps.tail, steps.full):
        if part := share(size, rank, ranks):
            positions = _padded(order, steps.position_after(step), size, remainder)
            yield from rows(positions[None, part])


def _by_partition(start: int, stop: int, partitions: int) -> Ints:
    positions = np.arange(start, stop)
    return positions[np.argsort(positions % partitions, kind="stable")]


def _padded(order: Order, start: int, size: int, remainder: Remainder) -> Ints:
    """Positions past the end repeat their partition's last samples, which its machine has. With
    "pad last" the repeats come after all else, so that whoever gathers can cut them off."""
    if remainder == "pad last":
        positions = _by_partition(start, min(start + size, order.length), order.partitions)
        return np.pad(positions, (0, size - len(positions)), "symmetric")
    offsets, parts = np.divmod(
        _by_partition(start, start + size, order.partitions), order.partitions
    )
    sizes = order.sizes(parts)
    padded: Ints = np.where(offsets < sizes, offsets, (-1 - offsets) % sizes) * order.partitions
    return padded + parts
