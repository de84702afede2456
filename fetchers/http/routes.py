"""The way to a host, as the environment sets it: which proxy, and which authorities to trust."""

from __future__ import annotations

import asyncio
import functools
import ipaddress
import os
import ssl
import urllib.request
from urllib.parse import urlsplit

from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused
from aiocache.fetchers.http import tls

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")


class Routes:
    def __init__(self, verify: bool | str | os.PathLike[str]) -> None:
        self._verify = verify
        self._proxies = urllib.request.getproxies_environment()
        self._loading = asyncio.Lock()
        self.proxy_for = functools.lru_cache(1024)(self._find_proxy)
        #: As aiohttp takes it. True until `load_tls` has run.
        self.tls: ssl.SSLContext | bool = bool(verify)

    async def load_tls(self) -> None:
        async with self._loading:
            if self.tls is True:
                self.tls = await asyncio.to_thread(self._make_tls)

    def _make_tls(self) -> ssl.SSLContext:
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
        raise Refused(f"The proxy {urls.redact(proxy)} is not an HTTP proxy. Use one, or NO_PROXY")


def _in_network(host: str | None, network: str) -> bool:
    try:
        return ipaddress.ip_address(host or "") in ipaddress.ip_network(network.strip(), False)
    except ValueError:
        return False
