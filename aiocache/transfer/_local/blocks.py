"""Blocks as files, in shared memory or on disk. Bytes that the ledger lists never change."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from aiocache._formats.arrays import Bytes
from aiocache._process.files import File
from aiocache._sizes import KIB, MIB
from aiocache.errors import CorruptDataError
from aiocache.stores.log.media import Medium
from aiocache.transfer._codec.encode import Column
from aiocache.transfer._codec.layout import Piece, aligned
from aiocache.transfer._ledger.storage import DISK

#: Fewer bytes are copied sooner than mapped, and a process may have only 65,530 mappings.
LEAST_MAPPED = 64 * KIB
_VECTOR, _STEP, _VERIFIED = 1024, 256 * KIB, 4096


def name_of(block: int) -> str:
    return f"block-{block:x}"


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM)


def write_parts(file: File, offset: int, parts: Sequence[Any]) -> None:
    for at in range(0, len(parts), _VECTOR):
        file.write(offset, *(some := parts[at : at + _VECTOR]))
        offset += sum(map(len, some))


def write(file: File, tier: int, block: int, at: int, columns: list[Column]) -> dict[str, Piece]:
    pieces = {}
    for column in columns:
        # Padded, so that a file shorter than the ledger says is known to have been cut.
        write_parts(file, at, [*column.parts, bytes(aligned(column.size) - column.size)])
        digest = xxhash.xxh3_64()
        for part in column.parts if tier == DISK else ():
            digest.update(part.data)
        checksum = digest.intdigest() if tier == DISK else 0
        pieces[column.name] = Piece(block, at, column.size, checksum, column.layout, column.shapes)
        at += aligned(column.size)
    return pieces


def checksum_of(file: File, piece: Piece) -> int:
    digest = xxhash.xxh3_64()
    for at in range(0, piece.size, _STEP):
        digest.update(file.read(piece.offset + at, min(_STEP, piece.size - at)))
    return digest.intdigest()


def copy(source: File, target: File) -> None:
    while os.sendfile(target.fd, source.fd, None, 64 * MIB):
        pass


class BlockReader:
    """For one `get_data`. It keeps one file open at a time, however many puts a batch spans."""

    def __init__(
        self, media: Sequence[Medium], tiers: dict[int, int], verified: set[tuple[int, ...]]
    ) -> None:
        self._media = media
        self._tiers = tiers
        self._verified = verified
        self._last: tuple[int, File, os.stat_result] | None = None

    def view(self, piece: Piece, start: int, size: int) -> Bytes:
        if size >= LEAST_MAPPED:
            file = self._open(piece)
            with contextlib.suppress(OSError):  # Out of mappings, or a mount that has none.
                return np.frombuffer(file.map_private(piece.offset + start, size), np.uint8)
        self.read_into(piece, start, target := np.empty(size, np.uint8))
        return target

    def read_into(self, piece: Piece, start: int, target: Bytes) -> None:
        done = 0
        while done < len(target):
            fd = self._open(piece).fd
            if not (count := os.preadv(fd, [target[done:].data], piece.offset + start + done)):
                raise self._damaged(piece, "has been cut short")
            done += count

    def _open(self, piece: Piece) -> File:
        tier = self._tiers[piece.block]
        if self._last is None or self._last[0] != piece.block:
            try:
                file = File(self._media[tier].open(name_of(piece.block)))
            except FileNotFoundError:
                raise self._damaged(piece, "has been deleted") from None
            self._last = piece.block, file, os.fstat(file.fd)
        _, file, status = self._last
        if status.st_size < piece.offset + piece.size:
            raise self._damaged(piece, "has been cut short")
        key = piece.block, piece.offset, status.st_ctime_ns
        if tier == DISK and key not in self._verified:
            if checksum_of(file, piece) != piece.checksum:
                raise self._damaged(piece, "has been changed")
            if len(self._verified) >= _VERIFIED:
                self._verified.clear()
            self._verified.add(key)
        return file

    def _damaged(self, piece: Piece, how: str) -> CorruptDataError:
        path = self._media[self._tiers[piece.block]].path(name_of(piece.block))
        return CorruptDataError(
            f"{path}, which holds some of these rows, {how}. Clear them and put them again."
        )
