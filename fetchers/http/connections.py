"""GET requests on kept-alive connections.

aiohttp makes the connections (DNS, TLS, proxies) and parses the replies. Its `ClientSession` is
left out: cookies, redirects, tracing and a request object for each call are two thirds of its cost
per request, and none of that is used here.
"""

from __future__ import annotations

import asyncio
import ssl

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from yarl import URL

from aiocache.fetchers import urls
from aiocache.fetchers.http.host_limits import Gates
from aiocache.fetchers.http.tls import SharedBuffer, keep_session

#: Seconds for which an unused connection is kept.
_KEEP_ALIVE = 15.0
_BUFFER = 1 << 17
_USUAL = {"User-Agent": "aiocache-loader", "Accept": "*/*", "Accept-Encoding": "identity"}
_NO_TIMEOUT = aiohttp.ClientTimeout(total=None)


class _Line:
    """One connection. `prefix` and `headers` are what every request on it must carry."""

    __slots__ = ("connection", "headers", "origin", "prefix", "protocol", "since", "usual")

    def __init__(self, connection: Connection, request: aiohttp.ClientRequest, origin: str) -> None:
        assert connection.protocol is not None
        self.connection = connection
        self.protocol: ResponseHandler = connection.protocol
        self.origin = origin
        self.prefix = origin if request.proxy is not None and not request.is_ssl() else ""
        self.headers = {"Host": origin.partition("://")[2], **_USUAL}
        if self.prefix and (proof := request.headers.get("Proxy-Authorization")):
            self.headers["Proxy-Authorization"] = proof
        self.usual = _as_text(self.headers)
        self.since = 0.0
        self.protocol.set_response_params(
            read_until_eof=True,
            auto_decompress=False,
            read_bufsize=_BUFFER,
            max_line_size=urls.LONGEST,
            max_field_size=urls.LONGEST,
        )

    def is_reusable(self) -> bool:
        return self.protocol.is_connected() and not self.protocol.should_close

    def close(self) -> None:
        # A TLS goodbye would hold the descriptor until the other side answers.
        self.protocol.abort()
        self.connection.close()


class Response:
    __slots__ = ("_line", "_wire", "content", "content_length", "headers", "status")

    def __init__(
        self,
        wire: Wire,
        line: _Line,
        message: aiohttp.http.RawResponseMessage,
        content: aiohttp.StreamReader,
    ) -> None:
        self._wire = wire
        self._line: _Line | None = line
        self.status = message.code
        self.headers = message.headers
        self.content = content
        length = message.headers.get("Content-Length")
        self.content_length = None if length is None else int(length)

    async def wait(self) -> bytes:
        """More of the body, or `TimeoutError` if it has stalled."""
        line = self._line
        assert line is not None
        self._wire.watch(line, self.content)
        try:
            return await self.content.readany()
        finally:
            del self._wire.awaited[line]

    def release(self) -> None:
        line, self._line = self._line, None
        if line is not None:
            self._wire.put_back(line)


