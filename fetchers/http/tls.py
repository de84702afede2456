"""TLS contexts, and handshakes that resume a session.

A full handshake costs as much CPU as several downloads, and a worker opens many connections to one
host.
"""

from __future__ import annotations

import asyncio
import functools
import os
import socket
import ssl
import weakref
from typing import ClassVar

_HOSTS_KEPT = 256


class _Resuming(ssl.SSLObject):
    """For aiohttp's connections, since asyncio has no way to pass a session. Each context has a
    subclass of it, with the last connection to each host that made a session, or that session."""

    earlier: ClassVar[dict[str | None, weakref.ref[ssl.SSLObject] | ssl.SSLSession]]
    _has_begun = False

    def do_handshake(self) -> None:
        earlier, host = self.earlier, self.server_hostname
        if not self._has_begun:
            self._has_begun, known = True, earlier.get(host)
            if isinstance(known, weakref.ref):  # TLS 1.3 sends its tickets after the handshake.
                known = None if (link := known()) is None else link.session
            if known is not None and known.has_ticket:
                self.session = earlier[host] = known
        super().do_handshake()
        if not self.session_reused:
            if len(earlier) >= _HOSTS_KEPT:
                earlier.clear()
            earlier[host] = weakref.ref(self)


@functools.lru_cache(8)
def context(authorities: tuple[str, ...] | None) -> ssl.SSLContext:
    """It trusts the system's authorities and those in these files or folders. With None, anyone."""
    # Not a subclass, since truststore may put its own class in this one's place at any time.
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    made.sslobject_class = type("Resuming", (_Resuming,), {"earlier": {}})
    made.set_alpn_protocols(["http/1.1"])
    if authorities is None:
        made.check_hostname, made.verify_mode = False, ssl.CERT_NONE
        return made
    made.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    made.load_default_certs()
    for path in authorities:
        if path != ssl.get_default_verify_paths().cafile:
            made.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
    return made


class Sessions:
    """The latest session with each origin, for direct connections."""

    def __init__(self) -> None:
        self._by_origin: dict[str, ssl.SSLSession] = {}

    async def secure(
        self, link: socket.socket, origin: str, name: str, made: ssl.SSLContext
    ) -> ssl.SSLSocket:
        """A failure closes `link`."""
        try:
            link = secured = made.wrap_socket(
                link,
                do_handshake_on_connect=False,
                server_hostname=name.rstrip("."),
                session=self._by_origin.get(origin),
            )
            await _shake_hands(secured)
        except BaseException:
            link.close()
            raise
        return secured

    def keep(self, link: socket.socket, origin: str) -> None:
        """Call it after a connection's first reply, since TLS 1.3 sends its tickets late."""
        if isinstance(link, ssl.SSLSocket) and link.session_reused is False:
            if len(self._by_origin) >= _HOSTS_KEPT:
                self._by_origin.clear()
            if (session := link.session) is not None:
                self._by_origin[origin] = session


async def _shake_hands(link: ssl.SSLSocket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    while True:
        try:
            return link.do_handshake()
        except ssl.SSLWantReadError:
            watch, unwatch = loop.add_reader, loop.remove_reader
        except ssl.SSLWantWriteError:
            watch, unwatch = loop.add_writer, loop.remove_writer
        ready.clear()
        watch(link.fileno(), ready.set)
        try:
            await ready.wait()
        finally:
            unwatch(link.fileno())
