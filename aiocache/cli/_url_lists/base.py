"""What every reader of URL lists takes and gives."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aiocache._formats.delimited import plain_name
from aiocache.errors import FormatError
from aiocache.fetchers.urls import redact, scrub

#: Line or row number, then the URL and the SHA-256 as the file has them.
Row = tuple[int, object, object]
#: Takes a remark for the user on something that was passed over.
Note = Callable[[str], None]

FORMATS = ("auto", "lines", "csv", "tsv", "jsonl", "parquet")
#: Marks each line of a failures file, and holds the version of that format.
FAILURE_MARK, FAILURE_FORMAT = "aiocache_failure", 1

#: Lines that are no entries: comments, and the fences around a pasted list.
COMMENT = ("#", "// ", "```")
URL_START = re.compile(r"(?i)[a-z][a-z0-9+.-]{0,31}://|pipe:")
_URL_NAMES = ("url", "urls", "uri", "link", "links", "imageurl", "href", "path", "filename", "file")


@dataclass(frozen=True, slots=True)
class ListOptions:
    """A column is a name, or a number from 1. With None it is found by its name or its content.
    An empty `sha256_column` ignores digests."""

    format: str = "auto"
    column: str | None = None
    sha256_column: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    names: list[str] | None = None
    quotes: bool | None = None


def column_index(column: str, names: Sequence[str]) -> int | None:
    if column in names:
        return names.index(column)
    plain = plain_name(column)
    return next((n for n, name in enumerate(names) if plain and plain_name(name) == plain), None)


def usual_url_column(names: Sequence[str]) -> int | None:
    plain = [plain_name(name) for name in names]
    for name in _URL_NAMES:
        if name in plain:
            return names.index(name) if name in names else plain.index(name)
    return None


def find_columns(
    options: ListOptions,
    names: Sequence[str],
    holding_urls: Sequence[int],
    file: str,
    line: int | None,
) -> tuple[int, int | None]:
    """The indexes of the URLs and the digests. `holding_urls` are columns seen to hold URLs."""

    def asked(column: str, option: str) -> int:
        place = column_index(column, names)
        if place is None and column.isdecimal() and 1 <= int(column) <= len(names):
            return int(column) - 1
        if place is None:
            raise refusal(f"There is no column {column!r}.", option)
        return place

    def refusal(problem: str, option: str) -> FormatError:
        listed = ", ".join(map(shown, names[:30])) if any(names) else f"1 to {len(names)}"
        message = f"{problem} Give {option} a name, or a number from 1. The columns are {listed}."
        return FormatError(message, file=file, line=line)

    if options.column is not None:
        url: int | None = asked(options.column, "--column")
    else:
        url = usual_url_column(names)
        if holding_urls and url not in holding_urls and column_index("url", names) is None:
            url = holding_urls[0] if len(holding_urls) == 1 else None
    if url is None:
        raise refusal("It is not clear which column holds the URLs.", "--column")
    if options.sha256_column is None:
        return url, column_index("sha256", names)
    return url, asked(options.sha256_column, "--sha256-column") if options.sha256_column else None


def shown(value: object) -> str:
    """A piece of a file, fit for a message."""
    text = str(value)[:4096]
    text = redact(text) if text.startswith("pipe:") else scrub(text)
    return repr(text if len(text) <= 80 else f"{text[:77]}...")
