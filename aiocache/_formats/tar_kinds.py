"""What a file that should be a tar holds, by its first bytes. No I/O."""

from __future__ import annotations

import contextlib
import re

from aiocache._formats.compression import compression_of, inflate
from aiocache._formats.tar import BLOCK, is_header
from aiocache.errors import FormatError

_WORDS = {"gzip": "gzip", "zstd": "Zstandard", "bz2": "bzip2", "xz": "XZ"}


def packing_of(start: bytes) -> str | None:
    """From a file's first 512 bytes. A plain tar starts with a name, which may look like magic."""
    found = compression_of(start)
    return None if found is None or is_header(start) else found


def describe(start: bytes) -> str:
    """What a file that starts so holds, in the words of `file`."""
    if compression := packing_of(start):
        pieces, unpacked = inflate(compression, [start], ""), b""
        with contextlib.suppress(FormatError):
            while len(unpacked) < BLOCK and (piece := next(pieces, b"")):
                unpacked += piece
        packing = f"{_WORDS[compression]} compressed data"
        return f"{kind} ({packing})" if (kind := _tar_kind(unpacked)) else packing
    is_page = re.match(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)", start)
    return _tar_kind(start) or ("HTML document" if is_page else "data" if start else "empty")


def _tar_kind(start: bytes) -> str | None:
    if is_header(start):
        return "POSIX tar archive" if start[257:262] == b"ustar" else "tar archive"
    return "empty tar archive" if len(start) >= 2 * BLOCK and not start.strip(b"\0") else None
