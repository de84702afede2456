"""The file objects that `open` gives."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from aiocache._core.keys import Target
from aiocache._core.operations import Operations
from aiocache._core.runners import drive
from aiocache._core.seeking import SeekingReader
from aiocache._sizes import KIB, MIB
from aiocache.fetchers import local
from aiocache.fetchers.urls import redact

BUFFER = 128 * KIB
_LARGEST_READ = 64 * MIB
_ALL = 1 << 62


def _sought(offset: int, whence: int, position: int, size: int | None) -> int:
    if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
        raise ValueError(f"whence={whence!r} is not 0, 1 or 2.")
    if whence == os.SEEK_END and size is None:
        raise io.UnsupportedOperation("The size is not known yet. Call `await file.size()` first.")
    target = offset + (0, position, size or 0)[whence]
    if target < 0:
        raise ValueError(f"Cannot seek to {target}, before the start of the file.")
    return target


class RawFile(io.RawIOBase):
    def __init__(self, reader: SeekingReader, name: str) -> None:
        self.name = name
        self.mode = "rb"
        #: The offset at which the user's latest read of a known size ends.
        self.wanted = 0
        self._reader = reader
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._read(min(len(view), 4 * MIB)) if len(view) else b""
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        self.wanted = _ALL
        try:
            return b"".join(iter(lambda: self._read(_LARGEST_READ), b""))
        finally:
            self.wanted = 0

    def _read(self, count: int) -> bytes:
        data = drive(self._reader.read(self._position, count, self.wanted))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        size = drive(self._reader.size()) if whence == os.SEEK_END else None
        self._position = _sought(offset, whence, self._position, size)
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        if not self.closed:
            self._reader.close()
        super().close()


class File(io.BufferedReader):
    """The buffer would hide how much the user asks for, which is all that should be fetched."""

    def __init__(self, reader: SeekingReader) -> None:
        self._reader = reader
        self._raw = RawFile(reader, redact(reader.url))
        super().__init__(self._raw, BUFFER)
        try:
            drive(self._reader.open())
        except BaseException:
            self.close()
            raise

    def read(self, size: int | None = -1, /) -> bytes:
        if not self._reader.is_settled:
            self._raw.wanted = self.tell() + (size or 0)
        return _read(self, size)

    def readinto(self, buffer: Any, /) -> int:
        self._raw.wanted = self.tell() + memoryview(buffer).nbytes
        return super().readinto(buffer)


_read = io.BufferedReader.read


class AsyncFile:
    """A binary file whose reads are awaited. `seek` and `tell` are plain calls."""

    def __init__(self, reader: SeekingReader, name: str) -> None:
        self.name = name
        self.closed = False
        self._reader = reader
        self._position = 0
        self._buffer, self._buffer_at = b"", 0

    async def read(self, size: int | None = -1) -> bytes:
        return await self._read(size, line=False)

    async def readline(self, size: int | None = -1) -> bytes:
        return await self._read(size, line=True)

    async def _read(self, size: int | None, *, line: bool) -> bytes:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        parts, position = [], self._position
        left = _ALL if size is None or size < 0 else size
        while left:
            at = position - self._buffer_at
            if not 0 <= at < len(self._buffer):
                count = BUFFER if line else max(BUFFER, min(left, _LARGEST_READ))
                data = await self._reader.read(position, count, 0 if line else position + left)
                self._buffer, self._buffer_at, at = data, position, 0
                if not data:
                    break
            end = self._buffer.find(b"\n", at, at + left) + 1 if line else 0
            parts.append(self._buffer[at : end or at + left])
            position += len(parts[-1])
            left = 0 if end else left - len(parts[-1])
        self._position = position
        return b"".join(parts)

    async def size(self) -> int:
        """The object's length. If the source declares none, this waits for the whole download."""
        return await self._reader.size()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = _sought(offset, whence, self._position, self._reader.known_size)
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        if not self.closed:
            self.closed, self._buffer = True, b""
            self._reader.close()


@contextlib.contextmanager
def opened(operations: Operations, target: Target) -> Iterator[BinaryIO]:
    """For blocking operations."""
    if not target.key:
        with local.open_file(target.url) as file:
            yield file
        return
    with File(SeekingReader(operations, target)) as file:
        yield file
