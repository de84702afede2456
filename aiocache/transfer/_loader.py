"""A DataLoader for a `StreamingDataset`, which can go through a step's batches again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from aiocache.transfer import _operations
from aiocache.transfer._dataset import StreamingDataset
from aiocache.transfer._samplers import Repeating
from aiocache.transfer.metadata import BatchMeta


def _unchanged(item: Any) -> Any:
    return item


class StreamingDataLoader(DataLoader):  # type: ignore[misc]
    """Yields the dataset's `(data, meta)` as they are. The dataset then keeps a step's batches."""

    dataset: StreamingDataset

    def __init__(
        self,
        dataset: StreamingDataset,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
    ) -> None:
        super().__init__(
            dataset,
            batch_size=None,
            num_workers=num_workers,
            collate_fn=collate_fn or _unchanged,
            pin_memory=pin_memory,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        dataset._keeps = persistent_workers or not num_workers

    def reset(self) -> None:
        """Start again with the first batch of this step."""
        if self.num_workers and not self.persistent_workers:
            client = self.dataset._client
            if not isinstance(
                client._sampler or _operations.sampler_of(client._backend()), Repeating
            ):
                raise ValueError(
                    "The fetched batches were kept in workers that have since exited. To have"
                    " them again, use persistent_workers=True, num_workers=0 or a"
                    " RankAwareSampler."
                )
        self.dataset._rewind()

    def step(self, partition_id: str) -> None:
        """Drop the batches that are kept, and move on to another partition."""
        self.dataset.step(partition_id)

    def get_buffer(self) -> list[tuple[Any, BatchMeta]]:
        """The whole batches that this process has fetched in this step. Workers keep their own."""
        return self.dataset._buffer
