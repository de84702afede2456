"""Matroska and WebM. Neither lists its packets, so the whole file is read to find them."""

from __future__ import annotations

import os

from aiocache.errors import FormatError

MAGIC = b"\x1a\x45\xdf\xa3"
#: A block's header, with the sizes of the frames that are laced into it, lies before its data.
_LONGEST_HEADER = 4096


def check_whole(fd: int, name: str) -> None:
    """FFmpeg takes a cut file for a shorter video. A live recording does not declare its size."""
    head, at, size = os.pread(fd, 1024, 0), 0, None
    for _ in range(2):  # The header, and the segment that holds all else.
        if (width := 9 - int.from_bytes(head[at + 4 : at + 5]).bit_length()) > 8:
            return
        most = (1 << 7 * width) - 1
        size = int.from_bytes(head[at + 4 : at + 4 + width]) & most
        if size == most:
            return
        at += 4 + width + size
    if at > (actual := os.fstat(fd).st_size):
        message = f"the file is cut short: it claims {at:,} bytes. Get it again."
        raise FormatError(message, file=name, offset=actual)


def start_of(fd: int, block: int, data: bytes, name: str) -> int:
    if (found := os.pread(fd, len(data) + _LONGEST_HEADER, max(0, block)).find(data)) < 0:
        raise FormatError(
            "its frames are compressed or stripped by the container. That can be undone without"
            " loss: ffmpeg -i IN -c copy OUT.mkv",
            file=name,
            offset=max(0, block),
        )
    return max(0, block) + found


def is_shown(codec: str, data: bytes) -> bool:
    """VP8 and VP9 may give a packet of its own to a picture that others only refer to."""
    if codec in ("vp8", "libvpx"):
        return bool(data[0] & 0x10)
    if codec in ("vp9", "libvpx-vp9") and data[-1] & 0xE0 != 0xC0:  # Else it holds several.
        bits = data[0] << (data[0] & 0x30 == 0x30)
        return bool(bits & 0b1010)  # It shows an earlier picture, or its own.
    return True
