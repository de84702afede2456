"""The shared tier: a log in POSIX shared memory, with reads tuned and views added.

Copying reads use `pread`, which spares a new worker the page faults of a first mapping and lets a
writer free a dropped segment at once by cutting it. Only views map a segment, and they pin it.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

from aiocache._process import views
from aiocache._process.files import File
from aiocache.stores.log import media, policy, records
from aiocache.stores.log.index import (
    DROPS_KEPT,
    GLANCE,
    PAGE,
    SLOT,
    SLOTS_AT,
    STAMPS_AT,
    TAG_SIZE,
    U32,
    Header,
    Index,
    IndexDamaged,
    Place,
    Slot,
    SlotFields,
    drop_offset,
)
from aiocache.stores.log.log import READ_TRIES, Log
from aiocache.stores.log.mapped_index import HOMES, MappedIndex
from aiocache.stores.log.records import ALIGN, BLOB, HEAD, Entry
from aiocache.stores.log.writer import Run
from aiocache.stores.since import ANY_TIME, Since

_glance, _u32, _slot, _head = (
    GLANCE.unpack_from,
    U32.unpack_from,
    SLOT.unpack_from,
    HEAD.unpack_from,
)
_stamp, _SLOT_SIZE = U32.pack_into, SLOT.size
_Mapped = tuple[memoryview, int, views.Spares]


class SharedLog(Log):
    _memory: mmap.mmap

    def __init__(self, name: str, budget: Callable[[], int], created: float) -> None:
        super().__init__(media.SharedMedium(name), budget, created)
        #: Per mapped segment: the mapping, how far the file is known to reach, and those of views.
        self._maps: dict[int, _Mapped] = {}
        self._drops = 0
        #: Called when this process first pins a segment, which it must then let go of in time.
        self.on_map: Callable[[], None] = lambda: None

    def _make_index(self, file: File) -> Index:
        index = MappedIndex(file)
        self._memory = index.memory
        return index

    def header(self) -> Header:
        for _ in range(100):
            try:
                return super().header()
            except IndexDamaged:
                os.sched_yield()  # A writer is saving it.
        raise IndexDamaged

    def find(self, key: bytes, *, touch: bool = False) -> Place | None:
        """Where the slot lies matters only to writers, who use the index itself."""
        slot = self.slot_of(key, touch)
        return None if slot is None else Place(Slot._make(slot), 0, 0, 0)

    def slot_of(
        self, key: bytes, touch: bool = False, glance: tuple[int, ...] = ()
    ) -> SlotFields | None:
        """`Index.find` on the mapping, with nothing built that a reader does not need."""
        memory = self._memory
        buckets, clock, _, _ = glance or _glance(memory)
        mask = (1 << buckets.bit_length()) - 1
        bucket = _u32(key)[0] & mask
        page = ((bucket if bucket < buckets else bucket & (mask >> 1)) + 1) * PAGE
        tag, home = key[:TAG_SIZE], page + HOMES[key[4]]
        at = memory.find(tag, home, page + STAMPS_AT)
        if at < 0 and (at := memory.find(tag, page + SLOTS_AT, home)) < 0:
            return None if _glance(memory)[0] == buckets else self.slot_of(key, touch)
        slot: SlotFields = _slot(memory, at)
        if touch:
            _stamp(memory, page + STAMPS_AT + (at - page) // _SLOT_SIZE * 4, clock)
            if slot[1] < self.first_segment:
                self.inherited_hit = True
        return slot

    def listed(self, keys: Sequence[bytes]) -> set[bytes]:
        while True:
            found = self.index.listed(keys, buckets := _glance(self._memory)[0])
            if _glance(self._memory)[0] == buckets:
                return found

    def get(self, key: bytes, touch: bool = True) -> Entry | None:
        tries = READ_TRIES
        while tries and (slot := self.slot_of(key, touch)) is not None:
            if (entry := self.entry_at(slot, key)) is not None:
                return entry
            tries -= 1
        return None

    def meets(self, slot: SlotFields, since: Since) -> bool:
        """Whether the slot's record will probably do, by its head alone."""
        try:
            file = self._files.get(slot[1]) or self.segment(slot[1])
            head = os.pread(file.fd, slot[4], slot[2])
            _, _, _, meta_size, key, _, _, checked = _head(head)
        except (OSError, struct.error):
            return False
        return since.is_met(key, head[HEAD.size : HEAD.size + meta_size], checked)

    def runs(self, slots: Iterable[SlotFields]) -> Iterator[Run]:
        """The records that `slots` point to, in place, neighbours together. Those that have moved
        or gone meanwhile are left out. It is not a use of them."""
        run: list[SlotFields] = []
        end = 0
        for slot in slots:
            if run and (slot[2] != end or slot[1] != run[0][1]):
                yield from self._mapped(run, end)
                run = []
            run.append(slot)
            end = slot[2] + slot[4] + (slot[3] + ALIGN - 1 & -ALIGN)
        if run:
            yield from self._mapped(run, end)

    def _mapped(self, slots: list[SlotFields], end: int) -> Iterator[Run]:
        _, segment, start, *_ = slots[0]
        if end == start:
            return  # The slot was read while a writer emptied it. An empty mapping is an error.
        try:
            file = File(self.medium.open(media.segment_name(segment)))
        except FileNotFoundError:
            return
        # The mapping keeps the pin, so the segment is not cut while it is read.
        if not file.pin() or records.aligned(file.size()) < end:
            return
        area = file.map_part(start, end - start)
        for tag, _, offset, length, head_size, _, _ in slots:
            if offset + HEAD.size > end:
                return
            _, _, _, meta_size, key, size, _, _ = _head(area, offset - start)
            if size != length or key[:TAG_SIZE] != tag or records.head_size(meta_size) != head_size:
                return  # The slot was read while a writer changed it.
        yield Run(area, slots)

    def view(self, key: bytes, since: Since, in_place: bool = False) -> memoryview | None:
        """A packed entry's bytes, for the user. Our own code never writes, and may ask for them
        `in_place`. Either gets a copy while views keep too much memory alive."""
        glance = _, _, drops, crowded = _glance(self._memory)
        if drops != self._drops or crowded:
            self.unpin_dropped()
        slot = self.slot_of(key, True, glance)
        if slot is None:
            return None
        _, segment, offset, length, head, flags, check = slot
        if flags & BLOB:
            return None
        end = offset + head + length
        mapped = self._maps.get(segment)
        if mapped is None or end > mapped[1]:
            mapped = None if crowded else self._map(segment, end)
            if self._drops != drops:
                self._maps.pop(segment, None)  # Another thread may have just heard of its drop.
        if mapped is not None and head:
            area = mapped[0]
            _, _, _, meta_size, found, size, checksum, checked = _head(area, offset)
            if found == key and size == length and checksum & 0xFFFFFFFF == check:
                data = area[offset + head : end]
                if self.verifies:
                    meta = bytes(area[offset + HEAD.size : offset + HEAD.size + meta_size])
                    if records.checksum_of(key, data, meta, flags) != checksum:
                        return None
                if since is not ANY_TIME:
                    meta = bytes(area[offset + HEAD.size : offset + HEAD.size + meta_size])
                    if not since.is_met(key, meta, checked):
                        return None
                return data if in_place else self.private_view(segment, offset + head, data)
        entry = self.get(key)
        if entry is None or entry.flags & BLOB or not since.is_met(key, entry.meta, entry.checked):
            return None
        return views.adopted(entry.data)

    def private_view(self, segment: int, offset: int, data: memoryview) -> memoryview:
        """For the user, of `data`, which lies there."""
        if len(data) > views.LARGEST_COPY and (mapped := self._maps.get(segment)):
            if view := mapped[2].take(offset):
                return view
            with contextlib.suppress(OSError):  # It has been dropped, but `data` keeps its bytes.
                file = File(self.medium.open(media.segment_name(segment)))
                if file.pin() and (view := views.mapped(file, offset, len(data))):
                    mapped[2].add(offset, view)
                    return view
        return views.copied(data)

    def _map(self, segment: int, end: int) -> _Mapped | None:
        try:
            known = self._maps.get(segment)
            if known is not None and end <= len(known[0]):
                area, size = known[0], self.segment(segment).size()
            else:
                file = File(self.medium.open(media.segment_name(segment)))
                if not file.pin():
                    return None
                size = file.size()
                area = memoryview(file.map(max(size, policy.segment_size(self.budget()))))
                self.on_map()
        except OSError:
            return None
        # Touching a page past the end of the file would be SIGBUS.
        mapped = self._maps[segment] = (
            area,
            min(size, len(area)),
            known[2] if known else views.Spares(),
        )
        return mapped if end <= mapped[1] else None

    def unpin_dropped(self) -> None:
        """Let go of the mappings that stand in a writer's way. Views keep their own."""
        _, _, drops, crowded = _glance(self._memory)
        if crowded or not 0 <= drops - self._drops < DROPS_KEPT:
            self._maps = {}
        else:
            for drop in range(self._drops, drops):
                self.forget_segment(_u32(self._memory, drop_offset(drop))[0])
        self._drops = drops

    def tidy(self) -> None:
        """For a janitor."""
        self.unpin_dropped()
        for _, _, spares in self._maps.copy().values():
            spares.tidy()

    def is_mapping(self) -> bool:
        return bool(self._maps)

    def forget_segment(self, segment: int) -> None:
        super().forget_segment(segment)
        self._maps.pop(segment, None)

    def let_go(self) -> None:
        super().let_go()
        self._maps = {}
