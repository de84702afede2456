from __future__ import annotations

import bisect
import collections
import copy
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiocache.datasets._plan import MOST_BATCHES, SAMPLES_AHEAD, Plan, Sample
from aiocache.datasets._remote import RemoteDataset, Tour
from aiocache.errors import CacheWarning

Resolve = Callable[[Any], Sample | None]

_LEAST_BATCHES = 8


class Lookahead:
    """Wraps a batch sampler so that workers fetch their next batches while they work on this one.

    Pass it to the DataLoader as `batch_sampler=`, and make it before the workers start. It yields
    the sampler's own batches, and forwards `len`, `set_epoch` and every other attribute.

    Args:
        batch_sampler: Any iterable of batches of indices.
        dataset: The one given to the DataLoader: a `RemoteDataset`, or any nesting of `Subset` and
            `ConcatDataset` over some.
        batches: How many batches are known ahead of those that the DataLoader has asked for, over
            all workers. By default enough for 1,024 samples, and at least 8.
    """

    def __init__(
        self, batch_sampler: Iterable[Any], dataset: Any, *, batches: int | None = None
    ) -> None:
        most = MOST_BATCHES // 2
        if batches is not None and not (isinstance(batches, int) and 0 <= batches <= most):
            raise ValueError(f"batches={batches!r} must be a whole number from 0 to {most}.")
        self.__setstate__((batch_sampler, dataset, batches))
        if self._own_tour() is None:
            warnings.warn(
                f"Lookahead found no aiocache dataset in this {type(dataset).__name__}, so nothing"
                " is fetched ahead. Subclass RemoteDataset; only Subset and ConcatDataset are seen"
                " through.",
                CacheWarning,
                stacklevel=2,
            )

    def __getstate__(self) -> tuple[Iterable[Any], Any, int | None]:
        return self.batch_sampler, self._dataset, self._batches

    def __setstate__(self, state: tuple[Iterable[Any], Any, int | None]) -> None:
        """The dataset is not looked at: if it holds this object, it is not yet whole."""
        vars(self).update(zip(("batch_sampler", "_dataset", "_batches"), state, strict=True))
        vars(self).update(_tour=None, _resolve=None, _state=None)

    def _own_tour(self) -> Tour | None:
        """Ranks that were forked with this object must not publish to the same plan."""
        tour: Tour | None = self._tour
        if tour is None or tour.plan.publisher != os.getpid():
            found: list[RemoteDataset] = []
            resolve = _resolver(self._dataset, found)
            tour = Tour(found) if found else None
            vars(self).update(_resolve=resolve, _tour=tour)
        return tour

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        # The sampler's iterator is made now, so it draws its seed when it would have unwrapped.
        batches: Iterator[Any] = iter(self.batch_sampler)
        self._state = None
        if (tour := self._own_tour()) is None:
            return batches
        tour.begin_pass()
        return self._pass(tour.plan, batches)

    def _pass(self, plan: Plan, batches: Iterator[Any]) -> Iterator[Any]:
        first = plan.begin()
        try:
            yield from self._ahead_of(plan, batches)
        except GeneratorExit:
            plan.abandon(first)  # Or another loader's workers might follow what is left of it.
            raise

    def _ahead_of(self, plan: Plan, batches: Iterator[Any]) -> Iterator[Any]:
        save = getattr(self.batch_sampler, "state_dict", None)
        waiting: collections.deque[tuple[Any, Any, int]] = collections.deque()
        samples, failure = 0, None
        while True:
            while failure is None and not self._is_enough(len(waiting), samples):
                try:
                    batch = next(batches)
                except Exception as error:  # The end too. It is raised in its turn.
                    failure = error
                    break
                batch, indices = _kept(batch)
                plan.publish([sample for sample in map(self._sample, indices) if sample])
                waiting.append((batch, save and copy.deepcopy(save()), len(indices)))
                samples += len(indices)
            if not waiting:
                self._state = None
                if isinstance(failure, StopIteration) or failure is None:
                    return
                raise failure
            batch, self._state, size = waiting.popleft()
            samples -= size
            yield batch

    def _is_enough(self, batches: int, samples: int) -> bool:
        if self._batches is not None:
            return bool(batches > self._batches)
        return batches > MOST_BATCHES // 2 or (batches > _LEAST_BATCHES and samples > SAMPLES_AHEAD)

    def _sample(self, index: Any) -> Sample | None:
        try:
            sample: Sample | None = self._resolve(index)
        except (LookupError, TypeError):
            return None  # The dataset will report it.
        return sample

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "batch_sampler" not in vars(self):
            raise AttributeError(name)
        sampler = self.batch_sampler
        if name == "set_epoch" and not hasattr(sampler, name):
            sampler = getattr(sampler, "sampler", sampler)  # torch's BatchSampler has none.
        found = getattr(sampler, name)
        if name == "state_dict":  # The sampler itself has run ahead.
            return lambda: found() if self._state is None else copy.deepcopy(self._state)
        if name in ("load_state_dict", "set_epoch"):
            return functools.partial(self._move, found)
        return found

    def _move(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._state = None
        return method(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or not hasattr(self.batch_sampler, name):
            vars(self)[name] = value
        else:
            setattr(self.batch_sampler, name, value)


def _kept(batch: Any) -> tuple[Any, list[Any]]:
    """A batch that is safe to hold, since some samplers refill one list; and its indices."""
    if isinstance(batch, list | Iterator):
        batch = list(batch)
        return batch, batch
    if not isinstance(batch, Iterable) or isinstance(batch, str):
        raise TypeError(
            "Lookahead needs a sampler of batches, not of single indices. Wrap yours in"
            " torch.utils.data.BatchSampler."
        )
    return copy.copy(batch), list(batch.tolist() if hasattr(batch, "tolist") else batch)


def _resolver(dataset: Any, found: list[RemoteDataset]) -> Resolve:
    """Maps an index of `dataset` to one of the datasets in `found`, to which it adds."""
    if isinstance(dataset, RemoteDataset):
        number = next((n for n, each in enumerate(found) if each is dataset), len(found))
        found[number : number + 1] = [dataset]
        return lambda index: (number, index)
    if hasattr(dataset, "dataset") and hasattr(dataset, "indices"):
        inner = _resolver(dataset.dataset, found)
        return lambda index: inner(dataset.indices[index])
    if hasattr(dataset, "datasets") and hasattr(dataset, "cumulative_sizes"):
        parts = [_resolver(part, found) for part in dataset.datasets]
        starts = list(itertools.chain([0], dataset.cumulative_sizes))

        def resolve(index: int) -> Sample | None:
            index = index + starts[-1] if index < 0 else index
            part = bisect.bisect_right(starts, index) - 1
            return parts[part](index - starts[part])

        return resolve
    return lambda index: None
