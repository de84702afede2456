"""Moving entries between the tiers: publishing, promoting, writing behind and spilling.

No move may bring back a value that has been replaced (see `replacing`). So each one, under the lock
of the tier that it writes to, first declares its key as that tier's *intent*. Then it either checks
a version that it read before it had the value, or reads the value from the shared tier.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from aiocache._sizes import MIB
from aiocache.stores import records, transaction
from aiocache.stores.backlog import Backlog
from aiocache.stores.eviction import Arrival, Effort, Pause, RoomMaker, SpillFirst, WouldBlock
from aiocache.stores.index import U64
from aiocache.stores.locks import LockTimeout
from aiocache.stores.log import Log
from aiocache.stores.machine import DISK_INTENT, SHARED_INTENT, version_at
from aiocache.stores.records import BLOB, VOLATILE, Entry
from aiocache.stores.session import Session
from aiocache.stores.writer import Writer

T = TypeVar("T")
Action = Callable[[Writer, RoomMaker], T]

#: What is written to disk in one hold of its lock.
_BATCH, _BATCH_BYTES = 256, 8 * MIB


class Mover:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._words = session.words
        self.backlog = Backlog(session.machine)

    def is_current(self, key: bytes, version: int) -> bool:
        return self._words[version_at(key)] == version

    def is_intended(self, log: Log, key: bytes) -> bool:
        """Whether the holder of the tier's lock may be about to write `key`."""
        word = DISK_INTENT if log.medium.durable else SHARED_INTENT
        return bool(self._words[word] == U64.unpack_from(key)[0])

    def in_tier(
        self,
        log: Log,
        action: Action[T],
        *,
        quick: bool = False,
        urgent: bool = False,
        timeout: float | None = None,
    ) -> T | None:
        """Run `action` under the tier's lock, or return None if the tier must be bypassed.

        With `quick`, raise `WouldBlock` rather than wait for a lock or evict. An `urgent` action
        is one that frees space, so it is tried even on a disk that has just refused a write.
        """
        session, on_disk = self._session, log.medium.durable
        if on_disk and not urgent and session.disk_resting():
            return None
        effort = Effort(quick, spills=not on_disk)

        def run(writer: Writer) -> T:
            return action(writer, RoomMaker(writer, effort))

        while True:
            try:
                return transaction.write(log, run, 0 if quick else timeout)
            except SpillFirst as victim:
                self._spill(victim.keys)
            except Pause as pause:
                time.sleep(pause.seconds)
            except LockTimeout:
                if quick:
                    raise WouldBlock from None
                return None
            except OSError as error:
                session.failed(log, error)
                return None

    def if_current(
        self, log: Log, key: bytes, version: int, action: Action[T], *, quick: bool = False
    ) -> T | None:
        """`in_tier`, for an action that writes the value that `key` had at `version`."""
        words, intent = self._words, DISK_INTENT if log.medium.durable else SHARED_INTENT

        def run(writer: Writer, room: RoomMaker) -> T | None:
            words[intent] = U64.unpack_from(key)[0]
            try:
                return action(writer, room) if self.is_current(key, version) else None
            finally:
                words[intent] = 0

        return self.in_tier(log, run, quick=quick)

    def move(
        self,
        log: Log | None,
        entry: Entry,
        version: int,
        arrival: Arrival,
        *,
        owed: bool = False,
        quick: bool = False,
    ) -> bool:
        """Whether the tier now holds `entry`. With `owed`, it is written behind to disk."""
        if log is None:
            return False
        if owed and self.backlog.is_full():
            if quick:
                raise WouldBlock
            self.flush()

        def append(writer: Writer, room: RoomMaker) -> bool:
            return self.append(writer, room, entry, arrival, owed=owed)

        return bool(self.if_current(log, entry.key, version, append, quick=quick))

    def append(
        self, writer: Writer, room: RoomMaker, entry: Entry, arrival: Arrival, *, owed: bool = False
    ) -> bool:
        """Add `entry` unless the tier holds it already."""
        if writer.holds(entry.key, entry.checksum):
            return True
        return self.add(writer, room, entry, arrival, owed=owed)

    def add(
        self, writer: Writer, room: RoomMaker, entry: Entry, arrival: Arrival, *, owed: bool = False
    ) -> bool:
        """Add `entry`, whose key the tier does not list."""
        if len(entry.data) > records.LARGEST_PACKED or len(entry.meta) > records.LARGEST_META:
            return False
        size = records.record_size(entry)
        lane = room.lane_for(entry.key, size, entry.flags, arrival)
        if lane is None or not writer.append(entry, lane):
            return False
        if owed:
            self.backlog.push(entry.key, size)
        return True

    def flush(self, *, wait: bool = True) -> None:
        """Write what is in the backlog now. Without `wait`, leave it to whoever is at it."""
        session, backlog = self._session, self.backlog
        goal = backlog.head()

        def some(writer: Writer, room: RoomMaker) -> None:
            self._copy_down(backlog.take(_BATCH, _BATCH_BYTES), Arrival.NEW, writer, room)

        while (before := backlog.tail()) < goal:
            if session.disk is None or session.disk_resting():
                backlog.abandon()
                return
            self.in_tier(session.disk, some, timeout=None if wait else 0)
            if backlog.tail() == before and not session.disk_resting():
                return
            if not wait and backlog.tail() < goal:
                time.sleep(0.001)  # Locks are not fair: let those who are polling have a turn.

    def _spill(self, keys: list[bytes]) -> None:
        self.flush()
        if (disk := self._session.disk) is not None:
            for first in range(0, len(keys), _BATCH):
                some = keys[first : first + _BATCH]
                self.in_tier(disk, functools.partial(self._copy_down, some, Arrival.SPILLED))

    def _copy_down(
        self, keys: Iterable[bytes], arrival: Arrival, writer: Writer, room: RoomMaker
    ) -> None:
        shared, words = self._session.shared, self._words
        if shared is None:
            return
        try:
            for key in keys:
                words[DISK_INTENT] = U64.unpack_from(key)[0]
                slot = shared.slot_of(key)
                if slot is None or slot[5] & (BLOB | VOLATILE) or writer.holds(key, slot[6]):
                    continue
                entry = shared.get(key, touch=False)
                if entry is not None and not entry.flags & BLOB:
                    self.add(writer, room, entry, arrival)
        finally:
            words[DISK_INTENT] = 0
