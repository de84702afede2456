"""Any list of URLs, whatever its name says, as a stream of (URL, SHA-256 or None).

What cannot be told from the content is refused with the option that settles it. What is passed
over, such as a title or a row with no URL, is told to `note`.
"""

from __future__ import annotations

import io
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, cast

from aiocache._formats import text
from aiocache._formats.delimited import Line
from aiocache.cli._url_lists import records, tables
from aiocache.cli._url_lists.base import (
    COMMENT,
    ListOptions,
    Note,
    Row,
    shown,
)
from aiocache.errors import FormatError
from aiocache.fetchers import urls

Entry = tuple[str, str | None]

#: Lines at the top among which the first that is no comment tells the format.
_COMMENTS = 100
_DIGEST = re.compile(r"(?i)(?:sha-?256[:=])?([0-9a-f]{64})")
_NO_VALUE = {"", "na", "n/a", "nan", "null", "none", "-", "\\n"}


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
        note(f"{file}: skipped rows with no URL: {empty:,}, the first on line {first_empty}.")


def rough_length(stream: BinaryIO, file: str, options: ListOptions) -> int:
    """About how many entries a seekable list has, in a fraction of the time that `read` takes."""
    is_parquet = stream.read(4) == records.PARQUET_MAGIC
    stream.seek(0)
    if is_parquet:
        return records.parquet_length(stream, file)
    return sum(block.count("\n") for block in text.blocks(stream, file, options.encoding))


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
        f"{shown(value)} is not a SHA-256, which has 64 hexadecimal digits. Correct it, or give"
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
    lines = itertools.dropwhile(lambda line: not line[1].strip(), lines)
    lines, ahead = itertools.tee(lines)
    top = (line.lstrip() for _, line in itertools.islice(ahead, _COMMENTS))
    start = next((line for line in top if line and not line.startswith(COMMENT)), "")
    if options.format == "auto" and re.match(r"(?i)<(!doctype|html|\?xml|head|body)", start):
        raise FormatError(
            f"This is a web page, not a list: it starts {shown(start)}. Use the link to the raw"
            " file.",
            file=file,
        )
    is_json = re.match(r'\{\s*("|$)|\[\s*(["{]|$)', start)
    if options.format == "jsonl" or (options.format == "auto" and is_json):
        return records.json_rows(lines, options, file)
    return tables.rows(lines, options, file, note)
