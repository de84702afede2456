"""Input past a limit of docs/promises.md is refused before it costs memory or traffic."""

import contextlib
import gzip
import itertools
import threading
import tracemalloc

import pytest

from aiocache import CacheError, FetchError, HttpOptions, SyncCache
from aiocache.datasets import iter_samples
from aiocache.fetchers import base
from aiocache.stores.ipc import control_block
from tests.origin import Reply, content
from tests.stores.helpers import tiers_of
from tests.support import KB, MB

pytestmark = pytest.mark.usefixtures("quick_retries")


@contextlib.contextmanager
def within(memory):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < memory
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def refused(error, match, memory=4 * MB):
    with within(memory), pytest.raises(error, match=match) as caught:
        yield
    assert len(str(caught.value)) < 3 * KB


@pytest.fixture
def cache(open_cache, origin):
    """Its loop has started, so that is not counted."""
    cache = open_cache(http=HttpOptions(retries=1))
    cache.get(origin.add("/first", b""))
    origin.log.clear()
    return cache


@pytest.mark.parametrize("tail", ["/", "/a?b=", "/a?"])
def test_the_length_of_a_url(origin, cache, tail):
    longest = (origin.base + tail).ljust(65_536, "a")
    assert not cache.contains(longest)
    for url in (longest + "a", longest + "a&" * 10 * MB):
        with refused(FetchError, "1 to 65536 characters"):
            cache.get(url)
    assert not origin.log


@pytest.mark.parametrize(
    "pattern",
    ["{0..10000000}", "{0..99999999999999999999999}", "{0..999}" * 3, "{a,b}" * 60, "{" * 5000],
    ids=["one past", "far past", "a product", "doubling", "nested"],
)
def test_the_expansion_of_a_pattern(origin, cache, pattern):
    with refused(ValueError, "more than"):
        next(iter_samples(f"{origin.base}/{pattern}.tar", cache=cache))
    assert not origin.log


def test_hints_from_an_endless_list(origin, cache):
    origin.always["*"], taken = Reply(wait=threading.Event()), itertools.count()
    cache.hint(f"{origin.base}/{next(taken) * 0}" for _ in itertools.count())
    assert next(taken) == 100_000


@pytest.mark.parametrize(
    "headers",
    [{"X-Long": "a" * 65_537}, {f"X-{n}": "a" for n in range(129)}],
    ids=["one long", "many"],
)
def test_the_headers_of_a_reply(origin, cache, headers):
    origin.always["*"] = Reply(body=b"", headers=headers)
    with refused(FetchError, "not valid HTTP"):
        cache.get(origin.base + "/a")
    assert len(origin.requests("/a")) == 2


def test_a_validator_too_long_to_store_is_done_without(origin, open_cache):
    cache = open_cache(revalidate_after=0)
    origin.always["*"] = Reply(body=b"data", headers={"ETag": f'"{"a" * 1023}"'})
    assert cache.get(origin.base + "/a") == cache.get(origin.base + "/a") == b"data"
    assert "if-none-match" not in origin.log[1].headers


def test_redirects(origin, cache):
    origin.always["*"] = lambda seen: Reply(302, {"Location": f"/{len(origin.log)}"})
    with refused(FetchError, "redirect"):
        cache.get(origin.base + "/a")
    assert len(origin.log) == 11


@pytest.mark.parametrize("how", ["get", "view", "path", "prefetch"])
def test_a_declared_length_that_nothing_can_hold(origin, cache, how):
    declared = {"Content-Length": str(1 << 60)}
    url = origin.add("/a", bytes(KB), Reply(framing="close", headers=declared))
    with refused(CacheError, "Raise disk="):
        if how == "prefetch":
            raise cache.prefetch([url]).failures[0][1]
        getattr(cache, how)(url).__enter__()
    assert len(origin.log) == 1


@pytest.mark.parametrize("body", ["declared", "endless", "compressed"])
def test_max_bytes(origin, open_cache, body):
    limited = open_cache(http=HttpOptions(max_bytes=MB))
    limited.get(origin.add("/second", b""))
    origin.log.clear()
    origin.always["*"] = {
        "declared": Reply(body=b"", framing="close", headers={"Content-Length": str(1 << 40)}),
        "endless": Reply(body=b"", endless=True),
        "compressed": Reply(
            body=gzip.compress(bytes(64 * MB), 1), headers={"Content-Encoding": "gzip"}
        ),
    }[body]
    with refused(FetchError, "max_bytes", 6 * MB):
        limited.get(origin.base + "/a")
    assert len(origin.log) == 1


def test_a_body_of_undeclared_length(origin, cache, monkeypatch):
    monkeypatch.setattr(base, "_UNDECLARED_LIMIT", 96 * MB)
    origin.always["*"] = Reply(body=b"", endless=True)
    with refused(FetchError, "max_bytes", 40 * MB):
        cache.get(origin.base + "/a")
    assert cache.stats().disk.entries == 1


def test_a_range_far_past_the_end(origin, cache):
    url = origin.add("/a", content(100))
    with within(4 * MB):
        assert cache.get(url, start=10**30) == b""
        assert cache.get(url, start=1, stop=10**30) == content(100)[1:]


@pytest.mark.parametrize(
    "size", [1 << 62, "5000 PB", "9" * MB, float("inf")], ids=lambda s: str(s)[:9]
)
def test_the_size_of_a_budget(directory, size):
    with within(8 * MB), pytest.raises(ValueError, match="is not a size"):
        SyncCache(directory, disk=size)
    assert not directory.exists()


def test_the_handles_of_a_machine(cache, directory):
    """One more could not hear of the others' changes, so it must not be let in."""
    locks = tiers_of(cache).machine.locks
    assert all(locks.try_lock(control_block.FIRST_MEMBER + n) for n in range(control_block.MEMBERS))
    with refused(CacheError, "1,024 handles"):
        SyncCache(directory)
    locks.unlock(control_block.FIRST_MEMBER + 7)
    SyncCache(directory).close()
