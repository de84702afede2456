"""The one event loop thread that a process's blocking handles share. It starts on first use."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import gc
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from aiocache._process import fork

T = TypeVar("T")

#: Name look-ups run in these threads, and a dead resolver must not hold up the other hosts.
RESOLVERS = 32

_loop: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None


def loop() -> asyncio.AbstractEventLoop:
    global _loop, _thread
    if _loop is None:
        with fork.no_fork():
            if _loop is None:
                _spare_inherited_heap()
                made = asyncio.SelectorEventLoop()
                made.set_default_executor(_Resolvers(RESOLVERS, "aiocache-resolver"))
                fork.abandon(made)
                _thread = threading.Thread(
                    target=_run, args=(made,), name="aiocache-loop", daemon=True
                )
                _thread.start()
                _loop = made
    return _loop


class Call(Generic[T]):
    """A coroutine run on a loop for another thread. Unlike a `concurrent.futures.Future`, it has no
    lock that Ctrl-C in that thread could leave held for the loop to wait on.

    The finished task goes to `done`, on the loop, or else is kept for `result`.
    """

    def __init__(
        self,
        on: asyncio.AbstractEventLoop,
        job: Callable[[], Coroutine[Any, Any, T]],
        done: Callable[[asyncio.Task[T]], object] | None = None,
    ) -> None:
        self._loop = on
        self._job = job
        self._done = done
        self._task: list[asyncio.Task[T]] = []
        self._over = threading.Lock()
        self._over.acquire()

    def start(self) -> None:
        self._loop.call_soon_threadsafe(self._begin)

    def _begin(self) -> None:
        self._task.append(asyncio.create_task(self._job()))
        self._task[0].add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # The caller may have left.
        if self._done is not None:
            self._done(self._task.pop())
        self._over.release()

    def wait(self, timeout: float = -1) -> None:
        self._over.acquire(True, timeout)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        for task in self._task:
            task.cancel()

    def result(self) -> T:
        fork.end_daemon_at_exit()
        return self._task.pop().result()  # Kept, it would make a cycle with its error.


def _run(made: asyncio.AbstractEventLoop) -> None:
    """A hook that calls `sys.exit` stops the loop, though its caller is given the exception."""
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            made.run_forever()


class _Resolvers(concurrent.futures.ThreadPoolExecutor):
    def submit(
        self, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        """Pools refuse work once the main thread has ended, though other threads may go on."""
        with contextlib.suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        done: concurrent.futures.Future[T] = concurrent.futures.Future()
        try:
            done.set_result(function(*args, **kwargs))
        except Exception as error:
            done.set_exception(error)
        return done


def _spare_inherited_heap() -> None:
    """Downloads allocate enough to set off full collections. In a loader's forked worker each would
    walk the parent's whole heap and copy its pages: 100 ms and 40 MB with torch loaded."""
    if fork.generation() and fork.is_loader_worker():
        gc.freeze()
        # Requests in flight outlive the young generations, so looking often gains nothing.
        young, *older = gc.get_threshold()
        if young:
            gc.set_threshold(max(young, 10_000), *older)


def is_current() -> bool:
    return _thread is threading.current_thread()


def _pause() -> Callable[[], None]:
    """Stop the loop between two callbacks, where it holds no lock that a child would inherit
    locked, such as OpenSSL's. Returns what resumes it."""
    paused, resume = queue.SimpleQueue[None](), queue.SimpleQueue[None]()

    def wait() -> None:
        paused.put(None)
        with contextlib.suppress(queue.Empty):
            resume.get(timeout=5.0)

    if _loop is not None and not is_current():
        _loop.call_soon_threadsafe(wait)
        with contextlib.suppress(queue.Empty):
            paused.get(timeout=0.5)
    return lambda: resume.put(None)


def _forget() -> None:
    global _loop, _thread
    _loop = _thread = None


fork.pause_at_fork(_pause)
fork.in_child(_forget)
