"""What to keep: the decisions of the two policies, with no I/O.

`lru` evicts whole segments in order of their ticks. One that was mostly read again moves back in
the queue for free; from any other, the recently read entries are carried forward.

`epoch` keeps what the main lane holds and passes the rest through a small staging lane, which is
the best that can be done when each epoch reads everything once in a new order. It ages entries out
on either of two signs that no job reads them any more:

- A key has missed three times. A whole epoch lies between its first and third miss, so whatever
  has not been read since the first is in no current dataset.
- A job has had `NEWCOMER_MISSES` misses without one hit on what was cached before it began.

Streams keep their shards pinned, and many streams need more than the staging lane. A new shard then
replaces one that its reader has *consumed*, which costs this epoch no hit and leaves the tier full
for the next.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from aiocache._sizes import KIB, MIB

NEWCOMER_MISSES = 64
#: Shards that a stream needs room for: the one that it reads, and two ahead.
STREAM_SHARDS = 3
#: Bounds the time that evicting one segment holds the lock.
SEGMENT_RECORDS = 8192

GHOST = struct.Struct("<8sII")
GHOSTS = 64
#: Misses closer together than this many ticks are one pass through staging, not two epochs.
_GHOST_GAP = 4


@functools.lru_cache(16)
def segment_size(budget: int) -> int:
    return max(16 * KIB, min(budget // 64, 128 * MIB)) // 4096 * 4096


def room(budget: int, index_bytes: int) -> int:
    """Bytes that entries may take. One segment is kept free for carrying entries forward."""
    return budget - index_bytes - segment_size(budget)


def lendable(budget: int) -> int:
    """What queues may borrow. Without the rest, processes could not share a download."""
    return budget - budget // 16


def left_by_queues(budget: int, lent: int) -> int:
    return budget - min(lent, lendable(budget))


def staging_share(budget: int) -> int:
    return max(budget // 25, min(2 * segment_size(budget), budget // 4))


def window_share(budget: int, windows: int) -> int:
    """What staging must hold so that shuffle windows of so many bytes are read before they go.
    0 if the tier is too small for that, and they are left to another."""
    needed = windows + 2 * segment_size(budget)
    return needed if windows and needed <= budget - budget // 16 else 0


def staging_reserve(budget: int, staged: int, size: int) -> int:
    """What the main lane must leave free when it takes `size` bytes. Objects larger than the
    staging share need room for as many as are read at once, which the `staged` bytes show."""
    return max(staging_share(budget), size, min(staged, 16 * size))


def shards_ahead(spare: int, size: int, consumed: int) -> int:
    """How many shards of `size` bytes a stream may download ahead, when it can take `spare` bytes
    without evicting what is kept. Past that it needs the room of shards that it has consumed, and
    in a cache of half the data every second one was a hit and so left its room behind."""
    return max(spare // size - 1, min(STREAM_SHARDS - 1, consumed // 2))


def pinned_allowance(budget: int) -> int:
    """Dropped bytes that views may keep alive before new views become copies."""
    return budget // 4


class Use(NamedTuple):
    stamp: int
    size: int


def median_stamp(uses: Sequence[Use], total: int) -> int:
    """The latest tick since which half of a segment's `total` bytes have been read, or 0."""
    seen = 0
    for stamp, size in sorted(uses, reverse=True):
        seen += size
        if 2 * seen > total:
            return stamp
    return 0


def to_carry(uses: Sequence[Use], since: int, total: int) -> set[int]:
    """Positions of the entries read after `since`, latest first, up to half of `total` bytes."""
    if max(uses, default=(0,))[0] <= since:
        return set()
    chosen, left = set(), total // 2
    for position in sorted(range(len(uses)), key=uses.__getitem__, reverse=True):
        stamp, size = uses[position]
        if stamp <= since or size > left:
            break
        chosen.add(position)
        left -= size
    return chosen


def ghost_number(key: bytes) -> int:
    return key[8] % GHOSTS


def sight_ghost(raw: bytes, key: bytes, clock: int) -> tuple[bytes, int]:
    """Note that `key` missed. Returns its ghost's new value, and a horizon or 0.

    Ghosts wait for different spans, doubling from 16 ticks, so some suit any length of epoch.
    """
    tag, first, second = GHOST.unpack(raw)
    if tag != key[:8]:
        expired = not first or clock - max(first, second) > 16 << (ghost_number(key) % 16)
        return (GHOST.pack(key[:8], clock, 0) if expired else raw), 0
    if clock - max(first, second) < _GHOST_GAP:
        return raw, 0
    if not second:
        return GHOST.pack(tag, first, clock), 0
    return GHOST.pack(tag, second, clock), first
