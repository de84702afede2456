"""`prefetch --columns`: the backend whose objects are ranges of tables. It loads numpy."""

from __future__ import annotations

from collections.abc import Iterable

from aiocache._core.client import Client, NotKept
from aiocache._sync import SyncCache
from aiocache.cli._prefetch.backends import OnFailure, Summary
from aiocache.cli._prefetch.failures import Failure
from aiocache.cli._progress import Counts
from aiocache.cli._url_lists.entries import Entry
from aiocache.datasets._tables import tools
from aiocache.datasets._tables.catalog import Catalog
from aiocache.datasets._tables.layout import TextOptions
from aiocache.datasets._tables.listing import list_files
from aiocache.errors import CacheError
from aiocache.stores.upkeep import lasting_capacity


class ColumnsBackend:
    counts_entries = False

    def __init__(
        self, cache: SyncCache, columns: list[str], options: TextOptions, on_failure: OnFailure
    ) -> None:
        self._cache, self._columns, self._options = cache, columns, options
        self._on_failure = on_failure
        self._tiers = Client.of(cache).tiers
        self.room = lasting_capacity(self._tiers)
        self._counts = Counts()
        self._parts: list[tools.Part] = []
        self._failed: set[str] = set()

    def counts(self) -> Counts:
        return self._counts

    def is_overfull(self) -> bool:
        return self._counts.downloaded_bytes > self.room.budget

    def run(self, batches: Iterable[list[Entry]]) -> None:
        if not (given := [url for batch in batches for url, _ in batch]):
            return
        try:
            files = list_files(self._cache, given, self._options, quiet=True)
            catalog = Catalog(files, self._columns)
        except ValueError as error:
            raise CacheError(str(error)) from None
        tools.fetch_columns(self._cache, catalog, self._fetched, self._fail)
        self._tiers.mover.flush()
        disk_only = self._tiers.disk is not None
        for url, key, downloaded in self._parts:
            is_local = not key and downloaded is None
            if not (is_local or (key and self._tiers.summary(key, disk_only=disk_only))):
                self._add(not_kept=1)
                self._report(
                    url, NotKept("Part of this file did not fit in the cache. Raise --disk.")
                )

    def _fetched(self, part: tools.Part) -> None:
        self._parts.append(part)
        if part.downloaded is None:
            self._add(already_cached=1)
        else:
            self._add(downloaded=1, downloaded_bytes=part.downloaded)

    def _fail(self, url: str, error: Exception) -> None:
        self._add(failed=1)
        self._report(url, error)

    def _report(self, url: str, error: Exception) -> None:
        if url not in self._failed:
            self._failed.add(url)
            self._on_failure(Failure.of(url, None, error))

    def _add(self, **more: int) -> None:
        counts = self._counts
        self._counts = counts._replace(**{n: getattr(counts, n) + more[n] for n in more})

    def summary(self) -> Summary:
        return Summary(True, {"directory": str(self._cache.directory)}, [])

    def close(self) -> None:
        pass
