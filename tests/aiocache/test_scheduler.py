"""Priorities, tickets, and the machine's connections to a host."""

import asyncio
import hashlib
import threading
import time

import pytest

from aiocache import Cache, HttpOptions
from aiocache.datasets import Lookahead, UrlDataset
from aiocache.stores import mover
from aiocache.stores.ipc import claims
from aiocache.stores.tiers import Tiers
from tests.origin import Reply, content
from tests.stores.helpers import tiers_of
from tests.support import MB, in_forks, until


def test_demand_goes_before_look_ahead_and_that_before_hints(origin, open_cache):
    cache, go = open_cache(http=HttpOptions(concurrency=1)), threading.Event()
    cache.hint([origin.add("/stuck", b"", Reply(wait=go))])
    origin.wait_for(lambda: origin.log)
    [engine] = cache._handle._engines.values()
    cache.hint(origin.add_many(2, 1, "/hint"))
    until(lambda: engine.scheduler.waiting == 2)
    dataset = UrlDataset(origin.add_many(2, 1, "/ahead"), cache=cache)
    dataset._hint([0, 1])
    reader = threading.Thread(target=cache.get, args=[origin.add("/demand", b"")])
    reader.start()
    until(lambda: engine.scheduler.waiting == 5)
    go.set()
    reader.join()
    origin.wait_for(lambda: len(origin.log) == 6)
    order = "/stuck /demand /ahead/0 /ahead/1 /hint/0 /hint/1"
    assert [seen.path for seen in origin.log] == order.split()


def test_a_ticket_tells_its_own_key_from_those_that_share_its_word(cache):
    table = tiers_of(cache).claims
    key, *others = [hashlib.sha256(bytes([n])).digest()[:8] + bytes(8) for n in range(6)]
    for ended in ([key], [others[0], key], [key, *others[:2]], [key, *others], [key] * 4):
        ticket = table.ticket(key)
        for each in ended:
            table.release(each)
        assert table.has_ended(key, ticket)
    ticket = table.ticket(key)
    for other in others[:3]:
        table.release(other)
        assert not table.has_ended(key, ticket)


def test_shares_of_a_host_become_equal_and_come_back(open_cache):
    boards, held = [tiers_of(open_cache()).hosts for _ in range(8)], [0] * 8
    for _ in range(3):
        for number, board in enumerate(boards):
            held[number] = board.share(b"host", min(held[number], 128), 640)
    assert held == [128] * 8
    assert boards[0].share(b"another", 0, 640) == 640
    for board in boards[2:]:
        board.share(b"host", 0, 0)
    assert boards[0].share(b"host", 128, 640) == 512


def test_workers_share_the_machines_connections(origin, cache, monkeypatch):
    monkeypatch.setattr(claims, "CONNECTIONS", 160)
    origin.always["*"] = Reply(body=b"data", delay=0.05)
    in_forks(4, lambda n: cache.get_many(f"{origin.base}/{n}/{at}" for at in range(600)))
    assert len(origin.log) == 2400
    assert 100 < origin.peak <= 160 + 3 * 32  # Each may begin with 32 before it asks.
    middle = [seen.path.split("/")[1] for seen in origin.log[800:1600]]
    assert all(middle.count(str(worker)) > 100 for worker in range(4))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("policy", ["epoch", "lru"])
def test_look_ahead_over_large_objects_fetches_no_byte_twice(origin, open_cache, policy, batch):
    DataLoader = pytest.importorskip("torch.utils.data").DataLoader  # `make test-core` has none.
    cache, size = open_cache(shared="8MB", disk="45MB", policy=policy), 9 * MB
    origin.always["*"] = Reply(body=content(size), etag=False)
    dataset = UrlDataset([f"{origin.base}/{n}" for n in range(24)], cache=cache, transform=len)
    batches = [list(range(start, start + batch)) for start in range(0, 24, batch)]
    loader = DataLoader(dataset, batch_sampler=Lookahead(batches, dataset), num_workers=2)
    assert sum(int(each.sum()) for each in loader) == 24 * size
    assert len(origin.log) == 24


