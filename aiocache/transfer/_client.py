"""The client: each method, and its awaited twin."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from aiocache._process.tasks import clean_up
from aiocache.errors import CacheError
from aiocache.transfer import _keyed, _operations
from aiocache.transfer._backend import Address, Backend
from aiocache.transfer._codec.encode import Parser
from aiocache.transfer._keyed import Names
from aiocache.transfer._member import member_of
from aiocache.transfer._operations import (
    TIMEOUT,
    FetchArguments,
    Fetched,
    field_names,
    status_pair,
    text,
)
from aiocache.transfer._steps import Steps, run, run_async
from aiocache.transfer.metadata import BatchMeta


class TransferQueueClient:
    """`get_client()` returns one. Threads may share it, and it pickles as its queue's address."""

    def __init__(self, address: Address, sampler: Any, polling_mode: bool) -> None:
        self._member = member_of(address)
        self._sampler = sampler
        self._polling_mode = polling_mode

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._member.address, self._sampler, self._polling_mode)

    def _backend(self, create: bool = False) -> Backend:
        return self._member.backend(self._sampler, self._polling_mode, create)

    def _ask(self, command: str, partition_id: str, *arguments: Any) -> Any:
        return self._backend().call(command, text(partition_id, "partition_id"), *arguments)[0]

    def _put(self, *arguments: Any) -> Steps[BatchMeta]:
        return (yield from _operations.put(self._backend(), *arguments))

    def _fetch(self, asked: FetchArguments) -> Steps[Fetched]:
        backend = self._backend()
        return (yield from _operations.fetch(backend, self._sampler, self._polling_mode, asked))

    def _settle(self, fetched: Fetched, keep: bool = False) -> None:
        if fetched[1] is not None:
            self._backend().call("settle", fetched[1], keep)

    def put(
        self,
        data: Any,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: Parser | None = None,
        *,
        timeout: float | None = TIMEOUT,
    ) -> BatchMeta:
        """Add rows to a partition, or fields to the rows of `metadata`, which is then returned."""
        return run(self._put(data, metadata, partition_id, data_parser, timeout))

    async def async_put(
        self,
        data: Any,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: Parser | None = None,
        *,
        timeout: float | None = TIMEOUT,
    ) -> BatchMeta:
        return await run_async(self._put(data, metadata, partition_id, data_parser, timeout))

    def get_meta(
        self,
        data_fields: Iterable[str],
        batch_size: int,
        partition_id: str,
        mode: str = "fetch",
        task_name: str | None = None,
        sampling_config: Mapping[str, Any] | None = None,
        timeout: float | None = TIMEOUT,
    ) -> BatchMeta:
        """Consume rows that have all of `data_fields` and that this task has not had."""
        asked = FetchArguments(
            data_fields, batch_size, partition_id, mode, task_name, sampling_config, timeout
        )
        return run(self._fetch(asked))[0]

    async def async_get_meta(
        self,
        data_fields: Iterable[str],
        batch_size: int,
        partition_id: str,
        mode: str = "fetch",
        task_name: str | None = None,
        sampling_config: Mapping[str, Any] | None = None,
        timeout: float | None = TIMEOUT,
    ) -> BatchMeta:
        asked = FetchArguments(
            data_fields, batch_size, partition_id, mode, task_name, sampling_config, timeout
        )
        return (await run_async(self._fetch(asked), self._settle))[0]

    @contextlib.contextmanager
    def lease(
        self,
        data_fields: Iterable[str],
        batch_size: int,
        partition_id: str,
        task_name: str,
        sampling_config: Mapping[str, Any] | None = None,
        timeout: float | None = TIMEOUT,
    ) -> Iterator[BatchMeta]:
        """`get_meta`, but the rows go back to the task if the block raises or the process dies."""
        asked = _leasing(data_fields, batch_size, partition_id, task_name, sampling_config, timeout)
        fetched = run(self._fetch(asked))
        try:
            yield fetched[0]
        except BaseException:
            with contextlib.suppress(CacheError):
                self._settle(fetched)
            raise
        self._settle(fetched, True)

    @contextlib.asynccontextmanager
    async def async_lease(
        self,
        data_fields: Iterable[str],
        batch_size: int,
        partition_id: str,
        task_name: str,
        sampling_config: Mapping[str, Any] | None = None,
        timeout: float | None = TIMEOUT,
    ) -> AsyncIterator[BatchMeta]:
        asked = _leasing(data_fields, batch_size, partition_id, task_name, sampling_config, timeout)
        fetched = await run_async(self._fetch(asked), self._settle)
        try:
            yield fetched[0]
        except BaseException:
            with contextlib.suppress(CacheError):
                await clean_up(self._settle, fetched)
            raise
        await clean_up(self._settle, fetched, True)

    def get_data(self, metadata: BatchMeta) -> Any:
        """The rows and fields of `metadata`, in its order. The result is the caller's to change."""
        return _operations.get_data(self._backend(), metadata)

    async def async_get_data(self, metadata: BatchMeta) -> Any:
        return await asyncio.to_thread(self.get_data, metadata)

    def set_custom_meta(self, metadata: BatchMeta) -> None:
        """Replace what is stored of these rows' `custom_meta`."""
        _operations.set_custom_meta(self._backend(), metadata)

    async def async_set_custom_meta(self, metadata: BatchMeta) -> None:
        await asyncio.to_thread(self.set_custom_meta, metadata)

    def clear_samples(self, metadata: BatchMeta) -> None:
        """Remove these rows with all their fields. Those that have gone already are passed over."""
        _operations.clear_samples(self._backend(), metadata)

    async def async_clear_samples(self, metadata: BatchMeta) -> None:
        await asyncio.to_thread(self.clear_samples, metadata)

    def clear_partition(self, partition_id: str) -> None:
        self._ask("clear_partition", partition_id)
        if hasattr(self._sampler, "clear_cache"):
            self._sampler.clear_cache(partition_id)

    async def async_clear_partition(self, partition_id: str) -> None:
        await asyncio.to_thread(self.clear_partition, partition_id)

    def reset_consumption(self, partition_id: str, task_name: str | None = None) -> bool:
        """Let one task, or every task, have the partition's rows again."""
        task = None if task_name is None else text(task_name, "task_name")
        return bool(self._ask("reset", partition_id, task))

    async def async_reset_consumption(
        self, partition_id: str, task_name: str | None = None
    ) -> bool:
        return await asyncio.to_thread(self.reset_consumption, partition_id, task_name)

    def get_partition_list(self) -> list[str]:
        return list(self._backend().call("names")[0])

    async def async_get_partition_list(self) -> list[str]:
        return await asyncio.to_thread(self.get_partition_list)

    def get_production_status(
        self, data_fields: Iterable[str], partition_id: str
    ) -> tuple[Any, Any]:
        """The partition's indexes, and a matrix with a 1 where a row has a field."""
        return status_pair(self._ask("production", partition_id, field_names(data_fields)))

    async def async_get_production_status(
        self, data_fields: Iterable[str], partition_id: str
    ) -> tuple[Any, Any]:
        return await asyncio.to_thread(self.get_production_status, data_fields, partition_id)

    def get_consumption_status(self, task_name: str, partition_id: str) -> tuple[Any, Any]:
        """The partition's indexes, and a 1 for each that the task has consumed."""
        return status_pair(self._ask("consumption", partition_id, text(task_name, "task_name")))

    async def async_get_consumption_status(
        self, task_name: str, partition_id: str
    ) -> tuple[Any, Any]:
        return await asyncio.to_thread(self.get_consumption_status, task_name, partition_id)

    def check_production_status(self, data_fields: Iterable[str], partition_id: str) -> bool:
        """Whether the partition has rows, and each has all these fields."""
        return bool(self._ask("is_produced", partition_id, field_names(data_fields)))

    async def async_check_production_status(
        self, data_fields: Iterable[str], partition_id: str
    ) -> bool:
        return await asyncio.to_thread(self.check_production_status, data_fields, partition_id)

    def check_consumption_status(self, task_name: str, partition_id: str) -> bool:
        """Whether the partition has rows, and the task has consumed them all."""
        return bool(self._ask("is_consumed", partition_id, text(task_name, "task_name")))

    async def async_check_consumption_status(self, task_name: str, partition_id: str) -> bool:
        return await asyncio.to_thread(self.check_consumption_status, task_name, partition_id)

    def kv_retrieve_meta(self, keys: Names, partition_id: str, create: bool = False) -> BatchMeta:
        """The keys' rows, with the fields that they all have. Keys that are not there are left
        out, or with `create` get new rows."""
        return _keyed.retrieve_meta(self._backend(), keys, partition_id, create)

    async def async_kv_retrieve_meta(
        self, keys: Names, partition_id: str, create: bool = False
    ) -> BatchMeta:
        return await asyncio.to_thread(self.kv_retrieve_meta, keys, partition_id, create)

    def kv_retrieve_keys(self, global_indexes: Iterable[int] | int, partition_id: str) -> list[Any]:
        """Each row's key, or None if it has none or is gone."""
        return _keyed.retrieve_keys(self._backend(), global_indexes, partition_id)

    async def async_kv_retrieve_keys(
        self, global_indexes: Iterable[int] | int, partition_id: str
    ) -> list[Any]:
        return await asyncio.to_thread(self.kv_retrieve_keys, global_indexes, partition_id)

    def kv_list(self, partition_id: str | None = None) -> dict[str, dict[str, Any]]:
        return _keyed.tags_of(self._backend(), partition_id)

    async def async_kv_list(self, partition_id: str | None = None) -> dict[str, dict[str, Any]]:
        return await asyncio.to_thread(self.kv_list, partition_id)

    def close(self) -> None:
        """Leave this queue, with all this process's clients of it. Other processes go on."""
        self._member.close()


def _leasing(
    fields: Iterable[str],
    size: int,
    partition: str,
    task: str,
    config: Mapping[str, Any] | None,
    timeout: float | None,
) -> FetchArguments:
    return FetchArguments(fields, size, partition, "fetch", task, config, timeout, lease=True)
