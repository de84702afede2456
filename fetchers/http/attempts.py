"""The attempts at one request: the waits between them, and the error when they are used up."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections.abc import Awaitable, Callable

from aiocache.errors import FetchError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import FirstRequest, Request
from aiocache.fetchers.http import retry
from aiocache.fetchers.http.client import Client, Reply
from aiocache.fetchers.http.connection import ProxyFailed
from aiocache.fetchers.http.plain import SentRequest
from aiocache.fetchers.http.silence import Silence, Silent

#: Seconds for which a request waits for a descriptor to come free.
_DESCRIPTOR_WAIT = 30.0
#: So many times the retries go to a request that gets 429 from a host that is serving others.
_CROWDED = 3
#: The retries of a check, and the part of the usual wait before each.
_CHECK_RETRIES, _CHECK_HASTE = 2, 0.25

Get = Callable[[str, dict[str, str], FirstRequest | None], Awaitable[Reply]]


class Attempts:
    """`after_status` and `after_error` return when it is time for the next attempt, or raise."""

    def __init__(self, client: Client, request: Request) -> None:
        self.count = 0
        self._client = client
        self._url, self._is_check = request.url, request.is_check
        self._failures = 0
        self._slept = 0.0
        self._progressed = False
        self._served_before: int | None = None

    async def send(self, get: Get, headers: dict[str, str], first: FirstRequest | None) -> Reply:
        if not self._is_check:
            return await get(self._url, headers, first)
        host = self._client.limits.host_of(self._url)
        async with Silence(self._client.pool, lambda: host.served, isinstance(first, SentRequest)):
            return await get(self._url, headers, first)

    def renew(self) -> None:
        """The transfer has made progress, so it may be retried as often again."""
        self._failures, self._slept, self._progressed = 0, 0.0, True

    async def after_status(self, reply: Reply) -> None:
        """Finishes `reply`."""
        if self._is_check and not self._is_throttled(reply):
            self._client.finish(reply)
            status = reply.response.status
            if not (retry.status_may_pass(status) and await self._pause_briefly()):
                raise self.error(retry.advice(status), status)
            return
        try:
            asked = self._note_refusal(reply)
        finally:
            self._client.finish(reply)
        status, served = reply.response.status, reply.host.served
        if self._served_before is None:
            self._served_before = served
        patience = _CROWDED if status == 429 and served > self._served_before else 1
        if not await self._pause(asked, patience):
            raise self.error(retry.advice(status), status)

    def _is_throttled(self, reply: Reply) -> bool:
        status, served = reply.response.status, reply.host.served
        if self._served_before is None:
            self._served_before = served
        return status == 429 or (status == 503 and served > self._served_before)

    async def _pause_briefly(self) -> bool:
        self._failures += 1
        if self._failures > min(_CHECK_RETRIES, self._client.options.retries):
            return False
        self._client.observer.retried()
        await asyncio.sleep(_CHECK_HASTE * retry.backoff(self._failures))
        return True

    def _note_refusal(self, reply: Reply) -> float:
        """The seconds that the server asks us to wait."""
        status, headers = reply.response.status, reply.response.headers
        if not retry.status_may_pass(status):
            raise self.error(retry.advice(status), status)
        asked = retry.retry_after(headers.get("Retry-After"), headers.get("Date"), time.time())
        if asked is None and status == 429:
            asked = retry.quota_reset(headers.get("RateLimit"))
        if asked is not None and self._slept + asked > retry.LONGEST_WAIT:
            raise self.error(f"The server asks us to wait {asked:.0f} s. Try again then", status)
        if status in retry.THROTTLING or asked:
            self._client.observer.throttled()
            self._client.limits.throttled(reply.host, asked)
        return asked or 0.0

    async def after_error(self, error: BaseException) -> None:
        if retry.out_of_descriptors(error) and self._slept < _DESCRIPTOR_WAIT:
            self._client.limits.out_of_descriptors()
            self._slept += 0.1
            await asyncio.sleep(0.1)
        elif not (retry.error_may_pass(error) and await self._pause_after(error)):
            # Only errors of the operating system are sure not to show the URL with its secrets.
            kept = error if isinstance(error, OSError) and "://" not in str(error) else None
            raise self.error(self._explain(error)) from kept

    async def _pause_after(self, error: BaseException) -> bool:
        if not self._is_check:
            return await self._pause()
        is_final = isinstance(error, ConnectionRefusedError | TimeoutError)
        return not is_final and await self._pause_briefly()

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, Silent):
            return "The host is silent. Check the server and the network"
        if isinstance(error, TimeoutError):
            return (
                f"Nothing came for {self._client.options.stall_timeout:g} s. Check the server, or"
                " raise HttpOptions(stall_timeout=...)"
            )
        said, remedy = str(error), "Check the server and the network"
        if isinstance(error, ProxyFailed):
            remedy = "Check HTTPS_PROXY and NO_PROXY"
        elif isinstance(error, ssl.SSLCertVerificationError):
            remedy = "For a private authority, set SSL_CERT_FILE or HttpOptions(verify=path)"
        elif retry.out_of_descriptors(error):
            remedy = "Raise ulimit -n"
        return f"The transfer failed: {urls.scrub(said) or type(error).__name__}. {remedy}"

    async def _pause(self, at_least: float = 0.0, patience: int = 1) -> bool:
        """False if there are to be no more attempts."""
        self._failures += 1
        allowed = self._client.options.retries * patience
        if self._failures > allowed or self._slept > retry.LONGEST_WAIT:
            return False
        self._client.observer.retried()
        wait = 0.0 if self._progressed else at_least + retry.backoff(self._failures)
        self._progressed = False
        self._slept += wait
        await asyncio.sleep(wait)
        return True

    def error(self, message: str, status: int | None = None) -> FetchError:
        kind = NotFoundError if status in (404, 410) else FetchError
        return kind(message, url=urls.redact(self._url), status=status, attempts=self.count)
