"""Changes to a GOP store, each made under its log's lock.

The log repairs itself after a kill. For the catalog, a writer notes the row that is `ARRIVING` and
the one that is `CHANGING` before it touches them, and stays `BUSY` until it is done. The next
writer makes those two rows agree with their states, and counts everything else again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import TypeVar

import numpy as np

from aiocache.stores.ipc.locks import LockTimeout, Mutex
from aiocache.stores.log import records, transaction
from aiocache.stores.log.writer import Writer
from aiocache.video import _log
from aiocache.video._catalog import (
    ARRIVING,
    BUSY,
    CHANGING,
    EVICTED_BYTES,
    FREE,
    FREE_LIST,
    LEAST_CHARGE,
    LIVE,
    LIVE_BYTES,
    LIVE_COUNT,
    LOG_NONCE,
    OWED,
    RECORD_BYTES,
    REMOVED,
    SIZE,
    SPARE,
    SPARE_LIST,
    STAMP,
    STATE,
    WHERE,
    Catalog,
    GopRef,
)
from aiocache.video._log import DESCRIPTION, HEAD_SIZE, GopLog

T = TypeVar("T")


class GopWriter:
    def __init__(self, log: GopLog, catalog: Catalog) -> None:
        self._log = log
        self._catalog = catalog
        self._words = catalog.words
        self._oldest_live = LruOrder(catalog, LIVE)
        self._oldest_owed = LruOrder(catalog, OWED)
        self._threads = Mutex(None)
        self._closed = False

    def change(self, action: Callable[[Writer], T], timeout: float) -> T | None:
        """None if the store has been removed or closed. Raises `LockTimeout` or `OSError`."""
        words = self._words

        def run(writer: Writer) -> T | None:
            if words[REMOVED]:
                return None
            writer.segment_size = _log.segment_size(words[RECORD_BYTES])
            if words[BUSY] or words[LOG_NONCE] != writer.header.nonce:
                self._repair(writer)
            words[BUSY] = 1
            result = action(writer)
            words[ARRIVING] = words[CHANGING] = words[BUSY] = 0
            return result

        def write() -> T | None:
            if self._closed:
                return None
            return transaction.write(self._log, run, timeout, patient=True)

        return self._threads.run(write, timeout, patient=True)

    def close(self) -> None:
        """Closing the log frees its lock, so another thread's change must finish first."""
        self._closed = True
        with contextlib.suppress(LockTimeout):
            self._threads.run(lambda: None, transaction.LOCK_WAIT, patient=True)
        self._log.close()

    def put(
        self, writer: Writer, video: bytes, first: int, length: int, data: bytes | memoryview
    ) -> tuple[GopRef, int | None]:
        """The GOP's reference, and how many GOPs it evicted: None if it was there already."""
        catalog, words, size = self._catalog, self._words, len(data)
        if row := catalog.find_exact(video, first, length):
            return catalog.hand_out(row), None
        if _log.excess(writer, catalog) > 0:
            writer.reclaim()
            _log.compact(writer, catalog)
        row = words[ARRIVING] = self._free_row(writer)
        state = catalog.fill(row, video, first, length, size)
        # Written before anything is evicted, so that a put which fails loses nothing.
        meta = DESCRIPTION.pack(video, first, length)
        words[row + WHERE] = _log.store(writer, catalog.key(row), meta, data)
        evicted = self._make_room(writer, size)
        ref = catalog.hand_out(row)
        catalog.chain(row)
        words[row + STATE] = state
        words[LIVE_COUNT] += 1
        words[LIVE_BYTES] += size
        words[RECORD_BYTES] += HEAD_SIZE + records.aligned(size)
        return ref, evicted

    def _free_row(self, writer: Writer) -> int:
        if not self._words[FREE_LIST]:
            if self._catalog.is_at_limit():
                self._expire(writer)
            else:
                self._catalog.grow()
        return self._catalog.pop(FREE_LIST)

    def _make_room(self, writer: Writer, size: int) -> int:
        words, evicted = self._words, 0
        capacity, max_bytes, grace_bytes = self._catalog.limits
        while words[LIVE_COUNT] >= capacity or words[LIVE_BYTES] + size > max_bytes:
            self._evict(self._oldest_live.take())
            evicted += 1
        while words[EVICTED_BYTES] > grace_bytes:
            self._expire(writer)
        return evicted

    def _evict(self, row: int) -> None:
        words = self._words
        words[CHANGING] = row
        words[row + STATE] = OWED
        self._catalog.unchain(row)
        words[LIVE_COUNT] -= 1
        words[LIVE_BYTES] -= words[row + SIZE]
        words[EVICTED_BYTES] += max(words[row + SIZE], LEAST_CHARGE)
        self._spare_if_settled(row)

    def _spare_if_settled(self, row: int) -> None:
        if self._words[row + STATE] == OWED and not self._catalog.is_owed(row):
            self._words[row + STATE] = SPARE
            self._catalog.push(SPARE_LIST, row)

    def _expire(self, writer: Writer) -> None:
        self._free(writer, self._catalog.pop(SPARE_LIST) or self._oldest_owed.take())

    def _free(self, writer: Writer, row: int) -> None:
        words = self._words
        words[CHANGING] = row
        self._erase(writer, row)
        self._catalog.push(FREE_LIST, row)
        words[EVICTED_BYTES] -= max(words[row + SIZE], LEAST_CHARGE)
        words[RECORD_BYTES] -= HEAD_SIZE + records.aligned(words[row + SIZE])

    def _erase(self, writer: Writer, row: int) -> None:
        self._words[row + STATE] = FREE
        key = self._catalog.key(row)
        if (place := writer.find(key)) and not place.slot.flags & records.BLOB:
            writer.unlist(place)  # Shared memory is never relisted, so the record needs no burial.
        else:
            writer.remove(key)
        self._catalog.wipe_token(row)

    def sweep(self, writer: Writer, arrived: Collection[int]) -> None:
        """Free the evicted GOPs that nobody is owed. Those just `arrived` wait for the next time:
        their arrays pin them anyway, and their references may be read again."""
        catalog, words = self._catalog, self._words
        before = words[RECORD_BYTES]
        for row in list(iter(lambda: catalog.pop(SPARE_LIST), 0)):
            if row in arrived:
                catalog.push(SPARE_LIST, row)
            else:
                self._free(writer, row)
        for row in arrived:
            self._spare_if_settled(row)
        writer.reclaim()
        writer.segment_size = _log.segment_size(words[RECORD_BYTES])
        # Compacting looks at every row, so it waits until there is something to gain.
        if 64 * (before - words[RECORD_BYTES]) > before or _log.excess(writer, catalog) > 0:
            _log.compact(writer, catalog)

    def make_space(self, writer: Writer) -> None:
        """Give back all that can go without writing anything, when /dev/shm is full."""
        while row := self._catalog.pop(SPARE_LIST):
            self._free(writer, row)
        writer.reclaim()
        _log.compact(writer, self._catalog, carry=False)

    def _repair(self, writer: Writer) -> None:
        catalog, words = self._catalog, self._words
        if words[LOG_NONCE] != writer.header.nonce:
            catalog.forget_all()  # The log is new, or a kill tore its header and it was emptied.
        for row in filter(None, (words[ARRIVING], words[CHANGING])):
            where = words[row + STATE] != FREE and _log.locate(writer, catalog.key(row))
            if where:
                words[row + WHERE] = where
            else:
                self._erase(writer, row)
            if words[row + STATE] < LIVE:
                catalog.unchain(row)
        self._recount()
        words[LOG_NONCE] = writer.header.nonce

    def _recount(self) -> None:
        catalog, words = self._catalog, self._words
        catalog.relist(FREE_LIST, FREE)
        catalog.relist(SPARE_LIST, SPARE)
        table = catalog.table()
        held = table[:, STATE] != FREE
        sizes, live = table[held, SIZE], table[held, STATE] >= LIVE
        words[LIVE_COUNT], words[LIVE_BYTES] = int(live.sum()), int(sizes[live].sum())
        words[EVICTED_BYTES] = int(np.maximum(sizes[~live], LEAST_CHARGE).sum())
        words[RECORD_BYTES] = int((HEAD_SIZE - (-sizes // records.ALIGN) * records.ALIGN).sum())


class LruOrder:
    """Gives the least recently used row of one kind, in constant amortised time.

    It sorts out the oldest rows now and then. Stamps only rise, so the first of them whose stamp is
    still the same is the oldest of all. The list is private, and a kill leaves nothing to repair.
    """

    def __init__(self, catalog: Catalog, kind: int) -> None:
        self._catalog = catalog
        self._kind = kind
        self._waiting: list[tuple[int, int]] = []

    def take(self) -> int:
        """0 if there is none. The caller holds the writers' lock."""
        words, waiting = self._catalog.words, self._waiting
        while waiting:
            row, stamp = waiting.pop()
            if words[row + STAMP] == stamp and min(words[row + STATE], LIVE) == self._kind:
                return row
        self._waiting = self._find_oldest()
        return self._waiting.pop()[0] if self._waiting else 0

    def _find_oldest(self) -> list[tuple[int, int]]:
        table = self._catalog.table()
        chosen = np.minimum(table[:, STATE], LIVE) == self._kind
        rows, stamps = self._catalog.rows(chosen), table[chosen, STAMP]
        count = max(256, len(table) // 16)
        if count < len(rows):
            oldest = np.argpartition(stamps, count)[:count]
            rows, stamps = rows[oldest], stamps[oldest]
        order = np.argsort(stamps)[::-1]
        return list(zip(rows[order].tolist(), stamps[order].tolist(), strict=True))
