"""Downloading the next shards while this one is read."""

from __future__ import annotations

from collections.abc import Iterable

from aiocache import _trace
from aiocache._core.operations import Operations
from aiocache._core.schedule import lookup
from aiocache._core.schedule.pending import PendingDownload
from aiocache._core.window import Slot, Window
from aiocache._sizes import MIB

#: Two shards are ahead, and more of small ones: as many as make up this many bytes, if the tiers
#: can hold them.
_LEAST, MOST_AHEAD, _BYTES = 2, 16, 64 * MIB


class Ahead:
    """These downloads stop with their reader. Failures are left for the read itself to meet."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        if operations.handle.traced:
            _trace.emit(_trace.AHEAD, _trace.SHARDS)
        self._window = Window(operations.runner, _BYTES, least=_LEAST, prepare=_follow)
        self._asked: list[str] = []
        self._slots: dict[str, Slot] = {}

    async def want(self, coming: Iterable[str], size: int | None) -> None:
        """`coming` follow the shard that has just been opened, which has `size` bytes."""
        handle, window = self._operations.handle, self._window
        window.budget = min(_BYTES, handle.attach().holding_room())
        depth = min(MOST_AHEAD, window.capacity(size or _BYTES))
        wanted = dict.fromkeys(url for _, url in zip(range(depth), coming, strict=False))
        fresh, self._asked = [url for url in wanted if url not in self._asked], list(wanted)
        window.release([self._slots.pop(url) for url in self._slots.keys() - wanted])
        if fresh:
            blocking = self._operations.runner.blocking
            targets = await blocking(lookup.to_fetch, handle.attach(), handle.keys, fresh)
            self._slots.update(added := {each.url: Slot(window, each) for each in targets})
            window.extend(list(added.values()))

    def close(self) -> None:
        self._slots.clear()
        self._window.close()


def _follow(download: PendingDownload) -> None:
    """Its reader may come to it before it is whole."""
    download.is_followed = True
