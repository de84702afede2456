from __future__ import annotations

import collections
import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from aiocache._core.client import Client, drive
from aiocache._process import fork
from aiocache._process.shareable import is_starting_worker
from aiocache._sync import SyncCache
from aiocache.datasets._frameworks.ranks import worker_count
from aiocache.datasets._lookahead.fetching import SampleWindow
from aiocache.datasets._lookahead.plan import SAMPLES_AHEAD, Follower, Plan, Sample, hashable
from aiocache.datasets._lookahead.sequential import Guesser
from aiocache.datasets._lookahead.tracking import reading, track
from aiocache.datasets._order.permutation import Ints
from aiocache.datasets._order.storage import Storage
from aiocache.datasets._passes import EpochCounter, Moves
from aiocache.datasets._tolerance import are_all_dead, host_shares
from aiocache.errors import CacheWarning, FetchError
from aiocache.fetchers.http import dead_links
from aiocache.fetchers.registry import Schemes
from aiocache.fetchers.urls import Url
from aiocache.stores import folder

T = TypeVar("T")

#: Plans that a dataset follows at once, such as one for training and one for validation.
_MOST_PLANS = 8

_defaults: dict[tuple[str, ...], SyncCache] = {}


def default_cache() -> SyncCache:
    directory = folder.resolve(None)
    setting = directory, *Schemes().endpoints()  # A handle keeps those that it was made with.
    cache = _defaults.get(setting)
    if cache is None or Client.of(cache).is_closed:
        cache = _defaults[setting] = SyncCache(directory, policy="epoch")
    return cache


