"""Waiting, on the event loop, for the machine-wide claim on a key."""

from __future__ import annotations

import asyncio
import time

from aiocache.stores.tiers import Tiers

#: Seconds between looks at the tickets of the claims we wait for, and between checks that their
#: owners are still running.
_POLL, _RECHECK = 0.003, 0.25
_BEAT = 0.5


class LoopClaims:
    def __init__(self, tiers: Tiers) -> None:
        self._machine = tiers.machine
        self._claims = tiers.claims
        self._loop = asyncio.get_running_loop()
        self._held = 0
        self._beating: asyncio.TimerHandle | None = None
        self._polling: asyncio.TimerHandle | None = None
        self._rechecked = 0.0
        self._waiting: dict[asyncio.Future[None], tuple[bytes, int]] = {}

    def claim_many(self, keys: list[bytes]) -> list[bool] | None:
        """Which were won. None if the table's lock is busy."""
        if (won := self._claims.claim_many(keys)) and True in won:
            self._held += sum(won)
            if self._beating is None:
                self._beat()
        return won

    def try_claim(self, key: bytes) -> bool:
        return not self._claims.is_claimed(key) and self.claim_many([key]) == [True]

    async def claim(self, key: bytes) -> None:
        while not self.try_claim(key):
            await self.wait(key)

    def release(self, key: bytes) -> None:
        self._held -= 1
        self._claims.release(key)

    async def wait(self, key: bytes) -> None:
        """Return when the claim is worth trying for again."""
        ticket = self._claims.ticket(key)
        if not self._claims.is_claimed(key):
            return await asyncio.sleep(0.001)  # It was only the table's lock that was busy.
        woken = self._loop.create_future()
        self._waiting[woken] = key, ticket
        if self._polling is None:
            self._polling = self._loop.call_later(_POLL, self._poll)
        try:
            await woken
        finally:
            del self._waiting[woken]

    def _poll(self) -> None:
        claims, now = self._claims, time.monotonic()
        if recheck := now - self._rechecked > _RECHECK:
            self._rechecked = now
        for woken, (key, ticket) in self._waiting.items():
            over = claims.has_ended(key, ticket) or (recheck and not claims.is_claimed(key))
            if over and not woken.done():
                woken.set_result(None)
        self._polling = self._loop.call_later(_POLL, self._poll) if self._waiting else None

    def _beat(self) -> None:
        """The beat comes from the loop, so a loop that no longer runs loses its claims."""
        self._machine.beat()
        self._beating = self._loop.call_later(_BEAT, self._beat) if self._held else None

    def close(self) -> None:
        for timer in (self._beating, self._polling):
            if timer is not None:
                timer.cancel()
        for woken in self._waiting:
            woken.cancel()
