from __future__ import annotations

import bisect
import contextlib
import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from aiocache._core.client import Client, drive
from aiocache._formats.tar_samples import NamingRules, Sample, checked_transform
from aiocache._process import fork
from aiocache._process.shareable import position
from aiocache._sync import SyncCache
from aiocache.datasets._lookahead.scatter import ScatterWatch
from aiocache.datasets._on_error import ErrorPolicy, OnError
from aiocache.datasets._order.storage import USUAL_SAMPLE, Storage
from aiocache.datasets._remote import RemoteDataset
from aiocache.datasets._shards.access import RandomAccess, SampleId
from aiocache.datasets._shards.indexer import Indexer
from aiocache.datasets._shards.manifest import ShardInfo
from aiocache.datasets._shards.specs import ShardList, Shards, last_name
from aiocache.fetchers.urls import Url, is_remote

_COMPRESSED = re.compile(r"(?i)\.(t?gz|t?bz2?|t?xz|t?zstd?)$")
#: What a compressed shard is taken to need in the cache, over its size, if nothing tells.
_GROWTH = 4


class IndexedShardDataset(RemoteDataset):
    """A map-style dataset over WebDataset shards. An item is a sample, or `transform(sample)`.

    Shards that no manifest counts are indexed here, once per machine. After that, a sample of a
    plain shard that is not cached costs one range request, or under `aiocache.torch.DataLoader` a
    share of a long one. A compressed shard is downloaded whole and unpacked into the cache when its
    first sample is read.

    Args:
        urls: A shard spec, a list of them, or the URL of a manifest.
        cache: By default, the default cache with `policy="epoch"`.
        on_error: "raise", "substitute" another sample, or a function of the exception that returns
            True to substitute. A shard that is found bad or missing here then counts as empty.
        last_dot, select, rename, views: As for `iter_samples`.
    """

    def __init__(
        self,
        urls: Shards,
        *,
        cache: SyncCache | None = None,
        transform: Callable[[Sample], Any] | None = None,
        on_error: OnError = "raise",
        last_dot: bool = False,
        select: Callable[[str], object] | None = None,
        rename: Callable[[str], str] | None = None,
        views: bool = False,
    ) -> None:
        super().__init__(cache=cache)
        self.transform = checked_transform(transform)
        self._errors = ErrorPolicy(on_error, "substitute")
        self._views = views
        naming = NamingRules(last_dot, select, rename)
        self._indexer = Indexer(self.cache, naming, keeps_bad=on_error != "raise")
        self._shards = self._indexer.count_all(
            drive(ShardList(Client.of(self.cache), urls).all()),
            lambda error: self._errors.passes_over(error, self.cache),
        )
        counts = (shard.samples or 0 for shard in self._shards)
        self._firsts = array("q", itertools.accumulate(counts, initial=0))
        self._length = self._firsts[-1]
        self._files = _storage_of(self._shards)
        packed = np.flatnonzero(list(map(_is_compressed, self._shards)))
        size, samples = (
            int(each[packed].sum()) for each in (self._files.sizes, self._files.counts)
        )
        self._scatter = ScatterWatch(self.cache, size, samples, len(packed), "compressed shard")
        self._opened: RandomAccess | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def __len__(self) -> int:
        return self._length

    def urls_for(self, index: int) -> list[str]:
        """Always empty: a sample is only a part of its shard."""
        return []

    def __getitem__(self, index: int) -> Any:
        if type(index) is not int or not 0 <= index < self._length:
            index = position(index, self._length)
        return self._errors.load(self._load, index, self)

    def _load(self, index: int) -> Any:
        firsts, access = self._firsts, self._opened
        if access is None or access.generation != fork.generation():
            access = self._access()
        number = bisect.bisect_right(firsts, index) - 1
        sample = access.read(number, index - firsts[number])
        return sample if self.transform is None else self.transform(sample)

    def _access(self) -> RandomAccess:
        access = self._opened
        if access is None or access.generation != fork.generation():
            access = self._opened = RandomAccess(
                self._indexer, self._shards, self._files.blocks.tolist(), self._views
            )
        return access

    def _elsewhere(self, indices: Iterable[Any]) -> list[SampleId]:
        return self._access().missing(self._places(indices))

    def _places(self, indices: Iterable[Any]) -> Iterator[SampleId]:
        for index in indices:
            try:
                index = position(index, self._length)
            except (IndexError, TypeError):
                continue  # `__getitem__` will report it.
            number = bisect.bisect_right(self._firsts, index) - 1
            yield number, index - self._firsts[number]

    @contextlib.contextmanager
    def _batch(self, indices: Sequence[Any]) -> Iterator[None]:
        access, places = self._access(), self._elsewhere(indices)
        self._read_state().has_missed |= bool(places) or self._scatter.is_on
        with super()._batch(indices):
            if places:
                access.batch = self._indexer.run(
                    lambda: access.fetch_all(self._indexer.client, places, keep=True)
                )
            try:
                yield
            finally:
                access.batch = {}

    def _look_ahead_from(self, indices: Sequence[Any]) -> None:
        if self._subscriptions or (self._opened is not None and self._opened.has_missed):
            super()._look_ahead_from(indices)
        if self._scatter.is_on and not self._access().reads_blocks:
            self._scatter.saw(number for number, _ in self._places(indices))

    def _hint(self, indices: list[Any]) -> None:
        access = self._access()
        if places := access.not_coming(self._elsewhere(indices)):
            Client.of(self.cache).ahead(lambda client: access.fetch_all(client, places, keep=False))

    def _expect_blocks(self, indices: list[Any]) -> None:
        self._access().want_blocks(self._places(indices))

    def _known_size(self) -> float | None:
        if self._access().reads_blocks:
            return int(self._files.sizes.sum()) / self._length
        return None

    def _downloads_blocks(self) -> bool:
        return any(is_remote(shard.url) or _is_compressed(shard) for shard in self._shards)

    def _recipe(self) -> object:
        naming = self._indexer.naming
        return self.transform, naming.last_dot, naming.select, naming.rename

    def _origin_of(self, index: int) -> tuple[object, list[Url]]:
        [(number, sample)] = self._places([index])
        shard = self._shards[number]  # An open shard is read on after it has been replaced.
        return (sample, shard.digest), [shard.url]

    def _contents(self) -> object:
        return [(shard.digest, shard.samples) for shard in self._shards]

    def _storage(self) -> Storage:
        return self._files

    def _identity(self) -> object:
        """The index of a local file holds its inode and time, which a copy does not keep."""
        names = [
            (last_name(each.url), each.digest if each.published or is_remote(each.url) else None)
            for each in self._shards
        ]
        return names, [column.tolist() for column in self._files[:3]]


def _is_compressed(shard: ShardInfo) -> bool:
    if shard.whole and shard.size:
        return shard.whole > shard.size
    return bool(_COMPRESSED.search(last_name(shard.url)))


def _storage_of(shards: list[ShardInfo]) -> Storage:
    """A shard with no index is downloaded whole to make one. The manifests of wids and of 1.0.0
    tell of compression only by the shards' names."""
    counts, sizes, can_cut = [], [], []
    for shard in shards:
        size = shard.size or (shard.samples or 0) * USUAL_SAMPLE
        whole = shard.whole or (_COMPRESSED.search(last_name(shard.url)) and size * _GROWTH)
        counts.append(shard.samples or 0)
        sizes.append(whole or size)
        can_cut.append(bool(shard.digest) and not whole)
    return Storage.of_files(np.array(counts), np.array(sizes), np.array(can_cut))
