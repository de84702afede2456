"""The entries of a `BatchMeta`'s `field_schema`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from aiocache._formats import arrays
from aiocache.transfer._codec.layout import Layout

Entry = dict[str, Any]
SHAPES = "per_sample_shapes"


def entry_for(layout: Layout, shapes: Iterable[Sequence[int] | None] | None) -> Entry:
    if not layout.library:
        return {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": True}
    try:
        dtype = arrays.dtype_of(layout.library, layout.dtype)
    except ImportError:
        dtype = layout.dtype  # A stage that only passes metadata on needs no torch.
    entry = {"dtype": dtype, "shape": layout.shape, "is_nested": False, "is_non_tensor": False}
    if shapes is not None:
        listed = [None if shape is None else tuple(shape) for shape in shapes]
        entry |= {"shape": None, "is_nested": True, SHAPES: listed}
    return entry


def copied(name: str, entry: Mapping[str, Any], size: int) -> Entry:
    result = {key: list(item) if isinstance(item, list) else item for key, item in entry.items()}
    if (shapes := entry.get(SHAPES)) is not None:
        check_length(f"{SHAPES} of field {name!r}", shapes, size)
        result[SHAPES] = list(shapes)
    return result


def check_length(what: str, items: Any, size: int) -> None:
    if len(items) != size:
        raise ValueError(f"Length mismatch: {what} has {len(items)} items for {size} samples.")


def selected(entry: Entry, positions: Sequence[int]) -> Entry:
    shapes = entry.get(SHAPES)
    return entry if shapes is None else {**entry, SHAPES: [shapes[n] for n in positions]}


def shapes_of(entry: Entry, size: int) -> list[Any]:
    shapes = entry.get(SHAPES)
    return [entry.get("shape")] * size if shapes is None else list(shapes)


def check_alike(name: str, entries: list[Entry], any_shape: bool) -> None:
    if len({str(entry.get("dtype")) for entry in entries}) > 1:
        raise _differs(name, "dtype", entries)
    if not any_shape and not any(map(_is_ragged, entries)) and len(_shapes(entries)) > 1:
        raise _differs(name, "shape", entries)


def joined(entries: list[Entry], sizes: list[int]) -> Entry:
    """The field's entry for batches of these sizes, one after another."""
    differ = len(_shapes(entries) - {None}) > 1
    if not differ and not any(map(_is_ragged, entries)):
        return entries[0]
    nested = differ or any(entry.get("is_nested") for entry in entries)
    listed = [shape for some in map(shapes_of, entries, sizes) for shape in some]
    return {**entries[0], "shape": None, "is_nested": nested, SHAPES: listed}


def _is_ragged(entry: Entry) -> bool:
    return bool(entry.get("is_nested")) or entry.get(SHAPES) is not None


def _shapes(entries: list[Entry]) -> set[tuple[int, ...] | None]:
    return {None if (shape := entry.get("shape")) is None else tuple(shape) for entry in entries}


def joined_info(infos: Iterable[Mapping[str, Any] | None]) -> dict[str, Any]:
    """The `extra_info` of several batches."""
    whole: dict[str, Any] = {}
    for info in infos:
        for key, value in (info or {}).items():
            if not same(whole.setdefault(key, value), value):
                raise ValueError(f"The batches have conflicting extra_info under {key!r}.")
    return whole


def _differs(name: str, key: str, entries: list[Entry]) -> ValueError:
    found = " and ".join(dict.fromkeys(str(entry.get(key)) for entry in entries))
    return ValueError(f"The batches cannot be joined: field {name!r} has {key} {found}.")


def same(one: Any, other: Any) -> bool:
    """Equality that also answers for arrays, and for containers of them."""
    if one is other:
        return True
    if (library := arrays.library_of(one)) != arrays.library_of(other):
        return False
    if library:
        return bool(np.array_equal(one, other) if library == arrays.NUMPY else one.equal(other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return set(one) == set(other) and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and type(one) is type(other):
        return len(one) == len(other) and all(map(same, one, other))
    return bool(one == other)
