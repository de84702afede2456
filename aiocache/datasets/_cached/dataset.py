from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from aiocache._core.client import Client, Target, drive, stamps, values
from aiocache._formats import plain
from aiocache._process.shareable import position
from aiocache._sync import SyncCache
from aiocache.datasets._cached.buffers import Buffers
from aiocache.datasets._cached.origins import Known, Origin, Origins
from aiocache.datasets._lookahead.tracking import reading
from aiocache.datasets._on_error import ErrorPolicy, OnError
from aiocache.datasets._order.permutation import Ints
from aiocache.datasets._order.storage import Storage
from aiocache.datasets._passes import EpochCounter, Moves
from aiocache.datasets._remote import RemoteDataset, default_cache
from aiocache.errors import CacheError
from aiocache.fetchers.urls import Url
from aiocache.stores.ipc.control_block import Count
from aiocache.stores.log.records import Entry
from aiocache.stores.since import ANY_TIME


class _Batch(threading.local):
    #: For the batch that this thread is in: by index, a stored value's key, or else None.
    dataset: object = None
    keys: dict[int, bytes | None]


_current, _buffers = _Batch(), Buffers()


class Cached(RemoteDataset):
    """A map-style dataset whose samples are made once per machine, and then kept in the cache.

    An item is a copy of `dataset[index]`, or `transform` of that. A sample is made anew when its
    source changes, or the code or the values that `dataset` uses to make it, or `version`.

    Args:
        dataset: Any map-style dataset with no randomness. Its samples may be arrays, tensors and
            plain values, and lists, tuples, sets and dicts of them.
        version: A string or number. Change it when something changes that cannot be seen from
            `dataset`, such as a file that its transform opens.
        transform: The random part, which runs at each read.
        cache: By default that of `dataset`, or else the default cache with `policy="epoch"`.
        on_error: What to do when a sample fails: "raise", "substitute" another sample, or a
            function of the exception that returns True to substitute.
    """

    def __init__(
        self,
        dataset: Any,
        version: str | int | float,
        *,
        transform: Callable[[Any], Any] | None = None,
        cache: SyncCache | None = None,
        on_error: OnError = "raise",
    ) -> None:
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
            kind = type(dataset).__name__
            raise TypeError(
                f"Cached needs a dataset with an index and a length, not a {kind}."
                " For shards, use IndexedShardDataset."
            )
        if not isinstance(version, str | int | float):
            raise TypeError(f"version must be a string or a number, not {type(version).__name__}.")
        self._errors = ErrorPolicy(on_error, "substitute")
        self.dataset, self.version, self.transform = dataset, version, transform
        self._origins = Origins(dataset, version)
        self._leaves = list(self._origins.node.leaves())
        if any(isinstance(leaf, Cached) for leaf in self._leaves):
            raise TypeError("Cached cannot hold another Cached. Give it the dataset inside.")
        # The job has begun with `dataset`.
        self.cache = cache or (self._leaves[0].cache if self._leaves else default_cache())

    def __len__(self) -> int:
        return len(self.dataset)

    def urls_for(self, index: int) -> list[Url]:
        """Always empty: a stored sample needs no download."""
        return []

    def __getitem__(self, index: int) -> Any:
        return self._errors.load(self._load, position(index, len(self)), self)

    def _load(self, index: int) -> Any:
        if _current.dataset is self and index in _current.keys:
            packed = self._packed(index)
        else:
            with self._fetched([index]):
                packed = self._packed(index)
        item = plain.unpack(packed, _buffers.take)
        return item if self.transform is None else self.transform(item)

    def _packed(self, index: int) -> bytes | memoryview:
        key = _current.keys[index]
        return (key and self._stored(key)) or self._make(index)

    def _stored(self, key: bytes) -> bytes | memoryview | None:
        tiers = Client.of(self.cache).tiers
        if (view := tiers.view_quick(key, ANY_TIME, in_place=True)) is not None:
            return view
        found = tiers.get(key, ANY_TIME)
        if found is None or isinstance(found, Entry):
            return found and found.data
        return values.lookup(tiers, key)

    def _make(self, index: int) -> bytes | memoryview:
        self._origins.will_make(index)
        client, origin = Client.of(self.cache), self._origins.of(index, Known())
        if (key := origin.key() or _key_by_asking(origin)) is None:
            return self._decode(index, origin)
        with client.claim_blocking(key):
            if stored := self._stored(key):
                return stored
            passed_over = self._passed_over()
            packed = self._decode(index, origin)
            # It may be a substitute, or have been made of another version.
            if self._passed_over() == passed_over and self._origins.of(index, Known()).key() == key:
                labels = (source.keys.label(target.url) for source, target in origin.objects)
                values.add(client.tiers, key, packed, next(labels, b""))
                self._origins.has_stored(index, key)
                for source, target in origin.objects:
                    stamps.keep(source.tiers, target)
        self._discard_doubted()
        return packed

    def _discard_doubted(self) -> None:
        while self._origins.doubted:
            values.discard(Client.of(self.cache).tiers, self._origins.doubted.pop())

    def _decode(self, index: int, origin: Origin) -> bytes:
        outer = reading.dataset, reading.asked
        asked: list[tuple[object, Any]] = []
        if self._origins.is_wrapped(index):
            reading.dataset, reading.asked = self, asked
        try:
            sample = self.dataset[index]
        finally:
            reading.dataset, reading.asked = outer
            self._origins.has_made(index)
        self._origins.check_reads(index, origin, asked)
        return plain.pack(sample)

    def _passed_over(self) -> int:
        return sum(Client.of(leaf.cache).tiers.counts[Count.bad_samples] for leaf in self._leaves)

    @contextlib.contextmanager
    def _batch(self, indices: Sequence[Any]) -> Iterator[None]:
        outer = reading.dataset, reading.batch
        try:
            with self._fetched(indices, looks_ahead=True):
                reading.dataset, reading.batch = self, indices
                yield
        finally:
            reading.dataset, reading.batch = outer

    @contextlib.contextmanager
    def _fetched(self, indices: Sequence[Any], *, looks_ahead: bool = False) -> Iterator[None]:
        """Find the samples that are stored, and fetch together what the others are made of."""
        self._origins.will_read(self._positions(indices))
        self._discard_doubted()
        origins = self._origins_of(indices)
        keys = {index: origin.key() for index, origin in origins.items()}
        tiers = Client.of(self.cache).tiers
        is_at_hand = all(key and tiers.holds_quick(key) for key in keys.values())
        # Looking ahead doubles the work on keys, and is of no use while all is at hand.
        if looks_ahead and not is_at_hand:
            self._look_ahead_from(indices)
        if unsure := self._likely({n: origins[n] for n, key in keys.items() if key is None}):
            for client, targets in _by_client(origins[index] for index in unsure):
                drive(client.on_loop(_checking(targets)))
            keys |= {index: origins[index].key() for index in unsure}
        if not is_at_hand:
            listed = tiers.listed([key for key in keys.values() if key])
            keys = {index: key if key in listed else None for index, key in keys.items()}
        outer = _current.dataset, getattr(_current, "keys", {}), reading.is_led
        try:
            _current.dataset, reading.is_led = self, True
            _current.keys = dict.fromkeys(self._positions(indices)) | keys
            with contextlib.ExitStack() as stack:
                for leaf, own in _by_leaf(origins[n] for n, key in keys.items() if key is None):
                    stack.enter_context(leaf._batch(own))
                yield
        finally:
            _current.dataset, _current.keys, reading.is_led = outer

    def _positions(self, indices: Iterable[Any]) -> Iterator[int]:
        length = len(self)
        for index in indices:
            with contextlib.suppress(IndexError, TypeError):  # `__getitem__` will report it.
                yield position(index, length)

    def _origins_of(self, indices: Iterable[Any]) -> dict[int, Origin]:
        origins, known = {}, Known()
        for index in self._positions(indices):
            with contextlib.suppress(Exception):  # The read will meet the same fault.
                origins[index] = self._origins.of(index, known)
        return origins

    def _likely(self, origins: dict[int, Origin]) -> list[int]:
        """Those whose value is stored, unless their objects have changed."""
        guesses = {index: origin.key(is_guess=True) for index, origin in origins.items()}
        keys = [key for key in guesses.values() if key]
        listed = Client.of(self.cache).tiers.listed(keys) if keys else ()
        return [index for index, key in guesses.items() if key in listed]

    def _hint(self, indices: list[Any]) -> None:
        origins, tiers = self._origins_of(indices), Client.of(self.cache).tiers
        stored = [(each := origins.pop(index), each.key()) for index in self._likely(origins)]
        unsure = [origin for origin, key in stored if key is None]
        tiers.summaries([key for _, key in stored if key], read_ahead=True)
        for client, targets in _by_client(unsure):
            client.ahead(_checking(targets))
        for leaf, own in _by_leaf(origins.values()):
            leaf._hint(own)

    def _expect_blocks(self, indices: list[Any]) -> None:
        origins = self._origins_of(indices)
        stored = set(self._likely(origins))
        for leaf, own in _by_leaf(each for n, each in origins.items() if n not in stored):
            leaf._expect_blocks(own)

    def _room(self) -> int:
        return min((leaf._room() for leaf in self._leaves), default=super()._room())

    def _downloads_blocks(self) -> bool:
        return any(leaf._downloads_blocks() for leaf in self._leaves)

    def _identity(self) -> object:
        return self._origins.node.identity()

    def _recipe(self) -> object:
        return self.transform, self.version, self.dataset

    def _storage(self) -> Storage | None:
        return self._origins.node.storage()

    def _redraws(self) -> bool:
        return self._origins.node.redraws()

    def _samples_now(self) -> Ints | None:
        return self._origins.node.samples() if self._redraws() else None

    def _follow_epoch(self, counter: EpochCounter, moves: Moves) -> None:
        self._origins.node.follow_epoch(counter, moves)

    def _check_fixed_indices(self) -> None:
        self._origins.node.check_fixed_indices()


def _key_by_asking(origin: Origin) -> bytes | None:
    """For objects that are read in parts, or that no tier has kept."""
    with contextlib.suppress(CacheError):  # The read will report it.
        for client, target in origin.objects:
            drive(client.size(target.url))
    return origin.key()


def _checking(targets: list[Target]) -> Callable[[Client], Any]:
    """A failure is left for the read to meet."""

    async def check(client: Client) -> None:
        await asyncio.gather(*map(client.check, targets), return_exceptions=True)

    return check


def _by_client(origins: Iterable[Origin]) -> list[tuple[Client, list[Target]]]:
    grouped: dict[Client, dict[bytes, Target]] = {}
    for origin in origins:
        for client, target in origin.objects:
            if target.key:
                grouped.setdefault(client, {})[target.key] = target
    return [(client, list(targets.values())) for client, targets in grouped.items()]


def _by_leaf(origins: Iterable[Origin]) -> list[tuple[RemoteDataset, list[Any]]]:
    grouped: dict[int, tuple[RemoteDataset, list[Any]]] = {}
    for origin in origins:
        for leaf, index in origin.samples:
            grouped.setdefault(id(leaf), (leaf, []))[1].append(index)
    return list(grouped.values())
