"""Local files, named by a path or a `file://` URL. They are only ever read."""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import stat
from collections.abc import Iterator

from aiofiles.os import wrap

from aiocache.errors import FetchError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Changed, NotModified, Request, Version

_CHUNK = 1 << 20


@contextlib.contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        advice = "Check the path"
        if not url.startswith("/") and "://" not in url:
            advice += " and the working directory; a URL starts with http:// or https://"
        raise NotFoundError(f"There is no such file. {advice}", url=urls.redact(url)) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        message = f"The file cannot be read: {cause}. Check the path and its permissions"
        raise FetchError(message, url=urls.redact(url)) from None


def open_file(url: str) -> io.BufferedReader:
    with _explained(url):
        # Opening a FIFO would wait for a writer, and a device may never end.
        file = io.FileIO(urls.local_path(url), opener=lambda p, f: os.open(p, f | os.O_NONBLOCK))
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise ValueError("it is not a regular file")
        return io.BufferedReader(file)


def read(url: str, start: int = 0, stop: int | None = None) -> bytes:
    with open_file(url) as file, _explained(url):
        if not start and stop is None:
            return file.read()
        start, stop, _ = slice(start, stop).indices(os.fstat(file.fileno()).st_size)
        file.seek(start)
        return file.read(max(0, stop - start))


def size(url: str) -> int:
    with open_file(url) as file:
        return os.fstat(file.fileno()).st_size


class LocalSource:
    async def open(self, request: Request) -> LocalBody:
        opening = asyncio.get_running_loop().run_in_executor(None, LocalBody, request)
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(_close_unwanted)
            raise

    async def close(self) -> None:
        """Nothing is kept open between bodies."""


def _close_unwanted(opened: asyncio.Future[LocalBody]) -> None:
    if not opened.cancelled() and opened.exception() is None:
        opened.result().close()


class LocalBody:
    confirmed = True
    reach: int | None = None

    def __init__(self, request: Request) -> None:
        self._url = request.url
        self._file = open_file(request.url)
        self.version, size = self._look()
        self.size: int | None = size
        self._left = max(
            0, min(size, size if request.stop is None else request.stop) - request.start
        )
        self._file.seek(min(request.start, size))
        try:
            if request.unless is not None and request.unless.etag == self.version.etag:
                raise NotModified
            if request.expect is not None and request.expect.differs(self.version):
                raise Changed
            self._ready = self._read()  # A small file costs one thread hop in all.
        except BaseException:
            self.close()
            raise

    def _look(self) -> tuple[Version, int]:
        status = os.fstat(self._file.fileno())
        return Version(f"{status.st_mtime_ns}-{status.st_size}", ranges=True), status.st_size

    def _read(self) -> bytes:
        with _explained(self._url):
            chunk = self._file.read(min(_CHUNK, self._left))
            version = self._look()[0]
        if version != self.version or (self._left and not chunk):
            raise Changed
        self._left -= len(chunk)
        return chunk

    async def read(self) -> bytes:
        chunk, self._ready = self._ready, b""
        return await wrap(self._read)() if self._left and not chunk else chunk

    def close(self) -> None:
        self._file.raw.close()  # The buffer's own `close` would wait for a read under way.
