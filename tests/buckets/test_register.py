import io
import pickle
import threading

import pytest

import aiocache
from aiocache import FetchError, HttpOptions, NotFoundError
from aiocache.datasets import UrlDataset, list_urls
from aiocache.fetchers import register
from tests.origin import Reply, content
from tests.support import MB, in_forks, run_python, until

DATA = content(9 * MB + 1)
PIECES = [DATA[:5], b"", DATA[5:]]


async def _awaited(url):
    return DATA


async def _yielded(url):
    for piece in PIECES:
        yield piece


def test_the_public_names():
    assert aiocache.fetchers.__all__ == ["HttpOptions", "register"]


@pytest.mark.parametrize(
    "read",
    [lambda url: DATA, lambda url: io.BytesIO(DATA), lambda url: iter(PIECES), _awaited, _yielded],
    ids=["bytes", "file", "iterable", "async", "async iterable"],
)
def test_what_read_may_give(cache, read):
    register("mine", read)
    assert cache.get("mine://a", start=3, stop=9) == DATA[3:9]
    assert cache.get("mine://a") == DATA
    assert cache.stats().requests == 1
    assert cache.size("mine://b") == len(DATA)


def test_the_whole_url_is_passed_and_is_the_key(cache):
    register("mine", str.encode)
    urls = ["mine://a#1", "mine://a#2", "mine://a?sig=1&sv=1", "mine://a?sig=2&sv=1"]
    assert in_forks(2, lambda _: cache.get_many(urls)) == [[url.encode() for url in urls]] * 2
    assert cache.stats().downloads == 4


def test_a_file_is_closed_even_when_it_is_too_large(open_cache):
    register("mine", lambda url: file)
    file = io.BytesIO(DATA)
    with pytest.raises(FetchError, match="larger than the limit"):
        open_cache(http=HttpOptions(max_bytes=MB)).get("mine://a")
    until(lambda: file.closed)


def test_failures(cache, quick_retries):
    def cut():
        yield b"half"
        raise OSError("lost, token=hush-hush")

    def read(url):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    register("mine", read)
    outcomes = [FileNotFoundError(), KeyError("x"), "text", None, cut(), ConnectionError(), b"ok"]
    with pytest.raises(NotFoundError):
        cache.get("mine://a")
    for said in "raised KeyError", "gave str", "gave NoneType", r"raised OSError: lost, token=\*":
        with pytest.raises(FetchError, match=said):
            cache.get("mine://a")
    assert (cache.get("mine://a"), cache.stats().retries) == (b"ok", 1)


def test_blocking_reads_run_side_by_side(cache):
    barrier = threading.Barrier(8)
    register("mine", lambda url: b"%d" % barrier.wait(30))
    assert len(set(cache.get_many(f"mine://{n}" for n in range(8)))) == 8


def test_locate_gets_ranges_and_a_new_url_for_each_attempt(cache, origin, quick_retries):
    origin.add("/a", content(MB), Reply(cut=1000))
    register("mine", locate=lambda url: f"{origin.base}/a?ticket={len(origin.log)}")
    assert cache.get("mine://a") == content(MB)
    assert cache.get("mine://b", start=5, stop=9) == content(MB)[5:9]
    assert [(seen.path[-1], seen.headers.get("range")) for seen in origin.log] == [
        ("0", None),
        ("1", "bytes=1000-"),
        ("2", "bytes=5-8"),
    ]
    register("mine", locate=lambda url: "file:///a")
    with pytest.raises(FetchError, match=r"must give an http\(s\) URL"):
        cache.get("mine://c")


def test_globs_need_list_prefix(cache):
    urls = ["mine://b/2.jpg", "mine://a/1.jpg", "mine://a/1.txt", "mine://a/deep/3.jpg"]
    register("mine", str.encode)
    with pytest.raises(FetchError, match="Register it with list_prefix="):
        list_urls("mine://a/*", cache=cache)
    register("mine", str.encode, list_prefix=lambda start: (u for u in urls if u.startswith(start)))
    dataset = UrlDataset("mine://*/*.jpg", cache=cache)
    assert [dataset[n] for n in range(len(dataset))] == [b"mine://a/1.jpg", b"mine://b/2.jpg"]
    register("mine", str.encode, list_prefix=lambda start: ["1.jpg"])
    with pytest.raises(FetchError, match="must give whole URLs"):
        list_urls("mine://a/*", cache=cache)


def test_a_pickled_cache_takes_along_what_can_be_pickled(cache):
    register("mine", str.encode)
    register("local", lambda url: b"")
    code = """
        import pickle, sys
        cache = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(*cache.get_many(["mine://a", "local://a"], return_exceptions=True), sep="\\n")
    """
    found, refused = run_python(code, pickle.dumps(cache).hex()).splitlines()
    assert found == "b'mine://a'" and "must be picklable" in refused


def test_bad_registrations():
    for scheme in "s3", "https", "pipe", "mine://", "Mine", "":
        with pytest.raises(ValueError, match=r"built in|not a scheme"):
            register(scheme, str.encode)
    for hooks in {}, {"read": str.encode, "locate": str}, {"read": b"data"}:
        with pytest.raises(TypeError):
            register("mine", **hooks)
