"""`hint` and `prefetch`."""

import math
import threading

import pytest

from aiocache import HttpOptions, NotFoundError
from aiocache._core.schedule.congestion import CongestionWindow, Observation, TlsLimit
from tests.origin import Reply
from tests.support import MB, in_forks, run_python


def test_a_demand_read_goes_before_waiting_hints(origin, open_cache):
    cache, go = open_cache(http=HttpOptions(concurrency=2)), threading.Event()
    hinted = list(origin.add_many(200, 10))
    origin.always["*"] = Reply(wait=go, delay=0.005)
    cache.hint(hinted)
    origin.wait_for(lambda: len(origin.log) == 2)
    go.set()
    asked_at = len(origin.log)
    cache.get(hinted[-1])
    assert [seen.path for seen in origin.log].index("/o/199") < asked_at + 100
    assert cache.prefetch(hinted).ok
    assert len(origin.log) == 200


def test_waiting_hints_do_not_hold_up_another_process(origin, open_cache):
    cache, go = open_cache(http=HttpOptions(concurrency=1)), threading.Event()
    urls = [origin.add("/stuck", b"a", Reply(wait=go)), origin.add("/b", b"b")]
    cache.hint(urls)
    origin.wait_for(lambda: origin.log)
    assert in_forks(1, lambda _: cache.get(urls[1])) == [b"b"]
    assert not origin.log[0].status
    go.set()


def test_prefetch_reports_what_happened(origin, open_cache, tmp_path):
    objects = {**origin.add_many(10, 1000), **origin.add_many(1, 9 * MB, "/large")}
    urls = list(objects)
    cache = open_cache()
    cache.get(urls[0])
    report = cache.prefetch([*urls, origin.base + "/gone?token=hunter2"])
    assert (report.total, report.downloaded, report.already_cached) == (12, 10, 1)
    assert (report.downloaded_bytes, report.failed, report.ok) == (9000 + 9 * MB, 1, False)
    [(url, error)] = report.failures
    assert isinstance(error, NotFoundError)
    assert url.startswith(origin.base + "/gone")
    assert "hunter2" not in repr(report)
    from_disk = open_cache(memory=0, shared=0, offline=True)
    assert from_disk.get_many(urls) == list(objects.values())


def test_prefetch_puts_on_disk_what_is_only_in_shared_memory(origin, open_cache):
    objects = {**origin.add_many(2, 1000), **origin.add_many(1, 9 * MB, "/large")}
    open_cache(disk=0).get_many(objects)
    assert open_cache().prefetch(objects).ok
    assert open_cache(shared=0, offline=True).get_many(objects) == list(objects.values())
    assert [seen.status for seen in origin.log] == [200] * 3 + [304] * 3


def test_prefetch_says_when_the_set_does_not_fit(origin, open_cache):
    cache, objects = open_cache(disk="2MB"), origin.add_many(60, 100_000)
    report = cache.prefetch(objects)
    on_disk = sum(map(open_cache(memory=0, shared=0).contains, objects))
    assert (report.ok, report.failed, report.not_kept) == (False, 0, 60 - on_disk)
    assert 10 < on_disk < 20


def test_many_large_objects_at_once_need_few_descriptors(origin, directory):
    code = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
        from aiocache import SyncCache
        urls = [f"{sys.argv[2]}?n={n}" for n in range(50)]
        with SyncCache(sys.argv[1]) as cache:
            print(*set(map(len, cache.get_many(urls))), cache.stats().downloads)
    """
    url = origin.add("/large", bytes(8 * MB + 1))
    assert run_python(code, directory, url) == f"{8 * MB + 1} 50\n"


@pytest.mark.parametrize(
    ("change", "widens"),
    [
        ({}, True),
        ({"running": 10}, False),
        ({"late": 0.01}, False),
        ({"quickest": 0.1}, False),
        ({"connecting": 20}, False),
        ({"connecting": 20, "silent": 0.5}, False),
        ({"connecting": 20, "silent": 3.0}, True),
        ({"late": 0.01, "silent": 0.5, "quickest": math.inf}, True),
    ],
)
def test_the_window_widens_only_while_latency_is_the_limit(change, widens):
    window, waiting = (
        CongestionWindow(),
        Observation(running=0, connecting=0, late=0.0, silent=0.01, quickest=0.05),
    )
    window.look(waiting)
    before = window.size
    window.look(waiting._replace(**{"running": before, **change}))
    assert (window.size > before) == widens


def test_the_window_stops_at_its_limit_unless_nothing_comes():
    window, seen = (
        CongestionWindow(),
        Observation(running=999, connecting=0, late=0.0, silent=0.01, quickest=0.05),
    )
    for _ in range(10):
        window.look(seen, 70.5)
    assert window.size == 70
    window.look(seen, 40)
    assert window.size == 70
    window.look(seen._replace(silent=0.5), 40)
    assert window.size > 70


@pytest.mark.parametrize(("work", "size"), [(0.9, 32), (0.7, 32), (0.5, 64), (0.0, 96)])
def test_a_window_is_worth_what_would_keep_the_loop_busy(work, size):
    worth = TlsLimit(iter([0.0, work, work]).__next__)
    worth.look(0.0, 0, 32, False)
    worth.look(0.5, 31, 32, False)
    assert worth.size == 32
    worth.look(1.0, 32, 32, False)
    assert worth.size == size


def test_neither_handshakes_nor_a_pause_count_toward_a_windows_worth():
    load = [0.0]
    worth = TlsLimit(lambda: load[0])
    worth.look(0.0, 0, 32, True)
    load[0] = 10.0
    worth.look(10.0, 5, 32, False)
    load[0] = 10.5
    worth.look(11.0, 37, 32, False)
    assert worth.size == 64
    worth.pause()
    worth.look(100.0, 200, 64, False)
    assert worth.size == 64
