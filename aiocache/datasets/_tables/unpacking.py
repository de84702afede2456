"""Fetching groups and unpacking them into the cache, each once per machine.

The work runs on the cache's loop, under the group's claim. A few groups download at once, and one
at a time is decoded, in a thread.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from aiocache._core.client import Client, drive
from aiocache._process.tasks import each_of
from aiocache._sizes import MIB
from aiocache.datasets._tables import pieces
from aiocache.datasets._tables.catalog import Catalog, Group
from aiocache.datasets._tables.formats import reader_of
from aiocache.datasets._tables.layout import FORMAT, GroupReader, Records, Row
from aiocache.datasets._tables.pieces import CachedGroup
from aiocache.datasets._tables.source import RangeFile, Source, Span, download, requests_for
from aiocache.errors import CacheError, FormatError
from aiocache.stores.log import policy

#: The groups that a process has under way take about so many bytes in the cache.
_UNDER_WAY, _MOST_UNDER_WAY = 64 * MIB, 32
#: A group that is longer in its file waits for its decoder in the cache, and not in memory.
_MOST_HELD = 32 * MIB
_RANGES_AT_ONCE = 8
#: For footers and layouts.
_READERS_MEMORY = 24 * MIB
_MOST_FILES = 1 << 15


class OpenFile(NamedTuple):
    source: Source
    #: Starts the names of its groups in the cache.
    name: str
    label: bytes
    decode: Callable[[bytes], Row]


#: It gives a group's records, and blocks.
Unpack = Callable[[], Iterator[Records]]


class Unpacker:
    """For one process. `client` is a blocking one, and the coroutines are given the loop's."""

    def __init__(self, client: Client, catalog: Catalog) -> None:
        self._client, self._catalog = client, catalog
        #: Whether the order keeps to a window, for which the cache has made room.
        self.has_window = False
        #: By group, what was wrong with it. It would be the same again.
        self.faults: dict[int, str] = {}
        mean = catalog.size // max(1, catalog.groups)
        self.at_once = max(2, min(_MOST_UNDER_WAY, _UNDER_WAY // max(1, mean)))
        self._turns, self._decoding = asyncio.Semaphore(self.at_once), asyncio.Lock()
        self._files: dict[int, OpenFile] = {}
        self._readers = collections.OrderedDict[int, GroupReader]()
        self._coming: set[int] = set()

    def known_file(self, number: int) -> OpenFile | None:
        """None if its version must be asked for."""
        if (known := self._files.get(number)) is None:
            url, layout, version = self._catalog.file(number)
            known = self._open(number, Source(url, layout.size, version)) if version else None
        return known

    async def file(self, client: Client, number: int) -> OpenFile:
        if known := self.known_file(number):
            return known
        return self._open(number, await Source.find(client, self._catalog.urls[number]))

    def _open(self, number: int, source: Source) -> OpenFile:
        reader = self._new_reader(number, source)
        if source.size != reader.layout.size:
            raise source.changed()
        meaning = ascii((source.name(self._client), reader.layout, reader.columns))
        name = f"\0table group {FORMAT} {xxh3_128_hexdigest(meaning.encode())}"
        if len(self._files) >= _MOST_FILES:
            self._files = {}
        label = self._client.keys.label(source.url)
        known = self._files[number] = OpenFile(source, name, label, reader.decoder())
        return known

    def _new_reader(self, number: int, source: Source) -> GroupReader:
        layout = self._catalog.file(number).layout
        return reader_of(layout.format, source.shown)(source, layout, self._catalog.columns)

    def _reader(self, number: int, source: Source) -> GroupReader:
        readers = self._readers
        readers[number] = reader = readers.pop(number, None) or self._new_reader(number, source)
        while len(readers) > 1 and sum(r.weight + MIB // 16 for r in readers.values()) > (
            _READERS_MEMORY
        ):
            readers.popitem(last=False)
        return reader

    def place_of(self, file: OpenFile, group: Group) -> CachedGroup:
        return CachedGroup(self._client.tiers, f"{file.name} {group.number}", file.label)

    def room(self) -> int:
        """The bytes that the largest tier can keep."""
        logs = self._client.tiers.shared, self._client.tiers.disk
        return max((log.own_budget() * 7 // 8 for log in logs if log is not None), default=0)

    def is_cached(self, number: int) -> bool:
        """Probably. It needs neither the loop nor the network."""
        file = self.known_file((group := self._catalog.group(number)).file)
        return file is not None and self.place_of(file, group).find(0) is not None

    async def unpack_ahead(self, client: Client, numbers: list[int]) -> None:
        """Failures are left for the read itself to meet."""

        async def unpack(number: int) -> None:
            try:
                async with self._turns:
                    await self.unpack(client, number, 0, waits=False)
            except Exception:
                pass
            finally:
                self._coming.discard(number)

        fresh = [each for each in numbers if each not in self._coming and each not in self.faults]
        self._coming.update(fresh)
        await asyncio.gather(*map(unpack, fresh))

    async def unpack(self, client: Client, number: int, row: int, *, waits: bool = True) -> None:
        """Unless the group's `row` is there by now, or no tier could hold the group."""
        group = self._catalog.group(number)
        place = self.place_of(await self.file(client, group.file), group)
        if group.size > self.room() or (not waits and client.tiers.claims.is_claimed(place.key)):
            return
        async with client.claim(place.key):
            if await client.blocking(place.find, row) is None:
                store = functools.partial(place.store, is_passing=self._is_passing(group))
                await self.decode(client, number, store)

    def _is_passing(self, group: Group) -> bool:
        if (shared := self._client.tiers.shared) is None or not self.has_window:
            return False
        return group.size <= policy.window_share(shared.own_budget(), shared.windows())

    async def decode(
        self, client: Client, number: int, keep: Callable[[Iterator[tuple[int, bytes]]], object]
    ) -> None:
        """`keep` is given the group's pieces, in a thread."""
        shown = (await self.file(client, self._catalog.group(number).file)).source.shown
        is_given_up = threading.Event()

        def run(records: Unpack) -> None:
            def unless_given_up() -> Iterator[Records]:
                for some in records():
                    if is_given_up.is_set() or not threading.main_thread().is_alive():
                        raise CacheError("Unpacking was given up.")
                    yield some

            keep(pieces.cut(unless_given_up(), shown))

        try:
            if number in self.faults:
                raise FormatError(self.faults[number])
            records = await self.fetch(client, number)
            async with self._decoding:
                await asyncio.to_thread(run, records)
        except FormatError as error:
            self.faults[number] = str(error)
            raise
        finally:
            is_given_up.set()

    async def requests(self, client: Client, number: int) -> tuple[GroupReader, list[Span] | None]:
        """The group's ranges, or None if it needs the whole file."""
        group = self._catalog.group(number)
        reader = self._reader(group.file, (await self.file(client, group.file)).source)
        spans = await reader.spans(client, group.number)
        return reader, None if spans is None else requests_for(spans)

    async def fetch(self, client: Client, number: int) -> Unpack:
        group, held = self._catalog.group(number), dict[Span, bytes]()
        reader, requests = await self.requests(client, number)
        source = reader.source
        is_held = sum(stop - start for start, stop in requests or ()) <= _MOST_HELD

        async def hold(span: Span) -> None:
            data = await download(client, source.url, span)
            held.update({span: data} if is_held else {})

        if requests is None:
            client.hint([source.url])
        elif client.target(source.url).key and (is_held or group.size <= self.room()):
            await each_of(hold, requests, _RANGES_AT_ONCE)

        def records() -> Iterator[Records]:
            rows = 0
            drive(source.check(self._client))
            with contextlib.closing(RangeFile(self._client, source, requests or [], held)) as file:
                for some in reader.records(self._client, file, group.number):
                    if (rows := rows + len(some)) > group.rows:
                        break
                    yield some
            held.clear()
            if rows != group.rows:
                raise source.changed()

        return records
