"""An open shard, and a scan over its members."""

from __future__ import annotations

import collections
import contextlib

from aiocache._core.client import Client, Target
from aiocache._formats import tar
from aiocache._formats.compression import Decompressor
from aiocache._formats.tar import Chunk, Members, TarParser, tar_compression
from aiocache._formats.tar_samples import bare
from aiocache._sizes import KIB, MIB
from aiocache.datasets._shards.local import LeasedMapping, LocalFile
from aiocache.datasets._shards.sources import (
    CHUNK,
    DecompressedBytes,
    LocalBytes,
    ShardBytes,
    UnpackedCopy,
    drop_bad,
    open_source,
)
from aiocache.errors import CacheError, FormatError
from aiocache.fetchers import urls

IN_FILE = Chunk(b"", 0, 0)
#: With headers this far apart, a read for each costs less than a chunk: if the members' bytes
#: may not be needed, and if they are, when it saves copying them twice.
SKIM_IF_UNREAD, SKIM_ALWAYS = 16 * KIB, 128 * KIB
#: How far to go at a time in a local file: at first, while nothing is known of how far apart its
#: headers are; then by skimming or over small members; and over large ones that are mapped.
_FIRST, _NEAR, _FAR = MIB, 8 * MIB, 64 * MIB
#: Read for a header that ends a skim.
_UNUSUAL = 8 * KIB


class Shard:
    """`source` has the tar's bytes for a reader that moves forward, and `anywhere` for any.

    A `source` that is given stands for an uncompressed shard, which is then not opened.
    """

    def __init__(self, client: Client, target: Target, source: ShardBytes | None = None) -> None:
        self.client = client
        self.target = target
        self.shown = urls.redact(target.url)
        self.compression: str | None = None
        #: Of the file as it is stored, if known.
        self.size: int | None = None
        self.source = self.anywhere = self.stored = source or ShardBytes()
        self._is_open = source is not None
        self._start = b""
        #: Whether it has proved to be no sound tar.
        self.is_bad = False

    async def open(self) -> None:
        if self._is_open:
            return
        self._is_open = True
        stored = await open_source(self.client, self.target)
        self.source = self.anywhere = self.stored = stored
        self._start = await stored.read(0, tar.BLOCK)
        self.compression = tar_compression(self._start)
        self.size = stored.known_size
        if self.compression is not None:
            self.source = await self.decompressed()
            self.anywhere = UnpackedCopy(self.client, self.target, self.decompressed)

    async def reopen(self) -> None:
        self.close()
        self._is_open = False
        await self.open()

    async def decompressed(self) -> ShardBytes:
        """The tar's bytes afresh from their start."""
        await self.open()
        if self.compression is None:
            return self.stored
        return DecompressedBytes(
            self.client, self.stored, Decompressor(self.compression, self.shown, self.size)
        )

    @property
    def file(self) -> LocalFile | None:
        """The local file, if the tar's bytes lie in it as they are."""
        return self.source.file if isinstance(self.source, LocalBytes) else None

    async def member(self, head: int, start: int, size: int) -> bytes:
        """The bytes of a member that reaches past the chunk it was found in."""
        if self.source.may_reach(start + size):
            if len(data := await self.source.read(start, size)) == size:
                return data
        raise tar.cut_short(self.shown, head)

    async def give_up(self, *, goes_on: bool) -> None:
        """Close it after an error. One that `is_bad` is dropped from the cache, unless the job goes
        on and would download it in every epoch. A web page always is, as its fault may pass."""
        with contextlib.closing(self):
            if self.is_bad and goes_on and self.size is not None and not tar.is_page(self._start):
                with contextlib.suppress(CacheError):
                    return await self.stored.finish()  # Only a whole copy gets a `SecondTry`.
        if self.is_bad:
            await drop_bad(self.client, self.target.url)
        return None

    def close(self) -> None:
        for source in {self.source, self.anywhere, self.stored}:
            source.close()


