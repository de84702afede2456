"""Giving up early on a host that says nothing to anyone.

Only time on the wire counts. A request may wait for its turn or its credentials as long as it must,
and a host that is working through a queue is not silent.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Iterator

from aiocache.fetchers.http.client import Client, Reply
from aiocache.fetchers.http.dead_links import link
from aiocache.fetchers.http.health import Heard

#: Seconds. They are counted in ticks, so that a process that was stopped does not blame the host.
PATIENCE, _TICK = 3.0, 0.25
#: A plain request that is handed on without a reply has waited at least so long.
_WAITED_ALREADY = 1.0

Attempt = Callable[[], Awaitable[Reply]]
_Result = asyncio.Future[Reply | Exception]


class Silent(TimeoutError):
    pass


class Watched:
    """One attempt, which raises `Silent`. It does so too if its host is found `is_dead` while it
    waits for its turn. `is_sent` says that it is on the wire already."""

    def __init__(
        self, client: Client, host: Heard, url: str, is_sent: bool, is_dead: Callable[[], bool]
    ) -> None:
        self._client, self._dead = client, client.limits.dead_links
        self._host, self._url, self._is_sent, self._is_dead = host, url, is_sent, is_dead
        self._loop = asyncio.get_running_loop()

    async def or_cancelled(self, attempt: Attempt) -> Reply:
        try:
            async with asyncio.timeout(None) as timeout:
                give_up = functools.partial(timeout.reschedule, 0)
                with self._watch(asyncio.current_task(), PATIENCE, give_up):
                    return await attempt()
        except TimeoutError:
            raise Silent from None

    async def or_left_running(self, attempt: Attempt, patience: float) -> Reply:
        """Once given up it goes on in the background, in case its host is only slow."""
        result: _Result = self._loop.create_future()
        task = asyncio.create_task(self.deliver(attempt, result))

        def give_up() -> None:
            if not result.done():
                result.set_result(Silent())
                self._dead.keep(self._host.tag, task)

        try:
            with self._watch(task, patience, give_up):
                outcome = await result
        except asyncio.CancelledError:
            if not result.cancelled() and isinstance(late := result.result(), Reply):
                self._client.finish(late)
            task.cancel()
            await asyncio.wait([task])
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def deliver(self, attempt: Attempt, result: _Result | None = None) -> None:
        """If nobody waits for the `result`, only note what it shows."""
        began = time.monotonic()
        try:
            outcome: Reply | Exception = await attempt()
        except Exception as error:
            outcome = error
        if result is not None and not result.done():
            result.set_result(outcome)
        elif isinstance(outcome, Reply):
            self._client.finish(outcome)
            if outcome.response.status < 400:
                self._dead.forget(link(self._url))
                if time.monotonic() - began > PATIENCE:
                    self._dead.note_slow(self._host.tag)

    @contextlib.contextmanager
    def _watch(
        self, task: object, patience: float, give_up: Callable[[], object]
    ) -> Iterator[None]:
        self._task, self._give_up = task, give_up
        left = patience - _WAITED_ALREADY * self._is_sent
        self._timer = self._loop.call_later(_TICK, self._look, time.monotonic(), left, patience)
        try:
            yield
        finally:
            self._timer.cancel()
            del self._task, self._give_up, self._timer

    def _look(self, before: float, left: float, patience: float) -> None:
        is_listening = self._is_sent or self._client.pool.is_listening(self._task)
        has_answered = self._client.limits.health.read(self._host.tag).answered_at > before
        left = patience if has_answered else left - _TICK * is_listening
        if left <= 0 or (not is_listening and self._is_dead()):
            self._give_up()
        else:
            self._timer = self._loop.call_later(_TICK, self._look, time.monotonic(), left, patience)
