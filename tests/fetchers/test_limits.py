"""How many requests are in flight: by default, by limits over processes, and under trouble."""

import itertools
import resource
import threading
import time

import pytest

from aiocache import FetchError, HttpOptions
from tests.origin import Reply, content
from tests.support import MB, in_forks, run_python, until

HAS_DESCRIPTORS = resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= 4096


@pytest.fixture
def many_descriptors():
    """The origin's ends of the connections are in this process too."""
    if not HAS_DESCRIPTORS:
        pytest.skip("needs a hard limit of 4096 descriptors")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def hold_until(origin, count):
    """No request is answered before `count` are in flight."""
    full = threading.Event()

    def answer(_):
        if origin.active >= count:
            full.set()
        return Reply(body=b"data", wait=full)

    origin.always["*"] = answer
    return full


def urls_on(origin, count):
    return [f"{origin.base}/{n}" for n in range(count)]


@pytest.mark.parametrize("method", ["get_many", "prefetch", "hint", "stream"])
def test_512_requests_are_in_flight_by_default(many_descriptors, origin, cache, method):
    full, urls = hold_until(origin, 512), urls_on(origin, 520)
    result = getattr(cache, method)(urls)
    if method == "stream":
        assert len(list(result)) == 520
    assert full.wait(30)
    assert cache.get_many(urls) == [b"data"] * 520
    assert len(origin.log) == 520


