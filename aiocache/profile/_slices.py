"""Finding a trace's slices, and reading each process's as records."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocache import _trace
from aiocache.errors import FormatError
from aiocache.records import DamageError, read_records

Records = NDArray[Any]

DTYPE = np.dtype(
    [
        ("magic", "<u2"),
        ("kind", "u1"),
        ("detail", "u1"),
        ("id", "<u4"),
        ("time", "<i8"),
        ("key", "<i8"),
        ("value", "<i8"),
    ]
)
#: Of bytes or nanoseconds. Anything more is damage, and would overflow the sums.
_LARGEST_VALUE = 1 << 46


class Stream(NamedTuple):
    """One process's slices, and their beginning on two clocks, in nanoseconds."""

    wall: int
    monotonic: int
    pid: int
    slices: list[str]


def find_streams(directory: str) -> list[Stream]:
    """In the order in which they began."""
    streams = collections.defaultdict(list)
    for name in sorted(os.listdir(directory)):
        if match := _trace.SLICE_NAME.fullmatch(name):
            path = os.path.join(directory, name)
            if int(match[1]) != _trace.VERSION:
                raise FormatError(
                    f"this trace has format {match[1]}, and this aiocache reads format"
                    f" {_trace.VERSION}. Use the aiocache that wrote it.",
                    file=path,
                )
            streams[match[2]].append(path)
    found = sorted(filter(None, map(_opened, streams.values())))
    if any(stream.pid for stream in found):
        return found
    raise FormatError(
        f"there is no trace here. Run the job with AIOCACHE_TRACE={directory} first.",
        file=directory,
    )


def events(
    slices: list[str], on_damage: Callable[[DamageError], object], batch_size: int = 65536
) -> Iterator[Records]:
    magic = _trace.MAGIC.to_bytes(2, "little")
    for batch in read_records(
        slices, DTYPE, magic=magic, check=_is_sound, on_damage=on_damage, batch_size=batch_size
    ):
        if len(written := batch[batch["kind"] != _trace.BLANK]):
            yield written


def _is_sound(batch: Records) -> NDArray[np.bool_]:
    kind, value = batch["kind"], batch["value"]
    any_value = np.isin(kind, (_trace.CLOCK, _trace.CACHE, _trace.URL))
    plausible = any_value | ((value >= 0) & (value < _LARGEST_VALUE))
    sound: NDArray[np.bool_] = (kind <= _trace.AHEAD) & (batch["detail"] <= 2) & plausible
    return sound


def _opened(slices: list[str]) -> Stream | None:
    """None for a process that was killed before its first event. The pid is 0 if it is lost."""
    lost = None
    for batch in events(slices, lambda _: None, 1024):
        for clock in batch[batch["kind"] == _trace.CLOCK]:
            return Stream(int(clock["value"]), int(clock["time"]), int(clock["id"]), slices)
        lost = Stream(0, 0, 0, slices)
    return lost
