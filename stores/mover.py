"""Moving entries between the tiers: publishing, promoting, writing behind and spilling.

No move may bring back a value that has been replaced (see `replacing`). So each one, under the lock
of the tier that it writes to, first declares its keys as that tier's *intent*. Then it either
checks a version that it read before it had the value, or reads the value from the shared tier.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from aiocache import _trace
from aiocache._sizes import MIB
from aiocache.stores.backlog import Backlog
from aiocache.stores.ipc.control_block import INTENTS, INTENTS_AT, version_at
from aiocache.stores.ipc.locks import LockTimeout
from aiocache.stores.log import records, transaction
from aiocache.stores.log.eviction import (
    Arrival,
    Pause,
    Postponed,
    RoomMaker,
    SpillFirst,
    WouldBlock,
    WriteAttempts,
)
from aiocache.stores.log.index import TAG_SIZE
from aiocache.stores.log.log import Log
from aiocache.stores.log.records import VOLATILE, Entry
from aiocache.stores.log.table import MAIN
from aiocache.stores.log.writer import Run, Writer
from aiocache.stores.session import Session

T = TypeVar("T")
Action = Callable[[Writer, RoomMaker], T]
#: An entry, and the version that its key had before the entry was fetched or read.
Item = tuple[Entry, int]

#: What is written in one hold of a lock.
_BATCH, _BATCH_BYTES = INTENTS, 8 * MIB
#: Writing behind takes more, since most of its cost is for each hold and each page of the index.
_FLUSH_BYTES = 32 * MIB
#: Seconds of spilling after which a write bypasses its tier. The lock is free during a spill, so
#: other writers can take the room that it has made, again and again.
_SPILL_WAIT = 5.0
_NO_INTENT = bytes(TAG_SIZE * INTENTS)


class LockBusy(WouldBlock):
    """Only the lock is in the way."""


class Mover:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._words = session.words
        self._memory = session.machine.memory
        self.backlog = Backlog(session.machine)

    def is_current(self, key: bytes, version: int) -> bool:
        return self._words[version_at(key)] == version

    def is_intended(self, log: Log, key: bytes) -> bool:
        """Whether the holder of the tier's lock may be about to write `key`."""
        start = _intent_at(log)
        return self._memory.find(key[:TAG_SIZE], start, start + len(_NO_INTENT)) >= 0

    def _intending(self, keys: Sequence[bytes], action: Action[T]) -> Action[T]:
        def run(writer: Writer, room: RoomMaker) -> T:
            start, tags = _intent_at(writer.log), b"".join([key[:TAG_SIZE] for key in keys])
            self._memory[start : start + len(tags)] = tags
            try:
                return action(writer, room)
            finally:
                self._memory[start : start + len(_NO_INTENT)] = _NO_INTENT

        return run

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

        With `quick`, raise `WouldBlock` rather than evict, and `LockBusy` at the timeout. An
        `urgent` action is one that frees space, so it is tried even on a disk that has just
        refused a write.
        """
        session, on_disk = self._session, log.medium.durable
        if on_disk and not urgent and session.disk_resting():
            return None
        if not quick:
            log.review_loans()
        attempts = WriteAttempts(quick, spills=not on_disk)

        def run(writer: Writer) -> T:
            return action(writer, RoomMaker(writer, attempts))

        give_up = 0.0
        while True:
            try:
                return transaction.write(log, run, timeout)
            except SpillFirst as victim:
                give_up = give_up or time.monotonic() + _SPILL_WAIT
                if time.monotonic() > give_up:
                    return None
                self._spill(victim.keys)
            except Pause as pause:
                time.sleep(pause.seconds)
            except LockTimeout:
                if quick:
                    raise LockBusy from None
                return None
            except OSError as error:
                session.failed(log, error)
                return None

    def if_current(self, log: Log, key: bytes, version: int, action: Action[T]) -> T | None:
        """`in_tier`, for an action that writes the value that `key` had at `version`."""

        def checked(writer: Writer, room: RoomMaker) -> T | None:
            return action(writer, room) if self.is_current(key, version) else None

        return self.in_tier(log, self._intending([key], checked))

    def move(
        self, log: Log | None, items: Sequence[Item], arrival: Arrival, *, owed: bool = False
    ) -> list[int | None]:
        """The lane of the tier that now holds each entry, or None. If `owed`, they are written
        behind to disk."""
        lanes: list[int | None] = []
        while log is not None and len(lanes) < len(items):
            if owed and self.backlog.is_full():
                self.flush()
            batch, before = _first_batch(items[len(lanes) : len(lanes) + _BATCH]), len(lanes)
            self.in_tier(log, self._adding(batch, arrival, owed, lanes))
            lanes += [None] * (before + len(batch) - len(lanes))
        return lanes or [None] * len(items)

    def move_quick(
        self, log: Log, items: Sequence[Item], *, owed: bool, wait: float
    ) -> list[int | None]:
        """`move` for the first few new entries, as many as take no eviction. Raises `LockBusy`."""
        lanes: list[int | None] = []
        if not (owed and self.backlog.is_full()):
            try:
                add = self._adding(_first_batch(items), Arrival.NEW, owed, lanes)
                self.in_tier(log, add, quick=True, timeout=wait)
            except LockBusy:
                raise
            except WouldBlock:
                pass
        return lanes

    def _adding(
        self, batch: Sequence[Item], arrival: Arrival, owed: bool, lanes: list[int | None]
    ) -> Action[None]:
        """An action that extends `lanes`. If postponed, it goes on where it stopped."""
        first, keys = len(lanes), [entry.key for entry, _ in batch]

        def add(writer: Writer, room: RoomMaker) -> None:
            if len(lanes) == first and len(batch) > 1 and self._are_new(writer, room, batch):
                entries = [entry for entry, _ in batch]
                sizes = writer.queue(entries, MAIN)
                for entry in entries if _trace.on else ():
                    _trace_move(writer, arrival, entry.key, len(entry.data))
                return settle(writer, [MAIN] * len(batch), keys, sizes)
            taken: list[int | None] = []
            added, sizes = [], []
            try:
                for entry, version in batch[len(lanes) - first :]:
                    lane = MAIN if self.is_current(entry.key, version) else None
                    if lane and not writer.holds(entry.key, entry.checksum):
                        if lane := _queue(writer, room, entry, arrival):
                            added.append(entry.key)
                            sizes.append(records.record_size(entry))
                    taken.append(lane)
            except Postponed:
                settle(writer, taken, added, sizes)
                raise
            return settle(writer, taken, added, sizes)

        def settle(
            writer: Writer, taken: Sequence[int | None], added: list[bytes], sizes: list[int]
        ) -> None:
            writer.commit()
            if owed:
                self.backlog.push(added, sizes)
            lanes.extend(taken)

        return self._intending(keys, add)

    def _are_new(self, writer: Writer, room: RoomMaker, batch: Sequence[Item]) -> bool:
        """Whether all are current, absent and distinct, and fit with nothing evicted."""
        keys, bodies, metas, _, flags, _ = zip(*[entry for entry, _ in batch], strict=True)
        sizes, words = list(map(len, bodies)), self._words
        if max(sizes) > records.LARGEST_PACKED or max(map(len, metas)) > records.LARGEST_META:
            return False
        if [words[version_at(key)] for key in keys] != [version for _, version in batch]:
            return False
        size = sum(sizes) + sum(map(len, metas)) + 3 * records.ALIGN * len(keys)
        if len(set(keys)) < len(keys) or not room.is_free(size, _any_of(flags)):
            return False
        return not writer.index.listed(keys, writer.header.buckets)

    def flush(self, *, wait: bool = True, stop: Callable[[], bool] = bool) -> None:
        """Write what is in the backlog now, or until `stop()`. Without `wait`, leave it to whoever
        is at it."""
        session, backlog = self._session, self.backlog
        goal = backlog.head()

        def some(writer: Writer, room: RoomMaker) -> None:
            tail, keys = backlog.tail(), backlog.peek(_BATCH, _FLUSH_BYTES)
            self._copying(keys, Arrival.NEW, direct=self._is_spare(keys))(writer, room)
            backlog.pop(tail + len(keys))

        while (before := backlog.tail()) < goal and not stop():
            if session.disk is None or session.disk_resting():
                backlog.abandon()
                return
            self.in_tier(session.disk, some, timeout=None if wait else 0)
            if backlog.tail() == before and not session.disk_resting():
                return
            if not wait and backlog.tail() < goal:
                time.sleep(0.001)  # Locks are not fair: let those who are polling have a turn.

    def is_worth_flushing(self) -> bool:
        backlog = self.backlog
        return (
            len(backlog) >= _BATCH or backlog.size() >= min(_FLUSH_BYTES, backlog.limit() // 4) // 2
        )

    def _is_spare(self, keys: list[bytes]) -> bool:
        """While `epoch` has room for everything in shared memory, the page cache would only hold
        it a second time. But a disk that falls behind needs the page cache as its buffer."""
        shared, backlog = self._session.shared, self.backlog
        slot = shared.slot_of(keys[0]) if shared and keys else None
        if not (shared and slot and slot[5] & records.EPOCH):
            return False
        header = transaction.guarded(shared, shared.header)
        return header is not None and not header.staging and backlog.size() < backlog.limit() // 2

    def _spill(self, keys: list[bytes]) -> None:
        self.flush()
        if (disk := self._session.disk) is not None:
            for first in range(0, len(keys), _BATCH):
                self.in_tier(disk, self._copying(keys[first : first + _BATCH], Arrival.SPILLED))

    def _copying(
        self, keys: list[bytes], arrival: Arrival, *, direct: bool = False
    ) -> Action[None]:
        """An action that copies entries from the shared tier to the disk."""
        shared = self._session.shared

        def copy(writer: Writer, room: RoomMaker) -> None:
            if shared is None:
                return
            listed = writer.index.listed(keys, writer.header.buckets)
            left = {key[:TAG_SIZE]: key for key in keys}
            try:
                for _ in range(2):  # An entry may be carried to another segment meanwhile.
                    slots = [
                        slot
                        for key in left.values()
                        if (slot := shared.slot_of(key)) and not slot[5] & (VOLATILE | records.BLOB)
                        if key not in listed or not writer.holds(key, slot[6])
                    ]
                    left = {tag: left[tag] for slot in slots if (tag := slot[0]) in left}
                    for run in shared.runs(slot for slot in slots if slot[0] in left):
                        own = [left.pop(slot[0]) for slot in run.slots]
                        _queue_copies(writer, room, run, own, arrival, direct)
            except Postponed:
                writer.commit()
                raise
            writer.commit()

        return self._intending(keys, copy)


def _any_of(flags: Iterable[int]) -> int:
    return functools.reduce(operator.or_, set(flags))


def _intent_at(log: Log) -> int:
    return 8 * INTENTS_AT + len(_NO_INTENT) * log.medium.durable


def _first_batch(items: Sequence[Item]) -> Sequence[Item]:
    sizes = itertools.accumulate([len(entry.data) for entry, _ in items[:_BATCH]])
    return items[: min(_BATCH, bisect.bisect_left(list(sizes), _BATCH_BYTES) + 1)]


def _queue(writer: Writer, room: RoomMaker, entry: Entry, arrival: Arrival) -> int | None:
    if len(entry.data) > records.LARGEST_PACKED or len(entry.meta) > records.LARGEST_META:
        return None
    lane = room.lane_for(entry.key, records.record_size(entry), entry.flags, arrival)
    if lane is not None:
        writer.queue([entry], lane)
        if _trace.on:
            _trace_move(writer, arrival, entry.key, len(entry.data))
    return lane


def _queue_copies(
    writer: Writer, room: RoomMaker, run: Run, keys: list[bytes], arrival: Arrival, direct: bool
) -> None:
    slots = run.slots
    if is_free := room.is_free(len(run.area), _any_of(slot[5] for slot in slots)):
        writer.queue_copy(run, MAIN, direct=direct)
    for number, slot in enumerate(slots if _trace.on or not is_free else ()):
        if not is_free:
            one = run.part(number, number + 1)
            if (lane := room.lane_for(keys[number], len(one.area), slot[5], arrival)) is None:
                continue
            writer.queue_copy(one, lane)
        if _trace.on:
            _trace_move(writer, arrival, keys[number], slot[3])


def _trace_move(writer: Writer, arrival: Arrival, key: bytes, size: int) -> None:
    if arrival is Arrival.SPILLED or writer.log.medium.durable:
        tier = _trace.DISK if writer.log.medium.durable else _trace.SHARED
        _trace.emit(_trace.SPILL, tier, arrival is Arrival.SPILLED, key, size)
