"""Samplers inside one another, and the wrappers that Accelerate puts around ours.

`prepare` splits whatever it is given: it deals out a batch sampler's batches, and for an iterable
dataset it either has every rank read all and keep a part, or has rank 0 read for all. What already
splits itself would lose samples that way, and look-ahead would fetch the other ranks' samples.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence, Sized
from typing import Any, NamedTuple

from aiocache.datasets._frameworks import callers
from aiocache.datasets._frameworks.ranks import Job
from aiocache.datasets._order.permutation import draw

#: Where a sampler keeps the one that it wraps. Lightning's wrappers, which have the private
#: names, copy its attributes too.
_INNER = ("_batch_sampler", "batch_sampler", "sampler", "_sampler")
#: What a sampler that splits by rank calls the number of ranks.
_RANKS = ("num_replicas", "nranks", "world_size", "num_processes")
#: torch's, Paddle's and our samplers that go through all of the dataset they are given.
_OVER_A_DATASET = (
    *("SequentialSampler", "RandomSampler", "SeedableRandomSampler", "DistributedSampler"),
    *("StatefulDistributedSampler", "SequenceSampler", "DistributedBatchSampler", "ElasticSampler"),
)


class Splitting(NamedTuple):
    """How Accelerate has been told to split."""

    job: Job
    #: Whether the batch size is that of all ranks together, and whether last batches are evened.
    divides_batches: bool
    pads: bool


def chain(sampler: Any) -> Iterator[Any]:
    """A sampler and those inside it, from the outermost."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        attributes = getattr(sampler, "__dict__", {})
        if callers.is_a(sampler, "DistributedSamplerWrapper"):
            attributes = vars(sampler.dataset)
        sampler = next((attributes[n] for n in _INNER if attributes.get(n) is not None), None)


def innermost(sampler: Any) -> Any:
    return [sampler, *chain(sampler)][-1]


def is_split(sampler: Any) -> bool:
    """Whether it gives only one rank's samples."""
    return any(
        callers.is_a(each, "ElasticSampler")
        or any(getattr(each, "__dict__", {}).get(name, 1) not in (1, None) for name in _RANKS)
        for each in chain(sampler)
    )


def is_plain(sampler: Any) -> bool:
    """Whether it is one of torch's that give each index once, in order or shuffled."""
    kind = type(sampler).__name__
    if kind in ("RandomSampler", "SeedableRandomSampler"):
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return kind == "SequentialSampler"


def indices_of(sampler: Any) -> Sequence[Any] | None:
    """What it takes its indices from, over all ranks, if it treats them all alike and we know."""
    source = innermost(sampler)
    attributes, kind = getattr(source, "__dict__", {}), type(source).__name__
    if callers.is_a(source, "SubsetRandomSampler"):
        return source.indices  # type: ignore[no-any-return]
    if kind in _OVER_A_DATASET:
        names = ("data_source", "dataset", "_dataset")
        return range(len(next(attributes[name] for name in names if name in attributes)))
    is_list = isinstance(source, range | list) and source and isinstance(source[0], int)
    return source if is_list else None


def is_partial(indices: Sized | None, dataset: Any) -> bool:
    """Whether a sampler with these `indices_of` is known to hold some of the dataset's out."""
    return indices is not None and len(indices) < len(dataset)


def calling_sampler() -> Any:
    """That of the DataLoader which is reading. A forked worker has its loader's iterator among its
    callers too, but a spawned one does not."""
    loader = callers.find("_BaseDataLoaderIter", "torch", "torchdata")
    loader = callers.find("_DataLoaderIterBase", "paddle") if loader is None else loader
    return None if loader is None else loader._index_sampler


def seed_alike(sampler: Any, seed: int) -> None:
    """Ranks that each take a part of one sampler's order must all draw the same order. So one that
    has no generator gets one, which `reseed` sets for each epoch."""
    for each in chain(sampler):
        if getattr(each, "__dict__", {}).get("generator", 0) is None:
            each.generator, each._aiocache_seed = sys.modules["torch"].Generator(), seed


def reseed(sampler: Any, epoch: int) -> None:
    for each in chain(sampler):
        if (seed := getattr(each, "__dict__", {}).get("_aiocache_seed")) is not None:
            each.generator.manual_seed(draw(seed, epoch))


def notice_accelerate(sampler: Any) -> None:
    """Call this when a batch sampler is asked for its `batch_size`, as Accelerate's wrapper does
    while it is being made. That wrapper then leaves the splitting to the sampler."""
    shard = callers.find("BatchSamplerShard", "accelerate")
    if shard is not None and getattr(shard, "batch_sampler", None) is sampler:
        from aiocache.datasets._frameworks.accelerate import Delegating

        shard.__class__ = Delegating


def check_split_once(sampler: Any) -> None:
    """Call this at the start of a pass."""
    if not is_split(sampler):
        return
    shard = callers.find("BatchSamplerShard", "accelerate")
    if shard is not None and shard.num_processes > 1:
        raise ValueError(
            "Accelerate would split this sampler's batches, which are already split by rank. Give"
            " it aiocache.torch.DataLoader, or pass the Lookahead itself as batch_sampler=."
        )
    dispatcher = callers.find("DataLoaderDispatcher", "accelerate")
    if dispatcher is not None and dispatcher.state.num_processes > 1:
        raise ValueError(
            "With dispatch_batches, rank 0 reads for all, but this sampler gives only its share."
            " Pass dispatch_batches=False, or use aiocache.torch.DataLoader."
        )


def notice_accelerate_stream(dataset: Any) -> Job | None:
    """For an iterable dataset that splits itself: its position, if Accelerate is calling."""
    shard = callers.find("IterableDatasetShard", "accelerate")
    if shard is not None and shard.num_processes > 1:
        if shard.dataset is not dataset:
            raise ValueError(
                f"Accelerate would split this {type(shard.dataset).__name__}, though the"
                " ShardDataset inside it gives only this rank's share. Give it"
                " aiocache.torch.DataLoader, or give the ShardDataset world_size=1."
            )
        job = Job(shard.process_index, shard.num_processes)
        # So it passes every sample on, and `gather_for_metrics` cuts none off.
        shard.num_processes, shard.process_index, shard.batch_size = 1, 0, 1
        shard.total_dataset_length = 0
        return job
    return None
