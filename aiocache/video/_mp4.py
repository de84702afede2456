"""An MP4 with its pictures left out.

FFmpeg tells a packet's place and time only by reading it. Given the file's real tables and zeros
for the rest, it lists every packet exactly as it would in the real file, edit lists and fragments
included, and no picture is downloaded.
"""

from __future__ import annotations

import bisect
import io
import os
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiocache._sizes import MIB, format_size
from aiocache.errors import FormatError
from aiocache.video._file import BLOCK, VideoFile

_BOX = struct.Struct(">I4sQ")
_OPENINGS = (b"ftyp", b"styp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot", b"uuid")
_TABLES = (b"ftyp", b"moov", b"moof", b"sidx")
MOST_TABLES = 256 * MIB
MOST_BOXES = 200_000
MOST_PACKETS = 10_000_000
UPRIGHT: list[float] = [1, 0, 0, 1]
_HEAD = struct.Struct(">I4s")
#: Uncompressed sound counts every sample, and FFmpeg puts about this many in a packet.
_SOUND_SAMPLES_EACH = 1024


class SparseMp4(io.RawIOBase):
    def __init__(self, file: VideoFile) -> None:
        self._source = file
        self._starts: list[int] = []
        self._pieces: list[bytes] = []
        self._block, self._block_at = b"", 0
        self._position = 0
        #: Whether FFmpeg was sent past the end, which it takes for the end of the video.
        self.overrun = False
        self._walk()

    def _walk(self) -> None:
        opening = self._fetch(0, 32)
        if opening[4:8] not in _OPENINGS:
            raise self._damaged(
                0,
                f"not an MP4, MOV, Matroska or WebM file: it starts with {opening!r}. Another"
                " container can be repacked without loss: ffmpeg -i IN -c copy OUT.mkv",
            )
        at, kept, packets, indexed = 0, 0, 0, False
        while box := self._box_at(at):
            kind, head, size = box
            wanted = size if kind in _TABLES else head
            kept += wanted
            if kept > MOST_TABLES or len(self._pieces) >= MOST_BOXES:
                raise self._too_long(at, f"{format_size(MOST_TABLES)} and {MOST_BOXES:,} boxes")
            self._starts.append(at)
            self._pieces.append(self._fetch(at, wanted))
            if (packets := packets + packets_claimed(self._pieces[-1])) > MOST_PACKETS:
                raise self._too_long(at, f"{MOST_PACKETS:,} packets")
            indexed |= kind == b"moov"
            at += size
        if not indexed:
            raise self._damaged(
                at,
                "it has no index (moov box), as when a recording or a copy is interrupted. Get the"
                " file again.",
            )

    def turn(self) -> list[float]:
        """Of the first video track's display matrix, times the movie's."""
        for movie in (each for box in self._pieces for each in _inside(memoryview(box), b"moov")):
            for track in _inside(movie, b"trak"):
                if any(bytes(each[8:12]) == b"vide" for each in _inside(track, b"mdia", b"hdlr")):
                    turn = _matrix(track, b"tkhd", 40) @ _matrix(movie, b"mvhd", 36)
                    return list(map(float, turn.ravel()))
        return UPRIGHT

    def _box_at(self, at: int) -> tuple[bytes, int, int] | None:
        """Its kind, header size and size. None at the end, or at a trailer that a camera added."""
        left = self._source.size - at
        if left < 8:
            return None
        size, kind, wide = _BOX.unpack(self._fetch(at, min(16, left)).ljust(16, b"\0"))
        head, size = (16, wide) if size == 1 else (8, size or left)
        if head <= size <= left:
            return kind, head, size
        if kind in (b"mdat", b"moov", b"moof"):
            raise self._damaged(
                at,
                f"the file is cut short or damaged: its {kind.decode()} box claims {size:,} bytes"
                f" where {left:,} are left. Get the file again.",
            )
        return None

    def _fetch(self, start: int, count: int) -> bytes:
        offset = start - self._block_at
        if not 0 <= offset <= len(self._block) - count:
            self._block = self._source.read(start, start + max(count, BLOCK))
            self._block_at, offset = start, 0
        return self._block[offset : offset + count]

    def _too_long(self, offset: int, limit: str) -> FormatError:
        advice = "Split the video or, if it is not that long, get it again."
        return self._damaged(offset, f"its index is over the limit of {limit}. {advice}")

    def _damaged(self, offset: int, problem: str) -> FormatError:
        return FormatError(problem, file=self._source.name, offset=offset)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._source.size)[whence])
        self.overrun |= self._position > self._source.size
        return self._position

    def read(self, size: Any = -1) -> bytes:
        """Up to the end of a piece, or of the zeros between two."""
        number = bisect.bisect_right(self._starts, self._position)
        offset = self._position - self._starts[number - 1]
        end = self._starts[number] if number < len(self._starts) else self._source.size
        count = max(0, end - self._position if size < 0 else min(size, end - self._position))
        data = self._pieces[number - 1][offset : offset + count] or bytes(count)
        self._position += len(data)
        return data


def packets_claimed(box: bytes) -> int:
    """Over all the tracks of a `moov` or a `moof`. FFmpeg believes it, and allocates for each."""
    whole = memoryview(box)
    count = sum(_number(run, 4) for run in _inside(whole, b"moof", b"traf", b"trun"))
    for media in _inside(whole, b"moov", b"trak", b"mdia"):
        each = _SOUND_SAMPLES_EACH if _is_plain_sound(media) else 1
        for kind in (b"stsz", b"stz2"):
            tables = _inside(media, b"minf", b"stbl", kind)
            count += sum(_number(table, 8) // each for table in tables)
    return count


def _matrix(parent: memoryview, kind: bytes, at: int) -> np.ndarray:
    """Version 1 of either header has three wider numbers before it."""
    header = bytes(next(_inside(parent, kind), b""))
    raw = header[at + 12 * header.startswith(b"\1") :][:36].ljust(36, b"\0")
    found = np.frombuffer(raw, ">i4").reshape(3, 3)[:2, :2].astype(float)
    return found if found.any() else np.eye(2)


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
