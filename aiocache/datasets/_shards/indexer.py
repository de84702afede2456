"""Shards' indexes in the cache: found, fetched from beside a manifest, or built once per machine.

Three kinds of value are kept, and any may be evicted. A shard's *pointer* holds its version and the
SHA-256 of its listing. Listings and sample tables are keyed by that, so they are never stale.
"""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import functools
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from xxhash import xxh3_64, xxh3_64_intdigest

from aiocache._core.client import Client, Target, drive, keys
from aiocache._formats import tar
from aiocache._formats.tar import Chunk, Members
from aiocache._formats.tar_samples import NamingRules
from aiocache._process.tasks import each_of
from aiocache._sync import SyncCache
from aiocache.datasets._shards.index import FORMAT, ListingWriter, SampleTable, build_table
from aiocache.datasets._shards.manifest import ShardInfo
from aiocache.datasets._shards.shard import SKIM_IF_UNREAD, LinkResolver, MemberScanner, Shard
from aiocache.datasets._shards.sources import known_stamp, name_of
from aiocache.errors import CorruptDataError, FormatError, NotFoundError
from aiocache.fetchers import urls
from aiocache.stores.since import ANY_TIME

T = TypeVar("T")

#: Shards indexed at once. Each download has several connections of its own.
AT_ONCE = 8


class Indexer:
    """Its coroutines run on the cache's loop, by way of `run`."""

    def __init__(self, cache: SyncCache, naming: NamingRules) -> None:
        self.cache = cache
        self.naming = naming
        # Nothing tells whether another job's function is the same as ours.
        self._tag = secrets.token_hex(16) if naming.has_functions else str(int(naming.last_dot))

    @property
    def client(self) -> Client:
        return Client.of(self.cache).for_loop()

    def run(self, job: Callable[[], Awaitable[T]]) -> T:
        return drive(Client.of(self.cache).on_loop(lambda _: job()))

    def counts_hold(self, shard: ShardInfo) -> bool:
        return shard.samples is not None and self.naming == NamingRules()

    def count_all(
        self, shards: Sequence[ShardInfo], passes_over: Callable[[Exception], bool]
    ) -> list[ShardInfo]:
        """The same with counts that hold, indexing where none is known. A shard that is bad or
        missing may count as empty. No other failure may, since another rank might not meet it."""

        async def count(shard: ShardInfo) -> ShardInfo | Exception:
            found: ShardInfo | None = None
            try:
                digest, table = await self.table(shard._replace(samples=None))
                found = shard._replace(
                    samples=table.count, digest=digest, size=table.size, whole=table.whole
                )
                if table.has_repeats:  # If it is passed over, only those samples fail.
                    await asyncio.to_thread(table.check, urls.redact(shard.url))
            except (FormatError, NotFoundError) as error:
                if not await asyncio.to_thread(passes_over, error):
                    raise
                return found or error
            return found

        unknown = list(dict.fromkeys(each for each in shards if not self.counts_hold(each)))
        results = self.run(lambda: each_of(count, unknown, AT_ONCE)) if unknown else []
        found = dict(zip(unknown, results, strict=True))
        counted = [found.get(shard, shard) for shard in shards]
        if not any(isinstance(each, ShardInfo) for each in counted):
            raise counted[0]  # type: ignore[misc]
        return [
            each if isinstance(each, ShardInfo) else ShardInfo(shard.url, 0)
            for shard, each in zip(shards, counted, strict=True)
        ]

    def table_if_indexed(self, shard: ShardInfo) -> SampleTable | None:
        """For a shard that nobody has counted: its sample table, if this machine has indexed it."""
        target = Client.of(self.cache).target(shard.url)
        if shard.digest or not self._in_place(_pointer(target, False)):
            return None
        digest = self.run(lambda: self._pointed(target, False))
        return self.cached_table(shard._replace(digest=digest))

    def cached_table(self, shard: ShardInfo) -> SampleTable | None:
        """It blocks, but needs neither the loop nor the network."""
        view = shard.digest and self._in_place(self._table_key(shard.digest))
        return self._agreed(shard, SampleTable(view)) if view else None

    async def table(self, shard: ShardInfo) -> tuple[str, SampleTable]:
        """With its listing's digest. It must have the count and digest that `shard` gives."""
        client, listing = self.client, None
        target = client.target(shard.url)
        digest = shard.digest or await self._pointed(target, False)
        if digest is None:
            digest, listing = await self.listing(shard)

        async def make() -> bytes:
            found = listing or (await self.listing(shard._replace(digest=digest)))[1]
            shown = urls.redact(shard.url)
            return await client.blocking(build_table, found, self.naming, shown)

        key = self._table_key(digest)
        if (view := await self._lookup(key)) is None:
            made = await client.get_or_put(key, make)
            view = await self._lookup(key) or memoryview(made)
        return digest, self._agreed(shard, SampleTable(view))

    def _agreed(self, shard: ShardInfo, table: SampleTable) -> SampleTable:
        if shard.samples not in (None, table.count):
            raise miscounted(shard, table.count)
        return table

    async def listing(self, shard: ShardInfo, *, portable: bool = False) -> tuple[str, bytes]:
        client = self.client
        if shard.digest and shard.published:
            fetch = functools.partial(self._fetch, shard)
            return shard.digest, await client.get_or_put(_listing(shard.digest), fetch)
        if shard.digest and (view := await self._lookup(_listing(shard.digest))):
            return shard.digest, bytes(view)
        target = client.target(shard.url)
        portable &= not target.key
        async with client.claim(keys.of_value(_pointer(target, portable))):
            digest = await self._pointed(target, portable)
            view = await self._lookup(_listing(digest)) if digest else None
            found = (
                (digest, bytes(view)) if digest and view else await self._build(target, portable)
            )
        if shard.digest not in (None, found[0]):
            raise outdated(shard)
        return found

    async def _fetch(self, shard: ShardInfo) -> bytes:
        assert shard.published is not None
        url, start, stop = shard.published
        for _ in range(2):  # The first may be a cached copy of an older index.
            try:
                listing = await self.client.get(url, start, stop, None)
                if hashlib.sha256(listing).hexdigest() == shard.digest:
                    return listing
            except CorruptDataError:
                continue
            await self.client.invalidate(url)
        raise CorruptDataError(
            f"{urls.redact(url)} is not the index that was written with this manifest. Publish the"
            " two together; if the manifest has been replaced, invalidate its cached copy."
        )

    async def _build(self, target: Target, portable: bool) -> tuple[str, bytes]:
        before = None if target.key else await self._stamp(target)
        listing = await list_members(self.client, target, portable=portable)
        digest = hashlib.sha256(listing).hexdigest()
        await self._put(_listing(digest), listing)
        if stamp := before or await self._stamp(target):
            pointer = f"{digest} {stamp}".encode(errors="surrogateescape")
            await self._put(_pointer(target, portable), pointer)
        return digest, listing

    async def _pointed(self, target: Target, portable: bool) -> str | None:
        """The digest of the listing of the shard's present version, if one has been made."""
        if (pointer := await self._lookup(_pointer(target, portable))) is None:
            return None
        digest, _, stamp = str(pointer, "utf-8", "surrogateescape").partition(" ")
        return digest if stamp == await self._stamp(target) else None

    async def _stamp(self, target: Target) -> str | None:
        """A shard that is no longer cached is asked for one byte."""
        client = self.client
        look = functools.partial(known_stamp, client.tiers, target)
        if (stamp := await client.blocking(look)) is None and urls.is_remote(target.url):
            await client.size(target.url)
            stamp = await client.blocking(look)
        return stamp

    async def _lookup(self, key: str) -> memoryview | None:
        return await self.client.blocking(self._in_place, key)

    def _in_place(self, key: str) -> memoryview | None:
        """`lookup` would give each worker a copy of a small table."""
        tiers = Client.of(self.cache).tiers
        return tiers.view_quick(keys.of_value(key), ANY_TIME, True) or self.cache.lookup(key)

    async def _put(self, key: str, data: bytes) -> None:
        await self.client.blocking(self.cache.put, key, data)

    def _table_key(self, digest: str) -> str:
        return f"\0tar layout {FORMAT} {digest} {self._tag}"


