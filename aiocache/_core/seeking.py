"""A user's file, which downloads its whole object only if that is being read through.

It begins with the ordinary download, unless the object is likely to be read in parts. At the first
jump it gives that up and reads by blocks. If it then reads on from the start after all, it takes up
the download for good.
"""

from __future__ import annotations

import contextlib
import re

from aiocache._core import keys
from aiocache._core.download import blocks, ranges
from aiocache._core.download.blocks import BLOCK
from aiocache._core.download.ranges import Outline
from aiocache._core.keys import Target
from aiocache._core.operations import Operations
from aiocache._core.reading import Reader, changed_meanwhile
from aiocache._core.schedule.engine import Engine
from aiocache._process.tasks import each_of
from aiocache._sizes import KIB, MIB
from aiocache.errors import FetchError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Changed, NoRanges
from aiocache.stores.tiers import Tiers

#: Formats whose readers start with a jump. By then a download would have megabytes on their way.
_HAS_INDEX = re.compile(r"\.(parquet|parq|pq|orc|feather|zip|npz|h5|hdf5)\Z", re.I).search
#: An object of up to this size is always fetched whole, as requests would cost more than its bytes.
_ALWAYS_WHOLE = 512 * KIB
#: Skipping forward by no more than this is no jump: under a download, and among blocks.
_SKIP, _BLOCK_SKIP = MIB, 2 * BLOCK
#: A long read takes up to so many requests at once, of this size.
_AT_ONCE, _REQUEST = 8, 4 * MIB
_LONGEST_AHEAD = 16 * MIB


