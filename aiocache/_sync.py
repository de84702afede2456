from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from aiocache._cache import Cache
from aiocache._core import files, held, keys, references, values
from aiocache._core.base import CacheBase
from aiocache._core.prefetching import Prefetch, PrefetchReport
from aiocache._core.references import Ref
from aiocache._core.runners import ThreadRunner, drive
from aiocache._core.streaming import Stream
from aiocache._formats.buffers import flatten
from aiocache._process import fork
from aiocache.errors import CacheError
from aiocache.fetchers.urls import Url, as_text
from aiocache.stores import upkeep
from aiocache.stores.since import ANY_TIME
from aiocache.stores.upkeep import Stats, VerifyReport

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class SyncCache(CacheBase):
    """`Cache` with blocking methods, for a Dataset or a script.

    Hits are served in the calling thread. Downloads run on one background loop per process. It is
    safe in threads and across fork, and it pickles as its settings.
    """

    _runner_type = ThreadRunner

    def get(
        self, url: Url, *, start: int = 0, stop: int | None = None, sha256: str | None = None
    ) -> bytes:
        handle = self._handle
        if not start and stop is None and sha256 is None:
            if handle.held and (
                result := handle.held.get(url if type(url) is str else as_text(url))
            ):
                if (data := held.take(self._operations, result)) is not None:
                    return data
            if key := handle.keys.of_url(url):
                since = handle.keys.since(url)
                if entry := (handle.tiers or handle.attach()).get_quick(key, since):
                    return entry.data
        return drive(self._operations.get(url, start, stop, sha256))

    def view(self, url: Url) -> memoryview:
        handle = self._handle
        if key := handle.keys.of_url(url):
            since = handle.keys.since(url)
            view = (handle.tiers or handle.attach()).view_quick(key, since)
            if view is not None:
                return view
        return drive(self._operations.view(url))

    def get_many(self, urls: Iterable[Url], *, return_exceptions: bool = False) -> list[Any]:
        return drive(self._operations.get_many(urls, return_exceptions))

    def stream(
        self, urls: Iterable[Url], *, ordered: bool = True, return_exceptions: bool = False
    ) -> Generator[tuple[Url, Any], None, None]:
        with contextlib.closing(
            Stream(self._operations, urls, ordered, return_exceptions)
        ) as stream:
            try:
                while item := drive(stream.next()):
                    yield item
            except CacheError:
                fork.end_daemon_at_exit()
                raise

    def prefetch(self, urls: Iterable[Url]) -> PrefetchReport:
        return drive(Prefetch(self._operations).run(urls))

    @contextlib.contextmanager
    def open(self, url: Url) -> Iterator[BinaryIO]:
        """A seekable binary file, readable while it downloads."""
        with files.opened(self._operations, self._operations.target(url)) as file:
            yield file

    @contextlib.contextmanager
    def path(self, url: Url) -> Iterator[Path]:
        lease = drive(self._operations.lease(url))
        try:
            yield Path(lease if isinstance(lease, str) else lease.path)
        finally:
            if not isinstance(lease, str):
                lease.release()

    def contains(self, url: Url) -> bool:
        return drive(self._operations.contains(url))

    def size(self, url: Url) -> int:
        return drive(self._operations.size(url))

    def invalidate(self, url: Url) -> None:
        drive(self._operations.invalidate(url))

    def ref(self, url: Url) -> Ref:
        return drive(references.make(self._operations, url))

    def resolve(self, refs: Iterable[Ref]) -> list[memoryview]:
        return drive(references.resolve(self._operations, refs))

    def put(self, key: str | bytes, data: ReadableBuffer) -> None:
        values.put(self._handle.attach(), keys.of_value(key), flatten(data))

    def lookup(self, key: str | bytes) -> memoryview | None:
        tiers, digest = self._handle.tiers or self._handle.attach(), keys.of_value(key)
        view = tiers.view_quick(digest, ANY_TIME)
        return values.lookup(tiers, digest) if view is None else view

    def discard(self, key: str | bytes) -> None:
        values.discard(self._handle.attach(), keys.of_value(key))

    def get_or_put(self, key: str | bytes, make: Callable[[], ReadableBuffer]) -> bytes:
        """The value under `key`. If there is none, `make()` runs, once per machine."""
        if entry := self._handle.attach().get_quick(keys.of_value(key), ANY_TIME):
            return entry.data
        return drive(values.get_or_put(self._operations, key, make))

    def stats(self) -> Stats:
        return upkeep.stats(self._handle.attach())

    def verify(self) -> VerifyReport:
        return upkeep.verify(self._handle.attach())

    def clear(self) -> None:
        upkeep.clear(self._handle.attach())

    def close(self) -> None:
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


for _name, _method in vars(SyncCache).items():
    if callable(_method) and not _name.startswith("_") and _method.__doc__ is None:
        _method.__doc__ = getattr(Cache, _name).__doc__
