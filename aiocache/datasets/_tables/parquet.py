"""Parquet: counted from its footer, and read by the ranges of the chosen columns."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from aiocache._core.client import Client
from aiocache._sizes import KIB, MIB, format_size
from aiocache.datasets._tables import arrow_packing, arrow_rows
from aiocache.datasets._tables.arrow_rows import explained
from aiocache.datasets._tables.layout import (
    LARGEST_ROW_GROUP,
    ROW_COST,
    GroupReader,
    Layout,
    Records,
    Row,
    runs_of,
    too_large,
)
from aiocache.datasets._tables.source import RangeFile, Source, Span
from aiocache.errors import FormatError

LARGEST_FOOTER = 256 * MIB
#: Most footers are shorter, and so take one request.
_TAIL = 16 * KIB
#: Row groups by which the columns' sizes are judged.
_SAMPLED = 8
#: A column that is longer in one row group is decoded as it is read, and not read first.
_READ_AT_ONCE = 32 * MIB
#: The bytes of a value in a record, where its type tells.
_WIDTHS = {"BOOLEAN": 1, "INT32": 5, "INT64": 9, "INT96": 32, "FLOAT": 9, "DOUBLE": 9}


class _Footer:
    def __init__(self, data: bytes, shown: str) -> None:
        with explained("the Parquet footer", shown):
            file = pq.ParquetFile(pa.BufferReader(data))
            self.metadata, self.schema = file.metadata, file.schema_arrow
        self.size = len(data)
        ends = itertools.accumulate((_leaves(field.type) for field in self.schema), initial=0)
        #: By column, the numbers of the chunks that hold it in each row group.
        self.chunks = {
            name: range(*span)
            for name, span in zip(self.schema.names, itertools.pairwise(ends), strict=True)
        }

    @classmethod
    async def read(cls, client: Client, source: Source) -> _Footer:
        size = source.size
        tail = await source.read(client, max(0, size - _TAIL), size)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(b"PAR1") or length + 4 > size:
            raise FormatError(
                "the Parquet file ends without its footer, so it is cut short or was never closed."
                " Copy or write it again.",
                file=source.shown,
                offset=size,
            )
        if length > LARGEST_FOOTER:
            raise FormatError(
                f"its footer has {format_size(length)}, and the limit is {LARGEST_FOOTER // MIB}"
                " MiB. Write it with fewer row groups.",
                file=source.shown,
                offset=size - length,
            )
        if length > len(tail):
            tail = await source.read(client, size - length, size - len(tail)) + tail
        return await client.blocking(cls, b"PAR1" + tail[-length:], source.shown)


def _leaves(type_: Any) -> int:
    parts = arrow_rows.parts_of(arrow_rows.stored(type_))
    return sum(_leaves(part.type) for part in parts) or 1


async def count(client: Client, source: Source) -> Layout:
    return await client.blocking(_layout, await _Footer.read(client, source), source)


def _layout(footer: _Footer, source: Source) -> Layout:
    with explained("the Parquet footer", source.shown):
        groups = list(map(footer.metadata.row_group, range(footer.metadata.num_row_groups)))
        sample = groups[:: len(groups) // _SAMPLED + 1]
        weights = [
            sum(_cached_size(group.column(chunk)) for group in sample for chunk in chunks)
            for chunks in footer.chunks.values()
        ]
    for number, group in enumerate(groups):
        size = max(group.total_byte_size, group.num_rows * ROW_COST)
        if size > LARGEST_ROW_GROUP or group.num_rows < 0:
            raise too_large(size, number, source.shown)
    rows = max(1, sum(group.num_rows for group in sample))
    runs = runs_of((group.num_rows, group.num_rows * sum(weights) // rows) for group in groups)
    columns = arrow_rows.kinds_of(footer.schema, source.shown)
    return Layout("parquet", source.size, columns, runs, weights, [])


def _cached_size(chunk: Any) -> int:
    return max(0, int(chunk.total_compressed_size)) + _unpacked_size(chunk)


def _unpacked_size(chunk: Any) -> int:
    """The footer's figure is of encoded values, which a dictionary may have made far shorter."""
    width = _WIDTHS.get(chunk.physical_type, 2)
    known = chunk.statistics
    values = chunk.num_values - (known.null_count if known and known.has_null_count else 0)
    if width == 2 and chunk.has_dictionary_page and known and known.has_min_max:
        width += (len(known.min_raw) + len(known.max_raw)) // 2
    return max(0, int(chunk.total_uncompressed_size), int(values * width))


class ParquetReader(GroupReader):
    _footer: _Footer | None = None
    _reading: asyncio.Lock | None = None

    async def spans(self, client: Client, group: int) -> list[Span]:
        """On the loop."""
        self._reading = self._reading or asyncio.Lock()
        async with self._reading:
            if self._footer is None:
                footer = await _Footer.read(client, self.source)
                groups = sum(count for _, count, _ in self.layout.runs)
                is_same = footer.schema.names == list(self.layout.columns)
                if not is_same or footer.metadata.num_row_groups != groups:
                    raise self.source.changed()
                self._footer, self.weight = footer, 8 * footer.size
        spans = list(map(_span, self._chunks(group)))
        if not all(0 <= start <= stop <= self.source.size for start, stop in spans):
            raise FormatError(
                f"row group {group} lies outside the file. Copy or write it again.",
                file=self.source.shown,
            )
        return spans

    def _chunks(self, group: int) -> list[Any]:
        assert self._footer is not None
        chunks, row_group = self._footer.chunks, self._footer.metadata.row_group(group)
        return [row_group.column(chunk) for name in self.names for chunk in chunks[name]]

    def records(self, client: Client, file: RangeFile, group: int) -> Iterator[Records]:
        assert self._footer is not None
        metadata, chunks, names = self._footer.metadata, self._chunks(group), self.names
        packed, shown = sum(chunk.total_compressed_size for chunk in chunks), self.source.shown
        with explained(f"row group {group}", shown, min(map(_span, chunks))[0]):
            if (size := sum(map(_unpacked_size, chunks))) > arrow_rows.limit_for(packed):
                raise too_large(size, group, shown)
            batches = pq.ParquetFile(
                file,
                metadata=metadata,
                buffer_size=MIB if packed > _READ_AT_ONCE else 0,
                pre_buffer=False,
                page_checksum_verification=True,
            ).iter_batches(
                arrow_rows.rows_at_once(metadata.row_group(group).num_rows, size),
                [group],
                names,
                use_threads=False,
            )
            yield from arrow_rows.records(batches, names, packed, group, shown)

    def decoder(self) -> Callable[[bytes], Row]:
        return arrow_packing.decoder(self.names)


def _span(chunk: Any) -> Span:
    """Some writers give 0 for a page that is not there."""
    pages = filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset))
    start = min(pages, default=0)
    return start, start + chunk.total_compressed_size
