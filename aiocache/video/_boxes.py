"""How many packets an MP4's tables claim. FFmpeg takes their word, and allocates for each."""

from __future__ import annotations

import struct
from collections.abc import Iterator

_HEAD = struct.Struct(">I4s")
#: Uncompressed sound counts every sample, and FFmpeg puts about this many in a packet.
_SOUND_SAMPLES_EACH = 1024


def packets_claimed(box: bytes) -> int:
    """Over all the tracks of a `moov` or a `moof`."""
    whole = memoryview(box)
    count = sum(_number(run, 4) for run in _inside(whole, b"moof", b"traf", b"trun"))
    for media in _inside(whole, b"moov", b"trak", b"mdia"):
        each = _SOUND_SAMPLES_EACH if _is_plain_sound(media) else 1
        for kind in (b"stsz", b"stz2"):
            tables = _inside(media, b"minf", b"stbl", kind)
            count += sum(_number(table, 8) // each for table in tables)
    return count


def _is_plain_sound(media: memoryview) -> bool:
    is_sound = any(bytes(handler[8:12]) == b"soun" for handler in _inside(media, b"hdlr"))
    times = _inside(media, b"minf", b"stbl", b"stts")
    return is_sound and all(_number(table, 4) == _number(table, 12) == 1 for table in times)


def _inside(data: memoryview, kind: bytes, *deeper: bytes) -> Iterator[memoryview]:
    """The contents of the boxes at this path."""
    at = 0
    while at + _HEAD.size <= len(data):
        size, found = _HEAD.unpack_from(data, at)
        head, size = (16, _number(data, at + 8, 8)) if size == 1 else (8, size or len(data) - at)
        if size < head:
            return
        if found == kind:
            content = data[at + head : at + size]
            yield from _inside(content, *deeper) if deeper else [content]
        at += size


def _number(data: memoryview, at: int, size: int = 4) -> int:
    return int.from_bytes(data[at : at + size], "big")
