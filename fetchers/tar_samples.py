"""From members' names to samples, by WebDataset's convention. No I/O."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from aiocache.errors import FormatError

Sample = dict[str, Any]
#: A member's key, the dot, and its extension in lower case.
Parts = tuple[str, str, str]

_DOT, _EXTENSION = operator.itemgetter(1), operator.itemgetter(2)
_META = re.compile(r"__[^/]*__(?:/|$)")
#: A stream remembers its first keys and its latest, this many of each, to notice one coming back.
_REMEMBERED = 1 << 14


@dataclass(frozen=True, slots=True)
class Naming:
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


def bare(name: str) -> str:
    while name.startswith("./"):
        name = name[2:]
    return name


class Grouper:
    """Joins adjacent members into samples. A sample is given out once the next has begun.

    A sample that repeats an extension is given out as a `FormatError`, and the rest go on. A key
    that comes back with the same first extension is another sample. With another, it is the rest
    of a sample that has been given out in part, which is raised.
    """

    def __init__(self, url: str, shown: str) -> None:
        #: Where the last sample given out ends: at the head of the next.
        self.end = 0
        #: That of the sample which is still open.
        self.key = ""
        self._url = url
        self._shown = shown
        self._open: Sample = {}
        self._fault: FormatError | None = None
        self._first: dict[str, str] = {}
        self._latest: dict[str, str] = {}

    def feed(
        self, parts: Iterable[Parts], values: Iterable[Any], heads: Iterable[int]
    ) -> Iterator[Sample | FormatError]:
        """It takes values only as it goes, so that a sample's memory can serve the next."""
        current, sample, url = self.key, self._open, self._url
        first, remember = self._first, self._latest.setdefault
        for (key, _, extension), head, value in zip(parts, heads, values, strict=True):
            if key == current:
                if extension in sample:
                    self._fault = repeated(self._shown, key, extension, head)
                sample[extension] = value
                continue
            if sample:
                self.end = head
                yield sample if self._fault is None else self._take_fault()
            if remember(key, extension) != extension or first.get(key, extension) != extension:
                raise scattered(self._shown, key, head)
            current, sample = key, {"__key__": key, "__url__": url, extension: value}
            if len(sample) < 3:
                self._fault = repeated(self._shown, key, extension, head)
        self.key, self._open = current, sample
        if len(self._latest) > _REMEMBERED:
            self._first, self._latest = first or self._latest, {}

    def flush(self, end: int) -> Iterator[Sample | FormatError]:
        """The last sample, when it is certain that no more of it follows."""
        sample, self._open, self.key, self.end = self._open, {}, "", end
        if sample:
            yield sample if self._fault is None else self._take_fault()

    def _take_fault(self) -> FormatError:
        fault, self._fault = self._fault, None
        assert fault is not None
        return fault


def repeated(shown: str, key: str, extension: str, offset: int) -> FormatError:
    return FormatError(
        f"the sample {key[:200]!r} has the extension {extension[:50]!r} twice. Write the shard"
        " with distinct names, or tell them apart with rename= or select=.",
        file=shown,
        offset=offset,
    )


def scattered(shown: str, key: str | None = None, offset: int | None = None) -> FormatError:
    sample = "a sample" if key is None else f"the sample {key[:200]!r}"
    return FormatError(
        f"the members of {sample} are not next to each other, so a stream would split it. Write"
        " the shard with `tar --sort=name`, or read it with IndexedShardDataset, which joins them.",
        file=shown,
        offset=offset,
    )
