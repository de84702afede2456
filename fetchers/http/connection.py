"""What the two kinds of connection have in common, and the ways in which they fail.

A `DirectConnection` carries the first request for an object. A `SessionConnection`, on aiohttp,
carries every other: those through a proxy, redirects, retries, parts of large objects and listings.
"""

from __future__ import annotations

import abc
from collections.abc import Callable

from multidict import CIMultiDict

from aiocache.fetchers.http.host_limits import Host

USUAL_HEADERS = {"User-Agent": "aiocache-loader", "Accept": "*/*", "Accept-Encoding": "identity"}
MOST_HEADERS = 128
HUNG_UP = "the server hung up"
NOT_HTTP = "the reply is not valid HTTP"
CUT_SHORT = "the body is cut short"


class Interrupted(Exception):
    """The transfer broke in a way that another attempt may not. Its text holds no secret."""


class TooSlow(Interrupted):
    pass


class HungUp(Interrupted):
    """Before any reply. On a connection that was idle, that is no failure of the request."""


class ProxyFailed(Interrupted):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


#: What a failed request or a broken body may raise.
NETWORK_ERRORS = (Interrupted, OSError)


class Response(abc.ABC):
    status: int
    headers: CIMultiDict[str]
    content_length: int | None

    def is_framed(self) -> bool:
        """Whether the reply itself says where its body ends."""
        chunked = "chunked" in self.headers.get("Transfer-Encoding", "").lower()
        return chunked or self.content_length is not None

    @abc.abstractmethod
    async def read(self) -> bytes:
        """More of the body as it was sent, or b"" at its end. `TimeoutError` if it has stalled."""

    @abc.abstractmethod
    def release(self) -> None:
        """Give the connection back, or close it if the body is unfinished. It may be repeated."""


class Connection(abc.ABC):
    def __init__(
        self, host: Host, origin: str, give_back: Callable[[Connection, bool], None]
    ) -> None:
        """`give_back` is told whether it can take another request."""
        self.host = host
        self.origin = origin
        self.give_back = give_back
        #: When it became idle, or began to wait for the server.
        self.since = 0.0

    @abc.abstractmethod
    async def get(self, target: str, headers: dict[str, str]) -> Response:
        """Both go out as they are, so they must hold no line break. A failure closes it."""

    @abc.abstractmethod
    def check(self, now: float, stall_timeout: float) -> None:
        """Called now and then while it is in use. One timer for all costs far less than one for
        each wait."""

    @abc.abstractmethod
    def close(self) -> None: ...
