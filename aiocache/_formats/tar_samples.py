"""From members' names to samples, by WebDataset's convention. No I/O."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiocache.errors import FormatError

Sample = dict[str, Any]
#: A member's key, the dot, and its extension in lower case.
Parts = tuple[str, str, str]

_DOT, _EXTENSION = operator.itemgetter(1), operator.itemgetter(2)
_META = re.compile(r"__[^/]*__(?:/|$)")
#: How many members are looked at to learn a pattern, which is twice as many as a sample may have.
_PATTERN_SAMPLE = 24


class Pattern(NamedTuple):
    """From `row` on, each of `keys` has just these extensions, in this order. More rows follow."""

    row: int
    keys: list[str]
    extensions: list[str]

    def repeats_a_key(self) -> bool:
        return any(map(operator.eq, self.keys, self.keys[1:]))


class SampleRun(NamedTuple):
    """Samples, and where each ends: at the head of the next. With `has_errors`, some of them are
    `FormatError`s."""

    samples: list[Any]
    ends: list[int]
    has_errors: bool = False


@dataclass(frozen=True, slots=True)
class NamingRules:
    """Which members count, and where a name splits. `select` sees the name that `rename` gave."""

    last_dot: bool = False
    select: Callable[[str], object] | None = None
    rename: Callable[[str], str] | None = None

    def __post_init__(self) -> None:
        for option, given in (("select", self.select), ("rename", self.rename)):
            if given is not None and not callable(given):
                raise TypeError(f"{option} must be a function of a member's name.")

    @property
    def has_functions(self) -> bool:
        return self.select is not None or self.rename is not None

    def split_all(self, names: list[str], before: str = "") -> tuple[list[Parts], list[int] | None]:
        """The parts of the members that count, and their rows unless that is all of them.

        Adjacent keys that differ only by "./" get the first one's spelling. `before` is the key
        that came before these.
        """
        text = "/" + "/".join(names)
        if not self.has_functions and "/." not in text and "/__" not in text and before[:1] != ".":
            cut = str.rpartition if self.last_dot else str.partition
            quick = list(map(cut, names, itertools.repeat(".")))
            kinds = set(map(_EXTENSION, quick))
            sound = all(each and "/" not in each and each == each.lower() for each in kinds)
            if sound and not (self.last_dot and "" in map(_DOT, quick)):
                return quick, None
        found: list[Parts] = []
        rows: list[int] = []
        plain = bare(before)
        for row, name in enumerate(names):
            if parts := self._split(name):
                if (key := bare(parts[0])) != plain:
                    before, plain = parts[0], key
                found.append((before, ".", parts[2]))
                rows.append(row)
        return found, None if len(rows) == len(names) else rows

    def pattern(self, names: list[str]) -> Pattern | None:
        """Most shards repeat one pattern, which is checked on whole columns of names at once."""
        if self.has_functions or len(names) < 8:
            return None
        for count in (6, _PATTERN_SAMPLE):
            parts, rows = self.split_all(names[:count])
            changes = [n for n in range(1, len(parts)) if parts[n][0] != parts[n - 1][0]]
            if len(changes) > 1:
                break
        else:
            return None
        width, (key, _, _) = changes[1] - changes[0], parts[changes[0]]
        row = changes[0] if rows is None else rows[changes[0]]
        stop = len(names) - (len(names) - row) % width
        suffixes = [f"{name[len(key) :]}\0" for name in names[row : row + width]]
        columns = ["\0".join(names[row + n : stop : width]) + "\0" for n in range(width)]
        keys = columns[0].split(suffixes[0])
        extensions = [extension for _, _, extension in parts[changes[0] : changes[1]]]
        sound = (
            len(keys) - 1 == (stop - row) // width
            and [each.lower() for each in suffixes] == [f".{each}\0" for each in extensions]
            and len({"__key__", "__url__", *extensions}) == width + 2
            and all(s.join(keys) == c for s, c in zip(suffixes[1:], columns[1:], strict=True))
            and _are_plain(keys[:-1])
        )
        # The last of them may have more members still to come.
        return (
            Pattern(row, keys[:-2], extensions)
            if sound and len(keys) > 2 and keys[-2] != keys[-3]
            else None
        )

    def _split(self, name: str) -> Parts | None:
        if "__" in name and _META.match(bare(name)):
            return None
        if self.rename is not None:
            name = self.rename(name)
            if not isinstance(name, str):
                raise TypeError(f"rename must return a name, not {type(name).__name__}.")
        folder, slash, last = name.rpartition("/")
        stem, dot, extension = last.rpartition(".") if self.last_dot else last.partition(".")
        if not dot or last[0] == "." or (self.select is not None and not self.select(name)):
            return None
        return folder + slash + stem, dot, extension.lower()


def checked_transform(transform: Callable[[Sample], Any] | None) -> Callable[[Sample], Any] | None:
    """Left until the first sample, `on_error` would take the mistake for bad data."""
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of a sample, not {transform!r:.50}.")
    return transform


def _are_plain(keys: list[str]) -> bool:
    """Whether they have no dot but in a folder that they share, and none could be passed over."""
    text = "\0".join(["", *keys, ""])
    if "." in text:
        folder = "\0" + keys[0][: keys[0].rfind("/") + 1]
        if text.count(folder) != len(keys):
            return False
        text = text.replace(folder, "\0")
    return not any(mark in text for mark in (".", "__/", "\0__", "\0\0", "/\0"))


def bare(name: str) -> str:
    while name.startswith("./"):
        name = name[2:]
    return name


class Grouper:
    """Joins adjacent members into samples. A sample is given out once the next has begun.

    A sample that repeats an extension is given out as a `FormatError`, and the rest go on.
    """

    def __init__(self, url: str, shown: str) -> None:
        #: That of the sample which is still open.
        self.key = ""
        self._url = url
        self._shown = shown
        self._open: Sample = {}
        self._fault: FormatError | None = None

    def feed(
        self, parts: Iterable[Parts], values: Iterable[Any], heads: Iterable[int]
    ) -> SampleRun:
        """The samples that are now whole."""
        samples: list[Any] = []
        ends: list[int] = []
        current, sample, has_errors = self.key, self._open, False
        for (key, _, extension), head, value in zip(parts, heads, values, strict=True):
            if key != current:
                if sample:
                    has_errors |= self._fault is not None
                    samples.append(self._fault or sample)
                    ends.append(head)
                current, sample, self._fault = key, {"__key__": key, "__url__": self._url}, None
            if extension in sample:
                self._fault = repeated(self._shown, key, extension, head)
            sample[extension] = value
        self.key, self._open = current, sample
        return SampleRun(samples, ends, has_errors)

    def flush(self, end: int) -> SampleRun:
        """The open sample, when it is certain that no more of it follows."""
        sample, fault = self._open, self._fault
        self._open, self.key, self._fault = {}, "", None
        return (
            SampleRun([fault or sample], [end], fault is not None) if sample else SampleRun([], [])
        )


def repeated(shown: str, key: str, extension: str, offset: int) -> FormatError:
    return FormatError(
        f"the sample {key[:200]!r} has the extension {extension[:50]!r} twice. Write the shard"
        " with distinct names, or tell them apart with rename= or select=.",
        file=shown,
        offset=offset,
    )
