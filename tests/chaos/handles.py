"""`Cache` and `SyncCache` behind one awaited interface, so that each step is written once."""

import contextlib

from aiocache import Cache, SyncCache
from aiocache.datasets import aiter_samples, iter_samples


class Awaited:
    def __init__(self, directory, **options):
        self.cache = Cache(directory, **options)

    def __getattr__(self, name):
        return getattr(self.cache, name)

    def samples(self, urls, **options):
        return aiter_samples(urls, cache=self.cache, **options)


class Blocking:
    """Its calls block the loop of the thread that awaits them, which has nothing else to do."""

    def __init__(self, directory, **options):
        self.cache = SyncCache(directory, **options)
        self.hint = self.cache.hint

    def __getattr__(self, name):
        setattr(self, name, _awaited(getattr(self.cache, name)))
        return getattr(self, name)

    def stream(self, urls, **options):
        return _one_by_one(self.cache.stream(urls, **options))

    def samples(self, urls, **options):
        return _one_by_one(iter_samples(urls, cache=self.cache, **options))

    @contextlib.asynccontextmanager
    async def open(self, url):
        with self.cache.open(url) as file:
            yield _File(file)

    @contextlib.asynccontextmanager
    async def path(self, url):
        with self.cache.path(url) as path:
            yield path


class _File:
    def __init__(self, file):
        self.read, self.seek = _awaited(file.read), file.seek


def _awaited(function):
    async def call(*args, **options):
        return function(*args, **options)

    return call


async def _one_by_one(generator):
    with contextlib.closing(generator):
        for item in generator:
            yield item
