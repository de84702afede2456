"""Rows of CaptureStreamInfo in memory, and in the packed form by which we remember them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: Rows handled at a time.
_PART = 50_000


class Rows(NamedTuple):
    """`ids` is four u16 read as one: model stream, original stream, model and device."""

    ids: NDArray[Any]
    timestamps: NDArray[Any]

    def tables(self) -> Iterator[NDArray[np.int64]]:
        """Parts of the table, with three columns: ids, batch id and timestamp."""
        fields = self.ids.view("<u2").reshape(-1, 4)
        seen: dict[int, int] = {}
        for start in range(0, len(fields), _PART):
            part = slice(start, start + _PART)
            batches = _count_within(fields[part, 3], fields[part, 0], seen)
            yield np.column_stack([self.ids[part].view("<i8"), batches, self.timestamps[part]])

    def stream_pairs(self) -> set[tuple[int, int]]:
        """Each original stream with each model stream that is mapped from it."""
        return {divmod(pair, 1 << 16) for pair in np.unique(self.ids.view("<u4")[::2]).tolist()}

    def pack(self) -> Iterator[bytes]:
        for start in range(0, len(self.ids), _PART):
            yield b"".join(column[start : start + _PART].data for column in self)


def unpack(packed: Iterable[bytes]) -> Rows:
    parts = (np.frombuffer(each, "<i8").reshape(2, -1) for each in packed)
    ids, timestamps = np.concatenate([np.empty((2, 0), "<i8"), *parts], axis=1)
    return Rows(ids.view("<u8"), timestamps)


def _count_within(
    devices: NDArray[Any], streams: NDArray[Any], seen: dict[int, int]
) -> NDArray[np.int64]:
    """For each row, how many before it have the same device and stream. `seen` has the counts of
    earlier parts, and is brought up to date."""
    order = np.lexsort((streams, devices))  # On 16-bit keys this is a radix sort.
    keys = (devices.astype(np.uint32) << 16 | streams)[order]
    firsts = np.r_[0, np.flatnonzero(np.diff(keys)) + 1]
    sizes, groups = np.diff(np.r_[firsts, len(order)]), keys[firsts].tolist()
    before = [seen.get(key, 0) for key in groups]
    seen.update(zip(groups, (sizes + before).tolist(), strict=True))
    counts = np.empty(len(order), np.int64)
    counts[order] = np.arange(len(order)) - np.repeat(firsts - before, sizes)
    return counts
