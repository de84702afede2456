"""The runner of a handle that traces: whatever holds up its caller is a wait."""

from __future__ import annotations

import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiocache import _trace
from aiocache._core.handle import Handle
from aiocache._core.runners import Job, Runner, Signal

T = TypeVar("T")

#: Nanoseconds. Shorter calls are look-ups in the page cache, and would only swell the trace.
_NOTICEABLE = 200_000


def for_caller(kind: Callable[[Handle], Runner], handle: Handle) -> Runner:
    """The runner for work that a user waits for, as against work done ahead of them."""
    return TracedRunner(kind(handle)) if handle.traced else kind(handle)


class TracedRunner:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        began = time.monotonic_ns()
        try:
            return await self._runner.blocking(function, *args)
        finally:
            if (took := time.monotonic_ns() - began) >= _NOTICEABLE:
                _trace.emit(_trace.LOCAL, 0, threading.get_native_id(), b"", took)

    async def on_loop(self, job: Job[T]) -> T:
        return await _waiting(self._runner.on_loop(job))

    async def wait(self, signal: Signal) -> None:
        await _waiting(self._runner.wait(signal))


async def _waiting(step: Awaitable[T]) -> T:
    number = _trace.serial()
    _trace.emit(_trace.WAIT, _trace.READER, number, b"", threading.get_native_id())
    try:
        return await step
    finally:
        _trace.emit(_trace.WAITED, _trace.READER, number)