class MemberScanner:
    """The members from `start`, a chunk at a time, up to `stop` or the checked end of the tar.

    Given `skim_from`, a local file's members may be left where they lie: their chunk is `IN_FILE`.
    That is so if it can be mapped, or its headers are that many bytes apart or more.
    """

    def __init__(
        self,
        shard: Shard,
        source: ShardBytes,
        start: int = 0,
        stop: int | None = None,
        *,
        skim_from: int = 0,
    ) -> None:
        self._parser = TarParser(shard.shown, start)
        self._source = source
        self._stop = stop
        self._blocking = shard.client.blocking
        self._skim_from = skim_from
        self._mapping = (
            LeasedMapping(source.file) if skim_from and isinstance(source, LocalBytes) else None
        )

    async def next(self) -> tuple[Members, Chunk] | None:
        parser = self._parser
        parser.raise_failure()
        if self._stop is not None:
            left = self._stop - parser.offset
            return await self._in_chunk(min(left, CHUNK)) if left > 0 else None
        if self._mapping is None:
            return await self._in_chunk(CHUNK)
        if (members := await self._blocking(self._in_file, self._mapping)) is not None:
            return members, IN_FILE
        if parser.spacing >= self._skim_from:
            return await self._in_chunk(_UNUSUAL)
        return await self._in_chunk(CHUNK if parser.spacing else _FIRST)

    def _in_file(self, mapping: LeasedMapping) -> Members | None:
        parser, file = self._parser, mapping.file
        offset = parser.offset
        with mapping:
            if mapping.mapped is not None and offset + parser.need <= file.size:
                mapping.drop_pages_before(offset)
                reach = _FIRST if not parser.spacing else _NEAR if parser.is_dense else _FAR
                stop = min(offset + max(reach, parser.need), file.size)
                return parser.feed(Chunk(mapping.mapped, 0, stop))
            if parser.spacing < self._skim_from:
                return None
            members = parser.skim(file.pread, offset + _NEAR)
            return members if members.names else None

    async def _in_chunk(self, count: int) -> tuple[Members, Chunk] | None:
        parser, source = self._parser, self._source
        offset, need = parser.offset, parser.need
        chunk = await source.chunk(offset, count)
        if chunk.stop < offset + need:
            rest = await source.read(offset, need) if chunk.stop > offset else b""
            if len(rest) < need:
                parser.finish(rest)
                return None
            chunk = Chunk(rest, offset, offset + need)
        if self._stop is not None and offset + need <= self._stop < chunk.stop:
            chunk = chunk._replace(stop=self._stop)
        return await self._blocking(parser.feed, chunk), chunk


class LinkResolver:
    """Finds what hard links point to. Few shards have any, so names are gathered only once one is
    met, by a second scan that follows the first."""

    def __init__(self, shard: Shard) -> None:
        self._shown = shard.shown
        self._scanner = MemberScanner(shard, shard.anywhere, skim_from=SKIM_IF_UNREAD)
        self._waiting: collections.deque[tuple[str, int, int, int, tar.Unusual | None]]
        self._waiting = collections.deque()
        self._places: dict[str, tuple[int, int]] = {}

    async def resolve(self, head: int, name: str, target: str) -> tuple[int, int]:
        """The start and size of the last member called `target` before the link at `head`."""
        while await self._is_before(head):
            passed, _, start, size, link = self._waiting.popleft()
            if link is not None and link.kind != tar.HARD_LINK:
                self._places.pop(bare(passed), None)
            elif place := (start, size) if link is None else self._places.get(bare(link.target)):
                self._places[bare(passed)] = place
        if (place := self._places.get(bare(target))) is None:
            raise FormatError(
                f"{name[:200]!r} is a hard link to {target[:200]!r}, which is not before it in the"
                " shard. Write the shard with `tar --hard-dereference`.",
                file=self._shown,
                offset=head,
            )
        return place

    async def _is_before(self, head: int) -> bool:
        while not self._waiting:
            if (found := await self._scanner.next()) is None:
                return False
            names, heads, starts, sizes, unusual = found[0]
            targets = map(unusual.get, range(len(names)))
            self._waiting.extend(zip(names, heads, starts, sizes, targets, strict=True))
        return self._waiting[0][1] < head
