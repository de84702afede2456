"""A queue as an iterable dataset. This module imports torch, if there is one."""

from __future__ import annotations

import collections
import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from aiocache.transfer import _joining, _operations
from aiocache.transfer._backend import RAY
from aiocache.transfer._codec.decode import copy_of, part_of
from aiocache.transfer._operations import FetchArguments, field_names, text
from aiocache.transfer._steps import Deadline, run
from aiocache.transfer.metadata import BatchMeta

try:
    import torch
    from torch.utils.data import IterableDataset, get_worker_info
except ImportError:
    torch, IterableDataset, get_worker_info = None, object, lambda: None

_LONGEST_NAME = 4088
Item = tuple[Any, BatchMeta]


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
        fetch_batch_fn: Callable[..., Item] | None = None,
        process_batch_fn: Callable[..., Iterable[Item]] | None = None,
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
        self._fetch_hook, self._process_hook = fetch_batch_fn, process_batch_fn
        #: Whether a step's batches stay in `_buffer`, for a `StreamingDataLoader` to repeat.
        self._keeps = False
        self._buffer: list[Item] = []
        # The turn and the step that were last seen, the batches taken in that turn, and the
        # micro-batches not yet yielded. Their data is None if it has not been read yet.
        self._turn = self._seen = self._taken = 0
        self._pending: collections.deque[Item] = collections.deque()

    @property
    def partition_id(self) -> str:
        return self._step.read()[2]

    def step(self, partition_id: str) -> None:
        """Move on to another partition, in persistent workers too, and count batches from 0."""
        self._step.advance(text(partition_id, "partition_id"))
        self._buffer = []

    def _rewind(self) -> None:
        self._step.advance(None)

    def __iter__(self) -> Iterator[tuple[Any, BatchMeta]]:
        if not (worker := get_worker_info()):
            return self._stream(None)
        # A DataLoader reads its workers in turn, so one that waits would hold up the batches that
        # the others have taken, and with them a producer that waits for those to be trained on.
        return self._stream(self._step.read()[0]) if self._ends or not worker.id else iter(())

    def _stream(self, only_turn: int | None) -> Iterator[tuple[Any, BatchMeta]]:
        """A worker keeps to one turn: the answers to requests left from it are thrown away."""
        if get_worker_info() and self._client._member.address.backend == RAY:
            raise ValueError(
                "A DataLoader's workers cannot reach Ray. Use num_workers=0, or on one machine"
                ' init(backend="local").'
            )
        while self._await_rows(only_turn):
            if self._pending[0][0] is None:
                self._pending[0] = self._client.get_data(meta := self._pending[0][1]), meta
            yield self._pending.popleft()

    def _await_rows(self, only_turn: int | None) -> bool:
        deadline, parent, backend = Deadline(self._timeout), os.getppid(), self._client._backend()
        while True:
            turn, step, partition = self._step.read()
            if only_turn not in (None, turn):
                return False
            if step != self._seen:
                self._seen, self._buffer = step, []
            if turn != self._turn:
                self._turn, self._taken = turn, 0
                self._pending.clear()
            while not self._pending and self._taken < len(self._buffer):
                self._take(*self._buffer[self._taken])
            if self._pending:
                return True
            # Asked first, as another process of this rank may take the last batch at any moment.
            over, version = backend.call("is_consumed", partition, self.task_name, True)
            if self._fetch(partition):
                continue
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
        number = self._taken * worker.num_workers + worker.id if worker else self._taken
        data, meta = (self._ask if self._fetch_hook is None else self._ask_hook)(partition, number)
        if not meta:
            return False
        if data is None and (self._keeps or self._process_hook):
            data = self._client.get_data(meta)
        if self._keeps:
            self._buffer.append((data, meta))
        self._take(data, meta)
        return True

    def _ask(self, partition: str, number: int) -> Item:
        config: dict[str, Any] = {"dp_rank": self.dp_rank, "batch_index": number}
        config |= {"task_name": self.task_name, "partition_id": partition}
        asked = FetchArguments(
            self.data_fields, self.batch_size, partition, "fetch", self.task_name, config, 0
        )
        client = self._client
        return None, run(_operations.fetch(client._backend(), client._sampler, True, asked))[0]

    def _ask_hook(self, partition: str, number: int) -> Item:
        assert self._fetch_hook is not None
        data, meta = self._fetch_hook(
            tq_client=type(self._client)(self._client._member.address, self._client._sampler, True),
            data_fields=self.data_fields,
            batch_size=self.batch_size,
            partition_id=partition,
            task_name=self.task_name,
            sampling_config={"dp_rank": self.dp_rank, "task_name": self.task_name},
            batch_index=number,
        )
        return data, BatchMeta() if data is None else meta

    def _take(self, data: Any, meta: BatchMeta) -> None:
        self._taken, size = self._taken + 1, self.micro_batch_size
        if self._keeps:  # The user may write to what is yielded.
            data, meta = copy_of(data), meta.copy()
        if self._process_hook is not None:
            self._pending.extend(self._process_hook(data, meta, micro_batch_size=size))
            return
        for at in range(0, meta.size, size):
            part = None if data is None else part_of(data, at, min(at + size, meta.size))
            self._pending.append((part, meta[at : at + size]))


class _Step:
    """The turn, the step and its partition's name, in memory that torch shares with a DataLoader's
    workers. A turn is one pass over a step. Its count is odd while the rest changes."""

    def __init__(self, partition: str) -> None:
        memory: Any = np.zeros(12 + _LONGEST_NAME, np.uint8)
        self._memory = memory if torch is None else torch.from_numpy(memory).share_memory_()
        self.advance(text(partition, "partition_id"))

    def _parts(self) -> tuple[Any, Any]:
        raw = self._memory if torch is None else self._memory.numpy()
        return raw[:12].view(np.uint32), raw[12:]

    def advance(self, partition: str | None) -> None:
        """Without a partition the step stays the same."""
        words, raw = self._parts()
        if partition is not None:
            if len(name := partition.encode("utf-8", "surrogatepass")) > _LONGEST_NAME:
                raise ValueError(f"partition_id may be at most {_LONGEST_NAME} bytes long here.")
            words[0] |= 1
            raw[: len(name)], words[1:] = np.frombuffer(name, np.uint8), (words[1] + 1, len(name))
        words[0] = (words[0] | 1) + 1

    def read(self) -> tuple[int, int, str]:
        words, raw = self._parts()
        while True:
            turn, step, name = int(words[0]), int(words[1]), raw[: words[2]].tobytes()
            if turn % 2 == 0 and turn == words[0]:
                return turn, step, name.decode("utf-8", "surrogatepass")
            time.sleep(0.001)
