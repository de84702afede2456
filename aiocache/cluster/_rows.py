"""What a read task does on its node: objects or samples, through the cache, into Arrow blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from aiocache._core import seam
from aiocache._sizes import MIB
from aiocache._sync import SyncCache
from aiocache.cluster import _placement
from aiocache.cluster._recipe import Recipe
from aiocache.datasets._on_error import ErrorPolicy, OnError, Skipping
from aiocache.datasets._shards.samples import iter_samples
from aiocache.datasets._shards.specs import Literally

_BLOCK_BYTES, _BLOCK_ROWS = 16 * MIB, 65_536
_MOST_OPEN = 4

_opened: dict[str, SyncCache] = {}


def _cache(recipe: Recipe) -> SyncCache:
    """A worker keeps a dataset's cache, and so its connections, from one task to the next."""
    if recipe.id not in _opened:
        _opened[recipe.id] = recipe.open()
        if len(_opened) > _MOST_OPEN:
            del _opened[next(iter(_opened))]
    return _opened[recipe.id]


def identify(recipe: Recipe) -> _placement.Identity:
    with recipe.open() as cache:
        return _placement.identify(seam.tiers(cache))


def of_urls(urls: list[str], recipe: Recipe, on_error: OnError) -> Iterator[Any]:
    cache = _cache(recipe)
    skipping = Skipping(ErrorPolicy(on_error, "skip"), cache)

    def rows() -> Iterator[dict[str, Any]]:
        good = 0
        stream = cache.stream(urls, ordered=False, return_exceptions=True)
        with contextlib.closing(stream):
            for url, data in stream:
                if not isinstance(data, Exception):
                    good += 1
                    yield {"url": url, "bytes": data}
                elif not skipping.goes_on(data, good, is_shard=False):
                    return

    return _blocks(rows(), ("url",))


def of_shards(urls: list[str], recipe: Recipe, **how: Any) -> Iterator[Any]:
    samples = iter_samples([*map(Literally, urls)], cache=_cache(recipe), **how)
    return _blocks(samples, ("__key__", "__url__"))


def _blocks(rows: Iterable[dict[str, Any]], text: tuple[str, ...]) -> Iterator[Any]:
    block: list[dict[str, Any]] = []
    size = 0
    for row in rows:
        block.append(row)
        size += sum(map(len, row.values()))
        if size >= _BLOCK_BYTES or len(block) >= _BLOCK_ROWS:
            yield _table(block, text)
            block, size = [], 0
    if block:
        yield _table(block, text)


def _table(rows: list[dict[str, Any]], text: tuple[str, ...]) -> Any:
    """A member that a sample lacks is null."""
    import pyarrow

    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        if name in text:
            columns[name] = pyarrow.array(map(_unicode, values), pyarrow.string())
        else:
            columns[_unicode(name)] = pyarrow.array(values, pyarrow.large_binary())
    return pyarrow.table(columns)


def _unicode(name: Any) -> str:
    """Arrow takes only UTF-8, and a tar's names may be anything."""
    return str(name).encode("utf-8", "backslashreplace").decode()
