"""A handle's background chores: spilling, writing behind, and freeing what views have let go."""

from __future__ import annotations

import collections

from aiocache._sizes import MIB
from aiocache.stores.janitor import Janitor
from aiocache.stores.log.eviction import Arrival
from aiocache.stores.log.log import Log
from aiocache.stores.log.records import Entry
from aiocache.stores.log.shared import SharedLog
from aiocache.stores.log.transaction import guarded
from aiocache.stores.memory import OVERHEAD
from aiocache.stores.mover import Mover
from aiocache.stores.session import Session

#: Bytes evicted from memory that may wait to be spilled. More are dropped.
_SPILLING = 16 * MIB
#: Rounds in a row that may leave the backlog as it is.
_MOST_PUT_OFF = 4


class Housekeeper:
    """`shared` and `disk` are the tiers that this handle fills."""

    def __init__(
        self, session: Session, mover: Mover, shared: SharedLog | None, disk: Log | None
    ) -> None:
        self._session = session
        self._mover = mover
        self._shared = shared
        self._disk = disk
        self._spilling: collections.deque[tuple[Entry, int]] = collections.deque()
        self._spilling_bytes = self._head = self._put_off = 0
        self.janitor = Janitor(self._chores)

    def spill(self, entry: Entry, version: int) -> None:
        """Pass on an entry that memory has evicted. It never waits."""
        if self._shared is not None and self._shared.slot_of(entry.key):
            return
        if (self._shared or self._disk) and self._spilling_bytes < _SPILLING:
            self._spilling.append((entry, version))
            self._spilling_bytes += len(entry.data) + OVERHEAD
            self.janitor.wake()

    def _chores(self) -> bool:
        self._spill_waiting()
        # While downloads keep coming, a little is left to gather, though not for long.
        mover, head = self._mover, self._mover.backlog.head()
        is_growing, self._head = head != self._head, head
        if is_growing and self._put_off < _MOST_PUT_OFF and not mover.is_worth_flushing():
            self._put_off += 1
        else:
            self._put_off = 0
            mover.flush(wait=False, stop=self.janitor.is_stopping)
        if self._shared is not None:
            self._shared.tidy()
        mapping = self._shared is not None and self._shared.is_mapping()
        return self._reclaim() or bool(self._mover.backlog) or mapping

    def _spill_waiting(self) -> None:
        self._spilling_bytes = 0
        items = [self._spilling.popleft() for _ in range(len(self._spilling))]
        for log in (self._shared, self._disk):
            lanes = self._mover.move(log, items, Arrival.SPILLED)
            items = [item for item, lane in zip(items, lanes, strict=True) if lane is None]

    def _reclaim(self) -> bool:
        """Free what was dropped while pinned and no longer is. Returns whether there was any."""
        found = False
        for log in (self._session.shared, self._session.disk):
            if log is not None and (header := guarded(log, log.header)) and header.retired:
                self._mover.in_tier(log, lambda writer, _: writer.reclaim(), urgent=True)
                found = True
        return found

    def finish(self, *, hurry: bool) -> None:
        self.janitor.stop()
        self._spill_waiting()
        if not hurry:
            self._mover.flush()
        self._reclaim()
