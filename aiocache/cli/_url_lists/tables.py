"""Lists in CSV and TSV, and with one entry on each line."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator

from aiocache._formats import delimited
from aiocache._formats.delimited import EXTENSION, Line
from aiocache.cli._url_lists.base import (
    COMMENT,
    URL_START,
    ListOptions,
    Note,
    Row,
    column_index,
    find_columns,
    shown,
)
from aiocache.errors import FormatError
from aiocache.fetchers import urls

_ends_as_file = re.compile(rf"{EXTENSION}$").search
_runs_on = re.compile(rf"{EXTENSION} |\s[0-9a-fA-F]{{64}}\b|^\S+://.* ").search


def rows(lines: Iterator[Line], options: ListOptions, file: str, note: Note) -> Iterator[Row]:
    if options.format == "lines":
        return _entries(lines, file, doubt=False)
    reader = delimited.Reader(file, options.quotes, has_flags=True)
    given = options.delimiter or ("\t" if options.format == "tsv" else None)
    lines = itertools.dropwhile(lambda line: _is_comment(line[1], ""), lines)
    delimiter, top, lines = reader.top(lines, given, _shows_a_url)
    top = [row for row in top if not _is_comment(row.cells[0], *row.cells[1:])]
    header, data = _header_and_data(top, options)
    start = header.last + 1 if header else data[0].first if data else 0
    for row in top if header is None else ():
        if row.first < start:
            note(f"{file}, line {row.first}: skipped {shown(row.cells[0])} as a title.")
    lines = (line for line in lines if line[0] >= start)
    if not (first := header or next(iter(data), None)):
        return _entries(lines, file, doubt=True)
    is_asked = bool(options.column or options.sha256_column or options.names or given)
    is_asked |= options.format != "auto"
    is_wide = bool(delimiter) and len(first.cells) > 1
    if is_wide and not (header or is_asked or delimiter == "\t"):
        is_wide = any(map(_is_url, first.cells[1:])) and not first.cells[0].startswith(urls.PIPE)
    names = options.names or [cell.strip() * bool(header) for cell in first.cells]
    if not (is_wide or is_asked):
        return _entries(lines, file, doubt=header is None)
    holding = sorted({n for row in data for n, cell in enumerate(row.cells) if _is_url(cell)})
    places = find_columns(options, names, [n for n in holding if n < len(names)], file, first.first)
    if not is_wide and places[1] is None:
        return _entries(lines, file, doubt=False)
    found = reader.rows(lines, delimited.spaced(delimiter or ",", first), len(names))
    return _cells(found, names, places, places[0] in holding, delimiter or ",", file)


def _is_url(cell: str) -> bool:
    return URL_START.match(_unquoted(cell)) is not None


def _shows_a_url(row: delimited.Row) -> bool:
    return any("://" in cell for cell in row.cells) and not row.cells[0].startswith(COMMENT)


def _is_comment(first: str, *others: str) -> bool:
    """A caption in the first column may start with a hashtag."""
    has_url = any(map(_is_url, others)) or re.search(r"[\t,;|]\w+://", first)
    return first.startswith(COMMENT) and not has_url


def _header_and_data(
    top: list[delimited.Row], options: ListOptions
) -> tuple[delimited.Row | None, list[delimited.Row]]:
    """A header stands above the first entry, and names the column of URLs or is as wide as that
    entry. Other rows above the first URL are titles, unless they hold a path."""

    def is_entry(row: delimited.Row) -> bool:
        if any(map(_is_url, row.cells)):
            return True
        return any(re.search(rf"^\S*/\S*$|{EXTENSION}$", cell.strip()) for cell in row.cells[:1])

    def is_named(row: delimited.Row) -> bool:
        if any(_ends_as_file(cell.strip()) or _is_url(cell) for cell in row.cells):
            return False
        if options.column is None or options.column.isdecimal():
            return any(map(delimited.names_paths, row.cells))
        return column_index(options.column, [cell.strip() for cell in row.cells]) is not None

    has_url = any(_is_url(cell) for row in top for cell in row.cells)
    count = next((n for n, row in enumerate(top) if is_entry(row)), len(top))
    above = [] if options.names else top[:count]
    if named := [n for n, row in enumerate(above) if is_named(row)]:
        number = max(named, key=lambda n: above[n].filled)
        return top[number], top[number + 1 :]
    if not has_url:
        return None, top
    if above and above[-1].filled > 1 and len(above[-1].cells) >= len(top[count].cells) > 1:
        return above[-1], top[count:]
    return None, top[count:]


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"').strip() if quoted else cell


def _cells(
    found: Iterable[delimited.Row],
    names: list[str],
    places: tuple[int, int | None],
    holds_urls: bool,
    delimiter: str,
    file: str,
) -> Iterator[Row]:
    (url_at, digest_at), width = places, len(names)
    for number, _, cells in found:
        if len(cells) != width:
            if _is_comment(*cells):
                continue
            if advice := _unevenness(cells, width, url_at, holds_urls, delimiter):
                raise FormatError(
                    f"Expected {width} columns separated by a {delimited.named(delimiter)}, but"
                    f" found {len(cells)} in {shown(delimiter.join(cells))}. {advice}.",
                    file=file,
                    line=number,
                )
            cells += [""] * (width - len(cells))
        url = _unquoted(cells[url_at])
        is_header = url and url == names[url_at]
        is_entry = _is_url(url) or (url_at and _ends_as_file(url))  # A caption may be a hashtag.
        if not is_header and (is_entry or not cells[0].startswith(COMMENT)):
            yield number, url, None if digest_at is None else _unquoted(cells[digest_at])


def _unevenness(cells: list[str], width: int, at: int, holds_urls: bool, delimiter: str) -> str:
    """Programs leave out empty last cells, and labels hold stray delimiters. Neither matters
    unless it may have moved or cut the URL."""
    url, kind = _unquoted(cells[at]) if at < len(cells) else "", delimited.named(delimiter)
    if len(cells) < width:
        is_moved = not _is_url(url) and any("://" in cell for cell in cells)
        return f"Put a {kind} between the columns" if is_moved or _runs_on(url) else ""
    is_sound = (_is_url(url) or not holds_urls) and (delimiter == "\t" or _ends_as_file(url))
    if is_sound or not "".join(cells[width:]).strip():
        return ""
    return f"Put double quotes around a cell that holds a {kind}"


def _entries(lines: Iterable[Line], file: str, *, doubt: bool) -> Iterator[Row]:
    """Commas and spaces are legal in URLs, so only the first entry is doubted for having one."""
    for number, line in lines:
        line = _unquoted(line)
        if not line or line.startswith(COMMENT) or line.lower() in ("url", "urls"):
            continue
        if (doubt or "\t" in line) and (advice := _columns_in(line[:4096])):
            message = f"{shown(line)} seems to have several columns. {advice}."
            raise FormatError(message, file=file, line=number)
        doubt = False
        yield number, line, None


def _columns_in(line: str) -> str:
    """A delimiter is part of a URL only if more of its path or query follows."""
    if line.startswith(urls.PIPE):
        return ""
    if "\t" in line:
        return "Give every line the same columns, or only its URL"
    if not (found := re.search(r"[,;|]", line) or re.search(" ", line)):
        return ""
    before, after = line[: found.start()], line[found.end() :]
    if "?" in before:
        is_one = re.search(r"&[\w-]+=", after) is not None
    else:
        path = after.partition("?")[0]
        is_one = bool("/" in path or _ends_as_file(path)) and "://" not in path
        is_one &= not _ends_as_file(before.partition("://")[2].partition("/")[2] or before)
    how = "--column" + " and --delimiter ' '" * (found[0] == " ")
    return "" if is_one else f"If so pass {how}; if each line is one URL, pass --format lines"
