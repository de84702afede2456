"""The attempts at one request: the waits between them, and the error when they are used up.

How long it goes on depends on who is asking:

- A *probe* asks for a witness (see `outages`), once.
- A *check* has a cached copy to fall back on, and waits only for throttling.
- A *hasty* request is for a sample that its reader can do without, on a host that the dataset does
  not rest on. It gives up within seconds, and the job remembers that (see `dead_links`).
- Any other uses its retries, and on an origin waits out throttling and outages.
"""

from __future__ import annotations

import asyncio
import functools
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiocache.errors import FetchError, NotFoundError, OutageError
from aiocache.fetchers import urls
from aiocache.fetchers.base import FirstRequest, Refused, Request
from aiocache.fetchers.http import retry, silence
from aiocache.fetchers.http.client import Client, Reply
from aiocache.fetchers.http.connection import HungUp, ProxyFailed
from aiocache.fetchers.http.dead_links import MOST_LINKS, Cause, HostShares, link
from aiocache.fetchers.http.health import NETWORK, Heard
from aiocache.fetchers.http.outages import LINKS_FOR_OUTAGE, ORIGIN_SHARE
from aiocache.fetchers.http.plain import SentRequest

#: Seconds for which a request waits for a descriptor to come free.
_DESCRIPTOR_WAIT = 30.0
#: So many times the retries go to a request that is throttled by a host that is serving others.
_CROWDED = 3
#: The retries of a check or a hasty request, and the part of the usual wait before each.
_QUICK_RETRIES, _QUICK_WAIT = 2, 0.25
#: Seconds between attempts while the network is coming back.
_AFTER_OUTAGE = 0.5
#: A host is serving if it has answered within these seconds. Quotas often go by the second.
_SERVING = 2.0
#: Failures in a row at a host that make a process ask whether it is down.
_SUSPICIOUS = 4
#: A request gives up after so many times `outage_timeout`, whatever has kept it going.
_MOST_OUTAGES = 6
#: Seconds of a wait that the server asks for, from which it is logged.
_LONG_PAUSE = 10.0

#: Makes a request for a URL with these headers. A `FirstRequest` may take a direct connection.
Get = Callable[[str, dict[str, str], FirstRequest | None], Awaitable[Reply]]


class _Failure(NamedTuple):
    message: str
    status: int | None = None
    error: BaseException | None = None
    #: Seconds that the server asks us to wait.
    asked: float = 0.0


