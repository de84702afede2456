"""Descriptors, mappings and pins.

A *pin* is a shared `flock` on a segment. The lock belongs to the open file, which a mapping keeps
open, so the kernel holds the pin for exactly as long as a view can see the bytes, through forks
and kills, with no count to repair.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
from collections.abc import Callable, Sequence

from aiocache._process import syscalls

Buffer = bytes | bytearray | memoryview

_MAP_FIXED, _MAP_NORESERVE, _MAP_POPULATE = 0x10, 0x4000, 0x8000
_libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
_libc_mmap.restype = ctypes.c_void_p
_libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class File:
    """A descriptor that closes with its last reference.

    Readers take no lock, so an explicit close could give the number to another file while a
    second thread is about to use it.
    """

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "fd"):  # Ctrl-C can strike before `__init__`.
            close(self.fd)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self.fd, count, offset)

    def write(self, offset: int, *parts: Buffer) -> None:
        done = os.pwritev(self.fd, parts, offset)
        if done != sum(map(len, parts)):
            self._finish(offset, parts, done)

    def _finish(self, offset: int, parts: Sequence[Buffer], done: int) -> None:
        """Go on after a short write, which raises its cause if the medium is full."""
        rest = memoryview(b"".join(parts))
        while done < len(rest):
            done += os.pwrite(self.fd, rest[done:], offset + done)

    def write_through(self, offset: int, data: bytes) -> None:
        """Write `data` so that it outlasts a power cut, without syncing the rest of the file."""
        try:
            syscalls.pwritev(self.fd, [data], offset, syscalls.RWF_DSYNC)
        except OSError:
            self.write(offset, data)
            os.fdatasync(self.fd)

    def pin(self) -> bool:
        """False if the file has been dropped, or is being dropped now."""
        return self._flock(fcntl.LOCK_SH) and os.fstat(self.fd).st_nlink > 0

    def seize(self) -> bool:
        """Keep new pins out until `unlock`. False if the file is pinned."""
        return self._flock(fcntl.LOCK_EX)

    def unlock(self) -> None:
        self._flock(fcntl.LOCK_UN)

    def _flock(self, operation: int) -> bool:
        try:
            fcntl.flock(self.fd, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # A file system without locks. Checksums keep the bytes right.
        return True

    def map(self, length: int, *, writable: bool = False) -> mmap.mmap:
        """Map `length` bytes, which may reach past today's end of the file.

        `mmap.mmap` keeps a descriptor per mapping and refuses a length past the end, so the file
        is laid over an anonymous mapping, which then owns and frees the address range.
        """
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        return self._map(0, length, protection, mmap.MAP_SHARED)

    def map_part(self, offset: int, count: int) -> memoryview:
        """For reading all of them at once, so their pages are mapped in one go."""
        skip, flags = offset % mmap.PAGESIZE, mmap.MAP_SHARED | _MAP_POPULATE
        return memoryview(self._map(offset - skip, skip + count, mmap.PROT_READ, flags))[skip:]

    def map_private(self, offset: int, count: int) -> memoryview:
        """Bytes that the caller may write to: a page is copied when it first does."""
        skip = offset % mmap.PAGESIZE
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
        return memoryview(self._map(offset - skip, skip + count, protection, flags))[skip:]

    def _map(self, offset: int, length: int, protection: int, flags: int) -> mmap.mmap:
        area = mmap.mmap(-1, length, mmap.MAP_PRIVATE | _MAP_NORESERVE, protection)
        address = address_of(area)
        if _libc_mmap(address, length, protection, flags | _MAP_FIXED, self.fd, offset) != address:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        return area


def address_of(area: mmap.mmap) -> int:
    py_buffer = (ctypes.c_void_p * 16)()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(area), py_buffer, 0)
    address: int = py_buffer[0] or 0
    ctypes.pythonapi.PyBuffer_Release(py_buffer)
    return address


def memory_file() -> File:
    """A file in RAM with no name to leak: it goes with its last descriptor or mapping."""
    return File(syscalls.memfd_create(b"aiocache"))


@functools.cache
def mappings_keep_pins() -> bool:
    """True on Linux. Where a sandbox's kernel differs, a dropped segment must never be cut."""
    with contextlib.suppress(OSError):
        probe = memory_file()
        holder = File(os.open(f"/proc/self/fd/{probe.fd}", os.O_RDONLY))
        holder._flock(fcntl.LOCK_SH)
        with holder.map(mmap.PAGESIZE):
            del holder
            return not probe.seize()
    return False
