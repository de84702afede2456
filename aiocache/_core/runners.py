"""Where the steps of an operation run.

Operations are coroutines, written once. Under `LoopRunner` they are awaited as usual. Under
`ThreadRunner` every step blocks in place and none suspends, so `drive` runs the whole coroutine in
the calling thread, and only downloads cross to the loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import queue
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeVar

from aiocache._core import tracing
from aiocache._core.handle import Handle
from aiocache._core.schedule.engine import Engine
from aiocache._process import loop_thread
from aiocache.errors import CacheError

T = TypeVar("T")
Job = Callable[[Engine], Awaitable[T]]
Done = Callable[[asyncio.Task[T]], object]


class Started(Protocol):
    def cancel(self) -> object: ...


class Signal(Protocol):
    def set(self) -> None: ...
    def clear(self) -> None: ...
    def wait(self) -> Any: ...


class Runner(Protocol):
    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        """Call something of ours that may wait for a disk or a lock."""

    async def call_user(self, function: Callable[[], Any]) -> Any: ...

    async def on_loop(self, job: Job[T]) -> T: ...

    def start(self, job: Job[T], done: Done[T]) -> Started:
        """`done` gets the finished task, on the loop."""

    def post(self, action: Callable[[Engine], object]) -> None:
        """Run `action` on the loop, and wait for nothing."""

    def signal(self) -> Signal: ...

    async def wait(self, signal: Signal) -> None: ...


class LoopRunner:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        return await self._handle.engine().io(function, *args)

    async def call_user(self, function: Callable[[], Any]) -> Any:
        is_async = inspect.iscoroutinefunction(function)
        result = function() if is_async else await asyncio.to_thread(function)
        return await result if inspect.isawaitable(result) else result

    async def on_loop(self, job: Job[T]) -> T:
        return await job(self._handle.engine())

    def start(self, job: Job[T], done: Done[T]) -> Started:
        task = asyncio.create_task(self.on_loop(job))
        task.add_done_callback(done)
        return task

    def post(self, action: Callable[[Engine], object]) -> None:
        with contextlib.suppress(CacheError):
            action(self._handle.engine())

    def signal(self) -> Signal:
        return asyncio.Event()

    async def wait(self, signal: Signal) -> None:
        await signal.wait()


class ThreadRunner:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._there = LoopRunner(handle)

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def call_user(self, function: Callable[[], Any]) -> Any:
        return function()

    async def on_loop(self, job: Job[T]) -> T:
        call = loop_thread.Call(self._loop(), lambda: self._there.on_loop(job))
        try:
            call.start()
            call.wait()
        except BaseException:  # Ctrl-C.
            call.cancel()
            raise
        try:
            return call.result()
        except asyncio.CancelledError:
            raise CacheError("This cache was closed during the call. Open a new one.") from None

    def start(self, job: Job[T], done: Done[T]) -> Started:
        call = loop_thread.Call(self._loop(), lambda: self._there.on_loop(job), done)
        call.start()
        return call

    def _loop(self) -> asyncio.AbstractEventLoop:
        if loop_thread.is_current():
            raise RuntimeError(
                "A SyncCache cannot be called from an async hook. Use a Cache there."
            )
        self._handle.attach()
        return loop_thread.loop()

    def post(self, action: Callable[[Engine], object]) -> None:
        loop_thread.loop().call_soon_threadsafe(self._there.post, action)

    def signal(self) -> Signal:
        return _Flag()

    async def wait(self, signal: Signal) -> None:
        signal.wait()


class _TracedRunner:
    """Whatever holds up its caller is a wait."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        return await tracing.blocked(self._runner.blocking, function, *args)

    async def on_loop(self, job: Job[T]) -> T:
        return await tracing.waiting(self._runner.on_loop(job))

    async def wait(self, signal: Signal) -> None:
        await tracing.waiting(self._runner.wait(signal))


def for_caller(kind: Callable[[Handle], Runner], handle: Handle) -> Runner:
    """The runner for work that a user waits for, as against work done ahead of them."""
    return _TracedRunner(kind(handle)) if handle.traced else kind(handle)


class _Flag:
    """An event for one waiter, which the loop can set whatever Ctrl-C has interrupted."""

    def __init__(self) -> None:
        self._sets: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._sets.put(None)

    def clear(self) -> None:
        while not self._sets.empty():
            self._sets.get()

    def wait(self) -> None:
        self._sets.get()


def drive(operation: Coroutine[Any, Any, T]) -> T:
    try:
        operation.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    operation.close()
    raise RuntimeError("An operation suspended under ThreadRunner.")
