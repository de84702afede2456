"""Holding a log's lock, and recovering from whatever the last holder or the disk has left."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from aiocache.stores.ipc.locks import LockTimeout
from aiocache.stores.log import audit, media
from aiocache.stores.log.eviction import Postponed
from aiocache.stores.log.index import Header, IndexDamaged
from aiocache.stores.log.log import Log
from aiocache.stores.log.writer import Writer

T = TypeVar("T")

#: Seconds to wait for a lock before bypassing the tier.
LOCK_WAIT = 2.0


def write(
    log: Log, action: Callable[[Writer], T], timeout: float | None = None, *, patient: bool = False
) -> T:
    """Run `action` under the lock, a second time if it meets a damaged index.

    Raises `LockTimeout` or `OSError`. Any failure but `Postponed` leaves the header busy, so that
    the next writer repairs it exactly as after a kill.
    """
    return hold(log, lambda: change(log, action), timeout, patient=patient)


def hold(
    log: Log, action: Callable[[], T], timeout: float | None = None, *, patient: bool = False
) -> T:
    """Run `action` under the lock, which it may use to `change` the log."""
    wait = LOCK_WAIT if timeout is None else timeout

    if log.mutex.file is not None and not log.medium.durable:
        return log.mutex.run(action, wait, patient=patient)

    def attached() -> T:
        if log.mutex.file is None or (log.medium.durable and log.replaced()):
            log.attach().lock(0, wait)
        return action()

    return log.mutex.run(attached, wait, patient=patient)


def change(log: Log, action: Callable[[Writer], T]) -> T:
    if log.medium.durable:
        log.follow_table()
    try:
        header, busy = log.index.load()
        log.observe(header)
        log.index.mark_busy()
        writer = Writer(log, header)
        if busy:
            audit.repair(writer)
        return _run(writer, action)
    except IndexDamaged:
        pass
    try:
        writer = Writer(log, Header())
        log.rebuilds += bool(media.segment_files(log.medium))
        audit.rebuild(writer)
        return _run(writer, action)
    except IndexDamaged:
        # Locks do nothing on this file system, and another writer is at work as well.
        raise LockTimeout from None


def _run(writer: Writer, action: Callable[[Writer], T]) -> T:
    try:
        result = action(writer)
    except Postponed:
        _finish(writer)
        raise
    _finish(writer)
    return result


def _finish(writer: Writer) -> None:
    writer.commit()
    writer.index.save(writer.header, busy=False)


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


def guarded(log: Log, action: Callable[[], T]) -> T | None:
    """A read from a tier that cannot be read is a miss."""
    try:
        return read(log, action)
    except (OSError, LockTimeout):
        return None
