"""A window: the downloads that one reader will need next, in order and bounded in bytes.

The reader adds as many as `capacity` says, which goes by the sizes seen so far. An object that
turns out too large for what is left waits at its origin, and one that is stored as a blob is held
open, and so cannot be evicted, until the reader releases it. Nothing is therefore fetched twice.

The public methods are the reader's. The rest run on the loop, which alone uses `_slots`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from aiocache import _trace
from aiocache._core.keys import Target
from aiocache._core.operations import Operations
from aiocache._core.schedule import lookup
from aiocache._core.schedule.engine import Engine
from aiocache._core.schedule.pending import (
    Outcome,
    PendingDownload,
    Priority,
    Waiter,
)
from aiocache._process import fork
from aiocache.fetchers.http.dead_links import HostShares
from aiocache.fetchers.http.plain import SMALL
from aiocache.fetchers.urls import Url
from aiocache.stores.blobs.blob import Blob, size_of
from aiocache.stores.log.records import Entry

_SIZES_KEPT = 16


class Slot(Waiter):
    """One object's place in a window."""

    will_read = True

    def __init__(self, window: Window, target: Target) -> None:
        self._window, self.shares = window, window.shares
        self.target = target
        self.download: PendingDownload | None = None
        self.outcome: Outcome = None
        self.size = 0
        self.is_done = self.is_released = False
        #: Whether it went to a place in the tiers where it needs no holding.
        self.stays = False

    def has_room(self, size: int | None) -> bool:
        window = self._window
        if size is not None:
            window.note_size(self, size)
        return (size or window.mean) <= SMALL or window.has_room_for(self, size or window.mean)

    def finished(self, download: PendingDownload) -> None:
        window, outcome, self.download = self._window, download.outcome, None
        if outcome is None:
            self.stays = True
            confirmed = download.target.old
            window.note_size(self, download.downloaded or (confirmed.size if confirmed else 0))
        elif isinstance(outcome, Entry | Blob):
            window.note_size(self, size_of(outcome))
        self.is_done = True
        if window.on_done is not None:
            window.on_done(self, download)
        elif isinstance(outcome, Blob):
            self.outcome = outcome
            if self.is_released:  # By the reader's thread, just now.
                self.outcome = None


class Window:
    """`budget` is in bytes, but the first `least` objects always fit. If the reader takes them in
    any order, only those that have arrived count.

    With `on_done` the reader wants the bodies themselves, and is given each on the loop. Otherwise
    it will read them from the cache.
    """

    def __init__(
        self,
        operations: Operations,
        budget: int,
        *,
        least: int = 2,
        ordered: bool = True,
        followed: bool = False,
        on_done: Callable[[Slot, PendingDownload], None] | None = None,
    ) -> None:
        self._handle, self._runner = operations.handle, operations.runner
        self.budget = budget
        self.least = least
        self._ordered = ordered
        self._followed = followed
        self.on_done = on_done
        #: Set by a reader that can do without any one object.
        self.shares: HostShares | None = None
        #: A running mean of the objects' sizes, 0 before the first.
        self.mean = 0.0
        self._sized = self._kept = 0
        self._slots: dict[Slot, None] = {}
        self._is_used = self._is_short_of_room = False
        self._generation = fork.generation()

    def capacity(self, guess: float) -> int:
        """How many objects it holds, if they have `guess` bytes until one is known."""
        return max(self.least, int(self.budget / ((self.mean or guess) + 512)))

    async def add(self, urls: Iterable[Url]) -> dict[str, Slot]:
        """By URL, slots for those that need a download."""
        handle = self._handle
        targets = await self._runner.blocking(lookup.to_fetch, handle.attach(), handle.keys, urls)
        if handle.traced and not self._followed:
            for target in targets:
                _trace.emit(_trace.HINT, 0, handle.attach().trace_id, target.key)
        added = {target.url: Slot(self, target) for target in targets}
        self.extend(list(added.values()))
        return added

    def extend(self, slots: Sequence[Slot]) -> None:
        if slots:
            self._is_used = True
            self._runner.post(functools.partial(self._add, slots))

    def hurry(self, slot: Slot) -> None:
        """The reader is waiting for this one."""
        self._runner.post(functools.partial(self._request, slot, Priority.DEMAND))

    def release(self, slots: Sequence[Slot]) -> None:
        """Those that are unfinished stop, unless someone else wants them."""
        unfinished = []
        for slot in slots:
            slot.is_released, slot.outcome = True, None
            if not slot.is_done:
                unfinished.append(slot)
        if unfinished or (slots and self._is_short_of_room):
            self._runner.post(functools.partial(self._remove, unfinished))

    def close(self) -> None:
        if self._is_used and self._generation == fork.generation():  # Else they are the parent's.
            self._is_used = False
            self._runner.post(lambda engine: self._remove(list(self._slots), engine))

    def _add(self, slots: Sequence[Slot], engine: Engine) -> None:
        if len(self._slots) > 2 * self._kept:
            self._forget_released()
        self._slots.update(dict.fromkeys(slots))
        ahead = Priority.AHEAD
        for slot in slots:
            self._request(slot, ahead, engine)

    def _request(self, slot: Slot, priority: Priority, engine: Engine) -> None:
        if slot.is_done or slot.is_released:
            return
        before, slot.download = slot.download, engine.scheduler.request(slot.target, priority, slot)
        if before is not None:
            engine.scheduler.leave(before, slot)
        if self._followed:
            slot.download.is_followed = True
        if self.on_done is not None:
            slot.download.to_memory = slot.download.wants_entry = True

    def _remove(self, slots: list[Slot], engine: Engine) -> None:
        for slot in slots:
            slot.is_released, slot.outcome = True, None
            if slot.download is not None:
                download, slot.download = slot.download, None
                engine.scheduler.leave(download, slot)
        self._forget_released()
        if self._is_short_of_room:
            self._is_short_of_room = False
            for slot in self._slots:
                if slot.download is not None:
                    engine.scheduler.reconsider(slot.download)
                    if slot.download.is_parked:
                        break

    def _forget_released(self) -> None:
        self._slots = {slot: None for slot in self._slots if not slot.is_released}
        self._kept = len(self._slots)

    def note_size(self, slot: Slot, size: int) -> None:
        if not slot.size:
            slot.size = size = size or 1
            self._sized += self._sized < _SIZES_KEPT
            self.mean += (size - self.mean) / self._sized

    def has_room_for(self, slot: Slot, size: float) -> bool:
        self._is_short_of_room = True  # Even one that fits may find no room in the tiers.
        if slot.download is not None and slot.download.priority is Priority.DEMAND:
            return True
        count, taken = 0, size
        for other in self._slots:
            if other is slot and self._ordered:
                break
            if not other.is_released and (self._ordered or other.is_done):
                count += 1
                taken += other.size or self.mean
                if count >= self.least and taken > self.budget:
                    return False
        return True
