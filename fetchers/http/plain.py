"""The plain case of a request, driven by callbacks: no task, future or coroutine.

It needs an idle direct connection, and a reply of status 200 with a length, no encoding and a body
that fits a buffer. The body is received once, into a reused buffer. Anything else, a failure or a
slow reply included, is handed on as a `FirstRequest` in whatever state it has reached, and the
general path goes on from there without asking again.
"""

from __future__ import annotations

import mmap
import re
from typing import Any, Protocol

import httptools

from aiocache._sizes import KIB, MIB
from aiocache.fetchers.base import FirstRequest
from aiocache.fetchers.http.connection import MOST_HEADERS
from aiocache.fetchers.http.direct import RECORD, DirectConnection, DirectResponse
from aiocache.fetchers.http.host_limits import Host, Limits

LARGEST = MIB
#: Bodies over the first size may have only so many bytes on their way at once.
SMALL, _LARGER_AT_ONCE = 256 * KIB, 32 * MIB
_LONGEST_HEAD = 16 * KIB
_SPARE_BUFFERS = 64
#: A reply that takes this part of `stall_timeout`, or this many seconds, is watched as slow.
_SLOW_PART, _SLOW = 0.25, 1.0

_is_ok = re.compile(rb"HTTP/1\.1 200 ").match
_head_end = re.compile(rb"\r\n\r\n").search
_is_usable = re.compile(rb"[ -~]{0,512}(?<! )\n[ -~]{0,512}(?<! )\n").fullmatch
_UNUSUAL = frozenset({b"content-encoding", b"transfer-encoding", b"x-goog-stored-content-encoding"})


class Listener(Protocol):
    def accepts(self, request: PlainRequest, size: int) -> bool:
        """Whether to receive a body of this size now."""

    def received(self, request: PlainRequest, body: memoryview, version: bytes) -> None:
        """`body` is good until `request.release()`. `version` is an encoded `Version`."""

    def handed_on(self, request: PlainRequest, first: FirstRequest) -> None: ...


class Buffers:
    """The last one given back is taken first, so it is still in the processor's cache. Only pages
    that have been written to take memory."""

    def __init__(self) -> None:
        self._free: list[memoryview] = []
        self.larger = 0

    def take(self) -> memoryview:
        if self._free:
            return self._free.pop()
        return memoryview(mmap.mmap(-1, _LONGEST_HEAD + LARGEST + RECORD))

    def give_back(self, buffer: memoryview) -> None:
        if len(self._free) < _SPARE_BUFFERS:
            self._free.append(buffer)


class PlainRequest:
    """It holds a turn at `host`. `subject` is the listener's, and `signed` the source's."""

    _buffer: memoryview | None = None
    _filled = _start = _end = _larger = 0
    _version = b""
    _keeps_alive = False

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

    def readable(self) -> None:
        connection = self._connection
        try:
            if (buffer := self._buffer) is None:
                buffer = self._buffer = self._buffers.take()
            if not self._end:
                self._filled = connection.receive(buffer, 0, 1)
                if not self._filled:
                    return self.release()
                if not self._read_head(buffer):
                    return self._hand_on()
            if self._filled < self._end:
                self._filled = connection.receive(buffer, self._filled, self._end)
        except (OSError, EOFError) as error:
            return self._hand_on(error)
        if self._filled >= self._end:
            connection.finish(reusable=self._keeps_alive and self._filled == self._end)
            self._limits.served(self._host)
            self._limits.leave(self._host, None)
            self._listener.received(self, buffer[self._start : self._end], self._version)
        return None

    def _read_head(self, buffer: memoryview) -> bool:
        """Whether it is the plain case."""
        found = _head_end(buffer, 0, min(self._filled, _LONGEST_HEAD))
        if found is None or not _is_ok(buffer):
            return False
        sent = _Headers()
        try:
            httptools.HttpResponseParser(sent).feed_data(buffer[: found.end()])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return False
        headers = dict(zip(map(bytes.lower, sent), sent.values(), strict=True))
        version = b"%b\n%b\n" % (headers.get(b"etag", b""), headers.get(b"last-modified", b""))
        size = int(headers.get(b"content-length", -1))
        if not (0 <= size <= LARGEST and _UNUSUAL.isdisjoint(headers) and _is_usable(version)):
            return False
        if len(headers) > MOST_HEADERS:
            return False
        if size > SMALL and self._buffers.larger + size > _LARGER_AT_ONCE:
            return False
        if not self._listener.accepts(self, size):
            return False
        if size > SMALL:
            self._larger = size
            self._buffers.larger += size
        ranges = self._signed is not None or headers.get(b"accept-ranges") == b"bytes"
        self._version = version + b"r" if ranges else version
        self._keeps_alive = headers.get(b"connection", b"keep-alive").lower() == b"keep-alive"
        self._start, self._end = found.end(), found.end() + size
        self._host.note_reply(self._connection.loop.time() - self._connection.since)
        return True

    def check(self, waited: float, stall_timeout: float) -> None:
        if waited > min(_SLOW, _SLOW_PART * stall_timeout):
            self._hand_on()

    def _hand_on(self, ending: Exception | None = None) -> None:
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
            self._buffers.give_back(self._buffer)
            self._buffers.larger -= self._larger
            self._buffer, self._larger = None, 0


class _Headers(dict[bytes, bytes]):
    on_header = dict.setdefault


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
