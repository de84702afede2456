"""The ledger as a file, which every process of a machine replays into a copy of its own.

A journal is a header, a dump of the ledger, then frames of events. One word in the control block,
the *head*, says which journal is current and how much of it counts. A writer holds the lock, writes
past the head, and only then moves it, so a kill leaves either a whole frame or none. Bytes before
the head never change, so readers take no lock.

Once the frames outweigh the dump, the writer starts the next *generation* with a fresh dump. A
reader that has finished the generation before skips that dump. A journal is in shared memory,
unless that is full.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import struct
from collections.abc import Sequence

import xxhash

from aiocache._formats.plain import to_json
from aiocache._process.files import File
from aiocache._sizes import MIB
from aiocache.errors import CorruptDataError, FormatError
from aiocache.stores.log.media import Medium
from aiocache.transfer._ledger.ledger import Ledger, from_format_1
from aiocache.transfer._ledger.replay import apply_all
from aiocache.transfer._ledger.storage import DISK, SHARED
from aiocache.transfer._local.blocks import is_full, write_parts

MAGIC, _FORMAT_1 = b"AIOQUEU2", b"AIOQUEU1"
#: Magic, the head that this generation replaced, and the dump's size and checksum.
_HEADER = struct.Struct("<8sQQQ")
_FRAME = struct.Struct("<QQ")
#: A head is a generation, a tier and a length.
_TIER_AT, _GENERATION_AT, _GENERATIONS = 39, 40, 1 << 24
_LENGTH = (1 << _TIER_AT) - 1
#: Bytes of frames that are never worth a new dump.
SLACK = MIB
_FEW_PIECES = 1000


def name_of(head: int) -> tuple[int, str]:
    return head >> _TIER_AT & 1, f"journal-{head >> _GENERATION_AT:06x}"


def write_dump(file: File, ledger: Ledger, replaces: int = 0) -> int:
    """Returns the length."""
    values, columns = ledger.dump()
    parts = [to_json([values, list(map(len, columns))]).encode() + b"\n", *columns]
    size, digest = sum(map(len, parts)), xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    write_parts(file, 0, [_HEADER.pack(MAGIC, replaces, size, digest.intdigest()), *parts])
    return _HEADER.size + size


def read_dump(file: File, path: str) -> Ledger:
    _, size, checksum = _header(file, path)
    raw = file.read(_HEADER.size, min(size, file.size()))
    if xxhash.xxh3_64_intdigest(raw) != checksum:
        raise _damaged(path)
    at = raw.index(b"\n") + 1
    values, sizes = json.loads(raw[:at])
    if file.read(0, len(MAGIC)) == _FORMAT_1:
        values = from_format_1(values)
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=at))
    return Ledger.load(values, (memoryview(raw)[start:stop] for start, stop in ends))


def _header(file: File, path: str) -> tuple[int, int, int]:
    magic, replaces, size, checksum = _HEADER.unpack(file.read(0, 32).ljust(32, b"\0"))
    if magic[:7] != MAGIC[:7]:
        raise _damaged(path)
    if magic not in (MAGIC, _FORMAT_1):
        raise FormatError(
            f"this queue has format {magic.decode('latin-1')!r} and this aiocache reads"
            f" {MAGIC.decode()!r}. It was left untouched. Upgrade aiocache-loader.",
            file=path,
        )
    return replaces, size, checksum


def _damaged(path: str) -> CorruptDataError:
    return CorruptDataError(
        f"The queue's ledger {path} is damaged or has been deleted, so its rows cannot be found."
        " End the processes that use the queue, delete that file, and put the rows again."
    )


class Journal:
    """One thread at a time may use it."""

    def __init__(self, media: Sequence[Medium], word: memoryview) -> None:
        self._media = media
        self._word = word
        self._file: File | None = None
        self._dumped = self._most_pieces = 0
        self._is_old = False
        self.ledger: Ledger
        #: The head that `ledger` matches. It is 0 while that changes, so that after an exception at
        #: any point the ledger is loaded afresh.
        self.seen = 0

    def catch_up(self) -> None:
        while (head := self._word[0]) != self.seen:
            seen, self.seen = self.seen, 0
            try:
                self._advance(seen, head)
            except FileNotFoundError:
                if self._word[0] == head:
                    raise _damaged(self._path(head)) from None
            else:
                self.seen = head

    def _path(self, head: int) -> str:
        tier, name = name_of(head)
        return self._media[tier].path(name)

    def _advance(self, seen: int, head: int) -> None:
        if not seen or seen >> _TIER_AT != head >> _TIER_AT:
            tier, name = name_of(head)
            file = File(self._media[tier].open(name))
            replaces, size, _ = _header(file, self._path(head))
            if seen and seen >> _TIER_AT == replaces >> _TIER_AT:
                self._replay(seen & _LENGTH, replaces)
            else:
                self.ledger = read_dump(file, self._path(head))
            self._file, self._dumped = file, _HEADER.size + size
            self._most_pieces, self._is_old = 0, file.read(0, len(MAGIC)) != MAGIC
            seen = self._dumped
        self._replay(seen & _LENGTH, head)

    def _replay(self, start: int, head: int) -> None:
        assert self._file is not None
        length, at, texts = (head & _LENGTH) - start, 0, []
        raw = self._file.read(start, length).ljust(length + _FRAME.size, b"\0")
        unpack, digest = _FRAME.unpack_from, xxhash.xxh3_64_intdigest
        while at < length:
            size, checksum = unpack(raw, at)
            at += _FRAME.size + size
            if digest(text := raw[at - size : at]) != checksum:
                raise _damaged(self._path(head))
            texts.append(text[1:-1])
        if texts:
            apply_all(self.ledger, json.loads(f"[{b','.join(texts).decode()}]"))

    def commit(self, head: int) -> None:
        """Publish the ledger's outbox. `head` is what the ledger matched before those events."""
        if not self.ledger.outbox:
            self.seen = head
            return
        if self._is_old:  # Members that know only that format must be told, and not misread it.
            self.ledger.outbox.clear()
            self.start(self.ledger, 0)
            return
        text = to_json(self.ledger.outbox).encode()
        self.ledger.outbox.clear()
        frame = _FRAME.pack(len(text), xxhash.xxh3_64_intdigest(text)) + text
        try:
            assert self._file is not None
            self._file.write(head & _LENGTH, frame)
        except OSError as error:
            if not is_full(error):
                raise
            self.start(self.ledger, 0)  # With no frame to read, others must load the dump.
            return
        self.seen = self._word[0] = head = head + len(frame)
        if self._is_wasteful(head & _LENGTH):
            with contextlib.suppress(OSError):
                self.start(self.ledger, head)

    def _is_wasteful(self, length: int) -> bool:
        """Whether the frames outweigh the dump, or the dump is mostly of what has been cleared."""
        pieces = len(self.ledger.storage.pieces)
        self._most_pieces = max(self._most_pieces, pieces)
        shrunk = 4 * pieces + _FEW_PIECES < self._most_pieces
        return length - self._dumped > max(SLACK, self._dumped) or (length > SLACK and shrunk)

    def start(self, ledger: Ledger, replaces: int) -> None:
        """Begin the next generation with a dump of `ledger`."""
        old = self._word[0]
        generation = ((old >> _GENERATION_AT) + 1) % _GENERATIONS
        for tier in (SHARED, DISK):
            head = generation << _GENERATION_AT | tier << _TIER_AT
            medium, name = self._media[tier], name_of(head)[1]
            try:
                file = File(medium.open(name, os.O_CREAT | os.O_TRUNC))
                length = write_dump(file, ledger, replaces)
                break
            except OSError as error:
                medium.unlink(name)
                if tier == DISK or not is_full(error):
                    raise
        self.seen, self._is_old = 0, False
        self.ledger, self._file, self._dumped, self._most_pieces = ledger, file, length, 0
        self.seen = self._word[0] = head | length
        for medium in self._media:  # The one before that too, in case its successor's writer died.
            for back in (1, 2):
                medium.unlink(name_of((generation - back) % _GENERATIONS << _GENERATION_AT)[1])

    def close(self) -> None:
        self.seen, self._file = 0, None
