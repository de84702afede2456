"""The catalog: which GOPs a store's log holds, found by frame, with recency and who is owed them.

One file of 8-byte words: a header, the heads of the hash chains, then rows. A row is named by the
word at which it starts. It is `FREE`, live (its state is a number never used before), or evicted:
`OWED` while a reference to it is still under way, else `SPARE`.

A GOP's *level* is the least power of two that its length does not exceed. It is chained under the
one or two cells of that width that it touches, so a look-up probes one chain per level in use.

Readers take no lock. They rely on these:

- A chain changes by one store at a time, and a row is filled and chained before it becomes live.
- A row's state changes before anything else of it does, and its token is wiped before it is reused.
- `find` counts its reference and then checks that the row is still live; an eviction changes the
  state and then reads the count. So one of the two sees the other.

Python has no atomic addition, so the count of references is a POSIX semaphore. Nobody ever waits
on it, and so a kill cannot leave it locked.
"""

from __future__ import annotations

import ctypes
import os
import struct
from time import monotonic_ns
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as xxh3

from aiocache._process.files import File
from aiocache.errors import FormatError

CATALOG = "catalog"
_MAGIC = int.from_bytes(b"AIOGOPS1", "little")

# The header: what never changes, then what writers keep.
NONCE, CAPACITY, MAX_BYTES, GRACE_BYTES, REMOVED = 1, 2, 3, 4, 5
LOG_NONCE, SERIAL, END, LEVELS, CHANGES, BUSY, ARRIVING, CHANGING = range(8, 16)
LIVE_COUNT, LIVE_BYTES, EVICTED_BYTES, RECORD_BYTES, FREE_LIST, SPARE_LIST = range(16, 22)
_HEADS = 64

# A row. Its first word is the two chain links, so a link's number is twice its row, or one more.
STATE, VIDEO, FIRST, LENGTH, WHERE, SIZE, TOKEN = 1, 2, 4, 5, 6, 7, 8
STAMP, NEXT, _COUNT, ROW = 12, 13, 14, 18
FREE, SPARE, OWED, LIVE = 0, 1, 2, 3
TOKEN_SIZE = 32
#: What the log's index has room for, and a 32-bit link can name.
MOST_ROWS = 16_000_000
#: An evicted GOP takes at least this much of the allowance, which so bounds the rows too.
LEAST_CHARGE = 256
_GROWTH = 256
_TRIES = 3

_ENTRY = struct.Struct("Q16sQQQQ32s")
_entry = _ENTRY.unpack_from

_libc = ctypes.PyDLL(None)
if not hasattr(_libc, "sem_post"):  # glibc before 2.34
    _libc = ctypes.PyDLL("libpthread.so.0")
_sem_post, _pointer = _libc.sem_post, ctypes.byref


class GopRef(NamedTuple):
    """A GOP in a `SharedGopStore`: what to send between processes in place of its bytes."""

    #: An opaque token. It names no file.
    shm_name: str
    data_size: int
    first_frame_id: int
    gop_len: int


GopRef.__module__ = "aiocache.video"  # The name that pickles carry.
_new = tuple.__new__


class Limits(NamedTuple):
    capacity: int
    max_bytes: int
    grace_bytes: int


