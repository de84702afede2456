"""Arrays of records from slices, and reports of all that is no record."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from aiocache._sizes import MIB
from aiocache._sync import SyncCache
from aiocache.errors import FormatError
from aiocache.fetchers.urls import Url, each_url, redact
from aiocache.records._alignment import Aligner, Check, RecordFormat
from aiocache.records._slices import JoinedSlices, Opener, Slice, in_order

Kind = Literal["head", "tail", "gap", "stretch"]

#: Bytes searched at a time. This much stays in the processor's cache.
_BLOCK = 1 * MIB


class DamageError(FormatError):
    """`size` bytes from `offset` of `file` gave no records. `kind` says in which way."""

    def __init__(
        self,
        message: str,
        *,
        file: str | None = None,
        offset: int | None = None,
        kind: Kind = "stretch",
        size: int = 0,
    ) -> None:
        super().__init__(message, file=file, offset=offset)
        self.kind = kind
        self.size = size


def read_records(
    slices: Iterable[Url],
    dtype: DTypeLike,
    *,
    magic: bytes,
    check: Check | None = None,
    padded: bool = False,
    on_damage: Callable[[DamageError], object] | None = None,
    batch_size: int = 65536,
    cache: SyncCache | None = None,
) -> Generator[NDArray[Any], None, None]:
    """Yield arrays of the records in one series of slices, in bounded memory.

    Args:
        slices: Paths or URLs. Names that differ only in their last number are sorted by it.
        dtype: A record's layout, padding included.
        magic: The bytes that every record begins with.
        check: Given an array of would-be records, returns a bool for each: could it be real?
        padded: Each slice begins with a record, and zeros at its end are room that was never used.
        on_damage: Is given each `DamageError`, and reading goes on. By default it is raised.
        batch_size: The most records in one array.
        cache: For URLs. By default, the default cache.
    """
    fmt = _checked_format(np.dtype(dtype), magic, check)
    if operator.index(batch_size) < 1:
        raise ValueError(f"batch_size={batch_size} must be at least 1.")
    if on_damage is not None and not callable(on_damage):
        raise TypeError(f"on_damage={on_damage!r} must be a function of the error, or None.")
    found = _read(in_order(each_url(slices)), fmt, padded, batch_size, cache)
    return _undamaged(found, on_damage)


def _checked_format(dtype: np.dtype[Any], magic: bytes, check: Check | None) -> RecordFormat:
    if dtype.names is None or dtype.hasobject:
        raise TypeError(f"dtype must be structured and hold no Python objects, unlike {dtype}.")
    if not isinstance(magic, bytes):
        raise TypeError('magic must be bytes, as in the file: (0x1234).to_bytes(2, "little").')
    if not any(magic) or len(magic) > dtype.itemsize:
        raise ValueError(
            f"magic must be 1 to {dtype.itemsize} bytes, the size of a record, and not all zeros."
        )
    return RecordFormat(dtype, magic, check)


Found = Generator[NDArray[Any] | DamageError, None, None]


def _undamaged(
    found: Found, on_damage: Callable[[DamageError], object] | None
) -> Generator[NDArray[Any], None, None]:
    with contextlib.closing(found):
        for each in found:
            if not isinstance(each, DamageError):
                yield each
            elif on_damage is None:
                each.add_note("To read on past damage, give read_records an on_damage function.")
                raise each
            else:
                on_damage(each)


def _read(
    slices: list[Slice], fmt: RecordFormat, padded: bool, batch_size: int, cache: SyncCache | None
) -> Found:
    size, previous = fmt.dtype.itemsize, None
    with contextlib.closing(Opener(cache)) as opener:
        for run in _unbroken(slices, padded):
            first = run[0].number
            if previous is not None and first is not None and first > previous + 1:
                yield _gap(previous + 1, first - 1, run[0].url)
            series = JoinedSlices(opener, run, size if padded else None)
            aged = bool(first) and not padded
            spans = Aligner(series, fmt, max(64, _BLOCK // size), aged=aged).spans()
            yield from _read_series(series, spans, fmt, batch_size, padded or first == 0)
            previous = run[-1].number


def _unbroken(slices: list[Slice], padded: bool) -> list[list[Slice]]:
    """The runs of slices within which a record may pass from one to the next."""
    runs: list[list[Slice]] = []
    for each in slices:
        if runs and not padded and (each.number is None or each.number - 1 == runs[-1][-1].number):
            runs[-1].append(each)
        else:
            runs.append([each])
    return runs


def _read_series(
    series: JoinedSlices,
    spans: Iterator[tuple[int, int]],
    fmt: RecordFormat,
    batch_size: int,
    head_is_due: bool,
) -> Found:
    size, position = fmt.dtype.itemsize, 0
    for start, stop in spans:
        if start > position and (start >= size or head_is_due):
            yield _damage(series, position, start, "head" if start < size else "stretch")
        for offset in range(start, stop, batch_size * size):
            yield _load(series, fmt, offset, min(stop, offset + batch_size * size))
        position = stop
    if left := series.measured - position:
        yield _damage(series, position, series.measured, "tail" if left < size else "stretch")


def _load(series: JoinedSlices, fmt: RecordFormat, start: int, stop: int) -> NDArray[Any]:
    data, size = series.read(start, stop), fmt.dtype.itemsize
    octets = np.frombuffer(data, np.uint8)
    if any((octets[offset::size] != value).any() for offset, value in enumerate(fmt.magic)):
        raise series.changed(start)
    return np.frombuffer(data, fmt.dtype)


def _damage(series: JoinedSlices, start: int, stop: int, kind: Kind) -> DamageError:
    size = stop - start
    count = f"{size:,} byte{'s' * (size != 1)}"
    message = {
        "head": f"The first record is cut, and what is left of it ({count}) gives no row.",
        "tail": f"The last record is cut after {count}, and gives no row.",
        "stretch": f"A stretch of {count} is damaged or cannot be aligned, and gives no rows.",
    }[kind]
    file, offset = series.locate(start)
    return DamageError(message, file=file, offset=offset, kind=kind, size=size)


def _gap(low: int, high: int, url: str) -> DamageError:
    which = f"Slice {low} is" if low == high else f"Slices {low} to {high} are"
    return DamageError(f"{which} missing before this one.", file=redact(url), offset=0, kind="gap")
