"""The user's own values, kept in the same tiers under a namespace of their own."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiocache._core import keys
from aiocache._formats.buffers import flatten
from aiocache.stores.blobs import placement
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log.records import LARGEST_PACKED
from aiocache.stores.since import ANY_TIME
from aiocache.stores.tiers import Tiers

if TYPE_CHECKING:
    from aiocache._core.operations import Operations
    from aiocache._core.schedule.engine import Engine


def put(tiers: Tiers, key: bytes, data: bytes | memoryview, label: bytes = b"") -> None:
    """`label` is that of the object which it is made of, and is then removed with."""
    if isinstance(data, bytes) and len(data) <= LARGEST_PACKED:
        tiers.replace(key, tiers.entry(key, data, label))
    else:
        placement.put(tiers, key, memoryview(data), label)


def add(tiers: Tiers, key: bytes, data: bytes, label: bytes) -> None:
    """`put` for a key that only ever has this value, so that no old one needs removing."""
    if len(data) <= LARGEST_PACKED:
        tiers.store(tiers.entry(key, data, label), tiers.version(key))
    else:
        put(tiers, key, data, label)


def discard(tiers: Tiers, key: bytes) -> None:
    tiers.forget(key)


def lookup(tiers: Tiers, key: bytes) -> memoryview | None:
    found = tiers.get(key, ANY_TIME)
    if not isinstance(found, Blob):
        return None if found is None else placement.view(tiers, found.data)
    try:
        return placement.view(tiers, found)
    except (Damaged, Missing):
        tiers.counts[Count.damaged] += 1
        placement.drop(tiers, found)
        return None


async def get_or_put(operations: Operations, name: str | bytes, make: Callable[[], Any]) -> bytes:
    key, runner, tiers = keys.of_value(name), operations.runner, operations.handle.attach()
    if (found := await runner.blocking(lookup, tiers, key)) is not None:
        return bytes(found)
    claim = Claim(key)
    try:
        await runner.on_loop(claim.win)
        if (found := await runner.blocking(lookup, tiers, key)) is not None:
            return bytes(found)
        data = bytes(flatten(await runner.call_user(make)))
        # A `put` made while `make` ran is the newer value, and stays.
        if (found := await runner.blocking(lookup, tiers, key)) is not None:
            return bytes(found)
        await runner.blocking(put, tiers, key, data)
        return data
    finally:
        runner.post(claim.give_up)


class Claim:
    """A claim held on the loop for a caller who may be interrupted before hearing that it won."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._won = self._over = False

    async def win(self, engine: Engine) -> None:
        await engine.claims.claim(self._key)
        self._won = True
        if self._over:
            self.give_up(engine)
            raise asyncio.CancelledError

    def give_up(self, engine: Engine) -> None:
        self._over = True
        if self._won:
            self._won = False
            engine.claims.release(self._key)
