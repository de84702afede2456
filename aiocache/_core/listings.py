"""The objects that a prefix or a glob stands for.

A listing is always asked for, so that new objects are seen and all machines of a job agree. It is
also kept, for a job that cannot ask: one that is offline, or has no network or no credentials.

A kept listing is the line `aiocache-listing VERSION TIME`, then a JSON array of its keys, deflated.
"""

from __future__ import annotations

import json
import time
import warnings
import zlib
from typing import NamedTuple

from aiocache._core import keys, values
from aiocache._core.operations import Operations
from aiocache._core.schedule.engine import Engine
from aiocache.errors import CacheWarning, FetchError, FormatError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused, refusal_of
from aiocache.fetchers.globs import Glob
from aiocache.stores.tiers import Tiers

FORMAT = 1


class _Kept(NamedTuple):
    made: float
    packed: bytes


async def matches(operations: Operations, pattern: str) -> list[str]:
    """The URLs of the objects that match, in order of code points. There is at least one."""
    handle = operations.handle
    try:
        handle.settings.schemes.check(urls.scheme(pattern))
        root, rest = handle.settings.schemes.split(pattern)
        listing = _Listing(operations, root, rest)
        found = await listing.keys()
    except Refused as refusal:
        raise refusal_of(pattern, refusal) from refusal.__cause__
    if not found:
        message = "No object matches this pattern. Check it; a * does not cross a /, and ** does"
        raise NotFoundError(message, url=urls.redact(pattern))
    return [root + key for key in found]


class _Listing:
    def __init__(self, operations: Operations, root: str, pattern: str) -> None:
        self._runner = operations.runner
        self._handle = operations.handle
        self._root = root
        self._pattern = pattern
        self._glob = Glob(pattern)
        self._shown = urls.redact(root + pattern)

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
            if kept is None or not since <= kept.made <= time.time():
                found = await self._glob.search(engine.services.lister(self._root), self._root)
                kept = await engine.io(_keep, engine.tiers, key, found)
            return kept
        finally:
            engine.claims.release(key)

    def _newest(self, tiers: Tiers) -> _Kept | None:
        """Of this pattern, or of a prefix that holds all of its matches."""
        patterns = {self._pattern, *self._glob.prefixes()}
        found = [self._load(tiers, self._key(each)) for each in patterns]
        return max(filter(None, found), default=None)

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
        return _Kept(float(rest[0]), packed)

    def _unpack(self, kept: _Kept) -> list[str]:
        return self._glob.select(json.loads(zlib.decompress(kept.packed)))


def _keep(tiers: Tiers, key: bytes, found: list[str]) -> _Kept:
    packed = zlib.compress(json.dumps(found).encode(), 1)
    kept = _Kept(time.time(), packed)
    values.put(tiers, key, f"aiocache-listing {FORMAT} {kept.made!r}\n".encode() + packed)
    return kept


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
