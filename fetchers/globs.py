"""Prefixes and globs, matched against listings with as few requests as their shape allows."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Protocol

from aiocache._process.tasks import each_of
from aiocache.fetchers import urls
from aiocache.fetchers.base import Refused
from aiocache.fetchers.buckets.base import Page
from aiocache.fetchers.buckets.hub import is_repository

#: Objects that one pattern may match.
MOST = 10_000_000
#: Past this many folders, one listing of everything takes fewer requests than one for each.
_MOST_FOLDERS = 2000
_AT_ONCE = 16
_WILDCARD = re.compile(r"[*?]|\[[^/]{1,256}?\]")


class Lister(Protocol):
    def pages(self, root: str, prefix: str, deep: bool) -> AsyncIterator[Page]: ...


def is_pattern(url: str) -> bool:
    """Whether it stands for a listing, where patterns are taken."""
    if not urls.is_literal(url):
        return False
    if urls.is_member(url):
        name, archive = urls.split_member(url)
        return is_glob(name) or (not urls.is_member(archive) and is_pattern(archive))
    if url.endswith("/") or _WILDCARD.search(url):
        return True
    # A bucket or a repository alone stands for all that it holds.
    if (scheme := urls.scheme(url)) == "hf":
        return is_repository(url)
    return scheme in urls.BUCKETS and not urls.split(url)[1]


def is_glob(name: str) -> bool:
    """Whether a name in an archive stands for many."""
    return not name or name.endswith("/") or bool(_WILDCARD.search(name))


class Glob:
    """As in a shell: only `**` crosses a slash, and no wildcard matches a leading dot. A pattern
    that ends in a slash takes everything below."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._segments = pattern.split("/")
        self._tests = [_test(segment) for segment in self._segments]

    def select(self, keys: Iterable[str]) -> list[str]:
        """In order of code points. A key that is spelled like the pattern is its only match."""
        found = {key for key in keys if self._takes(key)}
        return [self._pattern] if self._pattern in found else sorted(found)

    def prefixes(self) -> list[str]:
        """The folders that hold every match, from the root down."""
        fixed = _start(self._pattern)
        return ["", *(fixed[: slash.end()] for slash in re.finditer("/", fixed))]

    def _takes(self, key: str) -> bool:
        if not key or key.endswith("/"):  # Consoles make such objects to stand for folders.
            return False
        return key == self._pattern or self._matches(key.split("/"))

    def _matches(self, names: list[str]) -> bool:
        """Follows every way at once, so that no pattern takes exponential time."""
        places, last = {0}, len(self._segments) - 1
        for number, (segment, test) in enumerate(zip(self._segments, self._tests, strict=True)):
            if number == last and not segment:
                return min(places) < len(names)
            if segment == "**":
                ends = {end for place in places for end in _skips(names, place)}
                places = ends if number < last else {e for e in ends if e > min(places)}
            else:
                places = {at + 1 for at in places if at < len(names) and test(names[at])}
            if not places:
                return False
        return len(names) in places

    async def search(self, lister: Lister, root: str) -> list[str]:
        """The keys under `root` that may match."""
        folders, segments = [""], self._segments
        for number, segment in enumerate(segments[:-1]):
            if not _WILDCARD.search(segment):
                folders = [f"{folder}{segment}/" for folder in folders]
                continue
            inner = None if segment == "**" else await self._enter(lister, root, folders, number)
            if inner is None:
                return await self._gather(lister, root, folders, segment, deep=True)
            folders = inner
        last = segments[-1]
        return await self._gather(lister, root, folders, last, deep=last in ("", "**"))

    async def _enter(
        self, lister: Lister, root: str, folders: list[str], number: int
    ) -> list[str] | None:
        """The folders inside `folders` that a segment matches, or None if they are too many."""
        found: list[str] = []
        segment, test = self._segments[number], self._tests[number]

        def take(page: Page) -> bool:
            for folder in page.folders:
                if (name := folder[:-1].rpartition("/")[2]) == segment or test(name):
                    found.append(folder)
            return len(found) <= _MOST_FOLDERS

        await _list_all(lister, root, [each + _start(segment) for each in folders], False, take)
        return found if len(found) <= _MOST_FOLDERS else None

    async def _gather(
        self, lister: Lister, root: str, folders: list[str], segment: str, *, deep: bool
    ) -> list[str]:
        found: list[str] = []

        def take(page: Page) -> bool:
            found.extend(filter(self._takes, page.keys))
            return len(found) <= MOST

        await _list_all(lister, root, [each + _start(segment) for each in folders], deep, take)
        if len(found) > MOST:
            raise Refused(f"More than {MOST:,} objects match. Narrow the pattern")
        return found


async def _list_all(
    lister: Lister, root: str, prefixes: list[str], deep: bool, take: Callable[[Page], bool]
) -> None:
    """Until `take` returns False."""
    wanted = True

    async def work(prefix: str) -> None:
        nonlocal wanted
        if wanted:
            async for page in lister.pages(root, prefix, deep):
                if not (wanted := take(page)):
                    return

    await each_of(work, prefixes, _AT_ONCE)


def _start(segment: str) -> str:
    return _WILDCARD.split(segment, 1)[0]


def _test(segment: str) -> Callable[[str], object]:
    if not _WILDCARD.search(segment):
        return segment.__eq__
    visible = "" if segment.startswith(".") else r"(?!\.)"
    return re.compile(visible + fnmatch.translate(segment)).match


def _skips(names: list[str], place: int) -> range:
    """Where a `**` that starts at `place` may end."""
    hidden = (at for at in range(place, len(names)) if names[at].startswith("."))
    return range(place, next(hidden, len(names)) + 1)
