"""Linux calls and constants that only some builds of Python have.

`os` and `fcntl` offer what the C library of the build machine had. conda-forge's and uv's Pythons
are built against a very old one, so these come from the C library that is running.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from typing import Any

F_OFD_GETLK, F_OFD_SETLK = 36, 37
RWF_DSYNC, RWF_NOWAIT = 0x2, 0x8
_MFD_CLOEXEC = 0x1

_libc = ctypes.CDLL(None, use_errno=True)
for _call in (_libc.preadv2, _libc.pwritev2):
    _call.restype = ctypes.c_ssize_t
    _call.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_long, ctypes.c_int]


def memfd_create(name: bytes) -> int:
    return _checked(_libc.memfd_create(name, _MFD_CLOEXEC))


def pwritev(fd: int, parts: Sequence[bytes], offset: int, flags: int) -> int:
    # An iovec is a pointer and a length. A `c_char_p` holds either.
    vectors: Any = (ctypes.c_char_p * (2 * len(parts)))()
    vectors[0::2], vectors[1::2] = parts, list(map(len, parts))
    return _checked(_libc.pwritev2(fd, vectors, len(parts), offset, flags))


def pread(fd: int, count: int, offset: int, flags: int) -> bytes:
    buffer = ctypes.create_string_buffer(count)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), count)
    done = _checked(_libc.preadv2(fd, vector, 1, offset, flags))
    return buffer.raw[:done]


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
