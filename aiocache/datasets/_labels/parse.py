"""Parsing a label file, whose lines are `path<TAB>label`, then perhaps `<TAB>width<TAB>height`.

Every line is checked, and nearly all of them in bulk: numpy finds the lines that are out of the
ordinary. Only those meet the rules for one line, which alone decide what is blank, what is a sample
and what is an error.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocache._core.client import Client
from aiocache._formats.delimited import DELIMITERS, EXTENSION, named, names_paths, plain_name
from aiocache._formats.text import blocks, check_encoding
from aiocache._sync import SyncCache
from aiocache.errors import FormatError
from aiocache.fetchers import urls
from aiocache.fetchers.urls import Url, as_text, redact, scrub

#: What becomes of the columns between a label and any size. None refuses them after a tab.
Extra = Literal["ignore", "keep"] | None

#: In a file's name these are plain characters. In a URL they would mean something.
_QUOTED = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})

# The starts of lines that a remote file may not be allowed. They only narrow the search.
_NOT_HTTP = re.compile(rb"\n(?!https?://)")
_NOT_RELATIVE = re.compile(rb"\n(?:[/\[]|(?i:file:|pipe:|zip:))")

#: This many lines at the top show what a file is like.
_TYPICAL = 20

_JSON = json.JSONDecoder()
_NUMBER = re.compile(r" *\d+(?:\.\d*)?(?:[eE]\+\d\d)? *")
_PATH_LIKE = re.compile(rf"://|^(?:\[|\.{{0,2}}/|pipe:|[^\s/]++/\S++$)|{EXTENSION}$")
_WIDTH_AND_HEIGHT = re.compile(r"(?:image|img)?w(?:idth)? (?:image|img)?h(?:eight)?")

#: Before a line with a third cell, unless plainly it ends in a size or in empty ones.
_MORE_COLUMNS = re.compile(rb"\n[^\t\n]*+\t[^\t\n]*+\t(?!(?:\d++\t\d++)?\t*+\n)")

_LF = ord("\n")
#: White space beyond ASCII starts with one of these in UTF-8.
_WIDE_SPACE = re.compile(rb"\n(?:\xc2[\x85\xa0]|\xe1\x9a\x80|\xe2[\x80\x81]|\xe3\x80\x80)")


class BadLine(ValueError):
    """What is wrong with a line, from code that does not know which line it is."""


class PathResolver:
    """A label file that is not on this machine is another party's word, so it reaches URLs only."""

    def __init__(self, label_file: str, data_dir: Url | None) -> None:
        self._trusted = urls.is_local(label_file)
        folder = "" if data_dir is None else as_text(data_dir)
        kind = urls.scheme(folder)
        if kind == "pipe":
            raise ValueError("data_dir cannot be a command. Use a folder or a URL.")
        self._is_url, self._query = kind != "file", ""
        if urls.is_member(folder):
            inner, archive = urls.split_member(folder)
            self._folder = urls.member_url(inner.removesuffix("/") + "/", archive)
        elif urls.is_literal(folder):
            self._folder = folder.removesuffix("/") + "/"
        elif data_dir is None and urls.is_literal(label_file):
            self._folder, self._is_url = urls.join(label_file, ""), True
        elif self._is_url:
            folder, mark, query = folder.partition("#")[0].partition("?")
            self._folder, self._query = folder.removesuffix("/") + "/", mark + query
        elif data_dir is None and urls.is_remote(label_file):
            start, rest = urls.split(label_file)
            self._folder = start + re.split("[?#]", rest)[0].rpartition("/")[0] + "/"
            self._is_url = True
        else:
            self._folder = os.path.join(urls.local_path(folder), "")
        self._is_literal = urls.is_literal(self._folder)
        self._archive = urls.split_member(self._folder) if urls.is_member(self._folder) else None

    def suspect_lines(self) -> re.Pattern[bytes] | None:
        """Matches the line end before every line that `resolve` might refuse."""
        if self._trusted:
            return None
        return _NOT_RELATIVE if self._is_url and urls.is_remote(self._folder) else _NOT_HTTP

    def resolve(self, path: str) -> str:
        if path.startswith(urls.HTTP):
            return path
        if not path.startswith(("/", urls.PIPE)) and not urls.split(path)[0]:
            path = self._under_folder(path.replace("\\", "/"))
        if not self._trusted and not urls.is_remote(path):
            raise BadLine(
                "A remote label file cannot name a local file or a command, and this line names"
                f" {urls.redact(path)[:200]}. Make data_dir a URL or, if you trust the label file,"
                " download it and use your copy."
            )
        return path

    def _under_folder(self, path: str) -> str:
        if not self._is_url:
            return self._folder + path
        if self._archive is not None:
            if "./" in path:
                return urls.join(self._folder, path)
            return urls.member_url(self._archive[0] + path, self._archive[1])
        if self._is_literal:
            return urls.join(self._folder, path) if "./" in path else self._folder + path
        if "%" in path or "?" in path or "#" in path:
            path = path.translate(_QUOTED)
        return self._folder + path.removeprefix("./") + self._query


