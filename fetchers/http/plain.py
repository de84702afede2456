"""The plain case of a request, driven by callbacks: no task, future or coroutine.

It needs an idle direct connection, and a 304, or a 200 with a length, no encoding and a body that
fits a buffer. The body is received once, into a reused buffer. Anything else, a failure or a
slow reply included, is handed on as a `FirstRequest` in whatever state it has reached, and the
general path goes on from there without asking again.
"""

from __future__ import annotations

import functools
import mmap
import operator
import re
import time
from collections.abc import Callable
from typing import Any, Protocol

import httptools
from multidict import CIMultiDict

from aiocache._sizes import KIB, MIB
from aiocache.fetchers.base import FirstRequest
from aiocache.fetchers.http import versions
from aiocache.fetchers.http.connection import MOST_HEADERS
from aiocache.fetchers.http.direct import RECORD, DirectConnection, DirectResponse
from aiocache.fetchers.http.host_limits import Host, Limits

LARGEST = MIB
#: Bodies over the first size may have only so many bytes on their way at once.
SMALL, _LARGER_AT_ONCE = 256 * KIB, 32 * MIB
_LONGEST_HEAD = 16 * KIB
#: A reply that takes this part of `stall_timeout`, or this many seconds, is watched as slow.
_SLOW_PART, _SLOW = 0.25, 1.0

_is_ok = re.compile(rb"HTTP/1\.1 200 ").match
_is_not_modified = re.compile(rb"HTTP/1\.1 304 ").match
_head_end = re.compile(rb"\r\n\r\n").search
_is_usable = re.compile(rb"[ -~]{0,512}(?<! )\n[ -~]{0,512}(?<! )\n").fullmatch
_WANTED = b"content-length", b"etag", b"last-modified", b"accept-ranges", b"connection"
_KEEP_ALIVE = b"", b"keep-alive", b"Keep-Alive"
_UNUSUAL = frozenset({b"content-encoding", b"transfer-encoding", b"x-goog-stored-content-encoding"})


class Listener(Protocol):
    def sending(self, request: PlainRequest) -> None: ...

    def accepts(self, request: PlainRequest, size: int) -> bool:
        """Whether to receive a body of this size now."""

    def received(self, request: PlainRequest, body: memoryview, version: bytes) -> None:
        """`body` is good until `request.release()`. `version` is an encoded `Version`."""

    def is_known(self, request: PlainRequest, etag: bytes, modified: bytes) -> bool:
        """Whether a 304 that names these, if any, is about the version that was asked about."""

    def not_modified(self, request: PlainRequest) -> None: ...

    def handed_on(self, request: PlainRequest, first: FirstRequest) -> None: ...


