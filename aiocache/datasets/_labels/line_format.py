"""One line of a label file: `path<TAB>label`, then perhaps `<TAB>width<TAB>height`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from aiocache.datasets._labels.paths import BadLine
from aiocache.fetchers.urls import scrub

#: This many lines at the top show what a file is like.
TYPICAL = 20

_JSON = json.JSONDecoder()
_NUMBER = re.compile(r" *\d+(?:\.\d*)?(?:[eE]\+\d\d)? *")
_PATH_LIKE = re.compile(r"://|^(?:\[|\.{0,2}/|pipe:|[^\s/]++/\S++$)|\.[A-Za-z][A-Za-z0-9]{0,4}$")
_PATH_TITLE = re.compile(
    r"(?:(?:image|img|file|pic|picture|photo)s?)?(?:file)?(?:path|name|url|uri|id)?s?"
)
_WIDTH_AND_HEIGHT = re.compile(r"(?:image|img)?w(?:idth)? (?:image|img)?h(?:eight)?")


def check_delimiter(delimiter: str) -> str:
    if not isinstance(delimiter, str) or not delimiter or {"\n", "\r"} & set(delimiter):
        raise ValueError(f"delimiter={delimiter!r} must be text without a line break, like '\\t'.")
    return delimiter


def is_blank(line: str, delimiter: str) -> bool:
    """A spreadsheet saves an empty row as its delimiters."""
    return not line.replace(delimiter, "").strip()


def split(line: str, delimiter: str) -> tuple[list[str], str]:
    """The paths that a line offers, and all that follows their delimiter."""
    path, found, rest = line.partition(delimiter)
    path = path.strip()
    if not found:
        raise _no_delimiter(line, delimiter)
    if not path:
        raise BadLine(f"There is no path before the {_named(delimiter)}. Add one: {_shown(line)}")
    if path[0] == "[" and (listed := _split_list(line.lstrip(), delimiter)):
        return listed
    if path[0] == path[-1] == '"':
        raise BadLine(
            f"The path is in quotes, as in a CSV file: {_shown(line)}. Quotes count as text here,"
            " so save the file without them."
        )
    return [path], rest


def _split_list(line: str, delimiter: str) -> tuple[list[str], str] | None:
    """None if the bracket is only the start of a file's name."""
    try:
        paths, end = _JSON.raw_decode(line)
    except (ValueError, RecursionError):
        if not line[1:].lstrip().startswith(('"', "'")):
            return None
        raise BadLine(
            f'The list of paths is not JSON: {_shown(line)}. Write it like ["a.jpg", "b.jpg"].'
        ) from None
    between, found, rest = line[end:].partition(delimiter)
    are_paths = bool(paths) and all(isinstance(path, str) and path.strip() for path in paths)
    if between.strip() and not are_paths:
        return None
    if between.strip() or not found:
        raise _no_delimiter(line, delimiter)
    if not are_paths:
        raise BadLine(f"A list must hold one or more paths, each in quotes: {_shown(line)}")
    return paths, rest


class Columns:
    """What follows the paths in one file: labels, which may hold the delimiter, and perhaps sizes.

    Two numbers after tabs are a size. After spaces or commas they may well end a label, as in
    "room 4 12", so there they are a size only if every line has them.
    """

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        self._seen = self._padded = self._sized = 0

    def learn(self, lines: Iterable[str]) -> None:
        """Takes the file's samples, and reads no more of them than it must."""
        delimiter = self._delimiter
        for line in lines:
            if self._seen >= TYPICAL and (delimiter == "\t" or self._sized < self._seen):
                return
            rest = split(line, delimiter)[1]
            self._seen += 1
            self._padded += rest.endswith(delimiter)
            self._sized += all(self._cells(self._unpadded(rest))[1:])

    def split(self, rest: str) -> tuple[str, tuple[float, float] | None]:
        """The label, and the width and height if there are any."""
        if self._delimiter not in rest:
            return rest, None
        rest = self._unpadded(rest) if self._padded == self._seen else rest
        if self._delimiter != "\t" and self._sized < self._seen:
            return rest, None
        label, width, height = self._cells(rest)
        if width and height:
            return label, (float(width[0]), float(height[0]))
        if (width or height) and 2 * self._sized > self._seen:
            return label, None  # One spoilt cell, such as "n/a", must not end up in the label.
        return rest, None

    def _unpadded(self, rest: str) -> str:
        """A spreadsheet's empty columns leave delimiters at the end of every line."""
        end = len(rest)
        while rest.endswith(self._delimiter, 0, end):
            end -= len(self._delimiter)
        return rest[:end]

    def _cells(self, rest: str) -> tuple[str, re.Match[str] | None, re.Match[str] | None]:
        label, *size = rest.rsplit(self._delimiter, 2)
        if len(size) < 2:
            return rest, None, None
        return label, _NUMBER.fullmatch(size[0]), _NUMBER.fullmatch(size[1])


