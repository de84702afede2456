"""A local shard, which its owner may change or cut at any instant.

Copying from a mapping is the fastest way to read, but touching a page that is gone kills the
process. So we touch a mapping only while we hold a read lease (`man 2 fcntl`), under which the
kernel makes any writer wait. It is held for one run of samples at a time, never while a user's
code runs. Where there is no lease to be had, `pread` gives the same bytes, and they count only if
the file is unchanged afterwards.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import mmap
import os
import signal
from typing import Any

from aiocache._process import syscalls, views
from aiocache._process.files import File
from aiocache._sizes import MIB
from aiocache.errors import CorruptDataError
from aiocache.fetchers import local, urls

#: Pages that have been passed leave this process's count so many bytes at a time.
_DROP_STEP = 8 * MIB


def file_stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"


class LocalFile:
    def __init__(self, url: str) -> None:
        with local.open_file(url) as opened:
            self._file = File(os.dup(opened.fileno()))
        self._url = url
        self.fd = self._file.fd
        self.pread = functools.partial(os.pread, self.fd)
        status = os.fstat(self.fd)
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self.stamp = file_stamp(status)
        #: Also tells a rewrite that kept the size and time, though a `chmod` changes it too.
        self.version = f"{self.stamp} {status.st_ctime_ns}"

    def __getitem__(self, span: slice) -> bytes:
        """Unchecked."""
        start, count = span.start, span.stop - span.start
        data = self.pread(count, start)
        # One call stops short of 2 GiB.
        while len(data) < count and (more := self.pread(count - len(data), start + len(data))):
            data += more
        return data

    def read(self, start: int, stop: int) -> bytes:
        data = self[start:stop]
        self.check()
        return data

    @functools.cached_property
    def mapping(self) -> mmap.mmap | None:
        """None where the file system has none."""
        with contextlib.suppress(OSError, ValueError):
            return mmap.mmap(self.fd, self.size, prot=mmap.PROT_READ)
        return None

    def mapped_view(self, start: int, count: int) -> memoryview | None:
        """For the user. None if a copy is the better way, or the only one."""
        is_worth_it = count > views.LARGEST_COPY and start + count <= self.size
        return views.mapped(self._file, start, count) if is_worth_it else None

    def view(self, count: int, start: int) -> memoryview:
        """`pread` for the user. A file that has changed is not mapped, as it may have been cut."""
        mapped = self.mapped_view(start, count)
        return mapped if mapped and self.is_unchanged() else views.adopted(self.pread(count, start))

    def is_in_memory(self) -> bool:
        """By a sample. False also where the file system cannot tell, as FUSE cannot."""
        try:
            return bool(syscalls.pread(self.fd, 1, self.size // 2, syscalls.RWF_NOWAIT))
        except OSError:
            return False

    def is_unchanged(self) -> bool:
        status = os.fstat(self.fd)
        return status.st_mtime_ns == self._modified and status.st_size == self.size

    def check(self) -> None:
        if not self.is_unchanged():
            shown = urls.redact(self._url)
            raise CorruptDataError(f"{shown} changed while it was being read. Read it again.")


class LeasedMapping:
    """Entering it gives what to slice the file's bytes from, until it is left."""

    def __init__(self, file: LocalFile) -> None:
        self.file = file
        #: The mapping, while it is entered and has the lease.
        self.mapped: mmap.mmap | None = None
        self._may_map: bool | None = None
        self._dropped = 0

    def __enter__(self) -> Any:
        file = self.file
        if self._may_map is None:
            # A disk serves long reads better than page faults, and its errors are then not fatal.
            self._may_map = file.is_in_memory() and file.mapping is not None
        if self._may_map and _lease(file.fd):
            if file.is_unchanged():
                self.mapped = file.mapping
                return self.mapped
            fcntl.fcntl(file.fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        self._may_map = False
        return file

    def __exit__(self, *_: object) -> None:
        if self.mapped is None:
            self.file.check()
        else:
            self.mapped = None
            try:
                fcntl.fcntl(self.file.fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            except OSError:  # We were stopped for so long that the kernel took it away.
                self.file.check()

    def drop_pages_before(self, offset: int) -> None:
        """The mapping's pages before `offset` stay in the page cache."""
        start, self._dropped = self._dropped, offset // _DROP_STEP * _DROP_STEP
        if start < self._dropped and self.mapped is not None:
            self.mapped.madvise(mmap.MADV_DONTNEED, start, self._dropped - start)


class FileViews:
    """The same for views of the bytes from `start` to `stop`, sliced as from 0, each part once.
    They outlast any lease, which is the risk of those who ask for them."""

    def __init__(self, file: LocalFile, start: int, stop: int) -> None:
        self._file, self._start = file, start
        self._mapped = file.mapped_view(start, stop - start)

    def __getitem__(self, span: slice) -> memoryview:
        return views.adopted(self._file[self._start + span.start : self._start + span.stop])

    def __enter__(self) -> Any:
        return self._mapped or self

    def __exit__(self, *_: object) -> None:
        self._file.check()


def _lease(fd: int) -> bool:
    """Refused for another user's file, and for one that anybody has open for writing."""
    try:
        # A waiting writer signals the holder, by default fatally. Each release resets the choice.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True
