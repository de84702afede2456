"""A few threads for one call. A `ThreadPoolExecutor` would make Ctrl-C, and then the exit, wait for
every download under way."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Collection
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_unordered(work: Callable[[T], R], items: Collection[T], at_once: int) -> list[R]:
    """Raises the first error, once the work that had begun has ended."""
    if len(items) <= 1:
        return list(map(work, items))
    waiting = collections.deque(items)
    results: list[R] = []
    errors: list[BaseException] = []

    def take_turns() -> None:
        with contextlib.suppress(IndexError):
            while not errors:
                item = waiting.popleft()
                try:
                    results.append(work(item))
                except BaseException as error:
                    errors.append(error)

    threads = [
        threading.Thread(target=take_turns, name="aiocache-video", daemon=True)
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