class Buffers:
    """The last one given back is taken first, so it is still in the processor's cache. Only pages
    that have been written to take memory."""

    def __init__(self) -> None:
        self.free: list[memoryview] = []
        self.larger = 0

    @staticmethod
    def new() -> memoryview:
        return memoryview(mmap.mmap(-1, _LONGEST_HEAD + LARGEST + RECORD))

    def trim(self) -> None:
        """Called now and then, it frees those that a burst has left."""
        del self.free[: (len(self.free) + 1) // 2]


class PlainRequest:
    """It holds a turn at `host`. `subject` is the listener's, and `signed` the source's."""

    def __init__(
        self,
        limits: Limits,
        buffers: Buffers,
        host: Host,
        connection: DirectConnection,
        listener: Listener,
        subject: Any,
        signed: object,
    ) -> None:
        connection.receiver = self
        self._limits = limits
        self._buffers = buffers
        self._host = host
        self._connection = connection
        self._listener = listener
        self.subject = subject
        self._signed = signed
        self._buffer: memoryview | None = None
        self._filled = self._start = self._end = self._larger = 0
        self._version, self._keeps_alive = b"", False

    def readable(self) -> None:
        connection = self._connection
        try:
            if (buffer := self._buffer) is None:
                free = self._buffers.free
                buffer = self._buffer = free.pop() if free else Buffers.new()
            if not self._end:
                self._filled = connection.receive(buffer[:SMALL], 0, 1)
                if not self._filled:
                    return self.release()
                if not self._read_head(buffer):
                    return self._hand_on()
            if self._filled < self._end:
                self._filled = connection.receive(buffer, self._filled, self._end)
        except (OSError, EOFError) as error:
            return self._hand_on(error)
        if self._filled >= self._end:
            self._limits.served(self._host, connection.since)
            connection.finish(reusable=self._keeps_alive and self._filled == self._end)
            self._limits.leave(self._host, None)
            if not self._version:
                self.release()
                return self._listener.not_modified(self)
            self._listener.received(self, buffer[self._start : self._end], self._version)
        return None

    def _read_head(self, buffer: memoryview) -> bool:
        """Whether it is the plain case."""
        connection = self._connection
        found = _head_end(buffer, 0, self._filled)
        if found is None or (start := found.end()) > _LONGEST_HEAD:
            return False
        if not ((has_body := _is_ok(buffer)) or _is_not_modified(buffer)):
            return False
        sent, parser = connection.head_parser = connection.head_parser or _new_parser()
        sent.clear()
        try:
            parser.feed_data(buffer[:start])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return False
        if (pick := _picker(tuple(sent))) is None:
            return False
        sent[b""] = b""
        length, etag, modified, ranges, persistence = pick(sent)
        self._keeps_alive = persistence in _KEEP_ALIVE
        if not has_body:
            if not self._listener.is_known(self, etag, modified):
                return False
            self._start = self._end = start
            self._host.note_reply(time.monotonic() - connection.since)
            return True
        if not length:
            return False
        size, version = int(length), b"%b\n%b\n" % (etag, modified)
        if size > LARGEST or not _is_usable(version):
            return False
        if size > SMALL and self._buffers.larger + size > _LARGER_AT_ONCE:
            return False
        if not self._listener.accepts(self, size):
            return False
        if size > SMALL:
            self._larger = size
            self._buffers.larger += size
        parser.feed_data(buffer[start : start + size])  # It only counts them, to be used again.
        has_ranges = ranges == b"bytes" or bool(self._signed)
        if etag:
            self._version = version + b"r" if has_ranges else version
        else:
            pairs = ((n.decode("latin-1"), v.decode("latin-1")) for n, v in sent.items())
            self._version = versions.to_keep(CIMultiDict(pairs), has_ranges).encode()
        self._start, self._end = start, start + size
        self._host.note_reply(time.monotonic() - connection.since)
        return True

    def check(self, waited: float, stall_timeout: float) -> None:
        if waited > min(_SLOW, _SLOW_PART * stall_timeout):
            self._hand_on()

    def _hand_on(self, ending: Exception | None = None) -> None:
        self._connection.head_parser = None
        response = DirectResponse(self._connection)
        if self._buffer is not None and self._filled:
            response.feed(self._buffer[: self._filled])
        if ending is not None:
            response.end(ending)
        self.release()
        self._listener.handed_on(
            self, SentRequest(self._limits, self._host, response, self._signed)
        )

    def cancel(self) -> None:
        """Only before the listener has been told of its end."""
        self._connection.finish(reusable=False)
        self._limits.leave(self._host, None)
        self.release()

    def release(self) -> None:
        if self._buffer is not None:
            self._buffers.free.append(self._buffer)
            self._buffers.larger -= self._larger
            self._buffer, self._larger = None, 0


class _Headers(dict[bytes, bytes]):
    on_header = dict.setdefault


def _new_parser() -> tuple[_Headers, httptools.HttpResponseParser]:
    return (sent := _Headers()), httptools.HttpResponseParser(sent)


@functools.lru_cache(256)
def _picker(sent: tuple[bytes, ...]) -> Callable[[Any], tuple[bytes, ...]] | None:
    """What picks the headers in `_WANTED` as this server writes them, or for one that it lacks, the
    value under b"". None if these headers are not the plain case."""
    names = {name.lower(): name for name in reversed(sent)}
    if len(sent) > MOST_HEADERS or not _UNUSUAL.isdisjoint(names):
        return None
    return operator.itemgetter(*(names.get(name, b"") for name in _WANTED))


class SentRequest(FirstRequest):
    """A first request that is already on its way, with its turn at `host`."""

    def __init__(
        self, limits: Limits, host: Host, response: DirectResponse, signed: object
    ) -> None:
        self._limits = limits
        self._response: DirectResponse | None = response
        self.host = host
        self.signed = signed

    def take(self) -> DirectResponse:
        """The caller must now release it, and leave the host."""
        response, self._response = self._response, None
        assert response is not None
        return response

    def close(self) -> None:
        if self._response is not None:
            self.take().release()
            self._limits.leave(self.host, None)
