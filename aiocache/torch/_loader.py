from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch.utils.data

from aiocache.datasets import ElasticSampler, Lookahead
from aiocache.datasets._elastic import WINDOW
from aiocache.datasets._frameworks import callers, wrapping
from aiocache.datasets._frameworks.ranks import Ranks
from aiocache.datasets._passes import Counted, Tally
from aiocache.torch import _lightning
from aiocache.torch._orders import ElasticOrder, Order
from aiocache.torch._stream_order import StreamOrder
from aiocache.torch._user_order import UserOrder


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """torch's DataLoader, which also fetches ahead, gives each rank its share, and resumes.

    It takes torch's arguments. Each pass is the next epoch, until `set_epoch` is called. Given a
    `sampler` or `batch_sampler`, it keeps that order, and the arguments below do not apply. An
    iterable dataset has its own order, so only `rank` and `world_size` apply to it.

    Args:
        seed: With the epoch, it decides the order. It must be the same on every rank.
        rank, world_size: The data-parallel position. By default the framework's or the launcher's,
            read when a pass begins.
        partitions: How many fixed shares the samples are dealt into. By default one a machine, or
            one a rank if the machines are not known.
        shuffle_window: Bytes of a partition's shards that are mixed at a time.
        pad: Repeat a few samples at the end, so that the ranks' last batches have one size. With
            False, each sample comes exactly once.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        *args: Any,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        partitions: int | None = None,
        shuffle_window: int | str = WINDOW,
        pad: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, batch_size, shuffle, sampler, batch_sampler, *args, **kwargs)
        # Lightning makes a loader anew from the attributes that are named like its arguments.
        self.seed, self.rank, self.world_size = seed, rank, world_size
        self._indices = _Indices()
        self._prepared: Any = None
        self._order: Order
        if isinstance(dataset, torch.utils.data.IterableDataset):
            self._order = StreamOrder(self, Ranks(rank, world_size))
            return
        batches: Any = self.batch_sampler
        if isinstance(sampler, _Splitter):
            batches = sampler.batch_sampler
        elif sampler is None and batch_sampler is None:
            batches = ElasticSampler(
                dataset,
                batch_size or 1,
                shuffle=bool(shuffle),
                seed=seed,
                drop_last=self.drop_last,
                pad=pad,
                rank=rank,
                world_size=world_size,
                partitions=partitions,
                shuffle_window=shuffle_window,
            )
            if self.generator is not None and not seed:
                batches._seed_if_alone = self.generator.initial_seed()
        elif batches is None:
            batches = torch.utils.data.BatchSampler(sampler, 1, drop_last=False)
        if not isinstance(batches, Lookahead):
            batches = Lookahead._over_any(batches, dataset)
        self._indices.batch_sampler = batches
        if isinstance(batches.batch_sampler, ElasticSampler):
            self._order = ElasticOrder(batches)
            # torch refuses to have these set. They are what frameworks look at.
            self.__dict__.update(sampler=_Splitter(batches))
            self.__dict__.update(batch_sampler=None if self.batch_sampler is None else batches)
        else:
            self._order = UserOrder(batches, seed)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the passes from now on. A loaded state of that epoch still holds."""
        self._order.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches delivered: a few JSON values, the same on every rank."""
        tally = self._order.counter.tally
        if tally and tally.given and not tally.ran_out and self.num_workers:
            if not getattr(self, "in_order", True):
                raise ValueError(
                    "With in_order=False, the batches delivered arrive out of order, so the"
                    " loader's position cannot be saved. Pass in_order=True to save in mid-epoch."
                )
        return self._order.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass gives the rest of the state's epoch."""
        self._order.load_state_dict(state)
        if (trainer := callers.lightning_trainer()) and trainer.train_dataloader is self:
            _lightning.recount(trainer, self._order.steps_done())

    def __len__(self) -> int:
        """This rank's steps in a whole epoch, even if the next pass resumes one."""
        return self._order.steps(super().__len__)

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self)

    def _begin(self, tally: Tally) -> Iterator[Any]:
        if (trainer := callers.lightning_trainer()) and trainer.training:
            _lightning.load_overlooked_states(trainer)
            tally.ahead = _lightning.batches_ahead(self)
        if (indices := self._order.begin(tally)) is not None:
            is_batched = self.batch_sampler is not None
            self._indices.coming = indices if is_batched else (index for [index] in indices)
        try:
            batches: Iterator[Any] = self._order.delivered(super().__iter__())
        finally:
            self._indices.coming = iter(())  # So that they go when torch's iterator does.
        return batches if self._prepared is None else self._prepared.placed(batches)

    @property
    def _index_sampler(self) -> Any:
        return super()._index_sampler if self._indices.batch_sampler is None else self._indices

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` asks this first, and leaves a loader alone that says yes. So the loader keeps
        its state, and takes on what Accelerate's own would do."""
        if (accelerator := callers.find("Accelerator", "accelerate")) is not None:
            from aiocache.torch._prepared import Prepared

            self._prepared = Prepared(self, accelerator)
            split = self._order.split_as(self._prepared.splitting)
            if split is not None and self.batch_sampler is not None:
                self.__dict__.update(batch_sampler=split)
            self.__dict__.update(self._prepared.attributes)
        return self._prepared is not None

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Accelerate's `skip_first_batches` moves batches to the device only for its own class."""
        prepared = vars(self).get("_prepared")
        is_asked = prepared is not None and callers.is_called_from("accelerate")
        return prepared.KIND if is_asked else type(self)  # type: ignore[union-attr]


class _Pass(Counted[Any]):
    """It begins at the first batch, as Lightning calls `set_epoch` only after `iter`."""

    def __init__(self, loader: DataLoader) -> None:
        super().__init__(iter(()), Tally())
        self._loader, self._has_begun = loader, False

    def __next__(self) -> Any:
        if not self._has_begun:
            self.batches, self._has_begun = self._loader._begin(self.tally), True
        elif self.tally.ahead and self.tally.given == 1:
            _lightning.check_nothing_overlooked()
        return super().__next__()

    def __len__(self) -> int:
        return len(self._loader)


class _Indices:
    """What torch draws indices from. It calls `iter` more than once for a pass."""

    def __init__(self) -> None:
        self.batch_sampler: Lookahead | None = None
        self.coming: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.coming


class _Splitter(torch.utils.data.DistributedSampler):  # type: ignore[misc]
    """The loader's `sampler`. Its class tells Lightning that the ranks have been seen to."""

    def __init__(self, batch_sampler: Lookahead) -> None:
        self.batch_sampler = batch_sampler

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        """The next pass's indices. That pass is still to come afterwards."""
        return (
            index
            for batch in self._elastic()._twin()._begin(Tally(), is_read=False)
            for index in batch
        )

    def __len__(self) -> int:
        return self._elastic()._samples()

    def _elastic(self) -> ElasticSampler:
        sampler: ElasticSampler = wrapping.innermost(self.batch_sampler)
        return sampler
