"""Putting a log right: after a kill, after damage, or because someone asks."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets

from aiocache._process.files import File
from aiocache.stores.blobs import blob
from aiocache.stores.log import media, records
from aiocache.stores.log.index import DROPS_KEPT, PAGE, Header, IndexDamaged, Slot
from aiocache.stores.log.table import MAIN, RETIRED, STAGING, Row
from aiocache.stores.log.writer import Writer, pages

_FULL = errno.ENOSPC, errno.EDQUOT


def repair(writer: Writer) -> None:
    """Finish or undo what a killed writer left. It walks a few segments, not the index's.

    The saved header is from before its last few steps. So the open segments may hold more than it
    says, the last of it cut short, and records may be live that no slot points to. Those must be
    buried, or a later rebuild would bring back a value that has since been replaced.
    """
    header = writer.header
    rows = _checked_rows(writer)
    fills = {segment: fill for segment, _, fill, _ in (header.main_open, header.staging_open)}
    newest = max((row.segment for row in rows if row.is_blob), default=0)
    header.main_open = header.staging_open = (0, 0, 0, 0)
    empty = []
    for position, row in enumerate(rows):
        if row.lane != RETIRED and (row.segment in fills or row.segment in (header.victim, newest)):
            listed = _bury_unlisted(writer, row.segment)
            if row.segment in fills:
                header.entries += sum(offset >= fills[row.segment] for offset in listed)
                size = pages(_size_of(writer.log.medium, media.segment_name(row.segment)))
                rows[position] = row._replace(size=size)
                writer.table.put(rows[position])
            if not listed:
                empty.append(rows[position])
    header.victim = 0
    header.clock = max([header.clock, *(row.tick for row in rows)])
    # Which segments it retired was not saved, so readers must let go of all their mappings.
    header.drops = (header.drops + DROPS_KEPT) & 0xFFFFFFFF
    _recount(writer, rows)
    for row in empty:
        writer.drop(row)


def _checked_rows(writer: Writer) -> list[Row]:
    """The table's rows. Raises `IndexDamaged` if there is a segment that none of them counts."""
    rows = list(writer.table.rows())
    if not set(media.segment_files(writer.log.medium).values()) <= {row.segment for row in rows}:
        raise IndexDamaged
    return rows


def _bury_unlisted(writer: Writer, segment: int) -> list[int]:
    """Returns the offsets of the records that are listed."""
    residents = writer.residents(segment)
    for found, place in residents:
        if place is None:
            writer.bury(segment, found.offset)
    return [found.offset for found, place in residents if place is not None]


def _size_of(medium: media.Medium, name: str) -> int:
    try:
        return os.stat(medium.path(name)).st_size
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

    The header's checksum stays wrong until the end, so a kill only means starting again. On a full
    disk the oldest segments make way: with no index, nothing could be read or replaced.
    """
    count = 1
    while True:
        try:
            return _rebuild(writer)
        except OSError as error:
            if error.errno not in _FULL or not _give_up_oldest(writer, count):
                raise
        count *= 2


def _give_up_oldest(writer: Writer, count: int) -> bool:
    """Whether there was any that nobody has open."""
    names, deleted = media.segment_files(writer.log.medium), 0
    for segment in sorted(set(names.values())):
        if deleted < count:
            deleted += writer.delete_files(segment, media.content_name(segment) in names)
    return deleted > 0


def measure(medium: media.Medium) -> dict[int, tuple[int, bool]]:
    """From the files alone: what each segment takes of the budget, and whether it is a blob's."""
    names, found = media.segment_files(medium), {}
    for segment in sorted(set(names.values())):
        size, content = pages(_size_of(medium, media.segment_name(segment))), 0
        if is_blob := media.content_name(segment) in names:
            length = _size_of(medium, media.content_name(segment))
            content = pages(blob.reservation(medium, segment, length))
        found[segment] = size + content, is_blob
    return found


def _rebuild(writer: Writer) -> None:
    log = writer.log
    found = measure(log.medium)
    segments = list(found)
    header = writer.header = Header(nonce=secrets.randbits(63) + 1)
    # Processes whose files were deleted under them may still be writing, and must not share a
    # segment with us. On disk, the numbers also keep the order in which segments were written.
    follows = log.medium.durable and segments and segments[-1] < 3 << 30
    header.next_segment = segments[-1] + 1 if follows else secrets.randbelow(1 << 30) + 1
    writer.index.reset(header)
    writer.table.reset()
    log.let_go()
    rows = []
    for number, (segment, (size, is_blob)) in enumerate(found.items()):
        header.clock += 1
        rows.append(Row(number, segment, MAIN, is_blob, header.clock, size, 0.0))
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
    for key, offset, head, length, flags, checksum, _ in records.walk(file):
        slot = Slot(key[:8], row.segment, offset, length, head, flags, checksum & 0xFFFFFFFF)
        if older := writer.find(key):
            writer.bury(older.slot.segment, older.slot.offset)
            writer.index.update(older, slot, row.tick)
        else:
            writer.index.insert(writer.header, slot, row.tick)
        any_live = True
    return any_live


def clear(writer: Writer) -> None:
    """Drop every entry. Segments that views still use are retired.

    On disk the header is invalid from the reset to the end, so a kill means a rebuild.
    """
    writer.seal(MAIN)
    writer.seal(STAGING)
    rows = _checked_rows(writer)
    writer.index.reset(writer.header)
    writer.header.horizon = 0
    for row in rows:
        writer.drop(row)
    if writer.log.medium.durable:
        folder = File(os.open(writer.log.medium.path("."), os.O_RDONLY))
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(folder.fd)


def check_structure(writer: Writer) -> None:
    """Raise `IndexDamaged` unless every bucket is sound and the table matches the files."""
    header = writer.header
    header.entries = sum(map(writer.index.count, range(header.buckets)))
    rows = _checked_rows(writer)
    _recount(writer, rows)
    for lane in (MAIN, STAGING):
        writer.account(lane, writer.open_of(lane)[2])
    present = media.segment_files(writer.log.medium)
    for row in rows:
        if row.lane == RETIRED or media.segment_name(row.segment) not in present:
            if row.lane != RETIRED and writer.open_of(row.lane)[0] == row.segment:
                writer.seal(row.lane)
            writer.drop(writer.table.get(row.number) or row)


def used_bytes(header: Header) -> int:
    return header.main + header.staging + header.retired + (header.buckets + 2) * PAGE
