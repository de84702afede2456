"""Everything that `prefetch` was asked for, as one stream of batches."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from aiocache._core.client import Client, drive
from aiocache._formats import braces
from aiocache._sync import SyncCache
from aiocache.cli._url_lists import entries
from aiocache.cli._url_lists.base import ListOptions, Note
from aiocache.cli._url_lists.entries import Entry
from aiocache.errors import CacheError
from aiocache.fetchers import urls
from aiocache.fetchers.globs import is_pattern

_BATCH, _AHEAD = 128, 1024


class Input(NamedTuple):
    read: Callable[[], Iterable[Entry]]
    #: About how many entries there are, or None. It is only for the ETA, and may take a while.
    estimate: Callable[[], int | None]


def of_pattern(pattern: str, cache: SyncCache) -> Input:
    count = braces.count(pattern)
    if not urls.is_literal(next(braces.expand(pattern))):
        return Input(lambda: ((url, None) for url in braces.expand(pattern)), lambda: count)
    listed: dict[str, list[str]] = {}
    listing = threading.Lock()

    def matches(name: str) -> list[str]:
        if not is_pattern(name):
            return [name]
        with listing:  # `read` and `estimate` run side by side, and share each listing.
            if name not in listed:
                listed[name] = drive(Client.of(cache).matches(name))
            return listed[name]

    def read() -> Iterator[Entry]:
        return ((url, None) for name in braces.expand(pattern) for url in matches(name))

    def estimate() -> int | None:
        if not is_pattern(pattern):
            return count
        with contextlib.suppress(CacheError):  # `read` reports it.
            return sum(len(matches(name)) for name in braces.expand(pattern))
        return None

    return Input(read, estimate)


def of_shards(spec: str, cache: SyncCache) -> Input:
    from aiocache.datasets._shards.tools import shard_urls  # It loads numpy.

    def estimate() -> int | None:
        with contextlib.suppress(CacheError, ValueError):  # `read` reports it.
            return sum(1 for _ in shard_urls(cache, spec))
        return None

    return Input(lambda: ((url, None) for url in shard_urls(cache, spec)), estimate)


def of_tables(pattern: str, cache: SyncCache) -> Input:
    from aiocache.datasets._tables.listing import names  # It loads numpy.

    return Input(lambda: ((url, None) for url in names(cache, pattern)), lambda: None)


def of_list(name: str, options: ListOptions, remote: Callable[[], SyncCache], note: Note) -> Input:
    shown = "standard input" if name == "-" else urls.redact(name)

    def read() -> Iterator[Entry]:
        with _opened(name, remote) as stream:
            yield from entries.read(stream, shown, options, note, remote=is_remote(name))

    return Input(read, functools.partial(count_lines, name, options))


def of_labels(name: str, cache: SyncCache, data_dir: str | None, options: ListOptions) -> Input:
    def read() -> Iterator[Entry]:
        from aiocache.datasets._labels.parse import named_urls  # It loads numpy.

        named = named_urls(
            name,
            cache,
            data_dir=data_dir,
            delimiter=options.delimiter or "\t",
            encoding=options.encoding,
            option="--encoding",
        )
        return ((url, None) for url in named)

    return Input(read, functools.partial(count_lines, name, options))


def is_remote(name: str) -> bool:
    return urls.scheme(name) != "file"


def check_readable(name: str) -> None:
    if name != "-" and not is_remote(name):
        path = urls.local_path(name)
        os.stat(path)
        if os.path.isfile(path) or os.path.isdir(path):
            open(path, "rb").close()


def count_lines(name: str, options: ListOptions) -> int | None:
    if name == "-" or is_remote(name) or not os.path.isfile(path := urls.local_path(name)):
        return None
    with contextlib.suppress(CacheError, OSError), open(path, "rb") as file:
        return entries.rough_length(file, name, options)
    return None


@contextlib.contextmanager
def _opened(name: str, remote: Callable[[], SyncCache]) -> Iterator[BinaryIO]:
    if is_remote(name):
        with remote() as cache, Client.of(cache).read_list(name) as stream:
            yield stream
        return
    # Unbuffered, as Python aborts at exit if a thread is still inside a buffered read.
    with open(os.dup(0) if name == "-" else urls.local_path(name), "rb", buffering=0) as stream:
        yield stream


class InputReader:
    """Reads in a thread of its own, so that what a slow pipe has given is fetched meanwhile.

    A list that turns out bad ends the batches and sets `error`: what came before it still counts.
    """

    def __init__(self, sources: list[Input]) -> None:
        self.error: Exception | None = None
        self._sources = sources
        self._waiting: list[Entry] = []
        self._changed = threading.Condition()
        self._read = 0
        self._estimated: int | None = None
        self._exhausted = self._closed = False
        self._reader = threading.Thread(target=self._fill, name="aiocache-lists", daemon=True)

    def total(self) -> int | None:
        if self._exhausted:
            return self._read
        return None if self._estimated is None else max(self._estimated, self._read)

    def estimate(self) -> None:
        """Start to estimate the total."""

        def add_up() -> None:
            counts = [source.estimate() for source in self._sources]
            self._estimated = None if None in counts else sum(filter(None, counts))

        if not self._exhausted:
            threading.Thread(target=add_up, name="aiocache-count", daemon=True).start()

    def batches(self) -> Iterator[list[Entry]]:
        self._reader.start()
        while taken := self._take():
            for first in range(0, len(taken), _BATCH):
                yield taken[first : first + _BATCH]

    def _take(self) -> list[Entry]:
        """All that there is: a thread switch for each entry would slow the downloads."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._exhausted)
            taken, self._waiting = self._waiting, []
            self._changed.notify()
        return taken

    def _fill(self) -> None:
        try:
            for source in self._sources:
                for entry in source.read():
                    if not self._put(entry):
                        return
        except Exception as error:
            self.error = error
        with self._changed:
            self._exhausted = True
            self._changed.notify()

    def _put(self, entry: Entry) -> bool:
        with self._changed:
            self._read += 1
            self._waiting.append(entry)
            self._changed.notify()
            while len(self._waiting) >= _AHEAD and not self._closed:
                self._changed.wait()
        return not self._closed

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._reader.is_alive():
            self._reader.join(0.2)  # It may be waiting on a pipe for ever.
