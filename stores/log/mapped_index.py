"""The index in shared memory. It never shrinks, and every page is allocated before its use.

Nothing but our own writers reaches this memory, so buckets are changed in place and not checked.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from aiocache._process.files import File
from aiocache.stores.log.index import (
    EMPTY,
    GHOSTS_AT,
    MEAN_LOAD,
    PAGE,
    SLOT,
    SLOTS,
    SLOTS_AT,
    STAMPS_AT,
    TAG_SIZE,
    U32,
    Header,
    Index,
    Place,
    Slot,
    SlotFields,
    bucket_of,
)

#: Address space that it takes, enough for 20 million entries.
_LARGEST = 2 << 30
_SLOT_SIZE = SLOT.size
#: By a tag's fifth byte, where in its bucket a slot goes if there is room from there on. A reader
#: who looks there first touches one cache line instead of twenty.
HOMES = tuple(SLOTS_AT + byte * (SLOTS - 8) // 256 * _SLOT_SIZE for byte in range(256))


class MappedIndex(Index):
    def __init__(self, file: File) -> None:
        super().__init__(file)
        os.posix_fallocate(file.fd, 0, 2 * PAGE)
        self.memory = file.map(_LARGEST, writable=True)

    def read(self, offset: int, count: int) -> bytes:
        return self.memory[offset : offset + count]

    def write(self, offset: int, data: bytes) -> None:
        self.memory[offset : offset + len(data)] = data

    def reset(self, header: Header) -> None:
        header.buckets, header.entries = max(1, self.file.size() // PAGE - 1), 0
        self.write(GHOSTS_AT, bytes(PAGE - GHOSTS_AT))
        for bucket in range(header.buckets):
            self.write((bucket + 1) * PAGE, bytes(PAGE))

    def find(self, key: bytes, buckets: int) -> Place | None:
        memory, bucket = self.memory, bucket_of(key, buckets)
        page = (bucket + 1) * PAGE
        at = memory.find(key[:TAG_SIZE], page + SLOTS_AT, page + STAMPS_AT)
        if at < 0:
            return None
        number, extra = divmod(at - page - SLOTS_AT, SLOT.size)
        if extra:  # The same bytes, but inside another slot.
            return super().find(key, buckets)
        stamp = U32.unpack_from(memory, page + STAMPS_AT + 4 * number)[0]
        slot = tuple.__new__(Slot, SLOT.unpack_from(memory, at))  # Half its constructor's cost.
        return tuple.__new__(Place, (slot, bucket, number, stamp))

    def insert(self, header: Header, slot: SlotFields, stamp: int) -> bool:
        memory, buckets = self.memory, header.buckets
        page = (bucket_of(slot[0], buckets) + 1) * PAGE
        at = memory.find(EMPTY, page + HOMES[slot[0][4]], page + STAMPS_AT)
        number = -((page + SLOTS_AT - at) // _SLOT_SIZE)  # The zeros may begin in a slot's tail.
        start = page + SLOTS_AT + number * _SLOT_SIZE
        free = at >= 0 and number < SLOTS and memory[start : start + _SLOT_SIZE] == EMPTY
        if not free or header.entries >= buckets * MEAN_LOAD:
            return super().insert(header, slot, stamp)
        U32.pack_into(memory, page + STAMPS_AT + 4 * number, stamp)
        memory[start : start + _SLOT_SIZE] = SLOT.pack(*slot)
        header.entries += 1
        return True

    def insert_many(
        self, header: Header, slots: Sequence[SlotFields], stamp: int
    ) -> list[SlotFields]:
        return [slot for slot in slots if not self.insert(header, slot, stamp)]

    def _extend(self, bucket: int) -> bool:
        if (bucket + 2) * PAGE > _LARGEST:
            return False
        os.posix_fallocate(self.file.fd, (bucket + 1) * PAGE, PAGE)
        return True

    def _check(self, page: bytes, bucket: int) -> None:
        pass

    def _set(self, bucket: int, number: int, slot: bytes, stamp: int) -> None:
        page = (bucket + 1) * PAGE
        U32.pack_into(self.memory, page + STAMPS_AT + 4 * number, stamp)
        start = page + SLOTS_AT + number * _SLOT_SIZE
        self.memory[start : start + _SLOT_SIZE] = slot
