"""Which bytes a queue holds, and which it can let go. No I/O.

A *block* is a file, or an object in Ray's store. It holds *pieces*, and cells point into those. A
block is *garbage* once it has no piece, is not reserved for a writer and is not open for more. It
counts against its tier until someone reports it deleted, so a kill in between leaks nothing.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiocache.transfer._codec.layout import Piece, Run, aligned
from aiocache.transfer._ledger.partition import Numbers

SHARED, DISK = 0, 1
_POSITION_BITS = 24
MOST_ROWS = 1 << _POSITION_BITS


def cells_of(first: int, step: int, counts: list[int]) -> Numbers:
    """A cell for each row of the pieces `first`, `first + step` and so on."""
    start, total = first << _POSITION_BITS, sum(counts)
    cells = np.arange(start, start + total)
    if len(counts) > 1:
        before = itertools.accumulate(counts[:-1], initial=0)
        cells += np.repeat([n * step * MOST_ROWS - rows for n, rows in enumerate(before)], counts)
    return cells


def pieces_of(cells: Numbers) -> Numbers:
    return cells >> _POSITION_BITS


def moved(cells: Numbers, old: Numbers, new: Numbers) -> Numbers:
    """The cells once the pieces `old`, which ascend, have the numbers `new`."""
    return new[old.searchsorted(pieces_of(cells))] << _POSITION_BITS | cells & MOST_ROWS - 1


@dataclass(slots=True)
class Block:
    tier: int
    size: int
    #: Bytes written so far, and how many pieces are still held.
    filled: int = 0
    pieces: int = 0


class Storage:
    def __init__(self) -> None:
        self.next_block = self.next_piece = 1
        self.blocks: dict[int, Block] = {}
        self.pieces: dict[int, Piece] = {}
        #: How many cells point into each piece, and how many holds keep it.
        self.cells: dict[int, int] = {}
        #: The member that is writing each unfinished block.
        self.reserved: dict[int, int] = {}
        #: By tier: the block that takes small puts, or 0, and the bytes of all blocks.
        self.open = [0, 0]
        self.used = [0, 0]
        self.garbage: set[int] = set()

    def reserve(self, tier: int, size: int, owner: int) -> None:
        """Without an owner, the block becomes the tier's open one."""
        block, self.next_block = self.next_block, self.next_block + 1
        self.blocks[block] = Block(tier, size)
        self.used[tier] += size
        if owner:
            self.reserved[block] = owner
        else:
            self.seal(self.open[tier])
            self.open[tier] = block

    def seal(self, block: int) -> None:
        if block in self.blocks:
            self.reserved.pop(block, None)
            self.open = [0 if each == block else each for each in self.open]
            self._check(block)

    def _check(self, block: int) -> None:
        if not (self.blocks[block].pieces or block in self.reserved or block in self.open):
            self.garbage.add(block)

    def deleted(self, block: int) -> None:
        if block in self.garbage:
            self.garbage.remove(block)
            gone = self.blocks.pop(block)
            self.used[gone.tier] -= gone.size

    def add(self, piece: Piece, count: int) -> None:
        number, self.next_piece = self.next_piece, self.next_piece + 1
        self.pieces[number], self.cells[number] = piece, count
        block = self.blocks[piece.block]
        block.filled = max(block.filled, aligned(piece.offset + piece.size))
        block.pieces += 1
        self.reserved.pop(piece.block, None)

    def release(self, cells: Numbers) -> None:
        if len(cells):
            self.count(collections.Counter(pieces_of(cells).tolist()), -1)

    def count(self, uses: Mapping[int, int], sign: int) -> None:
        """Add or take away so many uses of each piece."""
        for number, count in uses.items():
            self.cells[number] += sign * count
            if not self.cells[number]:
                del self.cells[number]
                block = self.pieces.pop(number).block
                self.blocks[block].pieces -= 1
                self._check(block)

    def runs(self, cells: Numbers) -> list[Run]:
        runs = []
        breaks = [0, *((cells[1:] - cells[:-1] != 1).nonzero()[0] + 1).tolist(), len(cells)]
        for at, end in itertools.pairwise(breaks):
            number, start = divmod(int(cells[at]), MOST_ROWS)
            piece, stop = self.pieces[number], start + end - at
            if piece.shapes is not None:
                piece = piece._replace(shapes=piece.shapes[start:stop])
            runs.append(Run(piece, start, stop))
        return runs

    def dump(self) -> list[Any]:
        blocks = {n: [b.tier, b.size, b.filled, b.pieces] for n, b in self.blocks.items()}
        tables = (blocks, self.pieces, self.cells, self.reserved)
        counters = [self.next_block, self.next_piece, self.open, self.used, sorted(self.garbage)]
        return [counters, *([list(table), list(table.values())] for table in tables)]

    @classmethod
    def load(cls, values: list[Any]) -> Storage:
        self = cls()
        (self.next_block, self.next_piece, self.open, self.used, garbage), *tables = values
        blocks, pieces, self.cells, self.reserved = (dict(zip(*t, strict=True)) for t in tables)
        self.blocks = {number: Block(*block) for number, block in blocks.items()}
        self.pieces = {number: Piece(*piece) for number, piece in pieces.items()}
        self.garbage = set(garbage)
        return self
