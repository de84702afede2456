"""Calls into other people's blocking code, which may take long or never end."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

#: Seconds for which a fork waits for the calls under way.
_PATIENCE = 10.0

_calm = threading.Condition()
_busy: set[int] = set()


def in_thread(function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    """In a thread of its own, so that it holds up neither name look-ups nor the exit."""
    done: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(function(*args))
            except StopIteration:  # A future cannot carry it.
                done.set_exception(RuntimeError("StopIteration"))
            except BaseException as error:
                done.set_exception(error)

    try:
        threading.Thread(target=run, name="aiocache-source", daemon=True).start()
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        run()
    return asyncio.wrap_future(done)


@contextlib.contextmanager
def fork_waits() -> Iterator[None]:
    """A child forked in the middle of another thread's import would wait for it for ever."""
    with _calm:
        _busy.add(me := threading.get_ident())
    try:
        yield
    finally:
        with _calm:
            _busy.discard(me)
            _calm.notify_all()


def _before_fork() -> None:
    _calm.acquire()
    _calm.wait_for(lambda: _busy <= {threading.get_ident()}, _PATIENCE)


def _renew() -> None:
    global _calm
    _calm = threading.Condition()
    _busy.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _calm.release(), after_in_child=_renew
)
