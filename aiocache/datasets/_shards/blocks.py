"""Blocks of plain remote shards: runs of samples that are downloaded and cached as one range."""

from __future__ import annotations

import asyncio
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aiocache._core.client import Client, ranges
from aiocache.datasets._order.storage import block_of, first_of
from aiocache.datasets._shards.index import SampleTable
from aiocache.datasets._shards.manifest import ShardInfo
from aiocache.errors import CacheError, CacheWarning
from aiocache.fetchers.base import NoRanges
from aiocache.fetchers.urls import redact, split
from aiocache.stores.since import ANY_TIME

T = TypeVar("T")
#: A shard's number, and a block's number within it.
Block = tuple[int, int]
#: From a size and an offset in the shard, like `os.pread`. It may give too little, or wrong bytes.
Pread = Callable[[int, int], Any]

#: A block is looked up again after this many reads, which tells the cache that it is in use.
_READS = 64
_MOST_KEPT = 16384


class Blocks:
    """For one process. `counts` has the number of blocks in each shard."""

    def __init__(self, client: Client, shards: list[ShardInfo], counts: Sequence[int]) -> None:
        self._client, self._shards, self._counts = client, shards, counts
        #: Those that look-ahead has asked for, and that have not been seen in the cache since.
        self.wanted = OrderedDict[Block, None]()
        #: Those that this process has started to fetch ahead.
        self.coming: set[Block] = set()
        self._ranges: asyncio.Task[bool] | None = None
        self._found = OrderedDict[Block, tuple[Pread, int]]()
        #: How many more times a block that nobody wants is taken to be missing, without a look.
        self._missing = OrderedDict[Block, int]()

    def of(self, number: int, position: int) -> Block:
        return number, block_of(position, self._shards[number].samples or 1, self._counts[number])

    def want(self, block: Block) -> None:
        if block not in self._found:
            _note(self.wanted, block, None)

    def span(self, block: Block, table: SampleTable) -> tuple[int, int]:
        """Where it starts and stops in its shard."""
        number, index = block
        first, stop = (first_of(index + n, table.count, self._counts[number]) for n in (0, 1))
        return table.head(first), table.head(stop) if stop < table.count else table.size

    def mean_size(self, number: int, table: SampleTable) -> int:
        return int(table.size // self._counts[number])

    def is_known(self, block: Block) -> bool:
        return block in self._found

    def reader(self, block: Block) -> Pread | None:
        """Of a block that was found lately."""
        pread, reads = self._found.get(block) or (None, 0)
        if pread is None or reads >= _READS:
            return None
        self._found[block] = pread, reads + 1
        return pread

    def find(self, block: Block, table: SampleTable) -> Pread | None:
        """Look for it in the cache."""
        if table.is_whole:
            return None
        if (spared := self._missing.get(block)) and block not in self.wanted:
            self._missing[block] = spared - 1
            return None
        target, (start, stop) = (
            self._client.target(self._shards[block[0]].url),
            self.span(block, table),
        )
        tiers = self._client.tiers
        outline = ranges.find_outline(tiers, target, target.since) if target.key else None
        if (read := outline and tiers.reader(outline.key_of(target, start, stop))) is None:
            self.forget(block)
            if block not in self.wanted:
                _note(self._missing, block, _READS)
            return None

        def pread(size: int, offset: int) -> bytes:
            return read(size, offset - start) if start <= offset <= stop - size else b""

        _note(self._found, block, (pread, 0))
        self._missing.pop(block, None)
        self.wanted.pop(block, None)
        return pread

    def forget(self, block: Block) -> None:
        self._found.pop(block, None)

    def is_being_fetched(self, block: Block, table: SampleTable) -> bool:
        """By any process of this machine."""
        target = self._client.target(self._shards[block[0]].url)
        claim = ranges.claim_key(target, *self.span(block, table))
        return self._client.tiers.claims.is_claimed(claim)

    async def has_ranges(self, client: Client, number: int) -> bool:
        """Or else each block's request would begin a download of all its shard. It is asked once,
        and costs nothing if the shard's index has come by a range."""
        if self._ranges is None:
            self._ranges = asyncio.create_task(_try_a_range(client, self._shards[number]))
        return await asyncio.shield(self._ranges)


async def _try_a_range(client: Client, shard: ShardInfo) -> bool:
    target = client.target(shard.url)
    if shard.published and split(shard.published.url)[0] == split(shard.url)[0]:
        index = client.target(shard.published.url)
        if await client.blocking(ranges.find_outline, client.tiers, index, ANY_TIME):
            return True
    try:
        await client.fetch_range(target, 0, 1)
    except NoRanges:
        warnings.warn(
            f"{redact(shard.url)} is served without ranges, so shards are downloaded whole."
            " Unless the cache holds this machine's share, they are downloaded many times: read"
            " them with ShardDataset.",
            CacheWarning,
            stacklevel=1,
        )
        return False
    except CacheError:
        pass  # The reads will report it.
    return True


def _note(known: OrderedDict[Block, T], block: Block, value: T) -> None:
    known.pop(block, None)
    known[block] = value
    if len(known) > _MOST_KEPT:
        known.popitem(last=False)
