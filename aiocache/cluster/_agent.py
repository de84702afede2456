"""The actor that works on one node's cache for the length of a prefetch.

The driver calls `fill` and `audit` with objects that this node owns. Other agents call the rest.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import warnings
from typing import Any

import aiocache
from aiocache._core import dedicated, seam
from aiocache._core.keys import Target
from aiocache._core.prefetching import Prefetch
from aiocache.cluster import _copies
from aiocache.cluster._batch import Batch
from aiocache.cluster._copies import Held, Piece
from aiocache.cluster._messages import Failure, Hello, Outcome, Pulse, Roster, Taken, Wanted
from aiocache.cluster._placement import Placement, identify
from aiocache.cluster._ray import ray
from aiocache.cluster._recipe import Recipe
from aiocache.cluster._taking import Taker
from aiocache.datasets._shards.tools import index_shard
from aiocache.errors import CacheError, CacheWarning
from aiocache.fetchers.urls import scrub

#: Parcels being read for other nodes at a time.
_PACKING = 4


class Agent:
    async def open(self, recipe: Recipe, version: str) -> Hello:
        if version != aiocache.__version__:
            raise CacheError(
                f"It has aiocache-loader {aiocache.__version__}, and the driver has {version}."
                " Install the same on every node."
            )
        self._warnings: list[str] = []
        warnings.simplefilter("default", CacheWarning)
        warnings.showwarning = self._note_warning
        dedicated.tune_for_downloads(reused=2 * _copies.PIECE)
        self._cache = recipe.open(memory=0)
        self._operations = seam.loop_operations(self._cache)
        handle = self._operations.handle
        self.keys, self._tiers, self._engine = handle.keys, handle.attach(), handle.engine()
        dedicated.write_straight_to_disk(self._engine)
        self._taker = Taker(self._engine)
        self._packing = asyncio.Semaphore(_PACKING)
        self._fetching: dict[Batch, list[Prefetch]] = {}
        stats = self._cache.stats()
        is_empty = not (stats.disk.entries or stats.shared.entries)
        return Hello(identify(self._tiers), dedicated.room_to_keep(self._tiers), is_empty)

    def _note_warning(self, message: Warning | str, category: type, *_: Any, **__: Any) -> None:
        if issubclass(category, CacheWarning):
            self._warnings.append(str(message))

    async def meet(self, roster: Roster, me: int) -> bool:
        self.roster, self.me, self.placement = roster, me, Placement(roster.names)
        return True

    async def fill(self, wanted: list[Wanted], lost: frozenset[int]) -> Outcome:
        batch = Batch(self, lost)
        self._fetching[batch] = []
        try:
            return await batch.fill(wanted)
        finally:
            del self._fetching[batch]

    async def audit(self, wanted: list[Wanted], lost: frozenset[int]) -> Outcome:
        return await Batch(self, lost).audit(wanted)

    async def fetch(self, batch: Batch, wanted: list[Wanted]) -> tuple[Prefetch, list[Failure]]:
        """From the origin, whatever is not here."""
        failures: list[Failure] = []
        prefetch = Prefetch(
            self._operations,
            lambda url, digest, error: failures.append((url, digest, _portable(error))),
            self._index if self.roster.tar else None,
        )
        self._fetching[batch].append(prefetch)
        with contextlib.closing(prefetch):
            await prefetch.add([*wanted])
            await prefetch.drain()
        return prefetch, failures

    async def pulse(self) -> Pulse:
        prefetches = [each for some in self._fetching.values() for each in some]
        whole = sum(each.downloaded_bytes for each in prefetches)
        # Any one that is waiting sees the partial downloads of all.
        partial = next((each.arriving for each in prefetches if each._outstanding), 0)
        noted, self._warnings = self._warnings, []
        return Pulse(whole + partial, noted)

    def target(self, wanted: Wanted) -> Target | None:
        """None for a local file that is read in place, and for a URL that fetching will refuse."""
        try:
            target = self.keys.target(*wanted)
        except Exception:
            return None
        return target if target.key else None

    async def survey(self, wanted: list[Wanted]) -> list[Held | None]:
        return await self._engine.io(_copies.survey, self._tiers, [*map(self.target, wanted)])

    async def parcel(self, urls: list[str], start: int) -> list[Piece | None]:
        def pack(url: str) -> Piece | None:
            target = self.target((url, None))
            piece = target and _copies.read_piece(self._tiers, target.key, start)
            # Ray then copies the bytes once, into its store, and the receiver maps them.
            mapped: Any = piece and pickle.PickleBuffer(piece.data)
            return piece._replace(data=mapped) if piece else None

        async with self._packing:
            return await self._engine.io(lambda: [*map(pack, urls)])

    async def take(self, offered: dict[Wanted, Held], source: int) -> Taken:
        """Copy these from another node."""
        targets = {each: target for each in offered if (target := self.target(each))}
        return await self._taker.take(self.roster.agents[source], offered, targets)

    async def renew(self, confirmed: dict[Wanted, Held]) -> None:
        def renew_all() -> None:
            for each, held in confirmed.items():
                if target := self.target(each):
                    _copies.renew(self._tiers, target.key, held)

        await self._engine.io(renew_all)

    async def index(self, wanted: list[Wanted]) -> list[Failure]:
        """Index those of the shards that are here. Indexing another would download it."""
        failures: list[Failure] = []
        for (url, digest), held in zip(wanted, await self.survey(wanted), strict=True):
            try:
                if held is not None:
                    await asyncio.to_thread(self._index, url)
            except Exception as error:
                failures.append((url, digest, _portable(error)))
        return failures

    def _index(self, url: str) -> None:
        index_shard(self._cache, url)

    async def close(self) -> None:
        await seam.close(self._cache)


def _portable(error: Exception) -> Exception:
    """One that the driver can load: a user's hook may raise any class."""
    if type(error).__module__.partition(".")[0] in ("aiocache", "builtins"):
        return error
    return CacheError(scrub(f"{type(error).__name__}: {error}"))


#: Every call is safe to repeat. Calls wait for each other across nodes, so none may be queued.
RemoteAgent = ray.remote(max_concurrency=100_000, max_task_retries=2)(Agent)
