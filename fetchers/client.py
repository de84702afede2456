"""One HTTP exchange: connections, proxies, certificates, credentials and redirects."""

from __future__ import annotations

import asyncio
import base64
import functools
import inspect
import ipaddress
import os
import ssl
import urllib.request
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

import aiohttp
from yarl import URL

from aiocache.fetchers import urls
from aiocache.fetchers.base import Observer
from aiocache.fetchers.gates import KEEP_ALIVE, Gates, Host
from aiocache.fetchers.options import HttpOptions, check_headers

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


class Refused(Exception):
    """We will not make this request, and trying again would not change that."""


class Reply(NamedTuple):
    """A response, and the turn at its host's gate that it holds until `Client.finish`."""

    response: aiohttp.ClientResponse
    host: Host
    slot: int | None


class Client:
    def __init__(self, options: HttpOptions, gates: Gates, observer: Observer) -> None:
        self.options = options
        self.observer = observer
        self.gates = gates
        self._proxies = urllib.request.getproxies_environment()
        self._proxy_for = functools.lru_cache(1024)(self._find_proxy)
        self._tls: ssl.SSLContext | bool | None = None if options.verify else False
        self._preparing = asyncio.Lock()
        self._refreshing = asyncio.Lock()
        self._refreshes = 0
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ttl_dns_cache=60, keepalive_timeout=KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "aiocache-loader", "Accept-Encoding": "identity"},
            auto_decompress=False,
            requote_redirect_url=False,
            read_bufsize=1 << 17,
            max_line_size=urls.LONGEST,
            max_field_size=urls.LONGEST,
        )

    async def get(self, url: str, headers: dict[str, str]) -> Reply:
        """Follow redirects, and ask `auth` again once if its headers are refused."""
        try:
            home = origin = urls.origin(url)
        except ValueError as error:
            raise Refused(f"The URL is not valid: {error}. Correct it") from None
        login = urls.credentials(url)
        refused: tuple[dict[str, str], int, int] | None = None
        for _ in range(_MOST_REDIRECTS + 2):
            sent = {**self._configured(origin, login if origin == home else None), **headers}
            proof, refreshes = {}, self._refreshes
            if self.options.auth is not None and origin == home:
                proof = await self._ask_auth(url, None if refused is None else refused[1])
                if refused is not None and proof == refused[0]:
                    raise Denied(refused[2])
            reply = await self._send(url, origin, {**sent, **proof} if proof else sent)
            status = reply.response.status
            if status in (401, 403) and self.options.auth and origin == home and refused is None:
                refused = proof, refreshes, status
            elif status in _REDIRECTS and (location := reply.response.headers.get("Location")):
                try:
                    url, origin = _redirected(url, location)
                except Refused:
                    self.finish(reply)
                    raise
            else:
                return reply
            self.finish(reply)
        raise Refused(f"There were more than {_MOST_REDIRECTS} redirects. Check the URL")

    def _configured(self, origin: str, login: str | None) -> dict[str, str]:
        headers = dict(self.options.headers.get(origin, ())) if self.options.headers else {}
        if login is not None:
            pair = login if ":" in login else f"{login}:"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        return headers

    async def _ask_auth(self, url: str, refused_at: int | None) -> dict[str, str]:
        if refused_at is not None:
            # Hundreds of requests meet an expired token together. One refresh serves them all.
            async with self._refreshing:
                if refused_at == self._refreshes:
                    headers = await self._call_auth(url, True)
                    self._refreshes += 1
                    return headers
        return await self._call_auth(url, False)

    async def _call_auth(self, url: str, refresh: bool) -> dict[str, str]:
        auth: Any = self.options.auth
        try:
            if inspect.iscoroutinefunction(auth):
                result = auth(url, refresh)
            else:
                result = await asyncio.to_thread(auth, url, refresh)
            headers = await result if inspect.isawaitable(result) else result
            return check_headers(headers or {})
        except Exception as error:
            raise Refused(
                f"The auth hook failed with {type(error).__name__}. Correct it"
            ) from error

    async def _send(self, url: str, origin: str, headers: dict[str, str]) -> Reply:
        proxy = self._proxy_for(origin) if self._proxies else None
        if self._tls is None and origin.startswith("https:"):
            await self._prepare_tls()
        host = self.gates.host(origin)
        slot = await self.gates.enter(host)
        try:
            if not self.gates.may_keep_alive(host):
                headers["Connection"] = "close"
            self.observer.requested()
            async with asyncio.timeout(self.options.stall_timeout):
                response = await self._session.get(
                    URL(origin + urls.wire_target(url), encoded=True),
                    headers=headers,
                    allow_redirects=False,
                    proxy=proxy,
                    ssl=True if self._tls is None else self._tls,
                )
        except BaseException:
            self.gates.leave(host, slot)
            raise
        return Reply(response, host, slot)

    def finish(self, reply: Reply) -> None:
        reply.response.release()
        self.gates.leave(reply.host, reply.slot)

    async def _prepare_tls(self) -> None:
        async with self._preparing:
            if self._tls is None:
                verify = self.options.verify
                named = [os.environ.get(name, "") for name in _CA_VARIABLES]
                extra = [] if isinstance(verify, bool) else [os.fspath(verify)]
                paths = tuple(dict.fromkeys(path for path in named + extra if os.path.exists(path)))
                try:
                    self._tls = await asyncio.to_thread(_tls_context, paths)
                except ssl.SSLError as error:
                    raise Refused(f"No certificate can be read from {paths}. Check them") from error

    def _find_proxy(self, origin: str) -> str | None:
        parts = urlsplit(origin)
        proxy = self._proxies.get(parts.scheme) or self._proxies.get("all")
        if not proxy or urllib.request.proxy_bypass_environment(parts.netloc, self._proxies):  # type: ignore[attr-defined]
            return None
        if any(
            _in_network(parts.hostname, item) for item in self._proxies.get("no", "").split(",")
        ):
            return None
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        if not proxy.startswith(urls.HTTP):
            raise Refused(
                f"The proxy {urls.redact(proxy)} is not an HTTP proxy. Use one, or NO_PROXY"
            )
        return proxy

    async def close(self) -> None:
        await self._session.close()


class Denied(Exception):
    """The server refused the credentials, and the `auth` hook has no others."""

    def __init__(self, status: int) -> None:
        self.status = status


def _redirected(url: str, location: str) -> tuple[str, str]:
    try:
        target = location if urls.split(location)[0] else urljoin(url, location)
        if urls.scheme(target) in ("http", "https"):
            return target, urls.origin(target)
    except ValueError:
        pass
    raise Refused(f"A redirect leads to {urls.redact(location)}. Only http and https are followed")


def _in_network(host: str | None, network: str) -> bool:
    try:
        return ipaddress.ip_address(host or "") in ipaddress.ip_network(
            network.strip(), strict=False
        )
    except ValueError:
        return False


@functools.lru_cache(8)
def _tls_context(paths: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    for path in paths:
        if path != ssl.get_default_verify_paths().cafile:
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
    return context
