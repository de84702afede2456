"""The operations on rows that have keys."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aiocache._formats import arrays
from aiocache.transfer import _operations, _schema
from aiocache.transfer._backend import Backend, Put
from aiocache.transfer._codec import encode
from aiocache.transfer._keyed_meta import KVBatchMeta, check_unique
from aiocache.transfer._ledger.terms import Keys
from aiocache.transfer._operations import TIMEOUT, field_names, from_custom, text, to_custom
from aiocache.transfer._steps import Steps
from aiocache.transfer.metadata import BatchMeta

Names = Iterable[str] | str
Tag = Mapping[str, Any]


def _as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _keys(keys: Names, partition: str) -> Keys:
    listed = [text(key, "A key") for key in _as_list(keys)]
    return Keys(text(partition, "partition_id"), listed)


def _some_keys(keys: Names, partition: str) -> Keys:
    if not (found := _keys(keys, partition)).keys:
        raise ValueError("keys is empty. Give at least one.")
    return found


def as_batch(row: Any) -> Any:
    """The fields of one row as a batch of one. A TensorDict is such a batch already."""
    if row is None or arrays.is_tensordict(row):
        return row
    if not isinstance(row, Mapping):
        raise ValueError(f"fields must be a dict or a TensorDict, not a {type(row).__name__}.")
    batch = {}
    for name, value in row.items():
        if (is_tensor := arrays.library_of(value) == arrays.TORCH) and value.is_nested:
            raise ValueError(
                f"Field {name!r} is a nested tensor, which stands for several rows. Use"
                " kv_batch_put()."
            )
        batch[name] = value[None] if is_tensor else [value]
    return batch


def put(
    backend: Backend,
    keys: Names,
    partition: str,
    data: Any,
    tags: Sequence[Tag] | None,
    parser: encode.Parser | None,
) -> Steps[KVBatchMeta]:
    """The keys, their fields and their tags appear together."""
    if data is None and tags is None:
        raise ValueError("There is nothing to put. Give fields, tags or both.")
    target = _some_keys(keys, partition)
    check_unique("key", target.keys)
    _operations.check_count(count := len(target.keys))
    fields, rows = ({}, count) if data is None else encode.fields_of(data, parser)
    if fields and rows != count:
        raise ValueError(f"There are {count} keys, and the fields have {rows} rows.")
    if tags is not None:
        _schema.check_length("tags", tags, count)
    custom = None if tags is None else to_custom(tags)
    if columns := [encode.encode(name, field) for name, field in fields.items()]:
        job = Put(target, count, custom, columns)
        stored, names = yield from _operations.store(backend, job, TIMEOUT)
    else:
        stored, names = backend.call("put", target, count, custom, {})[0]
    meta = KVBatchMeta(partition_id=target.partition, fields=sorted(names))
    meta.keys, meta.tags = target.keys, list(map(from_custom, stored))  # They need no copy.
    return meta


def get(backend: Backend, keys: Names, partition: str, fields: Names | None) -> Any:
    wanted = _some_keys(keys, partition)
    names = None if fields is None else field_names(_as_list(fields))
    return _operations.read(backend, len(wanted.keys), True, "locate_keys", wanted, names)


def get_by_meta(backend: Backend, meta: KVBatchMeta, fields: Names | None) -> Any:
    names = meta.fields if fields is None else _as_list(fields)
    if unknown := sorted({*(names or ())} - {*(meta.fields or ())}):
        raise ValueError(f"This KVBatchMeta lacks the fields {unknown}. It has {meta.fields}.")
    return get(backend, meta.keys, text(meta.partition_id, "partition_id"), names)


def tags_of(backend: Backend, partition: str | None) -> dict[str, dict[str, Any]]:
    only = None if partition is None else text(partition, "partition_id")
    return {
        name: {key: from_custom(tag) for key, tag in tags.items()}
        for name, tags in backend.call("tags", only)[0].items()
    }


def clear(backend: Backend, keys: Names, partition: str) -> None:
    backend.call("clear_keys", _keys(keys, partition))


def retrieve_meta(backend: Backend, keys: Names, partition: str, create: bool) -> BatchMeta:
    wanted = _some_keys(keys, partition)
    meta = _operations.meta_of(
        backend, wanted.partition, backend.call("retrieve", wanted, create)[0]
    )
    meta._keyed = True
    return meta


def retrieve_keys(backend: Backend, rows: Iterable[int] | int, partition: str) -> list[Any]:
    listed = _operations.indexes(rows if isinstance(rows, Iterable) else [rows], "global_indexes")
    keys: list[Any] = backend.call("keys_of", text(partition, "partition_id"), listed)[0]
    return keys
