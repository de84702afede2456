"""Every method, on every arrangement of tiers, for small objects and for large ones."""

import hashlib
import io
import math
import os
import zipfile

import numpy as np
import pytest

from aiocache import CacheError, CorruptDataError, FetchError, NotFoundError
from tests.origin import Reply, content
from tests.support import KB, MB

TIERS = {
    "all": {},
    "memory": {"memory": "200MB", "shared": 0, "disk": 0},
    "shared": {"memory": 0, "disk": 0},
    "disk": {"memory": 0, "shared": 0},
    "none": {"memory": 0, "shared": 0, "disk": 0},
}
SIZES = [0, 1, 100 * KB, 3 * MB + 1, 9 * MB + 7]


@pytest.fixture(params=TIERS)
def tiers(request):
    return request.param


@pytest.mark.parametrize("size", SIZES)
def test_every_way_of_reading_gives_the_bytes(origin, open_cache, tiers, size):
    cache, data = open_cache(**TIERS[tiers]), content(size)

    def by_open(url):
        with cache.open(url) as file:
            return file.read()

    def by_path(url):
        with cache.path(url) as path:
            return path.read_bytes()

    ways = [
        cache.get,
        lambda url: bytes(cache.view(url)),
        lambda url: cache.get_many([url])[0],
        lambda url: next(cache.stream([url]))[1],
        by_open,
        by_path,
    ]
    for number, cold in enumerate(ways):
        url = origin.add(f"/{number}.bin", data)
        assert cold(url) == data
        assert all(warm(url) == data for warm in ways)
        assert cache.size(url) == size
        if tiers != "none" and (tiers != "memory" or size <= MB):
            assert cache.contains(url)
            assert len(origin.requests(f"/{number}.bin")) == 1


@pytest.mark.parametrize("size", SIZES)
def test_values(open_cache, tiers, size):
    cache, data = open_cache(**TIERS[tiers]), content(size)
    assert cache.lookup("k") is None
    cache.put("k", b"old")
    cache.put("k", data)
    assert cache.lookup("k") == (None if tiers == "none" else data)
    assert cache.get_or_put("k", lambda: b"made") == (b"made" if tiers == "none" else data)
    cache.discard("k")
    assert cache.lookup("k") is None


def test_values_and_urls_do_not_meet(origin, cache):
    url = origin.add("/a", b"object")
    cache.put(url, b"value")
    assert (cache.get(url), cache.lookup(url)) == (b"object", b"value")
    cache.invalidate(url)
    assert cache.lookup(url) == b"value"


def test_put_takes_any_buffer_and_copies_it(cache):
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    cache.put("whole", array)
    cache.put(b"strided", array.T)
    expected = array.copy()
    array[:] = 0
    view = cache.lookup("whole")
    assert view.readonly
    assert np.frombuffer(view, np.float32).tolist() == expected.ravel().tolist()
    assert cache.lookup(b"strided") == expected.T.tobytes()
    for bad in ("text", np.array([object()])):
        with pytest.raises(TypeError, match="Encode"):
            cache.put("k", bad)


def test_a_failed_make_leaves_the_key_free(cache):
    with pytest.raises(ZeroDivisionError):
        cache.get_or_put("k", lambda: 1 / 0)
    assert cache.get_or_put("k", lambda: b"second") == b"second"


@pytest.mark.parametrize("whole_first", [False, True])
@pytest.mark.parametrize("size", [1000, 20 * MB])
def test_ranges_are_slices(origin, open_cache, tiers, size, whole_first):
    cache, data = open_cache(**TIERS[tiers]), content(size)
    url = origin.add("/a", data)
    if whole_first:
        cache.get(url)
    spans = [(0, 1), (10, 500), (500, None), (990, size + 50), (size, None), (size + 5, size + 9)]
    for start, stop in [*spans, (7, 7), (9, 3), (-10, None), (5, -5)]:
        assert cache.get(url, start=start, stop=stop) == data[start:stop]


def test_a_range_costs_one_request_once(origin, open_cache):
    url = origin.add("/a", data := content(MB))
    first = open_cache()
    assert first.get(url, start=10, stop=20) == data[10:20]
    first.close()
    again = open_cache(revalidate_after=math.inf)
    assert again.get(url, start=10, stop=20) == data[10:20]
    assert again.size(url) == MB
    assert [seen.headers["range"] for seen in origin.log] == ["bytes=10-19"]
    assert not again.contains(url)
    again.invalidate(url)
    assert again.get(url, start=10, stop=20) == data[10:20]
    assert len(origin.log) == 2


