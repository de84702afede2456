"""`zip://MEMBER::URL`: the source of members, which are then cached like any object.

The archive itself is only an outline (see `download/ranges.py`), which a job confirms once. Its
flat directory is a value that is named after the edition, made by one process and mapped by all.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import Callable, Coroutine, Hashable
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from aiocache._core import keys, values
from aiocache._core.archives.editions import Edition, MemberRule
from aiocache._core.archives.spans import Chunks, Spans
from aiocache._core.download import checks, ranges
from aiocache._core.keys import Keys, Target
from aiocache._core.schedule.pending import Priority, Stored
from aiocache._formats import zip as zips
from aiocache._sizes import KIB
from aiocache.errors import CorruptDataError, FetchError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.base import Changed, NoRanges, NotModified, Request, Version, too_large
from aiocache.stores.blobs.blob import size_of
from aiocache.stores.since import ANY_TIME, Summary
from aiocache.stores.tiers import Tiers, head_of

if TYPE_CHECKING:
    from aiocache._core.schedule.engine import Engine

T = TypeVar("T")

#: Archives that a process keeps open. Each may pin its directory, and its copy if there is one.
_MOST_OPEN = 32
#: A larger member that is compressed is unpacked in a thread.
_UNPACKED_ON_LOOP = 128 * KIB
_STARTS = 3


class _Opened(NamedTuple):
    directory: zips.Directory
    spans: Spans


class ZipSource:
    def __init__(self, engine: Engine, handle_keys: Keys) -> None:
        self._engine = engine
        self._services = engine.services
        self._tiers = engine.tiers
        self._keys = handle_keys
        self._opened = collections.OrderedDict[Edition, _Opened]()
        self._tasks: dict[Hashable, asyncio.Task[Any]] = {}
        #: The archive last fetched whole, which no tier may have had room for.
        self._fetched: tuple[Edition, Stored] | None = None

    async def identify(self, url: str) -> None:
        """Have the rule for this member know which copies will do."""
        archive = urls.split_member(url)[1]
        try:
            await self._edition(archive)
        except FetchError:
            if not self._services.settings.offline:
                raise
            key = self._keys.of_archive(archive)
            self._rule(archive).learn(None, self._tiers, key, self._tiers.version(key), math.inf)

    async def directory(self, archive: str) -> zips.Directory:
        return (await self._current(archive))[1].directory

    async def open(self, request: Request) -> _MemberBody:
        name, archive = urls.split_member(request.url)
        edition, opened = await self._current(archive)
        if request.unless is not None and request.unless.etag == edition.token:
            raise NotModified
        if (member := opened.directory.find(urls.member_name(name))) is None:
            first = next(opened.directory.names(), None)
            example = "It is empty" if first is None else f"Its first is {first[:200]!r}"
            message = f"The archive has no such member. {example}. Check the name and its folders"
            raise NotFoundError(message, url=urls.redact(request.url), attempts=0)
        if request.is_range:
            raise NoRanges(member.size)  # Only the whole has a CRC.
        unpacker = zips.Unpacker(member, lambda: urls.redact(request.url))
        if isinstance(limit := self._services.settings.http.max_bytes, int) and member.size > limit:
            raise too_large(urls.redact(request.url), limit)
        chunks = opened.spans.chunks(member.start, member.stop)
        return _MemberBody(self, edition, member, unpacker, chunks)

    def close(self) -> None:
        self._opened.clear()
        self._fetched = None

    def _rule(self, archive: str) -> MemberRule:
        return self._services.freshness.of_members(archive)

    async def _shared(self, name: Hashable, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Members that are wanted at once wait for one task."""

        def ended(task: asyncio.Task[T]) -> None:
            del self._tasks[name]
            if not task.cancelled():
                task.exception()  # Its waiters may all have left.

        if (task := self._tasks.get(name)) is None:
            task = self._tasks[name] = self._engine.spawn(make())
            task.add_done_callback(ended)
        result: T = await asyncio.shield(task)
        return result

    async def _current(self, archive: str) -> tuple[Edition, _Opened]:
        for _ in range(_STARTS):
            edition = await self._edition(archive)
            if (opened := self._opened.get(edition)) is not None:
                self._opened.move_to_end(edition)
                return edition, opened
            try:
                return edition, await self._shared(edition, lambda: self._open(edition))  # noqa: B023
            except (Changed, NoRanges) as cause:
                await self.give_up(edition, cause)
        raise CorruptDataError(
            f"{urls.redact(archive)} changed each time its directory was read. Try again when it"
            " has stopped changing."
        )

    async def _edition(self, archive: str) -> Edition:
        rule = self._rule(archive)
        return rule.edition or await self._shared(
            (archive, id(rule)), lambda: self._confirm(archive, rule)
        )

    async def _confirm(self, archive: str, rule: MemberRule) -> Edition:
        services, tiers = self._services, self._tiers
        key, is_local = self._keys.of_archive(archive), urls.scheme(archive) == "file"
        target, found = self._keys.target(archive), None
        if not is_local:
            await checks.identify(services, target)
            await ranges.check(services, target)
        word = tiers.version(key)
        try:
            if not (is_local or (found := await services.io(_look, tiers, target))):
                await self._engine.fetch_range(target, 0, 1)
                found = await services.io(_look, tiers, target)
            if found is None:  # A local file, or a cache with no tier to keep an outline in.
                with contextlib.closing(await services.open(Request(archive, 0, 1))) as body:
                    found = Summary(key, body.size or 0, body.version.encode(), time.time(), 0)
        except NoRanges:
            found = await self._fetch_whole(target)
        age = None if target.since is ANY_TIME else services.settings.revalidate_after
        edition = _edition_of(archive, key, found)
        rule.learn(edition, tiers, key, word, math.inf if age is None else found.checked + age)
        return edition

    async def _fetch_whole(self, target: Target) -> Summary:
        whole = await self._engine.fetch(target, Priority.DEMAND, True)
        found = _summary_of(whole)
        self._fetched = _edition_of(target.url, target.key, found), whole
        return found

    async def give_up(self, edition: Edition, cause: Changed | NoRanges) -> None:
        """Make ready for another attempt, after the ranges of this edition could not be read."""

        async def start_again() -> None:
            services, target = self._services, self._keys.target(edition.url)
            self._opened.pop(edition, None)
            if isinstance(cause, NoRanges):
                await self._fetch_whole(target)
            else:
                self._fetched = None
            if target.key:
                await services.io(
                    ranges.drop_outline, self._tiers, target, lambda kept: _is_of(edition, kept)
                )
            self._rule(edition.url).forget()

        await self._shared((edition, "given up"), start_again)

    async def _open(self, edition: Edition) -> _Opened:
        services, tiers = self._services, self._tiers
        spans = Spans(services, edition, await self._whole_copy(edition), self._engine.spawn)
        key = keys.of_note(f"zip {zips.FORMAT} {edition.token}")
        flat: bytes | memoryview | None = await services.claim_unless(
            key, lambda: values.lookup(tiers, key)
        )
        if flat is None:
            try:
                flat = await self._read_directory(edition, spans)
                await services.io(values.put, tiers, key, flat)
            finally:
                services.claims.release(key)
            flat = await services.io(values.lookup, tiers, key) or flat
        opened = self._opened[edition] = _Opened(zips.Directory(flat), spans)
        if len(self._opened) > _MOST_OPEN:
            self._opened.popitem(last=False)
        return opened

    async def _whole_copy(self, edition: Edition) -> Stored | None:
        if self._fetched is not None and self._fetched[0] == edition:
            (_, whole), self._fetched = self._fetched, None
            return whole
        if (found := await self._services.io(_copy_of, self._tiers, edition)) is None:
            if not edition.version.joinable:
                raise NoRanges
        return found

    async def _read_directory(self, edition: Edition, spans: Spans) -> bytes:
        shown, tail_at = urls.redact(edition.url), max(0, edition.size - zips.TAIL)
        tail = await spans.read(tail_at, edition.size) if edition.size else bytearray()
        place = zips.find_directory(bytes(tail), edition.size, shown)
        raw = await spans.read(place.start, tail_at) if place.start < tail_at else bytearray()
        raw += tail[max(0, place.start - tail_at) :]
        del raw[place.stop - place.start :]
        return await self._services.io(zips.flatten, raw, place, shown)

    async def unpack(self, step: Callable[[bytes], bytes], data: bytes) -> bytes:
        return await self._services.io(step, data)


