"""What `epoch` does once the shared tier is full of entries that stay.

Each further entry would cost a hold of that tier's lock only to be turned away, or a write and an
eviction only to pass through. So only one disk hit of a batch asks for a place, and downloads that
will be read later go straight to the disk. Their reads are the misses by which the tier ages.
"""

from __future__ import annotations

from aiocache._sizes import MIB
from aiocache.stores.log import policy, records
from aiocache.stores.log.eviction import Arrival, RoomMaker
from aiocache.stores.log.log import Log
from aiocache.stores.log.records import Entry
from aiocache.stores.log.table import STAGING
from aiocache.stores.log.writer import Writer
from aiocache.stores.mover import Item, Mover

_BATCH = 32
#: A smaller tier might evict the start of a batch to take its end.
_LEAST_BUDGET = 64 * MIB


class Overflow:
    def __init__(self, mover: Mover, shared: Log | None, disk: Log | None, *, epoch: bool) -> None:
        self._mover = mover
        self._shared = shared
        self._disk = disk
        self._epoch = epoch
        self._is_full = False
        #: The misses that the shared tier has yet to hear of.
        self._missed: list[tuple[bytes, int]] = []
        self._missed_bytes = 0

    def note(self, lane: int | None) -> None:
        """Where the shared tier has just put a new entry."""
        if lane:
            self._is_full = lane == STAGING

    def is_due_on_disk(self) -> bool:
        """A shuffle window has room set aside in the shared tier, and a smaller disk might evict an
        entry before it is read."""
        shared, disk = self._shared, self._disk
        if not (self._is_full and shared and disk) or shared.windows():
            return False
        return disk.own_budget() >= shared.own_budget()

    def promote(self, entry: Entry, version: int) -> bool:
        """Whether the shared tier has taken this disk hit."""
        if (shared := self._shared) is None:
            return False
        if self._is_full:
            size = records.record_size(entry)
            room = policy.segment_size(shared.budget()) - self._missed_bytes
            if len(self._missed) < _BATCH - 1 and size < room:
                self._missed.append((entry.key, size))
                self._missed_bytes += size
                return False
            self._tell(shared)
        return self.promote_many([(entry, version)])

    def promote_many(self, items: list[Item]) -> bool:
        """Whether it has taken them all."""
        is_taken = None not in self._mover.move(self._shared, items, Arrival.PROMOTED)
        self._is_full = self._epoch and not is_taken
        return is_taken

    def takes_batches(self) -> bool:
        shared = self._shared
        return shared is not None and not self._is_full and shared.own_budget() >= _LEAST_BUDGET

    def _tell(self, shared: Log) -> None:
        missed, self._missed, self._missed_bytes = self._missed, [], 0

        def note(_: Writer, room: RoomMaker) -> None:
            for key, size in missed:
                room.note_miss(key, size)

        if missed:
            self._mover.in_tier(shared, note)
