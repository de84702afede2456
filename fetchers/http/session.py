"""A connection made and read by aiohttp.

Each has a `ClientSession` to itself. aiohttp's own pool keeps any number of idle connections, and
they could use up the process's descriptors or the machine's share of a host.

Importing aiohttp takes as long as a few hundred downloads, so `pool` does that at first need.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from multidict import CIMultiDict
from yarl import URL

from aiocache.fetchers import urls
from aiocache.fetchers.http.connection import (
    CUT_SHORT,
    HUNG_UP,
    NOT_HTTP,
    USUAL_HEADERS,
    Connection,
    HungUp,
    Interrupted,
    ProxyFailed,
    Response,
)
from aiocache.fetchers.http.host_limits import Host
from aiocache.fetchers.http.routes import Addresses

T = TypeVar("T")

_BUFFER = 1 << 17


class SessionConnection(Connection):
    def __init__(
        self,
        host: Host,
        origin: str,
        give_back: Callable[[Connection, bool], None],
        addresses: Addresses,
        proxy: str | None,
        tls: ssl.SSLContext | None,
        closing: set[asyncio.Task[None]],
    ) -> None:
        """`closing` holds the task that closes it, until that is done."""
        super().__init__(host, origin, give_back)
        self._loop = asyncio.get_running_loop()
        self._closing = closing
        self._response: aiohttp.ClientResponse | None = None
        self._wait: asyncio.Timeout | None = None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                resolver=_Resolver(addresses), use_dns_cache=False, ssl=tls or True
            ),
            proxy=proxy,
            headers=USUAL_HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=(_send_once,),
            timeout=aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
            read_bufsize=_BUFFER,
            max_line_size=urls.LONGEST,
            max_field_size=urls.LONGEST,
        )

    async def get(self, target: str, headers: dict[str, str]) -> Response:
        # All as the path, since parsing would drop an empty query.
        url = URL(self.origin, encoded=True).with_path(target, encoded=True)
        self._response = None
        try:
            request = self._session.get(url, headers=headers, allow_redirects=False)
            self._response = await self.watched(request)
        except BaseException:
            self.give_back(self, False)
            raise
        self.host.note_reply(time.monotonic() - self.since)
        return _SessionResponse(self, self._response)

    async def watched(self, step: Awaitable[T]) -> T:
        self.since = time.monotonic()
        try:
            with _own_errors():
                async with asyncio.timeout(None) as self._wait:
                    return await step
        except TimeoutError:
            if self._is_cut():
                raise Interrupted(CUT_SHORT) from None
            raise
        finally:
            self._wait = None

    def _is_cut(self) -> bool:
        """aiohttp hangs up at a bad chunk, and does not tell the body's reader."""
        link = self._response and self._response.connection
        return link is not None and link.closed

    def check(self, now: float, stall_timeout: float) -> None:
        if self._wait is not None and not self._wait.expired():
            if now - self.since > stall_timeout or self._is_cut():
                self._wait.reschedule(self._loop.time())

    def close(self) -> None:
        if self._response is not None:
            # A TLS goodbye would hold the descriptor until the other side answers.
            if (link := self._response.connection) and link.transport:
                link.transport.abort()
            self._response.close()
        self._closing.add(task := self._loop.create_task(self._session.close()))
        task.add_done_callback(self._closing.discard)


class _SessionResponse(Response):
    def __init__(self, connection: SessionConnection, response: aiohttp.ClientResponse) -> None:
        self._connection: SessionConnection | None = connection
        self._response = response
        self.status, self.headers = response.status, CIMultiDict(response.headers)
        self.content_length = response.content_length

    async def read(self) -> bytes:
        assert self._connection is not None
        content = self._response.content
        if content.exception() is None and (chunk := content.read_nowait()):
            return chunk
        return await self._connection.watched(content.readany())

    def release(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.give_back(connection, self._response.content.is_eof())


async def _send_once(request: aiohttp.ClientRequest, send: Any) -> aiohttp.ClientResponse:
    """A session repeats a request after these errors. Our own attempts are the ones counted."""
    try:
        response: aiohttp.ClientResponse = await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
        raise HungUp(HUNG_UP) from None
    return response


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """aiohttp's errors may quote the URL, the proxy's password or the headers."""
    try:
        yield
    except aiohttp.ClientHttpProxyError as error:
        raise ProxyFailed(f"the proxy answered {error.status}", error.status) from None
    except aiohttp.ClientConnectorCertificateError as error:
        raise error.certificate_error from None
    except aiohttp.ClientProxyConnectionError as error:
        raise ProxyFailed(f"the proxy cannot be reached ({error.os_error})") from None
    except aiohttp.ClientConnectorError as error:
        raise error.os_error from None
    except (aiohttp.ClientResponseError, aiohttp.http.HttpProcessingError):
        raise Interrupted(NOT_HTTP) from None
    except (aiohttp.ClientError, ssl.SSLError):
        raise Interrupted(CUT_SHORT) from None


class _Resolver(AbstractResolver):
    def __init__(self, addresses: Addresses) -> None:
        self._addresses = addresses

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        numeric = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(
                hostname=host, host=at[0], port=at[1], family=kind, proto=proto, flags=numeric
            )
            for kind, _, proto, _, at in await self._addresses.of(host, port)
        ]

    async def close(self) -> None:
        pass
