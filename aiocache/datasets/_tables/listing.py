"""From patterns, folders and manifests to a table's files, each with its layout."""

from __future__ import annotations

import asyncio
import contextlib
import glob
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aiocache._core.client import Client, drive
from aiocache._process.tasks import each_of
from aiocache._process.threads import in_thread
from aiocache._sizes import format_size
from aiocache._sync import SyncCache
from aiocache.datasets._shards.specs import Shards, expand
from aiocache.datasets._tables import manifest
from aiocache.datasets._tables.formats import Counter, named_as
from aiocache.datasets._tables.layout import Layout, TextOptions
from aiocache.errors import FormatError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.globs import is_pattern

_AT_ONCE = 64
#: Seconds before progress is shown, and between its lines in a log.
_QUIET, _LOG_INTERVAL = 2.0, 30.0


class TableFile(NamedTuple):
    url: str
    layout: Layout
    #: The version that was counted. Empty if a manifest has listed it.
    version: str = ""


def names(cache: SyncCache, specs: Shards) -> Iterator[str]:
    client = Client.of(cache)
    for name in expand(specs):
        if is_pattern(name):
            found = drive(client.matches(name))
            is_glob = not (named := urls.named_part(name)).endswith("/") and re.search(
                r"[*?[]", named
            )
            yield from found if is_glob else _tables_among(found, name)
        elif urls.scheme(name) == "file" and os.path.isdir(folder := urls.local_path(name)):
            found = sorted(glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True))
            yield from _tables_among(list(filter(os.path.isfile, found)), name)
        else:
            yield name


def _tables_among(found: list[str], folder: str) -> list[str]:
    """Beside its tables, a folder tends to hold a README, a manifest, and settings in JSON."""
    named = list(map(urls.named_part, found))
    start = len(os.path.commonprefix(named).rpartition("/")[0])  # noqa: RUF071
    is_hidden = (re.search(r"/[._][^=/]*(/|$)", name[start:]) for name in named)
    tables = [
        url for url, hidden in zip(found, is_hidden, strict=True) if named_as(url) and not hidden
    ]
    if (
        tables := [url for url in tables if not urls.named_part(url).lower().endswith(".json")]
        or tables
    ):
        return tables
    raise NotFoundError(
        "Nothing in this folder is named like a Parquet, Arrow, JSON Lines or CSV file. Check it,"
        " or end it with a glob",
        url=urls.redact(folder),
    )


def list_files(
    cache: SyncCache,
    specs: Shards,
    options: TextOptions,
    passes_over: Callable[[Exception], bool] | None = None,
    *,
    quiet: bool = False,
) -> list[TableFile]:
    """A file that is bad or missing may be passed over. No other failure may, since another rank
    might not meet it. A file that is named and that a manifest lists too is taken once."""
    blocking, given = Client.of(cache), list(names(cache, specs))
    if not given:
        raise ValueError("No files were given. Pass a pattern such as 's3://bucket/*.parquet'.")
    errors: list[Exception] = []

    async def files_of(url: str) -> list[TableFile]:
        try:
            if named_as(url) == "json" and (
                listed := await in_thread(manifest.read, blocking, url)
            ):
                return [TableFile(*each) for each in listed]
            source, layout = await counter.count(blocking.for_loop(), url)
            return [TableFile(url, layout, source.version)]
        except (FormatError, NotFoundError) as error:
            if passes_over is None or not await asyncio.to_thread(passes_over, error):
                raise
            errors.append(error)
            return []
        finally:
            advance()

    with progress("Counting rows", len(given), "file", quiet) as advance:
        counter = Counter(cache, options, lambda size: advance(0, size))
        try:
            found = drive(blocking.on_loop(lambda _: each_of(files_of, given, _AT_ONCE)))
        finally:
            counter.is_over.set()
    if len(errors) == len(given):
        raise errors[0]
    files = [file for some in found for file in some]
    counted = {urls.identity(file.url) for file in files if file.version}
    return [f for f in files if f.version or not counted or urls.identity(f.url) not in counted]


@contextlib.contextmanager
def progress(doing: str, total: int, unit: str, quiet: bool) -> Iterator[Callable[..., None]]:
    """A bar on stderr, if the work takes long enough for anyone to wonder. It gives a function of
    the units that are done, and of bytes that have been read, as one file may take long."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0
        _lock: Any = threading.RLock()  # Its own is a semaphore in /dev/shm.

    pace = 0.2 if sys.stderr is not None and sys.stderr.isatty() else _LOG_INTERVAL
    options: dict[str, Any] = {"delay": max(_QUIET, pace), "mininterval": pace, "miniters": 0}
    hidden = quiet or sys.stderr is None
    with Bar(desc=doing, total=total, unit=unit, leave=False, disable=hidden, **options) as bar:
        read = 0

        def advance(done: int = 1, size: int = 0) -> None:
            nonlocal read
            if size:
                bar.set_postfix_str(f"{format_size(read := read + size)} read", refresh=False)
            bar.update(done)

        yield advance
