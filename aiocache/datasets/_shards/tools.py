"""The work behind `aiocache index` and `aiocache prefetch --tar`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from aiocache._core.client import Client, drive
from aiocache._formats.tar_samples import NamingRules
from aiocache._process.tasks import each_of
from aiocache._sync import SyncCache
from aiocache.datasets._shards.index import SampleTable, build_table
from aiocache.datasets._shards.indexer import AT_ONCE, Indexer
from aiocache.datasets._shards.manifest import FORMAT, ShardInfo, is_manifest, portable_names
from aiocache.datasets._shards.specs import ShardList, Shards
from aiocache.fetchers import urls


class ManifestSummary(NamedTuple):
    manifest: str
    index_file: str
    shards: int
    samples: int


def shard_urls(cache: SyncCache, specs: Shards) -> Iterator[str]:
    """The shards that the specs stand for, those of manifests included."""
    shards = ShardList(Client.of(cache), specs)
    while listed := drive(shards.next()):
        yield listed.url


def index_shard(cache: SyncCache, url: str) -> int:
    """Check and index a shard, and return its number of samples. A bad one is not kept."""
    indexer = Indexer(cache, NamingRules())
    table = indexer.run(lambda: indexer.table(ShardInfo(url)))[1]
    table.check(urls.redact(url))
    count: int = table.count
    return count


def write_manifest(
    cache: SyncCache,
    specs: Shards,
    path: str | os.PathLike[str],
    on_shard: Callable[[str, int], object] | None = None,
) -> ManifestSummary:
    """Write the manifest `path`, and its index beside it. After a failure both are as they were.

    `on_shard` is told each shard's URL and count. It runs on the event loop, so it must be quick.
    """
    path = os.path.abspath(path)
    if not is_manifest(path):
        raise ValueError(f"A manifest is recognized by its extension, so {path} must end in .json.")
    index_path = f"{path[:-5]}.idx"
    shards = [listed.url for listed in drive(ShardList(Client.of(cache), specs).all())]
    names, made_from = portable_names(shards, os.path.dirname(path))
    with replacing(path) as manifest, replacing(index_path) as index:
        entries = _write_listings(Indexer(cache, NamingRules()), shards, index, on_shard)
        ours = {"format": FORMAT, "index": f"./{os.path.basename(index_path)}"}
        top = {
            "__kind__": "wids-shard-index-v1",
            "wids_version": 1,
            "aiocache": ours if made_from is None else {**ours, "made_from": made_from},
            "shardlist": [{"url": n, **entry} for n, entry in zip(names, entries, strict=True)],
        }
        manifest.write(json.dumps(top, indent=1).encode() + b"\n")
    return ManifestSummary(
        path, index_path, len(shards), sum(entry["nsamples"] for entry in entries)
    )


def _write_listings(
    indexer: Indexer,
    shards: list[str],
    index: BinaryIO,
    on_shard: Callable[[str, int], object] | None,
) -> list[dict[str, Any]]:
    """In the shards' order, so that the same shards give the same files."""

    async def examine(url: str) -> tuple[str, bytes, SampleTable]:
        digest, listing = await indexer.listing(ShardInfo(url), portable=True)
        blocking = indexer.client.blocking
        table = SampleTable(
            memoryview(await blocking(build_table, listing, NamingRules(), urls.redact(url)))
        )
        await blocking(table.check, urls.redact(url))
        if on_shard is not None:
            on_shard(url, table.count)
        return digest, listing, table

    entries = []
    for first in range(0, len(shards), 4 * AT_ONCE):
        some = shards[first : first + 4 * AT_ONCE]
        job = functools.partial(each_of, examine, some, AT_ONCE)
        for digest, listing, table in indexer.run(job):
            place = [index.tell(), index.tell() + len(listing), digest]
            entry = {"nsamples": table.count, "filesize": table.size, "aiocache_index": place}
            entries.append({**entry, "aiocache_whole": table.whole} if table.is_whole else entry)
            index.write(listing)
    return entries


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    draft = f"{path}.{secrets.token_hex(4)}.new"
    try:
        with open(draft, "xb") as file:
            yield file
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
