"""Downloading the next shards while this one is read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from aiocache import _trace
from aiocache._core.keys import Target
from aiocache._core.operations import Operations
from aiocache._core.schedule.background import hint_ticket
from aiocache._core.schedule.engine import Engine
from aiocache._core.schedule.flights import Flight
from aiocache._process import fork
from aiocache._sizes import MIB

#: Two shards are ahead, and more of small ones: as many as make up this many bytes, if the tiers
#: can hold them.
_LEAST, MOST_AHEAD, _BYTES = 2, 16, 64 * MIB


class Ahead:
    """Unlike hints, these downloads stop with their reader, and a large shard that they have
    fetched cannot be evicted before its turn. Failures are left for the read itself to meet."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        if operations.handle.traced:
            _trace.emit(_trace.AHEAD, _trace.SHARDS)
        self._generation = fork.generation()
        self._asked: list[str] = []
        self._boarded = False
        #: Only the loop touches this.
        self._flights: dict[str, Flight] = {}

    async def want(self, coming: Iterable[str], size: int | None) -> None:
        """`coming` follow the shard that has just been opened, which has `size` bytes."""
        room = min(_BYTES, self._operations.handle.attach().holding_room())
        depth = min(MOST_AHEAD, max(_LEAST, room // (size or _BYTES)))
        wanted = [url for _, url in zip(range(depth), coming, strict=False)]
        fresh = [url for url in wanted if url not in self._asked]
        self._asked = wanted
        misses = await self._operations.runner.blocking(self._misses, fresh) if fresh else []
        if misses or self._boarded:
            self._boarded = True
            self._operations.runner.post(lambda engine: self._change(engine, wanted, misses))

    def _misses(self, given: list[str]) -> list[tuple[Target, int]]:
        attach, misses = self._operations.handle.attach, []
        for url in given:
            with contextlib.suppress(Exception):
                target = self._operations.target(url)
                if target.key and (ticket := hint_ticket(attach(), target)) is not None:
                    misses.append((target, ticket))
        return misses

    def _change(self, engine: Engine, wanted: list[str], misses: list[tuple[Target, int]]) -> None:
        for url in self._flights.keys() - wanted:
            self._flights.pop(url).leave()
        for target, ticket in misses:
            if target.url not in self._flights:
                flight = self._flights[target.url] = engine.board(target, ticket)
                flight.followed = True

    def close(self) -> None:
        if self._boarded and self._generation == fork.generation():
            self._boarded = False
            self._operations.runner.post(lambda engine: self._change(engine, [], []))
