"""The client's operations: arguments checked, the back end asked, and the answer given shape."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from aiocache._sizes import format_size
from aiocache.errors import CorruptDataError, EvictedError
from aiocache.transfer._backend import Backend, Put, QueueFullError
from aiocache.transfer._codec import arrays, decode, encode, plain
from aiocache.transfer._ledger.ledger import Status
from aiocache.transfer._ledger.state import Custom, Rows
from aiocache.transfer._ledger.stock import MOST_ROWS
from aiocache.transfer._steps import Patience, Steps
from aiocache.transfer.metadata import BatchMeta

_INDEXES = 1 << 63


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise (ValueError if value is None else TypeError)(f"{what} must be a str, not {value!r}.")
    return str(value)


def field_names(fields: Iterable[str]) -> tuple[str, ...]:
    if isinstance(fields, str):
        raise TypeError(f"data_fields must be a list of names. Did you mean [{fields!r}]?")
    return tuple(dict.fromkeys(text(name, "A field's name") for name in fields))


def indexes(values: Iterable[Any], source: str) -> list[int]:
    rows = list(map(operator.index, values))
    if rows and not -_INDEXES <= min(rows) <= max(rows) < _INDEXES:
        raise ValueError(
            f"{source} has an index that does not fit in 64 bits, so it names no row. Use the"
            " indexes that the queue gave."
        )
    return rows


def rows_of(backend: Backend, meta: BatchMeta) -> Rows:
    if not isinstance(meta, BatchMeta):
        raise TypeError(f"metadata must be a BatchMeta, not a {type(meta).__name__}.")
    if meta._origins - {backend.settings.origin}:
        raise EvictedError(
            "This metadata is from another queue, or from an earlier one of the same name. Call"
            " get_meta() on this one."
        )
    pairs = zip(meta.partition_ids, indexes(meta.global_indexes, "This metadata"), strict=True)
    stretches = itertools.groupby(pairs, operator.itemgetter(0))
    return [(text(name, "partition_id"), [row for _, row in some]) for name, some in stretches]


def _custom_of(meta: BatchMeta) -> Custom:
    dumps = plain.dumps
    return [{dumps(key): dumps(value) for key, value in each.items()} for each in meta.custom_meta]


def put(
    backend: Backend,
    data: Any,
    meta: BatchMeta | None,
    partition: str | None,
    timeout: float | None,
) -> Steps[BatchMeta]:
    patience = Patience(timeout)
    fields, count = encode.fields_of(data)
    if not 0 < count < MOST_ROWS:
        raise ValueError(f"A put takes 1 to {MOST_ROWS - 1:,} rows, and this data has {count:,}.")
    rows = text(partition, "partition_id") if meta is None else _targets(backend, meta, count)
    custom = _custom_of(meta) if meta is not None and any(meta.custom_meta) else None
    job = Put(rows, count, custom, [encode.encode(name, field) for name, field in fields.items()])
    while (answer := backend.store(job))[0] is None:
        if not (wait := patience.wait(backend, answer[1])):
            size = format_size(sum(column.size for column in job.columns))
            raise QueueFullError(
                f"The queue had no room for {size} within {timeout:g} s, in memory or on disk. Rows"
                " stay until clear_samples() or clear_partition(), even once they are consumed."
            )
        yield wait
    if meta is None:
        meta = BatchMeta(range(answer[0], answer[0] + count), [str(rows)] * count)
    meta._origins = frozenset([backend.settings.origin])
    meta._describe(fields, True)
    return meta


def _targets(backend: Backend, meta: BatchMeta, count: int) -> Rows:
    rows = rows_of(backend, meta)
    if meta.size != count:
        raise ValueError(f"The data has {count} rows and the metadata has {meta.size}.")
    if len(set(meta.global_indexes)) != count:
        raise ValueError("The metadata names a row twice, so it would get two values.")
    return rows


def get_data(backend: Backend, meta: BatchMeta) -> Any:
    rows, fields = rows_of(backend, meta), list(meta.field_schema)
    if not rows:
        return {}
    before: Mapping[str, Any] | None = None
    while True:
        found, reader = backend.locate(rows, fields)
        try:
            return decode.assemble(found, meta.size, reader) if fields else {}
        except CorruptDataError:
            if found == before:
                raise
            before = found  # The rows may have just been cleared, or given new values.


def set_custom_meta(backend: Backend, meta: BatchMeta) -> None:
    backend.call("set_custom", rows_of(backend, meta), _custom_of(meta), False)


def clear_samples(backend: Backend, meta: BatchMeta) -> None:
    backend.call("clear_rows", rows_of(backend, meta))


def status_pair(status: Status | None) -> tuple[Any, Any]:
    if status is None:
        return None, None
    if status.torch:
        with contextlib.suppress(ImportError):
            torch = arrays.need(arrays.TORCH)
            return torch.from_numpy(status.rows.copy()), torch.from_numpy(status.values.copy())
    return status.rows.copy(), status.values.copy()
