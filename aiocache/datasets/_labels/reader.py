"""Reading a label file: every line is checked, and nearly all of them in bulk.

numpy finds the lines that are out of the ordinary. Only those meet the rules in `_label_format`,
which alone decide what is blank, what is a sample and what is an error.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocache._core.keys import Url, as_text
from aiocache._formats.text import check_encoding, utf8_blocks
from aiocache._sync import SyncCache
from aiocache.datasets._labels import line_format as rules
from aiocache.datasets._labels.paths import BadLine, Paths
from aiocache.errors import FormatError
from aiocache.fetchers.urls import redact

_LF = ord("\n")
#: White space beyond ASCII starts with one of these in UTF-8.
_WIDE_SPACE = re.compile(rb"\n(?:\xc2[\x85\xa0]|\xe1\x9a\x80|\xe2[\x80\x81]|\xe3\x80\x80)")


class Block(NamedTuple):
    text: bytes
    #: The number of its first line in the file, from 1.
    line: int
    #: Where each of its samples starts in `text`.
    starts: NDArray[np.intp]

    def samples(self) -> Iterator[str]:
        text = self.text
        return (text[start : text.index(_LF, start)].decode() for start in self.starts.data)


class LabelFile:
    def __init__(
        self, url: Url, data_dir: Url | None, delimiter: str, encoding: str | None
    ) -> None:
        self._url = as_text(url)
        self.name = redact(self._url)
        self.paths = Paths(self._url, data_dir)
        self.delimiter = rules.check_delimiter(delimiter)
        self._encoding = None if encoding is None else check_encoding(encoding)

    def blocks(self, cache: SyncCache, option: str = "encoding=") -> Iterator[Block]:
        line, at_top, header = 1, True, b""
        with cache.open(self._url) as stream:
            for text in utf8_blocks(stream, self.name, self._encoding, option=option):
                starts, unusual = self._survey(text)
                header = self._header(text, line) if at_top else header
                dropped = _lines_equal_to(header, text, starts) if header else []
                unusual[dropped] = False
                dropped += self._blank(text, line, starts, np.flatnonzero(unusual))
                at_top = at_top and rules.is_blank(text.decode(), self.delimiter)
                yield Block(text, line, np.delete(starts, dropped) if dropped else starts)
                line += len(starts)

    def _survey(self, text: bytes) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Where the lines start, and which of them need a closer look."""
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
        unusual |= (first <= ord(" ")) | (first == ord('"')) | (first == delimiter[0])
        patterns = [self.paths.doubtful()]
        if (first == ord("[")).any():
            patterns.append(_irregular_list(delimiter))
        if (first > 127).any():
            patterns.append(_WIDE_SPACE)
        for pattern in filter(None, patterns):
            places = [found.start() for found in pattern.finditer(b"\n" + text[:-1])]
            unusual[np.searchsorted(starts, places)] = True
        return starts, unusual

    def _header(self, text: bytes, line: int) -> bytes:
        """The first line that is not blank, if it names the columns."""
        lines = enumerate(text.decode().split("\n"))
        filled = (pair for pair in lines if not rules.is_blank(pair[1], self.delimiter))
        for number, first in filled:
            following = [each for _, each in itertools.islice(filled, rules.TYPICAL)]
            try:
                return first.encode() if rules.is_header(first, following, self.delimiter) else b""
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
                if rules.is_blank(content, self.delimiter):
                    blank.append(number)
                else:
                    self.urls(content)
            except BadLine as fault:
                raise FormatError(str(fault), file=self.name, line=line + number) from None
        return blank

    def urls(self, line: str) -> list[str]:
        return [self.paths.resolve(path) for path in rules.split(line, self.delimiter)[0]]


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
    file = LabelFile(label_file, data_dir, delimiter, encoding)
    blocks = file.blocks(cache, option)
    return (url for block in blocks for line in block.samples() for url in file.urls(line))
