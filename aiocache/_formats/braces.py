"""Brace patterns such as `shard-{0000..0999}.tar`, counted first and expanded in flat memory.

braceexpand builds every group as a list before it yields anything. So it is given one top-level
group at a time, and numeric ranges, the only groups that are short to write and long to list, are
produced lazily here.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from braceexpand import braceexpand

from aiocache.fetchers.urls import is_literal, redact

MOST = 1_000_000_000
#: A group other than a plain range is held in memory.
_MOST_IN_GROUP = 1_000_000
_MOST_GROUPS = 100
_NUMBERS = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}")
_LETTERS = re.compile(r"\{[A-Za-z]\.\.[A-Za-z](\.\.-?\d+)?\}")

_Part = Callable[[], Iterable[str]]


@dataclass
class _Open:
    start: int
    #: Names from the alternatives before this one, and from this one so far.
    before: int = 0
    current: int = 1


def count(pattern: str, most: int = MOST) -> int:
    """How many names `pattern` stands for. Raises ValueError if it is bad, or past `most`."""
    total = 1
    for span, size in _groups(pattern):
        total *= size
        limit = most if _NUMBERS.fullmatch(pattern[span]) else min(most, _MOST_IN_GROUP)
        if size > limit or total > most:
            raise ValueError(
                f"{redact(pattern)} stands for more than {most if total > most else limit:,} names."
                " Check its ranges, or split it into several patterns."
            )
    return total


def expand(pattern: str, most: int = MOST) -> Iterator[str]:
    """The names in bash's order. A bad pattern raises here, not at the first name."""
    count(pattern, most)
    parts, position = [], 0
    for span, _ in _groups(pattern):
        parts.append((pattern[position : span.start], _part(pattern[span])))
        position = span.stop
    return _product("", parts, pattern[position:]) if parts else iter([pattern])


def _product(start: str, parts: list[tuple[str, _Part]], end: str) -> Iterator[str]:
    (text, values), rest = parts[0], parts[1:]
    for value in values():
        if rest:
            yield from _product(start + text + value, rest, end)
        else:
            yield start + text + value + end


def _part(group: str) -> _Part:
    if numbers := _NUMBERS.fullmatch(group):
        padded = any(re.match(r"-?0\d", end) for end in numbers.group(1, 2))
        width = max(len(numbers[1]), len(numbers[2])) if padded else 0
        return lambda: (str(number).zfill(width) for number in _range(numbers))
    values = list(braceexpand(group, escape=False))
    return lambda: values


def _range(numbers: re.Match[str]) -> range:
    first, last, step = int(numbers[1]), int(numbers[2]), int(numbers[3] or 1) or 1
    return range(first, last + 1, step) if first <= last else range(first, last - 1, -step)


def _groups(pattern: str) -> Iterator[tuple[slice, int]]:
    """Each top-level group, and how many names it gives."""
    if pattern.count("{") > _MOST_GROUPS:
        raise ValueError(f"{redact(pattern)} has more than {_MOST_GROUPS} braces. Split it up.")
    stack: list[_Open] = []
    for mark in re.finditer(r"[{},]", pattern):
        if mark[0] == "{":
            stack.append(_Open(mark.start()))
        elif mark[0] == "," and stack:
            stack[-1].before, stack[-1].current = stack[-1].before + stack[-1].current, 1
        elif mark[0] == "}":
            if not stack:
                raise _unbalanced(pattern)
            closed = stack.pop()
            span = slice(closed.start, mark.end())
            size = _range_size(pattern[span]) or closed.before + closed.current
            if stack:
                stack[-1].current *= size
            else:
                yield span, size
    if stack:
        raise _unbalanced(pattern)


def _range_size(group: str) -> int | None:
    if numbers := _NUMBERS.fullmatch(group):
        span = _range(numbers)
        return (span[-1] - span[0]) // span.step + 1  # `len` overflows.
    return len(list(braceexpand(group))) if _LETTERS.fullmatch(group) else None


def _unbalanced(pattern: str) -> ValueError:
    way = "In a URL, write a literal brace as %7B or %7D"
    if is_literal(pattern):
        way = "In a bucket, match a literal brace with ?"
    return ValueError(f"The braces in {redact(pattern)} do not pair up. {way}.")
