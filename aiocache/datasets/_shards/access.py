"""Any sample of any indexed shard, for one process.

A shard that is local or wholly cached, or a cached block of one, is read with `pread`, and each
member is checked against the index. Whatever fails that check, and every other sample, goes the
slow way: by ranges through the cache, which also mends a damaged copy.

Only so many shards stay open. Of the others it remembers where their bytes were, which takes no
descriptor and keeps nothing from being evicted.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import dataclasses
import functools
import os
import resource
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest as xxh3

from aiocache._core.client import Client, Target, drive, ranges
from aiocache._formats.tar_samples import Sample
from aiocache._process import fork
from aiocache._process.tasks import each_of
from aiocache._process.views import adopted, copied
from aiocache._sizes import GIB, MIB
from aiocache.datasets._shards.blocks import Block, Blocks, Pread
from aiocache.datasets._shards.index import Member, SampleTable
from aiocache.datasets._shards.indexer import Indexer, outdated
from aiocache.datasets._shards.local import LocalFile, file_stamp
from aiocache.datasets._shards.manifest import ShardInfo
from aiocache.datasets._shards.shard import Shard
from aiocache.datasets._shards.sources import ShardBytes, UnpackedCopy, drop_bad, parsed
from aiocache.errors import FormatError
from aiocache.fetchers.urls import local_path, redact
from aiocache.stores.blobs.blob import Blob

#: A shard's number, and a sample's number within it.
SampleId = tuple[int, int]
Ranges = list[tuple[int, bytes]]

#: Shards that stay open, and shards whose index is kept, at about 1 KB each.
_MOST_OPEN, _TABLES_KEPT = 4096, 32768
#: Against those limits, a copy in this process's own memory counts as so many.
_PRIVATE = 8
#: A closed shard is looked up again after this many reads, which tells the cache that it is in use.
_CLOSED_READS = 256
_RANGES_AT_ONCE = 512
#: Members further apart than this are fetched by separate requests.
_GAP = MIB
_MOST_UNEVEN = 3


@dataclasses.dataclass(slots=True)
class _Closed:
    """Where a shard is: in a file of its own, or packed into a segment under `key`."""

    path: str = ""
    key: bytes = b""
    pread: Pread | None = None
    reads: int = 0


@dataclasses.dataclass(slots=True)
class _Open:
    table: SampleTable
    pread: Pread
    #: A local file whose version stands in for checksums.
    unread: LocalFile | None
    #: What keeps the bytes there, and how many of them it keeps from being evicted.
    owner: object
    pinned: int = 0
    #: What it counts as against `_MOST_OPEN`.
    weight: float = 1
    closed: _Closed | None = None


class RandomAccess:
    def __init__(
        self, indexer: Indexer, shards: list[ShardInfo], blocks: list[int], views: bool
    ) -> None:
        self.generation = fork.generation()
        #: Ranges fetched for the batch that is being put together, or why they were not.
        self.batch: dict[SampleId, Ranges | Exception | None] = {}
        #: Until a sample has needed the network, there is nothing to fetch ahead.
        self.has_missed = False
        self.reads_blocks = False
        self._indexer = indexer
        self._client = Client.of(indexer.cache)
        self._shards = shards
        self._views = views
        self._blocks = Blocks(self._client, shards, blocks)
        self._tables = collections.OrderedDict[int, SampleTable]()
        self._open = collections.OrderedDict[int, _Open]()
        self._closed: dict[int, _Closed] = {}
        #: Shards of which nothing cached awaits its source's word, and those that were doubted.
        self._confirmed: set[int] = set()
        self._doubted: set[int] = set()
        #: The sums over `_tables` and `_open`.
        self._tables_weight, self._open_weight, self._pinned = 0, 0.0, 0
        self._lock = threading.Lock()

    def read(self, number: int, position: int) -> Sample:
        if (opened := self._open.get(number)) is None:
            if (closed := self._closed.get(number)) is not None:
                if (sample := self._read_closed(number, position, closed)) is not None:
                    return sample
            if (opened := self._try_open(number, position)) is None:
                return self._read_slowly(number, position)
        sample = _sample(self._shards[number].url, opened.table, position, opened.pread)
        if sample is not None and (opened.unread is None or opened.unread.is_unchanged()):
            return sample
        with self._lock:
            self._release(number)
        self._blocks.forget(self._blocks.of(number, position))
        return self._read_slowly(number, position)

    def _read_closed(self, number: int, position: int, closed: _Closed) -> Sample | None:
        """None if the shard must be opened again."""
        url, table, sample = self._shards[number].url, self._tables.get(number), None
        closed.reads += 1
        is_due = closed.reads % _CLOSED_READS == 0
        if table is None or (is_due and closed.path):
            self._closed.pop(number, None)
            return None
        if closed.path:
            sample = self._sample_at(closed.path, url, table, position)
        else:
            if closed.pread is None or is_due:
                closed.pread = self._client.tiers.reader(closed.key)
            sample = closed.pread and _sample(url, table, position, self._typed(closed.pread))
        if sample is None:
            self._closed.pop(number, None)
            if not self._is_cached(url):  # Others have been evicted too, and need fetching ahead.
                self._closed.clear()
        return sample

    def _sample_at(self, path: str, url: str, table: SampleTable, position: int) -> Sample | None:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                sample = _sample(url, table, position, self._typed(functools.partial(os.pread, fd)))
                version = table.unread_version
                return None if version and version != file_stamp(os.fstat(fd)) else sample
            finally:
                os.close(fd)
        except OSError:
            return None

    def _read_slowly(self, number: int, position: int) -> Sample:
        shard, table = self._shards[number], self._table(number)
        held = self.batch.get(sample_id := (number, position))
        if isinstance(held, Exception):
            raise held
        for _ in range(2):
            block = self._wanted_block(sample_id, table)
            held = held or drive(self._fetch(self._client, sample_id, table, block))
            pread = functools.partial(_read_ranges, held)
            if sample := _sample(shard.url, table, position, self._typed(pread, copied)):
                if not table.unread_version or LocalFile(shard.url).stamp == table.unread_version:
                    return sample
            if not self._doubt(number):
                break
            held = None
        raise outdated(shard)

    def _doubt(self, number: int) -> bool:
        """What is cached may be of another version than the index, and the source's be right.
        Returns whether to try again. If that is wrong too, it is not fetched for each sample."""
        client, url = self._client, self._shards[number].url
        is_first = number not in self._doubted
        self._doubted.add(number)
        if (target := client.target(url)).key and client.tiers.summary(target.key):
            return drive(client.refetch(url)) or is_first
        if is_first:
            drive(drop_bad(client, url))
        return is_first

    async def _fetch(
        self, client: Client, sample_id: SampleId, table: SampleTable, block: Block | None
    ) -> Ranges:
        """The sample, or with `block` all of that."""
        url, spans = self._shards[sample_id[0]].url, _spans(table.sample(sample_id[1])[1])
        spans = spans if block is None else [self._blocks.span(block, table)]
        if not table.is_compressed:
            return [(start, await client.get(url, start, stop, None)) for start, stop in spans]
        with contextlib.closing(Shard(client, client.target(url))) as shard:
            source = UnpackedCopy(client, shard.target, shard.decompressed)
            return [(at, await source.read(at, stop - at, ahead=False)) for at, stop in spans]

    def _wanted_block(self, sample_id: SampleId, table: SampleTable) -> Block | None:
        """The sample's block, if it is to be fetched and has all of the sample. A hard link may
        lead out of it. One that is far larger than the window allows for is read by samples."""
        if (block := self._blocks.of(*sample_id)) not in self._blocks.wanted or table.is_whole:
            return None
        start, stop = self._blocks.span(block, table)
        if stop - start > _MOST_UNEVEN * self._blocks.mean_size(sample_id[0], table):
            return None
        _, members = table.sample(sample_id[1])
        return block if all(member[0] >= start for member in members) else None

    def _table(self, number: int) -> SampleTable:
        table = self._tables.get(number) or self._indexer.cached_table(self._shards[number])
        return self._keep(number, table or self._indexer.run(lambda: self._find_table(number)))

    async def _find_table(self, number: int) -> SampleTable:
        if (table := self._tables.get(number)) is None:
            digest, table = await self._indexer.table(self._shards[number])
            self._shards[number] = self._shards[number]._replace(digest=digest)
        return self._keep(number, table)

    def _keep(self, number: int, table: SampleTable) -> SampleTable:
        with self._lock:
            if number not in self._tables:
                self._tables[number] = table
                self._tables_weight += _PRIVATE if table.is_private else 1
            while self._tables and self._tables_weight > _TABLES_KEPT:
                oldest, dropped = self._tables.popitem(last=False)
                self._tables_weight -= _PRIVATE if dropped.is_private else 1
                self._closed.pop(oldest, None)
        return table

    def _try_open(self, number: int, position: int) -> _Open | None:
        if self.batch.get((number, position)) is not None:
            return None
        if not self._is_confirmed(number):
            drive(self._client.check(self._client.target(self._shards[number].url)))
        block = self._blocks.of(number, position)
        if pread := self._blocks.reader(block) or self._find_block(block):
            table = self._tables.get(number) or self._table(number)
            return _Open(table, self._typed(pread), None, None)
        self.has_missed = self.has_missed or not self._is_cached(self._shards[number].url)
        shard, table = self._shards[number], self._table(number)
        target = self._client.target(shard.url)
        if table.is_compressed:
            found: Any = drive(self._unpacked(target, table))
        elif not target.key:
            found = LocalFile(shard.url)
            if found.size != table.size or table.unread_version not in ("", found.stamp):
                raise outdated(shard)
        else:
            tiers, key = self._client.tiers, target.key
            found = tiers.view_quick(key, target.since, in_place=True) or tiers.get(
                key, target.since
            )
        return None if found is None else self._hold(number, self._opened(target, table, found))

    async def _unpacked(self, target: Target, table: SampleTable) -> Blob:
        client = self._client

        async def unpack() -> Blob:
            return await UnpackedCopy(client, target, decompress, table.unpacked_size).blob()

        async def decompress() -> ShardBytes:
            await packed.reopen()
            return packed.source

        with contextlib.closing(Shard(client, target)) as packed:
            try:
                return await parsed(client, target, unpack)
            except FormatError:
                packed.is_bad = True
                await packed.give_up(goes_on=self._indexer.keeps_bad)
                raise

    def _is_confirmed(self, number: int) -> bool:
        if number not in self._confirmed:
            target = self._client.target(self._shards[number].url)
            if target.key and ranges.unconfirmed(self._client.tiers, target):
                return False
            self._confirmed.add(number)
        return True

    def _is_near(self, sample_id: SampleId) -> bool:
        block = self._blocks.of(*sample_id)
        return bool(self._find_block(block)) or self._is_cached(self._shards[block[0]].url)

    def _find_block(self, block: Block) -> Pread | None:
        """It needs neither the loop nor the network."""
        number = block[0]
        if (table := self._tables.get(number)) is None:
            if (table := self._indexer.cached_table(self._shards[number])) is None:
                return None
            self._keep(number, table)
        return self._blocks.find(block, table)

    def _opened(self, target: Target, table: SampleTable, found: Any) -> _Open:
        pread: Pread
        descriptors = max(1, abs(resource.getrlimit(resource.RLIMIT_NOFILE)[0]) // 8)
        weight = max(1, _MOST_OPEN / descriptors)
        if isinstance(found, LocalFile):
            pread = found.view if self._views else found.pread
            unread = found if table.unread_version else None
            return _Open(table, pread, unread, found, 0, weight, _Closed(local_path(target.url)))
        if isinstance(found, Blob):
            pread = self._typed(functools.partial(os.pread, found.content.fd))
            closed = _Closed(found.path) if found.path else None
            return _Open(table, pread, None, found.content, found.size or 0, weight, closed)
        view = found if isinstance(found, memoryview) else memoryview(found.data)
        pread = self._typed(_copier(view))
        weight = _PRIVATE if isinstance(view.obj, bytes | bytearray) else 1
        return _Open(table, pread, None, view, table.size, weight, _Closed(key=target.key))

    def _typed(self, pread: Pread, view: Callable[[bytes], memoryview] = adopted) -> Pread:
        """Gives `memoryview`s if the dataset is to."""
        return (lambda size, start: view(pread(size, start))) if self._views else pread

    def _hold(self, number: int, opened: _Open) -> _Open:
        """Open shards take descriptors, and cannot be evicted, so there are only so many."""
        tiers = self._client.tiers
        log = tiers.disk or tiers.shared
        most_pinned = GIB if log is None else log.own_budget() // 2
        if self.reads_blocks and log is not None:  # Or they would take the room of those to come.
            most_pinned = min(most_pinned, log.windows())
        with self._lock:
            self._release(number)
            while self._open:
                needs_room = opened.pinned and self._pinned + opened.pinned > most_pinned
                if self._open_weight + opened.weight <= _MOST_OPEN and not needs_room:
                    break
                oldest = next(iter(self._open))
                # A shard that is let go to make room will soon be evicted.
                if (closed := self._release(oldest)) and not needs_room:
                    self._closed[oldest] = closed
            self._open[number] = opened
            self._pinned += opened.pinned
            self._open_weight += opened.weight
        return opened

    def _release(self, number: int) -> _Closed | None:
        """Needs the lock."""
        if (opened := self._open.pop(number, None)) is None:
            return None
        self._pinned -= opened.pinned
        self._open_weight -= opened.weight
        return opened.closed if number in self._tables else None

    def missing(self, samples: Iterable[SampleId]) -> list[SampleId]:
        """Those that need the network."""
        found, blocks = [], self._blocks
        is_cached = functools.cache(lambda number: self._is_cached(self._shards[number].url))
        is_found = functools.cache(
            lambda block: block not in blocks.coming and self._find_block(block)
        )
        is_confirmed = functools.cache(self._is_confirmed)
        for number, at in samples:
            if not self._has_whole(number) and not blocks.is_known(block := blocks.of(number, at)):
                is_near = is_confirmed(number) and (is_found(block) or is_cached(number))
                found += [] if is_near else [(number, at)]
        self.has_missed |= bool(found)
        return found

    def want_blocks(self, samples: Iterable[SampleId]) -> None:
        self.reads_blocks = True
        for sample_id in samples:
            if not self._has_whole(sample_id[0]):
                self._blocks.want(self._blocks.of(*sample_id))

    def not_coming(self, samples: list[SampleId]) -> list[SampleId]:
        """Those to fetch ahead: of a wanted block only one, and none if it is on its way."""
        fresh, blocks = [], self._blocks
        for sample_id in samples:
            if (block := blocks.of(*sample_id)) not in blocks.coming:
                fresh.append(sample_id)
                blocks.coming.update([block] if block in blocks.wanted else [])
        return fresh

    def _has_whole(self, number: int) -> bool:
        return number in self._open or number in self._closed

    def _is_cached(self, url: str) -> bool:
        target = self._client.target(url)
        return not target.key or self._client.tiers.summary(target.key) is not None

    async def fetch_all(
        self, client: Client, samples: Sequence[SampleId], *, keep: bool
    ) -> dict[SampleId, Any]:
        """On the loop. Without `keep`, they are only left in the cache."""
        blocks, fetching = self._blocks, dict[Block, asyncio.Task[Ranges]]()

        async def ranges_of(sample_id: SampleId) -> Ranges | None:
            url, table = self._shards[sample_id[0]].url, await self._find_table(sample_id[0])
            if sample_id[0] not in self._confirmed:
                await client.check(client.target(url))
                if await client.blocking(self._is_near, sample_id):
                    return None
            if table.is_compressed:
                client.hint([url])
                return None
            is_wanted = blocks.of(*sample_id) in blocks.wanted
            if is_wanted and (
                table.is_scattered or not await blocks.has_ranges(client, sample_id[0])
            ):
                await client.load(client.target(url))
                return None
            if (block := self._wanted_block(sample_id, table)) is None:
                if blocks.is_known(blocks.of(*sample_id)):
                    return None  # It has come meanwhile.
                return await self._fetch(client, sample_id, table, None)
            if not keep and blocks.is_being_fetched(block, table):
                return None  # Waiting for it would end in a copy that nobody needs.
            if block not in fetching:
                fetching[block] = asyncio.create_task(self._fetch(client, sample_id, table, block))
            return await fetching[block]

        async def fetch(sample_id: SampleId) -> Ranges | Exception | None:
            try:
                held = await ranges_of(sample_id)
            except Exception as error:
                return error
            finally:
                if not keep:
                    fetching.pop(block := blocks.of(*sample_id), None)
                    blocks.coming.discard(block)
            return held if keep else None

        return dict(zip(samples, await each_of(fetch, samples, _RANGES_AT_ONCE), strict=True))


def _sample(url: str, table: SampleTable, position: int, pread: Pread) -> Sample | None:
    """None if a member is not what the index says."""
    if table.has_repeats:
        table.check(redact(url), position)
    key, members = table.sample(position)
    sample: Sample = {"__key__": key, "__url__": url}
    extensions, unread = table.extensions, table.unread_version
    for start, size, checksum, extension in members:
        sample[extensions[extension]] = data = pread(size, start)
        if len(data) != size or not (unread or xxh3(data) == checksum):
            return None
    return sample


def _copier(view: memoryview) -> Pread:
    return lambda size, start: view[start : start + size].tobytes()


def _spans(members: Iterable[Member]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for start, size, _, _ in sorted(members):
        if size and spans and start - spans[-1][1] <= _GAP:
            spans[-1] = spans[-1][0], max(spans[-1][1], start + size)
        elif size:
            spans.append((start, start + size))
    return spans


def _read_ranges(parts: Ranges, size: int, start: int) -> bytes:
    base, held = next((each for each in reversed(parts) if each[0] <= start), (0, b""))
    return held[start - base : start - base + size]
