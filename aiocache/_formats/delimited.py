"""CSV and TSV, for lists, label files and tables alike. No I/O.

The `csv` module reads each row. The delimiter is the one that gives most of the first rows one
width. Rows above those, with one cell filled, are titles.
"""

from __future__ import annotations

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from aiocache._formats.text import LONGEST_LINE
from aiocache._sizes import MIB
from aiocache.errors import FormatError

#: Its number, and its text with no ending.
Line = tuple[int, str]

DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
#: As many as a spreadsheet can have.
MOST_COLUMNS = 16_384
#: The end of a file's name.
EXTENSION = r"\.[A-Za-z][A-Za-z0-9]{0,4}"

_TYPICAL = 50
#: About what Python needs to hold a line, beside its text.
_LINE_COST = 128
#: What a spreadsheet may write above the header.
_names_delimiter = re.compile(r'"?sep=(.)"?').fullmatch
_PATH_NAME = re.compile(
    r"(?:(?:image|img|file|pic|picture|photo)s?)?(?:file)?(?:path|name|url|uri|link|href|id)?s?"
)


class Row(NamedTuple):
    #: The numbers of its first and last line.
    first: int
    last: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def plain_name(name: str) -> str:
    """ "Image URL", "image_url" and "# image-url" are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


def names_paths(cell: str) -> bool:
    """Whether it is a usual heading for a column of paths or URLs."""
    return "/" not in cell and bool((name := plain_name(cell)) and _PATH_NAME.fullmatch(name))


def named(delimiter: str) -> str:
    return {**DELIMITERS, " ": "space"}.get(delimiter, "delimiter")


class Reader:
    """For one file. `quotes` is None unless the user has said whether they enclose cells. With
    `has_flags`, messages name a command's flags, and not arguments."""

    def __init__(self, file: str, quotes: bool | None, *, has_flags: bool = False) -> None:
        self._file, self._quotes, self._has_flags = file, quotes, has_flags

    def top(
        self,
        lines: Iterator[Line],
        given: str | None,
        is_enough: Callable[[Row], object] | None = None,
    ) -> tuple[str, list[Row], Iterator[Line]]:
        """The delimiter, or "" if there is one column; the first rows; and all the lines again.

        `is_enough` may end the rows early, so that a slow pipe is not waited for.
        """
        first = list(itertools.islice(lines, 1))
        if first and (said := _names_delimiter(first[0][1])):
            first, given = [], given or said[1]
        lines, *copies = itertools.tee(itertools.chain(first, lines), 1 + len(DELIMITERS))
        candidates = zip(given or DELIMITERS, copies, strict=False)
        samples = {each: self._sample(copy, each, is_enough) for each, copy in candidates}
        scores = {each: _agreeing(rows) for each, rows in samples.items()}
        best, *rivals = (each for each in scores if scores[each] == max(scores.values()))
        if not (given or scores[best]):
            return "", samples[","], lines
        if rivals and best != "\t":
            raise self.ambiguity(
                f"{named(best)}s and {named(rivals[0])}s could both separate the columns",
                samples[best][0].first,
            )
        if max((len(row.cells) for row in samples[best]), default=0) > MOST_COLUMNS:
            raise FormatError(
                f"it starts with a row of over {MOST_COLUMNS:,} columns, which is the limit.",
                file=self._file,
            )
        return best, samples[best], lines

    def ambiguity(self, cause: str, line: int) -> FormatError:
        option = "--delimiter" if self._has_flags else "delimiter="
        return FormatError(f"{cause}. Say which with {option}.", file=self._file, line=line)

    def _sample(
        self, lines: Iterator[Line], delimiter: str, is_enough: Callable[[Row], object] | None
    ) -> list[Row]:
        found, size = list[Row](), 0
        try:
            for row in itertools.islice(self._rows(lines, delimiter, 0), _TYPICAL):
                found.append(row)
                size += sum(map(len, row.cells)) + len(row.cells)
                if size > LONGEST_LINE or (is_enough and is_enough(row)):
                    break
        except _OpenQuote:
            pass  # Reading the rows will say so, if this is the delimiter.
        return found

    def rows(self, lines: Iterator[Line], delimiter: str, width: int) -> Iterator[Row]:
        """Blank ones are left out. `width` is the table's. A space after the `delimiter` says that
        cells may start with some, which are dropped."""
        try:
            for row in self._rows(lines, delimiter[0], width, is_spaced=len(delimiter) > 1):
                if len(delimiter) > 1:
                    row.cells[:] = [cell.lstrip(" ") for cell in row.cells]
                yield row
        except _OpenQuote as error:
            raise FormatError(
                f"a quote opens in this row and is not closed at a cell's end within"
                f' {LONGEST_LINE // MIB} MiB. Write a quote in a cell as "", or pass'
                f" {self._quote_options()[1]}.",
                file=self._file,
                line=error.args[0],
            ) from None

    def _rows(
        self, lines: Iterator[Line], delimiter: str, width: int, is_spaced: bool = False
    ) -> Iterator[Row]:
        csv.field_size_limit(max(LONGEST_LINE, csv.field_size_limit()))
        blank, put_back = delimiter + " \t", list[Line]()

        def following() -> Line | None:
            return put_back.pop() if put_back else next(lines, None)

        while line := following():
            number, text = line
            if not text.strip(blank):
                continue
            if '"' not in text or self._quotes is False:
                yield Row(number, number, text.split(delimiter))
                continue
            read = [line]
            cells = self._quoted(read, following, delimiter, width, is_spaced)
            if cells is None:
                put_back += read[:0:-1]
                yield Row(number, number, text.split(delimiter))
            else:
                yield Row(number, read[-1][0], cells)

    def _quoted(
        self,
        read: list[Line],
        following: Callable[[], Line | None],
        delimiter: str,
        width: int,
        is_spaced: bool,
    ) -> list[str] | None:
        """None if the first line's quotes are mere text. Most TSV files do not quote, and a caption
        may well start with a quote mark. `read` gets the lines that were looked at."""

        def continued() -> Iterator[str]:
            yield f"{read[0][1]}\n"
            size = 0
            while size <= LONGEST_LINE and (line := following()):
                read.append(line)
                size += len(line[1]) + _LINE_COST
                yield f"{line[1]}\n"

        def is_row(line: Line) -> bool:
            return line[1].count(delimiter) + 1 == width

        may_be_text = delimiter == "\t" and self._quotes is None and (not width or is_row(read[0]))
        try:
            found = csv.reader(
                continued(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
            )
            cells = next(found)
        except csv.Error as error:
            if may_be_text or (len(read) == 1 and "end of data" not in str(error)):
                return None
            raise _OpenQuote(read[0][0]) from None
        if not (may_be_text and width):
            return cells
        if len(cells) == width and len(read) > 1 and is_row(read[-1]):
            raise FormatError(
                f"a quote opens in this row and closes on line {read[-1][0]}, which could be a row"
                " too. Pass {} if this is one cell, or {} if quotes are text.".format(
                    *self._quote_options()
                ),
                file=self._file,
                line=read[0][0],
            )
        return cells if len(cells) == width else None

    def _quote_options(self) -> tuple[str, str]:
        return ("--quotes", "--no-quotes") if self._has_flags else ("quotes=True", "quotes=False")


class _OpenQuote(Exception):
    """On this line."""


def _agreeing(rows: list[Row]) -> int:
    """How many have the usual width, if most rows below the titles have several cells."""
    widths = [len(row.cells) for row in itertools.dropwhile(lambda row: len(row.cells) < 2, rows)]
    wide = collections.Counter(width for width in widths if width > 1)
    return max(wide.values()) if 2 * wide.total() > len(widths) else 0


def spaced(delimiter: str, header: Row) -> str:
    """With a space after it, if the header has one after each."""
    rest = header.cells[1:]
    return delimiter + " " * (bool(delimiter and rest) and all(cell[:1] == " " for cell in rest))


def titles(rows: list[Row]) -> int:
    """How many of a table's first rows are titles. One that holds a delimiter is known by the
    blank line below it."""
    first = next((n for n, row in enumerate(rows) if row.filled > 1 or _heads_one(row)), 0)
    widths = [len(row.cells) for row in rows[first:]]
    if len(widths) > 2 and widths[0] < widths[1] and rows[first + 1].first > rows[first].last + 1:
        return first + 1
    return first


def _heads_one(row: Row) -> bool:
    """As pandas saves one column, after an index that has no name."""
    return len(row.cells) == 2 and not row.cells[0]
