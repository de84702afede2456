"""What JSON Lines and CSV share: cutting text into groups, and reading one again.

A plain file is cut at the ends of rows. One that is compressed, or in UTF-16 or UTF-32, is one
group. A record starts with its line's number, so that a bad line fails only when it is read.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import BinaryIO, cast

from aiocache._core.client import Client
from aiocache._formats import text
from aiocache._formats.compression import compression_of
from aiocache._sizes import KIB
from aiocache.datasets._order.storage import BLOCK
from aiocache.datasets._tables.layout import GroupReader, runs_of
from aiocache.datasets._tables.source import RangeFile, Source

#: The number of the first line, and the lines without their ends.
Lines = tuple[int, list[str]]

_STEP = 64 * KIB


class Scan:
    """One pass over a file. Its reader says where rows end, and it cuts the groups there."""

    def __init__(self, file: BinaryIO, source: Source, encoding: str | None) -> None:
        self._file, self._source, self._asked = file, source, encoding
        self._offset = self._unpacked = self._rows = 0
        self._is_at_line_end = False
        head = file.read(4096)
        file.seek(0)
        #: Empty if the file must be read from its start, which then tells.
        self.encoding = "" if compression_of(head) else text.codec_of(head, encoding)
        self._can_cut = bool(self.encoding) and "\n".encode(self.encoding) == b"\n"
        self.encoding = self.encoding or encoding or ""
        #: By the number of a line: the offset after it, for the latest few that a group may end on.
        self._ends: dict[int, int] = {}
        self._marks = [[0, 1]]
        self._groups: list[tuple[int, int]] = []

    def read1(self, size: int) -> bytes:
        """Whole lines, so that a block of text ends where the file has been read to."""
        data = self._file.read(min(size, _STEP))
        data += self._file.readline(_STEP)
        self._offset, self._is_at_line_end = self._offset + len(data), data.endswith(b"\n")
        return data

    read = read1

    def blocks(self) -> Iterator[Lines]:
        stream = cast("BinaryIO", self) if self._can_cut else self._file
        for first, lines in _numbered(text.blocks(stream, self._source.shown, self._asked), 1):
            self._unpacked += sum(map(len, lines))
            if self._is_at_line_end:
                latest = list(self._ends.items())[-1:]
                self._ends = dict([*latest, (first + len(lines) - 1, self._offset)])
            yield first, lines

    def add(self, rows: int, last_line: int) -> None:
        self._rows += rows
        if last_line in self._ends and self._ends[last_line] - self._marks[-1][0] >= BLOCK:
            self._cut(self._ends[last_line], last_line + 1)

    def _cut(self, offset: int, line: int) -> None:
        self._groups.append((self._rows, offset - self._marks[-1][0] + self._unpacked))
        self._marks.append([offset, line])
        self._rows = self._unpacked = 0

    def finish(self) -> tuple[list[list[int]], list[list[int]]]:
        """A layout's runs and marks."""
        if self._rows:
            self._cut(self._source.size, 0)
        return runs_of(self._groups), self._marks if self._can_cut else []


def _numbered(blocks: Iterator[str], first: int) -> Iterator[Lines]:
    for block in blocks:
        lines = block.split("\n")
        del lines[-1]
        yield first, lines
        first += len(lines)


class TextReader(GroupReader):
    def blocks(self, client: Client, file: RangeFile, group: int) -> Iterator[Lines]:
        marks, shown, encoding = self.layout.marks, self.source.shown, self.layout.encoding or None
        if not marks:
            with self.source.stream(client) as whole:
                yield from _numbered(text.blocks(whole, shown, encoding), 1)
            return
        (start, line), (stop, _) = marks[group : group + 2]
        file.seek(start)
        # After an empty line, nothing in the middle of a file can pass for the start of one.
        before = b"\n" if start else b""
        stream = io.BytesIO(b"".join([before, file.read(stop - start)]))
        yield from _numbered(text.blocks(stream, shown, encoding), line - len(before))
