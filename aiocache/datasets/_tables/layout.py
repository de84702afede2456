"""What counting a file finds out, and what each format does with it. It holds for any copy of the
file and any choice of columns, so it is also what a manifest lists."""

from __future__ import annotations

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from aiocache._core.client import Client
from aiocache._sizes import GIB, format_size
from aiocache.datasets._tables.source import RangeFile, Source, Span
from aiocache.errors import FormatError

Row = dict[str, Any]
#: A name such as "string", or for a nested type a dict of its parts' kinds. None goes with any.
Kind = Any

#: Of layouts, in the cache and in manifests, and of pieces.
FORMAT = 1
FORMATS = ("parquet", "arrow", "arrow stream", "jsonl", "csv")
#: What a row takes in a piece, beside its values.
ROW_COST = 24
LARGEST_ROW_GROUP = 16 * GIB


@dataclasses.dataclass(frozen=True, slots=True)
class Records:
    """A run of them, one for each row. `edges` has the offsets around each in `data`."""

    data: memoryview
    edges: np.ndarray

    @classmethod
    def of(cls, records: list[bytes]) -> Records:
        sizes = itertools.chain([0], map(len, records))
        edges = np.fromiter(sizes, np.int64, len(records) + 1).cumsum()
        return cls(memoryview(b"".join(records)), edges)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __iter__(self) -> Iterator[memoryview]:
        edges = self.edges.tolist()
        return map(self.data.__getitem__, map(slice, edges, edges[1:]))

    @property
    def size(self) -> int:
        return int(self.edges[-1] - self.edges[0])


class TextOptions(NamedTuple):
    delimiter: str | None = None
    names: list[str] | None = None
    encoding: str | None = None
    quotes: bool | None = None


class Layout(NamedTuple):
    format: str
    size: int
    columns: dict[str, Kind]
    #: Neighbouring groups of one length: the rows in each, how many there are, and the bytes that
    #: they all take in a cache, packed and unpacked.
    runs: list[list[int]]
    #: For each column, its share of those bytes. Empty if a choice of columns saves nothing.
    weights: list[int]
    #: Where each group starts, and the last one ends: an offset, and the number of a line or batch.
    #: Empty if the file says so itself, or is one group that is read from its start.
    marks: list[list[int]]
    #: For text: the encoding, the delimiter, the last line that is not data, and `quotes=`.
    encoding: str = ""
    delimiter: str = ""
    header: int = 0
    quotes: bool | None = None

    @property
    def rows(self) -> int:
        return sum(rows * count for rows, count, _ in self.runs)

    def share_of(self, columns: list[str] | None) -> float:
        if columns is None or not self.weights:
            return 1.0
        weights = dict(zip(self.columns, self.weights, strict=True))
        return sum(weights.get(name, 0) for name in columns) / max(1, sum(self.weights))

    def is_sound(self) -> bool:
        """For one that comes from a manifest."""

        def are_counts(values: Any, length: int) -> bool:
            is_list = type(values) is list and len(values) == length
            return is_list and all(type(each) is int and 0 <= each < 1 << 48 for each in values)

        kinds = str, int, dict, list, list, list, str, str, int
        return (
            tuple(map(type, self[:-1])) == kinds
            and self.quotes in (None, True, False)
            and self.format in FORMATS
            and are_counts([self.size, self.header], 2)
            and all(are_counts(run, 3) and run[1] for run in self.runs)
            and self.rows < 1 << 40
            and sum(run[1] for run in self.runs) <= self.size
            and (not self.weights or are_counts(self.weights, len(self.columns)))
            and all(are_counts(mark, 2) for mark in self.marks)
            and len(self.marks) in (0, 1 + sum(run[1] for run in self.runs))
        )


def runs_of(groups: Iterable[tuple[int, int]]) -> list[list[int]]:
    """From each group's rows and bytes."""
    by_rows = itertools.groupby(groups, key=lambda group: group[0])
    sizes = ((rows, [size for _, size in same]) for rows, same in by_rows)
    return [[rows, len(each), sum(each) + ROW_COST * rows * len(each)] for rows, each in sizes]


def too_large(size: int, group: int, shown: str) -> FormatError:
    return FormatError(
        f"row group {group} unpacks to {format_size(size)} or more, which is over the limit. Write"
        " the file with smaller row groups.",
        file=shown,
    )


class GroupReader(abc.ABC):
    """For one file. Groups are numbered within it. `columns` is None for all."""

    #: The memory that it has come to hold, roughly.
    weight = 0

    def __init__(self, source: Source, layout: Layout, columns: list[str] | None) -> None:
        self.source, self.layout, self.columns = source, layout, columns
        self.names = list(layout.columns) if columns is None else columns

    async def spans(self, client: Client, group: int) -> list[Span] | None:
        """The bytes that the group needs, or None if the whole file is streamed."""
        marks = self.layout.marks
        return [(marks[group][0], marks[group + 1][0])] if marks else None

    @abc.abstractmethod
    def records(self, client: Client, file: RangeFile, group: int) -> Iterator[Records]:
        """One for each row, a megabyte or so at a time. It blocks."""

    @abc.abstractmethod
    def decoder(self) -> Callable[[bytes], Row]:
        """From a record to its row. It does not keep this reader alive."""
