"""The index in shared memory. It never shrinks, and every page is allocated before its use.

Nothing but our own writers reaches this memory, so buckets are changed in place and not checked.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from aiocache._process.files import Buffer, File
from aiocache.stores.log.index import (
    EMPTY,
    GHOSTS_AT,
    MEAN_LOAD,
    PAGE,
    SIEVE,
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
_SLOT_SIZE, _pack_slot, _u32, _put_u32 = SLOT.size, SLOT.pack, U32.unpack_from, U32.pack_into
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

    def write(self, offset: int, data: Buffer) -> None:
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

    def listed(self, keys: Sequence[bytes], buckets: int) -> set[bytes]:
        memory, mask, found = self.memory, (1 << buckets.bit_length()) - 1, set()
        for key in keys:
            bucket = _u32(key)[0] & mask
            page = ((bucket if bucket < buckets else bucket & mask >> 1) + 1) * PAGE
            start, stop = page + SLOTS_AT, page + STAMPS_AT
            if key[SIEVE] in memory[start + SIEVE : stop : _SLOT_SIZE]:
                if memory.rfind(key[:TAG_SIZE], start, stop) >= 0:
                    found.add(key)
        return found

    def slots(self, keys: Sequence[bytes], buckets: int) -> dict[bytes, SlotFields]:
        return {key: place.slot for key in keys if (place := self.find(key, buckets))}

    def insert(self, header: Header, slot: SlotFields, stamp: int) -> bool:
        return not self.insert_many(header, [slot], stamp)

    def insert_many(
        self, header: Header, slots: Sequence[SlotFields], stamp: int
    ) -> list[SlotFields]:
        memory, left_out, buckets, mask = self.memory, [], 0, 0
        for slot in slots:
            if buckets != header.buckets:
                buckets, mask = header.buckets, (1 << header.buckets.bit_length()) - 1
            bucket = _u32(tag := slot[0])[0] & mask
            page = ((bucket if bucket < buckets else bucket & mask >> 1) + 1) * PAGE
            start, stop = page + HOMES[tag[4]], page + STAMPS_AT
            while start < stop and memory[start : start + _SLOT_SIZE] != EMPTY:
                start += _SLOT_SIZE
            if start < stop and header.entries < buckets * MEAN_LOAD:
                _put_u32(memory, stop + (start - page) // _SLOT_SIZE * 4, stamp)
                memory[start : start + _SLOT_SIZE] = _pack_slot(*slot)
                header.entries += 1
            elif not super().insert(header, slot, stamp):
                left_out.append(slot)
        return left_out

    def _extend(self, bucket: int) -> bool:
        if (bucket + 2) * PAGE > _LARGEST:
            return False
        os.posix_fallocate(self.file.fd, (bucket + 1) * PAGE, PAGE)
        return True

    def _check(self, page: Buffer, bucket: int) -> None:
        pass

    def _set(self, bucket: int, number: int, slot: bytes, stamp: int) -> None:
        page = (bucket + 1) * PAGE
        U32.pack_into(self.memory, page + STAMPS_AT + 4 * number, stamp)
        start = page + SLOTS_AT + number * _SLOT_SIZE
        self.memory[start : start + _SLOT_SIZE] = slot
