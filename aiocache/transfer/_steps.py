"""Each operation is written once, as a generator that yields whenever it must wait.

A blocking call runs it in place. An awaited one runs each stretch in a thread and waits on the
loop, so the loop meets no lock and no disk, and a waiting consumer occupies no thread.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Generator
from typing import Generic, NamedTuple, TypeVar

from aiocache.errors import CacheError
from aiocache.transfer._backend import Backend

T = TypeVar("T")

#: Seconds after which a waiter looks again unprompted: a holder of a lease may have died.
_POLL = 0.25


class Wait(NamedTuple):
    backend: Backend
    version: int
    seconds: float


Steps = Generator[Wait, None, T]


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout={timeout!r} must be seconds, or None to wait for ever.")
        self._at = math.inf if timeout is None else time.monotonic() + timeout

    def wait(self, backend: Backend, version: int) -> Wait | None:
        """None once the time is up."""
        left = self._at - time.monotonic()
        return Wait(backend, version, min(left, _POLL)) if left > 0 else None


def run(steps: Steps[T]) -> T:
    while True:
        try:
            backend, version, seconds = next(steps)
        except StopIteration as done:
            result: T = done.value
            return result
        backend.wait(version, seconds)


async def run_async(steps: Steps[T], undo: Callable[[T], object] = id) -> T:
    """A thread cannot be cancelled, so `undo` gets any result that comes too late."""
    loop, threaded = asyncio.get_running_loop(), _ThreadedSteps(steps, undo)
    try:
        while wait := await loop.run_in_executor(None, threaded.advance):
            await wait.backend.async_wait(wait.version, wait.seconds)
    except asyncio.CancelledError:
        threading.Thread(target=threaded.abandon, name="aiocache-undo").start()
        raise
    return threaded.results[0]


class _ThreadedSteps(Generic[T]):
    def __init__(self, steps: Steps[T], undo: Callable[[T], object]) -> None:
        self._steps = steps
        self._undo = undo
        self._lock = threading.Lock()
        self._abandoned = False
        self.results: list[T] = []

    def advance(self) -> Wait | None:
        with self._lock:
            try:
                return None if self._abandoned else next(self._steps)
            except StopIteration as done:
                self.results.append(done.value)
                return None

    def abandon(self) -> None:
        with self._lock, contextlib.suppress(CacheError):
            self._abandoned = True
            for result in self.results:
                self._undo(result)
