"""The objects that a prefix or a glob stands for.

A listing is always asked for, so that new objects are seen and all machines of a job agree. It is
also kept, for a job that cannot ask: one that is offline, or has no network or no credentials.

As its pages arrive, their ETags confirm the cached copies, which then need no request of their own.

A kept listing is the line `aiocache-listing VERSION TIME [OWNER]`, then a JSON array of its keys,
deflated.
"""

from __future__ import annotations

import asyncio
import json
import math
import time
import warnings
import zlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from aiocache._core import keys, values
from aiocache._core.download.checks import vouch
from aiocache._core.operations import Operations
from aiocache._core.schedule.engine import Engine
from aiocache._formats.zip import Directory
from aiocache._process.tasks import each_of
from aiocache.errors import CacheWarning, FetchError, FormatError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused, refusal_of
from aiocache.fetchers.buckets.base import Page
from aiocache.fetchers.globs import Glob, is_pattern
from aiocache.stores.log.transaction import guarded
from aiocache.stores.tiers import Tiers

FORMAT = 1
#: Where macOS puts the attributes of the files that it zips.
_MAC_EXTRAS = "__MACOSX/"
_ARCHIVES_AT_ONCE = 16


class _Kept(NamedTuple):
    made: float
    packed: bytes
    #: Tells apart the tenants of a server, whose buckets may have the same names.
    owner: str


async def matches(operations: Operations, pattern: str) -> list[str]:
    """The URLs of the objects that match, in order of code points. There is at least one."""
    if urls.is_member(pattern):
        return await _members(operations, pattern)
    handle = operations.handle
    try:
        handle.settings.schemes.check(urls.scheme(pattern))
        root, rest = handle.settings.schemes.split(pattern)
        listing = _Listing(operations, root, rest)
        found = await listing.keys()
    except Refused as refusal:
        raise refusal_of(pattern, refusal) from refusal.__cause__
    handle.keys.freshness.note_listing(handle.attach())
    if not found:
        raise _no_match(pattern)
    return [root + key for key in found]


def _no_match(pattern: str, more: str = "") -> NotFoundError:
    message = "No object matches this pattern. Check it; a * does not cross a /, and ** does"
    return NotFoundError(message + more, url=urls.redact(pattern))


async def _members(operations: Operations, pattern: str) -> list[str]:
    """Archive by archive, if those are a pattern too."""
    operations.target(pattern)  # It refuses what is not allowed, such as a command.
    name, source = urls.split_member(pattern)
    name = urls.member_name(name)
    glob, is_many = Glob(name), is_pattern(source) and not urls.is_member(source)

    def select(directory: Directory, archive: str) -> list[str]:
        names = directory.names(glob.prefixes()[-1])
        if _MAC_EXTRAS not in name:
            names = (each for each in names if not each.startswith(_MAC_EXTRAS))
        return [f"{urls.ZIP}{each}::{archive}" for each in glob.select(names)]

    async def in_all(engine: Engine) -> list[tuple[list[str], str]]:
        async def in_one(archive: str) -> tuple[list[str], str]:
            directory = await engine.services.members.directory(archive)
            return await engine.io(select, directory, archive), next(directory.names(), "")

        return await each_of(in_one, archives, _ARCHIVES_AT_ONCE)

    archives = await matches(operations, source) if is_many else [source]
    listed = await operations.runner.on_loop(in_all)
    if found := [url for some, _ in listed for url in some]:
        return found
    raise _no_match(pattern, f". The first member is {listed[0][1][:200]!r}")


