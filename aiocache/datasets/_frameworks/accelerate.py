"""What Accelerate's wrapper around one of our batch samplers becomes. Imported only under it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import BatchSamplerShard

from aiocache.datasets._frameworks import wrapping
from aiocache.datasets._frameworks.ranks import Job


class Delegating(BatchSamplerShard):  # type: ignore[misc]
    """It splits inside the look-ahead instead of around it, and not at all if the sampler does."""

    def __len__(self) -> int:
        own = self.own_batches()
        return len(self.batch_sampler if own is None else own)

    def __iter__(self) -> Iterator[Any]:
        own, sampler = self.own_batches(), self.batch_sampler
        batches: Iterator[Any] = iter(sampler) if own is None else sampler._pass_over(own)
        return batches

    def own_batches(self) -> Any:
        """This rank's batches of the sampler inside the `Lookahead`. None if it splits itself."""
        sampler, job = self.batch_sampler, Job(self.process_index, self.num_processes)
        if not wrapping.is_split(sampler):
            return BatchSamplerShard(
                sampler.batch_sampler, job.ranks, job.rank, self.split_batches, self.even_batches
            )
        if split_as := getattr(wrapping.innermost(sampler), "_split_as", None):
            split_as(wrapping.Splitting(job, self.split_batches, self.even_batches))
        elif self.split_batches:
            raise ValueError(
                "split_batches divides each batch among the ranks, but this sampler's batches are"
                " already split by rank. Pass split_batches=False."
            )
        return None
