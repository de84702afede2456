"""Failures that may pass, those that will not, and what the caller is told."""

import email.utils
import pickle
import socket
import time

import pytest

from aiocache import FetchError, HttpOptions, NotFoundError
from aiocache.fetchers.http import retry
from tests.origin import Reply
from tests.support import in_forks, until

real_backoff = retry.backoff
pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504, None])
def test_a_passing_failure_is_retried_a_bounded_number_of_times(origin, open_cache, status):
    cache, failure = open_cache(http=HttpOptions(retries=2)), Reply(status, reset=not status)
    origin.always["/never"] = failure
    with pytest.raises(FetchError) as caught:
        cache.get(origin.add("/never", b""))
    assert (caught.value.status, caught.value.attempts, len(origin.log)) == (status, 3, 3)
    assert cache.get(origin.add("/a", b"data", failure, failure)) == b"data"


@pytest.mark.parametrize("status", [400, 401, 403, 404, 410, 501])
def test_a_refusal_is_not_retried_or_remembered(origin, cache, status):
    url = origin.add("/a", b"data", Reply(status))
    with pytest.raises(FetchError, match=f"status {status}") as caught:
        cache.get(url)
    assert isinstance(caught.value, NotFoundError) == (status in (404, 410))
    assert (caught.value.status, caught.value.url, len(origin.log)) == (status, url, 1)
    assert cache.get(url) == b"data"


@pytest.mark.parametrize("status", [404, 500, 304, 204, None])
def test_errors_survive_pickling_and_a_loader_raising_them_anew(origin, cache, status):
    origin.always["/a"] = Reply(status, reset=not status)
    with pytest.raises(FetchError) as caught:
        cache.get(origin.base + "/a")
    error = caught.value
    for copy in pickle.loads(pickle.dumps(error)), type(error)(f"Caught in worker 0.\n{error}\n"):
        assert (type(copy), vars(copy)) == (type(error), vars(error))
        assert str(error) in str(copy)


def test_backoff_is_jittered_growing_and_capped():
    assert len({real_backoff(1) for _ in range(10)}) > 1
    assert 0 < real_backoff(1) < real_backoff(3) < real_backoff(5) < real_backoff(5000) <= 10


def test_a_connection_that_the_server_closed_costs_no_retry(origin, open_cache):
    cache = open_cache(http=HttpOptions(retries=0))
    assert cache.get(origin.add("/a", b"a")) + cache.get(origin.add("/b", b"b")) == b"ab"
    assert origin.connections == 1
    assert cache.get(origin.add("/c", b"c", Reply(reset=True))) == b"c"


def test_a_refused_connection_names_the_host(cache):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(FetchError, match=r"Connect call failed \('127\.0\.0\.1") as caught:
            cache.get(f"http://127.0.0.1:{closed.getsockname()[1]}/a")
    assert caught.value.attempts == 7


def test_only_a_temporary_failure_of_the_resolver_is_retried(origin, cache, monkeypatch):
    failures = [socket.EAI_NONAME, socket.EAI_AGAIN, socket.EAI_AGAIN]

    def resolve(host, port, *args, **options):
        if failures:
            raise socket.gaierror(failures.pop(0), "no answer")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", origin.port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    origin.add("/a", b"data")
    with pytest.raises(FetchError, match=r"data\.test") as caught:
        cache.get("http://data.test/a")
    assert caught.value.attempts == 1
    assert cache.get("http://data.test/a") == b"data"
    assert (cache.stats().retries, origin.log[0].headers["host"]) == (2, "data.test")


def test_retry_after_holds_back_every_process(origin, cache):
    busy, arrivals = origin, {}

    def answer(seen):
        arrivals.setdefault(seen.path, []).append(time.monotonic())
        return Reply(429, {"Retry-After": "1"}) if len(busy.log) == 1 else Reply(body=b"ok")

    def work(number):
        if number:
            until(lambda: cache.stats().retries)
        return cache.get(f"{busy.base}/{number}")

    busy.always["*"] = answer
    assert in_forks(3, work) == [b"ok"] * 3
    refused, again = arrivals.pop("/0")
    assert min(again, *arrivals["/1"], *arrivals["/2"]) >= refused + 1
    assert cache.stats().throttled == 1


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_a_wait_past_the_limit_is_reported_at_once(origin, cache, form):
    later = "3600" if form == "seconds" else email.utils.formatdate(time.time() + 3600, usegmt=True)
    with pytest.raises(FetchError, match=r"wait (35\d\d|3600) s"):
        cache.get(origin.add("/a", b"", Reply(503, {"Retry-After": later})))


@pytest.mark.parametrize("value", ["soon", "-5", "", "Wed, 01 Jan 2020 00:00:00 GMT", "1e9", "²"])
def test_a_senseless_retry_after_is_ignored(origin, cache, value):
    assert cache.get(origin.add("/a", b"data", Reply(503, {"Retry-After": value}))) == b"data"
