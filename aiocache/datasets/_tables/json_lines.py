"""JSON Lines. A record is the line itself, so its values do not depend on any other line."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator

from aiocache._core.client import Client
from aiocache._formats.delimited import MOST_COLUMNS
from aiocache.datasets._tables.layout import Kind, Layout, Records, Row
from aiocache.datasets._tables.lines import Lines, Scan, TextReader
from aiocache.datasets._tables.source import RangeFile, Source
from aiocache.errors import FormatError
from aiocache.fetchers.urls import scrub

#: Lines at the top of a file whose keys are taken for its columns.
_TYPICAL = 1000
#: Of the line's number, at the start of a record.
_DIGITS = 12

_parse_from = json.JSONDecoder().raw_decode


def count(scan: Scan, blocks: Iterator[Lines], source: Source) -> Layout:
    """The first line must be sound, or it is another format, and the last, or the file is cut."""
    columns: dict[str, Kind] = {}
    sampled, last = 0, None
    for block in blocks:
        if sampled < _TYPICAL:
            for record in _records(block)[: _TYPICAL - sampled]:
                with contextlib.suppress(*[FormatError] * bool(sampled)):
                    keys = _row(record, source.shown)
                    columns.update(dict.fromkeys(keys if len(columns) < MOST_COLUMNS else ()))
                sampled += 1
        first, lines = block
        rows = len(lines) - lines.count("") - sum(map(str.isspace, lines))
        last = block if rows else last
        scan.add(rows, first + len(lines) - 1)
    if last is not None:
        _row(_records(last)[-1], source.shown)
    runs, marks = scan.finish()
    return Layout("jsonl", source.size, columns, runs, [], marks, scan.encoding)


def _records(block: Lines) -> list[bytes]:
    lines = enumerate(map(str.strip, block[1]), block[0])
    return [f"{number:{_DIGITS}}{line}".encode() for number, line in lines if line]


def _row(record: bytes, shown: str) -> Row:
    line = record.decode()
    try:
        row, end = _parse_from(line, _DIGITS)
        if type(row) is dict and end == len(line):
            return row
        problem = "is not one JSON object"
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        problem = f"is not JSON ({cause}, at character {error.pos - _DIGITS + 1})"
    except (ValueError, RecursionError):
        problem = "is nested too deeply, or has too long a number"
    advice = "Each line must hold one whole object"
    if line[_DIGITS] == "[" or line[_DIGITS:] == "{":
        advice += "; `jq -c '.[]'` makes that of an array, and `jq -c .` of indented objects"
    start = scrub(line[_DIGITS : _DIGITS + 500])[:60]
    message = f"the line that starts {start!r} {problem}. {advice}."
    raise FormatError(message, file=shown, line=int(line[:_DIGITS]))


class JsonReader(TextReader):
    def records(self, client: Client, file: RangeFile, group: int) -> Iterator[Records]:
        return map(Records.of, map(_records, self.blocks(client, file, group)))

    def decoder(self) -> Callable[[bytes], Row]:
        columns, shown = self.columns, self.source.shown
        if columns is None:
            return lambda record: _row(record, shown)
        return lambda record: dict(zip(columns, map(_row(record, shown).get, columns), strict=True))