class SeekingReader:
    def __init__(self, operations: Operations, target: Target) -> None:
        self._operations = operations
        self._runner = operations.runner
        self._target, self.url = target, target.url
        #: What it reads from: the whole object, or else blocks of the outline's version.
        self._whole: Reader | None = None
        self._outline: Outline | None = None
        #: The download from before a jump, until a range has come. Its URL may have expired.
        self._fallback: Reader | None = None
        #: Whether it will keep to the whole object.
        self.is_settled = not target.key or target.is_list
        self._has_jumped = self._closed = False
        #: The stretch that has just been read without a jump.
        self._run_start = self._run_stop = 0
        self._held, self._held_at = b"", 0

    async def open(self) -> None:
        """Returns once the source has answered, so a missing object is an error here."""
        target, tiers = self._target, self._operations.handle.attach()
        if not (self.is_settled or tiers.holds_quick(target.key) or urls.is_member(target.url)):
            self._outline = await self._find_outline(tiers)
        if self._outline is None:
            await self._open_whole()

    async def _find_outline(self, tiers: Tiers) -> Outline | None:
        """None if it should begin with the whole object."""
        target, blocking = self._target, self._runner.blocking
        outline, key = None, keys.outline(target.key)
        listed = await blocking(tiers.listed, [target.key, key])
        if target.key in listed and await blocking(tiers.summary, target.key) is not None:
            return None
        if key in listed:
            await self._operations.check(target)
            outline = await blocking(ranges.find_outline, tiers, target, target.since)
        if outline is None and _HAS_INDEX(urls.named_part(target.url)):
            with contextlib.suppress(NoRanges):
                await self._runner.on_loop(lambda engine: engine.fetch_range(target, 0, BLOCK))
                outline = await blocking(ranges.find_outline, tiers, target, target.since)
        if outline is None or not outline.version.joinable:
            return None
        is_offline = self._operations.handle.settings.offline
        return outline if outline.size > _ALWAYS_WHOLE or is_offline else None

    async def _open_whole(self) -> None:
        if self._closed:
            raise ValueError("I/O operation on closed file.")
        reader, outline = Reader(self._operations, self._target), self._outline
        try:
            await reader.open()
            if outline is not None:
                if await reader.size() != outline.size or reader.version.differs(outline.version):
                    await self._drop(outline)
                    raise changed_meanwhile(self._target)
        except BaseException:
            reader.close()
            raise
        self._whole, self._held = reader, b""
        self.is_settled = self.is_settled or self._has_jumped or not await self._may_leave(reader)

    async def _may_leave(self, whole: Reader) -> bool:
        if (whole.known_size or 0) <= _ALWAYS_WHOLE or not whole.version.joinable:
            return False
        return await self._runner.blocking(whole.is_arriving)

    @property
    def known_size(self) -> int | None:
        if self._whole is not None:
            return self._whole.known_size
        return None if self._outline is None else self._outline.size

    async def size(self) -> int:
        if self._whole is not None:
            return await self._whole.size()
        if self._outline is None:
            raise ValueError("I/O operation on closed file.")
        return self._outline.size

    async def read(self, start: int, count: int, wanted: int = 0) -> bytes:
        """At least one byte, unless `start` is at the end. `count` may be the size of a buffer, so
        `wanted` says up to which offset the user is known to be reading."""
        if self.is_settled and self._whole is not None:
            return await self._whole.read(start, count)
        if (size := self.known_size) is not None and start >= size:
            return b"" if self._whole is None else await self._whole.read(start, count)
        # pyarrow reads the footer through one file, and the first column through another.
        skip = _SKIP if self._whole is not None else _BLOCK_SKIP if self._run_stop else 0
        if not self._run_start <= start <= self._run_stop + skip:
            await self._jump(start)
        data = await self._from_blocks(start, count, wanted) if self._whole is None else None
        if data is None:
            assert self._whole is not None
            data = await self._whole.read(start, count)
        self._run_stop = max(self._run_stop, start + len(data))
        if self._whole is not None and self._run_stop > (size or 0) // 4:
            self.is_settled = True
        return data

    async def _jump(self, start: int) -> None:
        if (whole := self._whole) is not None:
            if not await self._may_leave(whole):
                self.is_settled = True
                return
            tiers, size = self._operations.handle.attach(), await whole.size()
            label = self._operations.handle.keys.label(self.url)
            self._outline = await self._runner.blocking(
                ranges.adopt, tiers, self._target, label, size, whole.version
            )
            self._whole, self._fallback = None, whole
            if "?" not in self.url:
                self._drop_fallback()
        self._has_jumped, self._run_start, self._run_stop = True, start, start

    async def _from_blocks(self, start: int, count: int, wanted: int) -> bytes | None:
        """None if it has gone over to the whole object."""
        if not 0 <= start - self._held_at < len(self._held):
            if (outline := self._outline) is None:
                raise ValueError("I/O operation on closed file.")
            low, wanted = start // BLOCK * BLOCK, min(wanted, outline.size)
            tiers, high = self._operations.handle.attach(), self._reach(outline, start, wanted)
            found = await self._runner.blocking(
                blocks.cached, tiers, self._target, outline, low, high
            )
            if not found and not self._is_read_through(outline, start, wanted):
                try:
                    found = await self._fetch(tiers, outline, low, high)
                    self._drop_fallback()
                except NoRanges:  # Nor can the download that was given up be continued.
                    self._drop_fallback()
                    await self._operations.forget(self.url)
                    self._has_jumped = True
                except FetchError:
                    if self._fallback is None:
                        raise
            if not found and self._fallback is not None:
                self._whole, self._fallback, self.is_settled = self._fallback, None, True
                return None
            if not found:
                await self._open_whole()
                return None
            self._held, self._held_at = found, low
        at = start - self._held_at
        return self._held[at : at + count]

    def _reach(self, outline: Outline, start: int, wanted: int) -> int:
        """Reading ahead grows with the run. It grows slowly where the user says how much is wanted,
        unless the run is from the start."""
        run = start - self._run_start
        ahead = run if wanted <= start or self._run_start < BLOCK else run // 4
        stop = max(wanted, start + 1, start + min(ahead, _LONGEST_AHEAD))
        stop = min(stop, start + _AT_ONCE * _REQUEST)
        return min(-(-stop // BLOCK) * BLOCK, outline.size)

    def _is_read_through(self, outline: Outline, start: int, wanted: int) -> bool:
        if not self._has_jumped:
            return not start < wanted <= KIB  # That would be a look at its first bytes.
        if self._run_start >= BLOCK or not _fits(self._operations.handle.attach(), outline.size):
            return False
        return start >= outline.size // 4 or wanted >= outline.size * 3 // 4

    async def _fetch(self, tiers: Tiers, outline: Outline, start: int, stop: int) -> bytes:
        target = self._target
        stop = await self._runner.blocking(blocks.gap_end, tiers, target, outline, start, stop)

        async def fetch_all(engine: Engine) -> list[bytes]:
            async def fetch(at: int) -> bytes:
                end = min(stop, at + _REQUEST)
                return await blocks.fetch(engine.services, target, outline, at, end)

            return await each_of(fetch, range(start, stop, _REQUEST), _AT_ONCE)

        try:
            return b"".join(await self._runner.on_loop(fetch_all))
        except Changed:
            await self._drop(outline)
            raise changed_meanwhile(target) from None

    async def _drop(self, outline: Outline) -> None:
        """So that opening it again gives the new version."""
        tiers, target = self._operations.handle.attach(), self._target
        await self._runner.blocking(
            ranges.drop_outline, tiers, target, lambda kept: kept.token == outline.token
        )

    def _drop_fallback(self) -> None:
        if (fallback := self._fallback) is not None:
            self._fallback = None
            fallback.close()

    def close(self) -> None:
        self._drop_fallback()
        self._closed, self._outline, self._held = True, None, b""
        if self._whole is not None:
            self._whole.close()


def _fits(tiers: Tiers, size: int) -> bool:
    return any(log is not None and size < log.own_budget() for log in (tiers.disk, tiers.shared))
