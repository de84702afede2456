"""One HTTP exchange: its turn at the gate, its credentials and its redirects."""

from __future__ import annotations

import base64
from typing import NamedTuple, Protocol
from urllib.parse import urljoin

from aiocache.fetchers import urls
from aiocache.fetchers.base import Observer, Refused
from aiocache.fetchers.http import retry
from aiocache.fetchers.http.auth import AuthHook, Proof
from aiocache.fetchers.http.connections import Response, Wire
from aiocache.fetchers.http.host_limits import Gates, Host
from aiocache.fetchers.http.routes import Routes
from aiocache.fetchers.options import HttpOptions

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
#: A new token may itself be replaced before our request arrives with it.
_MOST_RENEWALS = 3


class Reply(NamedTuple):
    """A response, and the turn at its host's gate that it holds until `Client.finish`."""

    response: Response
    host: Host
    slot: int | None
    proof: Proof | None


class Signer(Protocol):
    """A service's own credentials, which take the place of the user's `auth` hook."""

    async def sign(self, url: str, headers: dict[str, str]) -> str:
        """Add to `headers`, and return the URL to send."""

    def follows(self, response: Response) -> bool: ...


class Client:
    def __init__(self, options: HttpOptions, gates: Gates, observer: Observer) -> None:
        self.options = options
        self.observer = observer
        self.gates = gates
        self._routes = Routes(options.verify)
        self._auth = None if options.auth is None else AuthHook(options.auth)
        self._wire = Wire(gates, options.stall_timeout)

    async def get(
        self, url: str, headers: dict[str, str], gate: str = "", signer: Signer | None = None
    ) -> Reply:
        """Follow redirects. Credentials go only to the origin that they were given for.

        Requests to that origin count as those of the host `gate`, if one is named.
        """
        home = origin = _origin(url)
        login = urls.credentials(url)
        for _ in range(_MOST_REDIRECTS + 1):
            sent = headers
            if login is not None or self.options.headers or signer is not None:
                sent = {**self._configured(origin, login if origin == home else None), **headers}
            if origin != home:
                reply = await self._send(url, origin, origin, sent)
            elif self._auth is None or signer is not None:
                reply = await self._send(url, origin, gate or origin, sent, signer=signer)
            else:
                reply = await self._send_with_auth(self._auth, url, origin, gate or origin, sent)
            response = reply.response
            if response.status not in _REDIRECTS or not response.headers.get("Location"):
                return reply
            if signer is not None and origin == home and not signer.follows(response):
                return reply
            self.finish(reply)
            url, origin = _redirected(url, response.headers["Location"])
        raise Refused(f"There were more than {_MOST_REDIRECTS} redirects. Check the URL")

    def _configured(self, origin: str, login: str | None) -> dict[str, str]:
        headers = dict(self.options.headers.get(origin, ())) if self.options.headers else {}
        if login is not None:
            pair = (login if ":" in login else f"{login}:").encode(errors="surrogateescape")
            headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        return headers

    async def _send_with_auth(
        self, auth: AuthHook, url: str, origin: str, gate: str, headers: dict[str, str]
    ) -> Reply:
        reply = await self._send(url, origin, gate, headers, auth)
        for renewals in range(_MOST_RENEWALS):
            status, refused = reply.response.status, reply.proof
            assert refused is not None
            if status not in (401, 403) or (renewals and not auth.is_outdated(refused)):
                break
            self.finish(reply)
            proof = await auth.renew(url, refused)
            if proof.headers == refused.headers:
                raise Refused(retry.advice(status), status)
            reply = await self._send(url, origin, gate, headers, proof=proof)
        return reply

    async def _send(
        self,
        url: str,
        origin: str,
        gate: str,
        headers: dict[str, str],
        auth: AuthHook | None = None,
        proof: Proof | None = None,
        signer: Signer | None = None,
    ) -> Reply:
        routes = self._routes
        proxy = routes.proxy_for(origin)
        if origin.startswith("https:") or proxy:
            self.gates.uses_tls |= origin.startswith("https:")
            if routes.tls is True:
                with self.gates.handshake():
                    await routes.load_tls()
        host = self.gates.host(gate)
        slot = await self.gates.enter(host)
        try:
            if auth is not None:  # Only now, as a token could expire in the queue.
                proof = await auth.ask(url)
            elif signer is not None:
                url = await signer.sign(url, headers)
            self.observer.requested()
            headers = headers if proof is None else {**headers, **proof.headers}
            target = urls.wire_target(url)
            response = await self._wire.get(origin, target, headers, proxy, routes.tls)
        except BaseException:
            self.gates.leave(host, slot)
            raise
        return tuple.__new__(Reply, (response, host, slot, proof))  # Half its constructor's cost.

    def finish(self, reply: Reply) -> None:
        reply.response.release()
        self.gates.leave(reply.host, reply.slot)

    async def close(self) -> None:
        await self._wire.close()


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