class Catalog:
    def __init__(self, file: File, name: str) -> None:
        self._file = file
        head = file.read(0, 8 * REMOVED).ljust(8 * REMOVED, b"\0")
        magic, self.nonce, *limits = memoryview(head).cast("Q")
        if magic != _MAGIC:
            raise FormatError(
                f"another version of aiocache ({head[:8]!r}) made this store. Use one version in"
                " all its processes.",
                file=name,
            )
        self.limits = Limits(*limits)
        self._mask = _chains(self.limits) - 1
        self.start = _HEADS + _chains(self.limits) // 2
        self.most_rows = min(
            MOST_ROWS, self.limits.capacity + self.limits.grace_bytes // LEAST_CHARGE + 2
        )
        self.memory = file.map(8 * (self.start + ROW * (self.most_rows + _GROWTH)), writable=True)
        self.words = memoryview(self.memory).cast("Q")
        self._links = memoryview(self.memory).cast("I")
        self._counts = ctypes.c_char.from_buffer(self.memory, 8 * _COUNT)
        self._levels: tuple[int, list[int]] = (0, [])

    @staticmethod
    def format(file: File, limits: Limits, nonce: int) -> None:
        """Every page is allocated before its use: a full /dev/shm must be an error, not SIGBUS."""
        start = _HEADS + _chains(limits) // 2
        os.posix_fallocate(file.fd, 0, 8 * start)
        file.write(8 * SERIAL, struct.pack("2Q", LIVE, start))
        file.write(0, struct.pack("5Q", _MAGIC, nonce, *limits))

    def find(self, video: bytes, frame: int) -> GopRef | None:
        """Hand out a reference to a live GOP that holds `frame`."""
        words, links, memory = self.words, self._links, self.memory
        tries = _TRIES
        while tries:
            changes = words[CHANGES]
            known, levels = self._levels
            if known != words[LEVELS]:
                levels = self._list_levels()
            for level in levels:
                link = links[2 * _HEADS + (xxh3(video, (frame >> level) * 64 + level) & self._mask)]
                while link:
                    row = link >> 1
                    state, its, first, length, _, size, token = _entry(memory, 8 * row + 8)
                    if first <= frame < first + length and its == video and state >= LIVE:
                        _sem_post(_pointer(self._counts, 8 * row))
                        if words[row + STATE] == state:
                            words[row + STAMP] = monotonic_ns()
                            return _new(GopRef, (token.decode(), size, first, length))
                    link = links[link]
            if changes == words[CHANGES]:
                break
            tries -= 1  # A row may have been reused under us, and led to another chain.
        return None

    def _list_levels(self) -> list[int]:
        """Longest first: most frames are in the long GOPs."""
        used = self.words[LEVELS]
        levels = [level for level in reversed(range(used.bit_length())) if used >> level & 1]
        self._levels = used, levels
        return levels

    def find_exact(self, video: bytes, first: int, length: int) -> int:
        """The live row of this very GOP, or 0."""
        link = self._links[self._heads(video, first, length)[0]]
        while link:
            if _entry(self.memory, 8 * (link >> 1) + 8)[1:4] == (video, first, length):
                return link >> 1
            link = self._links[link]
        return 0

    def row_of(self, token: str) -> int:
        """The row that still holds what `token` names, or 0."""
        try:
            row = int(token[-8:], 16)
        except ValueError:
            return 0
        known = self.start <= row <= self.words[END] - ROW and self.token(row) == token
        return row if known and self.words[row + STATE] != FREE else 0

    def token(self, row: int) -> str:
        return self.memory[8 * (row + TOKEN) : 8 * (row + STAMP)].decode("latin-1")

    def key(self, row: int) -> bytes:
        """The row's key in the log. A token that a kill cut short gives a key that nothing has."""
        return bytes.fromhex(self.token(row).replace("\0", "0"))

    def issued(self, token: str) -> bool:
        return token[16:24] == f"{self.nonce & 0xFFFFFFFF:08x}"

    def hand_out(self, row: int) -> GopRef:
        _, _, first, length, _, size, token = _entry(self.memory, 8 * row + 8)
        _sem_post(_pointer(self._counts, 8 * row))
        self.words[row + STAMP] = monotonic_ns()
        return _new(GopRef, (token.decode(), size, first, length))

    def settle(self, row: int) -> None:
        """One reference to the row has arrived."""
        _libc.sem_trywait(_pointer(self._counts, 8 * row))

    def is_owed(self, row: int) -> bool:
        count = ctypes.c_int()
        _libc.sem_getvalue(_pointer(self._counts, 8 * row), _pointer(count))
        return count.value > 0

    def fill(self, row: int, video: bytes, first: int, length: int, size: int) -> int:
        """Describe a GOP in a free row. Returns the state that makes it live."""
        serial = self.words[SERIAL] = self.words[SERIAL] + 1
        # An odd factor spreads the tags over the log's index, and never gives two the same.
        tag = ((serial * 0x9E3779B97F4A7C15 + self.nonce) % 2**64).to_bytes(8, "little")
        token = b"%b%08x%08x" % (tag.hex().encode(), self.nonce & 0xFFFFFFFF, row)
        _ENTRY.pack_into(self.memory, 8 * row + 8, FREE, video, first, length, 0, size, token)
        _libc.sem_init(_pointer(self._counts, 8 * row), 1, 0)
        return serial

    def wipe_token(self, row: int) -> None:
        self.memory[8 * (row + TOKEN) : 8 * (row + STAMP)] = bytes(TOKEN_SIZE)

    def chain(self, row: int) -> None:
        _, video, first, length, *_ = _entry(self.memory, 8 * row + 8)
        self.words[LEVELS] |= 1 << (length - 1).bit_length()
        self.words[CHANGES] += 1
        links = self._links
        for link, head in enumerate(self._heads(video, first, length), 2 * row):
            links[link] = links[head]
            links[head] = link

    def unchain(self, row: int) -> None:
        """Safe to repeat. The row keeps its links, for a reader who stands on it."""
        _, video, first, length, *_ = _entry(self.memory, 8 * row + 8)
        links = self._links
        for link, at in enumerate(self._heads(video, first, length), 2 * row):
            while links[at] and links[at] != link:
                at = links[at]
            if links[at]:
                links[at] = links[link]

    def _heads(self, video: bytes, first: int, length: int) -> list[int]:
        level = (length - 1).bit_length()
        cells = range(first >> level, ((first + length - 1) >> level) + 1)
        return [2 * _HEADS + (xxh3(video, cell * 64 + level) & self._mask) for cell in cells]

    def push(self, which: int, row: int) -> None:
        self.words[row + NEXT] = self.words[which]
        self.words[which] = row

    def pop(self, which: int) -> int:
        if row := self.words[which]:
            self.words[which] = self.words[row + NEXT]
        return row

    def grow(self) -> None:
        end = self.words[END]
        os.posix_fallocate(self._file.fd, 8 * end, 8 * ROW * _GROWTH)
        self.words[END] = end + ROW * _GROWTH
        for row in reversed(range(end, self.words[END], ROW)):
            self.push(FREE_LIST, row)

    def is_at_limit(self) -> bool:
        return self.words[END] - self.start >= ROW * self.most_rows

    def table(self) -> NDArray[np.int64]:
        """The rows in place, for work on all of them at once."""
        words = np.frombuffer(self.memory, np.int64, self.words[END] - self.start, 8 * self.start)
        return words.reshape(-1, ROW)

    def rows(self, chosen: NDArray[np.bool_]) -> NDArray[np.int64]:
        return np.flatnonzero(chosen) * ROW + self.start

    def relist(self, which: int, state: int) -> None:
        table = self.table()
        chosen = table[:, STATE] == state
        rows = np.append(self.rows(chosen), 0)
        table[chosen, NEXT] = rows[1:]
        self.words[which] = int(rows[0])

    def forget_all(self) -> None:
        table = self.table()
        table[:, STATE] = FREE
        table[:, TOKEN:STAMP] = 0
        np.frombuffer(self.memory, np.int64, self.start - _HEADS, 8 * _HEADS)[:] = 0


def _chains(limits: Limits) -> int:
    return 4 << (limits.capacity - 1).bit_length()
