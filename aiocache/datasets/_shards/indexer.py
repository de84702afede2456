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

from aiocache._core.client import CacheBase, Client, Target, drive, keys, values
from aiocache._formats import tar
from aiocache._formats.tar import Chunk, Members
from aiocache._formats.tar_keys import KeyLog
from aiocache._formats.tar_samples import NamingRules
from aiocache._process.tasks import each_of
from aiocache.datasets._shards.index import FORMAT, ListingWriter, SampleTable, build_table
from aiocache.datasets._shards.manifest import ShardInfo
from aiocache.datasets._shards.shard import SKIM_IF_UNREAD, LinkResolver, MemberScanner, Shard
from aiocache.datasets._shards.sources import known_stamp, name_of, parsed
from aiocache.errors import CorruptDataError, FetchError, FormatError, NotFoundError
from aiocache.fetchers import urls
from aiocache.stores.since import ANY_TIME

T = TypeVar("T")

#: Shards indexed at once. Each download has several connections of its own.
AT_ONCE = 8
_CONFIRMED_AT_ONCE = 128


class Indexer:
    """Its coroutines run on the cache's loop, by way of `run`. With `keeps_bad`, a shard that is no
    sound tar stays in the cache."""

    def __init__(self, cache: CacheBase, naming: NamingRules, *, keeps_bad: bool = False) -> None:
        self.cache = cache
        self.keeps_bad = keeps_bad
        self.naming = naming
        # Nothing tells whether another job's function is the same as ours.
        self.tag = secrets.token_hex(16) if naming.has_functions else str(int(naming.last_dot))

    @property
    def client(self) -> Client:
        return Client.of(self.cache).for_loop()

    def run(self, job: Callable[[], Awaitable[T]]) -> T:
        return drive(Client.of(self.cache).on_loop(lambda _: job()))

    def counts_hold(self, shard: ShardInfo) -> bool:
        return shard.samples is not None and self.naming == NamingRules()

    def for_naming(self, shard: ShardInfo) -> ShardInfo:
        """Without a manifest's count that does not hold."""
        return shard if self.counts_hold(shard) else shard._replace(samples=None)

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

        async def confirm(shard: ShardInfo) -> None:
            if not shard.digest and (target := self.client.target(shard.url)).key:
                with contextlib.suppress(FetchError):  # Counting it will report that.
                    await self.client.check(target)

        async def count_unknown() -> list[ShardInfo | Exception]:
            await each_of(confirm, unknown, _CONFIRMED_AT_ONCE)
            return await each_of(count, unknown, AT_ONCE)

        unknown = list(dict.fromkeys(each for each in shards if not self.counts_hold(each)))
        results = self.run(count_unknown) if unknown else []
        found = dict(zip(unknown, results, strict=True))
        counted = [found.get(shard, shard) for shard in shards]
        if not any(isinstance(each, ShardInfo) for each in counted):
            raise counted[0]  # type: ignore[misc]
        return [
            each if isinstance(each, ShardInfo) else ShardInfo(shard.url, 0)
            for shard, each in zip(shards, counted, strict=True)
        ]

    def table_of_version(
        self, shard: ShardInfo, target: Target, stamp: str | None
    ) -> SampleTable | None:
        """`cached_table`, if this machine has indexed that version and any manifest agrees."""
        portable = bool(shard.published) and not target.key
        digest, indexed = _read_pointer(self._in_place(_pointer(target, portable)))
        if stamp is None or indexed != stamp or (shard.published and digest != shard.digest):
            return None
        return self.cached_table(ShardInfo(shard.url, digest=digest))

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
            await self.client.forget(url)
        raise CorruptDataError(
            f"{urls.redact(url)} is not the index that was written with this manifest. Publish the"
            " two together, and make the dataset again."
        )

    async def _build(self, target: Target, portable: bool) -> tuple[str, bytes]:
        client = self.client

        async def attempt() -> bytes:
            await shard.reopen()
            return await list_members(shard, portable=portable)

        with contextlib.closing(Shard(client, target)) as shard:
            try:
                listing = await parsed(client, target, attempt)
            except FormatError:
                shard.is_bad = True
                await shard.give_up(goes_on=self.keeps_bad)
                raise
            stamp = shard.stored.stamp
        digest = hashlib.sha256(listing).hexdigest()
        await self._put(_listing(digest), listing)
        if stamp:
            pointer = f"{digest} {stamp}".encode(errors="surrogateescape")
            await self._put(_pointer(target, portable), pointer)
        return digest, listing

    async def _pointed(self, target: Target, portable: bool) -> str | None:
        """The digest of the listing of the shard's present version, if one has been made."""
        digest, stamp = _read_pointer(await self._lookup(_pointer(target, portable)))
        return digest if digest and stamp == await self._stamp(target) else None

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
        tiers, digest = Client.of(self.cache).tiers, keys.of_value(key)
        return tiers.view_quick(digest, ANY_TIME, True) or values.lookup(tiers, digest)

    async def _put(self, key: str, data: bytes) -> None:
        await self.client.blocking(values.put, self.client.tiers, keys.of_value(key), data)

    def _table_key(self, digest: str) -> str:
        return f"\0tar layout {FORMAT} {digest} {self.tag}"


def _pointer(target: Target, portable: bool) -> str:
    return f"\0tar pointer {FORMAT} {int(portable)} {name_of(target)}"


def _read_pointer(pointer: memoryview | None) -> tuple[str, str]:
    digest, _, stamp = str(pointer or b"", "utf-8", "surrogateescape").partition(" ")
    return digest, stamp


def _listing(digest: str) -> str:
    return f"\0tar listing {digest}"


def miscounted(shard: ShardInfo, found: object) -> FormatError:
    return FormatError(
        f"the shard has {found} samples, but was counted at {shard.samples}. If it has changed,"
        " make the dataset again, and any manifest with `aiocache index`.",
        file=urls.redact(shard.url),
    )


def outdated(shard: ShardInfo) -> CorruptDataError:
    remedy = "Make the dataset again"
    if shard.published or (shard.size and not shard.digest):
        remedy = "Write the manifest again with `aiocache index`"
    return CorruptDataError(f"{urls.redact(shard.url)} has changed since it was indexed. {remedy}.")


async def list_members(shard: Shard, *, portable: bool, log: KeyLog | None = None) -> bytes:
    """Check an open shard from end to end, and list its members. Of a plain local file only the
    headers are read, unless the listing is to be `portable`."""
    writer, links = ListingWriter(), LinkResolver(shard)
    unread = None if portable else shard.file
    scanner = MemberScanner(shard, shard.source, skim_from=SKIM_IF_UNREAD if unread else 0)
    while found := await scanner.next():
        members = found[0]
        if log is not None:
            await shard.client.blocking(log.add, members.names, members.heads)
        sums = [0] * len(members.names) if unread else await _checksums(shard, *found)
        first = len(writer.heads)
        writer.add(members.names, members.heads, members.starts, members.sizes, sums)
        for row, (kind, name) in members.unusual.items():
            if kind != tar.HARD_LINK:
                writer.starts[first + row], writer.sizes[first + row] = 0, kind
                continue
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
