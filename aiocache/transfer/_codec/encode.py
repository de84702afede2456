"""What a user puts, checked and turned into bytes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiocache._formats import arrays, plain
from aiocache._formats.arrays import TORCH, Bytes
from aiocache.transfer._codec.layout import (
    DENSE,
    JAGGED,
    LISTED,
    OBJECTS,
    STACKED,
    STRIDED,
    STRINGS,
    VALUES,
    Layout,
    Shapes,
    aligned,
)

Parser = Callable[[dict[str, Any]], Any]


class Field(NamedTuple):
    layout: Layout
    #: One array if dense, else a sequence with an item for each row.
    rows: Any

    def shapes(self) -> Shapes | None:
        if self.layout.library and self.layout.form != DENSE:
            return [list(row.shape) for row in self.rows]
        return None


class Column(NamedTuple):
    name: str
    layout: str
    shapes: Shapes | None
    parts: list[Bytes]
    size: int


def fields_of(data: Any, parser: Parser | None = None) -> tuple[dict[str, Field], int]:
    """The fields of a TensorDict or a mapping, and how many rows each has."""
    if boxed := arrays.is_tensordict(data):
        data = {name: _unboxed(value) for name, value in data.items()}
    elif not isinstance(data, Mapping):
        raise TypeError(
            f"data is a {type(data).__name__}. Give a TensorDict, or a dict from field names to"
            " arrays, tensors or lists."
        )
    columns = data if parser is None else _parsed(data, parser)
    fields = {name: _field(name, value, boxed) for name, value in columns.items()}
    counts = {name: len(field.rows) for name, field in fields.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"Every field must have the same number of rows, and they have {counts}.")
    return fields, next(iter(counts.values()), 0)


def _unboxed(value: Any) -> Any:
    """A TensorDict's other values as a list. It keeps an array of strings or objects in one piece,
    and would give each row all of it."""
    tensordict = sys.modules["tensordict"]
    if arrays.library_of(value) or not tensordict.utils.is_non_tensor(value):
        return value
    if isinstance(value, tensordict.NonTensorData) and _holds_values(whole := value.data):
        if whole.shape[:1] == value.batch_size[:1] != ():
            return whole.tolist() if whole.ndim == 1 else list(whole)
    return value.tolist()


def _parsed(columns: Mapping[str, Any], parser: Parser) -> Mapping[str, Any]:
    def lengths(fields: Mapping[str, Any]) -> dict[str, int]:
        return {k: v.size(0) if hasattr(v, "is_nested") else len(v) for k, v in fields.items()}

    before = lengths(columns)
    if not isinstance(after := parser(dict(columns)), Mapping):
        raise TypeError(f"data_parser must return a dict, not a {type(after).__name__}.")
    if lengths(after) != before:
        raise ValueError(
            f"data_parser must keep the fields and their rows. It got {before} and returned"
            f" {lengths(after)}."
        )
    return after


def _field(name: object, value: Any, boxed: bool) -> Field:
    if not isinstance(name, str):
        raise TypeError(f"A field's name must be a str, and {name!r} is not.")
    if library := arrays.library_of(value):
        return _array_field(name, value, library, boxed)
    if not isinstance(value, list | tuple):
        hint = " Flatten it with flatten_keys()." if arrays.is_tensordict(value) else ""
        raise TypeError(
            f"Field {name!r} is a {type(value).__name__}. It must be an array, a tensor or a list,"
            f" with an item for each row.{hint}"
        )
    if _are_alike(value):
        library, dtype = arrays.library_of(value[0]), arrays.dtype_name(value[0])
        return Field(Layout(LISTED, library, dtype, boxed), value)
    return Field(Layout(VALUES, "", "", boxed), value)


def _array_field(name: str, array: Any, library: str, boxed: bool) -> Field:
    if array.ndim == 0:
        raise ValueError(f"Field {name!r} is a scalar. Its first dimension must be the rows.")
    if _holds_values(array):
        form = OBJECTS if array.dtype.kind == "O" else STRINGS
        if array.ndim > 1:
            return Field(Layout(STACKED, "", "", boxed), array)
        return Field(Layout(form, "", "", boxed), array.tolist())
    if library == TORCH and array.is_nested:
        return nested_field(array, boxed)
    dtype = arrays.dtype_name(array)
    return Field(Layout(DENSE, library, dtype, boxed, tuple(array.shape[1:])), array)


def nested_field(nested: Any, boxed: bool) -> Field:
    dtype = arrays.dtype_name(nested)
    if nested.layout != sys.modules[TORCH].jagged:
        return Field(Layout(STRIDED, TORCH, dtype, boxed), nested.unbind())
    # The shape does not tell: verl moves the ragged dimension by setting this attribute.
    ragged = nested._ragged_idx
    layout = Layout(JAGGED, TORCH, dtype, boxed, () if ragged == 1 else (ragged,))
    if nested.lengths() is not None:
        return Field(layout, nested.unbind())
    # Its own `unbind` runs in Python, and takes longer than all the rest.
    return Field(layout, nested.values().tensor_split(nested.offsets().tolist(), ragged - 1)[1:-1])


def _holds_values(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSTU"


def _are_alike(items: Sequence[Any]) -> bool:
    """Whether they are all arrays, of one library and dtype."""
    if not items or not (library := arrays.library_of(items[0])) or _holds_values(items[0]):
        return False
    dtype = items[0].dtype
    return all(arrays.library_of(item) == library and item.dtype == dtype for item in items)


def encode(name: str, field: Field) -> Column:
    try:
        parts = _parts(field)
    except TypeError as error:
        raise TypeError(f"Field {name!r}: {error}") from None
    return Column(name, field.layout.text(), field.shapes(), parts, sum(map(len, parts)))


def _parts(field: Field) -> list[Bytes]:
    if field.layout.form == DENSE:
        return [arrays.bytes_of(field.rows)]
    if field.layout.library:
        parts = [arrays.bytes_of(row) for row in field.rows]
        return [_table([len(part) for part in parts]), *parts]
    texts = [plain.dumps(row) for row in field.rows]
    return [_table([len(text) for text in texts]), np.frombuffer("".join(texts).encode(), np.uint8)]


def _table(sizes: list[int]) -> Bytes:
    table = np.zeros(aligned(8 * len(sizes) + 8) // 8, "<i8")
    table[: len(sizes) + 1] = np.cumsum([table.nbytes, *sizes])
    return table.view(np.uint8)