@pytest.mark.parametrize("size", [100, 9 * MB])
def test_a_digest_is_checked_before_anything_is_kept(origin, cache, size):
    url = origin.add("/a", data := content(size))
    with pytest.raises(CorruptDataError, match=hashlib.sha256(data).hexdigest()):
        cache.get(url, sha256="0" * 64)
    assert not cache.contains(url)
    assert cache.get(url, sha256=hashlib.sha256(data).hexdigest().upper()) == data
    origin.add("/a", newer := content(size, 1))
    assert cache.get(url, sha256=hashlib.sha256(newer).hexdigest()) == newer
    assert cache.get(url) == newer
    with pytest.raises(ValueError, match="64 hexadecimal"):
        cache.get(url, sha256="abc")


def test_get_many_keeps_order_and_can_return_errors(origin, cache):
    objects = origin.add_many(20, 100)
    urls = [*objects, origin.base + "/gone", "ftp://host/a", *objects]
    results = cache.get_many(iter(urls), return_exceptions=True)
    assert results[:20] == results[22:] == list(objects.values())
    assert [type(error) for error in results[20:22]] == [NotFoundError, FetchError]
    assert len(origin.log) == 21
    with pytest.raises(NotFoundError):
        cache.get_many(urls[:21])
    with pytest.raises(TypeError, match=r"\[url\]"):
        cache.get_many(urls[0])


def test_open_is_a_real_seekable_file(origin, cache):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("big", content(10 * MB))
        writer.writestr("small", b"one\ntwo\n")
    with cache.open(origin.add("/a.zip", archive.getvalue())) as file:
        assert zipfile.ZipFile(file).read("small") == b"one\ntwo\n"
        assert file.seek(0, os.SEEK_END) == len(archive.getvalue())
        assert file.read(5) == b""
    with pytest.raises(NotFoundError), cache.open(origin.base + "/gone"):
        pass


@pytest.mark.parametrize("size", [100, 9 * MB])
def test_a_path_lasts_exactly_as_long_as_its_block(origin, cache, size):
    url = origin.add("/clip.tar.gz", data := content(size))
    with cache.path(url + "?x=1") as path:
        cache.clear()
        assert path.name.endswith(".tar.gz")
        assert path.read_bytes() == data
    assert not path.exists()


def test_offline_serves_what_is_cached_and_asks_for_nothing(origin, open_cache):
    cached, missing = origin.add("/a", b"a"), origin.add("/b", b"b")
    open_cache().get(cached)
    offline = open_cache(offline=True, revalidate_after=0)
    assert offline.get(cached) == b"a"
    for ask in (offline.get, offline.size, lambda url: offline.get(url, start=1)):
        with pytest.raises(FetchError, match="offline"):
            ask(missing)
    assert len(origin.log) == 1


def test_a_key_function_joins_mirrors(origins, open_cache):
    one, two = origins(), origins()
    cache = open_cache(key=lambda url: url.rpartition("/")[2])
    assert cache.get(one.add("/x/a", b"a")) == cache.get(two.add("/y/a", b"a")) == b"a"
    assert two.log == []


def test_same_name_elsewhere_is_another_object(origins, cache):
    one, two = origins(), origins()
    places = [(one, "/a.jpg"), (two, "/a.jpg"), (one, "/x/a.jpg"), (one, "/a.jpg?v=2")]
    objects = {server.add(path, b"%d" % n): b"%d" % n for n, (server, path) in enumerate(places)}
    for _ in range(2):
        assert cache.get_many(objects) == list(objects.values())


def test_stats_count_where_each_read_was_served(origin, open_cache):
    url = origin.add("/a", content(1000), Reply(status=500))
    first, second, third = open_cache(), open_cache(), open_cache(memory=0, shared=0)
    first.get(url), first.get(url), second.get(url), second.view(url)
    first.prefetch([url])
    third.get(url)
    stats = third.stats()
    assert (stats.memory.hits, stats.shared.hits, stats.disk.hits) == (1, 2, 1)
    assert (stats.downloads, stats.downloaded_bytes, stats.requests, stats.retries) == (
        1,
        1000,
        2,
        1,
    )
    assert (stats.handles, stats.shared.entries, stats.disk.entries) == (3, 1, 1)


def test_close_is_repeatable_and_final(origin, cache):
    view = cache.view(origin.add("/a", b"abc"))
    cache.close()
    cache.close()
    assert view == b"abc"
    with pytest.raises(CacheError, match="closed"):
        cache.get(origin.base + "/a")
