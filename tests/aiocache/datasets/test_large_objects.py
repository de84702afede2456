"""Datasets whose objects are far larger than images."""

import tracemalloc

import pytest

from aiocache import HttpOptions
from aiocache._core import held as batches
from aiocache.datasets import Lookahead, UrlDataset
from tests.aiocache.datasets.samples import shuffled
from tests.origin import Reply, content
from tests.support import MB, until


def copies(origin, count, size):
    origin.always["*"] = Reply(body=content(size), etag=False)
    return [f"{origin.base}/{n}" for n in range(count)]


def test_a_batch_of_large_objects_is_read_one_at_a_time(origin, cache):
    held = []

    def weigh(data):
        held.append(tracemalloc.get_traced_memory()[0])
        return data == content(9 * MB)

    dataset = UrlDataset(copies(origin, 8, 9 * MB), cache=cache, transform=weigh)
    tracemalloc.start()
    try:
        for _ in ("downloaded", "cached"):
            assert dataset.__getitems__([5, 2, 7, 0, 3, 6, 1, 4]) == [True] * 8
    finally:
        tracemalloc.stop()
    assert max(held) < 4 * 9 * MB
    assert len(origin.log) == 8


def test_large_objects_beyond_those_kept_open_come_from_the_cache(origin, cache, monkeypatch):
    monkeypatch.setattr(batches, "MOST_OPEN", 1)
    dataset = UrlDataset(copies(origin, 3, 9 * MB), cache=cache, transform=len)
    assert dataset.__getitems__([2, 0, 1]) == [9 * MB] * 3
    assert len(origin.log) == 3


@pytest.mark.parametrize("whole_batches", [True, False])
def test_look_ahead_is_cut_back_once_the_size_is_known(origin, open_cache, whole_batches):
    http = HttpOptions(concurrency=8)
    cache = open_cache(memory="128MB", shared=0, disk="256MB", policy="epoch", http=http)
    dataset = UrlDataset(copies(origin, 200, 9 * MB), cache=cache, transform=len)
    batch = next(ahead := iter(Lookahead(shuffled(200, 2), dataset)))
    sizes = dataset.__getitems__(batch) if whole_batches else [dataset[n] for n in batch]
    assert sizes == [9 * MB] * 2
    [engine] = cache._handle._engines.values()
    until(lambda: not (engine.scheduler.waiting or engine.scheduler._running()))
    assert len(origin.log) < 80  # At the size first guessed, there was room for 122.
    assert dataset.__getitems__(next(ahead)) == [9 * MB] * 2