def check_delimiter(delimiter: str) -> str:
    if not isinstance(delimiter, str) or not delimiter or {"\n", "\r"} & set(delimiter):
        raise ValueError(f"delimiter={delimiter!r} must be text without a line break, like '\\t'.")
    return delimiter


def is_blank(line: str, delimiter: str) -> bool:
    """A spreadsheet saves an empty row as its delimiters."""
    return not line.replace(delimiter, "").strip()


def split_line(line: str, delimiter: str) -> tuple[list[str], str]:
    """The paths that a line offers, and all that follows their delimiter."""
    path, found, rest = line.partition(delimiter)
    path = path.strip()
    if not found:
        raise _no_delimiter(line, delimiter)
    if not path:
        raise BadLine(f"There is no path before the {named(delimiter)}. Add one: {_shown(line)}")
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

    def __init__(self, delimiter: str, extra: Extra) -> None:
        self._delimiter, self._extra = delimiter, extra
        self._seen = self._padded = self._sized = 0

    def learn(self, lines: Iterable[str]) -> None:
        """Takes the file's samples, and reads no more of them than it must."""
        delimiter = self._delimiter
        for line in lines:
            if self._seen >= _TYPICAL and (delimiter == "\t" or self._sized < self._seen):
                return
            rest = split_line(line, delimiter)[1]
            self._seen += 1
            self._padded += rest.endswith(delimiter)
            self._sized += all(self._cells(self._unpadded(rest))[1:])

    def split(self, rest: str) -> tuple[str, tuple[float, float] | None]:
        """The label, and the width and height if there are any."""
        if self._delimiter not in rest:
            return rest, None
        label, size = self._label_and_size(rest)
        return label.partition(self._delimiter)[0] if self._extra == "ignore" else label, size

    def first_ambiguous(self, chunk: TextChunk) -> int | None:
        """Where the first line starts whose label would hold a tab."""
        text, starts = chunk.text, chunk.starts
        if self._delimiter != "\t" or self._extra or not chunk.has_more_columns:
            return None
        for found in _MORE_COLUMNS.finditer(b"\n" + text):
            start = found.start()
            if start in starts[(at := starts.searchsorted(start)) : at + 1]:
                line = text[start : text.index(_LF, start)].decode()
                if "\t" in self.split(split_line(line, "\t")[1])[0]:
                    return start
        return None

    def _label_and_size(self, rest: str) -> tuple[str, tuple[float, float] | None]:
        if self._padded == self._seen or (self._delimiter == "\t" and self._extra != "keep"):
            rest = self._unpadded(rest)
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


