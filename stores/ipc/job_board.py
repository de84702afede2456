"""What the processes of one job tell each other about its sources.

It is all advice, so it takes no lock: a write that is lost costs a request or a wait. Names are
hashed with the job's, and nothing is ever cleared. What an old job left is pushed out.

*Rows* are in the control block, and go to the names that are written most and last. *Failures* lie
past its end, in levels that take memory only once the one before is crowded. They are not mapped,
since a full /dev/shm would then kill the writer.
"""

from __future__ import annotations

import contextlib
import os
import struct
import time
from collections.abc import Callable

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from aiocache.stores.ipc import control_block as layout
from aiocache.stores.ipc.control_block import Machine

#: A row's tag, how often it was written, and when last.
_HEAD = struct.Struct("<8sdd")
_ROW, _WINDOW = 8 * layout.JOB_ROW, 12
#: Tag, the second of the next try, the cause, and the tries so far.
_FAILURE = struct.Struct("<8sIHH")
_BUCKET = 16 * _FAILURE.size
_FREE = bytes(_FAILURE.size)
#: The buckets of each level.
_LEVELS = 256, 2048, 16384


class JobBoard:
    def __init__(self, machine: Machine, created: float, job: Callable[[], str]) -> None:
        """Rows last as long as the handle that was `created` then, and failures for its `job`."""
        self._memory, self._file = machine.memory, machine.locks
        self._bytes = machine.words.cast("B")
        self._handle, self._job = xxh3_64_intdigest(struct.pack("<d", created)), job

    def row(self, name: bytes, *, writes: bool) -> memoryview | None:
        """None if there is none, unless the caller `writes`. A new one is all zeros."""
        tag = xxh3_64_digest(name, self._handle)
        start = 8 * layout.JOBS_AT + (tag[0] << 8 | tag[1]) % (layout.JOB_ROWS - _WINDOW) * _ROW
        at = self._memory.find(tag, start, start + _WINDOW * _ROW)
        if writes:
            now = time.monotonic()
            if at < 0:
                rows = range(start, start + _WINDOW * _ROW, _ROW)
                at = min(rows, key=lambda row: self._worth(row, now))
                self._memory[at : at + _ROW] = tag.ljust(_ROW, b"\0")
            # `pack_into` would clear the tag first, and another process then make the row anew.
            count = _HEAD.unpack_from(self._memory, at)[1] + 1
            self._memory[at : at + _HEAD.size] = _HEAD.pack(tag, count, now)
        return None if at < 0 else self._bytes[at + _HEAD.size : at + _ROW]

    def _worth(self, row: int, now: float) -> float:
        _, writes, last = _HEAD.unpack_from(self._memory, row)
        return float(writes / (1 + abs(now - last)))

    def failure(self, name: bytes) -> tuple[int, int, int] | None:
        """What `remember` was last given."""
        tag = xxh3_64_digest(self._job().encode() + name)
        with contextlib.suppress(OSError):
            _, bucket, at = self._find(tag)
            if bucket.startswith(tag, at):
                return _FAILURE.unpack_from(bucket, at)[1:]
        return None

    def remember(self, name: bytes, due: int, cause: int, tries: int) -> None:
        tag = xxh3_64_digest(self._job().encode() + name)
        with contextlib.suppress(OSError):
            start, _, at = self._find(tag)
            os.pwrite(self._file.fd, _FAILURE.pack(tag, due, cause, tries), start + at)

    def _find(self, tag: bytes) -> tuple[int, bytes, int]:
        """A bucket's place and bytes, and where in it the tag is or should go."""
        number, level, full = int.from_bytes(tag, "little"), layout.SIZE, []
        for count in _LEVELS:
            start, level = level + number % count * _BUCKET, level + count * _BUCKET
            bucket = os.pread(self._file.fd, _BUCKET, start).ljust(_BUCKET, b"\0")
            if (at := bucket.find(tag)) >= 0 and not at % _FAILURE.size:
                return start, bucket, at
            if bucket.endswith(_FREE):
                return start, bucket, -(-len(bucket.rstrip(b"\0")) // len(_FREE)) * len(_FREE)
            full.append((start, bucket))
        places = ((*each, at) for each in full for at in range(0, _BUCKET, _FAILURE.size))
        return min(places, key=lambda place: _FAILURE.unpack_from(*place[1:])[1])
