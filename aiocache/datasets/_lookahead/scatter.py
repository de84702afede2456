"""Noticing an order that would fetch or unpack the data many times over."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from aiocache._core.client import Client
from aiocache._sizes import format_size
from aiocache._sync import SyncCache
from aiocache.errors import CacheWarning

#: A shuffled order steps back every other time, and one that goes forward once in an epoch.
_STEPS, _STEPS_BACK = 24, 5
#: A smaller factor than this is not worth a warning.
_LEAST_FACTOR = 3


class ScatterWatch:
    """For one process that reads `samples` from `blocks` which can only be had whole, with no
    window. They take `size` bytes in a cache, and the user calls one a `word`."""

    def __init__(self, cache: SyncCache, size: int, samples: int, blocks: int, word: str) -> None:
        self._cache, self._size, self._word = cache, size, word
        tiers = Client.of(cache).tiers
        self._room = max((log.own_budget() for log in (tiers.shared, tiers.disk) if log), default=0)
        self._factor = samples / max(1, blocks) * (1 - self._room / max(1, size))
        self.is_on = size > 0 and self._factor >= _LEAST_FACTOR
        self._last = self._steps = self._back = 0

    def saw(self, blocks: Iterable[int]) -> None:
        """The block of each sample that is about to be read."""
        for block in blocks if self.is_on else ():
            self._back += block < self._last
            self._last, self._steps = block, self._steps + 1
            if self._back >= _STEPS_BACK:
                return self._warn()
            if self._steps % _STEPS == 0:
                self._back = 0
        return None

    def _warn(self) -> None:
        self.is_on = False
        if is_first_warning(self._cache):
            warnings.warn(
                f"This order jumps between {self._word}s, which take {format_size(self._size)} in a"
                f" cache of {format_size(self._room)}. Each is needed whole, so an epoch will fetch"
                f" or unpack the data about {self._factor:,.0f} times. Use"
                " aiocache.torch.DataLoader with shuffle=True and no sampler, which mixes a window"
                " at a time, or raise the cache's disk=.",
                CacheWarning,
                stacklevel=1,
            )


def is_first_warning(cache: SyncCache) -> bool:
    """About the order, in this job and on this machine."""
    made: list[None] = []

    def note() -> bytes:
        made.append(None)
        return b"told"

    cache.get_or_put(f"\0order warning {Client.of(cache).settings.job.name}", note)
    return bool(made)
