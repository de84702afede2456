"""Views for the user, which nothing else in any process shares.

They are read-only, but `torch.from_numpy` and C extensions write to them all the same. A mapping
that two views share would show such a write in both, and a read-only one would crash the process.
So each view is a copy, or a copy-on-write mapping of its own.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
import weakref
from typing import Any, cast

from aiocache._process import fork
from aiocache._process.files import Buffer, File, address_of, memory_file
from aiocache._sizes import KIB

#: Up to this size, a copy takes less time than making a mapping and freeing it.
LARGEST_COPY = 256 * KIB
#: Linux allows a process 65,530 mappings, and past that even `malloc` fails.
_MOST_MAPPINGS = 16384

#: An entry's top byte in `/proc/self/pagemap`, and its values for a page that has not been copied:
#: it is a file's (0x20), or is neither in memory (0x80) nor in swap (0x40).
_TOP_BYTE = 7 if sys.byteorder == "little" else 0
_UNWRITTEN = bytes(top for top in range(256) if top & 0x20 or not top & 0xC0)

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


class _Mapping:
    __slots__ = ("_area", "_page", "_skip")

    def __init__(self, view: memoryview) -> None:
        self._area = cast("mmap.mmap", view.obj)
        self._skip = len(self._area) - len(view)
        self._page = address_of(self._area) // mmap.PAGESIZE

    def view(self) -> memoryview:
        return memoryview(self._area)[self._skip :].toreadonly()

    def is_in_use(self) -> bool:
        """Every slice, array and tensor of a view refers to its area. A callback for when they have
        gone would run in the user's thread, and swallow a Ctrl-C."""
        return sys.getrefcount(self._area) > 2  # Ours, and the argument.

    def is_unwritten(self, pagemap: File | None) -> bool:
        pages = -(-len(self._area) // mmap.PAGESIZE)
        tops = pagemap.read(8 * self._page, 8 * pages)[_TOP_BYTE::8] if pagemap else b""
        return len(tops) == pages and not tops.translate(None, _UNWRITTEN)


def _open_pagemap() -> File | None:
    """None where it is not allowed, or where a sandbox's does not show writes."""
    with contextlib.suppress(OSError):
        pagemap, probe = File(os.open("/proc/self/pagemap", os.O_RDONLY)), memory_file()
        probe.write(0, b"\0")
        view = probe.map_private(0, 1)
        view[0] = 1
        return None if _Mapping(view).is_unwritten(pagemap) else pagemap
    return None


_pagemaps = fork.per_process(lambda: functools.cache(_open_pagemap))


class Spares:
    """Mappings of parts of one file, by offset. Faulting in a new mapping's pages takes longer than
    reading them, so one serves again if its views have gone and never wrote to it.

    A thread has a mapping to itself by popping it.
    """

    __slots__ = ("_idle", "_lent")

    def __init__(self) -> None:
        self._lent: dict[int, _Mapping] = {}
        self._idle: dict[int, _Mapping] = {}

    def take(self, offset: int) -> memoryview | None:
        if (mapping := self._idle.pop(offset, None)) is None:
            mapping = self._lent.pop(offset, None)
            if mapping is None or mapping.is_in_use() or not mapping.is_unwritten(_pagemaps()()):
                return None
        view = mapping.view()
        self._lent[offset] = mapping
        return view

    def add(self, offset: int, view: memoryview) -> None:
        if len(_mappings) <= _MOST_MAPPINGS // 2:
            self._lent[offset] = _Mapping(view)

    def tidy(self) -> None:
        """Free the pages that were written through views that have gone."""
        for offset, seen in self._lent.copy().items():
            if not seen.is_in_use() and (mapping := self._lent.pop(offset, None)):
                if not mapping.is_in_use() and mapping.is_unwritten(_pagemaps()()):
                    self._idle[offset] = mapping