class Attempts:
    """`after_status` and `after_error` return when it is time for the next attempt, or raise."""

    def __init__(self, client: Client, request: Request) -> None:
        self.count = 0
        self._client = client
        self._url, self._is_check = request.url, request.is_check
        self._limits = limits = client.limits
        self._health, self._outages, self._dead = limits.health, limits.outages, limits.dead_links
        self._host = limits.host_of(request.url)
        self._is_probe = self._health.is_probing()
        #: The last failure, and those that count against the retries.
        self._last = _Failure("The host is down")
        self._failures = 0
        #: Those of them that came after a reply, such as a body that was cut short.
        self._broken = 0
        #: And those that were throttling.
        self._throttled = 0
        #: When the attempt began, when the one before failed, and when the first did.
        self._began = self._failed_at = self._troubled_since = 0.0
        #: Seconds waited at the server's request, and for descriptors.
        self._asked = self._slept = 0.0
        self._progressed = self._was_answered = False

    async def send(self, get: Get, headers: dict[str, str], first: FirstRequest | None) -> Reply:
        """One attempt over HTTP, once it may be made."""
        attempt, shares = functools.partial(self._attempt, get, headers), self._dead.shares()
        if is_sent := isinstance(first, SentRequest):
            self._began = time.monotonic()
        else:
            if shares is not None and not self._is_check:
                self._fail_if_remembered(shares, functools.partial(attempt, FirstRequest()))
            await self.begin()
        if self._is_check:
            return await self._watched(is_sent).or_cancelled(lambda: attempt(first))
        if shares is not None and self._is_hasty() and not self._dead.is_slow(self._host.tag):
            # The more links a host has, the more a wrong verdict costs.
            extra = self._client.options.stall_timeout * shares.of(self._host.name)
            watched = self._watched(is_sent)
            return await watched.or_left_running(lambda: attempt(first), silence.PATIENCE + extra)
        return await attempt(first)

    def _fail_if_remembered(self, shares: HostShares, attempt: silence.Attempt) -> None:
        if known := self._dead.failure_of(self._url, self._host.name, shares):
            if self._dead.is_due(known):
                self._dead.try_again(known, self._watched().deliver(attempt))
            raise known.error(self._url)

    async def begin(self) -> None:
        """Before an attempt: wait for a host that is down."""
        host, outages = self._host, self._outages
        if self._is_check and self._is_known_dead():
            self.count -= 1
            raise self.error("The host is down. Check the server and the network")
        for each in () if self._is_check or self._is_probe else (outages.network, host):
            if outages.is_waited_for(each) and (each is not host or self._is_origin()):
                if not await outages.wait(each):
                    self.count -= 1
                    raise self._outage(each)
        self._began, self._was_answered = time.monotonic(), False

    def answered(self) -> None:
        self._was_answered = True
        if self._outages.patience:  # The host is back, so what failed without a reply is forgiven.
            self._failures = min(self._failures, self._broken)
        self._health.answered(self._host, self._began, self._url, is_retry=bool(self._failed_at))

    async def _attempt(
        self, get: Get, headers: dict[str, str], first: FirstRequest | None
    ) -> Reply:
        try:
            reply = await get(self._url, headers, first)
        except Refused as refusal:
            if refusal.status is not None:
                self.answered()
            raise
        if not retry.status_may_pass(reply.response.status):
            self._host.served += reply.host is not self._host  # A redirect counts for both.
            self.answered()
        return reply

    def _watched(self, is_sent: bool = False) -> silence.Watched:
        return silence.Watched(self._client, self._host, self._url, is_sent, self._is_known_dead)

    def _is_known_dead(self) -> bool:
        known = self._dead.find(self._host.tag)
        if not self._is_check:
            return known is not None
        is_resting = known is not None and time.monotonic() < known.due
        return not self._is_probe and (is_resting or self._outages.is_known_down(self._host))

    def _share(self) -> float | None:
        """Its host's share of the dataset's links, if the reader can do without it."""
        shares = self._dead.shares()
        return None if shares is None else shares.of(self._host.name)

    def _is_origin(self) -> bool:
        share = self._share()
        return self._outages.is_origin(self._host) if share is None else share >= ORIGIN_SHARE

    def _is_hasty(self) -> bool:
        if (share := self._share()) is None or share >= MOST_LINKS:
            return False
        return share < ORIGIN_SHARE or not self._health.read(self._host.tag).answered_at

    def renew(self) -> None:
        """The transfer has made progress, so it may be retried as often again."""
        self._failures, self._troubled_since, self._progressed = 0, 0.0, True
        self._asked = self._slept = self._broken = 0

    async def after_status(self, reply: Reply) -> None:
        """Finishes `reply`."""
        status, headers = reply.response.status, reply.response.headers
        try:
            if not retry.status_may_pass(status):
                raise self.error(retry.advice(status), status)
            asked = retry.retry_after(headers.get("Retry-After"), headers.get("Date"), time.time())
            if asked is None and status == 429:
                asked = retry.quota_reset(headers.get("RateLimit"))
            self._last = _Failure(retry.advice(status), status, None, asked or 0.0)
            is_quick = self._is_quick()
            if (asked or 0) > self._longest_pause() - self._asked and not is_quick:
                message = f"The server asks us to wait {asked:.0f} s. Try again then"
                raise self.error(message, status, OutageError if self._is_origin() else FetchError)
            if status in retry.THROTTLING or asked:
                self._client.observer.throttled()
                # A pause that this request will not sit out would hold up those like it.
                self._limits.throttled(reply.host, None if is_quick else asked)
        finally:
            self._client.finish(reply)
        await self._after_failure(is_quick)

    def _longest_pause(self) -> float:
        return max(retry.LONGEST_WAIT, self._outages.patience)

    async def after_error(self, error: BaseException) -> None:
        if retry.out_of_descriptors(error) and self._slept < _DESCRIPTOR_WAIT:
            self._limits.out_of_descriptors()
            self._slept += 0.1
            return await asyncio.sleep(0.1)
        self._last = _Failure(self._explain(error), None, error)
        try:
            return await self._after_failure(self._is_quick())
        finally:
            self._last = self._last._replace(error=None)  # Its traceback holds our caller's blob.

    def _is_quick(self) -> bool:
        """Whether the last failure is not worth the usual retries."""
        status, record = self._last.status, self._health.read(self._host.tag)
        if self._is_check:
            is_serving = time.monotonic() - record.answered_at < _SERVING
            is_busy = status == 503 and is_serving and self._last.asked < _LONG_PAUSE
            return not (status == 429 or is_busy)
        if not self._is_hasty():
            return False
        if status == 429 and self._is_origin():
            return False
        is_busy = status in retry.THROTTLING and self._last.asked <= silence.PATIENCE
        return not (is_busy and record.answered_at)

    async def _after_failure(self, is_quick: bool) -> None:
        host, last, now = self._host, self._last, time.monotonic()
        before, self._failed_at = self._failed_at or self._began, now
        self._troubled_since = self._troubled_since or now
        host.failing += not self._was_answered
        self._broken += self._was_answered
        if self._is_probe:
            raise self._failed() from None
        self._health.recall(host)
        if self.count == 1 and (last.status in retry.UNAVAILABLE or isinstance(last.error, HungUp)):
            host.unavailable += self._began > self._health.read(host.tag).answered_at
        wait = await (self._quick_wait() if is_quick else self._usual_wait(before))
        self._client.observer.retried()
        wait, self._progressed = 0.0 if self._progressed else wait, False
        await asyncio.sleep(wait)

    async def _quick_wait(self) -> float:
        host, (_, status, error, asked) = self._host, self._last
        is_unreachable = (
            error is not None and not self._was_answered and retry.is_unreachable(error)
        )
        is_final = is_unreachable or isinstance(error, TimeoutError)
        is_final |= not self._is_check and asked > silence.PATIENCE
        self._failures += 1
        if not is_final and self._failures <= min(
            _QUICK_RETRIES, self._client.options.most_retries
        ):
            return _QUICK_WAIT * retry.backoff(self._failures)
        if self._is_check:
            raise self._failed() from self._cause()
        if status == 429 or asked:
            self._dead.remember(host.tag, status or Cause.BROKEN, asked)
        elif is_unreachable and await self._outages.is_cut_off(self._failed_at):
            return self._outage_wait(self._outages.network)
        elif is_unreachable and self._outages.is_just_back():
            return _AFTER_OUTAGE
        elif is_unreachable and await self._is_host_dead():
            is_silent = isinstance(error, TimeoutError)
            self._dead.remember(host.tag, Cause.SILENT if is_silent else Cause.UNREACHABLE)
        elif not isinstance(error, silence.Silent):
            self._dead.remember(link(self._url), status or Cause.BROKEN)
        failure = self._failed()
        failure.is_hasty = True
        raise failure from self._cause()

    async def _is_host_dead(self) -> bool:
        """One that has answered may only redirect to a dead one, or hang on this link."""
        if not self._health.read(self._host.tag).answered_at or self._dead.find(self._host.tag):
            return True
        return await self._outages.is_down(self._host, self._url, self._failed_at, quickly=True)

    async def _usual_wait(self, before: float) -> float:
        """`before` is when the attempt before this one failed, or else when this one began."""
        host, outages, (_, status, error, asked) = self._host, self._outages, self._last
        record, now, is_origin = self._health.read(host.tag), self._failed_at, self._is_origin()
        patience, troubled = outages.patience * is_origin, now - self._troubled_since
        may_be_down = (
            is_origin and record.answered_at and not (self._was_answered or self._is_check)
        )
        # A service's name may go with the service, and come back with it.
        is_name_gone = isinstance(error, socket.gaierror) and may_be_down
        if error is not None and not (retry.error_may_pass(error) or is_name_gone):
            raise self._failed() from self._cause()
        if patience and troubled > _MOST_OUTAGES * patience:
            raise self._outage(host) from self._cause()
        # While others get through after failing, a failure says nothing about this link.
        is_luck = record.recovered_at > before and troubled < patience and not self._was_answered
        is_throttled = status in retry.THROTTLING
        self._throttled = min(self._throttled, self._failures) + (is_throttled and not is_luck)
        self._failures += not is_luck
        is_serving = now - record.answered_at < _SERVING
        if status == 429 and patience:
            if not asked and now - max(self._troubled_since, record.recovered_at) > patience:
                raise self._outage(host)
        else:
            forgiven = self._throttled if patience and not is_throttled else 0
            is_over = self._failures - forgiven > self._retries(record.answered_at, is_origin)
            is_suspect = record.answered_at < before and not (status == 503 and is_serving)
            is_suspect &= host.failing >= _SUSPICIOUS or retry.is_unreachable(error)
            if may_be_down and status != 429 and (is_over or (patience and is_suspect)):
                if await outages.is_down(host, self._url, now):
                    return self._outage_wait(host)
            if is_over:
                return await self._give_up(is_origin)
        self._asked += asked * (status != 429)
        if asked >= _LONG_PAUSE and status is not None:
            outages.note_long_pause(host, status, asked)
        return asked + retry.backoff(max(1, self._failures))

    def _retries(self, answered_at: float, is_origin: bool) -> int:
        if not is_origin and self._dead.find(self._host.tag):
            return 0
        is_crowded = self._last.status in retry.THROTTLING and answered_at > self._troubled_since
        return self._client.options.most_retries * (_CROWDED if is_crowded else 1)

    async def _give_up(self, is_origin: bool) -> float:
        """Returns only if it is the network that is down, or has just been."""
        host, (_, status, error, _), share = self._host, self._last, self._share()
        is_unreachable = not self._was_answered and retry.is_unreachable(error)
        if self._is_check:
            raise self._failed() from self._cause()
        if is_unreachable and not is_origin and await self._outages.is_cut_off(self._failed_at):
            return self._outage_wait(self._outages.network)
        if is_unreachable and self._outages.is_just_back():
            return _AFTER_OUTAGE
        is_outage = status == 429 and is_origin
        if not self._health.read(host.tag).answered_at:
            is_all = not self._health.read(NETWORK).answered_at if share is None else is_origin
            is_outage |= is_all and (is_unreachable or host.unavailable >= LINKS_FOR_OUTAGE)
        if is_unreachable and not is_origin and await self._is_host_dead():
            self._dead.remember(host.tag, Cause.UNREACHABLE)
        if share is not None and not is_outage:
            self._dead.remember(link(self._url), status or Cause.BROKEN)
        raise self._failed(OutageError if is_outage else FetchError) from self._cause()

    def _outage_wait(self, down: Heard) -> float:
        """The waiting itself is at the start of the next attempt."""
        if self._outages.has_run_out(down):
            raise self._outage(down) from self._cause()
        self._failures = 0
        return 0.0

    def _outage(self, down: Heard) -> FetchError:
        what, (message, status, _, _) = down.name or "The network", self._last
        state = "has kept throttling" if status == 429 else "is down"
        waited = (
            f"Waited {patience:g} s" if (patience := self._outages.patience) else "Did not wait"
        )
        return self.error(
            f"{what} {state}. {waited} for it. {message.rpartition('. ')[0] or message}."
            " Try again when it is back, or raise HttpOptions(outage_timeout=...)",
            status,
            OutageError,
        )

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, silence.Silent):
            return "The host did not reply. Check the server and the network"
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

    def _cause(self) -> BaseException | None:
        """Only errors of the operating system are sure not to show the URL with its secrets."""
        error = self._last.error
        return error if isinstance(error, OSError) and "://" not in str(error) else None

    def _failed(self, kind: type[FetchError] = FetchError) -> FetchError:
        return self.error(self._last.message, self._last.status, kind)

    def error(
        self, message: str, status: int | None = None, kind: type[FetchError] = FetchError
    ) -> FetchError:
        if status in (404, 410):
            kind = NotFoundError
            if self._dead.shares() is not None:
                self._dead.remember(link(self._url), status)
        return kind(message, url=urls.redact(self._url), status=status, attempts=self.count)
