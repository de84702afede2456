"""Downloading the next shards while this one is read."""

from __future__ import annotations

from collections.abc import Iterable

from aiocache import _trace
from aiocache._core.client import Client, Slot
from aiocache._sizes import MIB

#: Two shards are ahead, and more of small ones: as many as make up this many bytes, if the tiers
#: can hold them.
MOST_AHEAD, _BYTES = 16, 64 * MIB


class Ahead:
    """These downloads stop with their reader. Failures are left for the read itself to meet."""

    def __init__(self, client: Client) -> None:
        self._client = client
        if client.is_traced:
            _trace.emit(_trace.AHEAD, _trace.SHARDS)
        self._window = client.window(_BYTES, followed=True)
        self._asked: list[str] = []
        self._slots: dict[str, Slot] = {}

    async def want(self, coming: Iterable[str], size: int | None) -> None:
        """`coming` follow the shard that has just been opened, which has `size` bytes."""
        window = self._window
        window.budget = min(_BYTES, self._client.tiers.holding_room())
        depth = min(MOST_AHEAD, window.capacity(size or _BYTES))
        wanted = dict.fromkeys(url for _, url in zip(range(depth), coming, strict=False))
        fresh, self._asked = [url for url in wanted if url not in self._asked], list(wanted)
        window.release([self._slots.pop(url) for url in self._slots.keys() - wanted])
        if fresh:
            self._slots.update(await window.add(fresh))

    def close(self) -> None:
        self._slots.clear()
        self._window.close()
