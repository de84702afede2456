"""Locks between processes that the kernel frees when their holder dies.

They are open-file-description locks on single bytes. A forked child would keep its parent's locks
alive, so it closes every lock file at once. For the same reason a lock file is never mapped.
"""

from __future__ import annotations

import fcntl
import functools
import operator
import os
import struct
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from aiocache._process import fork
from aiocache._process.syscalls import F_OFD_GETLK, F_OFD_SETLK

T = TypeVar("T")

_FLOCK = struct.Struct("hhqqi4x")
_open_files: set[LockFile] = set()
#: A wait of this many seconds that times out shows a stopped holder.
_LONG_WAIT = 0.2


@functools.cache
def _request(kind: int, byte: int) -> bytes:
    return _FLOCK.pack(kind, 0, byte, 1, 0)


class LockTimeout(Exception):
    """The holder is busy or stopped. Its lock is never stolen."""


class LockFile:
    #: Seconds between two tries for a lock that stays taken.
    longest_pause = 0.001

    def __init__(self, opener: Callable[[], int]) -> None:
        with fork.no_fork():
            self.fd = opener()
            _open_files.add(self)

    def try_lock(self, byte: int, *, shared: bool = False) -> bool:
        return self._set(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, byte)

    def lock(self, byte: int, timeout: float) -> None:
        if self.try_lock(byte):
            return
        deadline, pause = time.monotonic() + timeout, 0.00005
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(pause, left))
            if self.try_lock(byte):
                return
            pause = min(pause * 2, self.longest_pause)
        raise LockTimeout

    def unlock(self, byte: int) -> None:
        self._set(fcntl.F_UNLCK, byte)

    def held_by_others(self, byte: int, count: int = 1) -> bool:
        query = _FLOCK.pack(fcntl.F_WRLCK, 0, byte, count, 0)
        kind: int = _FLOCK.unpack(fcntl.fcntl(self.fd, F_OFD_GETLK, query))[0]
        return kind != fcntl.F_UNLCK

    def _set(self, kind: int, byte: int) -> bool:
        try:
            fcntl.fcntl(self.fd, F_OFD_SETLK, _request(kind, byte))
        except (BlockingIOError, PermissionError):
            return False
        except OSError:
            return self.fd >= 0  # A file system without locks. Checksums keep the bytes right.
        return True

    def close(self) -> None:
        with fork.no_fork():
            fd, self.fd = self.fd, -1
            _open_files.discard(self)
            if fd >= 0:
                os.close(fd)


class Mutex:
    """Excludes both threads and processes.

    After one wait has timed out, `patient=False` callers stop waiting until the lock is seen free
    again, so a stopped holder costs one delay and not one per operation.
    """

    def __init__(self, file: LockFile | None, byte: int = 0) -> None:
        self.file = file
        self._byte = byte
        #: A second file and byte, locked before the first and freed after it.
        self.outer: tuple[LockFile, int] | None = None
        # Never taken twice. It is an RLock only because that knows its owner.
        self._threads = threading.RLock()
        self._is_ours: Callable[[], bool] = operator.attrgetter("_is_owned")(self._threads)
        self._stuck = False

    def run(self, action: Callable[[], T], timeout: float, *, patient: bool = False) -> T:
        """`action()` under the lock, which a Ctrl-C at any instant does not leave held."""
        if self._is_ours():
            raise LockTimeout  # A signal handler has interrupted the holder.
        try:
            try:
                self.acquire(timeout, patient=patient)
                return action()
            finally:
                self.release()
        except BaseException:
            self.release()
            raise

    def acquire(self, timeout: float, *, patient: bool = False) -> None:
        if self._stuck and not patient:
            timeout = min(timeout, 0.001)
        if not self._threads.acquire(True, timeout):
            raise LockTimeout
        try:
            if self.outer is not None:
                self.outer[0].lock(self.outer[1], timeout)
            if self.file is not None:
                self.file.lock(self._byte, timeout)
        except LockTimeout:
            self._stuck |= timeout >= _LONG_WAIT
            self.release()
            raise
        self._stuck = False

    def release(self) -> None:
        if self._is_ours():
            if self.file is not None:
                self.file.unlock(self._byte)
            if self.outer is not None:
                self.outer[0].unlock(self.outer[1])
            self._threads.release()

    def held_by_others(self) -> bool:
        if self.outer is not None and self.outer[0].held_by_others(self.outer[1]):
            return True
        return self.file is not None and self.file.held_by_others(self._byte)


def _close_inherited() -> None:
    for file in list(_open_files):
        file.close()


fork.in_child(_close_inherited)
