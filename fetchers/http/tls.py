"""TLS contexts that resume sessions.

A full handshake costs as much CPU as several downloads, and a worker opens many connections to one
host. asyncio has no way to pass a session, so each connection's `SSLObject` sets its own.
"""

from __future__ import annotations

import asyncio
import functools
import os
import ssl
from typing import Any, ClassVar

_HOSTS_KEPT = 256


class _Resuming(ssl.SSLObject):
    """Each context has a subclass of it, with the sessions that belong to that context."""

    sessions: ClassVar[dict[str | None, ssl.SSLSession]]
    _has_begun = False

    def do_handshake(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            if (session := self.sessions.get(self.server_hostname)) is not None:
                self.session = session
        super().do_handshake()


@functools.lru_cache(8)
def context(authorities: tuple[str, ...]) -> ssl.SSLContext:
    """It trusts the system's authorities and those in these files or folders."""
    # Not a subclass, since truststore may put its own class in this one's place at any time.
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    made.sslobject_class = type("Resuming", (_Resuming,), {"sessions": {}})
    made.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    made.load_default_certs()
    made.set_alpn_protocols(["http/1.1"])
    for path in authorities:
        if path != ssl.get_default_verify_paths().cafile:
            made.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
    return made


class SharedBuffer:
    """asyncio gives each TLS connection 256 KB to receive into, and copies out of it at once. One
    buffer for all of a loop's connections takes less memory, and stays in the processor's cache.

    It goes by private names, and does nothing on a loop that lacks them.
    """

    def __init__(self) -> None:
        self._first: tuple[bytearray, memoryview] | None = None

    def give_to(self, transport: asyncio.Transport | None) -> None:
        layer: Any = getattr(transport, "_ssl_protocol", None)
        if hasattr(layer, "_ssl_buffer") and hasattr(layer, "_ssl_buffer_view"):
            self._first = self._first or (layer._ssl_buffer, layer._ssl_buffer_view)
            layer._ssl_buffer, layer._ssl_buffer_view = self._first


def keep_session(transport: asyncio.Transport | None) -> None:
    """Call it after a connection's first reply, since TLS 1.3 sends its tickets late."""
    link = None if transport is None else transport.get_extra_info("ssl_object")
    if isinstance(link, _Resuming) and not link.session_reused:
        sessions = link.sessions
        if len(sessions) >= _HOSTS_KEPT:
            sessions.clear()
        if (session := link.session) is not None:
            sessions[link.server_hostname] = session
