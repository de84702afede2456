"""Any row of a table, for one process."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from aiocache._core.client import Client, drive
from aiocache._process import fork
from aiocache._sizes import MIB
from aiocache.datasets._tables.catalog import Catalog, Group
from aiocache.datasets._tables.layout import Row
from aiocache.datasets._tables.pieces import Found, Pread, PrivateGroup, index_of, record_in
from aiocache.datasets._tables.unpacking import OpenFile, Unpacker
from aiocache.errors import CorruptDataError
from aiocache.stores.ipc.control_block import Count

T = TypeVar("T")

#: Pieces, and the bytes of their indexes. Either is enough for a default window.
_MOST_OPEN, _MOST_INDEXES = 8192, 16 * MIB
#: After so many new pieces, those that are no longer read are closed. That can be told once the
#: open ones have been read so many times each, on average.
_SWEEP_AFTER, _READS_TO_TELL = 128, 16
#: Groups that the cache cannot hold. An order mixes two at most, if each outgrows its window.
_MOST_PRIVATE = 3
#: Seconds for which a group that was seen in the cache, or asked for, is not looked for again.
_RECHECK = 0.5


@dataclasses.dataclass(slots=True)
class _Open:
    """A piece, with the table's rows from `first` to `stop`."""

    first: int
    stop: int
    pread: Pread
    decode: Callable[[bytes], Row]
    #: Reads until it is looked up again, which tells the cache that it is in use.
    left: int
    index: bytes = b""
    #: `left` at the last sweep, or -1 if it is newer.
    left_before: int = -1


class RowAccess:
    def __init__(self, client: Client, catalog: Catalog) -> None:
        self.generation = fork.generation()
        self.unpacker = Unpacker(client, catalog)
        self._client, self._catalog = client, catalog
        #: Sorted alike. A reader takes no lock, so it checks the piece that it comes to.
        self._firsts, self._open = [-1], [_Open(-1, -1, lambda *_: b"", lambda _: {}, 0)]
        self._ages, self._indexes = collections.deque[int](), 0
        self._new = 0
        self._private = collections.OrderedDict[int, PrivateGroup]()
        self._seen, self._seen_until = set[int](), 0.0
        self._lock = threading.Lock()

    def at_hand(self, row: int) -> Row | None:
        """None if its group must be unpacked. It needs neither the loop nor the network."""
        return next(self.each([row], lambda _: None))

    def each(self, rows: Iterable[int], missed: Callable[[int], T]) -> Iterator[Row | T]:
        """`missed` stands in for a row whose group must be unpacked."""
        firsts, pieces, place_of = self._firsts, self._open, bisect.bisect_right
        for row in rows:
            try:
                piece = pieces[place_of(firsts, row) - 1]
            except IndexError:
                piece = pieces[0]
            if piece.first <= row < piece.stop and piece.left > 0:
                piece.left -= 1
                if (record := record_in(piece.pread, row - piece.first, piece.index)) is not None:
                    yield piece.decode(record)
                    continue
            group = self._catalog.group(number := self._catalog.group_of(row))
            file = self.unpacker.known_file(group.file)
            found = None if file is None else self._look_up(file, number, group, row)
            yield missed(row) if found is None else found

    def _look_up(self, file: OpenFile, number: int, group: Group, row: int) -> Row | None:
        place, at = self.unpacker.place_of(file, group), row - group.first_row
        if private := self._private.get(number):
            return self._read(private.find(at), file, group, row, keep=False)
        for _ in range(2):  # The first may have been evicted just now.
            if (found := place.find(at)) is None:
                return None
            if (read := self._read(found, file, group, row, keep=True)) is not None:
                return read
        self._client.tiers.counts[Count.damaged] += 1
        place.discard(at)
        return None

    def _read(
        self, found: Found, file: OpenFile, group: Group, row: int, *, keep: bool
    ) -> Row | None:
        first, stop = group.first_row + found.first, group.first_row + found.stop
        if (record := record_in(found.pread, row - first)) is None:
            return None
        if keep:
            self._keep(_Open(first, stop, found.pread, file.decode, stop - first, index_of(found)))
        return file.decode(record)

    def _keep(self, piece: _Open) -> None:
        firsts, pieces = self._firsts, self._open
        with self._lock:
            if firsts[(at := bisect.bisect_right(firsts, piece.first)) - 1] == piece.first:
                self._indexes += len(piece.index) - len(pieces[at - 1].index)
                pieces[at - 1] = piece
                return
            self._indexes += len(piece.index)
            firsts.insert(at, piece.first)
            pieces.insert(at, piece)
            self._ages.append(piece.first)
            while len(self._ages) > _MOST_OPEN or self._indexes > _MOST_INDEXES:
                at = bisect.bisect_left(firsts, self._ages.popleft())
                self._indexes -= len(pieces[at].index)
                del firsts[at], pieces[at]
            self._new += 1
            if self._new % _SWEEP_AFTER == 0:
                self._sweep()

    def _sweep(self) -> None:
        """Close the pieces that the shuffle window has left behind."""
        reads = sum(
            (each.stop - each.first if each.left_before < 0 else each.left_before) - each.left
            for each in self._open
        )
        if reads < _READS_TO_TELL * len(self._open):
            return
        pieces = [each for each in self._open[1:] if each.left != each.left_before]
        for each in pieces:
            each.left_before = each.left
        kept = {each.first for each in pieces}
        self._firsts[1:], self._open[1:] = [each.first for each in pieces], pieces
        self._ages = collections.deque(filter(kept.__contains__, self._ages))
        self._indexes = sum(len(each.index) for each in pieces)

    def read(self, row: int) -> Row:
        """It waits for the row's group. If the cache does not keep that, this process does."""
        if (found := self.at_hand(row)) is not None:
            return found
        unpacker, group = self.unpacker, self._catalog.group(number := self._catalog.group_of(row))
        drive(self._client.on_loop(lambda on: unpacker.unpack(on, number, row - group.first_row)))
        if (found := self.at_hand(row)) is not None:
            return found

        def keep(pieces: Iterable[tuple[int, bytes]]) -> None:
            while len(self._private) >= _MOST_PRIVATE:
                self._private.popitem(last=False)
            self._private[number] = PrivateGroup(pieces)

        drive(self._client.on_loop(lambda on: unpacker.decode(on, number, keep)))
        if (found := self.at_hand(row)) is None:
            raise CorruptDataError("A table's rows were damaged in the temporary folder.")
        return found

    def is_ready(self, group: int) -> bool:
        """Whether reading its rows would probably not wait."""
        return group in self._private or self.unpacker.is_cached(group)

    def expect(self, groups: Iterable[int]) -> None:
        """Start unpacking those that are missing, in this order."""
        if (now := time.monotonic()) > self._seen_until:
            self._seen, self._seen_until = set(), now + _RECHECK
        seen, unpacker = self._seen, self.unpacker
        if fresh := [each for each in dict.fromkeys(groups) if each not in seen]:
            seen.update(fresh)
            if missing := [each for each in fresh if not unpacker.is_cached(each)]:
                self._client.ahead(lambda client: unpacker.unpack_ahead(client, missing))
