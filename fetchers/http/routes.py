"""The way to a host: its addresses, which proxy, and which authorities to trust."""

from __future__ import annotations

import asyncio
import functools
import ipaddress
import os
import socket
import ssl
import time
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused
from aiocache.fetchers.http import tls

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
#: Seconds for which a name's addresses are kept, and for how many names.
_ADDRESSES_LAST, _NAMES_KEPT = 60.0, 4096


class Addresses:
    """One look-up serves all who ask meanwhile, and each is given another address first."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], tuple[float, asyncio.Task[list[Any]]]] = {}

    async def of(self, name: str, port: int) -> list[Any]:
        began, asked = self._known.get((name, port), (0.0, None))
        if asked is None or (asked.done() and time.monotonic() - began > _ADDRESSES_LAST):
            if len(self._known) >= _NAMES_KEPT:
                del self._known[next(iter(self._known))]
            asked = asyncio.create_task(self._look_up(name, port))
            asked.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._known[name, port] = time.monotonic(), asked
        places = await asyncio.shield(asked)
        places.append(places.pop(0))
        return [places[-1], *places[:-1]]

    async def _look_up(self, name: str, port: int) -> list[Any]:
        try:
            loop = asyncio.get_running_loop()
            return list(await loop.getaddrinfo(name, port, type=socket.SOCK_STREAM))
        except BaseException:
            self._known.pop((name, port), None)
            raise

    def close(self) -> None:
        for _, asked in list(self._known.values()):
            asked.cancel()


class Routes:
    def __init__(self, verify: bool | str | os.PathLike[str]) -> None:
        self._verify = verify
        self._proxies = urllib.request.getproxies_environment()
        self._loading = asyncio.Lock()
        self.proxy_for = functools.lru_cache(1024)(self._find_proxy)
        self._tls: ssl.SSLContext | None = None

    async def tls(self) -> ssl.SSLContext:
        async with self._loading:
            self._tls = self._tls or await asyncio.to_thread(self._make_tls)
        return self._tls

    def _make_tls(self) -> ssl.SSLContext:
        if not self._verify:
            return tls.context(None)
        named = [path for name in _CA_VARIABLES if os.path.exists(path := os.environ.get(name, ""))]
        named += [] if isinstance(self._verify, bool) else [os.fspath(self._verify)]
        try:
            return tls.context(tuple(dict.fromkeys(named)))
        except OSError as error:
            raise Refused(f"No certificate can be read from {named}. Check them") from error

    def _find_proxy(self, origin: str) -> str | None:
        parts, proxies = urlsplit(origin), self._proxies
        proxy = proxies.get(parts.scheme) or proxies.get("all")
        if not proxy or urllib.request.proxy_bypass_environment(parts.netloc, proxies):  # type: ignore[attr-defined]
            return None
        if any(_in_network(parts.hostname, item) for item in proxies.get("no", "").split(",")):
            return None
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        try:
            if urls.is_http(proxy) and urls.origin(proxy):
                return proxy
        except ValueError:
            pass
        raise Refused(
            f"The proxy {urls.redact(proxy)} is not an HTTP proxy. Change HTTP_PROXY, HTTPS_PROXY"
            " or ALL_PROXY, or add the host to NO_PROXY"
        )


def _in_network(host: str | None, network: str) -> bool:
    try:
        return ipaddress.ip_address(host or "") in ipaddress.ip_network(network.strip(), False)
    except ValueError:
        return False
