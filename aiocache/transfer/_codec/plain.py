"""Plain values as JSON, so that nothing stored is ever unpickled.

JSON's own scalars and lists stand for themselves. Everything else is an object with one member,
whose name says what it is.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from aiocache.transfer._codec import arrays

_SCALARS = frozenset({type(None), bool, int, float, str})
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dumps(value: object) -> str:
    try:
        return to_json(_tagged(value))
    except RecursionError:
        raise ValueError("A value contains itself, or is nested too deeply.") from None


def loads(text: str) -> Any:
    return _decode(text)


def _tagged(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, np.generic):
        return {"scalar": _tagged(np.asarray(value))}
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return {"objects": [value.shape, _tagged(value.ravel().tolist())]}
    if library := arrays.library_of(value):
        raw = _text(arrays.bytes_of(value))
        return {"array": [library, arrays.dtype_name(value), value.shape, raw]}
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, bytes | bytearray):
        return {"bytes": _text(value)}
    for kind in (tuple, set, frozenset):
        if isinstance(value, kind):
            return {kind.__name__: [_tagged(item) for item in value]}
    if isinstance(value, int | float | str):
        return value
    raise TypeError(
        f"A {type(value).__name__} cannot be queued, because nothing is pickled. Use arrays,"
        " tensors, None, int, float, str and bytes, or lists, tuples, sets and dicts of them."
    )


def _text(raw: Any) -> str:
    return base64.b64encode(raw).decode()


def _array(parts: list[Any]) -> Any:
    library, dtype, shape, text = parts
    raw = np.frombuffer(bytearray(base64.b64decode(text)), np.uint8)
    return arrays.from_bytes(raw, library, dtype).reshape(shape)


_READERS: dict[str, Callable[[Any], Any]] = {
    "scalar": lambda array: array[()],
    "objects": lambda parts: np.fromiter(parts[1], object).reshape(parts[0]),
    "array": _array,
    "dict": dict,
    "bytes": base64.b64decode,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}


def _untagged(members: list[tuple[str, Any]]) -> Any:
    ((tag, content),) = members
    return _READERS[tag](content)


_decode = json.JSONDecoder(object_pairs_hook=_untagged).decode
