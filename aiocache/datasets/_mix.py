from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from aiocache._process.shareable import SharedEpoch, position
from aiocache.datasets._frameworks import callers
from aiocache.datasets._nesting import NO_PART_OF_A_MIX, Mixture, is_subset, nesting_of
from aiocache.datasets._order.mixing import MixOrder
from aiocache.datasets._order.partitions import Shuffled
from aiocache.datasets._order.permutation import draw
from aiocache.datasets._order.steps import Steps
from aiocache.datasets._remote import RemoteDataset

#: Plain indices are mixed as if in batches of this size.
_RUN = 256


class Mix(Mixture):
    """Several map-style datasets as one, each in proportion to its weight.

    Under `aiocache.torch.DataLoader` or `ElasticSampler`, every global batch holds each source
    within one sample of its weight. Each source goes through its own shuffled epochs, which run on
    from one epoch of the mix to the next.

    Args:
        weights: One for each dataset. Only their proportions count.
        length: Samples in an epoch of the mix. By default, those of all sources together.
    """

    def __init__(
        self, datasets: Iterable[Any], weights: Iterable[float], *, length: int | None = None
    ) -> None:
        self.datasets = list(datasets)
        self.weights = _checked(self.datasets, list(weights))
        self._length = sum(map(len, self.datasets)) if length is None else operator.index(length)
        if self._length < 1:
            raise ValueError(f"length={length!r} must be 1 or more samples.")
        nesting_of(self)  # It refuses a source that cannot be mixed.
        self._epoch, self._is_manual = SharedEpoch(), False
        self._runs: dict[tuple[int, int], list[tuple[int, int]]] = {}

    def __len__(self) -> int:
        return self._length

    def set_epoch(self, epoch: int) -> None:
        """Choose which epoch's samples `mix[0]` to `mix[len(mix) - 1]` give. It is not needed with
        `aiocache.torch.DataLoader` or `ElasticSampler`."""
        self._epoch.value, self._is_manual = epoch, True

    def _follow_epoch(self, epoch: int) -> None:
        if not self._is_manual:
            self._epoch.value = epoch

    def __getitem__(self, index: Any) -> Any:
        source, index = self._locate(index)
        return self.datasets[source][index]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """One by one, as look-ahead expects. Without it, all are hinted first."""
        samples = [self._locate(index) for index in indices]
        for source, dataset in enumerate(self.datasets):
            if isinstance(dataset, RemoteDataset) and not dataset._subscriptions:
                if own := [index for each, index in samples if each == source]:
                    dataset._hint(own)
        return [self.datasets[source][index] for source, index in samples]

    def _locate(self, index: Any) -> tuple[int, int]:
        """Our sampler's indices name the source themselves."""
        if isinstance(index, tuple):
            return index
        if any(map(is_subset, callers.reading_datasets())):
            raise ValueError(NO_PART_OF_A_MIX)
        run, offset = divmod(position(index, self._length), _RUN)
        key = self._epoch.value, run
        if (samples := self._runs.get(key)) is None:
            if len(self._runs) >= _RUN:
                self._runs.clear()
            samples = self._runs[key] = self._run(*key)
        return samples[offset]

    def _run(self, epoch: int, run: int) -> list[tuple[int, int]]:
        sources = [Shuffled(len(each), 1, draw(n)) for n, each in enumerate(self.datasets)]
        order = MixOrder(sources, self.weights, 1, 0)
        whole = Steps.of(0, self._length, _RUN, 1, "keep")
        taken = order.taken_in_epochs(0, epoch, whole) + order.taken_in(epoch, whole, whole, run)
        steps = Steps.of(run * _RUN, min(self._length, (run + 1) * _RUN), _RUN, 1, "keep")
        return next(order.batches(epoch, steps, whole, taken, 0, 1))[0]


def _checked(datasets: list[Any], weights: list[Any]) -> list[float]:
    if len(weights) != len(datasets):
        raise ValueError(
            f"There are {len(weights)} weights for {len(datasets)} datasets. Give one for each."
        )
    for number, (dataset, weight) in enumerate(zip(datasets, weights, strict=True)):
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise ValueError(f"The weight {weight!r} must be a finite number, 0 or more.")
        if isinstance(dataset, Mix):
            raise TypeError("A Mix cannot hold a Mix. List its datasets, and multiply the weights.")
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            raise TypeError(
                f"Mix needs datasets with an index and a length, not a {type(dataset).__name__}."
                " For shards, use IndexedShardDataset."
            )
        if weight and not len(dataset):
            raise ValueError(f"Dataset {number} is empty, but has the weight {weight}. Give it 0.")
    if not any(weights):
        raise ValueError("A Mix needs at least one dataset with a weight above 0.")
    return list(map(float, weights))
