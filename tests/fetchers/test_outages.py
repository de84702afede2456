"""An origin that goes down or throttles is waited for, and a broken link is not."""

import random
import socket
import threading
import types

import pytest

import aiocache.fetchers
from aiocache import FetchError, HttpOptions, OutageError
from aiocache.fetchers import registry
from aiocache.fetchers.http import attempts, health, outages, retry
from aiocache.stores.ipc.job_board import JobBoard
from tests.fetchers.test_checks import attempts_of
from tests.hosts import SILENT, Hosts, token_bucket
from tests.origin import Reply
from tests.support import in_forks, until

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.fixture
def host():
    with Hosts() as made:
        made.url = (made.bases[0] + "/{}").format
        yield made


def after(condition, action):
    threading.Thread(target=lambda: (until(condition), action()), daemon=True).start()


def go_down(host, how):
    if how == "refusing":
        host.stop([0])
    else:
        host.answer = lambda *_: how


def come_back(host):
    host.answer = lambda *_: 200
    host.start([0])


@pytest.mark.parametrize("how", ["refusing", SILENT, 500, 503])
def test_an_outage_is_waited_out_and_logged(host, open_cache, caplog, how):
    cache = open_cache(http=HttpOptions(stall_timeout=0.2))
    cache.get(host.url("first"))
    go_down(host, how)
    after(lambda: "is down. Waiting" in caplog.text, lambda: come_back(host))
    assert cache.get_many(map(host.url, range(20))) == [b"/%d" % n for n in range(20)]
    assert [f"{host.bases[0]} is" in line for line in caplog.messages] == [True, True]
    assert "is back" in caplog.messages[1]


def test_new_processes_wait_too_and_the_machine_sends_few_probes(host, open_cache):
    cache = open_cache(http=HttpOptions(outage_timeout=2))
    in_forks(1, lambda _: cache.get(host.url("first")))
    go_down(host, 500)
    host.asked.clear()

    def work(number):
        urls = [host.url(f"{number}-{n}") for n in range(50)]
        return {type(each) for each in cache.get_many(urls, return_exceptions=True)}

    assert in_forks(4, work) == [{OutageError}] * 4
    assert host.asked[0] < 2 * 200


