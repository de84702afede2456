"""One HTTP exchange: its turn at the host, its credentials and its redirects."""

from __future__ import annotations

import base64
import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol
from urllib.parse import urljoin

from aiocache.fetchers import urls
from aiocache.fetchers.base import FirstRequest, Observer, Refused
from aiocache.fetchers.http import retry
from aiocache.fetchers.http.auth import AuthHook, Proof
from aiocache.fetchers.http.connection import HungUp, Response
from aiocache.fetchers.http.host_limits import Host, Limits
from aiocache.fetchers.http.large_kinds import LargeKinds
from aiocache.fetchers.http.plain import Listener, PlainRequest, SentRequest
from aiocache.fetchers.http.pool import Pool
from aiocache.fetchers.http.routes import Routes
from aiocache.fetchers.options import HttpOptions

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
#: A new token may itself be replaced before our request arrives with it.
_MOST_RENEWALS = 3


class Reply(NamedTuple):
    """A response, and the turn at its host that it holds until `Client.finish`."""

    response: Response
    host: Host
    slot: int | None
    proof: Proof | None
    #: Where redirects led, and the ETag that one of them gave the object, as the Hub's do.
    led_to: str = ""
    label: str = ""


class Signer(Protocol):
    """A service's own credentials, which take the place of the user's `auth` hook."""

    async def sign(self, url: str, headers: dict[str, str]) -> str:
        """Add to `headers`, and return the URL to send."""

    def follows(self, response: Response) -> bool: ...


class Client:
    def __init__(self, options: HttpOptions, limits: Limits, observer: Observer) -> None:
        self.options = options
        self.observer = observer
        self.limits = limits
        self._routes = Routes(options.verify)
        self.auth = None if options.auth is None else AuthHook(options.auth)
        self.pool = Pool(limits, self._routes, options.stall_timeout)
        self.large = LargeKinds()

    def send_plain(
        self,
        host: Host,
        origin: str,
        url: str,
        headers: dict[str, str] | None,
        listener: Listener,
        subject: object,
        signed: object = None,
    ) -> PlainRequest | None:
        """None unless the request can go out at once."""
        try:
            target = urls.wire_target(url)
        except ValueError:
            return None
        if not self.limits.try_enter(host):
            return None
        if (connection := self.pool.take_direct(origin)) is None:
            self.limits.leave(host, None)
            return None
        request = PlainRequest(
            self.limits, self.pool.buffers, host, connection, listener, subject, signed
        )
        listener.sending(request)
        connection.send(target, headers)
        return request

    async def get(
        self,
        url: str,
        headers: dict[str, str],
        first: FirstRequest | None = None,
        limited_as: str = "",
        signer: Signer | None = None,
        via: str = "",
    ) -> Reply:
        """Follow redirects. Credentials go only to the origin that they were given for.

        Requests to that origin count as those of the host `limited_as`, if one is named. `via`
        is where the URL is known to lead.
        """
        home = origin = _origin(url)
        login, label = urls.credentials(url), ""
        if via:
            url, origin = via, _origin(via)
        for _ in range(_MOST_REDIRECTS + 1):
            sent = headers
            if login is not None or self.options.headers or signer is not None:
                sent = {**self.configured(origin, login if origin == home else None), **headers}
            name = limited_as if limited_as and origin == home else origin
            send = functools.partial(self._send, url, origin, self.limits.host(name), sent)
            if origin != home:
                reply = await send(first)
            elif self.auth is None or signer is not None:
                reply = await send(first, signer=signer)
            else:
                reply = await self._send_with_auth(self.auth, url, send, first)
            first = None
            response = reply.response
            if response.status not in _REDIRECTS or not response.headers.get("Location"):
                return reply._replace(led_to=via, label=label) if via else reply
            label = response.headers.get("X-Linked-ETag", label)
            if signer is not None and origin == home and not signer.follows(response):
                return reply._replace(label=label)
            self.finish(reply)
            url, origin = _redirected(url, response.headers["Location"])
            via = url
        raise Refused(f"There were more than {_MOST_REDIRECTS} redirects. Check the URL")

    def configured(self, origin: str, login: str | None = None) -> dict[str, str]:
        headers = dict(self.options.headers.get(origin, ())) if self.options.headers else {}
        if login is not None:
            pair = (login if ":" in login else f"{login}:").encode(errors="surrogateescape")
            headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        return headers

    async def _send_with_auth(
        self,
        auth: AuthHook,
        url: str,
        send: Callable[..., Awaitable[Reply]],
        first: FirstRequest | None,
    ) -> Reply:
        reply = await send(first, auth)
        for renewals in range(_MOST_RENEWALS):
            status, refused = reply.response.status, reply.proof
            assert refused is not None
            if status not in (401, 403) or (renewals and not auth.is_outdated(refused)):
                break
            self.finish(reply)
            proof = await auth.renew(url, refused)
            if proof.headers == refused.headers:
                raise Refused(retry.advice(status), status)
            reply = await send(proof=proof)
        return reply

    async def _send(
        self,
        url: str,
        origin: str,
        host: Host,
        headers: dict[str, str],
        first: FirstRequest | None = None,
        auth: AuthHook | None = None,
        proof: Proof | None = None,
        signer: Signer | None = None,
    ) -> Reply:
        direct = first is not None and self._routes.proxy_for(origin) is None
        self.limits.uses_tls |= origin.startswith("https:")
        sent = first if isinstance(first, SentRequest) else None
        host, slot = (sent.host, None) if sent else (host, await self.limits.enter(host))
        try:
            if sent:
                with contextlib.suppress(HungUp):
                    return Reply(await sent.take().begun(), host, slot, None)
            if auth is not None:  # Only now, as a token could expire in the queue.
                proof = await auth.ask(url)
            elif signer is not None:
                url = await signer.sign(url, headers)
            if not sent:
                self.observer.requested()
            headers = headers if proof is None else {**headers, **proof.headers}
            get = self.pool.get_afresh if sent else self.pool.get
            response = await get(host, origin, urls.wire_target(url), headers, direct=direct)
        except BaseException:
            self.limits.leave(host, slot)
            raise
        return Reply(response, host, slot, proof)

    def finish(self, reply: Reply) -> None:
        reply.response.release()
        self.limits.leave(reply.host, reply.slot)

    async def close(self) -> None:
        await self.pool.close()


def _origin(url: str) -> str:
    try:
        if not url.isascii():
            url.encode(errors="surrogateescape")
        return urls.origin(url)
    except ValueError:  # Its text may quote a password.
        raise Refused(
            "The URL has no valid host and port, or is not valid text. Correct it, writing any"
            " of / ? # in a password as %2F %3F %23"
        ) from None


def _redirected(url: str, location: str) -> tuple[str, str]:
    try:
        target = location if urls.split(location)[0] else urljoin(url, location)
        if urls.is_http(target):
            return target, urls.origin(target)
    except ValueError:
        pass
    raise Refused(f"A redirect leads to {urls.redact(location)}. Only http and https are followed")