def _pointer(target: Target, portable: bool) -> str:
    return f"\0tar pointer {FORMAT} {int(portable)} {name_of(target)}"


def _listing(digest: str) -> str:
    return f"\0tar listing {digest}"


def miscounted(shard: ShardInfo, found: object) -> FormatError:
    return FormatError(
        f"the shard has {found} samples, but was counted at {shard.samples}. If it has changed,"
        " make the dataset again, and any manifest with `aiocache index`.",
        file=urls.redact(shard.url),
    )


def outdated(shard: ShardInfo) -> CorruptDataError:
    remedy = "Write the manifest again with `aiocache index`" if shard.published else ""
    return CorruptDataError(
        f"{urls.redact(shard.url)} has changed since it was indexed."
        f" {remedy or 'Make the dataset again'}."
    )


async def list_members(client: Client, target: Target, *, portable: bool) -> bytes:
    """Check a shard from end to end, and list its members. Of a plain local file only the headers
    are read, unless the listing is to be `portable`."""
    with contextlib.closing(Shard(client, target)) as shard:
        try:
            await shard.open()
            return await _list(shard, portable)
        except FormatError:
            await shard.reject()
            raise


async def _list(shard: Shard, portable: bool) -> bytes:
    writer, links = ListingWriter(), LinkResolver(shard)
    unread = None if portable else shard.file
    scanner = MemberScanner(shard, shard.source, skim_from=SKIM_IF_UNREAD if unread else 0)
    while found := await scanner.next():
        members = found[0]
        sums = [0] * len(members.names) if unread else await _checksums(shard, *found)
        first = len(writer.heads)
        writer.add(members.names, members.heads, members.starts, members.sizes, sums)
        for row, name in members.links.items():
            start, _ = await links.resolve(members.heads[row], members.names[row], name)
            linked = bisect.bisect_left(writer.heads, start) - 1
            for column in (writer.starts, writer.sizes, writer.sums):
                column[first + row] = column[linked]
    if shard.file:
        await shard.client.blocking(shard.file.check)
    size = await shard.stored.size()
    return writer.finish(size, shard.compression is not None, unread.stamp if unread else "")


async def _checksums(shard: Shard, members: Members, chunk: Chunk) -> list[int]:
    sums = await shard.client.blocking(_within, members, chunk)
    for row in range(len(sums), len(members.names)):
        digest, at = xxh3_64(), members.starts[row]
        end = at + members.sizes[row]
        while at < end:
            if (
                not shard.source.may_reach(end)
                or (piece := await shard.source.chunk(at)).stop <= at
            ):
                raise tar.cut_short(shard.shown, members.heads[row])
            digest.update(piece.data[at - piece.base : min(end, piece.stop) - piece.base])
            at = piece.stop
        sums.append(digest.intdigest())
    return sums


def _within(members: Members, chunk: Chunk) -> list[int]:
    data, base, stop = memoryview(chunk.data), chunk.base, chunk.stop
    return [
        xxh3_64_intdigest(data[start - base : start - base + size])
        for start, size in zip(members.starts, members.sizes, strict=True)
        if start + size <= stop
    ]
