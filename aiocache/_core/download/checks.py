"""Asking a source whether a cached copy is current, and going on without its answer."""

from __future__ import annotations

import asyncio
import contextlib
import time
import warnings
from collections.abc import Callable, Iterable
from itertools import islice

from aiocache._core import keys
from aiocache._core.archives.editions import MemberRule
from aiocache._core.freshness import Rule, confirm
from aiocache._core.keys import Keys, Target
from aiocache._core.schedule.pending import Outcome, PendingDownload, Stored
from aiocache._core.services import Services
from aiocache.errors import CacheWarning, FetchError, NotFoundError
from aiocache.fetchers import owners, urls
from aiocache.fetchers.base import FirstRequest, NoRanges, NotModified, Refused, Request, Version
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log.records import Entry
from aiocache.stores.since import ANY_TIME, Summary
from aiocache.stores.tiers import Tiers

#: Seconds for which confirmations gather, unless there are this many.
_GATHER, _BATCH = 0.004, 64


def may_excuse(target: Target, old: Entry | Summary) -> bool:
    return isinstance(target.since, Rule) and target.since.may_excuse(old.meta)


def owns(target: Target, old: Entry | Summary) -> bool:
    return not isinstance(target.since, Rule) or target.since.owns(old.meta)


def is_doubted(target: Target) -> bool:
    return isinstance(target.since, Rule) and target.since.is_doubted


def to_ask_about(target: Target, old: Entry | Summary) -> Version:
    """Two tenants' objects may well have the same date."""
    version = Version.decode(old.meta)
    return version if owns(target, old) else version._replace(modified="")


def is_same(version: Version, size: int | None, old: Version, old_size: int) -> bool:
    """For a server that ignores conditions, or whose 304 does not say which version it has."""
    return size == old_size and version.validator == old.validator != ""


async def excuse(
    services: Services, target: Target, old: Entry | Summary, error: FetchError
) -> bool:
    """The check of `old` has failed. Returns whether the copy is to be used as it is."""
    has_answered = isinstance(error, NotFoundError) or error.status in (200, 203, 206)
    if has_answered or not may_excuse(target, old):
        return False
    assert isinstance(target.since, Rule)
    target.since.excuse(old.key)
    services.freshness.failed(target.url, error)
    host = services.settings.schemes.host(target.url)
    if ((job := services.settings.job).name, host) not in services.warned:
        services.warned.add((job.name, host))
        if (await services.once(f"unchecked {job.name} {host}", job.began))[1]:
            message = (
                f"Cached copies from {host or 'a local source'} cannot be checked, so they are used"
                f" as they are and may be out of date. {error}"
            )
            warnings.warn(message, CacheWarning, stacklevel=1)
    return True


async def identify(services: Services, target: Target) -> None:
    """Bring the target's rule up to date: its host may have failed since, or the `auth` hook's
    credentials may not be known yet. The first that it gives on the machine stand for the whole
    job, since it may give each worker a token of its own. A member's rule must know the version of
    its archive."""
    if isinstance(target.since, MemberRule):
        await services.members.identify(target.url)
        target.since = services.freshness.since(target.url)
        if target.old is not None:
            target.ticket = None  # That copy may do after all.
    if not isinstance(target.since, Rule):
        return
    if target.since.is_per_job and services.freshness.is_resting(target.url):
        target.since, target.ticket = services.freshness.since(target.url, target.is_list), None
    freshness, job = services.freshness, services.settings.job
    if not (isinstance(target.since, Rule) and services.settings.http.auth is not None):
        return
    if freshness.owners.awaits_hook(target.url):
        origin, of_hook = urls.origin(target.url), b""
        with contextlib.suppress(Refused):  # The request itself will say what is wrong.
            of_hook = owners.digest(await services.hook_headers(target.url)).encode()

        async def own() -> bytes:
            return of_hook

        if of_hook:
            of_hook, _ = await services.once(f"owner {job.name} {origin}", job.began, own)
        freshness.owners.learn(origin, of_hook.decode())
    if target.since.owner != freshness.owners.of(target.url):
        target.since, target.ticket = freshness.since(target.url, target.is_list), None