def test_many_other_handles_do_not_make_it_forget_its_origin(host, open_cache):
    cache = open_cache(http=HttpOptions(outage_timeout=0.1))
    cache.get(host.url("first"))
    others = JobBoard(cache._handle.tiers.machine, 1.0, str)
    for n in range(200_000):
        others.row(b"%d" % (n // 20), writes=True)
    go_down(host, 500)
    with pytest.raises(OutageError):
        cache.get(host.url("a"))


def test_a_wait_that_runs_out_names_the_option_and_is_not_begun_again(host, open_cache):
    cache = open_cache(http=HttpOptions(outage_timeout=0.3))
    cache.get(host.url("first"))
    go_down(host, "refusing")
    with pytest.raises(OutageError, match=r"is down. Waited 0\.3 s.*Connect call.*outage_timeout"):
        cache.get(host.url("a"))
    with pytest.raises(OutageError) as caught:
        cache.get(host.url("b"))
    assert caught.value.attempts == 1
    come_back(host)
    assert cache.get(host.url("b")) == b"/b"


def test_explicit_retries_fail_fast_unless_a_wait_is_given_too(host, open_cache):
    hasty = open_cache(http=HttpOptions(retries=1))
    patient = open_cache(http=HttpOptions(retries=1, outage_timeout=60))
    hasty.get(host.url("first")), patient.get(host.url("second"))
    go_down(host, 500)
    with pytest.raises(OutageError) as caught:
        hasty.get(host.url("a"))
    assert caught.value.attempts == 2
    host.statuses.clear()
    after(lambda: host.statuses[500] >= 5, lambda: come_back(host))
    assert patient.get(host.url("a")) == b"/a"


def test_many_retries_are_not_cut_short(host, open_cache, monkeypatch):
    monkeypatch.setattr(retry, "LONGEST_WAIT", 0.005)
    host.answer = lambda *_: 500 if host.asked[0] < 30 else 200
    assert open_cache(http=HttpOptions(retries=100_000)).get(host.url("a")) == b"/a"


def test_a_host_that_answered_only_another_handle_fails_fast(host, open_cache):
    open_cache().get(host.url("first"))
    go_down(host, "refusing")
    with pytest.raises(FetchError) as caught:
        open_cache().get(host.url("a"))
    assert caught.value.attempts == 7


@pytest.mark.parametrize("how", [500, 503, SILENT])
def test_one_broken_link_is_no_outage_even_to_a_new_process(host, open_cache, how):
    cache = open_cache(http=HttpOptions(stall_timeout=0.05))
    host.answer = lambda _, path: how if path == "/bad" else 200
    in_forks(1, lambda _: cache.get(host.url("first")))
    [error] = cache.get_many([host.url("bad")], return_exceptions=True)
    assert type(error) is FetchError


def test_no_secret_is_shared_as_a_witness(host, origin, cache):
    cache.get(host.url("a?token=hunter2")), cache.get(origin.add("/plain", b""))
    control = bytes(cache._handle.tiers.machine.memory)
    assert b"/plain" in control and b"hunter2" not in control


def test_a_cdn_that_has_the_witness_does_not_hide_an_outage(host, open_cache, monkeypatch):
    monkeypatch.setattr(retry, "backoff", lambda failures: 0.05)
    cache = open_cache(http=HttpOptions(outage_timeout=0.3))
    cache.get(host.url("first"))
    host.answer = lambda _, path: 200 if path == "/first" else 502
    errors = cache.get_many(map(host.url, range(64)), return_exceptions=True)
    assert set(map(type, errors)) == {OutageError}


def test_a_host_that_fails_most_requests_at_random_loses_none(host, cache):
    chance = random.Random(0)
    cache.get(host.url("first"))
    host.answer = lambda *_: 500 if chance.random() < 0.6 else 200
    assert len(cache.get_many(map(host.url, range(300)))) == 300


def test_a_name_that_goes_with_its_service_is_waited_for(host, cache, monkeypatch):
    port, asked = int(host.bases[0].rpartition(":")[2]), []

    def resolve(name, *args, **options):
        asked.append(name)
        if 1 < len(asked) < 5:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    in_forks(1, lambda _: cache.get("http://data.test/first"))
    asked.append("by the other process")
    assert cache.get("http://data.test/a") == b"/a"


def test_a_registered_source_is_waited_for(cache):
    calls = []

    def read(url):
        calls.append(url)
        if 1 < len(calls) < 9 or url.endswith("bad"):
            raise ConnectionError
        return url.encode()

    aiocache.fetchers.register("outage", read)
    try:
        assert cache.get("outage://a") + cache.get("outage://b") == b"outage://aoutage://b"
        assert type(*cache.get_many(["outage://bad"], return_exceptions=True)) is FetchError
    finally:
        del registry.registered["outage"]


def test_a_check_does_not_join_the_wait(host, cache, caplog):
    cache.get(host.url("first"))
    go_down(host, 500)
    waiting = threading.Thread(target=cache.get, args=(host.url("a"),))
    waiting.start()
    try:
        until(lambda: "is down" in caplog.text)
        until(lambda: attempts_of(cache, host.url("first")) == 0)
    finally:
        come_back(host)
        waiting.join()


def test_a_small_host_among_many_is_not_waited_for(cache):
    with Hosts(outages.FEW_HOSTS + 1) as hosts:
        cache.get_many(f"{base}/a" for base in hosts.bases)
        hosts.stop([3])
        errors = [cache.get_many([f"{hosts.bases[3]}/{n}"], return_exceptions=True) for n in "bc"]
    assert [(type(error), error.attempts) for [error] in errors] == [
        (FetchError, 7),
        (FetchError, 1),
    ]


@pytest.mark.parametrize("status", [429, 503])
def test_throttling_costs_no_object_and_few_refusals(host, cache, status):
    host.answer = token_bucket(200, status)

    def work(number):
        return len(cache.get_many(host.url(f"{number}-{n}") for n in range(200)))

    later = []
    after(lambda: host.statuses[200] >= 400, lambda: later.append(host.statuses[status]))
    assert in_forks(4, work) == [200] * 4
    assert host.statuses[status] - later[0] < 2 * 400


def test_a_quiet_second_doubles_the_pace_and_only_many_lift_it(cache, monkeypatch):
    clock = types.SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(health, "time", clock)
    seen = health.Health(JobBoard(cache._handle.tiers.machine, 1.0, str))
    host, rates = health.Heard("http://host"), []
    for _ in range(100):
        seen.throttled(host)
    seen.write(host.tag).replies += 100
    for _ in range(8):
        clock.now += 1
        if not rates:
            seen.throttled(host)
        rates.append(seen.rate(host))
        seen.write(host.tag).refusals = 0
    assert rates == [150, 300, 600, 1200, 2400, 4800, 9600, 0]


@pytest.mark.parametrize("header", [{"RateLimit": '"resolvers";r=0;t=1'}, {"Retry-After": "1"}])
def test_one_window_of_a_quota_after_another_is_waited_out(
    host, open_cache, monkeypatch, caplog, header
):
    monkeypatch.setattr(retry, "LONGEST_WAIT", 1)
    monkeypatch.setattr(attempts, "_LONG_PAUSE", 1)
    host.answer = lambda *_: (429, header) if host.asked[0] < 2 else 200
    assert open_cache(http=HttpOptions(outage_timeout=1)).get(host.url("a")) == b"/a"
    assert "answers 429 and asks for a wait of 1 s" in caplog.text


def test_a_host_that_only_throttles_is_given_up_in_the_end(host, open_cache):
    host.answer = lambda *_: 429
    with pytest.raises(OutageError, match="kept throttling") as caught:
        open_cache(http=HttpOptions(outage_timeout=2)).get(host.url("a"))
    assert caught.value.attempts > 21


def test_a_short_outage_does_not_use_up_the_retries_of_a_body(origin, cache, quick_retries):
    cache.get(origin.add("/first", b"x"))
    url = origin.add("/a", b"whole", *[Reply(503)] * 6, Reply(cut=2))
    assert cache.get(url) == b"whole"


@pytest.mark.parametrize("status", [429, 503])
def test_throttling_does_not_use_up_the_retries_of_another_failure(origin, cache, status):
    cache.get(origin.add("/first", b"x"))
    assert cache.get(origin.add("/a", b"whole", *[Reply(status)] * 6, Reply(502))) == b"whole"
    with pytest.raises(FetchError) as caught:
        cache.get(origin.add("/b", b"", *[Reply(status), Reply(502)] * 50))
    assert caught.value.attempts <= 14
