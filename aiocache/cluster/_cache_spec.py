"""How each node opens its own cache."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from aiocache._core.client import Client, Keys, check_settings
from aiocache._sync import SyncCache
from aiocache.datasets._shards.specs import Shards
from aiocache.datasets._shards.tools import shard_urls
from aiocache.datasets._urls import list_urls
from aiocache.fetchers.globs import is_pattern
from aiocache.fetchers.urls import Url, as_text, each_url
from aiocache.stores import folder

CacheOptions = Mapping[str, Any]


class CacheSpec:
    """The driver's settings, so that all agree on keys, with a folder that each node resolves."""

    def __init__(self, options: CacheOptions | None, **defaults: Any) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(
                "cache_options must be a dict of SyncCache's arguments, since each node opens a"
                f" cache of its own, not {type(options).__name__}."
            )
        try:
            bound = inspect.signature(SyncCache).bind(**{**defaults, **(options or {})})
        except TypeError as error:
            raise TypeError(f"cache_options takes the arguments of SyncCache: {error}.") from None
        bound.apply_defaults()
        self.id = uuid.uuid4().hex
        self._directory = bound.arguments["directory"]
        self._settings = check_settings(**bound.arguments)

    def keys(self) -> Keys:
        return Keys(self._settings)

    def open(self, **changes: Any) -> SyncCache:
        changes = {"directory": folder.resolve(self._directory), "created": time.time(), **changes}
        config = self._settings.tier_config._replace(**changes)
        cache = SyncCache.__new__(SyncCache)
        cache.__setstate__(dataclasses.replace(self._settings, tier_config=config))
        Client.of(cache).attach(quiet=False)
        return cache

    @contextlib.contextmanager
    def temporary_cache(self) -> Iterator[SyncCache]:
        """For the driver to read lists and manifests with. It runs on a node, and if it opened that
        node's cache first, the budgets stored there would stand against the ones asked for."""
        with (
            tempfile.TemporaryDirectory(prefix="aiocache-") as scratch,
            self.open(directory=folder.resolve(scratch), shared=0, disk=0) as cache,
        ):
            yield cache

    def urls(self, given: Iterable[Url] | str) -> Iterator[str]:
        if isinstance(given, str) and (is_pattern(given) or "{" in given):
            with self.temporary_cache() as cache:
                return iter(list_urls(given, cache=cache))
        return map(as_text, each_url(given))

    def shards(self, given: Shards) -> Iterator[str]:
        with self.temporary_cache() as cache:
            return iter(list(shard_urls(cache, given)))
