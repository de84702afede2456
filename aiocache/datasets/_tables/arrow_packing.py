"""Arrow's columns as MessagePack, which each worker can decode a row at a time.

Numbers, strings, bytes, structs of them and lists of numbers are packed in bulk: MessagePack has a
form of fixed width for each number and each length, so numpy makes those and Arrow joins them to
the data. That takes no Python object for a value, and leaves the GIL to the reader.
"""

from __future__ import annotations

import datetime
import decimal
import functools
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiocache.datasets._tables.layout import Records, Row
from aiocache.errors import FormatError

#: A column with fewer bytes than this is quicker to pack value by value.
_LEAST_IN_BULK = 2048
_BYTES = pa.large_binary()
_NIL = pa.scalar(b"\xc0", _BYTES)
_NUMBERS = {"u1": 0xCC, "u2": 0xCD, "u4": 0xCE, "u8": 0xCF, "f4": 0xCA, "f8": 0xCB}
_NUMBERS |= {"i1": 0xD0, "i2": 0xD1, "i4": 0xD2, "i8": 0xD3}
_SIZED = {pa.string(): 0xDB, pa.large_string(): 0xDB, pa.binary(): 0xC6, _BYTES: 0xC6}
_ARRAY = 0xDD


def packed(columns: list[Any]) -> Records:
    """Each row as an array of its values."""
    start = msgpack.Packer(buf_size=16).pack_array_header(len(columns))
    joined = _joined([_constant(start), *(part for each in columns for part in _parts(each))])
    _, ends, data = joined.buffers()
    return Records(memoryview(data), np.frombuffer(ends, np.int64, len(joined) + 1))


def decoder(names: list[str]) -> Callable[[bytes], Row]:
    unpack = msgpack.unpackb
    return lambda record: dict(zip(names, unpack(record, ext_hook=_restored), strict=False))


def _parts(column: Any) -> list[Any]:
    """Arrays and scalars of bytes that, side by side, give each value."""
    if column.nbytes < _LEAST_IN_BULK or (parts := _in_bulk(column)) is None:
        pack = msgpack.Packer(default=_extension, strict_types=True).pack
        return [pa.array(map(pack, column.to_pylist()), _BYTES, size=len(column))]
    return [_joined(parts).fill_null(_NIL)] if column.null_count else parts


def _in_bulk(column: Any) -> list[Any] | None:
    """Where the column is null, so is one of them."""
    type_ = column.type
    if _is_number(type_):
        return [_numbers(_zero_filled(column), np.arange(len(column) + 1), column)]
    if type_ in _SIZED:
        column.validate(full=True)
        return [_lengths(_SIZED[type_], pc.binary_length(column)), column.cast(_BYTES)]
    if pa.types.is_struct(type_):
        parts = [_constant(msgpack.Packer(buf_size=16).pack_map_header(type_.num_fields))]
        if column.null_count or not type_.num_fields:
            parts = [pc.if_else(column.is_valid(), parts[0], None)]
        for number, child in enumerate(column.flatten()):
            parts += _constant(msgpack.packb(type_.field(number).name, buf_size=64)), *_parts(child)
        return parts
    is_list = pa.types.is_list(type_) or pa.types.is_large_list(type_)
    if (is_list or pa.types.is_fixed_size_list(type_)) and _is_number(type_.value_type):
        column.validate(full=True)
        if not (values := column.flatten()).null_count:
            lengths = pc.list_value_length(column)
            ends = np.concatenate([[0], _zero_filled(lengths).to_numpy().cumsum()])
            return [_lengths(_ARRAY, lengths), _numbers(values, ends, column)]
    return None


def _is_number(type_: Any) -> bool:
    return bool(pa.types.is_integer(type_) or type_ in (pa.float32(), pa.float64()))


def _numbers(values: Any, ends: np.ndarray, like: Any) -> Any:
    found = values.to_numpy()
    if found.dtype.kind != "f" and len(found):
        low, high = int(found.min()), int(found.max())
        found = found.astype(np.min_scalar_type(min(low, -high - 1) if low < 0 else high))
    return _marked(_NUMBERS[found.dtype.str[1:]], found, ends, like)


def _zero_filled(numbers: Any) -> Any:
    return numbers.fill_null(0) if numbers.null_count else numbers


def _lengths(mark: int, lengths: Any) -> Any:
    found = _zero_filled(lengths).to_numpy().astype(np.uint32)
    return _marked(mark, found, np.arange(len(found) + 1), lengths)


def _marked(mark: int, numbers: np.ndarray, ends: np.ndarray, like: Any) -> Any:
    """Each number after its mark, cut into runs at `ends`. It is null where `like` is."""
    out = np.empty(len(numbers), [("mark", "u1"), ("number", numbers.dtype.newbyteorder(">"))])
    out["mark"], out["number"] = mark, numbers
    buffers = pa.py_buffer(ends.astype(np.int64) * out.itemsize), pa.py_buffer(out.view(np.uint8))
    found = pa.Array.from_buffers(_BYTES, len(ends) - 1, [None, *buffers])
    return pc.if_else(like.is_valid(), found, None) if like.null_count else found


@functools.lru_cache(1024)
def _constant(data: bytes) -> Any:
    return pa.scalar(data, _BYTES)


def _joined(parts: list[Any]) -> Any:
    return pc.binary_join_element_wise(*parts, _constant(b""))


def _datetime(text: str, zone: str | None) -> datetime.datetime:
    moment = datetime.datetime.fromisoformat(text)
    return moment if zone is None else moment.astimezone(zoneinfo.ZoneInfo(zone))


#: The types that MessagePack lacks, each with a way to plain values and the way back. A type's
#: place here is its code in a record.
_EXTENSIONS: list[tuple[type, Callable[[Any], list[Any]], Callable[..., Any]]] = [
    (tuple, list, lambda *items: items),
    (datetime.datetime, lambda at: [at.isoformat(), getattr(at.tzinfo, "key", None)], _datetime),
    (datetime.date, lambda day: [day.toordinal()], datetime.date.fromordinal),
    (datetime.time, lambda time: [time.isoformat()], datetime.time.fromisoformat),
    (datetime.timedelta, lambda d: [d.days, d.seconds, d.microseconds], datetime.timedelta),
    (decimal.Decimal, lambda number: [str(number)], decimal.Decimal),
    (uuid.UUID, lambda name: [name.hex], uuid.UUID),
]


def _extension(value: Any) -> Any:
    for code, (kind, parts, _) in enumerate(_EXTENSIONS):
        if isinstance(value, kind):
            packed = msgpack.packb(parts(value), default=_extension, strict_types=True, buf_size=64)
            return msgpack.ExtType(code, packed)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise FormatError(
        f"A column holds values of type {type(value).__name__}, which are not supported. Leave it"
        " out with columns=."
    )


def _restored(code: int, data: bytes) -> Any:
    return _EXTENSIONS[code][2](*msgpack.unpackb(data, ext_hook=_restored))
