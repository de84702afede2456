"""Bodies that break off, stall, never end, or arrive encoded."""

import dataclasses
import gzip
import hashlib
import threading
import zlib

import pytest

from aiocache import CorruptDataError, FetchError, HttpOptions
from tests.origin import Reply, content
from tests.support import KB, MB

pytestmark = pytest.mark.usefixtures("quick_retries")

#: Kept at once, gathered within the host's room, and written as a blob.
SIZES = [100 * KB, MB, 9 * MB]
DATE = "Wed, 01 Jan 2025 00:00:00 GMT"
GZIP = {"Content-Encoding": "gzip"}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
def test_a_cut_body_is_continued_where_it_broke(origin, cache, size, framing):
    data = content(size)
    url = origin.add("/a", data, Reply(cut=size // 2 + 1, framing=framing))
    assert cache.get(url) == cache.get(url) == data
    rest = origin.log[-1].headers
    assert rest["range"] == f"bytes={size // 2 + 1}-"
    assert rest["if-range"].startswith('"')
    assert len(origin.log) == (3 if framing == "close" else 2)


def test_an_old_date_stands_in_for_an_etag(origin, cache):
    data, dated = content(100 * KB), Reply(etag=False, modified=DATE)
    url = origin.add("/a", data, dataclasses.replace(dated, cut=5000), dated)
    assert cache.get(url) == data
    assert (origin.log[1].headers["if-range"], origin.log[1].status) == (DATE, 206)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("server", [{"ranges": False}, {"etag": False}], ids=str)
def test_a_body_that_cannot_be_continued_is_read_again(origin, cache, size, server):
    url = origin.add("/a", content(size), Reply(cut=size // 2, **server), Reply(**server))
    assert cache.get(url) == cache.get(url) == content(size)
    assert [seen.status for seen in origin.log] == [200, 200]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("etag", [True, False])
@pytest.mark.parametrize("growth", [0, -70 * KB])
def test_an_object_that_changes_at_the_break_starts_over(origin, cache, size, etag, growth):
    new = content(size + growth, "new")

    def replace(_):
        origin.add("/a", new)
        return Reply(etag=etag)

    origin.always["/a"] = Reply(etag=etag)
    url = origin.add("/a", content(size), Reply(cut=size // 2, etag=etag), replace)
    assert cache.get(url) == cache.get(url) == new


def test_an_object_that_never_stops_changing_is_an_error(origin, cache):
    origin.always["/a"] = lambda _: Reply(body=content(10 * KB, len(origin.log)), cut=5000)
    with pytest.raises(CorruptDataError, match="changed each time"):
        cache.get(origin.base + "/a")


@pytest.mark.parametrize(
    "wrong",
    [
        Reply(status=206, body=b"x" * 9000, headers={"Content-Range": "bytes 1000-9999/10000"}),
        Reply(status=206, body=b"x" * 100, headers={"Content-Range": "bytes 5000-5099/*"}),
        Reply(status=206, body=b"x" * 5000),
        Reply(status=206, body=b"x" * 5000, headers={"Content-Range": "bytes 5000-9999/5000"}),
        Reply(status=416, headers={"Content-Range": "bytes */10000"}),
        Reply(status=400),
        Reply(status=501),
    ],
)
def test_a_wrong_answer_to_a_range_is_never_joined(origin, cache, wrong):
    url = origin.add("/a", content(10_000), Reply(cut=5000, framing="chunked"), wrong)
    assert cache.get(url) == content(10_000)
    assert "range" not in origin.log[-1].headers


def test_a_body_cut_after_its_last_byte_is_whole(origin, cache):
    unended = Reply(status=200, body=b"3\r\nabc\r\n", framing="close")
    unended.headers = {"Transfer-Encoding": "chunked", "ETag": '"1"'}
    end = Reply(status=416, headers={"Content-Range": "bytes */3"})
    assert cache.get(origin.add("/a", b"abc", unended, end)) == b"abc"
    assert len(origin.log) == 2


def test_broken_chunking_is_retried(origin, cache):
    broken = Reply(body=b"3\r\nabc\r\nnot a size\r\n", framing="close", pace=(8, 0.02))
    broken.headers = {"Transfer-Encoding": "chunked"}
    assert cache.get(origin.add("/a", b"abcdef", broken)) == b"abcdef"


@pytest.mark.parametrize("size", SIZES)
def test_a_body_that_is_always_cut_is_never_cached(origin, open_cache, size):
    cache, url = open_cache(http=HttpOptions(retries=2)), origin.add("/a", content(size))
    origin.always["/a"] = Reply(cut=size // 2, ranges=False)
    with pytest.raises(FetchError, match="cut short") as caught:
        cache.get(url)
    assert caught.value.attempts == 3
    assert not cache.contains(url)


def test_progress_earns_the_retries_anew(origin, open_cache):
    origin.always["/a"] = Reply(cut=10 * KB)
    url = origin.add("/a", content(200 * KB))
    assert open_cache(http=HttpOptions(retries=1)).get(url) == content(200 * KB)
    assert len(origin.log) == 20


@pytest.mark.parametrize("size", [0, *SIZES])
def test_a_body_with_no_length_is_kept_only_once_confirmed(origin, cache, size):
    data = content(size)
    origin.always["/probed"] = Reply(framing="close")
    origin.always["/unsure"] = Reply(framing="close", ranges=False)
    probed, unsure = origin.add("/probed", data), origin.add("/unsure", data)
    assert cache.get(probed) == cache.get(unsure) == data
    assert cache.contains(probed)
    assert not cache.contains(unsure)
    assert cache.get(unsure, sha256=hashlib.sha256(data).hexdigest()) == data
    assert cache.contains(unsure)


@pytest.mark.parametrize(
    "stall", [{"wait": threading.Event()}, {"pause_at": 100}], ids=lambda given: next(iter(given))
)
def test_a_stall_is_retried_and_then_reported(origin, open_cache, stall):
    url = origin.add("/a", content(KB), *[Reply(**stall)] * 2)
    with pytest.raises(FetchError, match=r"Nothing came for 0\.1 s.*stall_timeout"):
        open_cache(http=HttpOptions(stall_timeout=0.1, retries=0)).get(url)
    assert open_cache(http=HttpOptions(stall_timeout=0.1, retries=50)).get(url) == content(KB)


def test_a_trickle_is_stopped_but_a_slow_transfer_finishes(origin, open_cache):
    url = origin.add("/a", data := content(250 * KB))
    origin.always["/a"] = Reply(pace=(KB, 0.01))
    with pytest.raises(FetchError, match="min_rate"):
        open_cache(http=HttpOptions(stall_timeout=1, min_rate=MB, retries=0)).get(url)
    assert open_cache(http=HttpOptions(stall_timeout=2, retries=0)).get(url) == data


@pytest.mark.parametrize("limit", [50 * KB, 10 * MB])
def test_max_bytes_stops_large_and_endless_bodies(origin, open_cache, limit):
    cache = open_cache(http=HttpOptions(max_bytes=limit))
    assert cache.get(origin.add("/fits", bytes(limit))) == bytes(limit)
    for url in origin.add("/big", bytes(limit + 1)), origin.add("/on", b"", Reply(endless=True)):
        with pytest.raises(FetchError, match="max_bytes"):
            cache.get(url)
        assert not cache.contains(url)
    assert len(origin.log) == 3


@pytest.mark.parametrize("size", [0, 100 * KB, 9 * MB])
@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
def test_gzip_is_decoded_though_not_asked_for(origin, cache, size, framing):
    data = content(KB) * (size // KB)
    packed = gzip.compress(data[:10], 1) + gzip.compress(data[10:], 1)
    origin.always["/a"] = Reply(headers=GZIP, framing=framing)
    url = origin.add("/a", packed, Reply(headers=GZIP, framing=framing, cut=len(packed) - 9))
    assert cache.get(url) == cache.get(url) == data
    assert [seen.headers["accept-encoding"] for seen in origin.log] == ["identity"] * 2


def test_gzip_that_is_asked_for_has_ranges_and_size_of_the_content(origin, open_cache):
    cache = open_cache(http=HttpOptions(headers={origin.base: {"accept-encoding": "gzip"}}))
    data = content(KB) * 100
    origin.always["*"] = Reply(headers=GZIP)
    assert cache.get(origin.add("/a", gzip.compress(data)), start=5, stop=50) == data[5:50]
    assert cache.size(origin.add("/b", gzip.compress(data))) == len(data)
    assert origin.log[0].headers["accept-encoding"] == "gzip"


@pytest.mark.parametrize("wbits", [15, 9, -15, 31], ids=["zlib", "small window", "raw", "gzip"])
@pytest.mark.parametrize("level", [0, 6])
def test_deflate_is_decoded(origin, cache, wbits, level):
    data = content(KB) * 100
    packed = zlib.compress(data, level, wbits)
    origin.always["/a"] = reply = Reply(headers={"Content-Encoding": "deflate"})
    cut = dataclasses.replace(reply, framing="close", cut=len(packed) - 9)
    assert cache.get(origin.add("/a", packed, cut)) == data


@pytest.mark.parametrize("label", ["base64", "UTF-8", "image/jpeg", "7bit, aws-chunked"])
def test_a_label_that_is_no_coding_gives_the_stored_bytes(origin, cache, label):
    origin.always["*"] = Reply(headers={"Content-Encoding": label})
    assert cache.get(origin.add("/a", b"YWJj")) == b"YWJj"
    assert cache.get(origin.add("/b", b"YWJj"), start=1, stop=3) == b"WJ"
    assert [seen.status for seen in origin.log] == [200, 206]


@pytest.mark.parametrize(
    ("body", "reply", "message"),
    [
        (gzip.compress(bytes(MB)) * 4000, Reply(headers=GZIP), "max_bytes"),
        (gzip.compress(b"a"), Reply(headers=GZIP, endless=True), "without content"),
        (gzip.compress(b"abc")[:-8] + bytes(8), Reply(headers=GZIP), "damaged"),
        (gzip.compress(b"abc"), Reply(headers=GZIP, framing="close", cut=0), "cut short"),
        (b"abc", Reply(headers={"Content-Encoding": "br"}), "'br' is not supported"),
    ],
    ids=["bomb", "padding", "damaged", "empty", "brotli"],
)
def test_a_bad_encoded_body_is_an_error(origin, open_cache, body, reply, message):
    cache = open_cache(http=HttpOptions(max_bytes="12MB", retries=1))
    origin.always["/a"] = reply
    with pytest.raises(FetchError, match=message):
        cache.get(url := origin.add("/a", body))
    assert not cache.contains(url)
