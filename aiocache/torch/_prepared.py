"""What Accelerate's own loaders do besides splitting, for ours. Imported only under Accelerate."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch.utils.data
from accelerate.data_loader import DataLoaderShard, DataLoaderStateMixin, prepare_data_loader
from accelerate.utils import send_to_device

from aiocache.datasets._frameworks.ranks import Job
from aiocache.datasets._frameworks.wrapping import Splitting

_END = object()


class Prepared(DataLoaderStateMixin):  # type: ignore[misc]
    """Moves batches to the device, and tells `accumulate` and `gather_for_metrics` of the last."""

    KIND = DataLoaderShard

    def __init__(self, loader: Any, accelerator: Any) -> None:
        self.gradient_state = accelerator.gradient_state
        self._loader = weakref.proxy(loader)
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking = accelerator.non_blocking
        self.splitting = Splitting(
            _data_parallel_job(accelerator), accelerator.split_batches, accelerator.even_batches
        )
        #: What `save_state` and `skip_first_batches` read of a prepared loader.
        self.attributes = {
            "use_stateful_dataloader": accelerator.use_stateful_dataloader,
            "total_batch_size": self._total_batch_size(),
            "device": self._device,
            "_non_blocking": self._non_blocking,
            "_drop_last": loader.drop_last,
            "iteration": 0,
            **dict.fromkeys(["rng_types", "synchronized_generator", "torch_device_mesh"]),
        }

    def _total_batch_size(self) -> int:
        loader, (job, divides_batches, _) = self._loader, self.splitting
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1
        return size if divides_batches else size * job.ranks

    def placed(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.begin()
        self.remainder = self._loader._order.real_in_last_step(self._total_batch_size())
        try:
            following = next(batches, _END)
            while (batch := following) is not _END:
                if self._device is not None:
                    batch = send_to_device(batch, self._device, non_blocking=self._non_blocking)
                following = next(batches, _END)
                self.end_of_dataloader = following is _END
                yield batch
        finally:
            self.end()


def _data_parallel_job(accelerator: Any) -> Job:
    """As Accelerate would split a plain loader, with tensor- and context-parallel peers as one."""
    mesh = getattr(accelerator.state, "ds_device_mesh", None) or accelerator.torch_device_mesh
    shard = prepare_data_loader(
        torch.utils.data.DataLoader(range(1)),
        num_processes=accelerator.num_processes,
        process_index=accelerator.process_index,
        torch_device_mesh=mesh,
    ).batch_sampler
    return Job(getattr(shard, "process_index", 0), getattr(shard, "num_processes", 1))
