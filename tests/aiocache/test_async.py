"""`Cache`, on the caller's own loop."""

import asyncio
import os
import threading

import pytest

from aiocache import Cache, CacheError, NotFoundError
from tests.origin import Reply, content
from tests.support import MB, run_python


@pytest.fixture
async def cache(directory):
    before = asyncio.all_tasks()
    async with Cache(directory) as opened:
        yield opened
        assert opened._handle.closed or (await opened.verify()).ok
    assert len(asyncio.all_tasks()) == len(before)


@pytest.mark.parametrize("size", [0, 1000, 9 * MB])
async def test_every_method(origin, cache, size):
    data = content(size)
    urls = [origin.add(f"/{n}", data) for n in range(8)]
    assert await cache.get(urls[0]) == data
    assert await cache.view(urls[1]) == data
    assert await cache.get_many(urls[:3]) == [data] * 3
    assert [item async for item in cache.stream(urls[2:4])] == [(url, data) for url in urls[2:4]]
    async with cache.open(urls[4]) as file:
        assert await file.read(10) + await file.read() == data
    async with cache.path(urls[5]) as path:
        assert path.read_bytes() == data
    assert await cache.resolve([await cache.ref(urls[6])]) == [data]
    report = await cache.prefetch(urls)
    assert (report.ok, report.downloaded, report.already_cached) == (True, 1, 7)
    assert (await cache.contains(urls[7]), await cache.size(urls[7])) == (True, size)
    assert await cache.get(urls[7], start=5, stop=9) == data[5:9]
    assert len(origin.log) == (await cache.stats()).downloads == 8
    await cache.invalidate(urls[0])
    assert not await cache.contains(urls[0])
    await cache.put("k", data)
    assert await cache.lookup("k") == data
    await cache.discard("k")
    assert await cache.lookup("k") is None
    await cache.clear()
    assert not await cache.contains(urls[1])


async def test_local_files(cache, tmp_path):
    (path := tmp_path / "lines.txt").write_bytes(b"one\ntwo\n")
    assert await cache.get(path, start=4) == b"two\n"
    async with cache.open(path) as file:
        assert await file.readline() == b"one\n"
        assert file.seek(-2, os.SEEK_END) == 6
        assert await file.read() == b"o\n"
    with pytest.raises(NotFoundError):
        await cache.get(tmp_path / "gone")


async def test_many_tasks_cause_one_download(origin, cache):
    url = origin.add("/a", b"data", Reply(delay=0.02))
    assert await asyncio.gather(*(cache.get(url) for _ in range(200))) == [b"data"] * 200
    assert len(origin.log) == 1


async def test_a_cancelled_reader_does_not_take_the_download_from_the_others(origin, cache):
    go = threading.Event()
    url = origin.add("/a", b"data", Reply(wait=go))
    first = asyncio.create_task(cache.get(url))
    await asyncio.to_thread(origin.wait_for, lambda: origin.log)
    second = asyncio.create_task(cache.get(url))
    pending = cache._handle.engine().scheduler.downloads.values()
    while sum(len(download.waiters) for download in pending) < 2:
        await asyncio.sleep(0.001)
    first.cancel()
    go.set()
    assert await second == b"data"
    assert first.cancelled()
    assert len(origin.log) == 1


@pytest.mark.parametrize("is_async", [False, True])
async def test_make_runs_once(cache, is_async):
    calls = []

    def make():
        calls.append(1)
        return b"made"

    async def make_later():
        await asyncio.sleep(0.01)
        return make()

    asks = (cache.get_or_put("k", make_later if is_async else make) for _ in range(20))
    assert await asyncio.gather(*asks) == [b"made"] * 20
    assert calls == [1]


async def test_hints_return_at_once_and_fetch_in_the_background(origin, cache):
    go = threading.Event()
    origin.always["*"] = Reply(wait=go)
    objects = origin.add_many(10, 10)
    assert cache.hint([*objects, "nonsense://", origin.base + "/gone"]) is None
    await asyncio.to_thread(origin.wait_for, lambda: len(origin.log) == 11)
    go.set()
    assert await cache.get_many(objects) == list(objects.values())
    assert len(origin.log) == 11


async def test_async_iterables(origin, cache):
    objects = origin.add_many(5, 10)

    async def urls():
        for url in objects:
            yield url

    assert (await cache.prefetch(urls())).downloaded == 5
    assert {url: data async for url, data in cache.stream(urls())} == objects


async def test_close_ends_the_reads_under_way(origin, cache):
    url = origin.add("/a", b"data", Reply(wait=threading.Event()))
    reading = asyncio.create_task(cache.get(url))
    await asyncio.to_thread(origin.wait_for, lambda: origin.log)
    await cache.close()
    with pytest.raises(CacheError, match="closed"):
        await reading


def test_one_cache_serves_several_loops_and_may_be_left_open(origin, directory):
    code = """
        import asyncio, sys
        from aiocache import Cache
        cache = Cache(sys.argv[1])
        for url in sys.argv[2:]:
            print(asyncio.run(cache.get(url)).decode())
    """
    urls = [origin.add("/a", b"a"), origin.add("/b", b"b")]
    assert run_python(code, directory, *urls).split() == ["a", "b"]


async def test_the_blocking_handle_works_inside_a_running_loop(origin, open_cache):
    """As in a notebook."""
    cache, objects = open_cache(), origin.add_many(3, 10)
    assert dict(cache.stream(objects)) == objects
    assert cache.prefetch(objects).already_cached == 3
