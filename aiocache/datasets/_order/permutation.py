"""Random draws that need no table, and that no version of Python or numpy can change."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_64_intdigest

Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]

_ROUNDS = [np.uint64(0x9E3779B97F4A7C15 * n % 2**64) for n in range(1, 9)]
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)
_FACTORS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def draw(*parts: object) -> int:
    """64 random bits that follow from plain Python values."""
    return xxh3_64_intdigest(repr(parts).encode())


def scramble(key: int | Keys, *values: ArrayLike) -> Keys:
    """A key for each element of `values`, by the finalizer of SplitMix64."""
    keys = np.atleast_1d(np.asarray(key, np.uint64))
    for value in values:
        keys = _mixed(keys + np.asarray(value).astype(np.uint64))
    return keys


def _mixed(bits: Keys) -> Keys:
    bits = (bits ^ bits >> _SHIFTS[0]) * _FACTORS[0]
    bits = (bits ^ bits >> _SHIFTS[1]) * _FACTORS[1]
    return bits ^ bits >> _SHIFTS[2]


def shuffled(count: int, key: int) -> Ints:
    """All of `range(count)`, in an order that follows from the key."""
    return np.argsort(scramble(key, np.arange(count)), kind="stable")


def permute(values: Ints, counts: int | Ints, keys: int | Keys) -> Ints:
    """Where a permutation of `range(count)` sends each value. Each may have its own count and key.

    It is a Feistel network over a grid just large enough for the count. What lands in the spare
    cells goes through again.
    """
    count = np.broadcast_to(np.asarray(counts, np.uint64), values.shape)
    key = np.broadcast_to(np.asarray(keys, np.uint64), values.shape)
    # A grid narrower than 4 mixes poorly.
    width = np.maximum(np.ceil(np.sqrt(count)), 4).astype(np.uint64)
    height = np.maximum((count + width - np.uint64(1)) // width, np.uint64(4))
    result = _feistel(values.astype(np.uint64), width, height, key)
    spare = np.flatnonzero(result >= count)
    while len(spare):
        result[spare] = _feistel(result[spare], width[spare], height[spare], key[spare])
        spare = spare[result[spare] >= count[spare]]
    return result.astype(np.int64)


def _feistel(values: Keys, width: Keys, height: Keys, key: Keys) -> Keys:
    row, column = np.divmod(values, width)
    for first, second in zip(_ROUNDS[::2], _ROUNDS[1::2], strict=True):
        column = (column + (_mixed(key + first + row) >> _SHIFTS[0])) % width
        row = (row + (_mixed(key + second + column) >> _SHIFTS[0])) % height
    result: Keys = row * width + column
    return result
