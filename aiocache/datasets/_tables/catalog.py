"""A table's files and groups, in flat buffers that workers share. No I/O.

Rows and groups are numbered through all files.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from aiocache._process.shareable import Strings
from aiocache.datasets._order.partitions import run_of, running_total
from aiocache.datasets._order.permutation import Ints, draw
from aiocache.datasets._order.storage import Storage
from aiocache.datasets._shards.specs import last_name
from aiocache.datasets._tables.formats import reader_of
from aiocache.datasets._tables.layout import ROW_COST, Layout
from aiocache.datasets._tables.listing import TableFile
from aiocache.datasets._tables.schemas import Schema
from aiocache.fetchers.urls import redact


class Group(NamedTuple):
    file: int
    #: Within its file.
    number: int
    first_row: int
    rows: int
    #: About the bytes that it takes in a cache.
    size: int


class Catalog:
    """`columns` is None for all."""

    def __init__(self, files: Iterable[TableFile], columns: list[str] | None) -> None:
        files, schema, runs = list(files), Schema(columns), []
        for number, (url, layout, _) in enumerate(files):
            schema.add(layout, redact(url))
            share, first = layout.share_of(columns), 0
            for rows, count, size in layout.runs:
                fixed = ROW_COST * rows * count
                if rows:
                    runs.append((number, first, rows, count, fixed + max(0, size - fixed) * share))
                first += count
        # Here, so that forked workers inherit pyarrow, and its absence is told at once.
        for kind, url in {file.layout.format: file.url for file in files}.items():
            reader_of(kind, redact(url))
        self.columns, self.names = columns, schema.finish()
        self.urls = Strings(file.url for file in files)
        self._files = Strings(json.dumps([file.layout, file.version]) for file in files)
        self.identity = draw([(last_name(file.url), file.layout.size) for file in files], runs)
        #: By run: its file, its first group there, the rows of a group, the groups, their bytes.
        self._runs: Ints = np.array(runs, np.int64).reshape(-1, 5)
        self._run_files, _, self._rows, counts, sizes = self._runs.T.copy()
        self.storage = Storage(self._rows * counts, sizes, counts, has_only_blocks=True)
        self._first_rows, self._first_groups = map(running_total, (self.storage.counts, counts))
        self.rows, self.groups = int(self._first_rows[-1]), int(self._first_groups[-1])
        self.size = int(sizes.sum())

    def __len__(self) -> int:
        return len(self.urls)

    def file(self, number: int) -> TableFile:
        layout, version = json.loads(self._files[number])
        return TableFile(self.urls[number], Layout(*layout), version)

    def with_columns(self, columns: list[str]) -> Catalog:
        """Rows and groups keep their numbers."""
        return Catalog(map(self.file, range(len(self))), columns)

    def groups_of(self, rows: Ints) -> list[int]:
        runs = run_of(self._first_rows, rows)
        groups = self._first_groups[runs] + (rows - self._first_rows[runs]) // self._rows[runs]
        return groups.tolist()  # type: ignore[no-any-return]

    def group_of(self, row: int) -> int:
        run = int(self._first_rows.searchsorted(row, "right")) - 1
        before = (row - self._first_rows.item(run)) // self._rows.item(run)
        return self._first_groups.item(run) + before

    def group(self, group: int) -> Group:
        run = int(self._first_groups.searchsorted(group, "right")) - 1
        file, first, rows, count, size = self._runs[run].tolist()
        before = group - self._first_groups.item(run)
        first_row = self._first_rows.item(run) + before * rows
        return Group(file, first + before, first_row, rows, size // count)

    def place_of(self, row: int) -> tuple[int, int]:
        """Its file, and its number there."""
        file = self._run_files.item(int(self._first_rows.searchsorted(row, "right")) - 1)
        return file, row - self._first_rows.item(int(self._run_files.searchsorted(file)))
