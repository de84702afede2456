"""The client: each method, and its awaited twin."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import threading
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from aiocache._process import fork
from aiocache._process.tasks import clean_up
from aiocache.errors import CacheError
from aiocache.transfer import _backend, _operations, _samplers
from aiocache.transfer._backend import RAY, Address, Backend
from aiocache.transfer._ledger.ledger import Settings
from aiocache.transfer._local.backend import LocalBackend
from aiocache.transfer._operations import FetchArguments, Fetched, field_names, status_pair, text
from aiocache.transfer._steps import Steps, run, run_async
from aiocache.transfer.metadata import BatchMeta

#: Seconds that `get_meta` waits for rows, and `put` for room.
TIMEOUT = 60.0
_members: dict[Address, Member] = {}


class TransferQueueClient:
    """`get_client()` returns one. Threads may share it, and it pickles as its queue's address."""

    def __init__(self, address: Address, sampler: Any, polling_mode: bool) -> None:
        self._member = _member_of(address)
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
        *,
        timeout: float | None = TIMEOUT,
    ) -> BatchMeta:
        """Add rows to a partition, or fields to the rows of `metadata`, which is then returned."""
        return run(self._put(data, metadata, partition_id, timeout))

    async def async_put(
        self,
        data: Any,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        *,
        timeout: float | None = TIMEOUT,
    ) -> BatchMeta:
        return await run_async(self._put(data, metadata, partition_id, timeout))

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


def _leasing(
    fields: Iterable[str],
    size: int,
    partition: str,
    task: str,
    config: Mapping[str, Any] | None,
    timeout: float | None,
) -> FetchArguments:
    return FetchArguments(fields, size, partition, "fetch", task, config, timeout, lease=True)


class Member:
    """A process's membership of a queue, which its clients share. It joins when first used, and
    again after a fork."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._backend: Backend | None = None
        self._lock = fork.per_process(threading.Lock)
        self._closed = False

    def backend(self, sampler: Any, polling_mode: bool, create: bool = False) -> Backend:
        """The arguments count only if there is no such queue yet. An unnamed one is then made
        only with `create`: whoever was handed its address expects its rows."""
        if (backend := self._backend) is not None:
            return backend
        with self._lock():
            if self._closed:
                raise _backend.closed()
            if self._backend is None:
                fork.own(self)
                chosen = _samplers.SequentialSampler() if sampler is None else sampler
                settings = Settings(secrets.randbits(63), _samplers.describe(chosen), polling_mode)
                self._backend = _open(self.address, settings, create or self.address.named)
                if self.address.backend == RAY:
                    fork.at_exit(leave_all)  # Before Ray's own hook shuts Ray down.
            return self._backend

    def close(self) -> None:
        with self._lock():
            backend, self._backend, self._closed = self._backend, None, True
        fork.release(self)
        if backend is not None:
            backend.close()

    def close_at_exit(self, *, hurry: bool) -> None:
        self.close()

    def disown(self) -> None:
        if self.address.backend == RAY:
            fork.abandon(self._backend)  # Its finalizers would speak for the parent.
            self._closed = True
        self._backend = None


def _open(address: Address, settings: Settings, create: bool) -> Backend:
    if address.backend == RAY:
        from aiocache.transfer._ray.backend import RayBackend

        return RayBackend(address, settings, create)
    return LocalBackend(address, settings, create)


def _member_of(address: Address) -> Member:
    return _members.setdefault(address, Member(address))


def leave_all() -> None:
    while _members:
        _members.popitem()[1].close()
