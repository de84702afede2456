"""A request whose cached copy will do if it fails: it waits for throttling and nothing else."""

import threading

import pytest

from aiocache import FetchError, HttpOptions
from aiocache._core.runners import drive
from aiocache.fetchers.base import Request
from aiocache.fetchers.http import silence
from tests.origin import Reply

pytestmark = pytest.mark.usefixtures("quick_retries")


def check(cache, url):
    async def ask(engine):
        body = await engine.services.open(Request(url, is_check=True))
        try:
            return await body.read()
        finally:
            body.close()

    return drive(cache._operations.runner.on_loop(ask))


def attempts_of(cache, url):
    with pytest.raises(FetchError) as caught:
        check(cache, url)
    return caught.value.attempts


def test_a_refused_connection_fails_it_at_once(origin, cache):
    assert cache.get(url := origin.add("/a", b"data")) == b"data"
    origin.close()
    assert attempts_of(cache, url) == 1


@pytest.mark.parametrize(
    "failure", [Reply(500), Reply(503), Reply(503, {"Retry-After": "200"}), Reply(reset=True)]
)
def test_other_failures_get_two_retries_and_are_not_remembered(origin, cache, failure):
    url = origin.add("/a", b"data", *[failure] * 3)
    assert attempts_of(cache, url) == 3
    assert cache.get(url) == b"data"


def test_a_silent_host_is_not_waited_for(origin, open_cache, monkeypatch):
    monkeypatch.setattr(silence, "PATIENCE", 0.5)
    cache = open_cache(http=HttpOptions(stall_timeout=600))
    url = origin.add("/a", b"data", Reply(wait=threading.Event()))
    assert attempts_of(cache, url) == 1
    assert cache.get(url) == b"data"


def test_throttling_and_the_wait_for_a_turn_are_no_silence(origin, open_cache, monkeypatch):
    monkeypatch.setattr(silence, "PATIENCE", 0.5)
    cache = open_cache(http=HttpOptions(rate=1))
    assert check(cache, origin.add("/a", b"data", Reply(429))) == b"data"
    assert check(open_cache(), origin.add("/b", b"data", *[Reply(429)] * 4)) == b"data"