def is_header(line: str, following: list[str], delimiter: str, any_width: bool) -> bool:
    """Whether a file's first line names its columns. Raises if it is no sample, or may be none."""
    cells = [cell.strip() for cell in line.split(delimiter)]
    if len(cells) < 2 or _PATH_LIKE.search(cells[0].strip('"')):
        return False
    titles = list(map(plain_name, cells))
    while len(titles) > 2 and not titles[-1]:
        titles.pop()
    if names_paths(cells[0]) and not titles[1].isdigit():
        if any_width or len(titles) == 2 or _WIDTH_AND_HEIGHT.fullmatch(" ".join(titles[2:])):
            return True
    elif not any(map(names_paths, cells[1:])):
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
        " label and, if you have them, the width and the height, in that order. Any columns after"
        ' the label are left out with extra_columns="ignore".'
    )


def _mostly_paths(lines: list[str], delimiter: str, column: int) -> bool:
    cells = ("".join(line.split(delimiter)[column : column + 1]).strip() for line in lines)
    return 2 * sum(bool(_PATH_LIKE.search(cell)) for cell in cells) > len(lines)


def _no_delimiter(line: str, delimiter: str) -> BadLine:
    other = next(
        (each for each in (*DELIMITERS, " ") if each != delimiter and each in line.strip()), ""
    )
    advice = other and f"if the file uses {named(other)}s, set the delimiter to {other!r}; "
    return BadLine(
        f"Expected the delimiter {delimiter!r} between the path and the label: {_shown(line)}."
        f" Put a {named(delimiter)} there; {advice}if the line is a title or a note, delete it."
    )


def _shown(line: str) -> str:
    text = scrub(line[:4000])
    return repr(text if len(text) <= 120 else f"{text[:120]}...")


class TextChunk(NamedTuple):
    text: bytes
    #: The number of its first line in the file, from 1.
    line: int
    #: Where each of its samples starts in `text`.
    starts: NDArray[np.intp]
    #: Whether any of its lines has the delimiter twice.
    has_more_columns: bool

    def samples(self) -> Iterator[str]:
        text = self.text
        return (text[start : text.index(_LF, start)].decode() for start in self.starts.data)


