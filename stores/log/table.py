"""A log's table of segments: what each costs, which lane it is in, and its turn for eviction.

Used only under the log's lock. A row is written before its file is made and cleared after the file
is gone, so a kill leaves a row without a file, never a file that nobody counts.
"""

from __future__ import annotations

import heapq
import os
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from aiocache._process.files import File
from aiocache.stores.log.index import IndexDamaged

#: `RETIRED` segments have left the index, but a view or an open file keeps their bytes alive.
MAIN, STAGING, RETIRED = 1, 2, 3

_BODY = struct.Struct("<IBB2xIQd")
_ROW_SIZE = _BODY.size + 4
_FREE = bytes(_ROW_SIZE)


class Row(NamedTuple):
    number: int
    segment: int
    lane: int
    is_blob: int
    #: The clock at which the segment took its place in the queue. The lowest leaves first.
    tick: int
    size: int
    born: float


class Table:
    def __init__(self, file: File) -> None:
        self._file = file
        # Per lane: a heap of (tick, segment, row) and the clock when it was read. Ticks only rise
        # and new rows start at the clock, so an old heap is right about everything before that.
        self._queues: dict[int, tuple[list[tuple[int, int, int]], int]] = {}

    def size(self) -> int:
        return self._file.size()

    def rows(self) -> Iterator[Row]:
        raw = self._read_all()
        for number in range(len(raw) // _ROW_SIZE):
            if row := _parse(number, raw[number * _ROW_SIZE : (number + 1) * _ROW_SIZE]):
                yield row

    def get(self, number: int) -> Row | None:
        return _parse(number, self._file.read(number * _ROW_SIZE, _ROW_SIZE) or _FREE)

    def find(self, segment: int) -> Row | None:
        number = self._search(struct.pack("<I", segment))
        return None if number is None else self.get(number)

    def free_number(self) -> int:
        number = self._search(_FREE)
        return self.size() // _ROW_SIZE if number is None else number

    def put(self, row: Row) -> None:
        body = _BODY.pack(*row[1:])
        self._file.write(row.number * _ROW_SIZE, body, struct.pack("<I", zlib.crc32(body)))

    def remove(self, row: Row) -> None:
        self._file.write(row.number * _ROW_SIZE, _FREE)

    def reset(self) -> None:
        os.ftruncate(self._file.fd, 0)
        self.forget_order()

    def forget_order(self) -> None:
        self._queues.clear()

    def oldest(self, lane: int, clock: int) -> Row | None:
        """The lane's row with the lowest tick, in constant amortised time."""
        for reread in (False, True):
            if reread:
                heap = [(r.tick, r.segment, r.number) for r in self.rows() if r.lane == lane]
                heapq.heapify(heap)
                self._queues[lane] = heap, clock
            heap, read_at = self._queues.get(lane, ([], 0))
            while heap and (reread or heap[0][0] <= read_at):
                tick, segment, number = heap[0]
                row = self.get(number)
                if row is None or row.segment != segment or row.lane != lane:
                    heapq.heappop(heap)
                elif row.tick != tick:
                    heapq.heapreplace(heap, (row.tick, segment, number))
                else:
                    return row
        return None

    def _read_all(self) -> bytes:
        return self._file.read(0, self.size())

    def _search(self, start_of_row: bytes) -> int | None:
        raw = self._read_all()
        at = raw.find(start_of_row)
        while at >= 0 and at % _ROW_SIZE:
            at = raw.find(start_of_row, at - at % _ROW_SIZE + _ROW_SIZE)
        return None if at < 0 else at // _ROW_SIZE


def _parse(number: int, raw: bytes) -> Row | None:
    if raw == _FREE:
        return None
    if len(raw) != _ROW_SIZE or zlib.crc32(raw[:-4]) != int.from_bytes(raw[-4:], "little"):
        raise IndexDamaged
    return Row(number, *_BODY.unpack_from(raw))
