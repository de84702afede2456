"""numpy arrays and torch tensors as bytes and back. torch is imported only for its own data."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

NUMPY, TORCH = "numpy", "torch"

Bytes = NDArray[np.uint8]


def library_of(value: object) -> str:
    """Empty for what is no array."""
    if isinstance(value, np.ndarray):
        return NUMPY
    return TORCH if isinstance(value, getattr(sys.modules.get(TORCH), "Tensor", ())) else ""


def is_tensordict(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("tensordict"), "TensorDictBase", ()))


def need(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"These values were stored with {package}, which this process cannot import. Install"
            " it, or store a dict of numpy arrays."
        ) from error


def dtype_name(array: Any) -> str:
    """The same for both libraries where they have the same type."""
    return _name_of(array.dtype)


@functools.lru_cache(256)
def _name_of(dtype: Any) -> str:
    if not isinstance(dtype, np.dtype):
        return str(dtype).removeprefix("torch.")
    if dtype.kind not in "biufcmMSU":
        raise TypeError(f"An array of {dtype} cannot be stored. Store each field as its own array.")
    return str(dtype)


@functools.lru_cache(256)
def dtype_of(library: str, name: str) -> Any:
    if library == NUMPY:
        return np.dtype(name)
    torch = need(TORCH)
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise TypeError(f"This version of torch has no dtype {name}. Use the producer's version.")
    return dtype


def bytes_of(array: Any) -> Bytes:
    """Its elements in order. Nothing is copied if they lie so in main memory."""
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):  # An import.
            raise TypeError("A masked array cannot be stored. Store data and mask as two arrays.")
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    torch = sys.modules[TORCH]
    if array.layout != torch.strided or array.is_quantized or array.is_nested:
        raise TypeError(
            "A sparse or quantized tensor, or a nested one inside another value, cannot be stored."
            " Use to_dense(), dequantize() or unbind()."
        )
    flat = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element or none counts as contiguous whatever its stride.
    raw: Bytes = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    return raw


def from_bytes(raw: Bytes, library: str, name: str) -> Any:
    """A flat array over `raw`, which must be writable."""
    dtype = dtype_of(library, name)
    if library == NUMPY:
        return raw.view(dtype)
    torch = sys.modules[TORCH]
    return torch.from_numpy(raw).view(dtype) if len(raw) else torch.empty(0, dtype=dtype)
