"""CSV and TSV. The delimiter and the header row are found from the first lines."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aiocache._formats.text import LONGEST_LINE
from aiocache.cli._url_lists.base import (
    COMMENT,
    URL_START,
    ListOptions,
    Row,
    column_index,
    find_columns,
    shown,
    usual_url_column,
)
from aiocache.errors import FormatError

DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
#: The end of a file's name, after which a delimiter is no part of the URL.
EXTENSION = r"\.[A-Za-z][A-Za-z0-9]{1,4}"

#: As many as a spreadsheet can have.
MOST_COLUMNS = 16_384

Line = tuple[int, str]

#: About what Python needs to hold a line, beside its text.
_LINE_COST = 128
_ENDS_AS_FILE = re.compile(rf"{EXTENSION}$")
_RUNS_ON = re.compile(rf"{EXTENSION} |\s[0-9a-fA-F]{{64}}\b")


class Dialect(NamedTuple):
    delimiter: str
    #: Line number of the header, or 0 if there is none and the names are empty.
    header: int
    names: list[str]
    #: Line number of the first row of data.
    start: int
    holding_urls: list[int]


def sniff(sample: list[Line], options: ListOptions, file: str) -> Dialect:
    """The reading of `sample` that makes most sense as a table. It may have a single column."""
    given = options.delimiter or ("\t" if options.format == "tsv" else None)
    shapes = [_dialect(sample, delimiter, options) for delimiter in given or DELIMITERS]
    best = max(filter(None, shapes), key=lambda dialect: _score(dialect, options), default=None)
    if best is None or (None in shapes and len(best.names) == 1):
        raise FormatError(
            f"The list starts with a line of over {MOST_COLUMNS:,} columns. Put one entry on each"
            " line, or keep only the columns of URLs and digests.",
            file=file,
        )
    return best


def _score(dialect: Dialect, options: ListOptions) -> tuple[bool, ...]:
    wide = len(dialect.names) > 1
    named = is_named(dialect.names, options)
    return (
        named and wide,
        named,
        wide and bool(dialect.holding_urls),
        wide and dialect.header > 0,
        wide,
    )


def is_named(cells: list[str], options: ListOptions) -> bool:
    if options.column is None or options.column.isdecimal():
        return usual_url_column(cells) is not None
    return column_index(options.column, cells) is not None


def _dialect(sample: list[Line], delimiter: str, options: ListOptions) -> Dialect | None:
    """None if there would be too many columns."""
    rows = []
    for number, line in sample:
        if len(cells := _split(line, delimiter)) > MOST_COLUMNS:
            return None
        rows += [(number, cells)] if any(cells) else []
    rows = rows or [(1, [""])]
    first = next((n for n, (_, cells) in enumerate(rows) if any(map(URL_START.match, cells))), None)
    header = _header_among(rows[:first], None if first is None else len(rows[first][1]), options)
    data = rows[first or 0 :] if header is None else rows[header + 1 :]
    holding = {n for _, cells in data for n, cell in enumerate(cells) if URL_START.match(cell)}
    if header is None:
        number, cells = data[0]
        return Dialect(delimiter, 0, [""] * len(cells), number, sorted(holding))
    number, names = rows[header]
    return Dialect(
        delimiter, number, names, number + 1, sorted(n for n in holding if n < len(names))
    )


def _header_among(
    rows: list[tuple[int, list[str]]], width: int | None, options: ListOptions
) -> int | None:
    """`rows` are those above the first URL, whose row has `width` cells. Titles may come first."""
    named = [n for n, (_, cells) in enumerate(rows) if is_named(cells, options)]
    if width is None:  # Without a URL to go by, a label such as "link" must not make a header.
        named = [n for n in named if not any(map(_ENDS_AS_FILE.search, rows[n][1]))]
    if named:
        return max(named, key=lambda n: sum(map(bool, rows[n][1])))
    if width is not None and rows and len(rows[-1][1]) >= width:
        return max(reversed(range(len(rows))), key=lambda n: sum(map(bool, rows[n][1])))
    return None


def _split(line: str, delimiter: str) -> list[str]:
    if '"' not in line or (delimiter == "\t" and line.count('"') % 2):
        return [cell.strip() for cell in line.split(delimiter, MOST_COLUMNS)]
    csv.field_size_limit(LONGEST_LINE)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def unquote(cell: str) -> str:
    cell = cell.strip()
    quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"').strip() if quoted else cell


def rows(lines: Iterable[Line], dialect: Dialect, options: ListOptions, file: str) -> Iterator[Row]:
    url_at, digest_at = find_columns(
        options, dialect.names, dialect.holding_urls, file, dialect.header or dialect.start
    )
    width, needed = len(dialect.names), max(url_at, digest_at or 0) + 1
    for number, cells in _records(
        (each for each in lines if each[0] >= dialect.start), dialect, file
    ):
        if len(cells) != width:
            if not "".join(cells).strip() or _is_comment(cells, url_at):
                continue
            _check_uneven(cells, dialect, url_at, file, number)
            cells += [""] * (needed - len(cells))
        url = unquote(cells[url_at])
        repeated_header = dialect.header and url == dialect.names[url_at]
        if not repeated_header and (url or "".join(cells).strip()):
            yield number, url, None if digest_at is None else unquote(cells[digest_at])


def _is_comment(cells: list[str], url_at: int) -> bool:
    """A caption in the first column may start with a hashtag."""
    has_url = url_at < len(cells) and URL_START.match(unquote(cells[url_at]))
    return cells[0].startswith(COMMENT) and not has_url


def _check_uneven(cells: list[str], dialect: Dialect, url_at: int, file: str, number: int) -> None:
    """Programs leave out empty last cells, and labels hold stray delimiters. Neither matters
    unless it may have moved or cut the URL."""
    url = unquote(cells[url_at]) if url_at < len(cells) else ""
    delimiter = DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter))
    width = len(dialect.names)
    if len(cells) < width:
        moved = not URL_START.match(url) and any("://" in cell for cell in cells)
        if not moved and not _RUNS_ON.search(url) and not (URL_START.match(url) and " " in url):
            return
        advice = f"Put a {delimiter} between the columns."
    else:
        in_place = URL_START.match(url) or url_at not in dialect.holding_urls
        whole = dialect.delimiter == "\t" or _ENDS_AS_FILE.search(url)
        if (in_place and whole) or not "".join(cells[width:]).strip():
            return
        advice = f"Put double quotes around a cell that holds a {delimiter}."
    raise FormatError(
        f"Expected {width} columns separated by a {delimiter}, but found {len(cells)} in"
        f" {shown(dialect.delimiter.join(cells))}. {advice}",
        file=file,
        line=number,
    )


def _records(lines: Iterator[Line], dialect: Dialect, file: str) -> Iterator[tuple[int, list[str]]]:
    """Most TSV files do not quote, and a caption may well start with a quote mark. So in them a
    line that splits like a row is one, whatever quotes it has."""
    delimiter = dialect.delimiter
    csv.field_size_limit(LONGEST_LINE)
    put_back: list[Line] = []

    def coming() -> Iterator[Line]:
        while line := put_back.pop() if put_back else next(lines, None):
            yield line

    for number, line in coming():
        cells = line.split(delimiter)
        if '"' not in line:
            yield number, cells
        elif delimiter == "\t" and _is_row(cells, dialect):
            yield number, cells
            if cells[-1].startswith('"') and cells[-1].count('"') % 2:
                put_back += reversed(_skip_rest_of_cell(coming(), dialect))
        else:
            yield number, _quoted_record(line, coming(), dialect, file, number)


def _skip_rest_of_cell(lines: Iterator[Line], dialect: Dialect) -> list[Line]:
    """If the quote is not closed before the next sure row, it was text: returns the lines read."""
    read, size = [], 0
    for number, line in lines:
        read.append((number, line))
        size += len(line) + _LINE_COST
        if size > LONGEST_LINE or _is_sure_row(line, dialect):
            break
        if line.count('"') % 2:
            return [] if line.rstrip().endswith('"') else read
    return read


def _is_row(cells: list[str], dialect: Dialect) -> bool:
    if len(cells) != len(dialect.names):
        return False
    held = [unquote(cells[place]) for place in dialect.holding_urls]
    return not any(held) or any(map(URL_START.match, held))


def _is_sure_row(line: str, dialect: Dialect) -> bool:
    cells = line.split(dialect.delimiter)
    if not dialect.holding_urls:
        return len(cells) == len(dialect.names)
    return any(URL_START.match(unquote(cells[n])) for n in dialect.holding_urls if n < len(cells))


def _quoted_record(
    line: str, more: Iterator[Line], dialect: Dialect, file: str, number: int
) -> list[str]:
    size = 0

    def continued() -> Iterator[str]:
        nonlocal size
        yield f"{line}\n"
        for _, following in more:
            size += len(following) + 1
            swallowed = dialect.delimiter == "\t" and dialect.holding_urls and '"' not in following
            if size > LONGEST_LINE or (swallowed and _is_sure_row(following, dialect)):
                return
            yield f"{following}\n"

    try:
        return next(
            csv.reader(continued(), delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
        )
    except csv.Error as error:
        if not size and "end of data" not in str(error):  # Text after a closing quote.
            return _split(line, dialect.delimiter)
        message = 'A quote opens on this line and is not closed. Write a quote in a cell as "".'
        raise FormatError(message, file=file, line=number) from None