def test_a_paused_download_holds_up_no_other_reader(origin, open_cache):
    cache = open_cache(memory=0, disk="200MB", shared=0, http=HttpOptions(concurrency=6))
    origin.always["*"] = Reply(body=content(9 * MB))
    urls = [f"{origin.base}/{n}" for n in range(12)]
    dataset = UrlDataset(urls, cache=cache, transform=len)
    dataset._hint(list(range(12)))
    [engine] = until(lambda: list(cache._handle._engines.values()))
    until(lambda: engine.services.paused >= 3 and not engine.scheduler._running())
    assert in_forks(1, lambda _: len(cache.get(urls[4]))) == [9 * MB]
    assert set(cache.get_many(f"{origin.base}/other/{n}" for n in range(8))) == {content(9 * MB)}
    assert dataset.__getitems__(range(12)) == [9 * MB] * 12


@pytest.mark.parametrize("method", ["get", "stream", "prefetch"])
def test_paused_downloads_give_up_the_last_turns(origin, open_cache, method):
    cache = open_cache(memory=0, http=HttpOptions(concurrency=2))
    origin.always["*"] = Reply(body=content(9 * MB))
    dataset = UrlDataset([f"{origin.base}/{n}" for n in range(2)], cache=cache, transform=len)
    window = dataset._window()._window
    window.has_room_for = lambda slot, size: slot.download.priority == 0
    dataset._hint([0, 1])
    [engine] = until(lambda: list(cache._handle._engines.values()))
    until(lambda: engine.services.paused == 2)
    small = [origin.add(f"/small/{n}", b"a", Reply()) for n in range(40)]
    if method == "prefetch":
        assert cache.prefetch(small).ok
    else:
        got = dict(cache.stream(small)).values() if method == "stream" else map(cache.get, small)
        assert list(got) == [b"a"] * 40
    assert dataset.__getitems__(range(2)) == [9 * MB] * 2


def test_a_prefetch_that_joins_look_ahead_with_no_room_ends(origin, open_cache):
    cache, url = open_cache(disk="4MB", shared="1MB"), origin.add("/a", content(9 * MB))
    dataset = UrlDataset([url], cache=cache, transform=len)
    dataset._hint([0])
    [engine] = until(lambda: list(cache._handle._engines.values()))
    until(lambda: engine.services.paused)
    assert cache.prefetch([url]).failed == 1
    assert dataset[0] == 9 * MB


def test_the_end_of_a_run_leaves_no_claim(origin, directory, monkeypatch):
    cache, urls = Cache(directory, shared=0), list(origin.add_many(2, 10))
    storing, store = threading.Event(), Tiers.store_on_disk

    def slowly(tiers, items):
        storing.set()
        time.sleep(0.05)
        return store(tiers, items)

    async def main():
        await cache.get(urls[0])
        monkeypatch.setattr(Tiers, "store_on_disk", slowly)
        cache.hint(urls[1:])
        await asyncio.to_thread(storing.wait)

    asyncio.run(main())
    assert not tiers_of(cache).claims.is_claimed(cache._handle.keys.of_url(urls[1]))
    asyncio.run(cache.close())


def test_a_hint_that_was_overtaken_leaves_the_queue(origin, open_cache):
    cache, go = open_cache(http=HttpOptions(concurrency=2)), threading.Event()
    urls = list(origin.add_many(3, 10))
    cache.hint([origin.add("/stuck", b"", Reply(wait=go))])
    origin.wait_for(lambda: origin.log)
    [engine] = cache._handle._engines.values()
    engine.services.mean_size = 1 << 30  # One in the background is all that the window holds.
    cache.hint(urls)
    until(lambda: engine.scheduler.waiting == 3)
    cache.get(urls[2])
    [queue] = engine.scheduler._queues.values()
    assert all(not each.is_done for line in list(queue.waiting.values()) for each in list(line))
    go.set()


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
async def test_a_loop_that_starts_tasks_eagerly(origin, directory, monkeypatch):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    monkeypatch.setattr(mover, "_BATCH", 1)  # So that a turn leaves the publisher more to do.
    async with Cache(directory) as cache, asyncio.timeout(30):
        for prefix in "abc":
            objects = origin.add_many(16, 10, f"/{prefix}")
            origin.always["*"] = Reply(wait=threading.Barrier(16))
            assert await cache.get_many(objects) == list(objects.values())
