"""Whole-cache operations: counting, verifying, clearing, trimming, and reaping after a kill."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiocache._sizes import format_size
from aiocache.errors import CacheError
from aiocache.stores.blobs import leases
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.folder import Folder
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.ipc.locks import LockTimeout
from aiocache.stores.ipc.membership import abandoned
from aiocache.stores.log import audit, media, records, transaction
from aiocache.stores.log.index import Header, Place, Slot
from aiocache.stores.log.log import Log
from aiocache.stores.log.table import MAIN, RETIRED, STAGING, Row
from aiocache.stores.log.transaction import guarded
from aiocache.stores.log.writer import Writer
from aiocache.stores.session import Session, TierConfig
from aiocache.stores.tiers import Tiers


@dataclass(frozen=True, slots=True)
class TierStats:
    """Bytes, except `entries`, `hits` and `evictions`. `pinned` is the part of `used` that has been
    dropped but that views or open files keep alive. `queued` is what transfer queues have taken of
    the budget, beside `used`."""

    budget: int
    used: int
    pinned: int
    entries: int
    hits: int
    evictions: int
    queued: int


@dataclass(frozen=True, slots=True)
class Stats:
    """Counts are for the whole machine, since the first of the current processes attached. Only
    the size of `memory` is this process's own."""

    directory: str
    #: Open handles, this one included. Each worker process has one.
    handles: int
    memory: TierStats
    shared: TierStats
    disk: TierStats
    #: Bytes in the shared tier that are still to be written to disk.
    backlog: int
    #: Objects and ranges fetched, and the requests that it took.
    downloads: int
    downloaded_bytes: int
    requests: int
    retries: int
    throttled: int
    not_modified: int
    failures: int
    #: Cached entries found damaged and dropped.
    damaged: int
    #: Samples that a dataset's `on_error` passed over.
    bad_samples: int


@dataclass(frozen=True, slots=True)
class VerifyReport:
    """`damaged` entries have been dropped, and will be downloaded again when next asked for."""

    checked: int
    checked_bytes: int
    damaged: int
    index_rebuilt: bool

    @property
    def ok(self) -> bool:
        return not self.damaged and not self.index_rebuilt


def stats(tiers: Tiers) -> Stats:
    machine, memory = tiers.machine, tiers.memory
    totals = {count.name: machine.total(count) for count in Count}
    own = TierStats(
        memory.budget,
        memory.used,
        0,
        len(memory.entries),
        totals.pop("memory_hits"),
        memory.evictions,
        0,
    )
    return Stats(
        directory=tiers.session.folder.directory,
        handles=machine.members(),
        memory=own,
        shared=_tier_stats(tiers.session, tiers.session.shared, totals.pop("shared_hits")),
        disk=_tier_stats(tiers.session, tiers.session.disk, totals.pop("disk_hits")),
        backlog=tiers.mover.backlog.size(),
        **totals,
    )


def _tier_stats(session: Session, log: Log | None, hits: int) -> TierStats:
    header = None if log is None else guarded(log, log.header)
    if log is None or header is None:
        return TierStats(0, 0, 0, 0, hits, 0, 0)
    if header.retired:
        with contextlib.suppress(LockTimeout, OSError):
            header = transaction.write(log, _reclaim, 0.1)
    used, queued = audit.used_bytes(header), session.queued(log)
    return TierStats(
        log.budget(), used, header.retired, header.entries, hits, header.evictions, queued
    )


def _reclaim(writer: Writer) -> Header:
    writer.reclaim()
    return writer.header


def clear(tiers: Tiers) -> None:
    tiers.clear()
    leases.sweep(tiers)


def verify(tiers: Tiers) -> VerifyReport:
    """Read and check every entry. The lock is held only to check the index and to drop entries."""
    tiers.mover.flush()
    leases.sweep(tiers)
    checked = checked_bytes = damaged = 0
    rebuilt = False
    for log in (tiers.session.shared, tiers.session.disk):
        if log is None:
            continue
        try:
            with contextlib.suppress(OSError):  # A read-only folder can still be checked.
                transaction.write(log, audit.check_structure, 30.0, patient=True)
        except LockTimeout:
            raise CacheError(
                "The cache cannot be verified: a stopped process has its lock. Resume or end it."
            ) from None
        log.let_go()
        for slot in _slots(log):
            size = _check(tiers, log, slot)
            checked += 1
            checked_bytes += size or 0
            damaged += size is None
        rebuilt |= log.rebuilds > 0
        log.rebuilds = 0
    return VerifyReport(checked, checked_bytes, damaged, rebuilt)


