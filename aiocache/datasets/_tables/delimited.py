"""CSV and TSV. A record is the row's cells with a NUL between them, which no text holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from aiocache._core.client import Client
from aiocache._formats import delimited
from aiocache._formats.delimited import Line, Reader
from aiocache._sizes import MIB
from aiocache.datasets._tables.layout import Layout, Records, Row, TextOptions
from aiocache.datasets._tables.lines import Lines, Scan, TextReader
from aiocache.datasets._tables.source import RangeFile, Source
from aiocache.errors import FormatError


def count(scan: Scan, blocks: Iterator[Lines], source: Source, options: TextOptions) -> Layout:
    shown, names, header = source.shown, options.names, 0
    reader = Reader(shown, options.quotes)
    delimiter, top, lines = reader.top(_lines(blocks), options.delimiter)
    if names is None and top:
        titles = delimited.titles(top) if delimiter else 0
        if titles == len(top) - 1 and len(top[0].cells) == 1 and not options.delimiter:
            titles, delimiter = 0, ""  # A header with no rows is less likely than one column.
        if titles and len(top[0].cells) == 1 and not options.delimiter:
            may_be_prose = delimiter in ";|" or delimited.spaced(delimiter, top[titles]) == ", "
            if may_be_prose:
                cause = (
                    "this line could be the header of a single column, or a title above"
                    f" {delimited.named(delimiter)}-separated columns"
                )
                raise reader.ambiguity(cause, top[0].first)
        names, header = _names(top[titles], shown), top[titles].last
        delimiter = delimited.spaced(delimiter, top[titles])
    elif top:
        header = top[0].first - 1
    names, delimiter, last = names or [], delimiter or ",", None
    for last in _rows(reader, lines, header, delimiter, names):
        scan.add(1, last.last)
    if last is not None:  # It is short if the file is cut.
        _fitted(last.cells, len(names), last.first, delimiter, shown)
    runs, marks = scan.finish()
    text = scan.encoding, delimiter, header, options.quotes
    return Layout("csv", source.size, dict.fromkeys(names, "strings"), runs, [], marks, *text)


def _lines(blocks: Iterable[Lines]) -> Iterator[Line]:
    for first, lines in blocks:
        yield from enumerate(lines, first)


def _names(header: delimited.Row, shown: str) -> list[str]:
    names = _as_names(header)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise FormatError(
            f"the header names two columns {twice[:60]!r}. If the file has none, pass names=.",
            file=shown,
            line=header.first,
        )
    return names


def _without_padding(cells: list[str], least: int) -> list[str]:
    """A spreadsheet saves its empty columns too."""
    width = len(cells)
    while width > least and not cells[width - 1].strip():
        width -= 1
    return cells[:width]


def _rows(
    reader: Reader, lines: Iterator[Line], header: int, delimiter: str, names: list[str]
) -> Iterator[delimited.Row]:
    """Where files have been joined, the header comes again."""
    rows = reader.rows((line for line in lines if line[0] > header), delimiter, len(names))
    if len(names) < 2:
        return rows
    return (row for row in rows if row.cells[0].strip() != names[0] or _as_names(row) != names)


def _as_names(row: delimited.Row) -> list[str]:
    return _without_padding([cell.strip() for cell in row.cells], 0)


def _fitted(cells: list[str], width: int, line: int, delimiter: str, shown: str) -> list[str]:
    if len(cells := _without_padding(cells, width)) == width:
        return cells
    advice = f"Put quotes around a cell that holds a {delimiter[0]!r}"
    advice = advice if len(cells) > width else "The row or the file may be cut short"
    message = f"this row has {len(cells)} cells, and the table {width} columns. {advice}."
    raise FormatError(message, file=shown, line=line)


class DelimitedReader(TextReader):
    def records(self, client: Client, file: RangeFile, group: int) -> Iterator[Records]:
        layout, found, size = self.layout, [], 0
        reader, lines = Reader(self.source.shown, layout.quotes), self.blocks(client, file, group)
        rows = _rows(reader, _lines(lines), layout.header, layout.delimiter, [*layout.columns])
        for line, _, cells in rows:
            found.append(record := "\0".join([*cells, str(line)]).encode())
            if (size := size + len(record)) > MIB // 4:
                yield Records.of(found)
                found, size = [], 0
        yield Records.of(found)

    def decoder(self) -> Callable[[bytes], Row]:
        names, chosen = list(self.layout.columns), self.columns
        delimiter, shown = self.layout.delimiter, self.source.shown

        def decode(record: bytes) -> Row:
            cells = record.decode().split("\0")
            if len(cells) != len(names) + 1:
                cells = _fitted(cells[:-1], len(names), int(cells[-1]), delimiter, shown)
            row = dict(zip(names, cells, strict=False))
            return row if chosen is None else {name: row[name] for name in chosen}

        return decode
