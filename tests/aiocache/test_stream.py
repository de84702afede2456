import asyncio
import itertools
import threading
import tracemalloc

import pytest

from aiocache import Cache, NotFoundError
from aiocache._core import streaming
from tests.origin import Reply, content
from tests.support import KB, MB, until


def test_order_is_kept_unless_waived(origin, cache):
    objects, go = origin.add_many(40, KB), threading.Event()
    slow = origin.add("/slow", b"slow", Reply(wait=go))
    cache.get_many(list(objects)[::3])
    ordered, unordered = (
        cache.stream([slow, *objects]),
        cache.stream([slow, *objects], ordered=False),
    )
    assert dict(itertools.islice(unordered, 40)) == objects
    go.set()
    assert list(unordered) == [(slow, b"slow")]
    assert list(ordered) == [(slow, b"slow"), *objects.items()]
    assert len(origin.log) == 41


def test_errors_come_in_their_turn(origin, cache):
    good, missing = origin.add("/a", b"a"), origin.base + "/missing"
    results = [data for _, data in cache.stream([missing, good, 7, good], return_exceptions=True)]
    assert [type(each) for each in results] == [NotFoundError, bytes, TypeError, bytes]

    def failing_list():
        yield good
        raise KeyError

    for urls, error in ([good, missing, good], NotFoundError), (failing_list(), KeyError):
        stream = cache.stream(urls)
        assert next(stream) == (good, b"a")
        with pytest.raises(error):
            next(stream)
    assert list(cache.stream([])) == []
    with pytest.raises(TypeError, match=r"\[url\]"):
        next(cache.stream(good))


@pytest.mark.parametrize("ordered", [True, False])
def test_an_endless_list_is_read_a_bounded_way_ahead(origin, cache, monkeypatch, ordered):
    monkeypatch.setattr(streaming, "AHEAD_BYTES", 2 * MB)
    origin.always["*"], numbers = Reply(body=content(100 * KB)), itertools.count()
    stream = cache.stream((f"{origin.base}/{n}" for n in numbers), ordered=ordered)
    assert len(dict(itertools.islice(stream, 60))) == 60
    stream.close()
    assert 70 <= next(numbers) <= 60 + 21


@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_a_run_of_larger_objects_waits_outside_memory(origin, open_cache, monkeypatch, framing):
    """At the origin if it tells their sizes, or else in the cache."""
    monkeypatch.setattr(streaming, "AHEAD_BYTES", 2 * MB)
    cache, small, large = (
        open_cache(memory=0),
        origin.add_many(4, 10),
        origin.add_many(30, MB, "/l"),
    )
    cache.get_many(small)
    origin.always["*"] = Reply(framing=framing)
    tracemalloc.start()
    try:
        stream = cache.stream([*small, *large])
        assert dict(itertools.islice(stream, 4)) == small
        origin.wait_for(lambda: len(origin.log) > 6)
        [engine] = cache._handle._engines.values()
        until(lambda: not (engine.scheduler.waiting or engine.scheduler._running()))
        until(lambda: tracemalloc.get_traced_memory()[0] < 20 * MB, timeout=5)
        # The next to be read is always let in, even if its reply finds the window full.
        assert sum(map(cache.contains, large)) in ((3, 4) if framing == "length" else (30,))
    finally:
        tracemalloc.stop()
    assert dict(stream) == large
    assert len(origin.log) == 34


def test_with_no_tier_nothing_is_fetched_twice(origin, open_cache, monkeypatch):
    monkeypatch.setattr(streaming, "AHEAD_BYTES", KB)
    objects = origin.add_many(20, 10 * KB)
    assert dict(open_cache(memory=0, shared=0, disk=0).stream(objects)) == objects
    assert len(origin.log) == 20


def test_a_break_ends_the_downloads_ahead(origin, cache):
    stuck = [origin.add(f"/{n}", b"data", Reply(wait=threading.Event())) for n in range(5)]
    for _ in cache.stream([origin.add("/first", b""), *stuck]):
        origin.wait_for(lambda: len(origin.log) == 6)
        break
    until(lambda: not cache._handle.tiers.claims.is_claimed(cache._handle.keys.of_url(stuck[-1])))
    assert cache.get_many(stuck) == [b"data"] * 5
    assert cache.stats().retries == 0


def test_the_list_may_use_the_cache(origin, cache):
    objects = origin.add_many(5, 10)
    index = origin.add("/index", "\n".join(objects).encode())

    def listed():
        yield from cache.get(index).decode().split()

    assert dict(cache.stream(listed())) == objects


@pytest.mark.parametrize("ordered", [True, False])
async def test_an_async_list_may_wait_for_the_consumer(origin, directory, ordered):
    for n in range(5):
        origin.add(f"/{n}", f"{origin.base}/{n + 1}".encode() * (n < 4))
    found = asyncio.Queue()
    found.put_nowait(f"{origin.base}/0")

    async def listed():
        while url := await found.get():
            yield url

    async with Cache(directory) as cache:
        async for _, data in cache.stream(listed(), ordered=ordered):
            found.put_nowait(data.decode())
    assert len(origin.log) == 5
