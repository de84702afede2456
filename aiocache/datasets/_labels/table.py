"""The samples of some label files, in one flat buffer that every worker shares."""

from __future__ import annotations

import bisect
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from aiocache._process.files import File, memory_file
from aiocache._process.shareable import SharedBuffer
from aiocache._sizes import MIB, format_size
from aiocache._sync import SyncCache
from aiocache.datasets._labels.parse import (
    Columns,
    LabelFile,
    TextChunk,
    find_csv_quoting,
    split_line,
)
from aiocache.errors import CacheWarning, FormatError
from aiocache.stores.budgets import usable_memory

_PLAIN_SIZE = re.compile(rb"[^\t\n]++\t[^\t\n]*+\t([1-9]\d{0,8})\t([1-9]\d{0,8})\n")


class LabelTable:
    """Samples are numbered from 0 through all the files. They are parsed when they are used."""

    def __init__(self, files: Sequence[LabelFile], cache: SyncCache) -> None:
        self._files = files
        #: The number of each file's first sample, and then how many there are in all.
        self.bounds = [0]
        self._columns = [Columns(file.delimiter, file.extra) for file in files]
        #: For each chunk, where it is in the text and the number of its first line in its file.
        self._chunk_starts: list[tuple[int, int]] = []
        self._ratios: SharedBuffer | None = None
        text, starts = memory_file(), memory_file()
        #: The buffer has this much text, and then where each sample starts in it.
        self._size = 0
        for file, columns in zip(files, self._columns, strict=True):
            self._load(file, columns, cache, text, starts)
        if not self.bounds[-1]:
            names = ", ".join(file.name for file in files)
            raise FormatError(
                "There are no samples. Write one `path<TAB>label` a line.", file=names
            )
        self._size += -self._size % 8
        for offset in range(0, starts.size(), MIB):  # Each buffer would cost a descriptor.
            text.write(self._size + offset, starts.read(offset, MIB))
        self._buffer = SharedBuffer(text.size(), text)
        self._attach()

    def _load(
        self, file: LabelFile, columns: Columns, cache: SyncCache, text: File, starts: File
    ) -> None:
        count, has_warned = self.bounds[-1], False
        for chunk in file.chunks(cache):
            if not len(chunk.starts):
                continue
            self._chunk_starts.append((self._size, chunk.line))
            text.write(self._size, chunk.text)
            places = (chunk.starts + self._size).astype(np.int64, copy=False)
            starts.write(count * 8, places.tobytes())
            self._size, count = self._size + len(chunk.text), count + len(chunk.starts)
            _check_size(self._size + count * 8, file, chunk)
            columns.learn(chunk.samples())
            _refuse_tabs(file, columns, chunk)
            has_warned = has_warned or _warn_of_quoting(file, chunk)
        self.bounds.append(count)

    def _attach(self) -> None:
        self._text = self._buffer.memory
        self._starts = memoryview(self._text)[self._size :].cast("q")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_text": None, "_starts": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def _split(self, number: int) -> tuple[int, list[str], str]:
        which, start = bisect.bisect_right(self.bounds, number) - 1, self._starts[number]
        line = self._text[start : self._text.find(b"\n", start)].decode()
        return which, *split_line(line, self._files[which].delimiter)

    def sample(self, number: int, draw: int) -> tuple[str, str]:
        """Its URL or path, and its label. `draw` picks from a list of paths."""
        which, paths, rest = self._split(number)
        url = self._files[which].paths.resolve(paths[draw % len(paths)])
        return url, self._columns[which].split(rest)[0]

    def names(self) -> list[str]:
        return [file.name for file in self._files]

    def checksum(self) -> int:
        return xxh3_64_intdigest(memoryview(self._text)[: self._size])

    def aspect_ratios(self) -> NDArray[np.float64]:
        """Width over height, for every sample. They are parsed once, and shared too."""
        if self._ratios is None:
            parsed = np.fromiter(self._each_aspect_ratio(), np.float64, self.bounds[-1])
            self._ratios = SharedBuffer(parsed.nbytes)
            np.frombuffer(self._ratios.memory)[:] = parsed
        return np.frombuffer(self._ratios.memory)

    def _each_aspect_ratio(self) -> Iterator[float]:
        """Whole numbers after tabs are the usual case, and need none of the rules."""
        text = self._text
        for file, (first, stop) in zip(self._files, itertools.pairwise(self.bounds), strict=True):
            tabs = file.delimiter == "\t"
            for number, start in enumerate(self._starts[first:stop], first):
                found = tabs and _PLAIN_SIZE.match(text, start)
                yield int(found[1]) / int(found[2]) if found else self._aspect_ratio(number)

    def _aspect_ratio(self, number: int) -> float:
        which, _, rest = self._split(number)
        size = self._columns[which].split(rest)[1]
        if size is None or not all(size):
            name, line = self.place(number)
            raise FormatError(
                "ds_width needs the image's width and height, both above 0, after the label. Add"
                " those two columns, or turn ds_width off.",
                file=name,
                line=line,
            )
        return size[0] / size[1]

    def place(self, number: int) -> tuple[str, int]:
        """The file and the line that a sample came from."""
        start = self._starts[number]
        chunk = bisect.bisect_right(self._chunk_starts, start, key=lambda mark: mark[0]) - 1
        offset, line = self._chunk_starts[chunk]
        file = self._files[bisect.bisect_right(self.bounds, number) - 1]
        return file.name, line + self._text[offset:start].count(b"\n")


def _check_size(size: int, file: LabelFile, chunk: TextChunk) -> None:
    """A small compressed file can hold any amount, and running out would kill some process."""
    if size > (most := usable_memory() // 2):
        raise FormatError(
            f"By this line the label files take over {format_size(most)}, which is half of the"
            " memory here. Give each job fewer of them, or shorten the paths with data_dir.",
            file=file.name,
            line=chunk.line,
        )


def _refuse_tabs(file: LabelFile, columns: Columns, chunk: TextChunk) -> None:
    if (start := columns.first_ambiguous(chunk)) is not None:
        raise FormatError(
            "There is a second tab, which may start another column or be part of the label. Pass"
            ' extra_columns="ignore" to end labels there, or "keep" to leave it in them.',
            file=file.name,
            line=chunk.line + chunk.text.count(b"\n", 0, start),
        )


def _warn_of_quoting(file: LabelFile, chunk: TextChunk) -> bool:
    """Only a warning, since the quotes may be what the image shows."""
    if (place := find_csv_quoting(chunk.text, file.delimiter)) is None:
        return False
    line = chunk.line + chunk.text.count(b"\n", 0, place)
    warnings.warn(
        f"{file.name}, line {line}: This label looks quoted, as a spreadsheet or pandas saves it."
        " Quotes count as text here, so they will be in the labels. If they should not be, write"
        " each line as the path, the delimiter and the label, with nothing added.",
        CacheWarning,
        stacklevel=1,
    )
    return True
