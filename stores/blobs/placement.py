"""Finding a place for a blob, and moving blobs between tiers."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile

from aiocache._process import views
from aiocache._process.files import File, memory_file
from aiocache._sizes import MIB
from aiocache.stores import budgets
from aiocache.stores.blobs.blob import GROWTH, STRIDE, Blob, cost, describe
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log import policy, records
from aiocache.stores.log.eviction import Arrival, RoomMaker
from aiocache.stores.log.log import Log
from aiocache.stores.log.records import Entry
from aiocache.stores.log.transaction import guarded
from aiocache.stores.log.writer import Writer
from aiocache.stores.tiers import PUT_TRIES, Tiers


class NoRoom(Exception):
    """The blob's tier cannot hold the rest of it."""


def create(
    tiers: Tiers,
    key: bytes,
    size: int | None,
    meta: bytes,
    version: int,
    avoid: list[Log],
    expected: int = GROWTH,
) -> Blob | None:
    """An empty blob on disk, else in shared memory. None if no tier has room.

    Without a `size`, room is taken for `expected` bytes, and more as it fills.
    """
    entry = describe(key, size, meta, tiers.flags)
    for log in (tiers.disk, tiers.shared):
        if log is not None and log not in avoid:
            reserved = expected if size is None else size
            if blob := _create_in(tiers, log, entry, reserved, version, Arrival.NEW):
                return blob
    return None


def _create_in(
    tiers: Tiers, log: Log, entry: Entry, size: int, version: int, arrival: Arrival
) -> Blob | None:
    def make(writer: Writer, room: RoomMaker) -> Blob | None:
        if arrival is not Arrival.NEW and (place := writer.find(entry.key)):
            row = writer.table.find(place.slot.segment)
            if row is not None and writer.is_pinned(row):
                return None  # Another process is making this copy.
        writer.remove(entry.key)
        consumed = tiers.consumed if arrival is Arrival.NEW else ()
        lane = room.lane_for(entry.key, cost(entry, size), entry.flags, arrival, consumed)
        if lane is None:
            return None
        if budgets.free_space(log.medium.path("index")) < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return Blob.create(writer, entry, size, lane)

    return tiers.mover.if_current(log, entry.key, version, make)


def begin_stream(tiers: Tiers, key: bytes, size: int, streams: int, consumed: int) -> int | None:
    """One of the machine's `streams` has opened this object, having `consumed` others in its pass.

    Returns how many more it may download ahead, or None for any number. If the staging lane is too
    small for all the streams, the object will be the first to go once it is closed.
    """
    log = tiers.disk or tiers.shared
    if log is None or not tiers.flags & records.EPOCH:
        return None
    place, header = guarded(log, lambda: (log.find(key), log.header())) or (None, None)
    if place is None or header is None or not place.slot.flags & records.BLOB:
        return None
    budget = log.own_budget()
    staging = policy.staging_share(budget)
    if staging < streams * size * policy.STREAM_SHARDS:
        tiers.consumed.append(key)
    free = policy.room(budget, 0) - header.main - header.staging
    return policy.shards_ahead(max(free, staging) // streams, size, consumed)


def scratch(key: bytes, size: int | None, meta: bytes, *, in_memory: bool) -> Blob:
    """A blob that no tier holds, in a nameless file that goes with its last reader."""
    entry = describe(key, size, meta, records.VOLATILE)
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
            tiers.session.failed(blob.log, error)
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
        row, wanted = writer.table.find(blob.segment), cost(blob.entry, size)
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


def put(tiers: Tiers, key: bytes, data: memoryview, meta: bytes = b"") -> None:
    """Make `data` the value of `key`. If no tier can take it, the key has no value."""
    for _ in range(PUT_TRIES):
        version = tiers.forget(key)
        if _store(tiers, key, data, meta, version):
            return
        if tiers.version(key) == version:
            if len(data) < tiers.memory.budget:
                tiers.remember(tiers.entry(key, bytes(data), meta), version)
            return


def _store(tiers: Tiers, key: bytes, data: memoryview, meta: bytes, version: int) -> bool:
    avoid: list[Log] = []
    while blob := create(tiers, key, len(data), meta, version, avoid):
        try:
            for offset in range(0, len(data), STRIDE):
                write(tiers, blob, offset, data[offset : offset + STRIDE])
            finish(tiers, blob, len(data))
            return True
        except NoRoom:
            drop(tiers, blob)
            avoid += [blob.log] if blob.log else []
    return False


def copy(tiers: Tiers, blob: Blob, log: Log | None, version: int) -> Blob | None:
    """A checked copy in another tier, if that has room. `version` was read before `blob`."""
    if log is None or blob.size is None:
        return None
    entry = blob.entry._replace(flags=tiers.flags | records.BLOB)
    arrival = Arrival.SPILLED if log.medium.durable else Arrival.PROMOTED
    twin = _create_in(tiers, log, entry, blob.size, version, arrival)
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


def view(tiers: Tiers, blob: Blob | bytes) -> memoryview:
    """For the user. A blob is mapped from shared memory if it fits, else from its checked file."""
    if not isinstance(blob, Blob):
        return views.copied(blob)  # The memory tier, and other readers, may have these bytes.
    if not blob.size:
        return memoryview(b"")
    if blob.log is not None and blob.log is tiers.disk:
        version, shared = tiers.version(blob.entry.key), tiers.shared
        fits = shared is not None and blob.size <= shared.own_budget() // 2
        if fits and blob.is_live() and (twin := copy(tiers, blob, shared, version)):
            return twin.view()
        blob.check()
    elif blob.log is not None and blob.log.verifies:
        blob.check()
    return blob.view()


def note_damage(tiers: Tiers, blob: Blob) -> None:
    tiers.counts[Count.damaged] += 1
    try:
        blob.unmark_damage()
    except OSError:
        drop(tiers, blob)
