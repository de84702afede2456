"""Which validators are believed, for joining ranges and for a 304."""

import dataclasses
import email.utils
import re
import time

import pytest

from aiocache._core.client import Client
from aiocache.fetchers.base import Version
from aiocache.fetchers.http import versions
from tests.origin import Reply, content
from tests.support import KB, MB

pytestmark = pytest.mark.usefixtures("quick_retries")

OLD, OLDER = "Wed, 01 Jan 2025 00:00:00 GMT", "Tue, 31 Dec 2024 23:59:59 GMT"
#: No reply is a second later than this.
FRESH = email.utils.formatdate(time.time() + 86400, usegmt=True)
HTML = {"Content-Type": "text/html; charset=utf-8"}
WEAK = {
    "weak etag": Reply(etag=False, headers={"ETag": 'W/"1"'}),
    "weak etag and date": Reply(etag=False, modified=OLD, headers={"ETag": 'W/"1"'}),
    "fresh date": Reply(etag=False, modified=FRESH),
    "nothing": Reply(etag=False),
}
every_weak = pytest.mark.parametrize("weak", WEAK.values(), ids=WEAK)


@every_weak
@pytest.mark.parametrize("size", [100 * KB, 33 * MB])
def test_a_download_is_not_joined_under_a_weak_validator(origin, cache, weak, size):
    origin.always["/a"] = dataclasses.replace(weak, body=(new := content(size, "new")))
    assert cache.get(origin.add("/a", content(size), dataclasses.replace(weak, cut=9999))) == new
    assert not any("range" in seen.headers for seen in origin.log)


@every_weak
def test_ranges_under_a_weak_validator_are_cut_from_one_whole(origin, cache, weak):
    origin.always["/a"] = weak
    url = origin.add("/a", b"0123456789")
    assert cache.size(url) == 10
    assert not cache.contains(url)
    assert cache.get(url, stop=5) == b"01234"
    origin.add("/a", b"abcdefghij")
    assert cache.get(url, start=5) == b"56789"


def test_a_fresh_date_shows_a_change_where_if_range_is_ignored(origin, cache):
    changed = Reply(206, {"Content-Range": "bytes 5-9/10", "Last-Modified": FRESH}, b"fghij")
    cut = Reply(body=b"0123456789", etag=False, modified=OLD, cut=5)
    assert cache.get(origin.add("/a", b"abcdefghij", cut, changed)) == b"abcdefghij"


@pytest.mark.parametrize("first", [0, 5000])
def test_a_range_s_length_given_as_the_object_s_is_not_believed(origin, cache, first):
    data = content(30_000)

    def answer(seen):
        if "range" not in seen.headers:
            return None
        a, b = map(int, re.findall(r"\d+", seen.headers["range"]))
        headers = {"ETag": '"1"', "Content-Range": f"bytes {a}-{b}/{b - a + 1}"}
        return Reply(206, headers, data[a : b + 1])

    origin.always["*"] = answer
    url = origin.add("/a", data)
    for start in first, 20_000:
        assert cache.get(url, start=start, stop=start + 1000) == data[start : start + 1000]
    assert cache.size(origin.add("/b", data)) == len(data)


@pytest.mark.parametrize(
    ("reply", "is_passing"),
    [
        (Reply(etag=False), False),
        (Reply(etag=False, headers={"Cache-Control": "private, No-Store"}), True),
        (Reply(etag=False, headers={"Cache-Control": "no-cache"}), True),
        (Reply(etag=False, headers={"Cache-Control": 'no-cache="Set-Cookie"'}), False),
        (Reply(etag=False, headers=HTML), True),
        (Reply(etag=False, headers=HTML, modified=OLD), True),
        (Reply(etag=False, modified=FRESH), True),
        (Reply(etag=False, modified=OLD, headers={"Cache-Control": "no-store"}), False),
        (Reply(headers={"Cache-Control": "no-store", **HTML}), False),
    ],
)
def test_what_is_stored_as_passing(origin, cache, reply, is_passing):
    cache.get(url := origin.add("/a", b"data", reply))
    client = Client.of(cache)
    assert (
        Version.decode(client.tiers.summary(client.target(url).key).meta).is_passing == is_passing
    )


@pytest.mark.parametrize(
    ("headers", "kept"),
    [
        ({"Last-Modified": OLDER, "Date": OLD}, OLDER),
        ({"Last-Modified": OLD, "Date": OLD}, ""),
        ({"Last-Modified": OLD}, OLD),
        ({"Last-Modified": FRESH}, ""),
        ({"Last-Modified": "yesterday", "Date": OLD}, ""),
    ],
)
def test_a_date_counts_from_a_second_before_the_reply(headers, kept):
    assert versions.to_keep(headers, True).validator == kept


def test_the_date_of_a_page_earns_no_304(origin, open_cache):
    cache = open_cache(revalidate_after=0)
    origin.always["/a"] = lambda seen: Reply(304) if "if-modified-since" in seen.headers else None
    url = origin.add("/a", b"data", Reply(body=b"sign in", etag=False, modified=OLD, headers=HTML))
    assert (cache.get(url), cache.get(url)) == (b"sign in", b"data")


@pytest.mark.parametrize(
    ("held", "said", "expected"),
    [
        ({"ETag": '"1"'}, {"ETag": '"2"'}, b"new"),
        ({"Last-Modified": OLD}, {"Last-Modified": OLDER}, b"new"),
        ({"ETag": '"1"'}, {"ETag": 'W/"1"'}, b"old"),
        ({"ETag": '"1"', "Last-Modified": OLDER}, {"ETag": '"1"', "Last-Modified": OLD}, b"old"),
        ({"Last-Modified": OLD}, {}, b"new"),
        ({"Last-Modified": OLD}, {"Last-Modified": OLD}, b"old"),
    ],
)
def test_a_304_for_another_version_confirms_nothing(origin, open_cache, held, said, expected):
    cache = open_cache(revalidate_after=0)
    url = origin.add("/a", b"new", Reply(200, held, b"old"), Reply(304, said))
    assert (cache.get(url), cache.get(url)) == (b"old", expected)
    assert len(origin.log) == (3 if expected == b"new" else 2)
