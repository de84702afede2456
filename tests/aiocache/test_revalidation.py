"""Objects that change at their source, read whole and by ranges."""

import time

import pytest

from aiocache import CorruptDataError, FetchError, HttpOptions, NotFoundError
from tests.origin import Reply, content
from tests.support import KB, MB, in_forks

pytestmark = pytest.mark.usefixtures("quick_retries")

TIERS = {
    "all": {},
    "memory": {"memory": "50MB", "shared": 0, "disk": 0},
    "shared": {"memory": 0, "disk": 0},
    "disk": {"memory": 0, "shared": 0},
}


@pytest.fixture
def later(monkeypatch):
    """Moves the wall clock on by an hour, for forked children too."""

    def move():
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() + 3600)

    return move


def statuses(origin):
    found = [seen.status for seen in origin.log]
    origin.log.clear()
    return found


def every_way(cache, url):
    with cache.open(url) as file, cache.path(url) as path:
        read = {file.read(), path.read_bytes(), bytes(cache.view(url)), cache.get(url)}
    return read | {*cache.get_many([url]), next(cache.stream([url]))[1]}


@pytest.mark.parametrize(
    ("tiers", "size"), [*((t, KB) for t in TIERS), ("shared", 9 * MB), ("all", 9 * MB)]
)
def test_unchanged_costs_a_304_and_changed_gives_new_bytes(origin, open_cache, later, tiers, size):
    cache, old = open_cache(revalidate_after=600, **TIERS[tiers]), content(size)
    url = origin.add("/a", old)
    assert (every_way(cache, url), statuses(origin)) == ({old}, [200])
    later()
    assert (every_way(cache, url), statuses(origin)) == ({old}, [304])
    view = cache.view(url)
    origin.add("/a", new := content(size + 1))
    assert cache.get(url) == old
    later()
    assert (every_way(cache, url), statuses(origin)) == ({new}, [200])
    assert (cache.size(url), view == old) == (size + 1, True)


@pytest.mark.parametrize("size", [KB, 9 * MB])
def test_one_process_revalidates_for_all_and_for_every_tier(origin, open_cache, later, size):
    cache, url = open_cache(revalidate_after=600), origin.add("/a", content(size))
    trusting = [open_cache(**options) for options in TIERS.values()]
    cache.prefetch([url])
    assert all(each.get(url) == content(size) for each in trusting)
    statuses(origin)
    later()
    assert all(in_forks(3, lambda _: cache.get(url) == content(size)))
    assert statuses(origin) == [304]
    origin.add("/a", new := content(size, "new"))
    later()
    assert all(in_forks(3, lambda _: cache.get(url) == new))
    assert statuses(origin) == [200]
    assert all(each.get(url) == new for each in trusting)


@pytest.mark.parametrize("call", ["prefetch", "size", "range"])
def test_other_calls_see_a_change_too(origin, open_cache, later, call):
    cache, url = open_cache(revalidate_after=600), origin.add("/a", b"old")
    cache.get(url)
    origin.add("/a", b"newer")
    later()
    if call == "prefetch":
        assert cache.prefetch([url]).downloaded == 1
    elif call == "size":
        assert cache.size(url) == 5
    else:
        assert cache.get(url, start=1) == b"ewer"
    assert cache.get(url) == b"newer"


def test_a_date_or_nothing_will_do_as_a_validator(origin, open_cache):
    cache = open_cache(revalidate_after=0)
    origin.always["/dated"] = Reply(etag=False, modified="Wed, 01 Jan 2025 00:00:00 GMT")
    origin.always["/bare"] = Reply(etag=False)
    for path, expected in ("/dated", [200, 304]), ("/bare", [200, 200]):
        url = origin.add(path, b"old")
        assert (cache.get(url), cache.get(url), statuses(origin)) == (b"old", b"old", expected)
    assert cache.get(origin.add("/bare", b"new")) == b"new"


