"""Telling an outage from a broken link, and waiting it out.

One failing request cannot tell the two apart, so it asks for a *witness*: an object that the host
has served before. If that fails too the host is down, and the machine's requests for it wait at a
gate, through which one goes now and then as a probe. The network is judged likewise, by witnesses
on several hosts.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from aiocache.errors import CacheError
from aiocache.fetchers.base import Body, Changed, NoRanges, Request
from aiocache.fetchers.http.health import NETWORK, WITNESSES, Health, Heard, Record, log
from aiocache.fetchers.options import HttpOptions

#: In a job that has no more hosts than this, each is an origin. In others, those with this share.
FEW_HOSTS, ORIGIN_SHARE = 16, 0.05
#: Seconds between probes: this part of the outage so far, within these bounds.
_PROBE_PART, _PROBE_LEAST, _PROBE_MOST = 0.25, 0.5, 5.0
_POLL = 0.1
#: Seconds after which a wait is first logged, and between lines.
_LOG_AFTER, _LOG_EVERY = 1.0, 60.0
#: A CDN may have the witness while the origin behind it is down. So many links outweigh it.
LINKS_FOR_OUTAGE = 16


class Outages:
    def __init__(
        self, options: HttpOptions, health: Health, open: Callable[[Request], Awaitable[Body]]
    ) -> None:
        #: Seconds for which an outage is waited out.
        self.patience = options.outage_wait
        self._health, self._open = health, open
        self.network = Heard(NETWORK.decode())
        #: An outage that nobody has confirmed for so long is no longer known to go on.
        self._forgotten = 60 + 3 * options.stall_timeout

    def is_origin(self, host: Heard) -> bool:
        """Whether the job rests on it, going by the replies so far."""
        network = self._health.read(NETWORK)
        if network.hosts <= FEW_HOSTS:
            return True
        return self._health.read(host.tag).replies >= max(FEW_HOSTS, ORIGIN_SHARE * network.replies)

    async def is_down(self, host: Heard, url: str, since: float, *, quickly: bool = False) -> bool:
        """For a request for `url` that failed at `since`."""
        shared = self._health.read(host.tag).witness.decode(errors="replace")
        others = [each for each in (*host.witnesses, shared) if each and each != url]
        requests = [Request(each, 0, 1, is_check=quickly) for each in others[:1]]
        return await self._judge(
            host, requests if host.unavailable < LINKS_FOR_OUTAGE else [], since
        )

    async def is_cut_off(self, since: float) -> bool:
        """Whether no host can be reached. A job with too few hosts cannot tell."""
        found = dict.fromkeys(self._health.read(name).witness for name in WITNESSES)
        known = [each.decode(errors="replace") for each in found if each]
        if len(known) < len(WITNESSES) - 1:
            return False
        if self._health.read(NETWORK).reached_at < since:
            await asyncio.sleep(_POLL)  # A reply to anyone saves asking.
        requests = [Request(each, 0, 1, is_check=True) for each in known]
        return await self._judge(self.network, requests, since)

    def is_just_back(self) -> bool:
        """Routes return unevenly, so a host that cannot be reached now may not be dead."""
        back_at = self._health.read(NETWORK).back_at
        return bool(back_at) and time.monotonic() - back_at < _PROBE_MOST

    async def _judge(self, host: Heard, witnesses: list[Request], since: float) -> bool:
        def is_up(record: Record) -> bool:
            return (record.reached_at if host is self.network else record.answered_at) > since

        if is_up(self._health.read(host.tag)):
            return False
        async with host.asking:
            while not is_up(record := self._health.read(host.tag)):
                if record.down_since and record.down_at > since - _PROBE_LEAST / 2:
                    return True
                if not witnesses:
                    self._note_down(host)
                    return True
                await asyncio.create_task(self._ask(witnesses.pop(0)))
        return False

    async def _ask(self, request: Request) -> None:
        """If there is an answer, the host's record shows it."""
        self._health.probes.add(task := asyncio.current_task())
        try:
            with contextlib.suppress(CacheError, NoRanges, Changed):
                (await self._open(request)).close()
        finally:
            self._health.probes.discard(task)

    def _note_down(self, host: Heard) -> None:
        now, record = time.monotonic(), self._health.write(host.tag)
        if not self._lasts(record, now):
            record.down_since, record.next_probe = now, now + _PROBE_LEAST
        record.down_at = now

    def _lasts(self, record: Record, now: float) -> bool:
        return bool(record.down_since) and now - record.down_at < self._forgotten

    def is_waited_for(self, host: Heard) -> bool:
        now, record = time.monotonic(), self._health.read(host.tag)
        return self._lasts(record, now) and now - record.down_since < self.patience

    def has_run_out(self, host: Heard) -> bool:
        now, record = time.monotonic(), self._health.read(host.tag)
        return self._lasts(record, now) and now - record.down_since >= self.patience

    async def wait(self, host: Heard) -> bool:
        """Until the outage is over, or it is the caller's turn to probe. False if time is up."""
        async with host.gate:
            while self._lasts(record := self._health.read(host.tag), now := time.monotonic()):
                if (seconds := now - record.down_since) >= self.patience:
                    return False
                if seconds > _LOG_AFTER and self._may_log(host, now):
                    log.warning(
                        "%s is down. Waiting for it, for up to %.0f s more"
                        " (HttpOptions outage_timeout=).",
                        host.name or "The network",
                        self.patience - seconds,
                    )
                if now >= record.next_probe:
                    gap = min(_PROBE_MOST, max(_PROBE_LEAST, _PROBE_PART * seconds))
                    self._health.write(host.tag).next_probe = now + gap
                    break
                await asyncio.sleep(_POLL)
        return True

    def _may_log(self, host: Heard, now: float) -> bool:
        if (last := self._health.read(host.tag).logged_at) and now - last < _LOG_EVERY:
            return False
        self._health.write(host.tag).logged_at = now
        return True

    def note_long_pause(self, host: Heard, status: int, seconds: float) -> None:
        if self._may_log(host, now := time.monotonic()):
            log.warning("%s answers %d and asks for a wait of %.0f s.", host.name, status, seconds)
        if status != 429:
            self._health.write(host.tag).away_until = now + seconds

    def is_known_down(self, host: Heard) -> bool:
        """It is not, once a probe is overdue."""
        now, records = time.monotonic(), map(self._health.read, (host.tag, NETWORK))
        return any(
            now < record.away_until or (record.down_since and now < record.next_probe + 2 * _POLL)
            for record in records
        )
