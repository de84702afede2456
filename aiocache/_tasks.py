"""Awaiting many things, a bounded number at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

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
