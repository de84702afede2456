"""Keeping one service's credentials fresh, off the event loop.

One look-up at a time serves every request. It starts halfway through the credentials' life, and
requests go on with the old ones meanwhile. After a look-up that failed or changed nothing there is
a back-off, so that a million refused requests do not each run a command or ask a metadata server.
"""

from __future__ import annotations

import asyncio
import math
import time

from aiocache._process.threads import in_thread
from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused
from aiocache.fetchers.buckets.base import Found, Grant, Service

#: Seconds that a look-up may take. It may be waiting for somebody to touch a security key.
_LOOKUP_TIMEOUT = 120.0
#: A back-off is so many times as long as the look-up took, within a limit in seconds.
_BACKOFF, _LONGEST_BACKOFF = 10, 30.0
#: Seconds between tries at a refresh, while the old credentials still work.
_RETRY = 10.0


class Credentials:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._lookup: asyncio.Task[None] | None = None
        self._failure = ""
        self._back_off_until = 0.0

    def at_hand(self) -> Grant | None:
        """The credentials, unless it is time to look them up."""
        grant = self._service.grant
        return (
            grant
            if grant is not None and time.time() < min(grant.refresh_at, grant.expires_at)
            else None
        )

    async def current(self) -> Grant:
        grant, now = self._service.grant, time.time()
        if grant is not None and now < grant.expires_at:
            if now >= grant.refresh_at:
                grant.refresh_at = now + _RETRY
                self._start(afresh=False)
            return grant
        if not (self._failure and self._is_backing_off()):
            await self._look_up(afresh=False)
        if self._failure or self._service.grant is None:
            raise Refused(self._failure)
        return self._service.grant

    async def renew(self, refused: Grant) -> bool:
        """Whether there are now other credentials than those refused."""
        if self._lookup is not None:
            await self._look_up(afresh=False)
        if not self._is_replaced(refused) and not self._is_backing_off():
            await self._look_up(afresh=True)
        if self._failure and not self._is_replaced(refused):
            raise Refused(self._failure)
        return self._is_replaced(refused)

    def _is_replaced(self, refused: Grant) -> bool:
        grant = self._service.grant
        return grant is not None and bool(grant.secret != refused.secret)

    def _is_backing_off(self) -> bool:
        return time.monotonic() < self._back_off_until

    def _start(self, afresh: bool) -> asyncio.Task[None]:
        if self._lookup is None:
            self._lookup = asyncio.create_task(self._run(afresh))
        return self._lookup

    async def _look_up(self, afresh: bool) -> None:
        await asyncio.shield(self._start(afresh))

    async def _run(self, afresh: bool) -> None:
        began, in_vain = time.monotonic(), True
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT):
                found = await in_thread(self._service.find_credentials, afresh)
            in_vain = not self._adopt(found) and afresh
            self._failure = ""
        except Exception as error:
            self._failure = self._explain(error)
        finally:
            self._lookup, now = None, time.monotonic()
            self._back_off_until = now + min(_LONGEST_BACKOFF, _BACKOFF * (now - began)) * in_vain

    def _adopt(self, found: Found) -> bool:
        """Whether they differ from the last."""
        old, now = self._service.grant, time.time()
        if found.secret is not None:
            grant = Grant(found.secret, now + found.seconds / 2, now + found.seconds * 0.9)
        elif old is not None and old.secret is not None and now < old.expires_at:
            return False  # A metadata server that is busy looks like none at all.
        else:
            grant = Grant(None, math.inf, math.inf)
        self._service.grant = grant
        return old is None or bool(old.secret != grant.secret)

    def _explain(self, error: Exception) -> str:
        """The vendor's own error is not kept, as it may quote a token endpoint's reply."""
        if isinstance(error, Refused):
            return str(error)
        said = urls.hide_secrets(str(error))[:400].rstrip(".")
        cause = f"{type(error).__name__}: {said}" if said else type(error).__name__
        service = self._service
        return f"The credentials for {service.name} cannot be loaded ({cause}). {service.login}"

    async def close(self) -> None:
        if (lookup := self._lookup) is not None:
            lookup.cancel()
            await asyncio.wait([lookup])
