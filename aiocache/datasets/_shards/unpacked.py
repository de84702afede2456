"""A compressed shard at any offset: it is unpacked into the cache, once per machine."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from aiocache._core import keys, values
from aiocache._core.keys import Target
from aiocache._core.operations import MENDS, Operations, unmendable
from aiocache._formats.tar import Window
from aiocache.datasets._shards.sources import WINDOW, Source
from aiocache.datasets._shards.versions import name_of, stamp_of
from aiocache.errors import CacheError
from aiocache.fetchers import urls
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import GROWTH, Blob, Damaged, Missing
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log.log import Log
from aiocache.stores.tiers import ANY_TIME


class Unpacked(Source):
    """`inflate` gives the unpacked bytes from their start. `expected` is about how many."""

    def __init__(
        self,
        operations: Operations,
        target: Target,
        inflate: Callable[[], Awaitable[Source]],
        expected: int = GROWTH,
    ) -> None:
        super().__init__()
        self._operations = operations
        self._runner = operations.runner
        self._tiers = operations.handle.attach()
        self._target = target
        self._inflate = inflate
        self._expected = expected
        self._blob: Blob | None = None

    async def _piece(self, offset: int, count: int) -> Window:
        for _ in range(MENDS):
            blob = await self.blob()
            try:
                data = await self._runner.blocking(blob.read, offset, offset + count)
                return Window(data, offset, offset + len(data))
            except (Damaged, Missing):
                self._tiers.counts[Count.damaged] += 1
                await self._runner.blocking(placement.drop, self._tiers, blob)
                self._blob = None
        raise unmendable(self._target)

    async def blob(self) -> Blob:
        if self._blob is None:
            stamp = await stamp_of(self._operations, self._target)
            key = keys.of_value(f"\0tar unpacked {name_of(self._target)} {stamp}")
            self._blob = await self._find(key) or await self._make_once(key)
        return self._blob

    async def _find(self, key: bytes) -> Blob | None:
        found = await self._runner.blocking(self._tiers.get, key, ANY_TIME)
        return found if isinstance(found, Blob) else None

    async def _make_once(self, key: bytes) -> Blob:
        claim = values.Claim(key)
        try:
            await self._runner.on_loop(claim.win)
            return await self._find(key) or await self._make(key)
        finally:
            self._runner.post(claim.give_up)

    async def _make(self, key: bytes) -> Blob:
        tiers, blocking = self._tiers, self._runner.blocking
        avoid: list[Log] = []
        while True:
            blob = await blocking(
                placement.create, tiers, key, None, b"", tiers.version(key), avoid, self._expected
            )
            blob = blob or await blocking(
                lambda: placement.scratch(key, None, b"", in_memory=False)
            )
            try:
                await self._fill(blob)
                return blob
            except BaseException as error:
                await blocking(placement.drop, tiers, blob)
                if not isinstance(error, placement.NoRoom):
                    raise
                if blob.log is None:
                    raise CacheError(
                        f"There is no room to unpack {urls.redact(self._target.url)}. Raise disk=,"
                        " or store the shard uncompressed."
                    ) from error
                avoid.append(blob.log)

    async def _fill(self, blob: Blob) -> None:
        source, size, count = await self._inflate(), 0, WINDOW
        while count == WINDOW:
            if count := len(data := await source.read(size, WINDOW)):
                await self._runner.blocking(placement.write, self._tiers, blob, size, data)
                size += count
        await self._runner.blocking(placement.finish, self._tiers, blob, size)

    def close(self) -> None:
        super().close()
        self._blob = None
