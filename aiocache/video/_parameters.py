"""Codec parameters that a keyframe announces in its own data.

A sequential decoder keeps them for the keyframes that follow, which need not repeat them. No table
says which keyframes have any, so the start of each is read, once per machine and video.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from aiocache.video._index import VideoIndex

#: Enough for the parameters and an encoder's notes on itself.
_HEAD = 2048
#: By codec: where the header gives the width of a unit's length, a unit's kind from its first byte,
#: the kinds that are parameters, and those that are pictures.
_UNITS: dict[str, tuple[int, Callable[[int], int], range, range]] = {
    "h264": (4, lambda byte: byte & 31, range(7, 9), range(1, 6)),
    "hevc": (21, lambda byte: byte >> 1 & 63, range(32, 35), range(32)),
}
#: By codec: all that stands before a picture, if that includes parameters.
_BEFORE_PICTURE = {
    "mpeg4": re.compile(rb"(?=\0\0\x01[\0-\x2f\xb0])(.*?)\0\0\x01[\xb3\xb6]", re.DOTALL),
    "mpeg1video": re.compile(rb"(\0\0\x01\xb3.*?)\0\0\x01[\xb8\0]", re.DOTALL),
    "mpeg2video": re.compile(rb"(\0\0\x01\xb3.*?)\0\0\x01[\xb8\0]", re.DOTALL),
}


def may_change(codec: str) -> bool:
    """Other codecs' keyframes hold all that they need."""
    return codec in _UNITS or codec in _BEFORE_PICTURE


def announced(codec: str, extradata: bytes, head: bytes | memoryview) -> list[bytes] | None:
    """Each as it can be put before another keyframe. None if `head` ends before the picture."""
    if codec in _BEFORE_PICTURE:
        found = _BEFORE_PICTURE[codec].match(head)
        return [bytes(found[1])] if found else []
    width_at, kind_of, parameters, pictures = _UNITS[codec]
    width = (extradata[width_at] & 3) + 1 if len(extradata) > width_at else 4
    at, units = 0, list[bytes]()
    while at + width < len(head):
        if (kind := kind_of(head[at + width])) in pictures:
            return units
        stop = at + width + int.from_bytes(head[at : at + width])
        units += [bytes(head[at:stop])] if kind in parameters else []
        at = stop
    return None


def are_all(codec: str, units: list[bytes]) -> bool:
    """Whether a keyframe that announces these needs no earlier ones."""
    return len(units) >= (len(_UNITS[codec][2]) if codec in _UNITS else 1)


def in_keyframes(
    index: VideoIndex, read: Callable[[list[tuple[int, int]]], list[bytes]]
) -> list[tuple[int, str]]:
    """Each that any keyframe but the last announces, in hexadecimal, after that one's position."""
    keyframes, found = index.keyframes(), []
    heads = read([(at, at + min(size, _HEAD)) for _, at, size in keyframes])
    for (position, at, size), head in zip(keyframes, heads, strict=True):
        extradata = bytes.fromhex(index.extradata_at(position)[1])
        if (units := announced(index.codec.name, extradata, head)) is None:
            units = announced(index.codec.name, extradata, read([(at, at + size)])[0])
        found += [(position, unit.hex()) for unit in units or ()]
    return found
