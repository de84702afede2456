"""Holding a log's lock, and recovering from whatever the last holder or the disk has left."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from aiocache.stores import audit, media
from aiocache.stores.eviction import Postponed
from aiocache.stores.index import Header, IndexDamaged
from aiocache.stores.log import Log
from aiocache.stores.writer import Writer

T = TypeVar("T")

#: Seconds to wait for a lock before bypassing the tier.
LOCK_WAIT = 2.0


def write(
    log: Log, action: Callable[[Writer], T], timeout: float = LOCK_WAIT, *, patient: bool = False
) -> T:
    """Run `action` under the lock, a second time if it meets a damaged index.

    Raises `LockTimeout` or `OSError`. Any failure but `Postponed` leaves the header busy, so that
    the next writer repairs it exactly as after a kill.
    """
    log.mutex.acquire(timeout, patient=patient)
    try:
        if log.mutex.file is None or (log.medium.durable and log.replaced(table_too=True)):
            log.attach()
            assert log.mutex.file is not None
            log.mutex.file.lock(0, timeout)
        try:
            header, busy = log.index.load()
            log.observe(header)
            log.index.mark_busy()
            writer = Writer(log, header)
            if busy:
                audit.repair(writer)
            return _run(writer, action)
        except IndexDamaged:
            writer = Writer(log, Header())
            log.rebuilds += bool(media.segment_files(log.medium))
            audit.rebuild(writer)
            return _run(writer, action)
    finally:
        log.mutex.release()


def _run(writer: Writer, action: Callable[[Writer], T]) -> T:
    try:
        result = action(writer)
    except Postponed:
        writer.index.save(writer.header, busy=False)
        raise
    writer.index.save(writer.header, busy=False)
    return result


def read(log: Log, action: Callable[[], T]) -> T:
    """Run a lock-free read. If it saw a torn or damaged index, settle which under the lock."""
    try:
        if log.mutex.file is not None:
            return action()
    except IndexDamaged:
        pass
    return write(log, lambda writer: _checkpoint_then(writer, action))


def _checkpoint_then(writer: Writer, action: Callable[[], T]) -> T:
    writer.index.save(writer.header, busy=True)
    return action()