class _MemberBody:
    """It sends its request at the first read, so one that waits for room holds no connection."""

    confirmed = True
    reach: int | None = None

    def __init__(
        self,
        source: ZipSource,
        edition: Edition,
        member: zips.Member,
        unpacker: zips.Unpacker,
        chunks: Chunks,
    ) -> None:
        self.size: int | None = member.size
        self.version = Version(edition.token)
        self._source = source
        self._edition = edition
        self._unpacker = unpacker
        self._chunks = chunks
        self._is_quick = member.is_stored or member.size <= _UNPACKED_ON_LOOP

    async def read(self) -> bytes:
        unpacker, piece = self._unpacker, b""
        while not (piece or unpacker.is_done):
            try:
                data = await anext(self._chunks, b"") if unpacker.needs_input else b""
            except (Changed, NoRanges) as cause:
                await self._source.give_up(self._edition, cause)
                raise Changed from None
            if self._is_quick:
                piece = unpacker.step(data)
            else:
                piece = await self._source.unpack(unpacker.step, data)
        return piece

    def close(self) -> None:
        with contextlib.suppress(StopIteration):  # Closing only hangs up, which never suspends.
            self._chunks.aclose().send(None)


def _edition_of(url: str, key: bytes, found: Summary) -> Edition:
    version = Version.decode(found.meta)
    name = ascii((key, found.size, version.validator or found.checksum))
    token = sha256(name.encode()).hexdigest()[:32]
    return Edition(url, key, found.size, version._replace(owner=""), token)


def _summary_of(found: ranges.Outline | Stored) -> Summary:
    if isinstance(found, ranges.Outline):
        entry, size = found.entry, found.size
    else:
        entry, size = head_of(found), size_of(found)
    return Summary(entry.key, size, entry.meta, entry.checked, entry.checksum)


def _is_of(edition: Edition, found: ranges.Outline | Stored) -> bool:
    return _edition_of(edition.url, edition.key, _summary_of(found)).token == edition.token


def _look(tiers: Tiers, target: Target) -> Summary | None:
    """Of the whole archive or else its outline, if that will do."""
    found = ranges.whole_or_outline(tiers, target)
    return _summary_of(found) if isinstance(found, ranges.Outline) else found


def _copy_of(tiers: Tiers, edition: Edition) -> Stored | None:
    if (whole := tiers.peek(edition.key, ANY_TIME)) is None:
        return None
    return whole if _is_of(edition, whole) else None
