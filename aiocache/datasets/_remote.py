from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from aiocache import _fork
from aiocache._core.keys import Url
from aiocache._sync import SyncCache
from aiocache.datasets._plan import Follower, Plan, Sample, hashable
from aiocache.stores import folder
from aiocache.stores.machine import Count

#: Plans that a dataset follows at once, such as one for training and one for validation.
_MOST_PLANS = 8

_defaults: dict[str, SyncCache] = {}


def default_cache() -> SyncCache:
    directory = folder.resolve(None)
    cache = _defaults.get(directory)
    if cache is None or cache._handle.closed:
        cache = _defaults[directory] = SyncCache(directory, policy="epoch")
    return cache


class RemoteDataset:
    """Base of map-style datasets whose samples need URLs.

    Define `urls_for(index)`, and call `self.cache.get(url)` in `__getitem__`. A batch's URLs are
    then fetched concurrently, and with `Lookahead` before the batch is asked for.

    Args:
        cache: By default, the default cache with `policy="epoch"`.
    """

    _cache: SyncCache | None = None
    _subscriptions: tuple[Subscription, ...] = ()

    def __init__(self, *, cache: SyncCache | None = None) -> None:
        self.cache = default_cache() if cache is None else cache

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Paddle's loader and ConcatDataset ask for one sample at a time, so that is where a
        # worker has to learn how far it has come.
        if cls.__getitem__ is not RemoteDataset.__getitem__:
            cls.__getitem__ = _tracking(cls, cls.__getitem__)  # type: ignore[method-assign]

    @property
    def cache(self) -> SyncCache:
        if self._cache is None:
            self._cache = default_cache()
        return self._cache

    @cache.setter
    def cache(self, cache: SyncCache) -> None:
        if not isinstance(cache, SyncCache):
            raise TypeError(f"A dataset needs a SyncCache, not {type(cache).__name__}.")
        self._cache = cache

    def urls_for(self, index: Any) -> Iterable[Url]:
        """The URLs that `self[index]` will read whole. It should be quick, and do no I/O."""
        raise NotImplementedError(f"{type(self).__name__} must define urls_for(index).")

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__(index).")

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        with self._batch(indices):
            return [self[index] for index in indices]

    @contextlib.contextmanager
    def _batch(self, indices: Sequence[Any]) -> Iterator[None]:
        """Fetch a batch's URLs together, and have `cache.get` give out the results or errors."""
        subscriptions, cache = self._subscriptions, self.cache
        if len(indices):
            self._reached(indices[0])
            for subscription in subscriptions:
                subscription.tour.skip_batch()
        urls = self._urls_of(indices)
        results = cache.get_many(urls, return_exceptions=True)
        cache._handle.batch = dict(zip(urls, results, strict=True))
        _in_batch.dataset = self
        try:
            yield
        finally:
            cache._handle.batch = _in_batch.dataset = None

    def _urls_of(self, indices: Iterable[Any]) -> list[Url]:
        urls: list[Url] = []
        for index in indices:
            try:
                found = self.urls_for(index)
                urls += [found] if isinstance(found, str | os.PathLike) else found
            except NotImplementedError:
                raise
            except Exception:
                continue  # `__getitem__` will meet the same fault, and knows what to do about it.
        return urls

    def _reached(self, index: Any) -> None:
        for tour, number in self._subscriptions:
            tour.reached((number, index if type(index) is int else hashable(index)))


class _InBatch(threading.local):
    dataset: RemoteDataset | None = None


_in_batch = _InBatch()


def _tracking(owner: type, getitem: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(getitem)
    def __getitem__(self: RemoteDataset, index: Any) -> Any:
        if self._subscriptions and type(self) is owner and _in_batch.dataset is not self:
            self._reached(index)
        return getitem(self, index)

    return __getitem__


class Tour:
    """A plan and the datasets that it covers. It travels to the workers inside those datasets."""

    def __init__(self, datasets: list[RemoteDataset]) -> None:
        self.__setstate__((Plan(), datasets))
        for number, dataset in enumerate(datasets):
            dataset.cache._handle.attach()
            kept = dataset._subscriptions[1 - _MOST_PLANS :]
            dataset._subscriptions = (*kept, Subscription(self, number))

    def __getstate__(self) -> tuple[Plan, list[RemoteDataset]]:
        return self.plan, self._datasets

    def __setstate__(self, state: tuple[Plan, list[RemoteDataset]]) -> None:
        self.plan, self._datasets = state
        self._generation = -1
        self._follower: Follower | None = None
        self._lock = threading.Lock()
        self._urls_per_sample = 1.0

    def reached(self, sample: Sample) -> None:
        if self._follower is None or self._generation != _fork.generation():
            self._generation, self._lock = _fork.generation(), threading.Lock()
            self._follower = Follower(self.plan, self._hint, self._room)
        if self._lock.acquire(blocking=False):
            try:
                self._follower.reached(sample)
            finally:
                self._lock.release()

    def skip_batch(self) -> None:
        if self._follower is not None:
            self._follower.skip_batch()

    def _hint(self, samples: list[Sample]) -> None:
        by_cache: dict[SyncCache, list[Url]] = {}
        for number, index in samples:
            dataset = self._datasets[number]
            by_cache.setdefault(dataset.cache, []).extend(dataset._urls_of([index]))
        self._urls_per_sample = max(1.0, sum(map(len, by_cache.values())) / len(samples))
        for cache, urls in by_cache.items():
            cache.hint(urls)

    def _room(self) -> int:
        """How many samples a worker may fetch ahead and be sure to find them still cached."""
        tiers = self._datasets[0].cache._handle.attach()
        downloads = tiers.counts[Count.downloads]
        if not downloads:
            return 256
        mean = tiers.counts[Count.downloaded_bytes] / downloads * self._urls_per_sample + 512
        return int(tiers.holding_room() / mean)


class Subscription(NamedTuple):
    tour: Tour
    number: int
