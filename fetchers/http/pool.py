"""A loop's connections: making them, keeping idle ones within limits, and watching for stalls."""

from __future__ import annotations

import asyncio
import codecs
import collections
import importlib
import socket
import ssl
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import aiohappyeyeballs

from aiocache._process import fork
from aiocache._process.loop_thread import RESOLVERS
from aiocache.fetchers.http import tls
from aiocache.fetchers.http.connection import Connection, HungUp, Response
from aiocache.fetchers.http.direct import CHUNK, RECORD, DirectConnection, DirectResponse
from aiocache.fetchers.http.host_limits import Host, Limits
from aiocache.fetchers.http.plain import Buffers
from aiocache.fetchers.http.routes import Addresses, Routes

if TYPE_CHECKING:
    from aiocache.fetchers.http.session import SessionConnection

T = TypeVar("T")

#: Seconds for which an unused connection is kept.
_KEEP_ALIVE = 15.0
#: Seconds after which the next of a host's addresses is tried as well.
_NEXT_ADDRESS = 0.25


def load_aiohttp() -> type[SessionConnection]:
    with fork.no_fork():  # A child forked in the middle of an import would wait for it for ever.
        found: type[SessionConnection] = importlib.import_module(
            "aiocache.fetchers.http.session"
        ).SessionConnection
    return found


def preload() -> None:
    load_aiohttp()
    codecs.lookup("idna")


