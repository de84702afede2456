"""Calls into other people's blocking code, which may take long or never end."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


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
