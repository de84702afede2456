"""Hundreds of ordinary tar headers at once. No I/O.

With members of a few kilobytes, Python spends longer on a header than on the bytes. So headers are
decoded and checked as one array. Where they lie is only a guess until the chain holds: the first is
where a header must be, and each one's size leads to the next. The result ends before the first
header that is unusual or unsound, which is left to the parser proper.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_BLOCK = 512
_FILE, _PAX = b"0x"
#: Bytes 256 to 261 of a header with no long link name.
_MAGIC, _MAGIC_MASK = np.uint64(int.from_bytes(b"\0ustar", "little")), np.uint64((1 << 48) - 1)
_MTIME = np.uint64(int.from_bytes(b" mtime=", "little"))
#: The digits of the size and of the checksum, then the bytes that end them.
_COLUMNS = np.array([*range(124, 135), *range(148, 154), 135, 154, 155, 156, 345])
_OCTAL = 8 ** np.arange(10, -1, -1, dtype=np.int64)


class HeaderRun(NamedTuple):
    """Adjacent files. Offsets count from the start of the data, and names are joined by NULs."""

    names: bytes
    heads: list[int]
    starts: list[int]
    sizes: list[int]
    end: int


def scan(data: Any, start: int, stop: int, base: int, *, dense: bool = True) -> HeaderRun | None:
    """The files whose headers follow from `data[start]`. `base` is added to every offset."""
    blocks = np.frombuffer(data, np.uint8, (stop - start) // _BLOCK * _BLOCK, start)
    blocks = blocks.reshape(-1, _BLOCK)
    at = _by_magic(blocks) if dense else _by_sizes(data, start, stop)
    if not len(at) or at[0]:
        return None
    headers = blocks.take(at, 0)
    sizes, kinds, sound = _decode(headers)
    ends = at + ((sizes + 2 * _BLOCK - 1) >> 9)
    sound[1:] &= ends[:-1] == at[1:]
    files = kinds == _FILE
    if not files.all():
        sound &= files | ((kinds == _PAX) & _is_only_mtime(blocks, at, sizes))
    rows = files[: len(at) if sound.all() else sound.argmin()].nonzero()[0]
    if not len(rows):
        return None
    names = b"\0".join(headers[:, :100].view("S100")[rows, 0].tolist())
    if names.count(0) != len(rows) - 1:
        return None
    first = base + start
    heads = [first, *(ends[rows] * _BLOCK + first).tolist()]
    end = heads.pop()
    starts = at[rows] * _BLOCK + (first + _BLOCK)
    return HeaderRun(names, heads, starts.tolist(), sizes[rows].tolist(), end)


def _by_magic(blocks: NDArray[np.uint8]) -> NDArray[Any]:
    found: NDArray[Any] = (blocks.view("<u8")[:, 32] & _MAGIC_MASK == _MAGIC).nonzero()[0]
    return found


def _by_sizes(data: Any, start: int, stop: int) -> NDArray[Any]:
    """For large members, most of whose blocks are best not touched."""
    found, at, last = [], start + 124, stop - _BLOCK + 124
    with contextlib.suppress(ValueError):
        while at <= last and (size := int(data[at : at + 11], 8)) >= 0:
            found.append(at)
            at += (size + 1023) & -512
    return (np.array(found, np.int64) - start) >> 9


def _decode(headers: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Each header's size and kind, and whether it is in the usual form and its checksum holds."""
    fields = np.ascontiguousarray(headers[:, _COLUMNS].T)
    digits = fields[:17] - np.uint8(48)
    sizes, written = _OCTAL @ digits[:11], _OCTAL[5:] @ digits[11:]
    # Sixteen bits are summed much faster. Only a header full of high bytes would overflow them.
    total = np.add.reduce(headers, 1, np.uint16) - np.add.reduce(fields[11:17], 0, np.uint16)
    total += np.uint16(256)
    total -= fields[18] + fields[19]
    unusual = np.bitwise_or.reduce(digits, 0) & 0xF8
    unusual |= (np.bitwise_or.reduce(fields[17:20], 0) & 0xDF) | fields[21]
    return sizes, fields[20], (total == written) & (unusual == 0)


def _is_only_mtime(blocks: NDArray[np.uint8], at: NDArray[Any], sizes: NDArray[Any]) -> Any:
    """Whether the block after each header is one PAX record, which gives the time."""
    rows = np.minimum(at + 1, len(blocks) - 1)
    body, last = blocks[rows, :10], blocks[rows, (sizes - 1) % _BLOCK]
    tens, units = body[:, 0] - np.uint8(48), body[:, 1] - np.uint8(48)
    length = tens * np.int64(10) + units
    keyword = body[:, 2:].view("<u8")[:, 0] & np.uint64((1 << 56) - 1)
    return (length == sizes) & (np.maximum(tens, units) < 10) & (keyword == _MTIME) & (last == 10)
