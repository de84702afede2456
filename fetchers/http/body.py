"""An HTTP body that outlasts its connections.

When a transfer breaks, the rest is asked for with `Range` and `If-Range`. Where that cannot be done
(no validator, an encoded body, a server that ignores `Range`) the body is read again from its
start, and its first bytes are compared, by hash, with those already handed out. If the version or
those bytes differ, `Changed` is raised, so bytes of two versions never join.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable

from xxhash import xxh3_128

from aiocache.errors import FetchError
from aiocache.fetchers import urls
from aiocache.fetchers.base import (
    Changed,
    FirstRequest,
    NoRanges,
    NotModified,
    Refused,
    Request,
    Version,
    too_large,
    undeclared_limit,
)
from aiocache.fetchers.http import retry
from aiocache.fetchers.http.attempts import Attempts
from aiocache.fetchers.http.client import Client, Reply
from aiocache.fetchers.http.connection import NETWORK_ERRORS, Interrupted, Response, TooSlow
from aiocache.fetchers.http.host_limits import Host
from aiocache.fetchers.http.plain import Listener, PlainRequest
from aiocache.fetchers.http.transfer import ENCODINGS, Transfer

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d{1,19})-\d{1,19}|\*)/(\d{1,19})")
#: Values of Content-Encoding that mean none. The last few are common mistakes in buckets.
_PLAIN = ("", "identity", "none", "aws-chunked", "utf-8", "binary")
#: A transfer that got this much further before it broke earns its retries anew.
_PROGRESS = 4096
_LONGEST_VALIDATOR = 1024
_UNKNOWN = Version()

#: Makes a request for a URL with these headers. A `FirstRequest` may take a direct connection.
Get = Callable[[str, dict[str, str], FirstRequest | None], Awaitable[Reply]]


class HttpSource:
    def __init__(self, client: Client) -> None:
        self.client = client

    async def open(self, request: Request) -> HttpBody:
        return await HttpBody(self.client, request).opened()

    def send_plain(
        self, url: str, host: Host, listener: Listener, subject: object
    ) -> PlainRequest | None:
        if self.client.options.auth is not None or "@" in url:
            return None
        origin = host.name
        headers = self.client.configured(origin) if self.client.options.headers else None
        return self.client.send_plain(host, origin, url, headers, listener, subject)

    async def close(self) -> None:
        await self.client.close()


class HttpBody:
    _transfer: Transfer

    def __init__(
        self,
        client: Client,
        request: Request,
        get: Get | None = None,
        *,
        ranges: bool = False,
        max_bytes: int | None = None,
    ) -> None:
        """`get` stands in for the client's. `ranges` says that they are served, if unannounced."""
        self.size: int | None = None
        self.version = request.expect or _UNKNOWN
        self.confirmed = True
        self._client = client
        self._request = request
        self._get = get or client.get
        self._ranges = ranges
        self._max_bytes = max_bytes or client.options.max_bytes
        self._attempts = Attempts(client, request)
        self._known = request.expect is not None
        self._joinable = True
        self._position = self._position_at_failure = request.start
        self._handed_out = self._skipped = xxh3_128()
        #: Bytes of the current response that have been handed out before.
        self._skip = 0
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
                reply = await self._attempts.send(self._get, self._conditions(start), first)
                if reply.response.status not in (200, 203, 206, 304, 416):
                    await self._attempts.after_status(reply)
                    continue
                self._reply = reply
                self._client.limits.served(reply.host)
                if reply.response.status == 416:
                    return await self._accept_end(_content_range(reply.response)[1])
                return self._accept(reply.response, start)
            except Refused as refusal:
                raise self._attempts.error(str(refusal), refusal.status) from refusal.__cause__
            except FetchError:
                raise
            except NETWORK_ERRORS as error:
                await self._after(error)

    def _conditions(self, start: int) -> dict[str, str]:
        request, headers = self._request, {}
        if start or request.stop is not None:
            headers["Range"] = f"bytes={start}-{'' if request.stop is None else request.stop - 1}"
            if self.version.validator:
                headers["If-Range"] = self.version.validator
        if request.unless is not None and self._position == request.start:
            if request.unless.etag:
                headers["If-None-Match"] = request.unless.etag
            elif request.unless.modified:
                headers["If-Modified-Since"] = request.unless.modified
        return headers

    def _accept(self, response: Response, asked_from: int) -> None:
        request, status = self._request, response.status
        if status == 304:
            if request.unless is None or self._position > request.start:
                raise Refused("The server said 'not modified' unasked. Check it", status)
            raise NotModified
        encoded, partial = _is_encoded(response), status == 206
        start, size = _content_range(response) if partial else (0, response.content_length)
        size = None if encoded else size
        ranges = partial or self._ranges or response.headers.get("Accept-Ranges") == "bytes"
        # Cloud Storage unpacks such an object on the way, but measures ranges by what it stores.
        packed = encoded or response.headers.get("X-Goog-Stored-Content-Encoding") == "gzip"
        self._identify(_version(response, ranges and not packed), size)
        misplaced = partial and (packed or start != asked_from)
        if request.is_range and (misplaced or not partial):
            raise NoRanges(size)
        self._joinable = self._joinable and not (packed or misplaced)
        if misplaced:
            raise Interrupted("the server sent another range than was asked for")
        if skip := self._position - (asked_from if partial else 0):
            self._skipped = xxh3_128()
        self._skip = skip
        self._transfer = Transfer(response, self._client.options, encoded=encoded)

    def _identify(self, version: Version, size: int | None) -> None:
        if not self._known:
            self.version, self._known = version, True
        elif version.differs(self.version) or (None not in (size, self.size) and size != self.size):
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
            if request.is_range:
                raise NoRanges(total)
            if not (position and self._joinable):
                raise Refused(retry.advice(416), 416)
            self._joinable = False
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
        # A range with a validator is never read again from its start.
        if not (self._done or (request.is_range and self.version.validator)):
            self._handed_out.update(chunk)
        return chunk

    async def _at_end(self) -> None:
        open_ended = self._transfer.open_ended
        if self._skip:
            raise Interrupted("the body is cut short") if open_ended else Changed
        if self.size is None and open_ended:
            self.close()
            self.size = await self._probe_size()
            self.confirmed = self.size is not None
            if self.size is not None and self.size < self._position:
                raise Changed
        if self.size is not None and self._position < self.size:
            raise Interrupted("the body is cut short")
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


def _content_range(response: Response) -> tuple[int | None, int | None]:
    """Where the body starts, and the object's size. Without the size, a range is of no use."""
    span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
    return (int(span[1]) if span[1] else None, int(span[2])) if span else (None, None)


def _is_encoded(response: Response) -> bool:
    if not (encoding := response.headers.get("Content-Encoding", "")):
        return False
    encoding = encoding.lower().strip()
    if "," in encoding:  # Some S3 servers keep the framing of the upload: "gzip,aws-chunked".
        encoding = ",".join(e for e in map(str.strip, encoding.split(",")) if e not in _PLAIN)
    if encoding not in _PLAIN and encoding not in ENCODINGS:
        message = f"Content-Encoding {encoding[:40]!r} is not supported. Serve gzip, or none"
        raise Refused(message, response.status)
    return encoding not in _PLAIN


def _version(response: Response, ranges: bool) -> Version:
    etag, modified = response.headers.get("ETag", ""), response.headers.get("Last-Modified", "")
    usable = len(etag) + len(modified) <= _LONGEST_VALIDATOR and (etag + modified).isprintable()
    return Version(etag, modified, ranges) if usable else Version(ranges=ranges)
