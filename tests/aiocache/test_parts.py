"""What the first reply of a large download is used for: no byte twice, and URLs that expire."""

import gzip
import itertools
import re
import threading

import pytest

from aiocache import FetchError, HttpOptions
from aiocache._core.download import parts
from aiocache.datasets import Lookahead, UrlDataset
from tests.origin import Reply, content
from tests.support import MB, until

pytestmark = pytest.mark.usefixtures("quick_retries")

SIZE = 33 * MB + 5
HEAD = f"bytes=0-{4 * MB - 1}"


def asked(origin, path=None):
    return [seen.headers.get("range") for seen in origin.requests(path)]


def valid_for(origin, count, **reply):
    """The signature expires after so many requests."""
    number = itertools.count()
    origin.always["/a"] = lambda _: Reply(**reply) if next(number) < count else Reply(403)


@pytest.fixture
def after_a_large_one(origin, cache):
    cache.prefetch([origin.add("/first.bin", content(SIZE))])
    origin.wait_for(lambda: not origin.active)
    origin.log.clear()
    return cache


@pytest.mark.parametrize("size", [0, 10, 4 * MB, 4 * MB + 1, 9 * MB, SIZE])
def test_after_a_large_object_no_byte_of_the_next_is_sent_twice(origin, after_a_large_one, size):
    assert after_a_large_one.get(origin.add("/a.bin", content(size))) == content(size)
    assert asked(origin)[0] == HEAD
    assert after_a_large_one.stats().retries == 0
    origin.wait_for(lambda: not origin.active)
    if size != 4 * MB:  # Its reply reads like that of a server which misstates totals.
        assert sum(seen.sent for seen in origin.log) == size
    after_a_large_one.get(origin.add("/b.bin", b"small"))
    assert asked(origin, "/b.bin") == [HEAD if size == SIZE else None]


def test_other_kinds_and_signed_urls_are_asked_for_whole(origin, after_a_large_one):
    after_a_large_one.get_many([origin.add("/a.json", b"{}"), origin.add("/a.bin", b"1") + "?t=1"])
    assert asked(origin) == [None, None]


@pytest.mark.parametrize("odd", ["ignored", "refused", "weak", "gzip", "cut", "cut at its end"])
def test_a_bounded_first_request_gives_right_bytes_from_any_server(origin, after_a_large_one, odd):
    data = content(9 * MB)
    url = origin.add("/a.bin", gzip.compress(data, 0) if odd == "gzip" else data)
    first, later = {
        "ignored": [Reply(ranges=False)] * 2,
        "refused": (Reply(400), None),
        "weak": [Reply(etag=False, headers={"ETag": 'W/"1"'})] * 2,
        "gzip": [Reply(headers={"Content-Encoding": "gzip"})] * 2,
        "cut": (Reply(cut=MB), None),
        "cut at its end": (Reply(cut=4 * MB - 1), Reply(ranges=False)),
    }[odd]
    origin.scripts["/a.bin"], origin.always["/a.bin"] = [first], later
    assert after_a_large_one.get(url) == data


def test_a_change_after_a_bounded_first_request_starts_over(origin, after_a_large_one):
    new = content(9 * MB, "new")
    url = origin.add(
        "/a.bin", content(9 * MB), Reply(), lambda _: origin.add("/a.bin", new) and None
    )
    assert after_a_large_one.get(url) == new


@pytest.mark.parametrize("is_slow", [False, True])
def test_look_ahead_cuts_a_reply_only_for_a_reader_that_it_holds_up(
    origin, cache, monkeypatch, is_slow
):
    monkeypatch.setattr(parts, "_PATIENCE", 0.4 if is_slow else 1e9)
    monkeypatch.setattr(parts, "_DISK_BOUND", 1 if is_slow else 0)
    resume = threading.Event()
    origin.always["*"] = lambda _: resume.set()
    urls = [origin.add(f"/{n}", content(SIZE), Reply()) for n in range(2)]
    if is_slow:
        origin.scripts["/0"] = [Reply(pause_at=MB, resume=resume)]
    dataset = UrlDataset(urls, cache=cache, transform=content(SIZE).__eq__)
    assert all(dataset.__getitems__(batch) == [True] for batch in Lookahead([[0], [1]], dataset))
    assert (len(asked(origin, "/0")) > 1) == is_slow


@pytest.mark.parametrize("requests", [1, 2, 4, 5])
@pytest.mark.parametrize("how", ["get", "open"])
def test_a_url_that_expires_during_its_download_finishes(origin, cache, requests, how):
    valid_for(origin, requests)
    url = origin.add("/a", content(SIZE)) + "?ticket=1"
    if how == "get":
        assert cache.get(url) == content(SIZE)
    else:
        with cache.open(url) as file:
            assert file.read() == content(SIZE)


def test_a_signed_url_has_all_of_its_requests_made_at_once(origin, cache):
    """No body comes until all eight have been asked for, and nothing can be asked for after."""
    size, everyone = 260 * MB, threading.Event()

    def answer(_):
        if len(origin.log) == 8:
            everyone.set()
        return Reply(403) if len(origin.log) > 8 else Reply(pause_at=1, resume=everyone)

    origin.always["/a"] = answer
    data = content(MB + 1) * (size // MB)
    with cache.open(origin.add("/a", data) + "?ticket=1") as file:
        assert all(file.read(MB + 1) == content(MB + 1) for _ in range(size // MB))
    assert [seen.status for seen in origin.log] == [200] + [206] * 7


@pytest.mark.parametrize("turns", [1, 2])
def test_a_signed_url_finishes_with_few_turns_at_its_host(origin, open_cache, turns):
    valid_for(origin, turns)
    cache = open_cache(http=HttpOptions(per_host=turns))
    assert cache.get(origin.add("/a", content(SIZE)) + "?ticket=1") == content(SIZE)


def test_the_first_connection_takes_over_a_share_that_breaks(origin, cache):
    resume = threading.Event()

    def answer(seen):
        if len(origin.log) <= 5:
            return Reply(cut=MB)
        if len(origin.log) == 9:
            resume.set()
        return Reply(403)

    origin.always["/a"] = answer
    url = origin.add("/a", content(SIZE), Reply(pause_at=MB, resume=resume, pace=(MB, 0.01)))
    assert cache.get(url + "?ticket=1") == content(SIZE)


def test_a_far_read_waits_for_the_download_of_a_url_that_has_expired(origin, cache):
    resume = threading.Event()
    origin.always["/a"] = lambda _: resume.set() or Reply(403)
    url = origin.add("/a", content(31 * MB), Reply(pause_at=MB, resume=resume))
    with cache.open(url + "?ticket=1") as file:
        file.seek(30 * MB)
        assert file.read() == content(31 * MB)[30 * MB :]


def test_a_broken_download_goes_on_under_a_new_signature_in_one_round(origin, open_cache):
    cache, data = open_cache(key=lambda url: url.partition("?")[0]), content(MB) * 70
    origin.always["/a"] = Reply(403)
    url = origin.add("/a", data, Reply(cut=MB))
    with pytest.raises(FetchError, match="expired"):
        cache.get(url + "?ticket=1")
    until(lambda: not origin.active)
    origin.log.clear()
    valid_for(origin, 8)
    assert cache.get(url + "?ticket=2") == data
    assert min(int(re.search(r"\d+", span)[0]) for span in asked(origin)) == MB