class LabelFile:
    def __init__(
        self, url: Url, data_dir: Url | None, delimiter: str, encoding: str | None, extra: Extra
    ) -> None:
        if extra not in (None, "ignore", "keep"):
            raise ValueError(f'extra_columns={extra!r} is not known. Use "ignore" or "keep".')
        self.extra = extra
        self._url = as_text(url)
        self.name = redact(self._url)
        self.paths = PathResolver(self._url, data_dir)
        self.delimiter = check_delimiter(delimiter)
        self._encoding = None if encoding is None else check_encoding(encoding)

    def chunks(self, cache: SyncCache, option: str = "encoding=") -> Iterator[TextChunk]:
        line, at_top, header = 1, True, b""
        with Client.of(cache).read_list(self._url) as stream:
            for text in map(str.encode, blocks(stream, self.name, self._encoding, option=option)):
                starts, unusual, has_more = self._scan(text)
                header = self._header(text, line) if at_top else header
                dropped = _lines_equal_to(header, text, starts) if header else []
                unusual[dropped] = False
                dropped += self._blank(text, line, starts, np.flatnonzero(unusual))
                at_top = at_top and is_blank(text.decode(), self.delimiter)
                samples = np.delete(starts, dropped) if dropped else starts
                yield TextChunk(text, line, samples, has_more)
                line += len(starts)

    def _scan(self, text: bytes) -> tuple[NDArray[np.intp], NDArray[np.bool_], bool]:
        """Where the lines start, which of them need a closer look, and `has_more_columns`."""
        data, delimiter = np.frombuffer(text, np.uint8), self.delimiter.encode()
        marked = data == delimiter[0]
        for shift, byte in enumerate(delimiter[1:], 1):
            marked[:-shift] &= data[shift:] == byte
        marked |= data == _LF
        marks = np.flatnonzero(marked)
        ends = np.flatnonzero(data[marks] == _LF)
        starts = np.concatenate(([0], marks[ends[:-1]] + 1))
        first = data[starts]
        unusual = ends == np.concatenate(([0], ends[:-1] + 1))  # The line's only mark is its end.
        has_more = len(marks) > 2 * len(ends) - int(np.count_nonzero(unusual))
        unusual |= (first <= ord(" ")) | (first == ord('"')) | (first == delimiter[0])
        patterns = [self.paths.suspect_lines()]
        if (first == ord("[")).any():
            patterns.append(_irregular_list(delimiter))
        if (first > 127).any():
            patterns.append(_WIDE_SPACE)
        for pattern in filter(None, patterns):
            places = [found.start() for found in pattern.finditer(b"\n" + text[:-1])]
            unusual[np.searchsorted(starts, places)] = True
        return starts, unusual, has_more

    def _header(self, text: bytes, line: int) -> bytes:
        """The first line that is not blank, if it names the columns."""
        lines = enumerate(text.decode().split("\n"))
        filled = (pair for pair in lines if not is_blank(pair[1], self.delimiter))
        for number, first in filled:
            following = [each for _, each in itertools.islice(filled, _TYPICAL)]
            try:
                is_one = is_header(first, following, self.delimiter, self.extra == "ignore")
                return first.encode() if is_one else b""
            except BadLine as fault:
                raise FormatError(str(fault), file=self.name, line=line + number) from None
        return b""

    def _blank(
        self, text: bytes, line: int, starts: NDArray[np.intp], numbers: NDArray[np.intp]
    ) -> list[int]:
        """Those of the lines `numbers` that are blank. The rest must be good samples."""
        empty = np.frombuffer(text, np.uint8)[starts[numbers]] == _LF
        blank: list[int] = numbers[empty].tolist()
        numbers = numbers[~empty]
        for number, start in zip(numbers.tolist(), starts[numbers].tolist(), strict=True):
            content = text[start : text.index(_LF, start)].decode()
            try:
                if is_blank(content, self.delimiter):
                    blank.append(number)
                else:
                    self.urls(content)
            except BadLine as fault:
                raise FormatError(str(fault), file=self.name, line=line + number) from None
        return blank

    def urls(self, line: str) -> list[str]:
        return [self.paths.resolve(path) for path in split_line(line, self.delimiter)[0]]


def _lines_equal_to(line: bytes, text: bytes, starts: NDArray[np.intp]) -> list[int]:
    """Files joined by `cat` have the header at the start of each."""
    found = re.finditer(rb"\n%b(?=\n)" % re.escape(line), b"\n" + text)
    numbers: list[int] = np.searchsorted(starts, [each.start() for each in found]).tolist()
    return numbers


def _irregular_list(delimiter: bytes) -> re.Pattern[bytes]:
    """Matches before a bracket, unless it opens a list of paths with nothing odd about it."""
    no_space = rb"(?:[!#-\[\]-~\xc3-\xe0\xe4-\xf4]|\xe3[^\x80])"
    path = rb'"%b[^"\\\x00-\x1f]*+"' % no_space
    return re.compile(rb"\n\[(?!%b(?:, ?%b)*+\]%b)" % (path, path, re.escape(delimiter)))


def named_urls(
    label_file: Url,
    cache: SyncCache,
    *,
    data_dir: Url | None = None,
    delimiter: str = "\t",
    encoding: str | None = None,
    option: str = "encoding=",
) -> Iterator[str]:
    """Everything that a label file names, as a dataset will ask for it, in flat memory.

    `option` is how the caller's user gives an encoding, for messages.
    """
    file = LabelFile(label_file, data_dir, delimiter, encoding, "ignore")
    chunks = file.chunks(cache, option)
    return (url for chunk in chunks for line in chunk.samples() for url in file.urls(line))
