"""The work behind `aiocache index` and `aiocache prefetch`, for tables."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from aiocache._core.client import Client, Target, drive, ranges
from aiocache._process.tasks import each_of
from aiocache._sync import SyncCache
from aiocache.datasets._shards.manifest import is_manifest
from aiocache.datasets._shards.specs import Shards
from aiocache.datasets._tables import manifest
from aiocache.datasets._tables.catalog import Catalog
from aiocache.datasets._tables.formats import named_as
from aiocache.datasets._tables.layout import TextOptions
from aiocache.datasets._tables.listing import list_files, names
from aiocache.datasets._tables.source import Span, download
from aiocache.datasets._tables.unpacking import Unpacker
from aiocache.errors import CacheError, NotFoundError
from aiocache.stores.tiers import Tiers

_GROUPS_AT_ONCE = 64


class ManifestSummary(NamedTuple):
    manifest: str
    files: int
    rows: int


def write_manifest(
    cache: SyncCache,
    specs: Shards,
    path: str | os.PathLike[str],
    options: TextOptions,
    *,
    quiet: bool = False,
) -> ManifestSummary:
    """After a failure, `path` is as it was."""
    path = os.path.abspath(path)
    if not is_manifest(path):
        raise ValueError(f"A manifest is recognized by its extension, so {path} must end in .json.")
    files = list_files(cache, specs, options, quiet=quiet)
    manifest.write(path, [(file.url, file.layout) for file in files])
    return ManifestSummary(path, len(files), sum(file.layout.rows for file in files))


def are_tables(cache: SyncCache, specs: Shards) -> bool:
    """Rather than tar shards, by the first file's name. A manifest of shards is JSON too."""
    try:
        first = next(names(cache, specs))
    except NotFoundError:
        return False
    if not is_manifest(first):
        return bool(named_as(first))
    with Client.of(cache).read_list(first) as file:
        return not re.search(rb'"(shardlist|wids_version|__kind__)"', file.read(4096))


class Part(NamedTuple):
    """A range of a file, or all of it, that has been asked for."""

    url: str
    #: Its key in the cache, or b"" if it is local or has no place there.
    key: bytes
    #: None if it was cached already.
    downloaded: int | None


def fetch_columns(
    cache: SyncCache,
    catalog: Catalog,
    on_part: Callable[[Part], None],
    on_failure: Callable[[str, Exception], None],
) -> None:
    """Fetch the very ranges that a dataset of these columns will read. Both functions run on the
    event loop."""
    blocking = Client.of(cache)
    client, unpacker = blocking.for_loop(), Unpacker(blocking, catalog)

    async def fetch(url: str, span: Span | None) -> Part:
        target = client.target(url, is_list=span is None)
        key = await client.blocking(_cached_as, client.tiers, target, span)
        if key or not target.key:
            return Part(url, key, None)
        if span is None:
            await client.load(target, to_disk=True)
        size = await client.size(url) if span is None else len(await download(client, url, span))
        return Part(url, await client.blocking(_cached_as, client.tiers, target, span), size)

    async def fetch_group(number: int) -> None:
        url = catalog.urls[catalog.group(number).file]
        try:
            spans = (await unpacker.requests(client, number))[1]
            for span in [None] if spans is None else spans:
                on_part(await fetch(url, span))
        except CacheError as error:
            on_failure(url, error)

    drive(blocking.on_loop(lambda _: each_of(fetch_group, range(catalog.groups), _GROUPS_AT_ONCE)))


def _cached_as(tiers: Tiers, target: Target, span: Span | None) -> bytes:
    if not target.key:
        return b""
    found = ranges.whole_or_outline(tiers, target)
    if not isinstance(found, ranges.Outline):
        return b"" if found is None else target.key
    if span is None:
        return b""
    key = found.key_of(target, *span)
    return key if tiers.listed([key]) else b""
