"""One node copying objects from another.

The receiver pulls, so it alone bounds its memory however many nodes offer it objects at once, and
a source that dies leaves nothing to clean up.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import Any

from aiocache._core.keys import Target
from aiocache._core.schedule.engine import Engine
from aiocache.cluster import _copies
from aiocache.cluster._copies import PIECE, Held, LargeCopy, Spoilt
from aiocache.cluster._messages import Taken, Wanted
from aiocache.cluster._ray import GONE
from aiocache.fetchers.base import Version
from aiocache.stores.blobs.placement import NoRoom

#: On their way to this node at a time: parcels of at most `PIECE` bytes, and large objects.
_PARCELS, _LARGE = 4, 4
#: Pieces of one large object on their way at a time.
_LANES = 3


class Taker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._parcels = asyncio.Semaphore(_PARCELS)
        self._large = asyncio.Semaphore(_LARGE)

    async def take(
        self, source: Any, offered: dict[Wanted, Held], targets: dict[Wanted, Target]
    ) -> Taken:
        #: True if it was copied, False if there is no room or no need, None if it did not come.
        results: dict[Wanted, bool | None] = dict.fromkeys(targets)
        is_gone = False

        async def one(some: list[Wanted]) -> None:
            nonlocal is_gone
            first = some[0]
            try:
                if offered[first].size > PIECE:
                    results[first] = await self._take_large(source, targets[first], offered[first])
                else:
                    kept = await self._take_small(source, [targets[each] for each in some])
                    results.update(zip(some, kept, strict=True))
            except GONE:
                is_gone = True

        await asyncio.gather(*map(one, _parcels({each: offered[each].size for each in targets})))
        sizes = [offered[each].size for each, kept in results.items() if kept]
        absent = [each for each, kept in results.items() if kept is None]
        return Taken(len(sizes), sum(sizes), absent, is_gone)

    async def _take_small(self, source: Any, targets: list[Target]) -> list[bool | None]:
        async with self._parcels:
            pieces = await source.parcel.remote([target.url for target in targets], 0)
            arrived = [*zip(targets, pieces, strict=True)]
            return await self._engine.io(_copies.store_whole, self._engine.tiers, arrived)

    async def _take_large(self, source: Any, target: Target, held: Held) -> bool | None:
        engine = self._engine
        async with self._large:
            await engine.claim(target.key)
            try:
                [here] = await engine.io(_copies.survey, engine.tiers, [target])
                if here and (here.fresh or here.is_same(held)):
                    return False  # A job on this node has fetched it meanwhile.
                return await self._copy(source, target, held)
            finally:
                engine.claimant.release(target.key)

    async def _copy(self, source: Any, target: Target, held: Held) -> bool | None:
        io, copy = self._engine.io, None
        try:
            copy = await io(LargeCopy, self._engine.tiers, target, held)
            await self._fill(source, target.url, copy)
            await io(copy.finish)
        except Exception as error:
            resumable = Version.decode(held.meta).validator and not isinstance(error, NoRoom)
            if copy is not None and not resumable:
                await io(copy.drop)
            if not isinstance(error, Spoilt | NoRoom):
                raise
            return None if isinstance(error, Spoilt) else False
        return True

    async def _fill(self, source: Any, url: str, copy: LargeCopy) -> None:
        starts, writing = copy.starts[::-1], asyncio.Lock()

        async def lane() -> None:
            try:
                while starts:
                    start = starts.pop()
                    async with self._parcels:
                        [piece] = await source.parcel.remote([url], start)
                        async with writing:
                            await self._engine.io(copy.write, start, piece)
                        del piece
            finally:
                starts.clear()

        # All must have ended before the claim goes, so none is cancelled for another's failure.
        for ending in await asyncio.gather(
            *(lane() for _ in range(_LANES)), return_exceptions=True
        ):
            if ending is not None:
                raise ending


def _parcels(sizes: dict[Wanted, int]) -> Iterator[list[Wanted]]:
    """Runs of at most `PIECE` bytes. A larger object is alone."""
    parcel: list[Wanted] = []
    total = 0
    for each, size in sizes.items():
        if parcel and total + size > PIECE:
            yield parcel
            parcel, total = [], 0
        parcel.append(each)
        total += size
    if parcel:
        yield parcel
