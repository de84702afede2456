"""Ways to await work that asyncio lacks."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def each_of(work: Callable[[T], Awaitable[R]], items: Sequence[T], at_once: int) -> list[R]:
    """The results in order. The first failure stops the rest, and is raised as it is."""
    results: dict[int, R] = {}
    waiting = enumerate(items)

    async def lane() -> None:
        for number, item in waiting:
            results[number] = await work(item)

    lanes = [asyncio.create_task(lane()) for _ in range(min(at_once, len(items)))]
    try:
        await asyncio.gather(*lanes)
    finally:
        for task in lanes:
            task.cancel()
        await asyncio.gather(*lanes, return_exceptions=True)
    return [results[number] for number in range(len(items))]


async def clean_up(function: Callable[..., object], *args: Any) -> None:
    """`to_thread` for the end of an `async with`. Cancelling the caller does not stop it.

    The collector ends the blocks of a task left pending, perhaps under the lock that all thread
    pools share. So the pool is only reached from a task, which no factory may start eagerly.
    """
    await asyncio.shield(asyncio.Task(asyncio.to_thread(function, *args)))
