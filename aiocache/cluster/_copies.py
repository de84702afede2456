"""Moving a downloaded object from one cache to another, under its URL. Everything here blocks.

- An object travels in pieces of at most `PIECE` bytes. A piece is read through the source's own
  checksums, carries one for the journey, and is stored under new ones.
- Its version and its age travel with it, so a copy is revalidated when and as the original is.
- The pieces of a large object all come from one stored copy, and it is sealed after the last.
  Until then it is what a killed download leaves, and a download or another copy can continue it.
- Only the tier that outlasts the job is read and filled: the shared tier is left to running jobs.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from aiocache._core import keys
from aiocache._core.download.digests import digest_of, is_wanted
from aiocache._core.keys import Target
from aiocache._core.operations import note_damage
from aiocache._core.schedule.lookup import maybe_cached
from aiocache._process.files import Buffer
from aiocache.fetchers.base import Version
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.log.eviction import Arrival
from aiocache.stores.log.log import Log
from aiocache.stores.log.records import LARGEST_PACKED, Entry
from aiocache.stores.tiers import ANY_TIME, PUT_TRIES, Summary, Tiers

PIECE = LARGEST_PACKED


class Held(NamedTuple):
    """A whole object in some cache."""

    size: int
    meta: bytes
    #: Seconds since its source confirmed it. The clocks of two machines need not agree.
    age: float
    #: False once `revalidate_after` has passed.
    fresh: bool = True

    def is_same(self, other: Held) -> bool:
        """Whether the source vouches that the two have the same bytes."""
        return self[:2] == other[:2] and bool(Version.decode(self.meta).validator)


class Piece(NamedTuple):
    of: Held
    #: Tells this stored copy of the object from any other.
    copy: int
    data: Buffer
    checksum: int

    def is_sound(self) -> bool:
        return xxh3(self.data) == self.checksum


class Spoilt(Exception):
    """A piece is missing, damaged, or of another copy than the pieces before it."""


def survey(tiers: Tiers, targets: Sequence[Target | None]) -> list[Held | None]:
    """What is kept of each. A copy with another digest than the one asked for is nothing."""
    listed = maybe_cached(tiers, [target.key for target in targets if target and target.key])
    return [_held(tiers, t) if t and t.key in listed else None for t in targets]


def _held(tiers: Tiers, target: Target) -> Held | None:
    if (found := _summary(tiers, target.key)) is None and tiers.holds_quick(target.key):
        tiers.persist(target.key)
        found = _summary(tiers, target.key)
    if found is None:
        return None
    if target.sha256 is not None:
        if (stored := _read(tiers, target.key)) is None or not is_wanted(stored, target):
            return None
    return Held(found.size, found.meta, _age(found.checked), found.checked >= target.since)


def _summary(tiers: Tiers, key: bytes) -> Summary | None:
    return tiers.summary(key, disk_only=tiers.disk is not None, touch=True)


def _read(tiers: Tiers, key: bytes) -> Entry | Blob | None:
    if tiers.disk is None:
        return tiers.peek(key, ANY_TIME, partial=True)
    return tiers._read(tiers.disk, key)


def _age(checked: float) -> float:
    return max(0.0, time.time() - checked)


def read_piece(tiers: Tiers, key: bytes, start: int) -> Piece | None:
    """None if the object is not here whole, or proves damaged."""
    found = _read(tiers, key)
    if isinstance(found, Entry):
        entry, size, data = found, len(found.data), found.data[start : start + PIECE]
    elif found is not None and found.is_complete():
        try:
            entry, size, data = found.entry, found.size or 0, found.read(start, start + PIECE)
        except (Damaged, Missing):
            note_damage(tiers, found)
            return None
    else:
        return None
    return Piece(Held(size, entry.meta, _age(entry.checked)), entry.checksum, data, xxh3(data))


def store_whole(tiers: Tiers, arrived: Sequence[tuple[Target, Piece | None]]) -> list[bool | None]:
    """For objects of one piece: True if kept, False for want of room, None for a bad piece."""
    entries: dict[int, Entry] = {}
    for number, (target, piece) in enumerate(arrived):
        if piece and len(piece.data) == piece.of.size and piece.is_sound():
            entry = tiers.entry(target.key, bytes(piece.data), piece.of.meta)
            if is_wanted(entry, target):
                entries[number] = entry._replace(checked=entry.checked - piece.of.age)
    for key in maybe_cached(tiers, [entry.key for entry in entries.values()]):
        _forget(tiers, key)
    kept = dict.fromkeys(entries, False)
    for _ in range(PUT_TRIES):
        items = {n: (entry, tiers.version(entry.key)) for n, entry in entries.items()}
        lanes = tiers.mover.move(tiers.disk or tiers.shared, [*items.values()], Arrival.NEW)
        kept.update((n, True) for n, lane in zip(items, lanes, strict=True) if lane)
        # Keys share version words, so replacing one may have turned another away.
        entries = {n: e for n, (e, v) in items.items() if not kept[n] and tiers.version(e.key) != v}
    return [kept.get(number) for number in range(len(arrived))]


def _forget(tiers: Tiers, key: bytes) -> None:
    """An old copy, and the ranges that were cached of it."""
    tiers.forget(keys.derive(key, b""))
    tiers.forget(key)


def renew(tiers: Tiers, key: bytes, like: Held) -> None:
    """The source has confirmed `like` to another cache, so it stands for a copy that is here."""
    found = _summary(tiers, key)
    if found is not None and like.is_same(Held(found.size, found.meta, 0.0)):
        _date(tiers, key, found.checksum, like.age)


def _date(tiers: Tiers, key: bytes, checksum: int, age: float) -> None:
    when = time.time() - age
    for log in filter(None, (tiers.shared, tiers.disk)):
        tiers.mover.in_tier(log, lambda writer, _: writer.confirm(key, checksum, when))


class LargeCopy:
    """An object of several pieces, for the holder of its claim. Any step may raise `NoRoom`."""

    def __init__(self, tiers: Tiers, target: Target, held: Held) -> None:
        self._tiers = tiers
        self._target = target
        self._held = held
        self._copy: int | None = None
        self._blob = self._unfinished() or self._create()
        gaps = self._blob.gaps()
        #: Where the pieces that are still needed start.
        self.starts = sorted({at for a, b in gaps for at in range(a - a % PIECE, b, PIECE)})

    def _unfinished(self) -> Blob | None:
        found = _read(self._tiers, self._target.key)
        if isinstance(found, Blob) and not found.is_complete() and found.size is not None:
            if self._held.is_same(Held(found.size, found.meta, 0.0)):
                return found
        return None

    def _create(self) -> Blob:
        tiers, key, held = self._tiers, self._target.key, self._held
        if maybe_cached(tiers, [key]):
            _forget(tiers, key)
        avoid: list[Log] = [tiers.shared] if tiers.disk and tiers.shared else []
        for _ in range(PUT_TRIES):
            version = tiers.version(key)
            if blob := placement.create(tiers, key, held.size, held.meta, version, avoid):
                return blob
            if tiers.version(key) == version:
                break
        raise placement.NoRoom

    def write(self, start: int, piece: Piece | None) -> None:
        if piece is None or piece.of[:2] != self._held[:2] or self._copy not in (None, piece.copy):
            raise Spoilt
        if len(piece.data) != min(PIECE, self._held.size - start) or not piece.is_sound():
            raise Spoilt
        self._copy = piece.copy
        placement.write(self._tiers, self._blob, start, memoryview(piece.data))

    def finish(self) -> None:
        blob, wanted = self._blob, self._target.sha256
        with contextlib.suppress(Damaged, Missing):
            if wanted is None or digest_of(blob) == wanted:
                _date(self._tiers, blob.entry.key, blob.entry.checksum, self._held.age)
                return placement.finish(self._tiers, blob, self._held.size)
        self.drop()
        raise Spoilt

    def drop(self) -> None:
        placement.drop(self._tiers, self._blob)
