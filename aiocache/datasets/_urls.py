from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from aiocache._core.keys import Url, as_text
from aiocache._core.operations import each_url
from aiocache._sync import SyncCache
from aiocache.datasets._errors import ErrorPolicy, OnError
from aiocache.datasets._remote import RemoteDataset
from aiocache.datasets._shareable import Strings


class UrlDataset(RemoteDataset):
    """A map-style dataset with one URL per sample. An item is `bytes`, or `transform(bytes)`.

    Args:
        urls: URLs or local paths, read once into flat buffers.
        cache: By default, the default cache with `policy="epoch"`.
        on_error: What to do when fetching or transforming a sample fails: "raise", "substitute"
            another sample, or a function of the exception that returns True to substitute.
    """

    def __init__(
        self,
        urls: Iterable[Url],
        *,
        cache: SyncCache | None = None,
        transform: Callable[[bytes], Any] | None = None,
        on_error: OnError = "raise",
    ) -> None:
        self._errors = ErrorPolicy(on_error, "substitute")
        self._urls = Strings(map(as_text, each_url(urls)))
        self.transform = transform
        super().__init__(cache=cache)

    def __len__(self) -> int:
        return len(self._urls)

    def urls_for(self, index: int) -> list[str]:
        return [self._urls[self._urls.position(index)]]

    def __getitem__(self, index: int) -> Any:
        return self._errors.load(self._load, self._urls.position(index), len(self), self.cache)

    def _load(self, index: int) -> Any:
        data = self.cache.get(self._urls[index])
        return data if self.transform is None else self.transform(data)
