"""Putting a log right: after a kill, after damage, or because someone asks."""

from __future__ import annotations

import os
import secrets

from aiocache.stores import media, records
from aiocache.stores.files import File
from aiocache.stores.index import PAGE, Header, IndexDamaged, Slot
from aiocache.stores.table import MAIN, RETIRED, STAGING, Row
from aiocache.stores.writer import Writer, pages


def repair(writer: Writer) -> None:
    """Finish or undo what a killed writer left. It costs one segment's walk, not the index's.

    The saved header is from before its last few steps. So the open segments may hold more than it
    says, the last of it cut short, and records may be live that no slot points to. Those must be
    buried, or a later rebuild would bring back a value that has since been replaced.
    """
    header = writer.header
    if header.victim:
        _bury_unlisted(writer, header.victim, 0)
        header.victim = 0
    for lane in (MAIN, STAGING):
        segment, number, fill, _ = writer.open_of(lane)
        if segment and (row := writer.table.get(number)) and row.segment == segment:
            header.entries += _bury_unlisted(writer, segment, fill)
            writer.table.put(
                row._replace(size=pages(_size_of(writer, media.segment_name(segment))))
            )
    header.main_open = header.staging_open = (0, 0, 0, 0)
    rows = list(writer.table.rows())
    if not set(media.segment_files(writer.log.medium).values()) <= {row.segment for row in rows}:
        raise IndexDamaged
    _recount(writer, rows)
    for row in rows:
        if row.is_blob and row.segment >= header.next_segment - 1:
            _bury_unlisted(writer, row.segment, 0)


def _bury_unlisted(writer: Writer, segment: int, offset: int) -> int:
    """Returns how many records from `offset` on are listed."""
    residents = writer.residents(segment, offset)
    for found, place in residents:
        if place is None:
            writer.bury(segment, found.offset)
    return sum(place is not None for _, place in residents)


def _size_of(writer: Writer, name: str) -> int:
    try:
        return os.stat(writer.log.medium.path(name)).st_size
    except FileNotFoundError:
        return 0


def _recount(writer: Writer, rows: list[Row]) -> None:
    header = writer.header
    header.main = header.staging = header.retired = 0
    for row in rows:
        writer.account(row.lane, row.size)
    header.crowded &= header.retired > 0


def rebuild(writer: Writer) -> None:
    """Make index and table anew from the segments. Shared memory is simply emptied.

    The header's checksum stays wrong until the end, so a kill only means starting again.
    """
    log = writer.log
    names = media.segment_files(log.medium)
    segments = sorted(set(names.values()))
    header = writer.header = Header(nonce=secrets.randbits(63) + 1)
    header.next_segment = max(segments, default=0) + 1
    writer.index.reset(header)
    writer.table.reset()
    log.let_go()
    rows = []
    for number, segment in enumerate(segments):
        own = (media.segment_name(segment), media.content_name(segment))
        size = sum(pages(_size_of(writer, name)) for name in own if name in names)
        header.clock += 1
        rows.append(Row(number, segment, MAIN, own[1] in names, header.clock, size, 0.0))
        writer.table.put(rows[-1])
    _recount(writer, rows)
    with writer.index.unsaved():
        empty = [row for row in rows if not (log.medium.durable and _relist(writer, row))]
    for row in empty:
        writer.drop(row)
    log.observe(header)


def _relist(writer: Writer, row: Row) -> bool:
    try:
        file = File(writer.log.medium.open(media.segment_name(row.segment)))
    except FileNotFoundError:
        return False
    any_live = False
    for key, offset, head, length, flags, checksum in records.walk(file):
        slot = Slot(key[:8], row.segment, offset, length, head, flags, checksum & 0xFFFFFFFF)
        if older := writer.find(key):
            writer.bury(older.slot.segment, older.slot.offset)
            writer.index.update(older, slot, row.tick)
        else:
            writer.index.insert(writer.header, slot, row.tick)
        any_live = True
    return any_live


def clear(writer: Writer) -> None:
    """Drop every entry. Segments that views still use are retired."""
    header = writer.header
    writer.seal(MAIN)
    writer.seal(STAGING)
    rows = list(writer.table.rows())
    for row in rows:
        if row.is_blob:
            writer.bury(row.segment, 0, lasting=writer.is_pinned(row))
    if not writer.log.medium.durable:
        writer.index.reset(header)
    for row in rows:
        writer.drop(row)
    if writer.log.medium.durable:
        folder = File(os.open(writer.log.medium.path("."), os.O_RDONLY))
        os.fsync(folder.fd)
        writer.index.reset(header)
    header.horizon = 0


def check_structure(writer: Writer) -> None:
    """Raise `IndexDamaged` unless every bucket is sound and the table matches the files."""
    header = writer.header
    entries = sum(
        sum(1 for _ in writer.index.places(bucket, header.buckets))
        for bucket in range(header.buckets)
    )
    rows = list(writer.table.rows())
    if not set(media.segment_files(writer.log.medium).values()) <= {row.segment for row in rows}:
        raise IndexDamaged
    header.entries = entries
    _recount(writer, rows)
    for lane in (MAIN, STAGING):
        writer.account(lane, writer.open_of(lane)[2])
    for row in rows:
        if row.lane == RETIRED or not os.path.exists(
            writer.log.medium.path(media.segment_name(row.segment))
        ):
            if row.lane != RETIRED and writer.open_of(row.lane)[0] == row.segment:
                writer.seal(row.lane)
            writer.drop(writer.table.get(row.number) or row)


def used_bytes(header: Header) -> int:
    return header.main + header.staging + header.retired + (header.buckets + 2) * PAGE
