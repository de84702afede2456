"""Plain values as JSON, so that nothing stored is ever unpickled.

JSON's own scalars and lists stand for themselves. Everything else is an object with one member,
whose name says what it is. `dumps` gives bytes and arrays as base64.

`pack` gives the length of the JSON (8 bytes), the JSON, and then those bytes as they are, each run
on a multiple of 64. The JSON names a run by its distance from the first, and its length.
"""

from __future__ import annotations

import base64
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from aiocache._formats import arrays

_SCALARS = frozenset({type(None), bool, int, float, str})
_ALIGN = 64
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dumps(value: object) -> str:
    return _Tagger().text_of(value)


def loads(text: str) -> Any:
    return _from_text(text)


def pack(value: object) -> bytes:
    text = (packer := _Packer()).text_of(value).encode()
    padding = bytes(-(8 + len(text)) % _ALIGN)
    return b"".join([len(text).to_bytes(8, "little"), text, padding, *packer.runs])


def unpack(packed: bytes | memoryview, allocate: Callable[[int], arrays.Bytes]) -> Any:
    """Its arrays are copied into memory that `allocate` gives."""
    end = 8 + int.from_bytes(packed[:8], "little")
    runs = memoryview(packed)[end + -end % _ALIGN :]
    read = _reader(lambda run: runs[run[0] : run[0] + run[1]], allocate)
    return read(str(packed[8:end], "utf-8"))


class _Tagger:
    def text_of(self, value: object) -> str:
        try:
            return to_json(self._tagged(value))
        except RecursionError:
            raise ValueError("A value contains itself, or is nested too deeply.") from None

    def _raw(self, raw: Any) -> object:
        return base64.b64encode(raw).decode()

    def _tagged(self, value: Any) -> Any:
        tagged = self._tagged
        if type(value) in _SCALARS:
            return value
        if isinstance(value, list):
            return value if _SCALARS.issuperset(map(type, value)) else list(map(tagged, value))
        if isinstance(value, np.generic):
            return {"scalar": tagged(np.asarray(value))}
        if isinstance(value, np.ndarray) and value.dtype.kind == "O":
            return {"objects": [value.shape, tagged(value.ravel().tolist())]}
        if library := arrays.library_of(value):
            raw = self._raw(arrays.bytes_of(value))
            return {"array": [library, arrays.dtype_name(value), value.shape, raw]}
        if isinstance(value, Mapping):
            return {"dict": [[tagged(key), tagged(item)] for key, item in value.items()]}
        if isinstance(value, bytes | bytearray | memoryview):
            return {"bytes": self._raw(bytes(value))}
        for kind in (tuple, set, frozenset):
            if isinstance(value, kind):
                return {kind.__name__: list(map(tagged, value))}
        if isinstance(value, int | float | str):
            return value
        raise TypeError(
            f"A {type(value).__name__} cannot be stored, because nothing is pickled. Use arrays,"
            " tensors, None, int, float, str and bytes, or lists, tuples, sets and dicts of them."
        )


class _Packer(_Tagger):
    """It keeps named tuples, and refuses a kind of tensor that would lose its meaning."""

    def __init__(self) -> None:
        self.runs: list[Any] = []
        self._size = 0

    def _raw(self, raw: Any) -> object:
        start, padding = self._size, bytes(-len(raw) % _ALIGN)
        self.runs += raw, padding
        self._size += len(raw) + len(padding)
        return start, len(raw)

    def _tagged(self, value: Any) -> Any:
        if (kind := type(value)) in _SCALARS:
            return value
        if isinstance(value, tuple) and _named_tuple(kind.__module__, kind.__qualname__) is kind:
            return {"named": [kind.__module__, kind.__qualname__, super()._tagged(value)]}
        if arrays.library_of(value) == arrays.TORCH and not kind.__module__.startswith("torch."):
            if kind is not sys.modules[arrays.TORCH].Tensor:
                raise TypeError(
                    f"A {kind.__name__} would come back as a plain tensor. Give"
                    " as_subclass(torch.Tensor), and wrap it again afterwards."
                )
        return super()._tagged(value)


def _named_tuple(module: str, name: str) -> Any:
    """Only a class that the program has loaded, and none of whose code needs to run."""
    kind = getattr(sys.modules.get(module.replace("__mp_main__", "__main__")), name, None)
    is_named = isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")
    return kind if is_named else None


def _reader(
    bytes_of: Callable[[Any], Any], allocate: Callable[[int], arrays.Bytes]
) -> Callable[[str], Any]:
    def array(parts: list[Any]) -> Any:
        library, dtype, shape, raw = parts
        own = allocate(len(content := bytes_of(raw)))
        own.data[:] = content
        return arrays.from_bytes(own, library, dtype).reshape(shape)

    def untagged(members: list[tuple[str, Any]]) -> Any:
        ((tag, content),) = members
        if tag == "array":
            return array(content)
        return bytes(bytes_of(content)) if tag == "bytes" else _READERS[tag](content)

    return json.JSONDecoder(object_pairs_hook=untagged).decode


_READERS: dict[str, Callable[[Any], Any]] = {
    "scalar": lambda array: array[()],
    "objects": lambda parts: np.fromiter(parts[1], object).reshape(parts[0]),
    "named": lambda parts: tuple.__new__(_named_tuple(*parts[:2]) or tuple, parts[2]),
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_from_text = _reader(base64.b64decode, lambda size: np.empty(size, np.uint8))
