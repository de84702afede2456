"""Where a shard's bytes come from: a local file, the cache, range requests, or a decompressor."""

from __future__ import annotations

import contextlib
from typing import Any

from aiocache._core.keys import Target
from aiocache._core.operations import Operations
from aiocache._core.reading import Reader
from aiocache._formats.compression import Inflater
from aiocache._formats.tar import Window
from aiocache._process import fork
from aiocache._sizes import MIB
from aiocache.datasets._shards.local import LocalFile
from aiocache.stores.blobs.blob import BLOCK

#: Read from the cache at a time. Each window costs about 100 microseconds besides its bytes.
WINDOW = 4 * MIB
#: Fed to a decompressor at a time. It copies what is left over at the end of each of its streams.
_BITE = MIB // 4
_NOTHING = Window(b"", 0, 0)


class Source:
    """It holds on to its latest piece, so a reader that moves forward gets each byte once."""

    def __init__(self) -> None:
        self._held = _NOTHING

    async def _piece(self, offset: int, count: int) -> Window:
        """Some bytes that include `offset`, about `count` of them, or none at the end."""
        raise NotImplementedError

    def may_reach(self, stop: int) -> bool:
        return True

    async def window(self, offset: int, count: int = 0) -> Window:
        """It ends at or before `offset` only if the source does."""
        if not self._held.base <= offset < self._held.stop:
            self._held = _NOTHING
            self._held = await self._piece(offset, count or WINDOW)
        return self._held

    async def read(self, offset: int, count: int, *, ahead: bool = True) -> bytes:
        """Fewer than `count` bytes only at the end."""
        pieces, end = [], offset + count
        while offset < end:
            data, base, stop = await self.window(offset, 0 if ahead else end - offset)
            if stop <= offset:
                break
            assert isinstance(data, bytes)
            pieces.append(memoryview(data)[offset - base : min(stop, end) - base])
            offset = stop
        return b"".join(pieces)

    async def size(self) -> int:
        raise NotImplementedError

    async def finish(self) -> None:
        """Wait for a download to end, so that it is not lost."""

    def close(self) -> None:
        self._held = _NOTHING


class Local(Source):
    def __init__(self, operations: Operations, file: LocalFile) -> None:
        super().__init__()
        self.file = file
        self.known_size = file.size
        self._runner = operations.runner

    def may_reach(self, stop: int) -> bool:
        return stop <= self.file.size

    async def size(self) -> int:
        return self.file.size

    async def _piece(self, offset: int, count: int) -> Window:
        data = await self.read(offset, count)
        return Window(data, offset, offset + len(data))

    async def read(self, offset: int, count: int, *, ahead: bool = True) -> bytes:
        stop = max(offset, min(offset + count, self.file.size))
        return await self._runner.blocking(self.file.read, offset, stop)


class Cached(Source):
    """An object in the cache or on its way there, checked block by block."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader
        self._generation = fork.generation()

    @property
    def known_size(self) -> int | None:
        return self._reader.known_size

    def may_reach(self, stop: int) -> bool:
        size = self.known_size
        return size is None or stop <= size

    async def _piece(self, offset: int, count: int) -> Window:
        start, stop = offset // BLOCK * BLOCK, -(-(offset + count) // BLOCK) * BLOCK
        data = await self._reader.read(start, stop - start)
        if data and start + len(data) <= offset:  # The download has yet to reach it.
            start, data = offset, await self._reader.read(offset, stop - offset)
        return Window(data, start, start + len(data))

    async def size(self) -> int:
        return await self._reader.size()

    async def finish(self) -> None:
        if size := await self.size():
            await self._reader.read(size - 1, 1)

    def close(self) -> None:
        super().close()
        if self._generation == fork.generation():  # Else the download is the parent's.
            self._reader.close()


class Ranges(Source):
    """A shard of which only some parts are wanted. `held` maps offsets to parts fetched before."""

    def __init__(self, operations: Operations, url: str, held: dict[int, Any]) -> None:
        super().__init__()
        self._operations = operations
        self._url = url
        self._parts = held

    async def _piece(self, offset: int, count: int) -> Window:
        data = self._parts.pop(offset, None)
        if not isinstance(data, bytes):
            data = await self._operations.get(self._url, offset, offset + count, None)
        return Window(data, offset, offset + len(data))


class Inflated(Source):
    """What a compressed shard unpacks to. It can only go forward."""

    def __init__(self, operations: Operations, packed: Source, inflater: Inflater) -> None:
        super().__init__()
        self._runner = operations.runner
        self._packed = packed
        self._inflater = inflater

    def may_reach(self, stop: int) -> bool:
        self._inflater.expect(stop)
        return True

    async def _piece(self, offset: int, count: int) -> Window:
        inflater = self._inflater
        assert offset >= inflater.taken
        while True:
            if piece := await self._runner.blocking(inflater.take):
                if inflater.taken > offset:
                    return Window(piece, inflater.taken - len(piece), inflater.taken)
                continue
            data, base, stop = await self._packed.window(inflater.fed)
            if stop <= inflater.fed:
                inflater.finish()
                return _NOTHING
            inflater.feed(data[inflater.fed - base : min(stop, inflater.fed + _BITE) - base])


async def open_source(operations: Operations, target: Target) -> Local | Cached:
    if not target.key:
        return Local(operations, await operations.runner.blocking(LocalFile, target.url))
    with contextlib.ExitStack() as undo:
        reader = Reader(operations, target)
        undo.callback(reader.close)
        await reader.open()
        undo.pop_all()
    return Cached(reader)
