"""Where the machine's processes keep signed redirects for each other: in the shared tier only."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiocache._core.keys import Keys
from aiocache._core.schedule.claims import LoopClaims
from aiocache.stores.log.eviction import Arrival
from aiocache.stores.log.records import VOLATILE, make_entry
from aiocache.stores.tiers import Tiers


class LinkBoard:
    def __init__(
        self, tiers: Tiers, keys: Keys, claims: LoopClaims, io: Callable[..., Awaitable[Any]]
    ) -> None:
        self._tiers = tiers
        self._keys = keys
        self._io = io
        self.try_claim, self.release, self.wait = claims.try_claim, claims.release, claims.wait

    def owner(self, url: str) -> str:
        return self._keys.freshness.owners.of(url)

    def standing(self, url: str) -> tuple[float, int]:
        return self._keys.since(url), self._tiers.version(self._keys.of_url(url))

    def read(self, key: bytes) -> bytes | None:
        entry = self._tiers.shared and self._tiers.shared.get(key)
        return entry.data if entry else None

    async def write(self, key: bytes, data: bytes) -> None:
        tiers = self._tiers
        entry = make_entry(key, data, b"", time.time(), tiers.flags | VOLATILE)
        await self._io(tiers.mover.move, tiers.shared, [(entry, tiers.version(key))], Arrival.NEW)
