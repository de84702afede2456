"""The write-behind backlog: keys that are in the shared tier and still owed to the disk.

It is a ring in the control block, so any process can finish what a worker left. Keys are pushed
under the shared tier's lock and taken under the disk tier's.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from aiocache._sizes import MIB
from aiocache.stores.ipc import control_block as layout
from aiocache.stores.ipc.control_block import (
    BACKLOG_DONE,
    BACKLOG_HEAD,
    BACKLOG_PUSHED,
    BACKLOG_TAIL,
    Machine,
)

#: A key, and the bytes pushed up to and including it.
_ITEM = struct.Struct("<16sQ")
_START = 8 * layout.BACKLOG_AT
LARGEST = 256 * MIB


class Backlog:
    def __init__(self, machine: Machine) -> None:
        self._memory = machine.memory
        self._words = machine.words

    def __len__(self) -> int:
        return max(0, self._words[BACKLOG_HEAD] - self._words[BACKLOG_TAIL])

    def size(self) -> int:
        return max(0, self._words[BACKLOG_PUSHED] - self._words[BACKLOG_DONE]) if self else 0

    def head(self) -> int:
        return self._words[BACKLOG_HEAD]

    def tail(self) -> int:
        return self._words[BACKLOG_TAIL]

    def limit(self) -> int:
        return min(LARGEST, self._words[layout.SHARED_BUDGET] // 2)

    def is_full(self) -> bool:
        return len(self) >= layout.BACKLOG - layout.INTENTS or self.size() > self.limit()

    def push(self, keys: Sequence[bytes], sizes: Sequence[int]) -> None:
        words, memory = self._words, self._memory
        head, pushed = words[BACKLOG_HEAD], words[BACKLOG_PUSHED]
        for key, size in zip(keys[: layout.BACKLOG - len(self)], sizes, strict=False):
            pushed += size
            _ITEM.pack_into(memory, _START + head % layout.BACKLOG * _ITEM.size, key, pushed)
            head += 1
        words[BACKLOG_PUSHED], words[BACKLOG_HEAD] = pushed, head

    def peek(self, most: int, most_bytes: int) -> list[bytes]:
        """The oldest keys. They stay in the ring until they have been written: see `pop`."""
        keys, stop = [], self._words[BACKLOG_DONE] + most_bytes
        for position in range(self.tail(), min(self.head(), self.tail() + most)):
            key, pushed = _ITEM.unpack_from(self._memory, self._offset(position))
            keys.append(key)
            if pushed >= stop:
                break
        return keys

    def pop(self, tail: int) -> None:
        """Everything before position `tail` has been written."""
        if tail > self.tail():
            pushed = _ITEM.unpack_from(self._memory, self._offset(tail - 1))[1]
            self._words[BACKLOG_DONE], self._words[BACKLOG_TAIL] = pushed, tail

    def abandon(self) -> None:
        words = self._words
        words[BACKLOG_DONE], words[BACKLOG_TAIL] = words[BACKLOG_PUSHED], words[BACKLOG_HEAD]

    @staticmethod
    def _offset(position: int) -> int:
        return _START + position % layout.BACKLOG * _ITEM.size
