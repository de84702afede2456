from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from aiocache._core.client import Client, drive
from aiocache._formats import braces
from aiocache._process.shareable import Strings
from aiocache._sync import SyncCache
from aiocache.datasets._on_error import ErrorPolicy, OnError
from aiocache.datasets._remote import RemoteDataset, default_cache
from aiocache.fetchers.globs import is_pattern
from aiocache.fetchers.urls import Url, as_text, each_url, identity, split

_URLS_COMPARED = 2048


def list_urls(pattern: str, *, cache: SyncCache | None = None) -> list[str]:
    """The URLs that a pattern stands for, in the order that a dataset gives them.

    Braces are expanded in their own order. A bucket's prefix, such as "s3://bucket/train/", or a
    glob in one is listed in sorted order, and must match something.
    """
    cache = default_cache() if cache is None else cache
    if not isinstance(cache, SyncCache):
        raise TypeError(f"cache must be a SyncCache, not {type(cache).__name__}.")
    Client.of(cache).begin_job()  # For the dataset that will be made of them.
    return list(_expand(as_text(pattern), cache))


def _expand(pattern: str, cache: SyncCache) -> Iterator[str]:
    for name in braces.expand(pattern):
        if is_pattern(name):
            yield from drive(Client.of(cache).matches(name))
        else:
            yield name


class UrlDataset(RemoteDataset):
    """A map-style dataset with one URL per sample. An item is `bytes`, or `transform(bytes)`.

    Args:
        urls: URLs or local paths, read once into flat buffers. Or one pattern, as a string: a
            bucket's prefix or glob, such as "s3://bucket/train/*.jpg", or a URL with braces.
        cache: By default, the default cache with `policy="epoch"`.
        on_error: What to do when fetching or transforming a sample fails: "raise", "substitute"
            another sample, or a function of the exception that returns True to substitute.
    """

    def __init__(
        self,
        urls: Iterable[Url] | str,
        *,
        cache: SyncCache | None = None,
        transform: Callable[[bytes], Any] | None = None,
        on_error: OnError = "raise",
    ) -> None:
        self._errors = ErrorPolicy(on_error, "substitute")
        super().__init__(cache=cache)
        if isinstance(urls, str) and (is_pattern(urls) or "{" in urls):
            urls = _expand(urls, self.cache)
        self._urls = Strings(map(as_text, each_url(urls)))
        self.transform = transform

    def __len__(self) -> int:
        return len(self._urls)

    def urls_for(self, index: int) -> list[str]:
        return [self._urls[self._urls.position(index)]]

    def __getitem__(self, index: int) -> Any:
        return self._errors.load(self._load, self._urls.position(index), self)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """What look-ahead has fetched is read by its key, past the calls around `__getitem__`."""
        is_plain = type(self) is UrlDataset and not self._errors.substitutes
        if not is_plain or (urls := self._urls.take(indices)) is None:
            return super().__getitems__(indices)
        with self._fetching(indices, urls):
            window, transform = self._read_state().window, self.transform
            if window is None or not (arrived := window.arrived()):
                return [self[index] for index in indices]
            items, get = [], Client.of(self.cache).tiers.get_quick
            for index, url in zip(indices, urls, strict=True):
                if (target := arrived.get(url)) and (entry := get(target.key, target.since)):
                    data = entry.data
                    items.append(data if transform is None else self._use(url, transform, data))
                else:
                    items.append(self[index])
            return items

    def _urls_of(self, indices: Iterable[Any]) -> list[Url]:
        urls = self._urls.take(indices := list(indices)) if type(self) is UrlDataset else None
        return [*urls] if urls else super()._urls_of(indices)

    def _identity(self) -> object:
        """Some of the URLs, without their hosts: a mirror has the same data."""
        some = range(0, len(self._urls), len(self._urls) // _URLS_COMPARED + 1)
        return [split(identity(self._urls[index]))[1] for index in some]

    def _load(self, index: int) -> Any:
        url = self._urls[index]
        return self.cache.get(url) if self.transform is None else self._use(url, self.transform)
