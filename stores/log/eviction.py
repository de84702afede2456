"""Making room in a log, by the rules in `policy`."""

from __future__ import annotations

import dataclasses
import enum
import time
from collections.abc import Sequence

from aiocache import _trace
from aiocache.stores.janitor import PERIOD
from aiocache.stores.log import policy, records
from aiocache.stores.log.index import GHOSTS_AT, PAGE, IndexDamaged, Place
from aiocache.stores.log.policy import Use
from aiocache.stores.log.records import Found
from aiocache.stores.log.table import MAIN, STAGING, Row
from aiocache.stores.log.writer import Writer

#: Records that one entry may look at in search of a cold segment before it takes the oldest.
_PATIENCE = 4 * policy.SEGMENT_RECORDS
#: Seconds of evicting after which others get a turn at the lock.
_TURN = 0.2


class Arrival(enum.Enum):
    """Why an entry comes to a tier. Under `epoch` that decides what it may displace."""

    #: Downloaded or put. It is about to be read, so it is staged if it cannot stay.
    NEW = enum.auto()
    #: Read from the tier below. It is taken only if it can stay, but it counts as a miss.
    PROMOTED = enum.auto()
    #: Evicted from the tier above. It is taken only into free room.
    SPILLED = enum.auto()


class Postponed(Exception):
    """Making room has stopped at a clean point and must be asked for again."""


class WouldBlock(Postponed):
    """It takes an eviction, which the event loop does not wait for."""


