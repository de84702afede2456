"""An HTTP body that outlasts its connections.

When a transfer breaks, the rest is asked for with `Range` and `If-Range`. Where that cannot be done
(no strong validator, an encoded body, a server that ignores or refuses `Range`) the body is read
again from its start, and its first bytes are compared, by hash, with those already handed out. If
the version or those bytes differ, `Changed` is raised, so bytes of two versions never join.
"""

from __future__ import annotations

import re

from xxhash import xxh3_128

from aiocache.errors import FetchError
from aiocache.fetchers import urls
from aiocache.fetchers.base import (
    PARALLEL_FROM,
    Changed,
    NoRanges,
    NotModified,
    Refused,
    Request,
    Version,
    too_large,
    undeclared_limit,
)
from aiocache.fetchers.http import retry, versions
from aiocache.fetchers.http.attempts import Attempts, Get
from aiocache.fetchers.http.client import Client, Reply
from aiocache.fetchers.http.connection import (
    CUT_SHORT,
    NETWORK_ERRORS,
    Interrupted,
    Response,
    TooSlow,
)
from aiocache.fetchers.http.host_limits import Host
from aiocache.fetchers.http.large_kinds import HEAD
from aiocache.fetchers.http.links import Board, Follower, Links
from aiocache.fetchers.http.plain import Listener, PlainRequest, SentRequest
from aiocache.fetchers.http.transfer import Transfer, encoding_of

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d{1,19})-(\d{1,19})|\*)/(\d{1,19})")
#: What servers that do not know `Range` answer to it.
_RANGE_REFUSED = (400, 405, 406, 501)
#: A transfer that got this much further before it broke earns its retries anew.
_PROGRESS = 4096
_UNKNOWN = Version()


class HttpSource:
    def __init__(self, client: Client, board: Board) -> None:
        self.client = client
        self.links = Links(client, board)

    async def open(self, request: Request) -> HttpBody:
        return await HttpBody(self.client, request, Follower(self.links, request).get).opened()

    def send_plain(
        self, url: str, host: Host, listener: Listener, subject: object, conditions: dict[str, str]
    ) -> PlainRequest | None:
        if self.client.options.auth is not None or "@" in url:
            return None
        if self.client.large and self.client.large.has(url):
            return None
        if self.links.redirects and self.links.leads_away(url):
            return None
        origin, headers = host.name, conditions
        if self.client.options.headers:
            headers = self.client.configured(origin) | conditions
        return self.client.send_plain(host, origin, url, headers, listener, subject)

    async def close(self) -> None:
        await self.client.close()


