"""Splitting a sampler under Lightning, which cannot reach inside a `Lookahead`."""

from __future__ import annotations

import sys
from typing import Any

from aiocache.datasets._elastic import ElasticSampler
from aiocache.datasets._frameworks import callers, wrapping


def rebuilt(own: Any, offered: Any, *, batch_size: int, drop_last: bool) -> Any:
    """The batch sampler to use in place of `own`, given the sampler that Lightning has made.

    That one goes through the whole dataset, so it would undo a choice of samples or their weights.
    """
    if isinstance(own, ElasticSampler):
        return own._twin(in_order=callers.is_overfitting())
    sampler = getattr(own, "sampler", None)
    if sampler is not None and hasattr(offered, "num_replicas") and not wrapping.is_split(own):
        sampler = _split_like(offered, sampler)
    elif callers.is_overfitting() and wrapping.is_plain(sampler):
        sampler = type(offered)(sampler.data_source)  # type: ignore[union-attr]
    if sampler is not None and (sampler is not own.sampler or drop_last != own.drop_last):
        return type(own)(sampler, batch_size=batch_size, drop_last=drop_last)
    if hasattr(offered, "num_replicas") and not wrapping.is_split(own):
        raise TypeError(
            f"A {type(own).__name__} cannot be split over Lightning's ranks. Split it yourself and"
            " pass use_distributed_sampler=False, or use aiocache.torch.DataLoader."
        )
    return own


def _split_like(offered: Any, sampler: Any) -> Any:
    is_wrapper = callers.is_a(offered, "DistributedSamplerWrapper")
    if wrapping.is_plain(sampler) and len(sampler) == len(offered.dataset) and not is_wrapper:
        # Fabric, too, takes a loader with a batch sampler for one that does not shuffle.
        offered.shuffle |= hasattr(sampler, "replacement") and not callers.is_overfitting()
        return offered
    wrapping.seed_alike(sampler, offered.seed)
    if is_wrapper:  # When predicting, it is one that repeats no sample.
        return type(offered)(sampler, offered.num_replicas, offered.rank, shuffle=False)
    names = ("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed")
    wrapper = next(sys.modules[name] for name in names if name in sys.modules)
    return wrapper.DistributedSamplerWrapper(sampler, offered.num_replicas, offered.rank, False)
