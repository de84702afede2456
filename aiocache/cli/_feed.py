"""Everything that `prefetch` was asked for, as one stream of batches."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from aiocache._lists import braces, entries
from aiocache._lists.entries import Entry
from aiocache._lists.layout import Layout, Note
from aiocache._sync import SyncCache
from aiocache.errors import CacheError
from aiocache.fetchers import urls

_BATCH = 128


class Source(NamedTuple):
    read: Callable[[], Iterable[Entry]]
    #: About how many entries there are, or None. It is only for the ETA, and may take a while.
    measure: Callable[[], int | None]


def of_pattern(pattern: str) -> Source:
    count = braces.count(pattern)
    return Source(lambda: ((url, None) for url in braces.expand(pattern)), lambda: count)


def of_list(name: str, layout: Layout, remote: Callable[[], SyncCache], note: Note) -> Source:
    shown = "standard input" if name == "-" else urls.redact(name)

    def read() -> Iterator[Entry]:
        with _opened(name, remote) as stream:
            yield from entries.read(stream, shown, layout, note, remote=is_remote(name))

    return Source(read, functools.partial(count_lines, name, layout))


def of_labels(name: str, cache: SyncCache, data_dir: str | None, layout: Layout) -> Source:
    def read() -> Iterator[Entry]:
        from aiocache.datasets._label_reader import named_urls  # It loads numpy.

        named = named_urls(
            name,
            cache,
            data_dir=data_dir,
            delimiter=layout.delimiter or "\t",
            encoding=layout.encoding,
            option="--encoding",
        )
        return ((url, None) for url in named)

    return Source(read, functools.partial(count_lines, name, layout))


def is_remote(name: str) -> bool:
    return urls.scheme(name) != "file"


def check_readable(name: str) -> None:
    """A mistyped second list should not wait to be found until the first has been fetched."""
    if name != "-" and not is_remote(name):
        path = urls.local_path(name)
        os.stat(path)
        if os.path.isfile(path) or os.path.isdir(path):
            open(path, "rb").close()


def count_lines(name: str, layout: Layout) -> int | None:
    if name == "-" or is_remote(name) or not os.path.isfile(path := urls.local_path(name)):
        return None
    with contextlib.suppress(CacheError, OSError), open(path, "rb") as file:
        return entries.rough_length(file, name, layout)
    return None


@contextlib.contextmanager
def _opened(name: str, remote: Callable[[], SyncCache]) -> Iterator[BinaryIO]:
    if is_remote(name):
        with remote() as cache, cache.open(name) as stream:
            yield stream
        return
    # Unbuffered, as Python aborts at exit if a thread is still inside a buffered read.
    with open(os.dup(0) if name == "-" else urls.local_path(name), "rb", buffering=0) as stream:
        yield stream


class Feed:
    """Reads in a thread of its own, so that what a slow pipe has given is fetched meanwhile.

    A list that turns out bad ends the batches and sets `error`: what came before it still counts.
    """

    def __init__(self, sources: list[Source]) -> None:
        self.error: Exception | None = None
        self._sources = sources
        self._queue: queue.Queue[Entry | None] = queue.Queue(8 * _BATCH)
        self._read = 0
        self._estimate: int | None = None
        self._exhausted = self._closed = False
        self._reader = threading.Thread(target=self._fill, name="aiocache-lists", daemon=True)

    def total(self) -> int | None:
        if self._exhausted:
            return self._read
        return None if self._estimate is None else max(self._estimate, self._read)

    def measure(self) -> None:
        """Start to estimate the total."""

        def add_up() -> None:
            counts = [source.measure() for source in self._sources]
            self._estimate = None if None in counts else sum(filter(None, counts))

        if not self._exhausted:
            threading.Thread(target=add_up, name="aiocache-count", daemon=True).start()

    def batches(self) -> Iterator[list[Entry]]:
        self._reader.start()
        batch: list[Entry] = []
        while (entry := self._queue.get()) is not None:
            batch.append(entry)
            if len(batch) == _BATCH or self._queue.empty():
                yield batch
                batch = []
        if batch:
            yield batch

    def _fill(self) -> None:
        try:
            for source in self._sources:
                for entry in source.read():
                    if self._closed:
                        return
                    self._read += 1
                    self._queue.put(entry)
        except Exception as error:
            self.error = error
        self._exhausted = True
        self._queue.put(None)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(queue.Empty):
            self._queue.get_nowait()
        if self._reader.is_alive():
            self._reader.join(0.2)  # It may be waiting on a pipe for ever.