class _Listing:
    def __init__(self, operations: Operations, root: str, pattern: str) -> None:
        self._runner = operations.runner
        self._handle = operations.handle
        self._root = root
        self._pattern = pattern
        self._glob = Glob(pattern)
        self._shown = urls.redact(root + pattern)
        self._owner = self._handle.keys.freshness.owners.of(root)

    async def keys(self) -> list[str]:
        settings, blocking = self._handle.settings, self._runner.blocking
        tiers, key = self._handle.attach(), self._key(self._pattern)
        if settings.offline:
            if (kept := await blocking(self._newest, tiers)) is None:
                raise Refused(
                    "No listing of this pattern is cached, and the cache is offline. Prefetch the"
                    " pattern first, or pass offline=False"
                )
            return await blocking(self._unpack, kept)
        since = time.time() - (settings.revalidate_after or 0)
        try:
            kept = await self._runner.on_loop(lambda engine: self._ask(engine, key, since))
        except FetchError as error:
            if isinstance(error, NotFoundError) or not (
                kept := await blocking(self._newest, tiers)
            ):
                raise
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(kept.made))
            message = f"{self._shown} cannot be listed, so its listing of {when} is used. {error}"
            warnings.warn(message, CacheWarning, stacklevel=2)
        return await blocking(self._unpack, kept)

    def _key(self, pattern: str) -> bytes:
        return keys.of_listing(self._handle.keys.name(self._root + pattern))

    async def _ask(self, engine: Engine, key: bytes, since: float) -> _Kept:
        """Those who ask while a listing is under way, in any process, share it."""
        await engine.claims.claim(key)
        try:
            kept = await engine.io(self._load, engine.tiers, key)
            if kept and kept.owner == self._owner and since <= kept.made <= time.time():
                return kept
            lister = _Vouching(engine, self._handle.keys)
            try:
                found = await self._glob.search(lister, self._root)
            finally:
                await lister.settle()
            # A job that began meanwhile cannot use its first confirmations, so must not share it.
            made = lister.began if lister.met_copies else time.time()
            return await engine.io(_keep, engine.tiers, key, found, made, self._owner)
        finally:
            engine.claims.release(key)

    def _newest(self, tiers: Tiers) -> _Kept | None:
        """Of this pattern, or of a prefix that holds all of its matches."""
        patterns = {self._pattern, *self._glob.prefixes()}
        found = [self._load(tiers, self._key(each)) for each in patterns]
        is_anyones = self._handle.settings.offline or not self._owner
        usable = (
            each for each in found if each and (is_anyones or each.owner in ("", self._owner))
        )
        return max(usable, default=None)

    def _load(self, tiers: Tiers, key: bytes) -> _Kept | None:
        if (stored := values.lookup(tiers, key)) is None:
            return None
        head, _, packed = bytes(stored).partition(b"\n")
        _, version, *rest = head.decode(errors="replace").split()
        if version != str(FORMAT):
            raise FormatError(
                f"its cached listing has format {version}, and this aiocache reads {FORMAT}."
                " Upgrade aiocache-loader, or use another cache directory.",
                file=self._shown,
            )
        return _Kept(float(rest[0]), packed, "".join(rest[1:]))

    def _unpack(self, kept: _Kept) -> list[str]:
        return self._glob.select(json.loads(zlib.decompress(kept.packed)))


class _Vouching:
    """A lister that has each page confirm the cached copies, while the next is on its way."""

    def __init__(self, engine: Engine, handle_keys: keys.Keys) -> None:
        self._engine = engine
        self._keys = handle_keys
        self._turn = asyncio.Lock()
        self._work: asyncio.Task[bool] | None = None
        #: Whether any of the objects was cached.
        self.met_copies = False
        self.began = time.time()

    async def pages(self, root: str, prefix: str, deep: bool) -> AsyncIterator[Page]:
        services = self._engine.services
        async for page in services.lister(root).pages(root, prefix, deep):
            if page.etags and services.settings.revalidate_after != math.inf:
                async with self._turn:
                    await self.settle()
                    self._work = asyncio.create_task(services.io(self._vouch, root, page))
            yield page

    async def settle(self) -> None:
        if self._work is not None:
            work, self._work = self._work, None
            self.met_copies |= await work

    def _vouch(self, root: str, page: Page) -> bool:
        tiers = self._engine.tiers
        listed = ((root + key, etag) for key, etag in zip(page.keys, page.etags, strict=True))
        return not _is_empty(tiers) and vouch(tiers, self._keys, listed, self.began)


def _is_empty(tiers: Tiers) -> bool:
    headers = (guarded(log, log.header) for log in (tiers.shared, tiers.disk) if log is not None)
    return not (tiers.memory.entries or any(header and header.entries for header in headers))


def _keep(tiers: Tiers, key: bytes, found: list[str], made: float, owner: str) -> _Kept:
    packed = zlib.compress(json.dumps(found).encode(), 1)
    head = f"aiocache-listing {FORMAT} {made!r} {owner}".rstrip()
    values.put(tiers, key, f"{head}\n".encode() + packed)
    return _Kept(made, packed, owner)


async def folder(operations: Operations, root: str, prefix: str, *, any_one: bool) -> list[str]:
    """The names of the objects and folders right under `prefix`. This listing is not kept."""

    async def ask(engine: Engine) -> list[str]:
        names: list[str] = []
        async for page in engine.services.lister(root).pages(root, prefix, False):
            names += [key[len(prefix) :] for key in (*page.keys, *page.folders)]
            if any_one and names:
                break
        return names

    return await operations.runner.on_loop(ask)
