"""Finding a place for a blob, and moving blobs between tiers."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile

from aiocache._sizes import MIB
from aiocache.stores import blobs, budgets, records
from aiocache.stores.blobs import Blob
from aiocache.stores.eviction import RoomMaker
from aiocache.stores.files import File, memory_file
from aiocache.stores.log import Log
from aiocache.stores.records import LARGEST_PACKED, Entry
from aiocache.stores.tiers import Tiers
from aiocache.stores.writer import Writer

#: A blob of undeclared size takes its budget in steps of this.
GROWTH = LARGEST_PACKED


class NoRoom(Exception):
    """The blob's tier cannot hold the rest of it."""


def create(
    tiers: Tiers, key: bytes, size: int | None, meta: bytes, version: int, avoid: list[Log]
) -> Blob | None:
    """An empty blob on disk, else in shared memory. None if no tier has room."""
    entry = blobs.describe(key, size, meta, tiers.flags)
    for log in (tiers.disk, tiers.shared):
        if log is not None and log not in avoid:
            if blob := _create_in(tiers, log, entry, GROWTH if size is None else size, version):
                return blob
    return None


def _create_in(
    tiers: Tiers, log: Log, entry: Entry, size: int, version: int, *, stage: bool = True
) -> Blob | None:
    def make(writer: Writer, room: RoomMaker) -> Blob | None:
        if not tiers.mover.is_current(entry.key, version):
            return None
        writer.remove(entry.key)
        lane = room.lane_for(entry.key, blobs.cost(entry, size), entry.flags, stage=stage)
        if lane is None:
            return None
        if budgets.free_space(log.medium.path("index")) < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return Blob.create(writer, entry, size, lane)

    return tiers.mover.in_tier(log, make)


def scratch(key: bytes, size: int | None, meta: bytes, *, in_memory: bool) -> Blob:
    """A blob that no tier holds, in a nameless file that goes with its last reader."""
    entry = blobs.describe(key, size, meta, records.VOLATILE)
    if not in_memory:
        with contextlib.suppress(OSError):
            if budgets.free_space(tempfile.gettempdir()) > (size or 0) + 64 * MIB:
                with tempfile.TemporaryFile() as file:
                    return Blob.scratch(entry, File(os.dup(file.fileno())))
    blob = Blob.scratch(entry, memory_file())
    blob.most = budgets.usable_memory() // 3
    if (size or 0) > blob.most:
        raise NoRoom
    return blob


def write(tiers: Tiers, blob: Blob, offset: int, data: bytes | memoryview) -> None:
    """Raises `NoRoom`, after which the blob should be dropped."""
    end = offset + len(data)
    if blob.log is not None and end > blob.reserved:
        reserve(tiers, blob, end + GROWTH)
    if end > blob.most:
        raise NoRoom
    try:
        blob.write(offset, data)
    except OSError as error:
        if blob.log is not None:
            session = tiers.session
            (session.disk_failed if blob.log is session.disk else session.shared_failed)(error)
        raise NoRoom from error


def finish(tiers: Tiers, blob: Blob, size: int) -> None:
    if blob.log is not None and size < blob.reserved:
        with contextlib.suppress(NoRoom):
            reserve(tiers, blob, size)
    try:
        blob.finish(size)
    except OSError as error:
        raise NoRoom from error


def reserve(tiers: Tiers, blob: Blob, size: int) -> None:
    def resize(writer: Writer, room: RoomMaker) -> bool:
        row, wanted = writer.table.find(blob.segment), blobs.cost(blob.entry, size)
        if row is None:
            return False
        if wanted > row.size and not room.grow(row, wanted - row.size, blob.entry.flags):
            return False
        writer.resize(writer.table.get(row.number) or row, wanted)
        return True

    if blob.log is None or not tiers.mover.in_tier(blob.log, resize):
        raise NoRoom
    blob.reserved = size


def drop(tiers: Tiers, blob: Blob) -> None:
    """Remove the blob from its tier, unless its key has a newer value."""

    def remove(writer: Writer, _: RoomMaker) -> None:
        place = writer.find(blob.entry.key)
        if place is not None and place.slot.segment == blob.segment:
            writer.remove(blob.entry.key)

    if blob.log is not None:
        tiers.mover.in_tier(blob.log, remove, urgent=True)
        tiers.janitor.wake()


def put(tiers: Tiers, key: bytes, data: memoryview) -> None:
    """Make `data` the value of `key`. If no tier can take it, the key has no value."""
    version = tiers.forget(key)
    avoid: list[Log] = []
    while blob := create(tiers, key, len(data), b"", version, avoid):
        try:
            for offset in range(0, len(data), blobs.STRIDE):
                write(tiers, blob, offset, data[offset : offset + blobs.STRIDE])
            return finish(tiers, blob, len(data))
        except NoRoom:
            drop(tiers, blob)
            avoid += [blob.log] if blob.log else []
    if len(data) < tiers.memory.budget:
        tiers.remember(tiers.entry(key, bytes(data)), version)
    return None


def copy(tiers: Tiers, blob: Blob, log: Log | None, version: int) -> Blob | None:
    """A checked copy in another tier, if that has room. `version` was read before `blob`."""
    if log is None or blob.size is None:
        return None
    entry = blob.entry._replace(flags=tiers.flags | records.BLOB)
    twin = _create_in(tiers, log, entry, blob.size, version, stage=False)
    if twin is None:
        return None
    try:
        for offset, data in blob.chunks():
            write(tiers, twin, offset, data)
        finish(tiers, twin, blob.size)
    except BaseException as error:
        drop(tiers, twin)
        if isinstance(error, NoRoom):
            return None
        raise
    return twin


def view(tiers: Tiers, blob: Blob) -> memoryview:
    """A complete blob in place: in shared memory if it fits there, else its checked file mapped."""
    if not blob.size:
        return memoryview(b"")
    if blob.log is not None and blob.log is tiers.disk:
        key, shared = blob.entry.key, tiers.shared
        version = tiers.version(key)
        # One that another process is copying now is left to it.
        vacant = shared is not None and shared.slot_of(key) is None
        fits = vacant and shared is not None and blob.size <= shared.budget() // 2
        if fits and blob.is_live() and (twin := copy(tiers, blob, shared, version)):
            return memoryview(twin.map())
        blob.check()
    return memoryview(blob.map())
