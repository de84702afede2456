from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from aiocache import _trace

T = TypeVar("T")


def watch(batches: Iterable[T]) -> Iterator[T]:
    """Iterate over `batches`, and trace how long the loop waits for each.

    Without AIOCACHE_TRACE this is `iter(batches)`.
    """
    return _watched(batches) if _trace.start() else iter(batches)


def _watched(batches: Iterable[T]) -> Iterator[T]:
    number = _wait()  # For a DataLoader, the first wait includes starting its workers.
    try:
        for batch in batches:
            _trace.emit(_trace.WAITED, _trace.LOOP, number)
            number = 0
            yield batch
            number = _wait()
    finally:
        _trace.emit(_trace.WAITED, _trace.LOOP, number)


def _wait() -> int:
    number = _trace.serial()
    _trace.emit(_trace.WAIT, _trace.LOOP, number, b"", threading.get_native_id())
    return number
