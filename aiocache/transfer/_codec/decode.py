"""Stored rows, put together again as the kind of value that they were."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from aiocache._formats import arrays, plain
from aiocache._formats.arrays import TORCH, Bytes
from aiocache.transfer._codec.layout import (
    DENSE,
    LISTED,
    STACKED,
    STRIDED,
    STRINGS,
    VALUES,
    Layout,
    Piece,
    Run,
    Shapes,
    is_dense,
    parse,
)


class Reader(Protocol):
    def view(self, piece: Piece, start: int, size: int) -> Bytes:
        """Bytes of a piece that the caller may write to, without a copy if that can be done."""

    def read_into(self, piece: Piece, start: int, target: Bytes) -> None: ...


def assemble(fields: Mapping[str, list[Run]], count: int, reader: Reader) -> Any:
    data = {name: _field(runs, count, reader) for name, runs in fields.items()}
    layouts = {run.piece.layout for runs in fields.values() for run in runs}
    if not all(parse(text).in_tensordict for text in layouts):
        return data
    tensordict = arrays.need("tensordict")
    for name, value in data.items():
        if isinstance(value, list):
            data[name] = tensordict.NonTensorStack(*map(tensordict.NonTensorData, value))
    return tensordict.TensorDict(data, batch_size=[count])


def _field(runs: list[Run], count: int, reader: Reader) -> Any:
    layout = parse(runs[0].piece.layout)
    if not layout.library:
        return _values(runs, layout, reader)
    flat = arrays.from_bytes(_gather(runs, reader), layout.library, layout.dtype)
    if is_dense(runs):
        return flat.reshape(count, *layout.shape)
    return _ragged(flat, [shape for run in runs for shape in run.shapes()], layout)


def _offsets(run: Run, reader: Reader) -> list[int]:
    table = np.empty(run.stop - run.start + 1, "<i8")
    reader.read_into(run.piece, 8 * run.start, table.view(np.uint8))
    offsets: list[int] = table.tolist()
    return offsets


def _extent(run: Run, reader: Reader) -> tuple[int, int]:
    """Where the rows start in their piece, and their size."""
    layout = parse(run.piece.layout)
    if layout.form != DENSE:
        offsets = _offsets(run, reader)
        return offsets[0], offsets[-1] - offsets[0]
    row = math.prod(layout.shape) * arrays.dtype_of(layout.library, layout.dtype).itemsize
    return run.start * row, (run.stop - run.start) * row


def _gather(runs: list[Run], reader: Reader) -> Bytes:
    extents = [_extent(run, reader) for run in runs]
    if len(runs) == 1:
        return reader.view(runs[0].piece, *extents[0])
    whole, at = np.empty(sum(size for _, size in extents), np.uint8), 0
    for run, (start, size) in zip(runs, extents, strict=True):
        reader.read_into(run.piece, start, whole[at : at + size])
        at += size
    return whole


def _ragged(flat: Any, shapes: Shapes, layout: Layout) -> Any:
    nest = layout.library == TORCH and layout.form != LISTED
    nest = nest and len(set(map(len, shapes))) == 1 and len(shapes[0]) > 0
    if nest and layout.form != STRIDED and all(s[1:] == shapes[0][1:] for s in shapes):
        return _jagged(flat, [shape[0] for shape in shapes], shapes[0][1:])
    ends = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    rows = [flat[a:b].reshape(shape) for (a, b), shape in zip(ends, shapes, strict=True)]
    return arrays.need(TORCH).nested.as_nested_tensor(rows) if nest else rows


def _jagged(flat: Any, lengths: list[int], rest: list[int]) -> Any:
    torch = arrays.need(TORCH)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    return torch.nested.nested_tensor_from_jagged(
        flat.reshape(sum(lengths), *rest), offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
    )


def _values(runs: list[Run], layout: Layout, reader: Reader) -> Any:
    values = []
    for run in runs:
        offsets = _offsets(run, reader)
        first = offsets[0]
        text = str(reader.view(run.piece, first, offsets[-1] - first).data, "ascii")
        values += [plain.loads(text[a - first : b - first]) for a, b in itertools.pairwise(offsets)]
    if layout.form == VALUES or any(r.piece.layout != runs[0].piece.layout for r in runs):
        return values
    if layout.form == STACKED:
        return np.stack(values) if len({row.shape for row in values}) == 1 else values
    return np.array(values) if layout.form == STRINGS else np.fromiter(values, object)
