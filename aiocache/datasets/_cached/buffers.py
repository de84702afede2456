"""Memory for the arrays that are handed out.

The allocator gives a batch's worth back to the kernel after each batch, and faulting it in again
takes longer than all the rest of a read. So a buffer serves again once nothing refers to it.
"""

from __future__ import annotations

import collections
import sys

import numpy as np

from aiocache._formats.arrays import Bytes
from aiocache._sizes import KIB, MIB

_LEAST, _MOST_KEPT = 16 * KIB, 128 * MIB


class _Buffer:
    __slots__ = ("array",)

    def __init__(self, size: int) -> None:
        self.array = np.empty(size, np.uint8)

    def is_in_use(self) -> bool:
        """Every view and tensor of an array refers to it."""
        return sys.getrefcount(self.array) > 2  # Ours, and the argument.


class Buffers:
    """A thread has a buffer to itself by popping it."""

    def __init__(self) -> None:
        self._lent: dict[int, collections.deque[_Buffer]] = {}
        self._size = 0

    def take(self, size: int) -> Bytes:
        if not _LEAST <= size <= _MOST_KEPT // 8:
            return np.empty(size, np.uint8)
        capacity = 1 << (size - 1).bit_length()
        lent = self._lent.setdefault(capacity, collections.deque())
        try:
            buffer = lent.popleft()
        except IndexError:
            buffer = None
        if buffer is None or buffer.is_in_use():
            lent.extendleft([buffer] if buffer else [])
            buffer, self._size = _Buffer(capacity), self._size + capacity
        array = buffer.array[:size]
        lent.append(buffer)
        if self._size > _MOST_KEPT:  # Also when the user has kept the oldest.
            self._lent, self._size = {}, 0
        return array
