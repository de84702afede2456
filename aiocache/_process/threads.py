"""Blocking calls in daemon threads. A `ThreadPoolExecutor` would make Ctrl-C, and then the exit,
wait for calls that may take long or never end."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Collection
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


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


def map_unordered(work: Callable[[T], R], items: Collection[T], at_once: int) -> list[R]:
    """Raises the first error, once the work that had begun has ended."""
    if len(items) <= 1:
        return list(map(work, items))
    waiting = collections.deque(items)
    results: list[R] = []
    errors: list[BaseException] = []

    def run() -> None:
        with contextlib.suppress(IndexError):
            while not errors:
                item = waiting.popleft()
                try:
                    results.append(work(item))
                except BaseException as error:
                    errors.append(error)

    threads = [
        threading.Thread(target=run, name="aiocache-map", daemon=True)
        for _ in range(min(at_once, len(items)))
    ]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        waiting.clear()
    if errors:
        raise errors[0]
    return results
