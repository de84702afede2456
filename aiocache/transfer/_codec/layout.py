"""How one field of one `put`, a *piece*, lies in bytes. This is a stored format.

A dense piece is its elements in order. Any other starts with a table of `rows + 1` little-endian
64-bit offsets, counted from the start of the piece and padded to `ALIGN`. Row `n` lies between
offsets `n` and `n + 1`: its elements if it is an array, else its JSON.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

ALIGN = 64

DENSE = "dense"
#: Arrays of several shapes: a nested tensor of either layout, or a list.
JAGGED, STRIDED, LISTED = "jagged", "strided", "listed"
#: Plain values: a list, a numpy array of strings or of objects, or either with more dimensions.
VALUES, STRINGS, OBJECTS, STACKED = "values", "strings", "objects", "stacked"

Shapes = list[list[int]]


class Layout(NamedTuple):
    form: str
    #: Both are empty for plain values.
    library: str
    dtype: str
    in_tensordict: bool
    #: Of one row, if dense. If jagged, the ragged dimension, unless that is the first of a row.
    shape: tuple[int, ...] = ()

    def is_typed(self) -> bool:
        """Whether it must agree in dtype with the field's other rows. Like any other value, the
        arrays of a `NonTensorStack` need not."""
        return bool(self.library) and not (self.form == LISTED and self.in_tensordict)

    def text(self) -> str:
        parts = (self.form, self.library, self.dtype, int(self.in_tensordict), *self.shape)
        return " ".join(map(str, parts))


@functools.lru_cache(4096)
def parse(text: str) -> Layout:
    form, library, dtype, in_tensordict, *shape = text.split(" ")
    return Layout(form, library, dtype, in_tensordict == "1", tuple(map(int, shape)))


class Piece(NamedTuple):
    block: int
    offset: int
    size: int
    #: XXH3 of the bytes, once they are on disk.
    checksum: int
    layout: str
    #: Of each row, if they are arrays and not dense.
    shapes: Shapes | None


class Run(NamedTuple):
    """Neighbouring rows of a piece. `piece.shapes` has theirs alone."""

    piece: Piece
    start: int
    stop: int

    def shapes(self) -> Shapes:
        return self.piece.shapes or [[*parse(self.piece.layout).shape]] * (self.stop - self.start)


def is_dense(runs: list[Run]) -> bool:
    """Whether the rows make one array. Dense pieces of different widths do not."""
    layouts = [parse(text) for text in {run.piece.layout for run in runs}]
    return all(each.form == DENSE and each.shape == layouts[0].shape for each in layouts)


def is_mixed(runs: list[Run]) -> bool:
    """Whether the rows have several dtypes, or only some are arrays. They then make a list."""
    return len({parse(text).dtype for text in {run.piece.layout for run in runs}}) > 1


def aligned(size: int) -> int:
    return size + -size % ALIGN
