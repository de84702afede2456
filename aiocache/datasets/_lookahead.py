from __future__ import annotations

import bisect
import collections
import copy
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiocache.datasets._plan import MOST_BATCHES, SAMPLES_AHEAD, Sample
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
        found: list[RemoteDataset] = []
        resolve = _resolver(dataset, found)
        if not found:
            warnings.warn(
                f"Lookahead found no aiocache dataset in this {type(dataset).__name__}, so nothing"
                " is fetched ahead. Subclass RemoteDataset; only Subset and ConcatDataset are seen"
                " through.",
                CacheWarning,
                stacklevel=2,
            )
        vars(self).update(
            batch_sampler=batch_sampler,
            _dataset=dataset,
            _batches=batches,
            _resolve=resolve,
            _tour=Tour(found) if found else None,
            _state=None,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.batch_sampler, self._dataset, self._batches)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        # The sampler's iterator is made now, so it draws its seed when it would have unwrapped.
        batches = iter(self.batch_sampler)
        return batches if self._tour is None else self._ahead_of(batches)

    def _ahead_of(self, batches: Iterator[Any]) -> Iterator[Any]:
        plan, save = self._tour.plan, getattr(self.batch_sampler, "state_dict", None)
        plan.begin()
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
        if name == "state_dict" and self._state is not None:
            return lambda: copy.deepcopy(self._state)  # The sampler itself has run ahead.
        if name == "load_state_dict":
            self._state = None
        return getattr(sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or not hasattr(self.batch_sampler, name):
            vars(self)[name] = value
        else:
            setattr(self.batch_sampler, name, value)


def _rebuild(batch_sampler: Iterable[Any], dataset: Any, batches: int | None) -> Lookahead:
    return Lookahead(batch_sampler, dataset, batches=batches)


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
