"""What every service must do alike."""

import pickle
import random

import pytest

from aiocache import Cache, FetchError, NotFoundError
from aiocache.datasets import list_urls
from tests.origin import content
from tests.support import MB, in_forks, run_python

ODD_KEYS = [
    "a b/c d.jpg",
    "a+b.jpg",
    "100%.jpg",
    "a%20b.jpg",
    "a b.jpg",
    "图片/é😀.jpg",
    "what?x=1&y=2",
    "a#b",
    "~!$'(),;=@:.jpg",
    "<x>&amp;",
    "photo[1].jpg",
]


def test_odd_keys_are_read_and_listed(store, open_cache):
    urls, cache = store.fill(ODD_KEYS), open_cache()
    assert cache.get_many(urls) == [key.encode() for key in ODD_KEYS]
    assert list_urls(store.root, cache=cache) == sorted(urls)
    assert list_urls(store.root[:-1], cache=cache) == sorted(urls)
    for start in "a b/", "a+", "100%", "图片/":
        expected = [url for url in urls if url.startswith(store.root + start)]
        assert list_urls(f"{store.root}{start}*", cache=cache) == expected


def test_every_way_to_read(store, open_cache):
    data, cache = content(50_000), open_cache()
    urls = [store.put(f"{n}.bin", data) for n in range(6)]
    assert cache.get(urls[0], start=10, stop=20) == data[10:20]
    assert cache.get(urls[0], start=-5) == data[-5:]
    assert cache.get(urls[0], start=49_990, stop=60_000) == data[49_990:]
    assert cache.get(urls[1], start=60_000) == b""
    assert not cache.contains(urls[0])
    assert cache.size(urls[2]) == len(data)
    assert cache.view(urls[2]) == data
    with cache.open(urls[3]) as file, cache.path(urls[4]) as path:
        assert file.read() == path.read_bytes() == data
    assert cache.resolve([cache.ref(urls[5])]) == [data]
    assert dict(cache.stream(urls)) == dict.fromkeys(urls, data)
    empty = store.put("empty", b"")
    assert (cache.size(empty), cache.get(empty)) == (0, b"")


async def test_an_awaited_cache(store, directory):
    urls = store.fill(["a", "b"])
    async with Cache(directory) as cache:
        assert await cache.get_many(urls) == [b"a", b"b"]


def test_a_large_object_comes_in_parts(store, open_cache):
    data, cache = content(40 * MB), open_cache()
    assert cache.get(store.put("large", data)) == data
    assert cache.stats().requests > 1 + 2 * store.root.startswith("hf")


def test_a_changed_object_is_seen(store, open_cache):
    url, cache = store.put("a", b"old"), open_cache(revalidate_after=0)
    assert cache.get(url) == cache.get(url) == b"old"
    assert (cache.stats().downloads, cache.stats().not_modified) == (1, 1)
    store.put("a", b"newer")
    assert cache.get(url) == b"newer"


def test_what_is_missing_is_named(store, open_cache):
    cache = open_cache()
    store.fill(["a.jpg"])
    with pytest.raises(NotFoundError, match="no such object") as caught:
        cache.get(store.root + "b#.jpg")
    assert (caught.value.url, caught.value.status) == (store.root + "b#.jpg", 404)
    with pytest.raises(NotFoundError, match=r"no such (bucket|container|repository)"):
        cache.get(store.root[:-1] + "x/a.jpg")
    with pytest.raises(NotFoundError, match=r"no such (bucket|container|repository)"):
        list_urls(store.root[:-1] + "x/*", cache=cache)
    with pytest.raises(NotFoundError, match="No object matches"):
        list_urls(store.root + "none/*.jpg", cache=cache)
    with pytest.raises(NotFoundError, match="list_urls"):
        cache.get(store.root + "*.jpg")
    with pytest.raises(FetchError, match="names a prefix"):
        cache.get(store.root)


def test_globs_take_what_a_shell_would(store, open_cache):
    keys = [f"{a}/{b}/{n}.{e}" for a in "xy" for b in "pq" for n in (1, 10) for e in ("tar", "js")]
    keys += ["x/top.tar", "x/._top.tar", "xx/p/1.tar"]
    random.Random(0).shuffle(keys)
    store.fill(keys)
    cache = open_cache()

    def found(pattern):
        return [
            url.removeprefix(store.root) for url in list_urls(store.root + pattern, cache=cache)
        ]

    assert found("x/*.tar") == ["x/top.tar"]
    assert found("x/p/1?.*") == ["x/p/10.js", "x/p/10.tar"]
    assert found("*/p/1.tar") == ["x/p/1.tar", "xx/p/1.tar", "y/p/1.tar"]
    assert found("[!x]/*/1.js") == ["y/p/1.js", "y/q/1.js"]
    assert found("x/**/[1t]?*.tar") == ["x/p/10.tar", "x/q/10.tar", "x/top.tar"]
    assert found("{y,x}/q/1.*s") == ["y/q/1.js", "x/q/1.js"]
    assert found("x/") == sorted(key for key in keys if key.startswith("x/"))


def test_forked_workers_download_once_and_the_parent_goes_on(store, open_cache):
    first, last, *urls = store.fill(map(str, range(12)))
    cache = open_cache()
    assert cache.get(first) == b"0"
    expected = [b"%d" % n for n in range(2, 12)]
    assert in_forks(3, lambda _: cache.get_many(urls)) == [expected] * 3
    assert cache.get(last) == b"1"
    assert cache.stats().downloads == 12


def test_a_new_process_reads_a_warm_cache_with_no_library_and_no_request(store, open_cache):
    cache, urls = open_cache(), store.fill(["warm", "cold"])
    cache.get(urls[0])
    code = """
        import pickle, sys
        cache = pickle.loads(bytes.fromhex(sys.argv[1]))
        before = cache.stats().requests
        assert cache.get(sys.argv[2]) == b"warm" and cache.stats().requests == before
        assert not {"botocore", "google.auth", "azure", "huggingface_hub"} & set(sys.modules)
        assert cache.get(sys.argv[3]) == b"cold"
    """
    pickled = pickle.dumps(cache)
    assert b"test-secret" not in pickled and b"hf_test" not in pickled
    assert b"test-account-key" not in pickled
    run_python(code, pickled.hex(), *urls)
