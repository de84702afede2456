"""The Hugging Face Trainer, training from `aiocache.torch.DataLoader`."""

from __future__ import annotations

from typing import Any

import torch.utils.data
import transformers
from transformers.trainer_utils import has_length

from aiocache.datasets._frameworks import wrapping
from aiocache.torch import DataLoader
from aiocache.torch._stream_order import shards_in

__all__ = ["Trainer"]

#: Where the loader's state is in a checkpoint's trainer_state.json.
_KEY = "aiocache.torch.DataLoader"
_PASSED_ON = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise ImportError("aiocache.transformers needs transformers 5.27 or later. Upgrade it.")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, whose checkpoints also hold the position of its training loader.

    For another kind of Trainer, list this one first: `class Mine(Trainer, Seq2SeqTrainer): ...`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._checkpoints = _Checkpoints(self)
        self.add_callback(self._checkpoints)

    def get_loader_options(self) -> dict[str, Any]:
        """Override it to give the training loader more arguments, such as `shuffle_window`."""
        return {"seed": self.args.seed if self.args.data_seed is None else self.args.data_seed}

    def get_train_dataloader(self) -> Any:
        theirs = super().get_train_dataloader()
        options = {name: getattr(theirs, name) for name in _PASSED_ON} | self.get_loader_options()
        if isinstance(self.train_dataset, torch.utils.data.IterableDataset):
            if not shards_in(self.train_dataset):
                return theirs  # Accelerate knows how to split it.
            batches = {
                "batch_size": self._train_batch_size,
                "drop_last": self.args.dataloader_drop_last,
            }
            return self.accelerator.prepare(DataLoader(self.train_dataset, **batches, **options))
        return self.accelerator.prepare(DataLoader(theirs.dataset, **_order_of(theirs), **options))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._checkpoints.has_resumed:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)


def _order_of(loader: Any) -> dict[str, Any]:
    """Our order in place of a plain shuffle. Any other, such as by length, is kept."""
    batches = loader.batch_sampler
    batches = getattr(batches, "batch_sampler", batches)  # Without Accelerate's split.
    if type(batches) is torch.utils.data.BatchSampler and wrapping.is_plain(batches.sampler):
        shuffle = isinstance(batches.sampler, torch.utils.data.RandomSampler)
        return {
            "batch_size": batches.batch_size,
            "drop_last": batches.drop_last,
            "shuffle": shuffle,
        }
    return {"batch_sampler": batches}


class _Checkpoints(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Trainer) -> None:
        self._total_batch_size = trainer.get_total_train_batch_size
        self.has_resumed = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loader, saved = kwargs["train_dataloader"], state.stateful_callbacks.get(_KEY)
        self.has_resumed = (
            bool(saved) and isinstance(loader, DataLoader) and not args.ignore_data_skip
        )
        if not self.has_resumed:
            return
        if saved["total_batch_size"] != (size := self._total_batch_size(args)):
            raise ValueError(
                f"The checkpoint took {saved['total_batch_size']} samples a step, and this run"
                f" takes {size}. The Trainer counts epochs in steps, so samples would be lost or"
                " repeated. Keep the total with per_device_train_batch_size or"
                " gradient_accumulation_steps."
            )
        loader.load_state_dict(saved["loader"])
        if not has_length(loader):  # The Trainer cannot tell the epoch, and starts again from 0.
            loader._order.first_epoch = saved["loader"]["epoch"]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if isinstance(loader := kwargs["train_dataloader"], DataLoader):
            size = self._total_batch_size(args)
            state.stateful_callbacks[_KEY] = {
                "total_batch_size": size,
                "loader": loader.state_dict(),
            }
