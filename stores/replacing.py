"""Replacing, forgetting and clearing, so that no process is given the old value afterwards.

The order is: take the disk's lock and remove the value there; take the shared tier's lock and
remove it there; change the key's version. Memory tiers and moves between tiers go by that version.

A tier whose lock cannot be had, or that cannot be written, is skipped only if it neither lists the
key nor has it as its intent (see `mover`), before the change and after it. A stopped holder that
has not declared the key yet will see the new version. Otherwise the caller gets an error.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable

from aiocache.errors import CacheError
from aiocache.stores.ipc.control_block import DISK_BUDGET
from aiocache.stores.ipc.locks import LockTimeout
from aiocache.stores.log import audit, media, records, transaction
from aiocache.stores.log.eviction import Arrival, RoomMaker, WouldBlock, WriteAttempts
from aiocache.stores.log.index import IndexDamaged
from aiocache.stores.log.log import Log
from aiocache.stores.log.records import Entry
from aiocache.stores.log.writer import Writer
from aiocache.stores.memory import MemoryTier
from aiocache.stores.mover import Mover
from aiocache.stores.session import Session, explain

#: Seconds to wait for the lock of a tier that cannot be skipped.
REPLACE_WAIT = 10.0
_QUICK, _NEW = WriteAttempts(quick=True), Arrival.NEW


def _is_bare(log: Log | None) -> bool:
    try:
        return log is None or not media.segment_files(log.medium)
    except OSError:
        return False


class Replacer:
    def __init__(
        self, session: Session, mover: Mover, memory: MemoryTier, on_retired: Callable[[], None]
    ) -> None:
        self._session = session
        self._mover = mover
        self._memory = memory
        self._on_retired = on_retired
        self._disk_was_bare = not session.words[DISK_BUDGET] and _is_bare(session.disk)

    def replace(
        self, key: bytes, entry: Entry | None, *, owed: bool, seen: int | None = None
    ) -> tuple[int, bool]:
        """Remove `key`, and add `entry` to the shared tier if that takes no eviction.

        Returns the key's new version, and whether `entry` was added. If someone else has changed
        the version since it was `seen`, the version returned is an outdated one.
        """
        version, added = seen or 0, False

        def on_disk(writer: Writer) -> None:
            if writer.remove(key, lasting=True) and writer.header.retired:
                self._on_retired()

        def in_shared(writer: Writer | None) -> None:
            nonlocal version, added
            if writer is not None and writer.remove(key) and writer.header.retired:
                self._on_retired()
            before, after = self._session.machine.bump(key)
            self._memory.replaced(key, before, after)
            if seen is None or before == version:
                version = after
            added = bool(entry and writer and self._add(writer, entry, owed))

        if self._shared_only() and (shared := self._session.shared) is not None:
            try:
                transaction.write(shared, in_shared)
                if not self._session.words[DISK_BUDGET]:
                    return version, added
            except (LockTimeout, OSError):
                pass
        self._in_both(on_disk, in_shared, key)
        return version, added

    def remove(self, keys: list[bytes]) -> list[tuple[Log, int]]:
        holed: list[tuple[Log, int]] = []

        def remove_from(writer: Writer) -> None:
            found = writer.index.slots(keys, writer.header.buckets)
            segments = {slot[1] for slot in found.values() if not slot[5] & records.BLOB}
            for key in keys:
                writer.remove(key)
            for segment in segments if writer.log.medium.durable else ():
                with contextlib.suppress(FileNotFoundError):
                    os.fdatasync(writer.log.segment(segment).fd)
            holed.extend((writer.log, segment) for segment in segments)

        def in_shared(writer: Writer | None) -> None:
            if writer is not None:
                remove_from(writer)
            for key in keys:
                self._memory.replaced(key, *self._session.machine.bump(key))

        self._in_both(remove_from, in_shared, None)
        self._on_retired()
        return holed

    def _shared_only(self) -> bool:
        """Whether the disk is empty, and no handle on this machine has had it on. The first to do
        so sets its budget before writing anything."""
        if not self._disk_was_bare or self._session.words[DISK_BUDGET]:
            return False
        return self._session.disk is None or self._session.disk.never_had_segments()

    def _add(self, writer: Writer, entry: Entry, owed: bool) -> bool:
        backlog, size = self._mover.backlog, records.record_size(entry)
        if owed and backlog.is_full():
            return False
        try:
            lane = RoomMaker(writer, _QUICK).lane_for(entry.key, size, entry.flags, _NEW)
        except WouldBlock:
            return False
        if lane is None or not writer.append(entry, lane):
            return False
        if owed:
            backlog.push([entry.key], [size])
        return True

    def clear(self) -> None:
        def in_shared(writer: Writer | None) -> None:
            if writer is not None:
                audit.clear(writer)
            self._mover.backlog.abandon()
            self._session.machine.bump_all()

        self._in_both(audit.clear, in_shared, None)
        self._memory.clear()
        self._on_retired()

    def _in_both(
        self,
        on_disk: Callable[[Writer], None],
        in_shared: Callable[[Writer | None], None],
        key: bytes | None,
    ) -> None:
        """`in_shared` runs even if its tier is skipped. With no `key`, any may be removed."""
        disk, shared = self._session.disk, self._session.shared
        skipped: list[Log] = []
        entered = disk

        def both() -> None:
            if disk is not None and (key is None or not disk.surely_lacks(key)):
                transaction.change(disk, on_disk)
            inner()

        def inner() -> None:
            nonlocal entered
            if shared is None or shared in skipped:
                return in_shared(None)
            entered = shared
            return transaction.write(shared, in_shared)

        deadline = time.monotonic() + REPLACE_WAIT
        while True:
            entered = disk
            try:
                inner() if disk is None or disk in skipped else transaction.hold(disk, both)
                if not skipped or not any(map(functools.partial(self._may_hold, key), skipped)):
                    return
                skipped.clear()
            except (LockTimeout, OSError) as error:
                if entered is not None and not self._may_hold(key, entered):
                    skipped.append(entered)
                    continue
                # A missing file means that the folder was removed under us, which mends itself.
                passing = isinstance(error, LockTimeout | FileNotFoundError)
                if not passing or time.monotonic() > deadline:
                    raise self._refusal(error) from error

    def _may_hold(self, key: bytes | None, log: Log) -> bool:
        """The intent is read first, since it ends only once the key is listed."""
        if key is not None and self._mover.is_intended(log, key):
            return True
        try:
            if key is None:
                return not _is_bare(log) or log.is_locked()
            if log.mutex.file is not None:
                return log.find(key) is not None
        except (IndexDamaged, OSError):
            pass
        return not _is_bare(log)

    def _refusal(self, error: Exception) -> CacheError:
        cause = "another process holds its lock. If that process is stopped, resume or end it"
        if isinstance(error, OSError):
            cause = f"{explain(error)}. Put that right"
        return CacheError(
            f"The old value cannot be removed from the cache in {self._session.folder.directory}:"
            f" {cause}, and try again."
        )
