"""An HTTP body that outlasts its connections.

When a transfer breaks, the rest is asked for with `Range` and `If-Range`. Where that cannot be done
(no validator, an encoded body, a server that ignores `Range`) the body is read again from its
start, and its first bytes are compared, by hash, with those already handed out. If the version or
those bytes differ, `Changed` is raised, so bytes of two versions never join.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
import zlib

import aiohttp
from xxhash import xxh3_128

from aiocache.errors import FetchError, NotFoundError
from aiocache.fetchers import decoding, retry, urls
from aiocache.fetchers.base import (
    UNDECLARED_LIMIT,
    Changed,
    NoRanges,
    NotModified,
    Observer,
    Request,
    Version,
    too_large,
)
from aiocache.fetchers.client import Client, Denied, Refused, Reply
from aiocache.fetchers.gates import Gates
from aiocache.fetchers.options import HttpOptions

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(\d{1,19})-(\d{1,19})|\*)/(?:(\d{1,19})|\*)")
#: A transfer that got this much further before it broke earns its retries anew.
_PROGRESS = 4096
_LONGEST_VALIDATOR = 1024


class _Interrupted(Exception):
    """The transfer broke in a way that another attempt may not."""


def _salvage(content: aiohttp.StreamReader) -> bytes:
    """The bytes that came before a failure, and once they are gone, the failure.

    aiohttp raises at once and has no public way to its buffer. Without these bytes, a server that
    always breaks off early would never let a download get anywhere.
    """
    drain = getattr(content, "_read_nowait", None)
    with contextlib.suppress(*retry.NETWORK_ERRORS):
        if drain is not None and (buffered := drain(-1)):
            return bytes(buffered)
    raise content.exception() or _Interrupted("the connection was lost")


class HttpSource:
    def __init__(self, options: HttpOptions, gates: Gates, observer: Observer) -> None:
        self.client = Client(options, gates, observer)

    async def open(self, request: Request) -> HttpBody:
        body = HttpBody(self.client, request)
        try:
            await body.connect()
        except BaseException:
            body.close()
            raise
        return body

    async def close(self) -> None:
        await self.client.close()


class HttpBody:
    def __init__(self, client: Client, request: Request) -> None:
        self.size: int | None = None
        self.version = request.expect or Version()
        self.confirmed = True
        self._client = client
        self._request = request
        self._known = request.expect is not None
        self._position = self._position_at_failure = request.start
        self._handed_out = xxh3_128()
        self._attempts = self._failures = 0
        self._slept = 0.0
        self._done = False
        # The current response.
        self._reply: Reply | None = None
        self._decoder: decoding.Decoder | None = None
        self._open_ended = False
        self._skip = 0
        self._skipped = self._handed_out
        self._waited = 0.0
        self._arrived = 0

    async def connect(self) -> None:
        """Get a response that goes on from the current position."""
        while True:
            self._attempts += 1
            try:
                self._reply = await self._client.get(self._request.url, self._conditions())
                status = self._reply.response.status
                if status in (200, 203, 206, 304, 416):
                    return self._accept(self._reply)
                await self._after_status(self._reply)
            except Denied as denied:
                raise self._error(retry.advice(denied.status), denied.status) from None
            except Refused as refusal:
                raise self._error(str(refusal)) from refusal.__cause__
            except FetchError:
                raise
            except (*retry.NETWORK_ERRORS, _Interrupted) as error:
                await self._after_error(error)

    def _conditions(self) -> dict[str, str]:
        request, headers = self._request, {}
        can_resume = self.version.validator and self._decoder is None
        if request.is_range or (self._position and can_resume):
            last = "" if request.stop is None else request.stop - 1
            headers["Range"] = f"bytes={self._position}-{last}"
            if self.version.validator:
                headers["If-Range"] = self.version.validator
        if request.unless is not None and self._position == request.start:
            if request.unless.etag:
                headers["If-None-Match"] = request.unless.etag
            elif request.unless.modified:
                headers["If-Modified-Since"] = request.unless.modified
        return headers

    def _accept(self, reply: Reply) -> None:
        response, request = reply.response, self._request
        headers, status = response.headers, response.status
        self._client.gates.served(reply.host)
        if status == 304:
            if request.unless is None:
                raise self._error("The server said 'not modified' unasked. Check it", status)
            raise NotModified
        encoding = headers.get("Content-Encoding", "").lower().strip()
        encoded = encoding not in ("", "identity", "none", "aws-chunked", "utf-8", "binary")
        if encoded and encoding not in decoding.SUPPORTED:
            raise self._error(f"Content-Encoding {encoding!r} is not supported. Serve gzip", status)
        span = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())
        total = int(span[3]) if span and span[3] else None
        if status == 416:
            return self._accept_end(total)
        size = None if encoded else total if status == 206 else response.content_length
        ranges = not encoded and (status == 206 or headers.get("Accept-Ranges") == "bytes")
        self._identify(headers.get("ETag", ""), headers.get("Last-Modified", ""), ranges, size)
        if request.is_range and (encoded or status != 206):
            raise NoRanges(size)
        if status == 206 and (encoded or not (span and span[1]) or int(span[1]) != self._position):
            if request.is_range:
                raise NoRanges(size)
            self._decoder = decoding.Decoder()  # So that the next request is for the whole.
            raise _Interrupted("the server sent another range than was asked for")
        self._skip, self._skipped = (0 if status == 206 else self._position), xxh3_128()
        self._decoder = decoding.Decoder() if encoded else None
        chunked = "chunked" in headers.get("Transfer-Encoding", "").lower()
        self._open_ended = response.content_length is None and not chunked and not encoded
        self._waited, self._arrived = 0.0, 0
        return None

    def _identify(self, etag: str, modified: str, ranges: bool, size: int | None) -> None:
        usable = len(etag) + len(modified) <= _LONGEST_VALIDATOR and (etag + modified).isprintable()
        version = Version(etag, modified, ranges) if usable else Version(ranges=ranges)
        if self._known:
            resized = None not in (size, self.size) and size != self.size
            if version.differs(self.version) or resized:
                raise Changed
        else:
            self.version, self._known = version, True
        self.size = self.size if size is None else size
        limit = self._client.options.max_bytes
        if isinstance(limit, int) and not self._request.is_range and (size or 0) > limit:
            raise too_large(urls.redact(self._request.url), limit, 200)

    def _accept_end(self, total: int | None) -> None:
        """There is nothing at or after the position."""
        if not self._request.is_range and not self._position:
            raise self._error(retry.advice(416), 416)
        if total is not None and total > self._position:
            raise NoRanges(total) if self._request.is_range else Changed
        if self._position > self._request.start and total not in (None, self._position):
            raise Changed
        if self.size is not None and self._position < self.size:
            raise Changed
        self.size = 0 if total is None and not self._position else total
        self._finish()

    async def read(self) -> bytes:
        while not self._done:
            try:
                chunk = await self._next()
                if chunk and self._skip:
                    chunk = self._pass_over(chunk)
                    if not chunk:
                        continue
                if chunk:
                    return self._hand_out(chunk)
                await self._at_end()
            except FetchError:
                raise
            except (*retry.NETWORK_ERRORS, _Interrupted, zlib.error) as error:
                await self._after_error(error)
                await self.connect()
        return b""

    async def _next(self) -> bytes:
        if self._decoder is None:
            return await self._receive()
        while not (piece := self._decoder.take()):
            if not (raw := await self._receive()):
                if self._arrived and not self._decoder.ended:
                    raise _Interrupted("the compressed body is cut short")
                break
            self._decoder.feed(raw)
        return piece

    async def _receive(self) -> bytes:
        assert self._reply is not None
        content, options = self._reply.response.content, self._client.options
        chunk = content.read_nowait() if content.exception() is None else _salvage(content)
        if not chunk and not content.at_eof():
            began = time.monotonic()
            async with asyncio.timeout(options.stall_timeout):
                try:
                    chunk = await content.readany()
                except retry.NETWORK_ERRORS:
                    chunk = _salvage(content)
            self._waited += time.monotonic() - began
        self._arrived += len(chunk)
        if self._waited > options.stall_timeout and chunk:
            if self._arrived < options.min_rate * self._waited:
                self._position_at_failure = self._position
                raise _Interrupted(
                    f"the body came more slowly than min_rate={options.min_rate} B/s"
                )
            self._waited, self._arrived = 0.0, 1
        return chunk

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
            limit = self._client.options.max_bytes
            limit = limit if isinstance(limit, int) else UNDECLARED_LIMIT
            if self._position - request.start > limit:
                raise too_large(urls.redact(request.url), limit, 200)
        elif self._position > self.size:
            raise Changed
        elif self._position == self.size:
            self._finish()
        if not self._done and not request.is_range:
            self._handed_out.update(chunk)
        return chunk

    async def _at_end(self) -> None:
        if self._skip:
            raise _Interrupted("the body is cut short") if self._open_ended else Changed
        if self.size is None and self._open_ended:
            self.close()
            self.size = await self._probe_size()
            self.confirmed = self.size is not None
            if self.size is not None and self.size < self._position:
                raise Changed
        if self.size is not None and self._position < self.size:
            raise _Interrupted("the body is cut short")
        self._finish()

    async def _probe_size(self) -> int | None:
        """A body that ends when the connection closes looks the same whole and cut."""
        probe = HttpBody(self._client, Request(self._request.url, 0, 1, expect=self.version))
        try:
            await probe.connect()
        except NoRanges as whole:
            return whole.size
        except FetchError:
            return None
        finally:
            probe.close()
        return probe.size

    async def _after_status(self, reply: Reply) -> None:
        status, headers = reply.response.status, reply.response.headers
        if not retry.status_may_pass(status):
            raise self._error(retry.advice(status), status)
        asked = retry.retry_after(headers.get("Retry-After"), headers.get("Date"), time.time())
        if asked is not None and self._slept + asked > retry.LONGEST_WAIT:
            raise self._error(f"The server asks us to wait {asked:.0f} s. Try again then", status)
        if status in retry.THROTTLING or asked:
            self._client.observer.throttled()
            self._client.gates.throttled(reply.host, asked)
        if not await self._pause(asked or 0.0):
            raise self._error(retry.advice(status), status)

    async def _after_error(self, error: BaseException) -> None:
        if retry.out_of_descriptors(error) and self._slept < 30:
            self._client.gates.out_of_descriptors()
            self._slept += 0.1
            self.close()
            return await asyncio.sleep(0.1)
        if retry.error_may_pass(error) and await self._pause(0.0):
            return None
        if isinstance(error, TimeoutError):
            cause = f"Nothing came for {self._client.options.stall_timeout:g} s"
            remedy = "Check the server, or raise HttpOptions(stall_timeout=...)"
        else:
            cause = f"The transfer failed: {urls.scrub(str(error)) or type(error).__name__}"
            remedy = "Check the server and the network"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            remedy = "For a private authority, set SSL_CERT_FILE or HttpOptions(verify=path)"
        # Only errors of the operating system are sure not to show the URL with its secrets.
        kept = error if isinstance(error, OSError) and "://" not in str(error) else None
        raise self._error(f"{cause}. {remedy}") from kept

    async def _pause(self, at_least: float) -> bool:
        """Wait before another attempt, or return False if there are to be no more."""
        self.close()
        progressed = self._position - self._position_at_failure >= _PROGRESS
        self._position_at_failure = self._position
        if progressed:
            self._failures, self._slept = 0, 0.0
        self._failures += 1
        if self._failures > self._client.options.retries or self._slept > retry.LONGEST_WAIT:
            return False
        self._client.observer.retried()
        wait = 0.0 if progressed and not at_least else at_least + retry.backoff(self._failures)
        self._slept += wait
        await asyncio.sleep(wait)
        return True

    def _error(self, message: str, status: int | None = None) -> FetchError:
        kind = NotFoundError if status in (404, 410) else FetchError
        shown = urls.redact(self._request.url)
        return kind(message, url=shown, status=status, attempts=self._attempts)

    def _finish(self) -> None:
        self._done = True
        self.close()

    def close(self) -> None:
        if self._reply is not None:
            reply, self._reply = self._reply, None
            self._client.finish(reply)