class Pool:
    def __init__(self, limits: Limits, routes: Routes, stall_timeout: float) -> None:
        self._limits = limits
        self._routes = routes
        self._stall_timeout = stall_timeout
        #: Seconds between checks on the connections.
        self._period = min(1.0, stall_timeout / 4)
        self._loop = asyncio.get_running_loop()
        self._addresses = Addresses()
        self._sessions = tls.Sessions()
        self._scratch = memoryview(bytearray(CHUNK + RECORD))
        self.buffers = Buffers()
        self._on_aiohttp: type[SessionConnection] | None = None
        self._loading = asyncio.Lock()
        self.in_use: set[Connection] = set()
        #: The tasks that wait for a server to connect or to reply, and not for anything of ours.
        self._listening: set[object] = set()
        #: Those of them that wait for a name's addresses, and how many wait for each name.
        self._looking_up: set[object] = set()
        self._names: collections.Counter[str] = collections.Counter()
        #: Oldest first: over all hosts, and by origin for each kind.
        self._idle: collections.OrderedDict[Connection, None] = collections.OrderedDict()
        self._idle_direct: dict[str, dict[Connection, None]] = {}
        self._idle_sessions: dict[str, dict[Connection, None]] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    async def get(
        self, host: Host, origin: str, target: str, headers: dict[str, str], *, direct: bool
    ) -> Response:
        if connection := self._take(origin, self._idle_direct if direct else self._idle_sessions):
            try:
                return await self._listen(connection.get(target, headers))
            except HungUp:
                pass
        return await self.get_afresh(host, origin, target, headers, direct=direct)

    async def get_afresh(
        self, host: Host, origin: str, target: str, headers: dict[str, str], *, direct: bool
    ) -> Response:
        await self._make_room(host)
        host.connections += 1
        try:
            with self._limits.handshake():
                made = await (self._connect if direct else self._open_session)(host, origin)
        except BaseException:
            host.connections -= 1
            raise
        self.in_use.add(made)
        self._set_timer()
        response = await self._listen(made.get(target, headers))
        if isinstance(response, DirectResponse):
            self._sessions.keep(response.connection.link, origin)
        return response

    async def _listen(self, step: Awaitable[T]) -> T:
        self._listening.add(task := asyncio.current_task())
        try:
            return await step
        finally:
            self._listening.discard(task)
            del task  # Or an error's traceback would hold the task that holds the error.

    def is_listening(self, task: object) -> bool:
        """With more look-ups than threads for them, a name may not have been asked for yet."""
        is_queued = task in self._looking_up and len(self._names) > RESOLVERS
        return task in self._listening and not is_queued

    async def _look_up(self, name: str, port: int) -> list[Any]:
        self._looking_up.add(asyncio.current_task())
        self._names[name] += 1
        try:
            return await self._addresses.of(name, port)
        finally:
            self._looking_up.discard(asyncio.current_task())
            self._names[name] -= 1
            if not self._names[name]:
                del self._names[name]

    def take_direct(self, origin: str) -> DirectConnection | None:
        return self._take(origin, self._idle_direct)  # type: ignore[return-value]

    def _take(self, origin: str, idle: dict[str, dict[Connection, None]]) -> Connection | None:
        if not (connections := idle.get(origin)):
            return None
        connection = connections.popitem()[0]
        if not connections:
            del idle[origin]
        del self._idle[connection]
        self.in_use.add(connection)
        return connection

    async def _make_room(self, host: Host) -> None:
        if host.connections >= min(host.limit, host.share):
            if spare := next((each for each in self._idle if each.host is host), None):
                self.give_back(spare, False)
        self._close_idle(self._limits.sockets() - self._limits.active)
        if self._closing:  # aiohttp gives up a descriptor only on a later turn.
            await asyncio.wait(self._closing)

    async def _connect(self, host: Host, origin: str) -> Connection:
        parts = urlsplit(origin)
        name, is_tls = parts.hostname or "", parts.scheme == "https"
        context = await self._routes.tls() if is_tls else None
        port = parts.port or (443 if is_tls else 80)
        link = await self._listen(self._dial(origin, name, port, context))
        return DirectConnection(host, origin, self.give_back, link, self._scratch)

    async def _dial(
        self, origin: str, name: str, port: int, context: ssl.SSLContext | None
    ) -> socket.socket:
        async with asyncio.timeout(self._stall_timeout):
            places = await self._look_up(name, port)
            link = await aiohappyeyeballs.start_connection(
                places, happy_eyeballs_delay=_NEXT_ADDRESS
            )
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if context is not None:
                link = await self._sessions.secure(link, origin, name, context)
        return link

    async def _open_session(self, host: Host, origin: str) -> Connection:
        proxy = self._routes.proxy_for(origin)
        context = await self._routes.tls() if proxy or origin.startswith("https:") else None
        async with self._loading:
            self._on_aiohttp = self._on_aiohttp or await asyncio.to_thread(load_aiohttp)
        return self._on_aiohttp(
            host, origin, self.give_back, self._addresses, proxy, context, self._closing
        )

    def give_back(self, connection: Connection, reusable: bool) -> None:
        """Of one that is in use, or to close an idle one."""
        host, origin = connection.host, connection.origin
        idle = self._idle_direct if type(connection) is DirectConnection else self._idle_sessions
        if connection in self.in_use:
            self.in_use.remove(connection)
        else:
            del self._idle[connection], idle[origin][connection]
            if not idle[origin]:
                del idle[origin]
        if not reusable or self._closed or host.connections > host.share:
            host.connections -= 1
            return connection.close()
        connection.since = time.monotonic()
        self._idle[connection] = idle.setdefault(origin, {})[connection] = None
        return None

    def _close_idle(self, keep: int, before: float = float("-inf")) -> None:
        """Close the oldest idle connections down to `keep`, and any unused since `before`."""
        while (oldest := next(iter(self._idle), None)) and (
            len(self._idle) > keep or oldest.since < before
        ):
            self.give_back(oldest, False)

    def _set_timer(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(self._period, self._check)

    def _check(self) -> None:
        self._timer, now = None, time.monotonic()
        self._close_idle(len(self._idle), before=now - _KEEP_ALIVE)
        self._limits.renew_shares()
        self.buffers.trim()
        for connection in list(self._idle):
            if connection.host.connections > connection.host.share:
                self.give_back(connection, False)
        for connection in list(self.in_use):
            connection.check(now, self._stall_timeout)
        if self._idle or self.in_use:
            self._set_timer()

    async def close(self) -> None:
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        self._close_idle(0)
        self._addresses.close()
        if self._closing:
            await asyncio.wait(self._closing)