def find_csv_quoting(text: bytes, delimiter: str) -> int | None:
    """Where the first label is that a CSV writer seems to have quoted: it is within quotes, and
    inside it has doubled ones or a delimiter."""
    if b'"' not in text:
        return None
    mark = delimiter.encode()
    cell = rb'%b"((?:[^"\n]++|"")*+)"(?=%b|\n)' % (re.escape(mark), re.escape(mark))
    for found in re.finditer(cell, text):
        if b'""' in found[1] or (mark != b" " and mark in found[1]):
            start = found.start()
            before = text.rfind(mark, 0, start)
            if before < 0 or text.find(b"\n", before, start) >= 0:
                return start
    return None


def is_header(line: str, following: list[str], delimiter: str) -> bool:
    """Whether a file's first line names its columns. Raises if it is no sample, or may be none."""
    cells = [cell.strip() for cell in line.split(delimiter)]
    if len(cells) < 2 or _PATH_LIKE.search(cells[0].strip('"')):
        return False
    titles = [re.sub(r'[\s"_.-]', "", cell.lower()) for cell in cells]
    while len(titles) > 2 and not titles[-1]:
        titles.pop()
    if titles[0] and _PATH_TITLE.fullmatch(titles[0]) and not titles[1].isdigit():
        if len(titles) == 2 or _WIDTH_AND_HEIGHT.fullmatch(" ".join(titles[2:])):
            return True
    elif not any(title and _PATH_TITLE.fullmatch(title) for title in titles[1:]):
        if not _mostly_paths(following, delimiter, 0):
            return False
        raise BadLine(
            f"This looks like a title or a header, and not like the paths below it: {_shown(line)}."
            " Delete the line or, if it is a sample, start its path with ./"
        )
    elif not any(_mostly_paths(following, delimiter, column) for column in range(len(cells))):
        return False
    raise BadLine(
        f"This header has other columns than a label file: {_shown(line)}. Save the path, the"
        " label and, if you have them, the width and the height, in that order."
    )


def _mostly_paths(lines: list[str], delimiter: str, column: int) -> bool:
    cells = ("".join(line.split(delimiter)[column : column + 1]).strip() for line in lines)
    return 2 * sum(bool(_PATH_LIKE.search(cell)) for cell in cells) > len(lines)


def _no_delimiter(line: str, delimiter: str) -> BadLine:
    other = next((each for each in "\t;,| " if each != delimiter and each in line.strip()), "")
    advice = other and f"if the file uses {_named(other)}s, set the delimiter to {other!r}; "
    return BadLine(
        f"Expected the delimiter {delimiter!r} between the path and the label: {_shown(line)}."
        f" Put a {_named(delimiter)} there; {advice}if the line is a title or a note, delete it."
    )


def _named(delimiter: str) -> str:
    names = {"\t": "tab", " ": "space", ",": "comma", ";": "semicolon", "|": "bar"}
    return names.get(delimiter, "delimiter")


def _shown(line: str) -> str:
    text = scrub(line[:4000])
    return repr(text if len(text) <= 120 else f"{text[:120]}...")
