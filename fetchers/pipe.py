"""`pipe:command`: what a shell command prints. The cache runs one only with `allow_pipe=True`."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import threading
from collections.abc import Callable

from aiocache._process import fork
from aiocache.errors import FetchError
from aiocache.fetchers import urls
from aiocache.fetchers.base import NoRanges, Request, Version, too_large, undeclared_limit
from aiocache.fetchers.options import HttpOptions

#: Commands running at once, per process.
_RUNNING = 32
_STDERR_KEPT = 500


class PipeSource:
    def __init__(self, options: HttpOptions) -> None:
        self._options = options
        self._places = asyncio.Semaphore(min(_RUNNING, options.concurrency or _RUNNING))

    async def open(self, request: Request) -> PipeBody:
        if request.is_range:
            raise NoRanges
        await self._places.acquire()
        try:
            return PipeBody(request.url, self._options, self._places.release)
        except BaseException as error:
            self._places.release()
            if isinstance(error, OSError | ValueError):
                message = f"The command cannot be started: {error}. Correct it"
                raise FetchError(message, url=urls.redact(request.url)) from error
            raise

    async def close(self) -> None:
        """Each body ends its own command."""


class PipeBody:
    size: int | None = None
    version = Version()
    confirmed = True
    reach: int | None = None

    def __init__(self, url: str, options: HttpOptions, on_close: Callable[[], None]) -> None:
        self._shown = urls.redact(url)
        self._options = options
        self._on_close: Callable[[], None] | None = on_close
        self._count = 0
        self._stderr = b""
        self._loop = asyncio.get_running_loop()
        command = url[len(urls.PIPE) :]
        # With plain `sh`, a failure early in a pipeline would pass for success.
        shell = ["/bin/bash", "-o", "pipefail"] if os.path.exists("/bin/bash") else ["/bin/sh"]
        with fork.no_fork():  # A forked child would keep the pipes' writing ends open.
            self._process = subprocess.Popen(
                [*shell, "-c", command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        assert self._process.stdout and self._process.stderr
        self._out, self._err = self._process.stdout.fileno(), self._process.stderr.fileno()
        with contextlib.suppress(OSError):  # Fewer, larger reads, if the user's quota allows.
            fcntl.fcntl(self._out, fcntl.F_SETPIPE_SZ, 1 << 18)
        os.set_blocking(self._out, False)
        os.set_blocking(self._err, False)
        self._loop.add_reader(self._err, self._keep_stderr)

    def _keep_stderr(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if more := os.read(self._err, 1 << 16):
                self._stderr = (self._stderr + more)[-8 * _STDERR_KEPT :]
            else:
                self._loop.remove_reader(self._err)

    async def read(self) -> bytes:
        try:
            async with asyncio.timeout(self._options.stall_timeout):
                chunk = await self._receive()
                while not chunk and self._process.poll() is None:
                    await asyncio.sleep(0.002)
        except TimeoutError:
            raise FetchError(
                f"The command printed nothing for {self._options.stall_timeout:g} s. Check it, or"
                " raise HttpOptions(stall_timeout=...)",
                url=self._shown,
            ) from None
        if not chunk and self._process.returncode:
            self._keep_stderr()
            said = urls.hide_secrets(self._stderr.decode(errors="replace"))
            saying = f", saying {said[-_STDERR_KEPT:]!r}" if said else ""
            raise FetchError(
                f"The command exited with {self._process.returncode}{saying}. Run it to see why",
                url=self._shown,
            )
        self._count += len(chunk)
        if self._count > (limit := undeclared_limit(self._options.max_bytes)):
            raise too_large(self._shown, limit)
        return chunk

    async def _receive(self) -> bytes:
        await asyncio.sleep(0)  # A fast command must not keep the loop to itself.
        while True:
            try:
                return os.read(self._out, 1 << 18)
            except BlockingIOError:
                readable = asyncio.Event()
                self._loop.add_reader(self._out, readable.set)
                try:
                    await readable.wait()
                finally:
                    self._loop.remove_reader(self._out)

    def close(self) -> None:
        if self._on_close is None:
            return
        on_close, self._on_close = self._on_close, None
        process = self._process
        self._loop.remove_reader(self._err)
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=process.wait, daemon=True).start()
        assert process.stdout and process.stderr
        process.stdout.close()
        process.stderr.close()
        on_close()
