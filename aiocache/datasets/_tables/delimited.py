"""CSV and TSV. A record is the row's cells with a NUL between them, which no text holds."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from aiocache._core.client import Client
from aiocache._formats.text import LONGEST_LINE
from aiocache._sizes import MIB
from aiocache.datasets._tables.layout import MOST_COLUMNS, Layout, Records, Row, TextOptions
from aiocache.datasets._tables.lines import Lines, Scan, TextReader
from aiocache.datasets._tables.source import RangeFile, Source
from aiocache.errors import FormatError

Line = tuple[int, str]
#: The numbers of a row's first and last line, and its cells.
Cells = tuple[int, int, list[str]]

#: Lines at the top that show the delimiter and the header.
_TYPICAL = 50
_DELIMITERS = "\t,;|"
_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')
#: What a spreadsheet may write above the header.
_NAMES_DELIMITER = re.compile(r'"?sep=(.)"?')


def count(
    scan: Scan, blocks: Iterator[Lines], source: Source, options: TextOptions, usual: str
) -> Layout:
    """`usual` is the delimiter that the file's name suggests."""
    lines, shown = _lines(blocks), source.shown
    top = list(itertools.islice(lines, _TYPICAL))
    delimiter = options.delimiter or _delimiter(top, usual, options.names, shown)
    names, header = options.names, 0
    if names is None:
        names, header = _header(_sample(top, delimiter, shown), shown)
    below = (each for each in itertools.chain(top, lines) if each[0] > header)
    last = None
    for last in _rows(below, delimiter, names, shown):
        scan.add(1, last[1])
    if last is not None:  # It is short if the file is cut.
        _fitted(last[2], len(names), last[0], delimiter, shown)
    runs, marks = scan.finish()
    columns = dict.fromkeys(names, "strings")
    return Layout("csv", source.size, columns, runs, [], marks, scan.encoding, delimiter, header)


def _lines(blocks: Iterable[Lines]) -> Iterator[Line]:
    for first, lines in blocks:
        yield from enumerate(map(bytes.decode, lines), first)


def _sample(top: list[Line], delimiter: str, shown: str) -> list[Cells]:
    """The rows that these lines hold whole."""
    rows: list[Cells] = []
    try:
        for row in _rows(iter(top), delimiter, [], shown):
            rows.append(row)
    except FormatError:
        return rows or [(number, number, line.split(delimiter)) for number, line in top[:1]]
    return rows


def _delimiter(top: list[Line], usual: str, names: list[str] | None, shown: str) -> str:
    """The one that gives most rows the header's width, if that is over 1."""
    if top and (named := _NAMES_DELIMITER.fullmatch(top[0][1])):
        return named[1]

    def agreeing(delimiter: str) -> int:
        rows = _sample(top, delimiter, shown)
        widths = [len(cells) for _, _, cells in rows]
        if names is not None:
            return widths.count(len(names)) if len(names) > 1 else 0
        below = widths[_title_rows(rows) :]
        return below.count(below[0]) if below and below[0] > 1 else 0

    return max(usual + _DELIMITERS, key=agreeing)


def _title_rows(rows: list[Cells]) -> int:
    """Rows with one cell filled are titles if a table follows them, with most rows of one width."""
    first = next((n for n, row in enumerate(rows) if len(_without_padding(row[2], 0)) > 1), 0)
    widths = [len(cells) for _, _, cells in rows[first:]]
    return first if widths and 2 * widths.count(widths[0]) > len(widths) + 1 else 0


def _header(rows: list[Cells], shown: str) -> tuple[list[str], int]:
    rows = [row for row in rows if not _NAMES_DELIMITER.fullmatch(",".join(row[2]))]
    if not rows:
        return [], 0
    first, last, cells = rows[_title_rows(rows)]
    names = _without_padding([cell.strip() for cell in cells], 0)
    if len(names) > MOST_COLUMNS:
        problem = f"has over {MOST_COLUMNS:,} columns, which is the limit"
    elif len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        problem = f"names two columns {twice[:60]!r}. If the file has no header, pass names="
    else:
        return names, last
    raise FormatError(f"the header {problem}.", file=shown, line=first)


def _without_padding(cells: list[str], least: int) -> list[str]:
    """A spreadsheet saves its empty columns too."""
    width = len(cells)
    while width > least and not cells[width - 1].strip():
        width -= 1
    return cells[:width]


def _rows(lines: Iterator[Line], delimiter: str, names: list[str], shown: str) -> Iterator[Cells]:
    """Blank rows are left out, and so is the header where files have been joined."""
    csv.field_size_limit(LONGEST_LINE)
    blank, peeked = delimiter + " \t", list[Line]()

    def following() -> Line | None:
        return peeked.pop() if peeked else next(lines, None)

    def is_plain(cells: list[str]) -> bool:
        """Most TSV files do not quote, and a caption may well start with a quote mark."""
        if delimiter != "\t" or len(cells) != (len(names) or len(cells)):
            return False
        if not (cells[-1].startswith('"') and cells[-1].count('"') % 2):
            return True
        peeked.extend(filter(None, [following()]))
        return not peeked or peeked[0][1].count("\t") + 1 == len(cells)

    while found := following():
        first = last = found[0]
        line = found[1]
        if not line.strip(blank):
            continue
        cells = line.split(delimiter)
        if '"' in line:
            if is_plain(cells):
                cells = [_unquoted(cell) for cell in cells]
            else:
                last, cells = _quoted(found, following, delimiter, shown)
        if cells != names or len(names) < 2:
            yield first, last, cells


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell


def _quoted(
    start: Line, following: Callable[[], Line | None], delimiter: str, shown: str
) -> tuple[int, list[str]]:
    last = start[0]

    def continued() -> Iterator[str]:
        nonlocal last
        size, found = 0, start
        while True:
            last, size = found[0], size + len(found[1]) + 1
            yield found[1] + "\n"
            if size > LONGEST_LINE or (more := following()) is None:
                return
            found = more

    try:
        cells = next(csv.reader(continued(), delimiter=delimiter, strict=True))
    except csv.Error as error:
        if last == start[0] and "end of data" not in str(error):  # Text after a closing quote.
            return last, [_unquoted(cell) for cell in start[1].split(delimiter)]
        raise FormatError(
            f"a quote opens in this row and is not closed at a cell's end within"
            f' {LONGEST_LINE // MIB} MiB. Write a quote in a cell as "".',
            file=shown,
            line=start[0],
        ) from None
    return last, cells


def _fitted(cells: list[str], width: int, line: int, delimiter: str, shown: str) -> list[str]:
    if len(cells := _without_padding(cells, width)) == width:
        return cells
    advice = f"Put quotes around a cell that holds a {delimiter!r}"
    advice = advice if len(cells) > width else "The row or the file may be cut short"
    message = f"this row has {len(cells)} cells, and the table {width} columns. {advice}."
    raise FormatError(message, file=shown, line=line)


class DelimitedReader(TextReader):
    def records(self, client: Client, file: RangeFile, group: int) -> Iterator[Records]:
        layout, found, size = self.layout, [], 0
        below = (
            each for each in _lines(self.blocks(client, file, group)) if each[0] > layout.header
        )
        for line, _, cells in _rows(below, layout.delimiter, [*layout.columns], self.source.shown):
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
