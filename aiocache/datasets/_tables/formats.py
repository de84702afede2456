"""Telling a file's format, and counting it once per machine."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import re
import threading
from collections.abc import Callable, Iterator

from aiocache._core.client import Client, keys, values
from aiocache._process.threads import in_thread
from aiocache._sync import SyncCache
from aiocache.datasets._shards.specs import last_name
from aiocache.datasets._tables import delimited, json_lines
from aiocache.datasets._tables.layout import FORMAT, GroupReader, Layout, TextOptions
from aiocache.datasets._tables.lines import Lines, Scan
from aiocache.datasets._tables.source import HEAD, Source
from aiocache.errors import CacheError, FormatError

NAME = re.compile(
    r"(?i)\.(parquet|parq|pq|arrows?|feather|ipc|jsonl?|ndjson|csv|tsv)(\.(gz|bz2|xz|zstd?|snappy))?$"
)
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow stream"}
_TEXT = ("jsonl", "json", "ndjson", "csv", "tsv")
_PAGE = re.compile(r"(?i)<(!doctype html|html|\?xml)")
#: Files that are read through at once. Their downloads have several connections each.
_SCANS = 4


def named_as(url: str) -> str:
    return found[1].lower() if (found := NAME.search(last_name(url))) else ""


def reader_of(kind: str, shown: str) -> type[GroupReader]:
    if kind in _TEXT:
        return json_lines.JsonReader if kind == "jsonl" else delimited.DelimitedReader
    try:
        from aiocache.datasets._tables import arrow, parquet
    except ModuleNotFoundError as error:
        raise CacheError(
            f"{shown} is {'a Parquet' if kind == 'parquet' else 'an Arrow'} file, which needs"
            f" {error.name}: pip install 'aiocache-loader[parquet]'"
        ) from None
    return parquet.ParquetReader if kind == "parquet" else arrow.ArrowReader


class Counter:
    """Its coroutines run on the cache's loop."""

    def __init__(
        self, cache: SyncCache, options: TextOptions, on_read: Callable[[int], None]
    ) -> None:
        self._on_read = on_read
        self._blocking = Client.of(cache)
        self._options = options
        self._scans = asyncio.Semaphore(_SCANS)
        #: Set it to end the scans that are still under way.
        self.is_over = threading.Event()

    async def count(self, client: Client, url: str) -> tuple[Source, Layout]:
        source = await Source.find(client, url)
        key = keys.of_value(f"\0table layout {FORMAT} {source.name(client)} {self._options}")
        if (kept := await client.blocking(values.lookup, client.tiers, key)) is None:
            head = await source.read(client, 0, HEAD)
            kind = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), "")
            # The turn comes before the claim, so that processes share out the files.
            turn = contextlib.nullcontext() if kind == "parquet" else self._scans
            async with turn, client.claim(key):
                if (kept := await client.blocking(values.lookup, client.tiers, key)) is None:
                    layout = await self._count(client, source, kind)
                    await client.blocking(
                        values.put, client.tiers, key, json.dumps(layout).encode()
                    )
                    return source, layout
        return source, Layout(*json.loads(bytes(kept)))

    async def _count(self, client: Client, source: Source, kind: str) -> Layout:
        if not kind:
            return await in_thread(self._count_text, source)
        await asyncio.to_thread(reader_of, kind, source.shown)
        from aiocache.datasets._tables import arrow, parquet

        if kind == "parquet":
            return await parquet.count(client, source)
        return await asyncio.to_thread(arrow.count, self._blocking, source, kind)

    def _count_text(self, source: Source) -> Layout:
        named = named_as(source.url)
        is_text = named in ("", *_TEXT)
        with source.stream(self._blocking) as file:
            head = file.read(HEAD)
            if not is_text and not head.startswith(b"version https://git-lfs"):
                raise FormatError(
                    f"it does not start as a .{named} file does, but with {head[:16]!r}.",
                    file=source.shown,
                    offset=0,
                )
            file.seek(0)
            scan = Scan(file, source, self._options.encoding)
            blocks, top, start = self._until_over(scan.blocks()), list[Lines](), ""
            while not start and (block := next(blocks, None)):
                top, start = [block], next(filter(None, map(str.strip, block[1])), "")
            if _PAGE.match(start):
                raise FormatError(
                    "this is a web page, not a table. Check the URL and its credentials.",
                    file=source.shown,
                )
            blocks = itertools.chain(top, blocks)
            if "json" in named or (not named and start.startswith(("{", "["))):
                return json_lines.count(scan, blocks, source)
            options = self._options
            if named == "tsv" and options.delimiter is None:
                options = options._replace(delimiter="\t")
            return delimited.count(scan, blocks, source, options)

    def _until_over(self, blocks: Iterator[Lines]) -> Iterator[Lines]:
        for block in blocks:
            if self.is_over.is_set():
                raise CacheError("Counting was given up.")
            self._on_read(sum(map(len, block[1])))
            yield block
