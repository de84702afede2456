"""A queue as an iterable dataset. This module imports torch, if there is one."""

from __future__ import annotations

import collections
import operator
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from aiocache.transfer import _joining, _operations
from aiocache.transfer._backend import RAY
from aiocache.transfer._operations import FetchArguments, field_names, text
from aiocache.transfer._steps import Deadline, run
from aiocache.transfer.metadata import BatchMeta

try:
    import torch
    from torch.utils.data import IterableDataset, get_worker_info
except ImportError:
    torch, IterableDataset, get_worker_info = None, object, lambda: None

_LONGEST_NAME = 4088


class StreamingDataset(IterableDataset):  # type: ignore[misc]
    """Yields `(data, meta)` micro-batches. Give it to a DataLoader with `batch_size=None`.

    It waits for rows for ever, or for `timeout` seconds at a time. With
    `should_check_consumption_status` it ends once the task has consumed the whole partition.
    """

    def __init__(
        self,
        config: Any,
        batch_size: int,
        micro_batch_size: int,
        data_fields: Iterable[str],
        partition_id: str,
        task_name: str,
        dp_rank: int,
        should_check_consumption_status: bool = False,
        *,
        timeout: float | None = None,
    ) -> None:
        self.batch_size, self.micro_batch_size = map(operator.index, (batch_size, micro_batch_size))
        if not 1 <= micro_batch_size <= batch_size:
            raise ValueError(f"micro_batch_size={micro_batch_size} must be from 1 to batch_size.")
        self.data_fields = list(field_names(data_fields))
        if not self.data_fields:
            raise ValueError("data_fields must name at least one field.")
        if operator.index(dp_rank) < 0:
            raise ValueError(f"dp_rank={dp_rank} must be 0 or more.")
        self.task_name, self.dp_rank = text(task_name, "task_name"), dp_rank
        self._ends, self._timeout = should_check_consumption_status, timeout
        self._client = _joining.client_from(config)
        self._step = _Step(partition_id)
        # Of the step that was last seen: batches fetched, and micro-batches not yet yielded.
        self._seen, self._fetched = 0, 0
        self._pending: collections.deque[BatchMeta] = collections.deque()

    @property
    def partition_id(self) -> str:
        return self._step.read()[1]

    def step(self, partition_id: str) -> None:
        """Move on to another partition, in persistent workers too, and count batches from 0."""
        self._step.advance(partition_id)

    def __iter__(self) -> Iterator[tuple[Any, BatchMeta]]:
        if not (worker := get_worker_info()):
            return self._stream(None)
        # A DataLoader reads its workers in turn, so one that waits would hold up the batches that
        # the others have taken, and with them a producer that waits for those to be trained on.
        return self._stream(self._step.read()[0]) if self._ends or not worker.id else iter(())

    def _stream(self, only_step: int | None) -> Iterator[tuple[Any, BatchMeta]]:
        """A worker keeps to one step: the answers to requests left from it are thrown away."""
        if get_worker_info() and self._client._member.address.backend == RAY:
            raise ValueError("A DataLoader's workers cannot reach Ray. Use num_workers=0.")
        while self._await_rows(only_step):
            data = self._client.get_data(self._pending[0])
            yield data, self._pending.popleft()

    def _await_rows(self, only_step: int | None) -> bool:
        deadline, parent, backend = Deadline(self._timeout), os.getppid(), self._client._backend()
        while True:
            step, partition = self._step.read()
            if only_step not in (None, step):
                return False
            if step != self._seen:
                self._seen, self._fetched = step, 0
                self._pending.clear()
            if self._pending:
                return True
            # Asked first, as another process of this rank may take the last batch at any moment.
            over, version = backend.call("is_consumed", partition, self.task_name, True)
            if self._fetch(partition):
                return True
            if (over and self._ends) or (get_worker_info() and os.getppid() != parent):
                return False
            if not (wait := deadline.wait(backend, version)):
                raise TimeoutError(
                    f"After {self._timeout:g} s, partition {partition!r} still has no batch of"
                    f" {self.batch_size} rows with {self.data_fields} for task {self.task_name!r}."
                )
            backend.wait(wait.version, wait.seconds)

    def _fetch(self, partition: str) -> bool:
        worker = get_worker_info() if self._ends else None
        number = self._fetched * worker.num_workers + worker.id if worker else self._fetched
        config = {"dp_rank": self.dp_rank, "batch_index": number}
        config |= {"task_name": self.task_name, "partition_id": partition}
        asked = FetchArguments(
            self.data_fields, self.batch_size, partition, "fetch", self.task_name, config, 0
        )
        client, size = self._client, self.micro_batch_size
        meta = run(_operations.fetch(client._backend(), client._sampler, True, asked))[0]
        self._pending.extend(meta[at : at + size] for at in range(0, meta.size, size))
        self._fetched += bool(meta)
        return bool(meta)


class _Step:
    """A count and a partition's name, in memory that torch shares with a DataLoader's workers.
    The count is odd while the name changes."""

    def __init__(self, partition: str) -> None:
        memory: Any = np.zeros(8 + _LONGEST_NAME, np.uint8)
        self._memory = memory if torch is None else torch.from_numpy(memory).share_memory_()
        self.advance(partition)

    def _parts(self) -> tuple[Any, Any]:
        raw = self._memory if torch is None else self._memory.numpy()
        return raw[:8].view(np.uint32), raw[8:]

    def advance(self, partition: str) -> None:
        name = text(partition, "partition_id").encode("utf-8", "surrogatepass")
        if len(name) > _LONGEST_NAME:
            raise ValueError(f"partition_id may be at most {_LONGEST_NAME} bytes long here.")
        words, raw = self._parts()
        words[0] |= 1
        raw[: len(name)], words[1] = np.frombuffer(name, np.uint8), len(name)
        words[0] += 1

    def read(self) -> tuple[int, str]:
        words, raw = self._parts()
        while True:
            count, name = int(words[0]), raw[: words[1]].tobytes()
            if count % 2 == 0 and count == words[0]:
                return count, name.decode("utf-8", "surrogatepass")
            time.sleep(0.001)
