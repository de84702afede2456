"""What the tiers hold, by the names that entries are stored with, and removing some of it."""

from __future__ import annotations

import bisect
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from aiocache._process.files import File
from aiocache.stores.blobs import leases
from aiocache.stores.log import media, records
from aiocache.stores.log.eviction import RoomMaker
from aiocache.stores.log.log import Log
from aiocache.stores.log.table import RETIRED, Row
from aiocache.stores.log.transaction import guarded
from aiocache.stores.log.writer import Writer
from aiocache.stores.tiers import Tiers

#: Keys that are removed under one hold of the locks.
_AT_ONCE = 2048


class Stored(NamedTuple):
    key: bytes
    #: Empty if it has none.
    name: bytes
    size: int
    #: The latest time at which it is known to have been stored, confirmed or read.
    used: float


class Removed(NamedTuple):
    #: Different names, and what their entries took.
    objects: int
    bytes: int
    #: Objects with no name, which could not be looked at.
    unnamed: int


def entries(tiers: Tiers) -> Iterator[Stored]:
    """Each once. It holds no lock while it reads."""
    shared, disk = tiers.session.shared, tiers.session.disk
    for log in filter(None, (shared, disk)):
        for _, found in _segments(tiers, log):
            is_twice = log is shared and disk is not None
            yield from (each for each in found if not (is_twice and _is_in(disk, each.key)))


def remove(tiers: Tiers, is_chosen: Callable[[Stored], bool]) -> Removed:
    """For every process, for good. Segments that are left with holes are written anew."""
    names, size, unnamed = set[int](), 0, 0
    shared, disk = tiers.session.shared, tiers.session.disk
    holed: list[tuple[Log, int]] = []
    for log in filter(None, (shared, disk)):
        for row, found in _segments(tiers, log):
            chosen = []
            for each in found:
                if is_chosen(each):
                    chosen.append(each)
                elif not (each.name or each.key[-1]):
                    unnamed += log is disk or not _is_in(disk, each.key)
            names.update(hash(each.name or each.key) for each in chosen)
            size += sum(each.size for each in chosen)
            for at in range(0, len(chosen), _AT_ONCE):
                holed += tiers.forget_many([each.key for each in chosen[at : at + _AT_ONCE]])
            holed += [(log, row.segment)] if chosen else []
    for log, segment in dict.fromkeys(holed):
        tiers.mover.in_tier(log, functools.partial(_compact, segment), urgent=True)
    tiers.forget_in_memory(lambda entry: is_chosen(_described(entry, len(entry.data), 0.0)))
    leases.sweep(tiers)
    return Removed(len(names), size, unnamed)


def _compact(segment: int, writer: Writer, room: RoomMaker) -> None:
    if (row := writer.table.find(segment)) is not None and row.lane != RETIRED:
        room.compact(row)


def _is_in(log: Log | None, key: bytes) -> bool:
    return log is not None and guarded(log, functools.partial(log.find, key)) is not None


def _segments(tiers: Tiers, log: Log) -> Iterator[tuple[Row, list[Stored]]]:
    """Oldest first, and then those that have been made meanwhile, as entries may move there."""
    done = 0
    for _ in range(2):
        rows = tiers.mover.in_tier(log, lambda writer, _: list(writer.table.rows()), urgent=True)
        rows = [row for row in rows or () if row.lane != RETIRED]
        # A read has the log's clock for a stamp. It came after each segment with an earlier tick.
        by_tick = sorted(rows, key=lambda row: row.tick)
        ticks = [0, *(row.tick for row in by_tick)]
        times = list(itertools.accumulate((row.born for row in by_tick), max, initial=0.0))
        for row in sorted(rows, key=lambda row: row.segment):
            if row.segment > done:
                done = row.segment
                yield row, list(_records(log, row, ticks, times))


def _records(log: Log, row: Row, ticks: list[int], times: list[float]) -> Iterator[Stored]:
    try:
        file = File(log.medium.open(media.segment_name(row.segment)))
    except FileNotFoundError:
        return
    os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_RANDOM)
    for found in records.walk(file):
        place = guarded(log, functools.partial(log.find, found.key))
        if place and place.slot[1:3] == (row.segment, found.offset):
            if entry := log.head_at(place.slot, found.key):
                read = times[bisect.bisect_right(ticks, place.stamp) - 1]
                yield _described(entry, row.size if row.is_blob else found.size, read)


def _described(entry: records.Entry, size: int, read: float) -> Stored:
    return Stored(entry.key, records.name_in(entry.meta), size, max(entry.checked, read))
