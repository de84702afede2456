"""Signed redirects, kept so that an object's parts, ranges and resumes need not ask for them again.

A *link* is where a URL led. It is followed until it is refused or gives another version than it
first did, so no expiry has to be read from it. It never stands in for the URL's word on which
version is current. It serves requests for the version that it gave, and others only while new.

The machine's processes share links. A link is a secret, so it is stored under a hash of its URL and
credentials, encrypted with them.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import os
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from aiocache._sizes import MIB
from aiocache.fetchers import urls
from aiocache.fetchers.base import FirstRequest, Refused, Request
from aiocache.fetchers.http import retry, versions
from aiocache.fetchers.http.client import Client, Reply, Signer
from aiocache.fetchers.http.plain import SentRequest

#: Seconds for which a link is new.
_NEW = 2.0
#: An object of up to this size that is read whole is not asked for again.
_ASKED_ONCE = 8 * MIB
#: A link is given up after this many failures that may pass.
_FAILURES = 2
_MOST_KEPT, _NONCE = 4096, 16

Send = Callable[[str], Awaitable[Reply]]


class Board(Protocol):
    """What the machine's processes share."""

    def owner(self, url: str) -> str:
        """Tells apart the credentials that the user has given for a URL."""

    def standing(self, url: str) -> tuple[float, int]:
        """How old a word on the object may be, and a number that changes when it is dropped."""

    def read(self, key: bytes) -> bytes | None: ...
    async def write(self, key: bytes, data: bytes) -> None: ...
    def try_claim(self, key: bytes) -> bool: ...
    def release(self, key: bytes) -> None: ...
    async def wait(self, key: bytes) -> None: ...


class Link(NamedTuple):
    made: float
    url: str
    #: The ETag that the redirect gave the object, if any, and the validator that the link gave it.
    label: str
    validator: str
    #: The number in the object's standing when this was asked for, or None if it was not read.
    standing: int | None


class Links:
    def __init__(self, client: Client, board: Board) -> None:
        self.client = client
        self.board = board
        #: By origin, whether the last large object or range from it came by a link.
        self.redirects: dict[str, bool] = {}
        #: The shared tier may be off, or evict them.
        self._own: dict[bytes, Link] = {}

    def leads_away(self, url: str, otherwise: bool = False) -> bool:
        return self.redirects.get(urls.split(url)[0], otherwise) if self.redirects else otherwise

    def known(self, name: bytes) -> list[Link]:
        key = _key_of(name)
        found = [self._own[key]] if key in self._own else []
        if stored := self.board.read(key):
            found.append(Link(*json.loads(_crypt(name, stored[:_NONCE], stored[_NONCE:]))))
        return sorted(found, key=lambda link: -link.made)

    async def keep(self, name: bytes, link: Link) -> None:
        key, nonce = _key_of(name), os.urandom(_NONCE)
        if len(self._own) >= _MOST_KEPT:
            del self._own[next(iter(self._own))]
        self._own[key] = link
        await self.board.write(key, nonce + _crypt(name, nonce, json.dumps(link).encode()))


class Follower:
    """Sends the attempts at one request."""

    def __init__(self, links: Links, request: Request, *, is_likely: bool = False) -> None:
        """`is_likely` says that a redirect is to be expected, until one has been seen or missed."""
        self._links = links
        self._request = request
        self._is_likely = is_likely
        self._link: Link | None = None
        self._failures = collections.Counter[Link]()
        self._began = time.time()

    async def get(
        self,
        url: str,
        headers: dict[str, str],
        first: FirstRequest | None,
        limited_as: str = "",
        signer: Signer | None = None,
        secret: object = None,
    ) -> Reply:
        """`Client.get`. `secret` is what the signer signs with."""
        links, request = self._links, self._request

        def send(via: str) -> Awaitable[Reply]:
            return links.client.get(url, headers, first, limited_as, signer, via)

        def name() -> bytes:
            return ascii((url, links.board.owner(request.url), secret)).encode()

        is_likely = links.leads_away(url, self._is_likely)
        asks_anew = request.is_check or request.unless or isinstance(first, SentRequest)
        if (
            self._link
            and self._failures[self._link] < _FAILURES
            and (reply := await self._follow(self._link, send))
        ):
            return reply
        if asks_anew or not (request.is_range or is_likely):
            return await self._resolve(url, send, name, None)
        standing = None if request.expect else links.board.standing(request.url)
        if reply := await self._follow_known(name(), standing, send):
            return reply
        # Those who want ranges of one object at once wait for one redirect, but only for one.
        if is_likely and request.is_range:
            key = _key_of(name())
            if not links.board.try_claim(key):
                await links.board.wait(key)
            else:
                try:
                    if not self._usable(name(), standing):
                        return await self._resolve(url, send, name, standing)
                finally:
                    links.board.release(key)
            if reply := await self._follow_known(name(), standing, send):
                return reply
        return await self._resolve(url, send, name, standing)

    def _usable(self, name: bytes, standing: tuple[float, int] | None) -> Link | None:
        expect = self._request.expect
        for link in self._links.known(name):
            if standing is None:
                fits = expect is not None and expect.validator in (link.label, link.validator)
            else:
                is_new = link.made >= max(standing[0], self._began - _NEW)
                fits = is_new and link.standing == standing[1]
            if fits and self._failures[link] < _FAILURES:
                return link
        return None

    async def _follow_known(
        self, name: bytes, standing: tuple[float, int] | None, send: Send
    ) -> Reply | None:
        link = self._usable(name, standing)
        return None if link is None else await self._follow(link, send)

    async def _follow(self, link: Link, send: Send) -> Reply | None:
        """None if it is of no more use."""
        self._link = link
        self._failures[link] += 1
        with contextlib.suppress(Refused):
            reply = await send(link.url)
            status = reply.response.status
            if status in (416, *retry.THROTTLING) or _validator(reply) == link.validator:
                self._failures[link] = 0
            if not self._failures[link] or retry.status_may_pass(status):
                return reply._replace(label=link.label)
            self._links.client.finish(reply)
        self._failures[link] = _FAILURES
        return None

    async def _resolve(
        self, url: str, send: Send, name: Callable[[], bytes], standing: tuple[float, int] | None
    ) -> Reply:
        links, made = self._links, time.time()
        reply, self._link = await send(""), None
        if (validator := _validator(reply)) is None:
            return reply
        if ("?" in reply.led_to or (reply.led_to and reply.label)) and (validator or reply.label):
            self._link = Link(made, reply.led_to, reply.label, validator, standing and standing[1])
        length = reply.response.content_length
        if reply.response.status == 206 or length is None or length > _ASKED_ONCE:
            if self._link or links.leads_away(url, self._is_likely):
                links.redirects[urls.split(url)[0]] = self._link is not None
            try:
                if self._link:
                    await links.keep(name(), self._link)
            except BaseException:
                links.client.finish(reply)
                raise
        return reply


def _key_of(name: bytes) -> bytes:
    """In the name space of users' values, which no download is affected by."""
    return hashlib.sha256(b"\0link\0" + name).digest()[:15] + b"\1"


def _validator(reply: Reply) -> str | None:
    """None unless the reply has the object."""
    response = reply.response
    return versions.named(response.headers).validator if response.status in (200, 206) else None


def _crypt(name: bytes, nonce: bytes, data: bytes) -> bytes:
    stream = hashlib.shake_256(nonce + name).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