class Pause(Postponed):
    """Others need a moment without our lock."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class SpillFirst(Postponed):
    """These entries must reach the next tier, outside our lock, before their segment goes."""

    def __init__(self, keys: list[bytes]) -> None:
        self.keys = keys


@dataclasses.dataclass(slots=True)
class WriteAttempts:
    """What the attempts at one write have done so far. Segments are given by number."""

    #: Raise `WouldBlock` rather than evict.
    quick: bool = False
    #: Whether there is a tier below.
    spills: bool = False
    spilled: frozenset[int] = frozenset()
    pinned: frozenset[int] = frozenset()
    waited_for_readers: bool = False


class RoomMaker:
    def __init__(self, writer: Writer, attempts: WriteAttempts) -> None:
        self._writer = writer
        self._header = writer.header
        self._attempts = attempts
        self._looked_at = self._granted = self._announced = 0
        self._turn_ends = 0.0
        self._consumed: list[bytes] = []
        self._window_share = policy.window_share(writer.log.own_budget(), writer.log.windows())

    def lane_for(
        self, key: bytes, size: int, flags: int, arrival: Arrival, consumed: Sequence[bytes] = ()
    ) -> int | None:
        """The lane that now has room for `size` more bytes, or None to bypass this tier.

        `consumed` has the keys of blobs that this epoch will not read again, the latest last.
        """
        self._looked_at, self._turn_ends = 0, 0.0
        if consumed:
            self._consumed = list(consumed)
        room = self._writer.room()
        if size > room:
            return None
        if not flags & records.EPOCH:
            return MAIN if self._take(size, room, None) else None
        if self._may_stay(size, room, arrival) and self._take(size, room, MAIN):
            return MAIN
        staged = arrival is Arrival.NEW and self._take(size, room, STAGING)
        if arrival is not Arrival.SPILLED:
            self.note_miss(key, 0 if staged else size)
        return STAGING if staged else None

    def is_free(self, size: int, flags: int) -> bool:
        """Whether entries of `size` bytes in all can go to the main lane, with nothing evicted."""
        size += PAGE * (2 + size // self._writer.segment_size)  # Segments end on whole pages.
        header, room = self._header, self._writer.room()
        if flags & records.EPOCH:
            reserve = policy.staging_reserve(self._writer.budget, header.staging, size)
            if header.main + size > room - max(reserve, self._window_share):
                return False
        return self._fits(size, room) and self._take(size, room, None)

    def grow(self, row: Row, extra: int, flags: int) -> bool:
        """Find room for `extra` more bytes of a pinned blob."""
        room, lane = self._writer.room(), STAGING if flags & records.EPOCH else None
        return row.size + extra <= room and self._take(extra, room, lane)

    def shrink(self) -> bool:
        """Evict what no longer fits, now that a queue has borrowed its room."""
        return self._free(0, self._writer.room(), None)

    def compact(self, row: Row) -> None:
        """Free the room of a segment's removed records, if that is worth moving the rest."""
        row, live, uses = self._examine(row)
        is_holed = row.lane == MAIN and 16 * sum(use.size for use in uses) < 15 * row.size
        if not live or (is_holed and not row.is_blob):
            self._drop(row, live, set(range(len(live))))

    def _may_stay(self, size: int, room: int, arrival: Arrival) -> bool:
        reserve = policy.staging_reserve(self._writer.budget, self._header.staging, size)
        keep = room - max(reserve, self._window_share)
        while self._header.main + size > keep:
            if arrival is Arrival.SPILLED or size > keep or not self._age_out():
                return False
        return True

    def _fits(self, size: int, room: int) -> bool:
        # One retired segment is overlooked: idle readers take a moment to let go of it.
        header = self._header
        pinned = max(0, header.retired - self._writer.segment_size)
        return header.main + header.staging + pinned + size <= room

    def _take(self, size: int, room: int, epoch_lane: int | None) -> bool:
        """A queue that cannot wait for our lock goes by the index file. It records its loan before
        it looks there, and we announce before we look at the loans, so one sees the other."""
        if not self._free(size, room, epoch_lane):
            return False
        self._granted += size
        if self._granted - self._announced > self._writer.segment_size:
            self._announced = self._granted
            self._writer.index.announce(self._granted)
            if self._writer.room() < room:
                raise Pause(0)
        return True

    def _free(self, size: int, room: int, epoch_lane: int | None) -> bool:
        if self._fits(size, room):
            return True
        if self._attempts.quick:
            raise WouldBlock
        self._writer.reclaim()
        retired = self._header.retired
        while not self._fits(size, room):
            if self._header.retired > retired and not self._attempts.waited_for_readers:
                # Evicting on would retire one segment after another and free none of them.
                self._attempts.waited_for_readers = True
                raise Pause(1.5 * PERIOD)
            row = self._victim(size, epoch_lane)
            if row is None:
                return False
            if not self._passes_over(row):
                self._evict(row, recency=epoch_lane is None)
        return True

    def _victim(self, size: int, epoch_lane: int | None) -> Row | None:
        staging = self._oldest(STAGING)
        if self._consumed and not self._is_left_over(staging) and (row := self._last_consumed()):
            return row
        if epoch_lane == MAIN:
            return staging
        main = self._oldest(MAIN)
        if main is None or staging is None:
            return main or staging
        if epoch_lane is None:
            return min(main, staging, key=lambda row: row.tick)
        least = max(policy.staging_share(self._writer.budget) // 2, self._window_share)
        return main if self._header.staging + size <= least else staging

    def _is_left_over(self, row: Row | None) -> bool:
        """Whether it was staged by an earlier job, or more than an epoch ago."""
        created, horizon = self._writer.log.created, self._header.horizon
        return row is not None and (row.born < created or row.tick < horizon)

    def _last_consumed(self) -> Row | None:
        writer = self._writer
        while self._consumed:
            place = writer.find(self._consumed.pop())
            row = writer.table.find(place.slot.segment) if place else None
            if row is not None and row.is_blob and not writer.is_pinned(row):
                return row
        return None

    def _oldest(self, lane: int) -> Row | None:
        header = self._header
        if not (header.main if lane == MAIN else header.staging):
            return None
        row = self._writer.table.oldest(lane, header.clock)
        if row is None:
            raise IndexDamaged  # Bytes are counted that no row holds.
        return None if row.segment in self._attempts.pinned else row

    def _passes_over(self, row: Row) -> bool:
        """Send a pinned segment to the back if dropping it would only cost its hits."""
        writer, header = self._writer, self._header
        may_retire = header.retired + row.size <= policy.pinned_allowance(writer.budget)
        if (may_retire and not row.is_blob) or not writer.is_pinned(row):
            return False
        if not row.is_blob:
            writer.ask_to_unmap(row.segment)
        self._attempts.pinned |= {row.segment}
        header.clock += 1
        writer.table.put(row._replace(tick=header.clock))
        return True

    def _examine(self, row: Row) -> tuple[Row, list[tuple[Found, Place]], list[Use]]:
        writer, now = self._writer, time.monotonic()
        self._turn_ends = self._turn_ends or now + _TURN
        if now > self._turn_ends:
            raise Pause(0.002)
        if writer.open_of(row.lane)[0] == row.segment:
            writer.seal(row.lane)
            row = writer.table.get(row.number) or row
        live = [(found, place) for found, place in writer.residents(row.segment) if place]
        self._looked_at += len(live) + 16
        return row, live, _uses(row, live)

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
        """Drop the main lane's oldest segment if no job reads it any more. False to stop trying."""
        writer, header, log = self._writer, self._header, self._writer.log
        newcomer = log.misses >= policy.NEWCOMER_MISSES and not log.inherited_hit
        if not (header.horizon or newcomer) or (row := self._oldest(MAIN)) is None:
            return False
        foreign = newcomer and row.born < log.created and row.tick <= log.first_clock
        if row.tick >= header.horizon and not foreign:
            return False
        if self._attempts.quick:
            raise WouldBlock
        if self._passes_over(row):
            return True
        row, live, uses = self._examine(row)
        newest = max((use.stamp for use in uses), default=0)
        if foreign and newest <= log.first_clock:
            self._drop(row, live, set())
        elif (median := policy.median_stamp(uses, row.size)) < header.horizon:
            self._drop(row, live, policy.to_carry(uses, header.horizon - 1, row.size))
        else:
            tick = max(row.tick + 1, newest if foreign else median)
            writer.table.put(row._replace(tick=min(tick, header.clock)))
            return row.is_blob > 0 and tick <= header.clock  # Looking at a blob costs little.
        return True

    def note_miss(self, key: bytes, refused: int) -> None:
        """`refused` bytes move the clock as if written, or a full tier's would stand still."""
        writer, header = self._writer, self._header
        writer.log.misses += 1
        header.refused += min(refused, writer.segment_size)
        if header.refused >= writer.segment_size:
            header.clock, header.refused = header.clock + 1, 0
        offset = GHOSTS_AT + policy.ghost_number(key) * policy.GHOST.size
        before = writer.index.read(offset, policy.GHOST.size)
        after, horizon = policy.sight_ghost(before, key, header.clock)
        if after != before:
            writer.index.write(offset, after)
        header.horizon = max(header.horizon, min(horizon, header.clock))

    def _drop(self, row: Row, live: list[tuple[Found, Place]], carried: set[int]) -> None:
        writer, header, attempts = self._writer, self._header, self._attempts
        if attempts.spills and row.segment not in attempts.spilled:
            kept_out = records.VOLATILE | records.BLOB
            if keys := [found.key for found, _ in live if not found.flags & kept_out]:
                attempts.spilled |= {row.segment}
                raise SpillFirst(keys if row.lane == MAIN else [])
        header.victim, before = row.segment, header.evictions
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
        if _trace.on:
            tier = _trace.DISK if writer.log.medium.durable else _trace.SHARED
            size = sum(use.size for n, use in enumerate(_uses(row, live)) if n not in carried)
            _trace.emit(_trace.EVICT, tier, header.evictions - before, b"", size)


def _uses(row: Row, live: list[tuple[Found, Place]]) -> list[Use]:
    return [Use(place.stamp, row.size if row.is_blob else found.size) for found, place in live]