def test_an_outage_is_an_error_and_a_404_forgets(origin, open_cache):
    cache = open_cache(revalidate_after=0, http=HttpOptions(outage_timeout=0))
    url = origin.add("/a", b"old")
    cache.get(url)
    origin.always["/a"] = Reply(500)
    with pytest.raises(FetchError):
        cache.get(url)
    assert open_cache(revalidate_after=0, offline=True).get(url) == b"old"
    origin.always["/a"] = Reply(404)
    with pytest.raises(NotFoundError):
        cache.get(url)
    assert not cache.contains(url)


@pytest.mark.parametrize("tiers", TIERS)
def test_ranges_are_revalidated_together(origin, open_cache, later, tiers):
    cache, url = open_cache(revalidate_after=600, **TIERS[tiers]), origin.add("/a", b"0123456789")

    def halves():
        return cache.get(url, stop=5) + cache.get(url, start=5)

    assert (halves(), halves(), statuses(origin)) == (b"0123456789", b"0123456789", [206, 206])
    later()
    assert (halves(), statuses(origin)) == (b"0123456789", [304])
    origin.add("/a", b"abcdefghij")
    later()
    assert halves() == b"abcdefghij"


def test_a_change_seen_by_one_process_drops_the_ranges_of_all(origin, open_cache):
    cache, url = open_cache(revalidate_after=600), origin.add("/a", b"0123456789")
    assert cache.get(url, stop=5) == b"01234"
    origin.add("/a", b"abcdefghij")
    assert in_forks(1, lambda _: cache.get(url, start=5)) == [b"fghij"]
    assert cache.get(url, stop=5) == b"abcde"


@pytest.mark.parametrize("new", [b"abcdefghij", b"abc"])
@pytest.mark.parametrize("begin", ["range", "past the end"])
def test_ranges_of_two_versions_never_mix(origin, cache, new, begin):
    url = origin.add("/a", b"0123456789")
    if begin == "past the end":
        assert cache.get(url, start=99) == b""
    assert cache.get(url, stop=2) == b"01"
    origin.add("/a", new)
    with pytest.raises(CorruptDataError, match="read them again"):
        cache.get(url, start=5)
    assert cache.get(url, stop=2) + cache.get(url, start=2) == new


@pytest.mark.parametrize("length", [100 * KB, 9 * MB])
def test_a_cut_range_is_continued_unless_the_object_changed(origin, cache, length):
    data, cut = content(10 * MB), Reply(cut=length // 2)
    url = origin.add("/a", data, cut)
    for _ in range(2):
        assert cache.get(url, start=7, stop=7 + length) == data[7 : 7 + length]
    resumed_at = 7 + length // 2
    assert [seen.headers["range"] for seen in origin.log[1:]] == [
        f"bytes={resumed_at}-{length + 6}"
    ]
    url = origin.add("/b", data, cut, lambda _: origin.add("/b", data[::-1]) and None)
    with pytest.raises(CorruptDataError):
        cache.get(url, start=7, stop=7 + length)


@pytest.mark.parametrize(
    "odd",
    [
        Reply(ranges=False),
        Reply(416),
        Reply(400),
        Reply(501),
        Reply(206, {"Content-Range": "bytes 0-9/10"}, b"0123456789"),
        Reply(206, {"Content-Range": "bytes 2-4/*"}, b"234"),
    ],
)
def test_a_server_that_mishandles_ranges_gives_the_same_bytes(origin, cache, odd):
    origin.always["*"] = lambda seen: odd if "range" in seen.headers else Reply()
    assert cache.get(origin.add("/a", b"0123456789"), start=2, stop=5) == b"234"
    assert cache.size(origin.add("/b", b"0123456789")) == 10


def test_a_bare_416_past_the_end_does_not_fetch_the_object(origin, cache):
    assert cache.get(origin.add("/a", content(MB), Reply(416)), start=2 * MB) == b""
    assert sum(seen.sent for seen in origin.log) <= 1


def test_size_needs_no_head_request_and_no_download(origin, cache):
    assert cache.size(url := origin.add("/a", content(MB))) == cache.size(url) == MB
    assert [seen.headers["range"] for seen in origin.log] == ["bytes=0-0"]
