"""Parts of an object that a file reads here and there.

They are ranges under the object's outline, cut on a grid, so that reads which overlap or come in
another order find the same entries. Blocks that are missing side by side take one request.
"""

from __future__ import annotations

import contextlib

from aiocache import _trace
from aiocache._core.download import ranges
from aiocache._core.download.ranges import Outline
from aiocache._core.keys import Target
from aiocache._core.services import Services
from aiocache._sizes import KIB
from aiocache.fetchers.base import Changed, Request
from aiocache.stores.log.records import Entry
from aiocache.stores.since import ANY_TIME
from aiocache.stores.tiers import Tiers

#: A read costs up to two of these more than it asks for, and each costs a look-up.
BLOCK = 16 * KIB


def cached(tiers: Tiers, target: Target, outline: Outline, start: int, stop: int) -> bytes:
    """The blocks from `start` towards `stop`, up to the first that is missing. It blocks."""
    found = []
    for at in range(start, stop, BLOCK):
        block = tiers.get(outline.key_of(target, at, at + BLOCK), ANY_TIME)
        if not isinstance(block, Entry):
            break
        found.append(block.data)
    return b"".join(found)


def gap_end(tiers: Tiers, target: Target, outline: Outline, start: int, stop: int) -> int:
    """Where the next cached block after the one at `start` is, or `stop`. It blocks."""
    later = {outline.key_of(target, at, at + BLOCK): at for at in range(start + BLOCK, stop, BLOCK)}
    return min((later[key] for key in tiers.listed(list(later))), default=stop)


async def fetch(
    services: Services, target: Target, outline: Outline, start: int, stop: int
) -> bytes:
    """Once per machine. Raises `Changed` or `NoRanges`."""
    tiers, claim = services.tiers, ranges.claim_key(target, start, stop)

    def look() -> bytes | None:
        data = cached(tiers, target, outline, start, stop)
        return data if len(data) == stop - start else None

    def store(data: bytes) -> None:
        items, label = [], services.label(target.url)
        for at in range(start, stop, BLOCK):
            key = outline.key_of(target, at, at + BLOCK)
            items.append((tiers.entry(key, data[at - start : at - start + BLOCK], label), word))
        tiers.store_all(items)

    if found := await services.claim_unless(claim, look):
        return found
    try:
        word, chunks = tiers.version(target.key), []
        request = Request(target.url, start, stop, outline.version)
        with contextlib.closing(await services.open(request)) as body:
            while body.size == outline.size and (chunk := await body.read()):
                chunks.append(chunk)
        if len(data := b"".join(chunks)) != stop - start:
            raise Changed
        services.count_download(target.key, _trace.RANGE, len(data))
        await services.io(store, data)
        return data
    finally:
        services.claims.release(claim)
