"""The events that take more than one call to `_trace.emit`: a handle, a request, and a wait."""

from __future__ import annotations

import asyncio
import contextvars
import json
import multiprocessing
import os
import re
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aiocache import _trace
from aiocache._core.settings import Settings
from aiocache._sizes import KIB
from aiocache._trace import emit
from aiocache.fetchers import urls
from aiocache.fetchers.base import Body, Changed, NoRanges, NotModified
from aiocache.stores.tiers import Tiers

T = TypeVar("T")

#: Nanoseconds. Shorter calls are look-ups in the page cache, and would only swell the trace.
_NOTICEABLE = 200_000
#: A long body is reported each time that this much more of it has come.
_PROGRESS = 512 * KIB
_LONGEST_URL = 240
#: Most URLs have nothing to hide.
_is_bare = re.compile(rf"https?://[^@?#]{{0,{_LONGEST_URL - 8}}}").fullmatch

#: The request that the current task is making, since a source does not tell its observer.
_request: contextvars.ContextVar[int] = contextvars.ContextVar("request", default=0)


def describe(settings: Settings, tiers: Tiers) -> None:
    http = settings.http
    described = {
        "machine": socket.gethostname(),
        "process": multiprocessing.current_process().name[:100],
        "rank": os.environ.get("RANK", "")[:20],
        "cache": tiers.session.folder.machine_name(),
        "policy": "epoch" if settings.tier_config.epoch else "lru",
        "memory": tiers.memory.budget,
        "shared": 0 if tiers.shared is None else tiers.shared.budget(),
        "disk": 0 if tiers.disk is None else tiers.disk.budget(),
        "concurrency": http.concurrency,
        "per_host": http.per_host,
        "rate": http.rate,
    }
    _trace.emit_text(_trace.CACHE, tiers.trace_id, json.dumps(described, default=float))


def shown(url: str) -> str:
    """Traces get passed around, so they keep less than an error does: no query at all."""
    if (archive := urls.outermost(url)) != url:
        text = url[: len(url) - len(archive)] + shown(archive)
    elif url.startswith(urls.PIPE):
        text = " ".join(word.partition("?")[0] for word in urls.redact(url).split(" "))
    else:
        text = (urls.redact(url) if "@" in url else url).partition("?")[0].partition("#")[0]
    half = _LONGEST_URL // 2
    return text if len(text) <= _LONGEST_URL else f"{text[:half]}...{text[-half:]}"


def begin_request(tiers: Tiers, url: str, key: bytes, is_range: bool) -> int:
    number = _trace.serial()
    _trace.emit_text(_trace.URL, number, url if _is_bare(url) else shown(url))
    emit(_trace.REQUEST, is_range, number, key, tiers.trace_id)
    return number


async def opened(number: int, opening: Awaitable[Body]) -> Body:
    _request.set(number)
    try:
        body = await opening
    except BaseException as error:
        emit(_trace.END, _outcome(error), number)
        raise
    emit(_trace.REPLY, 0, number)
    return _TracedBody(body, number)


def note(kind: int) -> None:
    """An event of the current task's request."""
    emit(kind, 0, _request.get())


async def waiting(step: Awaitable[T]) -> T:
    """The reader is held up until `step` is over."""
    number = _trace.serial()
    emit(_trace.WAIT, _trace.READER, number, b"", threading.get_native_id())
    try:
        return await step
    finally:
        emit(_trace.WAITED, _trace.READER, number)


async def blocked(call: Callable[..., Awaitable[T]], *args: Any) -> T:
    began = time.monotonic_ns()
    try:
        return await call(*args)
    finally:
        if (took := time.monotonic_ns() - began) >= _NOTICEABLE:
            emit(_trace.LOCAL, 0, threading.get_native_id(), b"", took)


def _outcome(error: BaseException) -> int:
    if isinstance(error, asyncio.CancelledError):
        return _trace.CANCELLED
    return _trace.DONE if isinstance(error, NotModified | NoRanges | Changed) else _trace.FAILED


class _TracedBody:
    """What a body says of itself changes only while it is read."""

    __slots__ = (
        "_body",
        "_ended",
        "_number",
        "_unreported",
        "confirmed",
        "reach",
        "size",
        "version",
    )

    def __init__(self, body: Body, number: int) -> None:
        self._body = body
        self._number = number
        self._unreported = 0
        self._ended = False
        self.reach = body.reach
        self.size, self.version, self.confirmed = body.size, body.version, body.confirmed

    async def read(self) -> bytes:
        if _request.get() != self._number:  # Another task opened it.
            _request.set(self._number)
        body = self._body
        try:
            chunk = await body.read()
        except BaseException as error:
            self._end(_outcome(error))
            raise
        finally:
            self.size, self.version, self.confirmed = body.size, body.version, body.confirmed
        self._unreported += len(chunk)
        if not chunk:
            self._end(_trace.DONE)
        elif self._unreported >= _PROGRESS:
            emit(_trace.BYTES, 0, self._number, b"", self._unreported)
            self._unreported = 0
        return chunk

    def _end(self, outcome: int) -> None:
        if not self._ended:
            self._ended = True
            emit(_trace.END, outcome, self._number, b"", self._unreported)

    def close(self) -> None:
        if not self._ended:
            self._end(_trace.DONE)
        self._body.close()
