"""Lists whose columns always have names: JSON Lines and Parquet."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from aiocache.cli._url_lists.base import (
    COMMENT,
    FAILURE_FORMAT,
    FAILURE_MARK,
    URL_START,
    ListOptions,
    Row,
    find_columns,
    shown,
)
from aiocache.errors import CacheError, FormatError

PARQUET_MAGIC = b"PAR1"

_PARQUET_BATCH = 4096


def json_rows(lines: Iterable[tuple[int, str]], options: ListOptions, file: str) -> Iterator[Row]:
    keys: tuple[str, str | None] | None = None
    for number, line in lines:
        if not line.strip() or line.lstrip().startswith(COMMENT):
            continue
        record = _parse(line, file, number)
        if isinstance(record, str):
            yield number, record, None
        elif FAILURE_MARK in record:  # Its columns are fixed, whatever those of its source were.
            _check_failure_format(record[FAILURE_MARK], file, number)
            ignored = options.sha256_column == ""
            yield number, record.get("url"), None if ignored else record.get("sha256")
        else:
            if keys is None or keys[0] not in record:
                keys = _keys(record, options, keys, file, number)
            yield number, record[keys[0]], record.get(keys[1])


def _parse(line: str, file: str, number: int) -> str | dict[Any, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        problem = f"This line is not JSON ({getattr(error, 'msg', 'it is too deep or too long')})"
    else:
        if isinstance(record, str | dict):
            return record
        problem = f"{shown(line)} is not a JSON object"
    raise FormatError(
        f"{problem}. JSON Lines has one whole object on each line; `jq -c '.[]'` makes it from a"
        " JSON array.",
        file=file,
        line=number,
    )


def _keys(
    record: dict[str, Any],
    options: ListOptions,
    before: tuple[str, str | None] | None,
    file: str,
    number: int,
) -> tuple[str, str | None]:
    if before is not None:
        message = f"This object has no {shown(before[0])}, as those above do. Add it, even as null."
        raise FormatError(message, file=file, line=number)
    names = list(record)
    url_at, digest_at = find_columns(options, names, _holding_urls(record), file, number)
    usual = "sha256" if options.sha256_column is None else None  # Later objects may have one.
    return names[url_at], usual if digest_at is None else names[digest_at]


def _holding_urls(record: dict[str, Any]) -> list[int]:
    values = enumerate(record.values())
    return [n for n, value in values if isinstance(value, str) and URL_START.match(value)]


def _check_failure_format(version: object, file: str, number: int) -> None:
    if version != FAILURE_FORMAT:
        raise FormatError(
            f"This failures file has format {shown(version)}, and this aiocache reads format"
            f" {FAILURE_FORMAT}. Upgrade aiocache-loader.",
            file=file,
            line=number,
        )


def parquet_rows(stream: BinaryIO, options: ListOptions, file: str) -> Iterator[Row]:
    """Reads only the columns that it needs, a batch at a time."""
    with _parquet(stream, file) as table:
        names = table.schema_arrow.names
        holding: list[int] = []
        if options.column is None and "url" not in names:
            first = next(table.iter_batches(1, use_threads=False), None)
            holding = _holding_urls(first.to_pylist()[0]) if first else []
        places = find_columns(options, names, holding, file, None)
        wanted = [names[place] for place in places if place is not None]
        numbers = itertools.count(1)
        for batch in table.iter_batches(_PARQUET_BATCH, columns=wanted, use_threads=False):
            urls, *digests = (batch.column(name).to_pylist() for name in wanted)
            for url, digest in zip(
                urls, digests[0] if digests else [None] * len(urls), strict=True
            ):
                yield next(numbers), url, digest


def parquet_length(stream: BinaryIO, file: str) -> int:
    with _parquet(stream, file) as table:
        return int(table.metadata.num_rows)


@contextlib.contextmanager
def _parquet(stream: BinaryIO, file: str) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise CacheError(
            f"{file} is a Parquet file, which needs pyarrow: pip install 'aiocache-loader[parquet]'"
        ) from None
    try:
        yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    except CacheError:
        raise
    except (pyarrow.ArrowException, OSError) as error:
        message = f"The Parquet file is damaged or cut short ({error}). Copy it again."
        raise FormatError(message, file=file) from error
