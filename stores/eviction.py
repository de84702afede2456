"""Making room in a log, by the rules in `policy`."""

from __future__ import annotations

from collections.abc import Collection

from aiocache.stores import policy, records
from aiocache.stores.index import GHOSTS_AT, PAGE, IndexDamaged, Place
from aiocache.stores.policy import Use
from aiocache.stores.records import Found
from aiocache.stores.table import MAIN, STAGING, Row
from aiocache.stores.writer import Writer

#: Records that one call may look at in search of a cold segment before it takes the oldest.
_PATIENCE = 4 * policy.SEGMENT_RECORDS


class Postponed(Exception):
    """Making room has stopped at a clean point and must be asked for again."""


class WouldBlock(Postponed):
    """It takes an eviction, which the event loop does not wait for."""


class SpillFirst(Postponed):
    """These entries must reach the next tier, outside our lock, before their segment goes."""

    def __init__(self, segment: int, keys: list[bytes]) -> None:
        self.segment = segment
        self.keys = keys


class RoomMaker:
    """`spilled` holds the segments already spilled, or is None in the last tier."""

    def __init__(
        self, writer: Writer, *, spilled: Collection[int] | None = None, quick: bool = False
    ) -> None:
        self._writer = writer
        self._header = writer.header
        self._spilled = spilled
        self._quick = quick
        self._looked_at = 0
        self._pinned: set[int] = set()

    def lane_for(self, key: bytes, size: int, flags: int, *, stage: bool = True) -> int | None:
        """The lane that now has room for `size` more bytes, or None to bypass this tier.

        Without `stage`, an `epoch` entry is taken only if it can stay.
        """
        writer, header = self._writer, self._header
        room = policy.room(writer.budget, (header.buckets + 2) * PAGE)
        if size > room:
            return None
        if not flags & records.EPOCH:
            return MAIN if self._free(size, room, None) else None
        keep = room - policy.staging_share(writer.budget)
        while header.main + size > keep:
            if not (stage and size <= keep and self._age_out()):
                break
        else:
            return MAIN if self._free(size, room, MAIN) else None
        if not stage or not self._free(size, room, STAGING):
            return None
        self._note_miss(key)
        return STAGING

    def grow(self, row: Row, extra: int, flags: int) -> bool:
        """Find room for `extra` more bytes of a pinned blob."""
        room = policy.room(self._writer.budget, (self._header.buckets + 2) * PAGE)
        lane = STAGING if flags & records.EPOCH else None
        return row.size + extra <= room and self._free(extra, room, lane)

    def _free(self, size: int, room: int, epoch_lane: int | None) -> bool:
        writer, header = self._writer, self._header

        def fits() -> bool:
            pinned = max(0, header.retired - writer.segment_size)
            return header.main + header.staging + pinned + size <= room

        if fits():
            return True
        if self._quick:
            raise WouldBlock
        writer.reclaim()
        while not fits():
            row = self._victim(size, epoch_lane)
            if row is None:
                return False
            self._evict(row, recency=epoch_lane is None)
        return True

    def _victim(self, size: int, epoch_lane: int | None) -> Row | None:
        main, staging = self._oldest(MAIN), self._oldest(STAGING)
        if main is None or staging is None:
            return main or staging
        if epoch_lane is None:
            return min(main, staging, key=lambda row: row.tick)
        share = policy.staging_share(self._writer.budget)
        short = epoch_lane == STAGING and self._header.staging + size <= share // 2
        return main if short else staging

    def _oldest(self, lane: int) -> Row | None:
        header = self._header
        if not (header.main if lane == MAIN else header.staging):
            return None
        row = self._writer.table.oldest(lane, header.clock)
        if row is None:
            raise IndexDamaged  # Bytes are counted that no row holds.
        return None if row.segment in self._pinned else row

    def _examine(self, row: Row) -> tuple[Row, list[tuple[Found, Place]], list[Use]]:
        writer = self._writer
        if writer.open_of(row.lane)[0] == row.segment:
            writer.seal(row.lane)
            row = writer.table.get(row.number) or row
        live = [(found, place) for found, place in writer.residents(row.segment) if place]
        self._looked_at += len(live) + 16
        uses = [Use(place.stamp, row.size if row.is_blob else found.size) for found, place in live]
        return row, live, uses

    def _evict(self, row: Row, *, recency: bool) -> None:
        row, live, uses = self._examine(row)
        carried: set[int] = set()
        if recency:
            clock = self._header.clock
            median = min(policy.median_stamp(uses, row.size), clock)
            if median > row.tick and self._looked_at < _PATIENCE:
                self._writer.table.put(row._replace(tick=median))
                return
            carried = policy.to_carry(uses, (row.tick + clock) // 2, row.size)
        self._drop(row, live, carried)

    def _age_out(self) -> bool:
        """Drop the main lane's oldest segment if no job reads it any more."""
        writer, header, log = self._writer, self._header, self._writer.log
        newcomer = log.staged >= policy.NEWCOMER_MISSES and not log.inherited_hit
        if not (header.horizon or newcomer) or (row := self._oldest(MAIN)) is None:
            return False
        foreign = newcomer and row.born < log.created and row.tick <= log.first_clock
        if row.tick >= header.horizon and not foreign:
            return False
        if self._quick:
            raise WouldBlock
        row, live, uses = self._examine(row)
        newest = max((use.stamp for use in uses), default=0)
        if foreign and newest <= log.first_clock:
            self._drop(row, live, set())
        elif (median := policy.median_stamp(uses, row.size)) < header.horizon:
            self._drop(row, live, policy.to_carry(uses, header.horizon - 1, row.size))
        else:
            tick = max(row.tick + 1, newest if foreign else median)
            writer.table.put(row._replace(tick=min(tick, header.clock)))
            return False
        return True

    def _note_miss(self, key: bytes) -> None:
        writer, header = self._writer, self._header
        writer.log.staged += 1
        offset = GHOSTS_AT + policy.ghost_number(key) * policy.GHOST.size
        before = writer.index.read(offset, policy.GHOST.size)
        after, horizon = policy.sight_ghost(before, key, header.clock)
        if after != before:
            writer.index.write(offset, after)
        header.horizon = max(header.horizon, min(horizon, header.clock))

    def _drop(self, row: Row, live: list[tuple[Found, Place]], carried: set[int]) -> None:
        writer, header = self._writer, self._header
        no_allowance = header.retired + row.size > policy.pinned_allowance(writer.budget)
        if (row.is_blob or no_allowance) and writer.is_pinned(row):
            # Dropping it would free nothing, so it may as well go on serving hits.
            self._pinned.add(row.segment)
            header.clock += 1
            writer.table.put(row._replace(tick=header.clock))
            return
        if self._spilled is not None and row.segment not in self._spilled:
            kept_out = records.VOLATILE | records.BLOB
            if keys := [found.key for found, _ in live if not found.flags & kept_out]:
                raise SpillFirst(row.segment, keys if row.lane == MAIN else [])
        header.victim = row.segment
        writer.index.save(header, busy=True)
        for position, (found, place) in enumerate(live):
            entry = writer.log.entry_at(place.slot, found.key) if position in carried else None
            if entry is not None:
                writer.append(entry, MAIN, place.stamp)
            else:
                writer.unlist(place)
                header.evictions += 1
        writer.drop(row)
        header.victim = 0
