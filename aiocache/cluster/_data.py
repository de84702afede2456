"""Ray Data datasets whose tasks run on the node that owns their objects.

Ray Data places the tasks of one read alike, so a dataset is the union of one read for each node.
A task waits for its node rather than spill to another, where its objects would be fetched again.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiocache._core.client import Client, Keys
from aiocache._sizes import MIB
from aiocache._sync import SyncCache
from aiocache.cluster import _placement, _ray
from aiocache.cluster._cache_spec import CacheOptions, CacheSpec
from aiocache.cluster._ray import Node, ray
from aiocache.datasets._on_error import ErrorPolicy, OnError, Skipping
from aiocache.datasets._shards.samples import iter_samples
from aiocache.datasets._shards.specs import LiteralUrl, Shards
from aiocache.errors import CacheError
from aiocache.fetchers.urls import Url

#: The most in one task. Ray repeats a whole task after a failure, and downloads overlap within one.
_URLS, _SHARDS = 4096, 8
#: Tasks at a time on one node, if it has the CPUs.
_MAX_TASKS = 8
#: URLs placed at a time: each takes a score for every node.
_PLACED = 4096
_BLOCK_BYTES, _BLOCK_ROWS = 16 * MIB, 65_536
#: Caches that a worker keeps open.
_MAX_OPEN = 4

Read = Callable[[list[str]], Iterable[Any]]

_opened: dict[str, SyncCache] = {}


def read_urls(
    urls: Iterable[Url] | str,
    *,
    on_error: OnError = "raise",
    resource: str = "CPU",
    cache_options: CacheOptions | None = None,
) -> Any:
    """A `ray.data.Dataset` with a row for each URL, in no fixed order: `url` and `bytes`.

    Args:
        urls: URLs, or one pattern as for `UrlDataset`. Each object is read on the node where
            `prefetch(placement="partition")` puts it.
        on_error: "raise", "skip" an object that cannot be fetched, or a function of the exception
            that returns True to skip and False to end that task.
        resource: The nodes that have this Ray resource take part.
        cache_options: The arguments of `SyncCache`, with which each node opens its cache. `policy`
            is "epoch" unless given.
    """
    ErrorPolicy(on_error, "skip")
    spec = CacheSpec(cache_options, policy="epoch")
    read = functools.partial(_url_blocks, spec=spec, on_error=on_error)
    return _dataset("Urls", list(spec.urls(urls)), read, _URLS, resource, spec)


def read_shards(
    urls: Shards,
    *,
    last_dot: bool = False,
    select: Callable[[str], object] | None = None,
    rename: Callable[[str], str] | None = None,
    on_error: OnError = "raise",
    resource: str = "CPU",
    cache_options: CacheOptions | None = None,
) -> Any:
    """A `ray.data.Dataset` with a row for each sample of WebDataset shards: `__key__`, `__url__`,
    and a column of bytes for each extension. Shards come in no fixed order.

    Args:
        urls: A shard spec, a list of them, or the URL of a manifest.
        last_dot, select, rename, on_error: As for `iter_samples`.
        resource, cache_options: As for `read_urls`.
    """
    ErrorPolicy(on_error, "skip")
    spec = CacheSpec(cache_options, policy="epoch")
    read = functools.partial(
        _shard_blocks,
        spec=spec,
        last_dot=last_dot,
        select=select,
        rename=rename,
        on_error=on_error,
    )
    return _dataset("Shards", list(spec.shards(urls)), read, _SHARDS, resource, spec)


def _dataset(
    name: str, urls: list[str], read: Read, most: int, resource: str, spec: CacheSpec
) -> Any:
    if not urls:
        raise ValueError("No URLs were given, so there is nothing to read.")
    _ray.connect()
    shares = _shares(urls, _caches(resource, spec), spec.keys())
    first, *others = (_read_on(node, name, share, read, most) for node, share in shares.items())
    return first.union(*others) if others else first


def _caches(resource: str, spec: CacheSpec) -> dict[str, Node]:
    nodes, identify = _ray.live_nodes(resource), ray.remote(_identify)
    calls = [identify.options(**_ray.pinned_to(node)).remote(spec) for node in nodes]
    if not (named := _placement.names(_ray.results_of(nodes, calls))):
        raise CacheError("Every node died as the dataset was made. Check `ray status`.")
    return {name: nodes[position] for position, name in named.items()}


def _shares(urls: list[str], caches: dict[str, Node], keys: Keys) -> dict[Node, list[str]]:
    placement, nodes = _placement.Placement(list(caches)), list(caches.values())
    shares = collections.defaultdict(list)
    for first in range(0, len(urls), _PLACED):
        some = urls[first : first + _PLACED]
        owners = placement.owners([_placement.fingerprint(keys, url) for url in some])
        for url, owner in zip(some, owners, strict=True):
            shares[nodes[owner]].append(url)
    return shares


def _read_on(node: Node, name: str, share: list[str], read: Read, most: int) -> Any:
    import ray.data  # It takes a second, and loads pandas.

    at_once = max(1, min(_MAX_TASKS, int(node.cpus)))
    count = min(len(share), max(at_once, math.ceil(len(share) / most)))
    bounds = itertools.pairwise(len(share) * n // count for n in range(count + 1))
    tasks = [_task(read, share[low:high]) for low, high in bounds]

    class NodeDatasource(ray.data.Datasource):  # type: ignore[misc]
        def get_name(self) -> str:
            return name

        def estimate_inmemory_data_size(self) -> None:
            return None

        def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
            return tasks

    return ray.data.read_datasource(
        NodeDatasource(),
        override_num_blocks=count,
        concurrency=at_once,
        num_cpus=0,  # Actors of a later stage may hold all of the node's.
        label_selector={"ray.io/node-id": node.id},
        fallback_strategy=[{"label_selector": {}}],
    )


def _task(read: Read, urls: list[str]) -> Any:
    def read_through_cache() -> Iterable[Any]:
        return read(urls)

    unknown = dict.fromkeys(("num_rows", "size_bytes", "input_files", "exec_stats"))
    return ray.data.ReadTask(read_through_cache, ray.data.block.BlockMetadata(**unknown))


# The rest runs in Ray's workers.


def _cache(spec: CacheSpec) -> SyncCache:
    """A worker keeps a dataset's cache, and so its connections, from one task to the next."""
    if spec.id not in _opened:
        _opened[spec.id] = spec.open()
        if len(_opened) > _MAX_OPEN:
            del _opened[next(iter(_opened))]
    return _opened[spec.id]


def _identify(spec: CacheSpec) -> _placement.Identity:
    with spec.open() as cache:
        return _placement.identify(Client.of(cache).tiers)


def _url_blocks(urls: list[str], spec: CacheSpec, on_error: OnError) -> Iterator[Any]:
    cache = _cache(spec)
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


def _shard_blocks(urls: list[str], spec: CacheSpec, **how: Any) -> Iterator[Any]:
    samples = iter_samples([*map(LiteralUrl, urls)], cache=_cache(spec), **how)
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
