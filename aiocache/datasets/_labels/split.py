"""Dividing a label dataset's lines into parts that share none. No I/O."""

from __future__ import annotations

import itertools
import math
import numbers
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from aiocache.datasets._labels.epochs import Share
from aiocache.datasets._order.permutation import draw, shuffled


def split_shares(
    shares: Sequence[Share], names: Sequence[str], sizes: Iterable[float], seed: int
) -> list[list[Share]]:
    """For each part, its share of each file. A file that is named twice is divided only once."""
    firsts, total = {}, 0
    for name, share in zip(names, shares, strict=True):
        if name not in firsts:
            firsts[name], total = total, total + len(share.lines)
    counts = _counts(list(sizes), total)
    owners = np.empty(total, np.intp)
    owners[shuffled(total, draw(seed, "split"))] = np.repeat(np.arange(len(counts)), counts)

    def part_of(share: Share, name: str, part: int) -> Share:
        chosen = owners[firsts[name] :][: len(share.lines)] == part
        return share._replace(lines=array("q", share.numbers()[chosen].tobytes()))

    files = list(zip(shares, names, strict=True))
    return [[part_of(*file, part) for file in files] for part in range(len(counts))]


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