class RemoteDataset:
    """Base of map-style datasets whose samples need URLs.

    Define `urls_for(index)`, and call `self.cache.get(url)` in `__getitem__`. A batch's URLs are
    then fetched concurrently; and before the batch is asked for, given a `Lookahead` or a sampler
    that goes in order.

    Args:
        cache: By default, the default cache with `policy="epoch"`.
    """

    # Private names keep clear of a subclass's own, and are set past a frozen dataclass's guard.
    __cache: SyncCache | None = None
    __reading: ReadState | None = None
    _subscriptions: tuple[Subscription, ...] = ()

    def __init__(self, *, cache: SyncCache | None = None) -> None:
        self.cache = default_cache() if cache is None else cache
        Client.of(self.cache).begin_job()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        track(cls)

    @property
    def cache(self) -> SyncCache:
        if (cache := self.__cache) is None:
            object.__setattr__(self, "_RemoteDataset__cache", cache := default_cache())
        return cache

    @cache.setter
    def cache(self, cache: SyncCache) -> None:
        if not isinstance(cache, SyncCache):
            raise TypeError(f"A dataset needs a SyncCache, not {type(cache).__name__}.")
        object.__setattr__(self, "_RemoteDataset__cache", cache)

    def urls_for(self, index: Any) -> Iterable[Url]:
        """The URLs that `self[index]` will read whole. It should be quick, and do no I/O."""
        raise NotImplementedError(f"{type(self).__name__} must define urls_for(index).")

    def __getitem__(self, index: Any) -> Any:
        if inherited := getattr(super(), "__getitem__", None):  # From a base listed after this.
            return inherited(index)
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__(index).")

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        with self._batch(indices):
            return [self[index] for index in indices]

    def _use(self, url: str, use: Callable[[bytes], T], data: bytes | None = None) -> T:
        """`use` of the object's bytes, or if that fails, of what its source gives now."""
        data = self.cache.get(url) if data is None else data
        try:
            return use(data)
        except Exception:
            if not drive(Client.of(self.cache).refetch(url)):
                raise
        return use(self.cache.get(url))

    def _is_mended(self, error: Exception, index: Any) -> bool:
        """The same for a subclass's sample: whether any of its objects has proved to be another."""
        if isinstance(error, FetchError) or type(self).urls_for is RemoteDataset.urls_for:
            return False
        client = Client.of(self.cache)
        return True in [drive(client.refetch(url)) for url in self._urls_of([index])]

    def _batch(self, indices: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        return self._fetching(indices, self._urls_of(indices))

    @contextlib.contextmanager
    def _fetching(self, indices: Sequence[Any], urls: Sequence[Url]) -> Iterator[None]:
        """Fetch a batch's URLs together, and have `cache.get` give out the results or errors."""
        client, state = Client.of(self.cache), self._read_state()
        # Hits are left for `get`: a whole batch of them held at once would be fresh memory each
        # time, and its page faults cost more than the reads.
        targets = None if state.window and state.window.slots else client.locate(urls)
        shares = None if targets == [] else self._host_shares()
        if targets != [] and not state.has_missed:
            state.has_missed = not (shares and targets and are_all_dead(client, targets, shares))
        if state.has_missed and len(indices):  # Until then there is nothing to fetch ahead.
            self._look_ahead_from(indices)
        if targets is None or (state.window and state.window.slots):
            targets = self._window().missing(urls)
        outer = reading.dataset, reading.batch
        reading.dataset, reading.batch = self, indices
        try:
            with contextlib.ExitStack() as stack:
                with dead_links.reading_for(shares):
                    stack.enter_context(client.read(targets))
                yield
        finally:
            reading.dataset, reading.batch = outer
            if state.window is not None:
                state.window.done()

    def _urls_of(self, indices: Iterable[Any]) -> list[Url]:
        urls: list[Url] = []
        for index in indices:
            try:
                found = self.urls_for(index)
                urls += [found] if isinstance(found, str | os.PathLike) else found
            except NotImplementedError:
                raise
            except (AttributeError, NameError) as error:
                message = (
                    f"{type(self).__name__}.urls_for failed, so samples are fetched one by one"
                )
                warnings.warn(f"{message}: {error!r}", CacheWarning, stacklevel=1)
            except Exception:
                continue  # `__getitem__` will meet the same fault, and knows what to do about it.
        return urls

    def _host_shares(self) -> dead_links.HostShares | None:
        """For a dataset that substitutes, and so need not wait for a link that looks dead."""
        if getattr(getattr(self, "_errors", None), "substitutes", False) is not True:
            return None
        if (state := self._read_state()).shares is None:
            length = len(self)  # type: ignore[arg-type]
            state.shares = host_shares(Client.of(self.cache), length, self._urls_of)
        return state.shares or None

    def _reached(self, indices: Sequence[Any]) -> None:
        """These samples are about to be read one by one."""
        self._look_ahead_from(indices)
        if (state := self.__reading) is not None and state.generation == fork.generation():
            if state.window is not None:
                state.window.reach(self._urls_of(indices) if state.window.slots else [])

    def _look_ahead_from(self, indices: Sequence[Any]) -> None:
        if reading.is_led:
            return
        first = indices[0] if type(indices[0]) is int else hashable(indices[0])
        for feed, number in reversed(self._subscriptions):  # An older plan may have it by chance.
            if feed.reached((number, first), whole_batch=len(indices) > 1):
                return
        if type(first) is int and hasattr(self, "__len__"):
            self._read_state().guess_from(self, indices)

    def _identity(self) -> object:
        """Plain values that tell this data from other data of the same length."""
        return None

    def _contents(self) -> object:
        """The same, leaving out nothing that this machine knows of the data."""
        return self._identity()

    def _recipe(self) -> object:
        """The functions and options that make a sample of its bytes."""
        return getattr(self, "transform", None)

    def _origin_of(self, index: int) -> tuple[object, list[Url]]:
        """The objects that a sample is made of, after plain values for all else that it has."""
        found = self.urls_for(index)
        return None, [found] if isinstance(found, str | os.PathLike) else list(found)

    def _storage(self) -> Storage | None:
        """The files that the samples lie in, if neighbours are cheap to read together."""
        return None

    def _downloads_blocks(self) -> bool:
        return False

    def _expect_blocks(self, indices: list[Any]) -> None:
        """These samples' neighbours will be read soon too, so their whole blocks are wanted."""

    def _blocks_to_plan(self) -> Callable[[list[Any]], list[int]] | None:
        """A function that gives each sample's block, if a sample needs nothing but that."""
        return None

    def _follow_epoch(self, counter: EpochCounter, moves: Moves) -> None:
        """A pass of the counter's epoch is about to begin. It may be told more than once."""

    def _redraws(self) -> bool:
        """Whether a new epoch puts other samples at the indices."""
        return False

    def _samples_now(self) -> Ints | None:
        """If it redraws: a lasting number for the sample at each index."""
        return None

    def _check_fixed_indices(self) -> None:
        """Raise if picking some of its indices, once and for all, would not pick samples."""

    def _stand_alone(self) -> None:
        """For a shallow copy: forget how the original is being read."""
        vars(self).update(_subscriptions=(), _RemoteDataset__reading=None)

    def _read_state(self) -> ReadState:
        state = self.__reading
        if state is None or state.generation != fork.generation():
            object.__setattr__(self, "_RemoteDataset__reading", state := ReadState())
        return state

    def _looks_ahead(self) -> bool:
        """Whether there is a plan for this dataset, or this process is reading it in order."""
        return bool(self._subscriptions) or self._read_state().guesser.is_sure

    def _hint(self, indices: list[Any]) -> None:
        """Start fetching what these samples need."""
        urls = self._urls_of(indices)
        self._read_state().urls_per_sample = max(1.0, len(urls) / len(indices))
        self._window().expect(urls)

    def _window(self) -> SampleWindow:
        state = self._read_state()
        if state.window is None or state.window.cache is not self.cache:
            state.window = SampleWindow(self.cache, self._host_shares())
        return state.window

    def _room(self) -> int:
        """How many samples this process may fetch ahead and be sure to find them still cached."""
        return int(self._window().capacity(self._known_size()) / self._read_state().urls_per_sample)

    def _known_size(self) -> float | None:
        """The bytes of a sample, if the dataset knows better than its downloads show."""
        return None


class ReadState:
    """What one process has learnt about how it reads a dataset. No other process inherits it."""

    def __init__(self) -> None:
        self.generation = fork.generation()
        self.urls_per_sample = 1.0
        self.has_missed = False
        self.window: SampleWindow | None = None
        self.shares: dead_links.HostShares | None = None
        self.guesser = Guesser(in_worker=worker_count() is not None)
        self._reach = SAMPLES_AHEAD
        #: Samples that were read well. Only a worker is sure to serve one loader all its life.
        self.good: collections.deque[int] = collections.deque(maxlen=32 if worker_count() else 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadState, ()

    def guess_from(self, dataset: RemoteDataset, indices: Sequence[Any]) -> None:
        guesser = self.guesser
        try:
            for index in indices:
                guesser.saw(int(index))
        except (TypeError, ValueError):
            return
        if guesser.is_due(self._reach):
            self._reach = max(2, min(SAMPLES_AHEAD // (worker_count() or 2), dataset._room()))
            if coming := guesser.guess(self._reach, len(dataset)):  # type: ignore[arg-type]
                dataset._hint(coming)


class PlanFeed:
    """A plan and the datasets that it covers. It travels to the workers inside those datasets."""

    def __init__(self, datasets: list[RemoteDataset]) -> None:
        self.__setstate__((Plan(), datasets))
        self.subscribe()

    def subscribe(self) -> None:
        """Become each dataset's latest plan. Its oldest gives way."""
        for number, dataset in enumerate(self._datasets):
            Client.of(dataset.cache).attach()
            others = [each for each in dataset._subscriptions if each.feed is not self]
            latest = [*others, Subscription(self, number)][-_MOST_PLANS:]
            object.__setattr__(dataset, "_subscriptions", _Subscriptions(latest))

    def __getstate__(self) -> tuple[Plan, list[RemoteDataset]]:
        return self.plan, self._datasets

    def __setstate__(self, state: tuple[Plan, list[RemoteDataset]]) -> None:
        self.plan, self._datasets = state
        self._generation = -1
        self._follower: Follower | None = None
        self._lock = threading.Lock()

    def reached(self, sample: Sample, *, whole_batch: bool) -> bool:
        """Returns whether the sample is where the plan has it."""
        if self._follower is None or self._generation != fork.generation():
            self._generation, self._lock = fork.generation(), threading.Lock()
            self._follower = Follower(self.plan, self._hint, self._room)
        if not self._lock.acquire(blocking=False):
            return True
        try:
            return self._follower.reached(sample, whole_batch=whole_batch)
        finally:
            self._lock.release()

    def _hint(self, samples: list[Sample]) -> None:
        by_dataset: dict[int, list[Any]] = {}
        for number, index in samples:
            by_dataset.setdefault(number, []).append(index)
        by_blocks = self._follower and self._follower.by_blocks
        for number, indices in by_dataset.items():
            dataset = self._datasets[number]
            if by_blocks:
                dataset._expect_blocks([each for each in indices if (number, each) in by_blocks])
            dataset._hint(indices)

    def _room(self, number: int) -> int:
        return self._datasets[number]._room()


class Subscription(NamedTuple):
    feed: PlanFeed
    number: int


class _Subscriptions(tuple[Subscription, ...]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Only a worker can follow a plan. Any other copy of a dataset starts with none."""
        return _Subscriptions, (tuple(self) if is_starting_worker() else (),)
