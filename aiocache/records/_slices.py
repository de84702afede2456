"""Slice files: their order, and a series of them read as one run of bytes."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import re
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from aiocache._sizes import MIB
from aiocache._sync import SyncCache
from aiocache.errors import CorruptDataError
from aiocache.fetchers import local, urls
from aiocache.fetchers.urls import Url, as_text

_NUMBERED = re.compile(r"(.*?)(?<![0-9])([0-9]{1,18})([^0-9/]*)", re.DOTALL)
#: Slices that download while an earlier one is read.
_AHEAD = 4


class Slice(NamedTuple):
    url: str
    number: int | None


def in_order(given: Iterable[Url]) -> list[Slice]:
    """By number, if the names differ in nothing else. Otherwise as given."""
    names = [as_text(each) for each in given]
    matches = [match for name in names if (match := _NUMBERED.fullmatch(_path_of(name)))]
    if len(matches) < len(names) or len({(match[1], match[3]) for match in matches}) > 1:
        return [Slice(name, None) for name in names]
    numbered = sorted(zip((int(match[2]) for match in matches), names, strict=True))
    if len({_path_of(name) for name in names}) == 1 < len(set(names)):
        return [Slice(name, None) for name in names]  # Their queries tell them apart.
    for (number, one), (following, other) in itertools.pairwise(numbered):
        if number == following:
            raise ValueError(
                f"{urls.redact(one)} and {urls.redact(other)} are both slice {number}. Give each"
                " slice once."
            )
    return [Slice(name, number) for number, name in numbered]


def _path_of(url: str) -> str:
    return re.split(r"[?#]", url)[0] if urls.is_http(url) else url


class Opener:
    """Keeps two slices open: the newest, since closing it would stop its download, and one that is
    being read again. Without a cache, it opens the default one at the first URL."""

    def __init__(self, cache: SyncCache | None) -> None:
        self._cache, self._owns_cache = cache, cache is None
        self._held: dict[bool, tuple[str, BinaryIO]] = {}
        self._stacks = {newest: contextlib.ExitStack() for newest in (False, True)}

    def _is_direct(self, url: str) -> bool:
        return self._owns_cache and urls.scheme(url) == "file"

    def _opened_cache(self) -> SyncCache:
        if self._cache is None:
            self._cache = SyncCache()
        return self._cache

    def open(self, url: str, *, newest: bool) -> BinaryIO:
        if newest not in self._held or self._held[newest][0] != url:
            self._held.pop(newest, None)
            self._stacks[newest].close()
            opening = local.open_file if self._is_direct(url) else self._opened_cache().open
            self._held[newest] = url, self._stacks[newest].enter_context(opening(url))
        return self._held[newest][1]

    def hint(self, upcoming: list[str]) -> None:
        if wanted := [url for url in upcoming if not self._is_direct(url)]:
            self._opened_cache().hint(wanted)

    def close(self) -> None:
        for stack in self._stacks.values():
            stack.close()
        if self._owns_cache and self._cache is not None:
            self._cache.close()


class JoinedSlices:
    """Slices joined end to end. Each is measured once, when a read first reaches it.

    With `padded_to`, a record's size, the zeros after a slice's last record are left out.
    """

    def __init__(self, opener: Opener, slices: list[Slice], padded_to: int | None) -> None:
        self._opener, self._padded_to = opener, padded_to
        self._urls = [each.url for each in slices]
        self._offsets = [0]

    @property
    def measured(self) -> int:
        """The length so far. It is the whole length once a read has come back short."""
        return self._offsets[-1]

    def read(self, start: int, stop: int) -> bytearray:
        """A slice is read to its end, and so is cached, before the next one is opened."""
        data, at = bytearray(stop - start), start
        while at < stop:
            if at >= self.measured:
                if len(self._offsets) > len(self._urls):
                    break
                self._measure_next()
                continue
            index = bisect.bisect_right(self._offsets, at) - 1
            end = min(stop, self._offsets[index + 1])
            file = self._opener.open(self._urls[index], newest=index == len(self._offsets) - 2)
            file.seek(at - self._offsets[index])
            with memoryview(data)[at - start : end - start] as room:
                if file.readinto(room) != end - at:  # type: ignore[attr-defined]
                    raise self.changed(at)
            at = end
        del data[at - start :]
        return data

    def locate(self, position: int) -> tuple[str, int]:
        """The slice that holds this byte, named as in messages, and the offset in it."""
        index = bisect.bisect_right(self._offsets, position) - 1
        return urls.redact(self._urls[index]), position - self._offsets[index]

    def changed(self, position: int) -> CorruptDataError:
        name = self.locate(position)[0]
        return CorruptDataError(f"{name} changed while it was being read. Read it again.")

    def _measure_next(self) -> None:
        count = len(self._offsets)
        file = self._opener.open(self._urls[count - 1], newest=True)
        self._opener.hint(self._urls[count : count + _AHEAD])
        size = file.seek(0, os.SEEK_END)
        if self._padded_to:
            used = _before_zeros(file, size)
            size = min(size, used + -used % self._padded_to)
        self._offsets.append(self.measured + size)


def _before_zeros(file: BinaryIO, stop: int) -> int:
    while stop:
        start = file.seek(max(0, stop - MIB))
        if kept := len(file.read(stop - start).rstrip(b"\0")):
            return start + kept
        stop = start
    return 0
