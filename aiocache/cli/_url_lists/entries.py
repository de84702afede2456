"""Any list of URLs, whatever its name says, as a stream of (URL, SHA-256 or None).

What cannot be told from the content is refused with the option that settles it. What is passed
over, such as a title or a row with no URL, is told to `note`.
"""

from __future__ import annotations

import io
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO, cast

from aiocache._formats import text
from aiocache.cli._url_lists import records, tables
from aiocache.cli._url_lists.base import (
    COMMENT,
    URL_START,
    ListOptions,
    Note,
    Row,
    column_index,
    shown,
)
from aiocache.cli._url_lists.tables import EXTENSION, Line
from aiocache.errors import FormatError
from aiocache.fetchers import urls

Entry = tuple[str, str | None]

#: Lines that are looked at to find a table's shape, unless a URL comes sooner.
_SAMPLE = 100
_DIGEST = re.compile(r"(?i)(?:sha-?256[:=])?([0-9a-f]{64})")
_NO_VALUE = {"", "na", "n/a", "nan", "null", "none", "-", "\\n"}
#: A file's name, then what may be a delimiter and a label, or may be more of the URL.
_MAYBE_LABELLED = re.compile(rf"^(?:\w+://[^/]*/)?[^?]*?{EXTENSION}([ ,;|])[^/]*$")
_URL_INSIDE = re.compile(r"(?i)[\s,;|\"](https?|s3|gs|az|hf)://")


def read(
    stream: BinaryIO, file: str, options: ListOptions, note: Note, *, remote: bool = False
) -> Iterator[Entry]:
    """A `remote` list is someone else's, so it may name neither local files nor commands."""
    number = empty = first_empty = 0
    for number, given, digest in _rows(stream, file, options, note):
        url = _as_url(given, file, number)
        if not url:
            empty, first_empty = empty + 1, first_empty or number
            continue
        if remote and not urls.is_remote(url):
            raise FormatError(
                f"{shown(url)} is not an http(s) or bucket URL, and a list from the network may"
                " name nothing else. If you trust the list, download it and give its path.",
                file=file,
                line=number,
            )
        yield url, None if digest is None else _as_digest(digest, file, number)
    if not number:
        note(f"{file} lists nothing.")
    elif empty:
        note(f"{file}: skipped {empty:,} with no URL, the first of them on line {first_empty}.")


def rough_length(stream: BinaryIO, file: str, options: ListOptions) -> int:
    """About how many entries a seekable list has, in a fraction of the time that `read` takes."""
    is_parquet = stream.read(4) == records.PARQUET_MAGIC
    stream.seek(0)
    if is_parquet:
        return records.parquet_length(stream, file)
    return sum(block.count(b"\n") for block in text.utf8_blocks(stream, file, options.encoding))


def _as_url(value: object, file: str, number: int) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if value is None or isinstance(value, str):
        url = (value or "").strip().strip("\u200b\ufeff")
        return "" if len(url) < 5 and url.lower() in _NO_VALUE else url
    message = f"{shown(value)} is not a URL. Name the column of URLs with --column."
    raise FormatError(message, file=file, line=number)


def _as_digest(value: object, file: str, number: int) -> str | None:
    if isinstance(value, bytes):
        value = value.hex() if len(value) == 32 else value.decode(errors="replace")
    if found := _DIGEST.fullmatch(written := str(value).strip()):
        return found[1].lower()
    if written.lower() in _NO_VALUE:
        return None
    raise FormatError(
        f"{shown(value)} is not a SHA-256, which has 64 hexadecimal digits. Mend it, or give"
        " --sha256-column another column, or '' to check none.",
        file=file,
        line=number,
    )


def _rows(stream: BinaryIO, file: str, options: ListOptions, note: Note) -> Iterator[Row]:
    head = text.read_head(stream)
    rejoined = cast(BinaryIO, io.BufferedReader(text.Rejoined(head, stream)))
    if options.format != "parquet" and not head.startswith(records.PARQUET_MAGIC + b"\x15"):
        lines = text.lines(rejoined, file, options.encoding, option="--encoding")
        yield from _text_rows(enumerate(lines, 1), file, options, note)
    elif stream.seekable():
        yield from records.parquet_rows(stream, options, file)
    else:  # Parquet has its table of contents at the end.
        with tempfile.TemporaryFile() as spool:
            shutil.copyfileobj(rejoined, spool)
            yield from records.parquet_rows(spool, options, file)


