"""The key-value calls, on this process's queue."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from aiocache.transfer import _keyed
from aiocache.transfer._codec.encode import Parser
from aiocache.transfer._joining import get_client
from aiocache.transfer._keyed import Names, Tag
from aiocache.transfer._keyed_meta import KVBatchMeta
from aiocache.transfer._operations import text
from aiocache.transfer._steps import Steps, run, run_async


def _put_many(keys: Names, *arguments: Any) -> Steps[KVBatchMeta]:
    return (yield from _keyed.put(get_client()._backend(), keys, *arguments))


def _put_one(
    key: str, partition: str, fields: Any, tag: Tag | None, parser: Parser | None
) -> Steps[KVBatchMeta]:
    tags = None if tag is None else [tag]
    return _put_many([text(key, "A key")], partition, _keyed.as_batch(fields), tags, parser)


def kv_put(
    key: str,
    partition_id: str,
    fields: Any = None,
    tag: Tag | None = None,
    data_parser: Parser | None = None,
) -> KVBatchMeta:
    """Set fields of one row, and merge `tag` into its tag. A key that is new gets a new row."""
    return run(_put_one(key, partition_id, fields, tag, data_parser))


async def async_kv_put(
    key: str,
    partition_id: str,
    fields: Any = None,
    tag: Tag | None = None,
    data_parser: Parser | None = None,
) -> KVBatchMeta:
    return await run_async(_put_one(key, partition_id, fields, tag, data_parser))


def kv_batch_put(
    keys: Names,
    partition_id: str,
    fields: Any = None,
    tags: Sequence[Tag] | None = None,
    data_parser: Parser | None = None,
) -> KVBatchMeta:
    """`kv_put` for many keys at once. `fields` has a row for each."""
    return run(_put_many(keys, partition_id, fields, tags, data_parser))


async def async_kv_batch_put(
    keys: Names,
    partition_id: str,
    fields: Any = None,
    tags: Sequence[Tag] | None = None,
    data_parser: Parser | None = None,
) -> KVBatchMeta:
    return await run_async(_put_many(keys, partition_id, fields, tags, data_parser))


def kv_batch_get(keys: Names, partition_id: str, select_fields: Names | None = None) -> Any:
    """A TensorDict of the fields that all these keys have. A missing key is a `ValueError`."""
    return _keyed.get(get_client()._backend(), keys, partition_id, select_fields)


async def async_kv_batch_get(
    keys: Names, partition_id: str, select_fields: Names | None = None
) -> Any:
    return await asyncio.to_thread(kv_batch_get, keys, partition_id, select_fields)


def kv_batch_get_by_meta(meta: KVBatchMeta, select_fields: Names | None = None) -> Any:
    """`kv_batch_get` for the keys and fields of `meta`."""
    return _keyed.get_by_meta(get_client()._backend(), meta, select_fields)


async def async_kv_batch_get_by_meta(meta: KVBatchMeta, select_fields: Names | None = None) -> Any:
    return await asyncio.to_thread(kv_batch_get_by_meta, meta, select_fields)


def kv_list(partition_id: str | None = None) -> dict[str, dict[str, Any]]:
    """`{partition: {key: tag}}`, for one partition or all."""
    return get_client().kv_list(partition_id)


async def async_kv_list(partition_id: str | None = None) -> dict[str, dict[str, Any]]:
    return await asyncio.to_thread(kv_list, partition_id)


def kv_clear(keys: Names, partition_id: str) -> None:
    """Remove these keys and their rows. Those that are not there are passed over."""
    _keyed.clear(get_client()._backend(), keys, partition_id)


async def async_kv_clear(keys: Names, partition_id: str) -> None:
    await asyncio.to_thread(kv_clear, keys, partition_id)
