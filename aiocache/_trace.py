"""Writing the trace that AIOCACHE_TRACE asks for. `aiocache.profile` reads it.

Each process has its own stream of slice files. A slice is first written whole, as blank records,
and then mapped. So a full disk shows as an error here and not as SIGBUS, an event takes no system
call, and every event outlives a kill. An event, or a whole text, is one `mmap.write`, which the GIL
keeps in one piece. Nothing here raises: trouble ends the process's trace with one warning.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import re
import secrets
import shutil
import struct
import threading
import time
import warnings
from collections.abc import Callable
from time import monotonic_ns

from aiocache._process import fork
from aiocache._sizes import KIB, MIB, format_size, parse_size
from aiocache.errors import CacheWarning

VERSION, MAGIC = 1, 0xA1CE
SLICE_NAME = re.compile(r"aiocache-trace-v(\d+)\.(.+)\.slice_(\d+)")
#: Magic, kind, detail, id, time, key, value. In a text, the last three hold its bytes.
RECORD, _TEXT = struct.Struct("<HBBIq8sq"), struct.Struct("<HBBI24s")
TEXT_BYTES, _LONGEST_TEXT = 24, 4096

# Kinds. docs/profile.md says what their fields mean.
BLANK, CLOCK, STOPPED, CACHE, DETACH = range(5)
HIT, MISS, HINT, DOWNLOAD, SPILL, EVICT = range(5, 11)
WAIT, WAITED, LOCAL = range(11, 14)
URL, REQUEST, SEND, THROTTLE, RETRY, REPLY, BYTES, END = range(14, 22)
AHEAD = 22
# Details: of a tier, a miss or download, a wait, the end of a request, and a way to read ahead.
MEMORY, SHARED, DISK = range(3)
WHOLE, RANGE, RENEWAL = range(3)
READER, LOOP = range(2)
DONE, FAILED, CANCELLED = range(3)
STREAM, SHARDS = range(2)

_FIRST_SLICE, _LARGEST_SLICE = 64 * KIB, 2 * MIB
#: Left free: the job needs it more, and a copy-on-write file system needs room to rewrite a page.
_SPARE = 64 * MIB
_pack = RECORD.pack

#: Whether this process has been asked to trace.
on = False


class _Full(Exception):
    pass


class _Stream:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.lock = threading.RLock()
        self._name = f"aiocache-trace-v{VERSION}.{os.getpid()}-{secrets.token_hex(4)}"
        self._numbers = itertools.count()
        self._slice: mmap.mmap | None = None

    def next_slice(self) -> Callable[[bytes], object]:
        try:
            self._slice = made = self._make(next(self._numbers))
        except (OSError, ValueError, _Full) as error:
            self._stop(error)
            return len
        made.write(_pack(MAGIC, CLOCK, 0, os.getpid(), monotonic_ns(), b"", time.time_ns()))
        return made.write

    def _make(self, number: int) -> mmap.mmap:
        size = min(_FIRST_SLICE << min(number, 16), _LARGEST_SLICE)
        os.makedirs(self.directory, exist_ok=True)
        self._check_room(size)
        path = os.path.join(self.directory, f"{self._name}.slice_{number}")
        with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            try:
                file.write(_pack(MAGIC, BLANK, 0, 0, 0, b"", 0) * (size // RECORD.size))
                file.flush()
                return mmap.mmap(file.fileno(), size)
            except OSError:
                os.unlink(path)
                raise

    def _check_room(self, size: int) -> None:
        limit = parse_size(os.environ.get("AIOCACHE_TRACE_LIMIT") or "1GB", "AIOCACHE_TRACE_LIMIT")
        with os.scandir(self.directory) as entries:
            used = sum(each.stat().st_size for each in entries if SLICE_NAME.fullmatch(each.name))
        if used + size > limit:
            raise _Full(
                f"it has reached {format_size(limit)}. Use an empty folder, or raise"
                " AIOCACHE_TRACE_LIMIT"
            )
        if shutil.disk_usage(self.directory).free < size + _SPARE:
            raise _Full(f"its disk has less than {format_size(_SPARE)} to spare")

    def _stop(self, error: Exception) -> None:
        if self._slice is not None:
            self._slice[-RECORD.size :] = _pack(MAGIC, STOPPED, 0, 0, monotonic_ns(), b"", 0)
        message = f"Tracing to {self.directory} has stopped: {str(error).rstrip('.')}."
        with contextlib.suppress(CacheWarning):  # Under -W error. The caller may hold a lock.
            warnings.warn(message, CacheWarning, stacklevel=1)


def _no_slice(_: bytes) -> None:
    raise ValueError


_stream: _Stream | None = None
#: Raises ValueError when a new slice is needed. `len` stands for writing nothing.
_write: Callable[[bytes], object] = len
_serials = itertools.count(1)


def start() -> bool:
    """Follow the environment as it is now. Returns whether this process traces."""
    wanted = os.environ.get("AIOCACHE_TRACE")
    directory = os.path.abspath(os.path.expanduser(wanted)) if wanted else None
    with fork.no_fork():
        if directory != (_stream and _stream.directory):
            _begin(directory)
    return on


def _begin(directory: str | None) -> None:
    global on, _stream, _write
    _stream = None if directory is None else _Stream(directory)
    on, _write = (False, len) if directory is None else (True, _no_slice)


def serial() -> int:
    """An id for a cache, a wait or a request, among those of this process."""
    return next(_serials) & 0xFFFFFFFF


def emit(kind: int, detail: int = 0, id: int = 0, key: bytes = b"", value: int = 0) -> None:
    record = _pack(MAGIC, kind, detail, id, monotonic_ns(), key, value)
    try:
        _write(record)
    except ValueError:
        _write_anew(record)


def emit_text(kind: int, id: int, text: str) -> None:
    raw = text.encode("utf-8", "replace")[:_LONGEST_TEXT]
    records = b""
    for at in range(0, len(raw), TEXT_BYTES):
        records += _TEXT.pack(MAGIC, kind, 0, id, raw[at:])
    try:
        _write(records)
    except ValueError:
        _write_anew(records)


def _write_anew(records: bytes) -> None:
    global _write
    while (stream := _stream) is not None:
        with stream.lock:
            try:
                _write(records)  # Another thread may have made the next slice.
                return
            except ValueError:
                if stream is _stream:
                    _write = stream.next_slice()


fork.in_child(lambda: _begin(None if _stream is None else _stream.directory))
