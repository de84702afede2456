"""Views for the user, which nothing else in any process shares.

They are read-only, but `torch.from_numpy` and C extensions write to them all the same. A mapping
that two views share would show such a write in both, and a read-only one would crash the process.
So each view is a copy, or a copy-on-write mapping of its own.
"""

from __future__ import annotations

import weakref
from typing import Any

from aiocache._process.files import Buffer, File
from aiocache._sizes import KIB

#: Up to this size, a copy takes less time than making a mapping and freeing it.
LARGEST_COPY = 256 * KIB
#: Linux allows a process 65,530 mappings, and past that even `malloc` fails.
_MOST_MAPPINGS = 16384

_mappings: set[weakref.ref[Any]] = set()


def copied(data: Buffer) -> memoryview:
    return memoryview(bytearray(data)).toreadonly()


def adopted(data: bytes) -> memoryview:
    """Of bytes that have just been read, and that nothing else refers to."""
    return memoryview(data) if len(data) > 1 else copied(data)  # Python shares the shortest.


def mapped(file: File, offset: int, count: int) -> memoryview | None:
    """It keeps the file's pin. None if this process can have no more such mappings."""
    if len(_mappings) >= _MOST_MAPPINGS:
        return None
    try:
        view = file.map_private(offset, count)
    except OSError:
        return None
    _mappings.add(weakref.ref(view.obj, _mappings.discard))
    return view.toreadonly()
