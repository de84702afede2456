"""The named actor that holds a queue's ledger on Ray, and owns its objects.

Ray frees an object when its owner dies, so the actor stores each field again as its own before
listing it. To learn of a member's death it waits for an object that the member owns and that never
arrives: the result of the member's `hold` call.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
from typing import Any

import ray

from aiocache.errors import EvictedError
from aiocache.transfer._backend import Put
from aiocache.transfer._codec.layout import Piece
from aiocache.transfer._ledger.ledger import Ledger
from aiocache.transfer._ledger.storage import SHARED
from aiocache.transfer._ledger.terms import Settings


class QueueActor:
    """Methods answer with a result or a refusal, and the version. Ray would wrap a raised error."""

    def __init__(self, settings: Settings, named: bool) -> None:
        self._ledger = Ledger(settings)
        self._named = named
        self._objects: dict[int, Any] = {}
        self._members: set[int] = set()
        self._gone: dict[int, asyncio.Event] = collections.defaultdict(asyncio.Event)
        self._watchers: set[asyncio.Task[None]] = set()
        self._version = 0
        self._changed = asyncio.Event()
        self._ending = False

    async def hold(self, owner: int) -> None:
        await self._gone[owner].wait()
        del self._gone[owner]

    async def join(self, owner: int, held: list[Any]) -> Settings | None:
        """None if this actor is about to exit, and the caller must make another."""
        if self._ending:
            return None
        self._members.add(owner)
        self._watchers.add(task := asyncio.create_task(self._watch(owner, held[0])))
        task.add_done_callback(self._watchers.discard)
        return self._ledger.settings

    async def _watch(self, owner: int, held: Any) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            await held
        if await self.leave(owner):
            ray.kill(ray.get_runtime_context().current_actor)

    async def leave(self, owner: int) -> bool:
        """Whether that was the queue's end."""
        if owner in self._members:
            self._members.remove(owner)
            self._gone[owner].set()
        self._ledger.release_dead(self._members.__contains__)
        self._publish()
        self._ending = not self._members and (not self._named or self._ledger.is_empty())
        return self._ending

    async def call(self, command: str, *arguments: Any) -> tuple[Any, int]:
        try:
            result = getattr(self._ledger, command)(*arguments)
        except (EvictedError, ValueError) as error:
            result = error
        return result, self._publish()

    async def store(self, put: Put, *arrays: Any) -> tuple[Any, int]:
        try:
            objects = await asyncio.to_thread(lambda: [ray.put(array) for array in arrays])
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError):
            return None, self._version
        ledger, pieces = self._ledger, {}
        for column, stored in zip(put.columns, objects, strict=True):
            block = ledger.storage.next_block
            ledger.emit("reserve", SHARED, column.size, 1)
            self._objects[block] = stored
            pieces[column.name] = Piece(block, 0, column.size, 0, column.layout, column.shapes)
        try:
            result: Any = ledger.put(put.rows, put.length, put.custom, pieces)
        except (EvictedError, ValueError) as error:
            result = error
        for piece in pieces.values():
            ledger.emit("seal", piece.block)
        return result, self._publish()

    async def locate(self, command: str, *arguments: Any) -> tuple[Any, int]:
        found, version = await self.call(command, *arguments)
        if isinstance(found, Exception):
            return found, version
        blocks = {run.piece.block for runs in found.values() for run in runs}
        return (found, {block: self._objects[block] for block in blocks}), version

    async def wait(self, version: int, seconds: float) -> None:
        if version == self._version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), seconds)

    def _publish(self) -> int:
        ledger = self._ledger
        if garbage := list(ledger.storage.garbage):
            for block in garbage:
                del self._objects[block]
            ledger.emit("deleted", garbage)
        if ledger.outbox:
            ledger.outbox.clear()
            self._version += 1
            self._changed.set()
            self._changed = asyncio.Event()
        return self._version