def _text_rows(lines: Iterator[Line], file: str, options: ListOptions, note: Note) -> Iterator[Row]:
    sample = _sample(lines)
    lines = itertools.chain(sample, lines)
    starts = [line.lstrip() for _, line in sample if line.strip() and not line.startswith(COMMENT)]
    if not starts:
        return _plain_rows(lines, file, options)
    if options.format == "auto" and re.match(r"(?i)<(!doctype|html|\?xml|head|body)", starts[0]):
        raise FormatError(
            f"This is a web page, not a list: it starts {shown(starts[0])}. Use the link to the"
            " raw file.",
            file=file,
        )
    is_json = re.match(r'\{\s*("|$)|\[\s*(["{]|$)', starts[0])
    if options.format == "jsonl" or (options.format == "auto" and is_json):
        return records.json_rows(lines, options, file)
    dialect = tables.sniff(sample, options, file)
    if _is_table(dialect, options, starts[-1]):
        if dialect.start > 1 and not dialect.header:
            _note_title(sample, dialect.start, file, note)
        return tables.rows(lines, dialect, options, file)
    start = _first_entry(sample, dialect)
    if not tables.is_named(dialect.names, options):
        _note_title(sample, start, file, note)
    return _plain_rows((line for line in lines if line[0] >= start), file, options)


def _sample(lines: Iterator[Line]) -> list[Line]:
    """It ends at the first URL, so that a slow pipe's first entry is not kept waiting."""
    sample: list[Line] = []
    held = 0
    for number, line in lines:
        if line.strip() or sample:
            sample.append((number, line))
            held += len(line)
        is_full = len(sample) == _SAMPLE or held >= text.LONGEST_LINE
        if is_full or ("://" in line and not line.startswith(COMMENT) and _has_url(line)):
            break
    return sample


def _has_url(line: str) -> bool:
    return any(URL_START.match(cell) for cell in re.split(r'[\t,;|"]\s*', line.strip()))


def _is_table(dialect: tables.Dialect, options: ListOptions, last: str) -> bool:
    if options.format == "lines":
        return False
    wide = len(dialect.names) > 1
    if options.format != "auto" or options.column or options.sha256_column or options.delimiter:
        return (
            wide or not dialect.header or bool(options.sha256_column) or _misnamed(dialect, options)
        )
    quoted = last.startswith('"')
    url_first = URL_START.match(last) is not None
    told_apart = (
        dialect.delimiter == "\t" or quoted or (bool(dialect.holding_urls) and not url_first)
    )
    return wide and (dialect.header > 0 or told_apart)


def _misnamed(dialect: tables.Dialect, options: ListOptions) -> bool:
    return (
        options.column not in (None, "1")
        and column_index(options.column or "", dialect.names) is None
    )


def _first_entry(sample: list[Line], dialect: tables.Dialect) -> int:
    """Above the first URL, a line that does not look like a path is a title or a header."""
    has_url = URL_START.match(tables.unquote(sample[-1][1])) is not None
    for number, line in sample:
        line = tables.unquote(line)
        if not line or line.startswith(COMMENT) or number <= dialect.header * (not has_url):
            continue
        like_path = re.search(rf"^[^\s/]*+/\S*+$|^[.~]*/|{EXTENSION}$", line) or os.path.exists(
            line
        )
        if not has_url or like_path or URL_START.match(line):
            return number
    return sample[-1][0] + 1


def _note_title(sample: list[Line], start: int, file: str, note: Note) -> None:
    for number, line in sample:
        if number < start and line.strip(' \t,;"') and not line.startswith(COMMENT):
            note(f"{file}, line {number}: skipped {shown(line)} as a title.")


def _plain_rows(lines: Iterable[Line], file: str, options: ListOptions) -> Iterator[Row]:
    """Commas and spaces are legal in URLs, so only the first entry is doubted for having one."""
    doubt = options.format != "lines"
    for number, line in lines:
        line = tables.unquote(line)
        if (
            not line
            or line.startswith(COMMENT)
            or (len(line) < 5 and line.lower() in ("url", "urls"))
        ):
            continue
        if doubt or "\t" in line:
            _refuse_columns(line, file, number)
            doubt = False
        yield number, line, None


def _refuse_columns(line: str, file: str, number: int) -> None:
    if line.startswith(urls.PIPE):
        return
    labelled = _MAYBE_LABELLED.match(line[:4096])
    if "\t" in line:
        advice = "Give every line the same columns, or only its URL"
    elif labelled and not re.search(rf"{EXTENSION}$", line):
        how = "--column 1" + " --delimiter ' '" * (labelled[1] == " ")
        advice = f"If so pass {how}; if each line is one URL, pass --format lines"
    elif _URL_INSIDE.search(line.partition("?")[0]):
        advice = "If so pass --column and --delimiter; if each line is one URL, pass --format lines"
    else:
        return
    message = f"{shown(line)} seems to have several columns. {advice}."
    raise FormatError(message, file=file, line=number)