async def is_current(services: Services, target: Target, old: Entry | Summary, size: int) -> bool:
    """Ask, and read no body. `old` describes an object of `size` bytes, and will be
    accepted from now on if this returns True."""
    known, asked = to_ask_about(target, old), time.time()
    stop = 1 if known.ranges else None
    request = Request(target.url, 0, stop, None, known, FirstRequest(), may_excuse(target, old))
    try:
        with contextlib.closing(await services.open(request)) as body:
            if not is_same(body.version, body.size, known, size):
                return False
    except NotModified:
        services.counts[Count.not_modified] += 1
    except NoRanges:
        return False
    except FetchError as error:
        if await excuse(services, target, old, error):
            return True
        raise
    services.freshness.answered(target.url)
    await services.io(confirm, services.tiers, [(target.since, old)], asked)
    return True


def vouch(tiers: Tiers, handle_keys: Keys, listed: Iterable[tuple[str, str]], asked: float) -> bool:
    """Confirm the copies whose ETag is the one that a listing has just given for their URL. Returns
    whether any of the URLs has a copy. It blocks."""
    remaining, is_any_cached = iter(listed), False
    while some := list(islice(remaining, 1024)):
        wanted = {}
        for url, etag in some:
            with contextlib.suppress(FetchError):
                if etag and (key := handle_keys.of_url(url)):
                    wanted[key] = wanted[keys.outline(key)] = url, etag.strip('"')
        confirmed, changed = [], []
        for found in tiers.summaries(list(tiers.listed(list(wanted)))):
            (url, etag), is_any_cached = wanted[found.key], True
            is_accepted = (since := handle_keys.since(url)).accepts(tiers, found)
            if Version.decode(found.meta).etag.strip('"') == etag:
                confirmed += [] if is_accepted else [(since, found)]
            elif is_accepted and handle_keys.freshness.has_listed():
                changed.append((found.key, found.checksum))
        confirm(tiers, confirmed, asked)
        tiers.confirm(changed, 0.0)  # An earlier listing of this job may have confirmed them.
    return is_any_cached


class Confirmations:
    """Replies of "not modified" on the plain path, noted in the tiers a batch at a time. For each
    download it calls `finish`, or `start_over` if the copy has gone meanwhile."""

    def __init__(
        self,
        services: Services,
        finish: Callable[[PendingDownload, Outcome], None],
        start_over: Callable[[PendingDownload], None],
    ) -> None:
        self._services = services
        self._finish = finish
        self._start_over = start_over
        self._loop = asyncio.get_running_loop()
        self._waiting: list[PendingDownload] = []
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[None] | None = None

    def add(self, download: PendingDownload, *, is_last: bool) -> None:
        """`is_last` says that no other reply is worth waiting for."""
        self._waiting.append(download)
        if self._task is None:
            if is_last or len(self._waiting) >= _BATCH:
                self._flush()
            elif self._timer is None:
                self._timer = self._loop.call_later(_GATHER, self._flush)

    def _flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._waiting and self._task is None:
            self._task = asyncio.Task(self._note_all())

    async def _note_all(self) -> None:
        try:
            while batch := self._waiting[:_BATCH]:
                del self._waiting[:_BATCH]
                outcomes: list[Outcome | bool]
                try:
                    outcomes = await self._services.io(self._note, batch)
                except Exception as error:
                    outcomes = [error] * len(batch)
                for download, outcome in zip(batch, outcomes, strict=True):
                    if download.is_done:
                        continue
                    if isinstance(outcome, bool) or (outcome is None and download.wants_entry):
                        self._start_over(download)
                    else:
                        self._finish(download, outcome)
        finally:
            self._task = None

    def _note(self, batch: list[PendingDownload]) -> list[Outcome | bool]:
        tiers = self._services.tiers
        olds = [each.target.old for each in batch if each.target.old is not None]
        confirmed = [(each.target.since, old) for each, old in zip(batch, olds, strict=True)]
        confirm(tiers, confirmed, min(each.asked for each in batch))
        tiers.promote({each.target.key: ANY_TIME for each in batch if _is_read(each)})
        return [self._entry(each) if each.wants_entry else None for each in batch]

    def _entry(self, download: PendingDownload) -> Stored | bool:
        target = download.target
        found = self._services.tiers.peek(target.key, ANY_TIME)
        is_it = isinstance(found, Entry) and target.old and found.checksum == target.old.checksum
        return found if found and is_it else False

    async def close(self) -> None:
        self._flush()
        if self._task is not None:
            await asyncio.wait([self._task])


def _is_read(download: PendingDownload) -> bool:
    return download.to_memory or any(waiter.will_read for waiter in download.waiters)