@pytest.mark.parametrize(("limit", "least"), [(1024, 512), (256, 100)])
def test_a_low_descriptor_limit_is_respected(many_descriptors, origins, directory, limit, least):
    hosts = [origins(), origins()]
    full = hold_until(hosts[0], least)
    hold_until(hosts[1], least // 2)
    code = """
        import os, resource, sys, aiocache
        limit = int(sys.argv[2])
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        with aiocache.SyncCache(sys.argv[1]) as cache:
            for base in sys.argv[3:]:  # Each leaves idle connections behind.
                assert all(cache.get_many(f"{base}/{n}" for n in range(limit * 2 // 3)))
                for file in [open(os.devnull) for _ in range(limit // 5)]:
                    file.close()
            print(cache.stats().retries)
    """
    assert run_python(code, directory, limit, *(host.base for host in hosts)) == "0\n"
    assert full.is_set()


def test_descriptors_that_run_out_mid_run_only_slow_it(origin, directory):
    origin.always["*"] = Reply(body=b"data", delay=0.01)
    code = """
        import os, resource, sys, aiocache
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with aiocache.SyncCache(sys.argv[1]) as cache:
            cache.prefetch([sys.argv[2] + "/first"])
            taken = [open(os.devnull) for _ in range(226 - len(os.listdir("/proc/self/fd")))]
            print(set(cache.get_many(f"{sys.argv[2]}/{n}" for n in range(200))))
            for file in taken:
                file.close()
    """
    assert run_python(code, directory, origin.base) == "{b'data'}\n"


def test_large_objects_fit_in_a_low_descriptor_limit(origin, directory):
    origin.always["*"] = Reply(body=bytes(8 * MB + 1))
    code = """
        import resource, sys, aiocache
        resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
        with aiocache.SyncCache(sys.argv[1]) as cache:
            print(cache.prefetch(f"{sys.argv[2]}/{n}" for n in range(36)).ok)
    """
    assert run_python(code, directory, origin.base) == "True\n"


def test_concurrency_is_reached_and_not_passed(origin, open_cache):
    hold_until(origin, 5)
    open_cache(http=HttpOptions(concurrency=5)).get_many(urls_on(origin, 40))
    assert (origin.peak, origin.connections) == (5, 5)


def test_per_host_holds_over_all_processes(origin, open_cache):
    cache, urls = open_cache(http=HttpOptions(per_host=3)), urls_on(origin, 90)
    hold_until(origin, 3)
    in_forks(3, lambda n: cache.get_many(urls[n::3]))
    assert (origin.peak, len(origin.log)) == (3, 90)


def test_rate_holds_over_all_processes(origin, open_cache):
    cache, urls, arrivals = open_cache(http=HttpOptions(rate=100)), urls_on(origin, 60), []
    origin.always["*"] = lambda _: arrivals.append(time.monotonic()) or Reply(body=b"")
    began = time.monotonic()
    in_forks(3, lambda n: cache.get_many(urls[n::3]))
    assert len(arrivals) == 60
    assert all(count <= 100 * (at - began) + 2 for count, at in enumerate(arrivals))


def test_a_host_that_throttles_gets_fewer_requests_and_all_succeed(origin, cache):
    serving, full = threading.Semaphore(8), threading.Event()

    def answer(_):
        if not serving.acquire(blocking=False):
            full.set()
            return Reply(429)
        threading.Timer(0.01, lambda: (full.wait(20), serving.release())).start()
        return Reply(body=b"data", wait=full, delay=0.015)

    origin.always["*"] = answer
    assert cache.get_many(urls_on(origin, 100)) == [b"data"] * 100
    assert full.is_set()
    origin.peak, origin.always["*"] = 0, Reply(body=b"", delay=0.01)
    cache.get_many(f"{origin.base}/later/{n}" for n in range(100))
    assert origin.peak < 60


def test_one_stray_refusal_does_not_slow_a_host(origin, cache, quick_retries):
    cache.get(origin.add("/a", b"", Reply(503)))
    full = hold_until(origin, 64)
    cache.get_many(urls_on(origin, 64))
    assert full.is_set()


@pytest.mark.parametrize("trouble", ["dead", "stalled"])
def test_a_bad_host_does_not_hold_up_the_others(origins, open_cache, trouble):
    bad, good = origins(), origins()
    cache = open_cache(http=HttpOptions(concurrency=32, stall_timeout=600))
    stalled = Reply(body=bytes(8 * MB), pause_at=1000)
    bad.always["*"] = Reply(wait=threading.Event()) if trouble == "dead" else stalled
    objects = {**good.add_many(100, 100), **good.add_many(3, MB, "/large")}
    mixed = itertools.chain.from_iterable(zip(urls_on(bad, 103), objects, strict=True))
    stream = cache.stream(mixed, ordered=False)
    assert dict(itertools.islice(stream, len(objects))) == objects
    assert bad.active
    more = good.add_many(50, 100, "/more")
    assert cache.get_many(more) == list(more.values())
    assert cache.stats().retries == 0
    stream.close()


def test_a_prefetch_gets_past_a_dead_host(origins, open_cache):
    dead, good, alive = origins(), origins(), threading.Event()
    dead.always["*"] = Reply(404, wait=alive)
    cache, objects = open_cache(http=HttpOptions(concurrency=32)), good.add_many(50, 10)
    mixed = itertools.chain.from_iterable(zip(urls_on(dead, 50), objects, strict=True))
    job = threading.Thread(target=cache.prefetch, args=(mixed,))
    job.start()
    try:
        until(lambda: all(map(cache.contains, objects)))
    finally:
        alive.set()
        job.join()


def test_bodies_that_hold_memory_and_lose_their_connection_get_one_again(origin, open_cache):
    data = content(8 * MB)
    urls = [origin.add(f"/{n}", data, Reply(cut=MB)) for n in range(10)]
    assert open_cache(http=HttpOptions(concurrency=4)).get_many(urls) == [data] * 10


def test_a_failure_gives_its_turn_back(origin, open_cache, quick_retries):
    cache = open_cache(http=HttpOptions(per_host=1, retries=1, max_bytes=100))
    loop = Reply(302, {"Location": "ftp://127.0.0.1/"})
    for reply in Reply(404), Reply(500), Reply(reset=True), Reply(body=bytes(MB)), loop:
        origin.always["/bad"] = reply
        with pytest.raises(FetchError):
            cache.get(origin.base + "/bad")
    assert cache.get(origin.add("/good", b"data")) == b"data"


@pytest.mark.parametrize(
    "bad",
    [
        {"concurrency": 0},
        {"per_host": 1.5},
        {"rate": 0},
        {"retries": -1},
        {"stall_timeout": 0},
        {"outage_timeout": -1},
    ],
    ids=lambda given: next(iter(given)),
)
def test_senseless_limits_are_refused_by_name(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        HttpOptions(**bad)
