"""What one `Cache` or `SyncCache` owns in this process, and its life across fork and exit."""

from __future__ import annotations

import _thread
import asyncio
import atexit
import contextlib
import multiprocessing
import multiprocessing.util
import threading

from aiocache import _trace
from aiocache._core import tracing
from aiocache._core.keys import Keys, Target
from aiocache._core.schedule.engine import Engine
from aiocache._core.settings import Settings
from aiocache._process import fork, loop_thread
from aiocache.errors import CacheError
from aiocache.stores.tiers import Tiers

_attached: set[Handle] = set()
_exit_hooked = False


class Handle:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.keys = Keys(settings)
        #: None until first use in this process, and again after `close`.
        self.tiers: Tiers | None = None
        #: By URL, what `batches.hold` has fetched: its target, its version and the result.
        self.held: dict[object, tuple[Target, int, object]] = {}
        self._engines: dict[asyncio.AbstractEventLoop, Engine] = {}
        self._lock = threading.Lock()
        self._lock_owner = fork.generation()
        self.closed = False
        self.traced = _trace.start()

    def attach(self, *, quiet: bool = True) -> Tiers:
        if (tiers := self.tiers) is not None:
            return tiers
        with self._guard():
            if self.closed:
                raise CacheError("This cache has been closed. Open a new one.")
            if self.tiers is None:
                if self.traced:
                    self.tiers = tracing.attach(self.settings, quiet=quiet)
                else:
                    self.tiers = Tiers(self.settings.tier_config, quiet=quiet)
                _attached.add(self)
                _hook_exit()
            return self.tiers

    def _guard(self) -> threading.Lock:
        if self._lock_owner != fork.generation():
            self._lock, self._lock_owner = threading.Lock(), fork.generation()
        return self._lock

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
            kind = tracing.TracedEngine if self.traced else Engine
            engine = self._engines[loop] = kind(self.settings, self.keys, self.attach())
            if not self.closed:
                return engine
            self._drop_engine(loop)  # A `close` in another thread may have missed it.
        raise CacheError("This cache has been closed. Open a new one.")

    def _drop_engine(self, loop: asyncio.AbstractEventLoop) -> None:
        if engine := self._engines.get(loop):
            engine.let_go()
            self._engines.pop(loop, None)

    async def stop_engine(self) -> None:
        self.closed = True
        if engine := self._engines.get(asyncio.get_running_loop()):
            await engine.close()

    def close(self, *, hurry: bool = False) -> None:
        """Blocks. An engine on the caller's own loop must have been stopped first.

        With `hurry`, writing to disk is left to the cache's other handles, if it has any.
        """
        if loop_thread.is_current():  # A finalizer, which would wait for its own loop.
            self.closed = True
            return self.close_soon()
        with self._guard():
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
                _attached.discard(self)

    def close_soon(self) -> None:
        """For a handle whose owner was collected, in a thread that may hold any of our locks."""
        if self.tiers is not None:
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self.close, ())

    def _disown(self) -> None:
        fork.abandon((self._engines, self.tiers))
        if self.tiers is not None:
            self.tiers.session.close_logs()  # Their mappings would pin the parent's segments.
        self.tiers, self._engines, self.held = None, {}, {}


def _close_all(*, hurry: bool = False) -> None:
    if _attached and not loop_thread.is_current():
        _hush_daemons()
        for handle in list(_attached):
            # The connections of a loop that has stopped would complain if they were collected.
            fork.abandon(handle._engines.copy())
            handle.close(hurry=hurry)


def _hush_daemons() -> None:
    """A daemon thread that is still reading at exit should end as silently as any other."""
    report = threading.excepthook

    def hook(args: threading.ExceptHookArgs) -> None:
        if not (args.exc_type is CacheError and args.thread and args.thread.daemon):
            report(args)

    threading.excepthook = hook


def _hook_exit() -> None:
    """A worker started by `multiprocessing` runs these finalizers, though not `atexit`. Its loader
    waits for it to end, so it hurries."""
    global _exit_hooked
    if not _exit_hooked and multiprocessing.parent_process() is not None:
        _exit_hooked = True
        multiprocessing.util.Finalize(None, _close_all, kwargs={"hurry": True}, exitpriority=-100)


def _after_fork() -> None:
    global _exit_hooked
    _exit_hooked = False
    for handle in _attached:
        handle._disown()
    _attached.clear()


atexit.register(_close_all)
fork.in_child(_after_fork)
