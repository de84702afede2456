"""Stored rows, put together again as the kind of value that they were."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from aiocache._formats import arrays, plain
from aiocache._formats.arrays import TORCH, Bytes
from aiocache.transfer._codec import encode
from aiocache.transfer._codec.layout import (
    DENSE,
    JAGGED,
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
    is_mixed,
    parse,
)


class Reader(Protocol):
    def view(self, piece: Piece, start: int, size: int) -> Bytes:
        """Bytes of a piece that the caller may write to, without a copy if that can be done."""

    def read_into(self, piece: Piece, start: int, target: Bytes) -> None: ...


def assemble(fields: Mapping[str, list[Run]], count: int, reader: Reader, keyed: bool) -> Any:
    """Rows that were found by key come as TransferQueue gives them, which its users count on:
    in a TensorDict, with tensors nested even if they have one shape."""
    data = {name: _field(runs, count, reader, keyed) for name, runs in fields.items()}
    layouts = {run.piece.layout for runs in fields.values() for run in runs}
    if keyed or (layouts and all(parse(text).in_tensordict for text in layouts)):
        return _box(data, count if data else 0)
    return data


def part_of(data: Any, start: int, stop: int) -> Any:
    """Some rows of what `assemble` gave. A nested tensor cannot be sliced."""
    part = {}
    for name, value in data.items():
        if not getattr(value, "is_nested", False):
            part[name] = value[start:stop]
            continue
        layout, rows = encode.nested_field(value, False)
        flat = arrays.need(TORCH).cat([row.reshape(-1) for row in rows[start:stop]])
        shapes = [list(row.shape) for row in rows[start:stop]]
        part[name] = _nested(flat, shapes, layout, layout.form == JAGGED)
    return _box(part, stop - start) if arrays.is_tensordict(data) else part


def copy_of(data: Any) -> Any:
    """Of what `assemble` gave. A nested tensor has no deep copy."""
    boxed, copied = arrays.is_tensordict(data), {}
    for name, value in data.items():
        if arrays.library_of(value) == TORCH:
            copied[name] = value.clone()
        else:
            copied[name] = copy.deepcopy(value.tolist() if boxed else value)
    return _box(copied, len(data)) if boxed else copied


def _box(data: dict[str, Any], count: int) -> Any:
    tensordict = arrays.need("tensordict")
    for name, value in data.items():
        if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
            value = list(value)
        if isinstance(value, list):
            data[name] = tensordict.NonTensorStack(*map(tensordict.NonTensorData, value))
    return tensordict.TensorDict(data, batch_size=[count])


def _field(runs: list[Run], count: int, reader: Reader, keyed: bool) -> Any:
    layout = parse(runs[0].piece.layout)
    if len(runs) > 1 and is_mixed(runs):
        return [row for run in runs for row in _listed(run, reader)]
    if not layout.library:
        return _values(runs, layout, reader)
    flat = arrays.from_bytes(_gather(runs, reader), layout.library, layout.dtype)
    tensors = layout.library == TORCH
    if is_dense(runs) and not (keyed and tensors and layout.shape):
        return flat.reshape(count, *layout.shape)
    shapes = [shape for run in runs for shape in run.shapes()]
    if keyed and tensors and not any(shapes):
        return flat  # Each row is a scalar.
    can_nest = len(shapes[0]) > 0 and len(set(map(len, shapes))) == 1
    if tensors and can_nest and (keyed or layout.form != LISTED):
        return _nested(flat, shapes, layout, keyed or layout.form != STRIDED)
    return _split(flat, shapes)


def _listed(run: Run, reader: Reader) -> list[Any]:
    layout = parse(run.piece.layout)
    if not layout.library:
        return list(_values([run], layout._replace(form=VALUES), reader))
    flat = arrays.from_bytes(_gather([run], reader), layout.library, layout.dtype)
    return _split(flat, run.shapes())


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


def _split(flat: Any, shapes: Shapes) -> list[Any]:
    ends = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [flat[a:b].reshape(shape) for (a, b), shape in zip(ends, shapes, strict=True)]


def _nested(flat: Any, shapes: Shapes, layout: Layout, jagged: bool) -> Any:
    """Jagged if the rows differ in one dimension at most."""
    torch = arrays.need(TORCH)
    differing = [n for n, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    if not jagged or len(differing) > 1:
        return torch.nested.as_nested_tensor(_split(flat, shapes))
    as_put = layout.shape[0] - 1 if layout.form == JAGGED and layout.shape else 0
    dim = differing[0] if differing else as_put
    lengths = [shape[dim] for shape in shapes]
    values = (
        torch.cat(_split(flat, shapes), dim) if dim else flat.reshape(sum(lengths), *shapes[0][1:])
    )
    offsets = torch.from_numpy(np.cumsum([0, *lengths]))
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, jagged_dim=dim + 1, min_seqlen=min(lengths), max_seqlen=max(lengths)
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
