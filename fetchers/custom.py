"""Sources that a user has registered."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any

from aiocache._process.threads import in_thread
from aiocache.fetchers import urls
from aiocache.fetchers.base import (
    Body,
    FirstRequest,
    NoRanges,
    Refused,
    Request,
    Version,
    refusal_of,
    too_large,
    undeclared_limit,
)
from aiocache.fetchers.buckets.base import Page
from aiocache.fetchers.http.attempts import Attempts
from aiocache.fetchers.http.body import HttpBody
from aiocache.fetchers.http.client import Client, Reply
from aiocache.fetchers.registry import Hook, registered

#: Blocking calls at once, per scheme and process.
_THREADS = 32
_CHUNK = 1 << 20
_PASSING = (ConnectionError, TimeoutError)
_BYTES = (bytes, bytearray, memoryview)
_END = object()


class CustomSource:
    def __init__(self, scheme: str, client: Client) -> None:
        self._scheme = scheme
        self._client = client
        self._threads = asyncio.Semaphore(_THREADS)
        self._closing: set[asyncio.Task[None]] = set()

    async def open(self, request: Request) -> Body:
        if (read := registered[self._scheme].read) is None:
            return await HttpBody(self._client, request, self._get).opened()
        if request.is_range and not self._client.limits.health.is_probing():
            raise NoRanges
        attempts = Attempts(self._client, request)
        while True:
            attempts.count += 1
            await attempts.begin()
            try:
                body = await self._read(read, request.url)
                attempts.answered()
                return body
            except Refused as refusal:
                if refusal.status is not None:
                    attempts.answered()
                raise attempts.error(str(refusal), refusal.status) from refusal.__cause__
            except _PASSING as error:
                await attempts.after_error(error)

    async def _get(self, url: str, headers: dict[str, str], first: FirstRequest | None) -> Reply:
        found = await self.call(registered[self._scheme].locate, url, passing=_PASSING)
        if not isinstance(found, str) or not urls.is_http(found):
            raise Refused(f"The locate function of {self._scheme}:// must give an http(s) URL")
        return await self._client.get(found, headers, first, f"{self._scheme}://")

    async def _read(self, read: Hook, url: str) -> Body:
        limits = self._client.limits
        host = limits.host(f"{self._scheme}://")
        with contextlib.ExitStack() as stack:
            stack.callback(limits.leave, host, await limits.enter(host))
            self._client.observer.requested()
            content = await self.call(read, url, passing=_PASSING)
            stack.callback(self._close_soon, content)
            limit = undeclared_limit(self._client.options.max_bytes)
            return _Body(self, url, content, limit, stack.pop_all().close)

    async def call(
        self, function: Any, *args: Any, passing: tuple[type[Exception], ...] = ()
    ) -> Any:
        try:
            if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
                result = function(*args)
            else:
                async with self._threads:
                    result = await in_thread(function, *args)
            return await result if inspect.isawaitable(result) else result
        except passing:
            raise
        except FileNotFoundError:
            raise Refused("There is no such object. Check the URL", 404) from None
        except Exception as error:
            said = urls.hide_secrets(str(error))
            cause = error if said == " ".join(str(error).split()) else None
            raise Refused(
                f"The source of {self._scheme}:// raised {type(error).__name__}: {said[:400]}."
                " Check it"
            ) from cause

    async def pages(self, root: str, prefix: str, deep: bool) -> AsyncIterator[Page]:
        if (list_prefix := registered[self._scheme].list_prefix) is None:
            raise Refused(f"{root} cannot be listed. Register it with list_prefix=")
        given = await self.call(list_prefix, root + prefix)
        found = await self.call(_collect if isinstance(given, AsyncIterable) else list, given)
        if not all(isinstance(url, str) and url.startswith(root) for url in found):
            raise Refused(f"The list_prefix function must give whole URLs, which start {root}")
        keys = [url[len(root) :] for url in found if url.startswith(root + prefix)]
        ends = {key[: end + 1] for key in keys if (end := key.find("/", len(prefix))) >= 0}
        yield Page(keys, sorted(ends), "")

    def _close_soon(self, content: Any) -> None:
        async def close(how: Any) -> None:
            with contextlib.suppress(Refused):
                await self.call(how)

        if how := getattr(content, "aclose", None) or getattr(content, "close", None):
            self._closing.add(task := asyncio.create_task(close(how)))
            task.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing, timeout=1.0)


class _Body:
    version = Version()
    confirmed = True
    reach: int | None = None

    def __init__(
        self, source: CustomSource, url: str, content: Any, limit: int, close: Callable[[], None]
    ) -> None:
        self.size = memoryview(content).nbytes if isinstance(content, _BYTES) else None
        self._source = source
        self._url = url
        self._content = content
        self._limit = limit
        self._close = close
        self._pieces: Any = None
        self._rest = memoryview(b"")
        self._count = 0

    async def read(self) -> bytes:
        while not self._rest:
            try:
                if (piece := await self._next()) is _END:
                    return b""
                self._rest = memoryview(_as_bytes(piece))
            except Refused as refusal:
                raise refusal_of(self._url, refusal) from refusal.__cause__
            self._count += len(self._rest)
            if self._count > self._limit:
                raise too_large(urls.redact(self._url), self._limit)
        chunk, self._rest = self._rest[:_CHUNK], self._rest[_CHUNK:]
        return bytes(chunk)

    async def _next(self) -> Any:
        content, call = self._content, self._source.call
        if hasattr(content, "read"):
            piece = await call(content.read, _CHUNK)
            return _END if piece == b"" else piece
        if isinstance(content, AsyncIterable):
            self._pieces = self._pieces or aiter(content)
            return await call(_next_async, self._pieces)
        if isinstance(content, Iterable) and not isinstance(content, (*_BYTES, str)):
            self._pieces = self._pieces or await call(iter, content)
            return await call(next, self._pieces, _END)
        self._content = _END
        return content

    def close(self) -> None:
        self._close()


def _as_bytes(piece: object) -> bytes:
    if not isinstance(piece, _BYTES):
        raise Refused(
            f"The read function gave {type(piece).__name__}. It must give bytes, a binary file or"
            " an iterable of bytes"
        )
    return bytes(piece)


async def _next_async(pieces: AsyncIterator[Any]) -> Any:
    return await anext(pieces, _END)


async def _collect(given: AsyncIterable[Any]) -> list[Any]:
    return [each async for each in given]
