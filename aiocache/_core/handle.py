"""What one `Cache` or `SyncCache` owns in this process."""

from __future__ import annotations

import asyncio
import contextlib
import threading

from aiocache import _trace
from aiocache._core import tracing
from aiocache._core.keys import Keys, Target
from aiocache._core.schedule.engine import Engine
from aiocache._core.settings import Settings
from aiocache._process import fork, loop_thread
from aiocache._process.tasks import clean_up
from aiocache.errors import CacheError
from aiocache.stores.tiers import Tiers


class Handle:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.keys = Keys(settings)
        #: None until first use in this process, and again after `close`.
        self.tiers: Tiers | None = None
        #: By URL, what `held.hold` has fetched: its target, its version and the result.
        self.held: dict[object, tuple[Target, int, object]] = {}
        self._engines: dict[asyncio.AbstractEventLoop, Engine] = {}
        self._lock = fork.per_process(threading.Lock)
        self.closed = False
        self.traced = _trace.start()

    def attach(self, *, quiet: bool = True) -> Tiers:
        if (tiers := self.tiers) is not None:
            return tiers
        with self._lock():
            if self.closed:
                raise _closed()
            if self.tiers is None:
                self.tiers = Tiers(self.settings.tier_config, quiet=quiet, traced=self.traced)
                if self.traced:
                    tracing.describe(self.settings, self.tiers)
                fork.own(self)
            return self.tiers

    def engine(self) -> Engine:
        """The engine of the running loop."""
        loop = asyncio.get_running_loop()
        engine = self._engines.get(loop)
        return self._start_engine(loop) if engine is None or engine.closed else engine

    def _start_engine(self, loop: asyncio.AbstractEventLoop) -> Engine:
        """It takes no lock, since `close` holds that while it waits for the loops."""
        if not self.closed:
            for other in self._engines.copy():
                if other.is_closed():
                    self._drop_engine(other)
            engine = self._engines[loop] = Engine(self.settings, self.keys, self.attach())
            if not self.closed:
                return engine
            self._drop_engine(loop)  # A `close` in another thread may have missed it.
        raise _closed()

    def _drop_engine(self, loop: asyncio.AbstractEventLoop) -> None:
        if engine := self._engines.get(loop):
            engine.let_go()
            self._engines.pop(loop, None)

    async def close_from_loop(self) -> None:
        self.closed = True
        if engine := self._engines.get(asyncio.get_running_loop()):
            await engine.close()
        await clean_up(self.close)

    def close(self, *, hurry: bool = False) -> None:
        """Blocks. An engine on the caller's own loop must have been stopped first.

        With `hurry`, writing to disk is left to the cache's other handles, if it has any.
        """
        if loop_thread.is_current():  # A finalizer, which would wait for its own loop.
            self.closed = True
            return fork.close_soon(self.close)
        with self._lock():
            self.closed = True
            # Each stays listed until it has been told to stop, in case Ctrl-C cuts this short.
            for loop, engine in self._engines.copy().items():
                if loop.is_running() and not engine.has_ended():
                    with contextlib.suppress(RuntimeError):
                        closing = loop_thread.Call(loop, engine.close)
                        closing.start()
                        closing.wait(5.0)
                self._drop_engine(loop)
            tiers, self.tiers = self.tiers, None
            try:
                if tiers is not None:
                    tiers.close(hurry=hurry)
            finally:
                fork.release(self)

    def close_at_exit(self, *, hurry: bool) -> None:
        # The connections of a loop that has stopped would complain if they were collected.
        fork.abandon(self._engines.copy())
        self.close(hurry=hurry)

    def disown(self) -> None:
        fork.abandon((self._engines, self.tiers))
        if self.tiers is not None:
            self.tiers.session.close_logs()  # Their mappings would pin the parent's segments.
        self.tiers, self._engines, self.held = None, {}, {}


def _closed() -> CacheError:
    fork.end_daemon_at_exit()
    return CacheError("This cache has been closed. Open a new one.")
