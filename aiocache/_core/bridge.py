"""The one event loop thread that a process's blocking handles share. It starts on first use."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from aiocache import _fork

T = TypeVar("T")

#: Name look-ups run in these threads, and a dead resolver must not hold up the other hosts.
_RESOLVERS = 32

#: Held while the loop is started, and across a fork. It is taken before `no_fork`.
_lock = threading.RLock()
_loop: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None
_resume: list[threading.Event] = []


def loop() -> asyncio.AbstractEventLoop:
    global _loop, _thread
    if _loop is None:
        with _lock, _fork.no_fork():
            if _loop is None:
                _spare_inherited_heap()
                made = asyncio.SelectorEventLoop()
                made.set_default_executor(_Resolvers(_RESOLVERS, "aiocache-resolver"))
                _fork.abandon(made)
                _thread = threading.Thread(
                    target=_run, args=(made,), name="aiocache-loop", daemon=True
                )
                _thread.start()
                _loop = made
    return _loop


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
    """Downloads allocate enough to set off full collections. In a forked worker each would walk the
    parent's whole heap and copy its pages: 100 ms and 40 MB with torch loaded."""
    if _fork.generation() and multiprocessing.parent_process() is not None:
        gc.freeze()
        young, *older = gc.get_threshold()
        if (
            young
        ):  # Requests in flight outlive the young generations, so looking often gains nothing.
            gc.set_threshold(max(young, 10_000), *older)


def is_current() -> bool:
    return _thread is threading.current_thread()


def _park() -> None:
    """Stop the loop between two callbacks, where it holds no lock that the child would inherit
    locked, such as OpenSSL's."""
    _lock.acquire()
    if _loop is not None and not is_current():
        parked, resume = threading.Event(), threading.Event()
        _resume.append(resume)

        def wait() -> None:
            parked.set()
            resume.wait(5.0)

        _loop.call_soon_threadsafe(wait)
        parked.wait(0.5)


def _unpark() -> None:
    while _resume:
        _resume.pop().set()
    _lock.release()


def _renew() -> None:
    global _lock, _loop, _thread
    _lock, _loop, _thread = threading.RLock(), None, None
    _resume.clear()


os.register_at_fork(before=_park, after_in_parent=_unpark, after_in_child=_renew)
