"""A connection that is only a socket, read by callbacks, with httptools to parse its replies.

An asyncio transport would give each TLS connection 256 KB of its own, and copy every byte twice
more on its way.
"""

from __future__ import annotations

import asyncio
import collections
import copy
import socket
import ssl
import time
from collections.abc import Callable
from typing import Protocol

import httptools
from multidict import CIMultiDict

from aiocache._sizes import KIB
from aiocache.fetchers import urls
from aiocache.fetchers.http.connection import (
    CUT_SHORT,
    HUNG_UP,
    MOST_HEADERS,
    NOT_HTTP,
    USUAL_HEADERS,
    Connection,
    HungUp,
    Interrupted,
    Response,
)
from aiocache.fetchers.http.host_limits import Host

#: Bytes of a body that are read at once, and that may wait for their reader.
CHUNK = 256 * KIB
#: The largest TLS record. A read needs room for one, or its rest would wait with no event to come.
RECORD = 16 * KIB
_LONGEST_HEAD = (MOST_HEADERS + 1) * urls.LONGEST
_NOT_NOW = (BlockingIOError, InterruptedError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
#: Seconds until the rest of a request is sent, if the socket did not take all of it.
_RESEND = 0.005


class Receiver(Protocol):
    def readable(self) -> None: ...
    def check(self, waited: float, stall_timeout: float) -> None: ...


class DirectConnection(Connection):
    def __init__(
        self,
        host: Host,
        origin: str,
        give_back: Callable[[Connection, bool], None],
        link: socket.socket,
        scratch: memoryview,
    ) -> None:
        """`scratch` is for bytes that are copied at once, so all of a loop's may share it."""
        super().__init__(host, origin, give_back)
        self.link = link
        self.scratch = scratch
        self.loop = asyncio.get_running_loop()
        self.receiver: Receiver | None = None
        #: Kept here by plain requests, since making one costs more than using it.
        self.head_parser: tuple[dict[bytes, bytes], httptools.HttpResponseParser] | None = None
        self._headers = {"Host": origin.partition("://")[2], **USUAL_HEADERS}
        self._usual = _as_text(self._headers)
        self._is_tls = isinstance(link, ssl.SSLSocket)
        self._sending: asyncio.TimerHandle | None = None
        self._is_reading = False
        self.resume()

    async def get(self, target: str, headers: dict[str, str]) -> Response:
        response = DirectResponse(self)
        self.send(target, headers)
        return await response.begun()

    def send(self, target: str, headers: dict[str, str] | None) -> None:
        lines = _as_text({**self._headers, **headers}) if headers else self._usual
        self.since = time.monotonic()
        self._write(f"GET {target} HTTP/1.1\r\n{lines}\r\n".encode("utf-8", "surrogateescape"))

    def _write(self, data: bytes) -> None:
        self._sending = None
        try:
            sent = self.link.send(data)
        except _NOT_NOW:
            sent = 0
        except OSError:
            return  # The next read meets it too.
        if sent < len(data):
            self._sending = self.loop.call_later(_RESEND, self._write, data[sent:])

    def receive(self, buffer: memoryview, filled: int, enough: int) -> int:
        """Add what has come to the first `filled` bytes, and return how many there are now.

        Raises `OSError`, or `EOFError` once the server has closed, but not while there are bytes.
        """
        before = filled
        try:
            while count := self.link.recv_into(buffer[filled:]):
                filled += count
                if filled >= enough or not self._is_tls:  # TLS gives one record at a time.
                    return filled
        except _NOT_NOW:
            return filled
        except OSError:
            if filled == before:
                raise
        if filled == before:
            raise EOFError
        return filled

    def _readable(self) -> None:
        if self.receiver is not None:
            return self.receiver.readable()
        try:
            if not self.receive(self.scratch, 0, 1):
                return None  # A TLS ticket.
        except (OSError, EOFError):
            pass
        return self.give_back(self, False)

    def pause(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self.loop.remove_reader(self.link.fileno())

    def resume(self) -> None:
        if not self._is_reading:
            self._is_reading = True
            self.loop.add_reader(self.link.fileno(), self._readable)

    def finish(self, *, reusable: bool) -> None:
        self.receiver = None
        self.give_back(self, reusable and self._sending is None)

    def check(self, now: float, stall_timeout: float) -> None:
        if self.receiver is not None:
            self.receiver.check(now - self.since, stall_timeout)

    def close(self) -> None:
        if self._sending is not None:
            self._sending.cancel()
        self.pause()
        self.link.close()


class DirectResponse(Response):
    """Any reply, in whatever state it is when fed. The `on_` methods are the parser's."""

    def __init__(self, connection: DirectConnection) -> None:
        connection.receiver = self
        self.connection = connection
        self.status, self.headers, self.content_length = 0, CIMultiDict(), None
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        self._chunks: collections.deque[bytes] = collections.deque()
        #: Bytes since the last that were content, and content that has not been read.
        self._received = self._buffered = 0
        self._is_whole = self._is_reusable = self._is_released = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    def readable(self) -> None:
        scratch = self.connection.scratch
        try:
            count = self.connection.receive(scratch, 0, len(scratch) - RECORD)
        except (OSError, EOFError) as error:
            return self.end(error)
        return self.feed(scratch[:count]) if count else None

    def feed(self, data: memoryview) -> None:
        assert self._parser is not None
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.end(Interrupted(NOT_HTTP))  # The parser's own text may echo the request.
        if self._received > _LONGEST_HEAD:
            return self.end(Interrupted(NOT_HTTP))
        if self._buffered >= CHUNK and not self._is_whole:
            self.connection.pause()
        return self._wake()

    def on_message_begin(self) -> None:
        if self._is_whole:
            raise ValueError("A second reply to one request.")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Else it is a trailer.
            if len(value) > urls.LONGEST or len(self.headers) >= MOST_HEADERS:
                raise ValueError("The headers are too many or too long.")
            text = value.strip(b" \t").decode("utf-8", "surrogateescape")
            self.headers.add(name.decode("latin-1"), text)

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if 100 <= (status := self._parser.get_status_code()) < 200 and status != 101:
            return self.headers.clear()
        length = self.headers.get("Content-Length")
        self.content_length = None if length is None else int(length)
        self.status, self._is_reusable = status, self._parser.should_keep_alive()
        return self.connection.host.note_reply(time.monotonic() - self.connection.since)

    def on_body(self, chunk: bytes) -> None:
        if chunk:
            self._chunks.append(chunk)
            self._buffered += len(chunk)
            self._received = 0

    def on_message_complete(self) -> None:
        self._is_whole = bool(self.status)

    def end(self, cause: Exception) -> None:
        """Nothing more will come. What has come is still given out."""
        self._is_reusable = False
        self.connection.pause()
        if self._is_whole or self._error is not None:
            pass
        elif isinstance(cause, Interrupted | TimeoutError):
            self._error = cause
        elif not self.status:
            self._error = HungUp(HUNG_UP)
        elif isinstance(cause, EOFError) and not self.is_framed():
            self._is_whole = True
        else:
            self._error = Interrupted(CUT_SHORT)
        self._wake()

    def check(self, waited: float, stall_timeout: float) -> None:
        if self._waiter is not None and waited > stall_timeout:
            self.end(TimeoutError())

    async def begun(self) -> DirectResponse:
        """Wait for the headers. A failure releases it."""
        try:
            while not self.status:
                await self._more()
        except BaseException:
            self.release()
            raise
        return self

    async def read(self) -> bytes:
        if not self._is_whole:
            self.connection.since = time.monotonic()
        while not self._chunks:
            if self._is_whole:
                return b""
            await self._more()
        chunk = self._chunks.popleft() if len(self._chunks) == 1 else b"".join(self._chunks)
        self._chunks.clear()
        self._buffered = 0
        return chunk

    async def _more(self) -> None:
        if self._error is not None:
            raise copy.copy(self._error)  # Its traceback would hold us, and so our caller's blob.
        self.connection.resume()
        self._waiter = self.connection.loop.create_future()
        try:
            await self._waiter
        finally:
            self._waiter = None

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def release(self) -> None:
        if not self._is_released:
            self._is_released, self._parser = True, None  # It and we refer to each other.
            self._error = self._error or Interrupted(CUT_SHORT)
            self.connection.finish(reusable=self._is_whole and self._is_reusable)


def _as_text(headers: dict[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
