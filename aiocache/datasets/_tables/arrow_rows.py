"""Arrow's batches as records, and its types as kinds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from aiocache._formats.compression import ALWAYS_ALLOWED, LARGEST_RATIO
from aiocache._sizes import MIB
from aiocache.datasets._tables import arrow_packing
from aiocache.datasets._tables.layout import LARGEST_ROW_GROUP, Kind, Records, too_large
from aiocache.errors import CacheError, FormatError

#: Rows are packed about so many bytes at a time, which stay in the processor's cache.
_AT_ONCE, _MOST_ROWS = MIB, 16_384

_KINDS = {
    "integers": pa.types.is_integer,
    "floats": pa.types.is_floating,
    "decimals": pa.types.is_decimal,
    "timestamps": pa.types.is_timestamp,
    "dates": pa.types.is_date,
    "times": pa.types.is_time,
    "durations": pa.types.is_duration,
    "strings": lambda type_: "string" in str(type_),
    "bytes": lambda type_: "binary" in str(type_),
}


def stored(type_: Any) -> Any:
    """What lies under an extension type or a dictionary."""
    if pa.types.is_dictionary(type_):
        return stored(type_.value_type)
    return stored(type_.storage_type) if isinstance(type_, pa.BaseExtensionType) else type_


def parts_of(type_: Any) -> list[Any]:
    return [type_.field(number) for number in range(type_.num_fields)]


def kinds_of(schema: Any, shown: str) -> dict[str, Kind]:
    """Types that give the same Python values are of one kind."""
    kinds = {field.name: _kind(field.type) for field in schema}
    if len(kinds) < len(schema):
        twice = next(name for name in kinds if schema.names.count(name) > 1)
        raise FormatError(f"it has two columns named {twice!r}. Rename one.", file=shown)
    return kinds


def _kind(type_: Any) -> Kind:
    if pa.types.is_null(type_ := stored(type_)):
        return None
    if pa.types.is_map(type_):
        return {"[]": {"key": _kind(type_.key_type), "value": _kind(type_.item_type)}}
    if hasattr(type_, "value_type"):
        return {"[]": _kind(type_.value_type)}
    if type_.num_fields:
        return {part.name: _kind(part.type) for part in parts_of(type_)}
    return next((name for name, test in _KINDS.items() if test(type_)), str(type_))


@contextlib.contextmanager
def explained(what: str, shown: str, offset: int | None = None) -> Iterator[None]:
    try:
        yield
    except CacheError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).split())[:300]
        message = f"{what} cannot be read ({cause}). Copy or write the file again."
        raise FormatError(message, file=shown, offset=offset) from None


def rows_at_once(rows: int, size: int) -> int:
    return max(1, min(_MOST_ROWS, _AT_ONCE * rows // max(1, size)))


def records(
    batches: Iterable[Any], names: list[str], packed: int, group: int, shown: str
) -> Iterator[Records]:
    """`packed` is the bytes that they came from."""
    size = 0
    for batch in batches:
        columns = [_plain(batch.column(name)) for name in names]
        step = rows_at_once(len(batch), sum(column.nbytes for column in columns))
        for start in range(0, len(batch), step):
            found = arrow_packing.packed([column.slice(start, step) for column in columns])
            if (size := size + found.size) > limit_for(packed):
                raise too_large(size, group, shown)
            yield found


def limit_for(packed: int) -> int:
    return max(ALWAYS_ALLOWED, min(LARGEST_RATIO * packed, LARGEST_ROW_GROUP))


def _plain(column: Any) -> Any:
    wanted = _plain_type(column.type)
    return column if wanted == column.type else column.cast(wanted, safe=False)


def _plain_type(type_: Any) -> Any:
    """Python's times end at microseconds. Given more, pyarrow asks for pandas."""

    def field(part: Any) -> Any:
        return part.with_type(_plain_type(part.type))

    if pa.types.is_struct(type_):
        return pa.struct(map(field, parts_of(type_)))
    if pa.types.is_list(type_):
        return pa.list_(field(type_.value_field))
    if pa.types.is_large_list(type_):
        return pa.large_list(field(type_.value_field))
    if getattr(type_, "unit", None) != "ns":
        return type_
    if pa.types.is_timestamp(type_):
        return pa.timestamp("us", type_.tz)
    return pa.time64("us") if pa.types.is_time(type_) else pa.duration("us")
