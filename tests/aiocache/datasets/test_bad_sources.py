"""Under `on_error`, an outage is no bad sample, and a dead link costs the job little."""

import itertools
import threading

import pytest

from aiocache import FetchError, HttpOptions, NotFoundError, OutageError
from aiocache.datasets import IndexedShardDataset, ShardDataset, UrlDataset, iter_samples
from aiocache.fetchers.http import dead_links, silence
from aiocache.torch import DataLoader
from tests.fetchers.test_outages import after
from tests.hosts import SILENT, Hosts
from tests.origin import Reply
from tests.shards import samples_of, shard_of
from tests.support import until

pytestmark = [
    pytest.mark.usefixtures("quick_retries"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


@pytest.fixture
def hosts():
    with Hosts(40) as made:
        yield made


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(silence, "PATIENCE", 0.5)


def number(data):
    return int(data[1:])


def spread(cache, hosts, count, over=40, on_error="substitute"):
    urls = [f"{hosts.bases[n % over]}/{n}" for n in range(count)]
    return UrlDataset(urls, cache=cache, transform=number, on_error=on_error)


def epoch(dataset, workers=2):
    loader = DataLoader(dataset, 50, shuffle=True, num_workers=workers)
    return [n for batch in loader for n in batch.tolist()]


@pytest.mark.parametrize(
    ("over", "down"), [(1, 1), (4, 1), (40, 40)], ids=["one", "of 4", "network"]
)
def test_no_sample_is_lost_to_an_outage(hosts, cache, over, down):
    dataset, seen = spread(cache, hosts, 3000, over), []
    for batch in DataLoader(dataset, 50, shuffle=True, num_workers=2):
        if len(seen) == 200:
            hosts.stop(range(down))
            threading.Timer(1.5, hosts.start, [range(down)]).start()
        seen += batch.tolist()
    assert sorted(seen) == list(range(3000))
    assert cache.stats().retries and not cache.stats().bad_samples


def test_a_late_reply_does_not_hide_the_start_of_a_network_outage(hosts, cache):
    dataset = spread(cache, hosts, 200)
    cache.get_many(dataset.urls_for(n)[0] for n in range(80))
    hosts.stop(range(1, 40))
    hosts.latency, asked = 0.05, hosts.asked[0]
    hosts.answer = lambda host, path: 200 if host or path == "/80" else 503
    cache.hint(dataset.urls_for(80))
    until(lambda: hosts.asked[0] > asked)
    (back := threading.Timer(1.5, hosts.start, [range(1, 40)])).start()
    assert dataset.__getitems__([85, 0]) == [85, 0]
    back.join()


def test_hosts_that_come_back_unevenly_are_not_taken_for_dead(hosts, cache):
    dataset = spread(cache, hosts, 200)
    cache.get_many(dataset.urls_for(n)[0] for n in range(80))
    hosts.stop(range(40))
    halves = [threading.Timer(0.5 + 1.5 * n, hosts.start, [range(n, 40, 2)]) for n in range(2)]
    for each in halves:
        each.start()
    assert dataset.__getitems__(range(80, 120)) == list(range(80, 120))
    halves[1].join()


@pytest.mark.parametrize("on_error", ["substitute", lambda error: True])
@pytest.mark.parametrize("http", [HttpOptions(outage_timeout=0.2), HttpOptions(retries=1)])
def test_an_outage_that_outlasts_the_wait_is_raised(hosts, open_cache, on_error, http):
    dataset = spread(cache := open_cache(http=http), hosts, 200, 1, on_error)
    cache.get_many(url for n in range(100) for url in dataset.urls_for(n))
    hosts.stop([0])
    with pytest.raises(OutageError, match="outage_timeout"):
        epoch(dataset, workers=0)
    assert not cache.stats().bad_samples


def test_a_job_whose_origin_is_down_does_not_train_on_the_cached_half(hosts, open_cache):
    open_cache().get_many(f"{hosts.bases[0]}/{n}" for n in range(100))
    hosts.stop([0])
    with pytest.raises(OutageError):
        epoch(spread(open_cache(), hosts, 200, 1), workers=0)


@pytest.mark.parametrize("on_error", ["skip", lambda error: True, lambda error: False])
@pytest.mark.parametrize("kind", [iter_samples, ShardDataset])
@pytest.mark.filterwarnings("ignore:.*cannot be checked")
def test_a_stream_skips_no_shard_for_an_outage(origin, open_cache, on_error, kind):
    cache = open_cache(http=HttpOptions(outage_timeout=0.2))
    urls = [origin.add(f"/{n}.tar", shard_of(samples_of(3, 10, f"{n}-"))) for n in range(3)]
    cache.get(urls[0])
    origin.always["*"] = Reply(500)
    with pytest.raises(OutageError):
        list(kind(urls, cache=cache, on_error=on_error))
    assert not cache.stats().bad_samples


def test_a_stream_waits_for_its_origin_and_skips_a_broken_shard(origin, cache, caplog):
    urls = [origin.add(f"/{n}.tar", shard_of(samples_of(3, 10, f"{n}-"))) for n in range(3)]
    cache.get(urls[0])
    origin.always["*"] = origin.always["/1.tar"] = Reply(500)
    after(lambda: "is down" in caplog.text, lambda: origin.always.pop("*"))
    keys = [sample["__key__"][0] for sample in iter_samples(urls, cache=cache, on_error="skip")]
    assert keys == list("000222")


def test_indexed_shards_substitute_nothing_for_an_outage(origin, open_cache):
    url = origin.add("/a.tar", shard_of(samples_of(20, 10)))
    cache = open_cache(http=HttpOptions(outage_timeout=0.2))
    dataset = IndexedShardDataset([url], cache=cache, on_error="substitute")
    cache.invalidate(url)
    origin.always["*"] = Reply(500)
    with pytest.raises(OutageError):
        dataset[10]


@pytest.mark.parametrize("over", [40, 10])
def test_dead_hosts_are_remembered_across_workers(hosts, open_cache, impatient, over):
    cache = open_cache(http=HttpOptions(stall_timeout=5))
    hosts.stop([0])
    hosts.answer = lambda host, path: SILENT if host == 1 else 200
    dataset, good = spread(cache, hosts, 1000, over), {n for n in range(1000) if n % over > 1}
    assert set(epoch(dataset)) == good
    before = cache.stats()
    assert len(second := epoch(dataset)) == 1000 and set(second) == good
    assert (cache.stats().requests, cache.stats().retries) == (before.requests, 0)


@pytest.mark.parametrize("status", [404, 500, (429, {"Retry-After": "200"})])
def test_failing_links_are_remembered_by_the_job_for_those_who_substitute(hosts, cache, status):
    hosts.answer = lambda host, path: status if host == 0 else 200
    dataset = spread(cache, hosts, 400)
    assert len(set(epoch(dataset))) == 390
    hosts.answer = lambda *_: 200
    hosts.asked.clear()
    assert len(set(epoch(dataset))) == 390 and not hosts.asked
    assert cache.get(f"{hosts.bases[0]}/0") == b"/0"
    assert len(set(epoch(spread(cache, hosts, 400)))) == 400


def test_a_small_host_that_answered_and_died_is_not_waited_for(hosts, cache):
    urls = [f"{hosts.bases[n < 5]}/{n}" for n in range(400)]
    dataset = UrlDataset(urls, cache=cache, transform=number, on_error="substitute")
    assert dataset[0] == 0
    hosts.stop([1])
    assert set(epoch(dataset)) == {0, *range(5, 400)}


def test_one_hanging_link_does_not_condemn_its_host(hosts, cache, impatient):
    hosts.answer = lambda host, path: SILENT if path == "/40" else 200
    dataset = spread(cache, hosts, 400)
    assert [dataset[n] == n for n in (0, 1, 40, 80)] == [True, True, False, True]


def test_a_host_that_comes_back_is_found_in_the_background(hosts, cache, monkeypatch):
    monkeypatch.setattr(dead_links, "_FIRST_REST", 1)
    hosts.stop([0])
    dataset = spread(cache, hosts, 400)
    assert dataset[0] != 0
    hosts.start([0])
    reads = itertools.count()
    until(lambda: next(reads) is None or dataset[40] == 40)
    assert next(reads) > 1 and hosts.asked[0] == 2


def test_a_slow_host_is_given_up_only_once(hosts, cache, impatient):
    hosts.latency = lambda host: 1.5 * (host == 0)
    dataset = spread(cache, hosts, 4000)
    assert dataset[0] != 0
    until(lambda: dataset[40] == 40)
    assert dataset[80] == 80


def test_a_sample_that_cannot_be_done_without_gets_its_time(hosts, cache, impatient):
    hosts.latency = lambda host: 1.5 * (host == 0)
    only_missing = lambda error: isinstance(error, NotFoundError)  # noqa: E731
    assert spread(cache, hosts, 4000, on_error=only_missing)[0] == 0
    hosts.stop([1])
    with pytest.raises(FetchError, match="Connect call failed"):
        spread(cache, hosts, 400, on_error=only_missing)[1]