class HttpBody:
    _transfer: Transfer

    def __init__(
        self,
        client: Client,
        request: Request,
        get: Get,
        *,
        ranges: bool = False,
        max_bytes: int | None = None,
    ) -> None:
        """`ranges` says that they are served, if unannounced."""
        self.size: int | None = None
        self.version = request.expect or _UNKNOWN
        self.confirmed = True
        self.reach: int | None = None
        if request.first and not (request.is_range or isinstance(request.first, SentRequest)):
            self.reach = HEAD if client.large.has(request.url) else None
        self._client = client
        self._request = request
        self._get = get
        self._ranges = ranges
        self._max_bytes = max_bytes or client.options.max_bytes
        self._attempts = Attempts(client, request)
        self._known = request.expect is not None
        self._unless = request.unless
        if request.is_range and not (request.unless and request.unless.validator):
            self._unless = None  # A 304 would join a cached range to others, on a weak word.
        self._joinable = True
        self._position = self._position_at_failure = request.start
        self._handed_out = self._skipped = xxh3_128()
        #: Bytes of the current response that have been handed out before.
        self._skip = 0
        #: Whether the current response ends at `reach`.
        self._is_bounded = False
        self._reply: Reply | None = None
        self._done = False

    async def opened(self) -> HttpBody:
        try:
            await self.connect()
        except BaseException:
            self.close()
            raise
        return self

    async def connect(self) -> None:
        """Get a response that goes on from the current position."""
        while True:
            self._attempts.count += 1
            joins = self._joinable and self.version.validator
            start = self._position if joins else self._request.start
            first = self._request.first if self._attempts.count == 1 else None
            try:
                headers = self._conditions(start)
                reply = await self._attempts.send(self._get, headers, first)
                self._reply, status = reply, reply.response.status
                if self.reach and not self._known and not self._is_head(reply.response):
                    self.close()
                    continue
                if status in _RANGE_REFUSED and "Range" in headers:
                    self.close()
                    self._do_without_ranges(None)
                    continue
                if status not in (200, 203, 206, 304, 416):
                    self._reply = None
                    await self._attempts.after_status(reply)
                    continue
                self._client.limits.served(reply.host)
                if status == 416:
                    return await self._accept_end(_content_range(reply.response)[1])
                if status != 304:
                    return self._accept(reply.response, start)
                self._not_modified(reply.response)
            except Refused as refusal:
                raise self._attempts.error(str(refusal), refusal.status) from refusal.__cause__
            except FetchError:
                raise
            except NETWORK_ERRORS as error:
                await self._after(error)

    def _conditions(self, start: int) -> dict[str, str]:
        request, headers = self._request, {}
        stop = self.reach if self.reach and start < self.reach else request.stop
        if start or stop is not None:
            headers["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
            if self.version.validator:
                headers["If-Range"] = self.version.validator
        if self._unless is not None:
            headers |= self._unless.conditions()
        return headers

    def _is_head(self, response: Response) -> bool:
        """False if the answer to a request for the object's start leaves no way to the rest."""
        if (status := response.status) == 206:
            start, size = _content_range(response)
            is_sound = start == 0 and size != self.reach and not _is_packed(response)
            if is_sound and versions.to_keep(response.headers, True).validator:
                return True
        elif status not in (200, 203, 416, *_RANGE_REFUSED):
            return True
        self.reach = None
        self._client.large.note(self._request.url, False)
        return status in (200, 203)

    def _not_modified(self, response: Response) -> None:
        """Returns only if the object must be asked for after all."""
        held, self._unless = self._unless, None
        if held is None or not (held.etag or held.modified):
            raise Refused("The server answered 304 to a request with no condition. Check it", 304)
        if versions.confirms(response.headers, held):
            raise NotModified
        self.close()

    def _do_without_ranges(self, size: int | None) -> None:
        if self._request.is_range:
            raise NoRanges(size)
        self._joinable, self.reach = False, None

    def _accept(self, response: Response, asked_from: int) -> None:
        request, self._unless = self._request, None
        encoded, partial = encoding_of(response), response.status == 206
        start, size = _content_range(response) if partial else (0, response.content_length)
        # Some servers give the range's length for the object's. From 0, only this can show it.
        if partial and (start, size) == (0, request.stop) and not (self._known or self._ranges):
            start = size = None
        size = None if encoded else size
        ranges = partial or self._ranges or response.headers.get("Accept-Ranges") == "bytes"
        packed = _is_packed(response)
        self._identify(response, ranges and not packed, size)
        misplaced = partial and (packed or start != asked_from)
        if request.is_range and (misplaced or not partial or not self.version.validator):
            raise NoRanges(size)
        if packed or misplaced:
            self._joinable, self.reach = False, None
        if misplaced:
            raise Interrupted("the server sent another range than was asked for")
        if skip := self._position - (asked_from if partial else 0):
            self._skipped = xxh3_128()
        self._skip, self._is_bounded = skip, partial and asked_from < (self.reach or 0)
        self._transfer = Transfer(response, self._client.options, encoded)

    def _identify(self, response: Response, ranges: bool, size: int | None) -> None:
        resized = None not in (size, self.size) and size != self.size
        if not self._known:
            self.version, self._known = versions.to_keep(response.headers, ranges), True
            if self._request.first and not self._request.is_range:
                is_large = (size or 0) >= PARALLEL_FROM and self.version.joinable
                self._client.large.note(self._request.url, is_large)
        elif resized or versions.named(response.headers).differs(self.version):
            raise Changed
        if size is not None:
            self.size, limit = size, self._max_bytes
            if isinstance(limit, int) and size > limit and not self._request.is_range:
                raise too_large(urls.redact(self._request.url), limit, 200)

    async def _accept_end(self, total: int | None) -> None:
        """The server says that there is nothing at or after the position."""
        self.close()
        request, position = self._request, self._position
        # This reply does not tell whether the object is encoded, and so larger than its `total`.
        if position and (total is None or not self._known):
            total = await self._probe_size()
        if total is None or total > position:
            if not (request.is_range or (position and self._joinable)):
                raise Refused(retry.advice(416), 416)
            self._do_without_ranges(total)
            raise Interrupted("the server refuses to send the rest")
        if self.size not in (None, total) or total < position > request.start:
            raise Changed
        self.size, self._done = total, True

    async def read(self) -> bytes:
        while not self._done:
            try:
                if not (chunk := await self._transfer.read()):
                    await self._at_end()
                elif not self._skip or (chunk := self._pass_over(chunk)):
                    return self._hand_out(chunk)
            except FetchError:
                raise
            except NETWORK_ERRORS as error:
                await self._after(error)
                await self.connect()
        return b""

    def _pass_over(self, chunk: bytes) -> bytes:
        seen, rest = chunk[: self._skip], chunk[self._skip :]
        self._skipped.update(seen)
        self._skip -= len(seen)
        if not self._skip and self._skipped.digest() != self._handed_out.digest():
            raise Changed
        return rest

    def _hand_out(self, chunk: bytes) -> bytes:
        request = self._request
        if request.stop is not None and self._position + len(chunk) >= request.stop:
            chunk = chunk[: request.stop - self._position]
            self._finish()
        self._position += len(chunk)
        if self.size is None:
            if self._position > (limit := undeclared_limit(self._max_bytes)):
                raise too_large(urls.redact(request.url), limit, 200)
        elif self._position > self.size:
            raise Changed
        elif self._position == self.size:
            self._finish()
        if not (self._done or request.is_range):  # A range is never read again from its start.
            self._handed_out.update(chunk)
        return chunk

    async def _at_end(self) -> None:
        open_ended = self._transfer.open_ended
        if self._position == self.reach and self._is_bounded:
            self.close()
            await self.connect()
            return
        if self._skip:
            raise Interrupted(CUT_SHORT) if open_ended else Changed
        if self.size is None and open_ended:
            self.close()
            self.size = await self._probe_size()
            self.confirmed = self.size is not None
            if self.size is not None and self.size < self._position:
                raise Changed
        if self.size is not None and self._position < self.size:
            raise Interrupted(CUT_SHORT)
        self._finish()

    async def _probe_size(self) -> int | None:
        expect = self.version if self._known else None
        probe = HttpBody(self._client, Request(self._request.url, 0, 1, expect), self._get)
        try:
            await probe.connect()
        except NoRanges as whole:
            return whole.size
        except FetchError:
            return None
        finally:
            probe.close()
        return probe.size

    async def _after(self, error: BaseException) -> None:
        self.close()
        gained = self._position - self._position_at_failure
        if gained >= _PROGRESS and not isinstance(error, TooSlow):
            self._attempts.renew()
        self._position_at_failure = self._position
        await self._attempts.after_error(error)

    def _finish(self) -> None:
        self._done = True
        self.close()

    def close(self) -> None:
        if self._reply is not None:
            reply, self._reply = self._reply, None
            self._client.finish(reply)


def _is_packed(response: Response) -> bool:
    """Cloud Storage unpacks a gzip object on the way, but measures ranges by what it stores."""
    stored = response.headers.get("X-Goog-Stored-Content-Encoding")
    return stored == "gzip" or bool(encoding_of(response))


def _content_range(response: Response) -> tuple[int | None, int | None]:
    """Where the body starts, and the object's size. Without the size, a range is of no use."""
    span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
    if span is None or (span[1] and not int(span[1]) <= int(span[2]) < int(span[3])):
        return None, None
    return int(span[1]) if span[1] else None, int(span[3])
