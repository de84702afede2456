"""`prefetch` for a whole cluster."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, cast

from aiocache._core.prefetching import PrefetchReport
from aiocache.cluster import _ray
from aiocache.cluster._dispatch import Dispatcher
from aiocache.cluster._members import PLACEMENTS, Members
from aiocache.cluster._messages import Wanted
from aiocache.cluster._recipe import CacheOptions, Recipe
from aiocache.datasets._shards.specs import Shards
from aiocache.fetchers.urls import redact

_BATCH, _FAILURES_KEPT = 1024, 1000


@dataclass(frozen=True, slots=True)
class ClusterReport(PrefetchReport):
    """Each object counts once. It was `downloaded` if it came from the origin, `already_cached` if
    any node had it, and is `not_kept` if a node that should have it does not. `failures` has
    those too, with the node's name."""

    #: The caches that took part.
    nodes: int
    #: Those that died, each as its host and the start of its Ray id.
    lost_nodes: tuple[str, ...]
    #: Objects that went from node to node, once for each node that they went to.
    copied: int
    copied_bytes: int

    @property
    def ok(self) -> bool:
        """Whether every object is where it belongs, and every node saw the prefetch through."""
        return not (self.failed or self.not_kept or self.lost_nodes)


def prefetch(
    urls: Shards,
    *,
    placement: Literal["replicate", "partition"] = "replicate",
    tar: bool = False,
    resource: str = "CPU",
    cache_options: CacheOptions | None = None,
) -> ClusterReport:
    """Fill the caches of a Ray cluster's nodes, asking the origin once for each missing object.

    Args:
        urls: Any number of URLs, or one pattern as for `UrlDataset`. With `tar`, a shard spec,
            a list of them, or a manifest.
        placement: "replicate" leaves every object on every node, and "partition" on one.
        tar: The objects are tar shards: validate and index each.
        resource: The nodes that have this Ray resource take part.
        cache_options: The arguments of `SyncCache`, with which each node opens its cache.
    """
    if placement not in PLACEMENTS:
        raise ValueError(f'placement={placement!r} is not known. Use "replicate" or "partition".')
    recipe = Recipe(cache_options)
    given = recipe.shards(urls) if tar else recipe.urls(cast(str, urls))
    failures: list[tuple[str, Exception]] = []

    def note(url: str, _digest: str | None, error: Exception) -> None:
        if len(failures) < _FAILURES_KEPT:
            failures.append((redact(url), error))

    _ray.connect()
    with (
        contextlib.closing(Members(recipe, placement, tar, resource)) as members,
        contextlib.closing(Dispatcher(members, recipe.keys(), note)) as dispatcher,
    ):
        dispatcher.run(_batches(given))
    tally = dispatcher.tally()
    return ClusterReport(
        total=tally.downloaded + tally.already_cached + tally.failed,
        failures=tuple(failures),
        nodes=len(members.nodes),
        lost_nodes=tuple(dispatcher.lost()),
        **vars(tally),
    )


def _batches(rest: Iterator[str]) -> Iterator[list[Wanted]]:
    while batch := list(itertools.islice(rest, _BATCH)):
        yield [(url, None) for url in batch]
