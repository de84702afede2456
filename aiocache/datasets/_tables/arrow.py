"""Arrow IPC, as a file or a stream. Neither lists its batches' rows, so counting reads it all."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from aiocache._core.client import Client
from aiocache.datasets._order.storage import BLOCK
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
from aiocache.datasets._tables.source import RangeFile, Source

_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


def count(client: Client, source: Source, kind: str) -> Layout:
    """It blocks."""
    with source.stream(client) as file, explained("the Arrow data", source.shown):
        reader, start, batches = (_of_file if kind == "arrow" else _of_stream)(file)
        marks, groups, rows, size = [[start, 0]], list[tuple[int, int]](), 0, 0
        number, end = 0, start
        while True:
            with explained(f"batch {number}", source.shown, end):
                batch = next(batches, None)
            if batch is not None:
                number, end = number + 1, max(end, file.tell())
                rows, size = rows + len(batch), size + batch.nbytes
                if size + rows * ROW_COST > LARGEST_ROW_GROUP:
                    raise too_large(size + rows * ROW_COST, len(groups), source.shown)
            if rows and (batch is None or size >= BLOCK):
                groups.append((rows, size + end - marks[-1][0]))
                marks.append([end, number])
                rows = size = 0
            if batch is None:
                break
    # In a stream, a batch may need dictionaries that lie anywhere before it.
    if kind != "arrow" and "dictionary<" in str(reader.schema.types):
        marks, groups = [], [(sum(rows for rows, _ in groups), sum(size for _, size in groups))]
    columns = arrow_rows.kinds_of(reader.schema, source.shown)
    return Layout(kind, source.size, columns, runs_of(groups), [], marks)


def _of_file(file: BinaryIO) -> tuple[Any, int, Iterator[Any]]:
    """The reader, where the batches start, and those. After each, the file is at its end."""
    reader = pa.ipc.open_file(file, options=_ONE_THREAD)
    return reader, 0, map(reader.get_batch, range(reader.num_record_batches))


def _of_stream(file: BinaryIO) -> tuple[Any, int, Iterator[Any]]:
    reader = pa.ipc.open_stream(file, options=_ONE_THREAD)
    return reader, file.tell(), iter(reader)


class ArrowReader(GroupReader):
    def records(self, client: Client, file: RangeFile, group: int) -> Iterator[Records]:
        marks, source = self.layout.marks, self.source
        with explained("the Arrow data", source.shown, marks[group][0] if marks else None):
            batches = self._batches(client, file, group)
            yield from arrow_rows.records(batches, self.names, source.size, group, source.shown)

    def _batches(self, client: Client, file: RangeFile, group: int) -> Iterator[Any]:
        if not (marks := self.layout.marks):
            with self.source.stream(client) as whole:
                yield from _of_stream(whole)[2]
            return
        (start, first), (stop, last) = marks[group : group + 2]
        if self.layout.format == "arrow":
            reader = pa.ipc.open_file(file, options=_ONE_THREAD)
            yield from map(reader.get_batch, range(first, last))
        else:
            schema = file.read(marks[0][0])
            file.seek(start)
            yield from _of_stream(io.BytesIO(b"".join([schema, file.read(stop - start)])))[2]

    def decoder(self) -> Callable[[bytes], Row]:
        return arrow_packing.decoder(self.names)
