"""Giving up early on a host that says nothing to anyone.

Only time on the wire counts. A request may wait for its turn or its credentials as long as it must,
and a host that is working through a queue is not silent.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from aiocache.fetchers.http.pool import Pool

#: Seconds. They are counted in ticks, so that a process that was stopped does not blame the host.
PATIENCE, _TICK = 3.0, 0.25
#: A plain request that is handed on without a reply has waited at least so long.
_WAITED_ALREADY = 1.0


class Silent(TimeoutError):
    pass


class Silence:
    """Raises `Silent` in the task that enters it. `heard` changes when the host answers anyone."""

    def __init__(self, pool: Pool, heard: Callable[[], float], is_sent: bool) -> None:
        self._pool, self._heard, self._is_sent = pool, heard, is_sent
        self._loop = asyncio.get_running_loop()
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._wait(asyncio.current_task(), self._heard(), _WAITED_ALREADY * self._is_sent)

    def _wait(self, task: object, heard: float, silent: float) -> None:
        self._timer = self._loop.call_later(_TICK, self._look, task, heard, silent)

    def _look(self, task: object, heard: float, silent: float) -> None:
        is_listening = self._is_sent or task in self._pool.listening
        silent = silent + _TICK * is_listening if self._heard() == heard else 0.0
        if silent < PATIENCE:
            self._wait(task, self._heard(), silent)
        else:
            self._timeout.reschedule(self._loop.time())

    async def __aexit__(self, *how: Any) -> None:
        self._timer.cancel()
        try:
            await self._timeout.__aexit__(*how)
        except TimeoutError:
            raise Silent from None