def _slots(log: Log) -> Iterator[Slot]:
    def in_bucket(bucket: int) -> list[Place] | None:
        buckets = log.header().buckets
        return list(log.index.places(bucket, buckets)) if bucket < buckets else None

    for bucket in itertools.count():
        places = guarded(log, functools.partial(in_bucket, bucket))
        if places is None:
            return
        yield from (place.slot for place in places)


def _check(tiers: Tiers, log: Log, slot: Slot) -> int | None:
    """The entry's size, or None if it was damaged."""
    entry = log.entry_at(slot, slot.tag, verify=True)
    if entry is not None and not entry.flags & records.BLOB:
        return len(entry.data)
    blob = None if entry is None else Blob.open(log, entry, slot)
    if blob is None:
        return 0 if tiers.drop_unreadable(log, slot.tag, slot) is False else None
    if not blob.is_complete():
        return 0
    try:
        blob.check()
    except (Damaged, Missing):
        tiers.counts[Count.damaged] += 1
        with contextlib.suppress(OSError):
            blob.unmark_damage()
        return None
    return blob.size


def reap(directory: str, name: str) -> None:
    """Finish a killed job's writes if its folder is still there, and free its shared memory."""
    with contextlib.suppress(Exception):
        if Folder(directory).exists():
            Tiers(TierConfig.for_maintenance(directory), quiet=True).close()
    abandoned(name, remove=True, as_reaper=True)


class _Segment(NamedTuple):
    last_used: int
    number: int
    size: int
    path: str
    is_pinned: bool
    keys: list[bytes]


def trim(tiers: Tiers, most: float, rank: Callable[[str], Any] | None) -> list[int]:
    """Drop segments until the disk holds `most` bytes. Returns their sizes."""
    if (disk := tiers.disk) is None:
        return []
    tiers.mover.flush()
    segments = sorted(tiers.mover.in_tier(disk, _survey, urgent=True) or [])
    if rank is not None:
        segments.sort(key=lambda segment: rank(segment.path))
    held, dropped = sum(segment.size for segment in segments), []
    for segment in segments:
        if held > most and not segment.is_pinned:
            for key in segment.keys:
                tiers.forget(key)
            tiers.mover.in_tier(disk, functools.partial(_drop, segment.number), urgent=True)
            held -= segment.size
            dropped.append(segment.size)
    return dropped


def _survey(writer: Writer, _: object) -> list[_Segment]:
    for lane in (MAIN, STAGING):
        writer.seal(lane)
    return [_describe(writer, row) for row in list(writer.table.rows()) if row.lane != RETIRED]


def _describe(writer: Writer, row: Row) -> _Segment:
    live = {found.key: place.stamp for found, place in writer.residents(row.segment) if place}
    name = media.content_name if row.is_blob else media.segment_name
    path = writer.log.medium.path(name(row.segment))
    last_used = max([row.tick, *live.values()])
    return _Segment(last_used, row.segment, row.size, path, writer.is_pinned(row), list(live))


def _drop(segment: int, writer: Writer, _: object) -> None:
    row = writer.table.find(segment)
    if row is not None and not any(place for _, place in writer.residents(segment)):
        writer.drop(row)


class Capacity(NamedTuple):
    """The tier that has to hold the set, and what transfer queues leave of its budget."""

    tier: str
    budget: int
    queued: int = 0

    def describe(self) -> str:
        beside = f" beside {format_size(self.queued)} of transfer queues" if self.queued else ""
        return format_size(self.budget) + beside


def _capacity_of(tier: str, log: Log) -> Capacity:
    return Capacity(tier, own := log.own_budget(), log.budget() - own)


def lasting_capacity(tiers: Tiers) -> Capacity:
    """Raises if nothing that is fetched would outlast this process."""
    folder = tiers.session.folder
    unwritable = folder.problem is not None and tiers.disk is not None
    if unwritable and not stats(tiers).disk.entries:
        raise CacheError(f"Nothing can be kept in {folder.directory}. Name another directory.")
    if tiers.disk is not None:
        return _capacity_of("disk", tiers.disk)
    if tiers.shared is None or tiers.machine.members() == 1:
        raise CacheError(
            "The disk tier is off and no running job holds the shared tier, so nothing would"
            " outlast this prefetch. Give disk= a size, in a directory of your own."
        )
    return _capacity_of("shared", tiers.shared)