class Wire:
    """Closes idle connections so that no more than `gates.sockets()` are open."""

    def __init__(self, gates: Gates, stall_timeout: float) -> None:
        self._gates = gates
        self._stall_timeout = stall_timeout
        self._loop = asyncio.get_running_loop()
        self._connector = aiohttp.TCPConnector(limit=0, ttl_dns_cache=60)
        self._in_use = 0
        self._buffer = SharedBuffer()
        #: Oldest first, over all hosts and for each.
        self._idle: dict[_Line, None] = {}
        self._idle_by_origin: dict[str, dict[_Line, None]] = {}
        #: Connections that someone waits on, and through what.
        self.awaited: dict[_Line, ResponseHandler | aiohttp.StreamReader] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def get(
        self,
        origin: str,
        target: str,
        headers: dict[str, str],
        proxy: str | None,
        tls: ssl.SSLContext | bool,
    ) -> Response:
        """`target` and `headers` go out as they are, so they must hold no line break."""
        self._in_use += 1
        try:
            if line := self._take_idle(origin):
                try:
                    return await self._exchange(line, target, headers)
                except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                    pass  # The server has closed it just now, which is no failure of this request.
            line = await self._connect(origin, proxy, tls)
            response = await self._exchange(line, target, headers)
            keep_session(line.protocol.transport)
            return response
        except BaseException:
            self._in_use -= 1
            raise

    async def _connect(self, origin: str, proxy: str | None, tls: ssl.SSLContext | bool) -> _Line:
        if self._idle and len(self._idle) > (keep := self._gates.sockets() - self._in_use):
            self._close_idle(keep)
        await asyncio.sleep(0)  # A connection that was closed gives up its descriptor only now.
        request = aiohttp.ClientRequest(
            "GET",
            URL(origin, encoded=True),
            loop=self._loop,
            proxy=None if proxy is None else URL(proxy),
            ssl=tls,
        )
        with self._gates.handshake():
            async with asyncio.timeout(self._stall_timeout):
                connection = await self._connector.connect(request, [], _NO_TIMEOUT)
        self._buffer.give_to(connection.transport)
        return _Line(connection, request, origin)

    async def _exchange(self, line: _Line, target: str, headers: dict[str, str]) -> Response:
        protocol = line.protocol
        lines = _as_text({**line.headers, **headers}) if headers else line.usual
        self.watch(line, protocol)
        try:
            if protocol.transport is None:
                raise aiohttp.ServerDisconnectedError
            head = f"GET {line.prefix}{target} HTTP/1.1\r\n{lines}\r\n"
            protocol.transport.write(head.encode("utf-8", "surrogateescape"))
            message, content = await protocol.read()
            while 100 <= message.code < 200 and message.code != 101:
                message, content = await protocol.read()
            self._gates.quickest = min(self._gates.quickest, self._loop.time() - line.since)
            return Response(self, line, message, content)
        except BaseException as error:
            line.close()
            if isinstance(error, aiohttp.EofStream):
                raise aiohttp.ServerDisconnectedError from None
            raise
        finally:
            del self.awaited[line]

    def _take_idle(self, origin: str) -> _Line | None:
        while lines := self._idle_by_origin.get(origin):
            line = next(reversed(lines))
            self._unlist(line)
            if line.is_reusable():
                return line
            line.close()
        return None

    def put_back(self, line: _Line) -> None:
        self._in_use -= 1
        if not line.is_reusable() or self._connector.closed:
            return line.close()
        line.since = self._loop.time()
        self._idle[line] = self._idle_by_origin.setdefault(line.origin, {})[line] = None
        return self._set_timer()

    def _unlist(self, line: _Line) -> None:
        del self._idle[line]
        lines = self._idle_by_origin[line.origin]
        del lines[line]
        if not lines:
            del self._idle_by_origin[line.origin]

    def _close_idle(self, keep: int, before: float = float("-inf")) -> None:
        """Close the oldest idle connections down to `keep`, and any unused since `before`."""
        while (line := next(iter(self._idle), None)) and (
            len(self._idle) > keep or line.since < before
        ):
            self._unlist(line)
            line.close()

    def watch(self, line: _Line, through: ResponseHandler | aiohttp.StreamReader) -> None:
        """One timer for all waits costs far less than one for each."""
        line.since = self._loop.time()
        self.awaited[line] = through
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(min(1.0, self._stall_timeout / 4), self._look)

    def _look(self) -> None:
        self._timer, now = None, self._loop.time()
        self._close_idle(len(self._idle), before=now - _KEEP_ALIVE)
        for line, through in self.awaited.items():
            if now - line.since > self._stall_timeout:
                through.set_exception(TimeoutError())
            elif not line.protocol.is_connected() and (error := line.protocol.exception()):
                through.set_exception(error)  # aiohttp does not tell a body of a bad chunk.
        if self._idle or self.awaited:
            self._set_timer()

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._close_idle(0)
        await self._connector.close()


def _as_text(headers: dict[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
