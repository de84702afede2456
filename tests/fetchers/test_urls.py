"""What reaches the server, what names an object, and what is never shown."""

import logging
import traceback

import pytest

from aiocache import CacheError, FetchError, HttpOptions
from tests.origin import Reply, content
from tests.support import MB, shm_files

QUOTED = {
    "/a b/図.jpg": "/a%20b/%E5%9B%B3.jpg",
    "/a%20b%2fc%7E%41": "/a%20b%2fc%7E%41",
    "/100%.jpg?x=%zz": "/100%25.jpg?x=%25zz",
    "/a//b/../c;d?q=a+b%2B&r=[1]:@/?'&&=": "/a//b/../c;d?q=a+b%2B&r=[1]:@/?'&&=",
    "/a|b^{c}": "/a%7Cb%5E%7Bc%7D",
    "/a?": "/a?",
    "/a#part": "/a",
    "?q=1": "/?q=1",
}
SECRET = "hunter2hunter2"


@pytest.mark.parametrize(("given", "sent"), QUOTED.items())
def test_only_illegal_characters_are_quoted(origin, cache, given, sent):
    origin.always["*"] = Reply(body=b"data")
    location = (origin.base + given).encode().decode("latin-1")
    hop = origin.add("/hop", b"", Reply(302, {"Location": location}))
    assert cache.get(origin.base + given) == cache.get(hop) == b"data"
    assert [seen.path for seen in origin.log] == [sent, "/hop", sent]


def test_a_line_break_in_a_url_stays_in_the_path(origin, cache):
    origin.always["*"] = Reply(body=b"")
    cache.get(origin.base + "/a\r\nX-Extra: 1")
    assert origin.log[0].path == "/a%0D%0AX-Extra:%201"


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_relative_redirect_is_followed_with_the_range(origin, cache, status):
    origin.add("/d/b%2Fc", b"0123456789")
    url = origin.add("/d/a", b"", Reply(status, {"Location": "b%2Fc?s=%2b"}))
    assert cache.get(url, start=2, stop=5) == b"234"
    assert (origin.log[1].path, origin.log[1].status) == ("/d/b%2Fc?s=%2b", 206)


@pytest.mark.parametrize("where", ["file://{}", "pipe:cat {}", "ftp://127.0.0.1/a", "http://"])
def test_only_http_redirects_are_followed(origin, open_cache, tmp_path, where):
    (file := tmp_path / "own").write_bytes(b"local")
    url = origin.add("/a", b"", Reply(302, {"Location": where.format(file)}))
    with pytest.raises(FetchError, match="Only http and https"):
        open_cache(allow_pipe=True).get(url)


def test_a_redirect_loop_ends(origin, cache):
    origin.always["/a"] = Reply(302, {"Location": "/a"})
    with pytest.raises(FetchError, match="more than 10 redirects"):
        cache.get(origin.base + "/a")
    assert len(origin.log) == 11


@pytest.mark.parametrize(
    "url",
    ["http://", "http:///a", "http://127.0.0.1:99999/", "http://[::1/", "ftp://b/k", "", "a\0b"],
)
def test_a_bad_url_is_a_fetch_error(cache, url):
    with pytest.raises(FetchError):
        cache.get(url)


def test_a_url_that_is_not_text_is_a_fetch_error(origin, cache):
    with pytest.raises(FetchError, match="not valid text"):
        cache.get(origin.base + "/\ud800")


def told(error):
    return "".join(traceback.format_exception(error)) + repr(error) + repr(vars(error))


@pytest.mark.parametrize("part", ["exp=1~hmac={}~id=2", "access_token={}", "eyJhbGc.eyJzdWI.{}"])
def test_a_token_in_a_path_is_hidden(origin, cache, part):
    with pytest.raises(FetchError, match="/split=train/a") as caught:
        cache.get(f"{origin.base}/{part.format(SECRET * 3)}/split=train/a.jpg")
    assert SECRET not in told(caught.value)


def secret_url(origin, path="/it's"):
    return (
        f"http://me:{SECRET}@127.0.0.1:{origin.port}{path}?token={SECRET}&X-Amz-Signature={SECRET}"
    )


@pytest.mark.parametrize(
    "reply",
    [
        Reply(403, body=SECRET.encode()),
        Reply(500),
        Reply(reset=True),
        Reply(body=b"abc", cut=1, ranges=False),
        Reply(302, {"Location": f"ftp://me:{SECRET}@127.0.0.1/a?sig={SECRET}"}),
        Reply(200, {"Content-Length": SECRET}),
        Reply(body=bytes(2000)),
    ],
)
def test_errors_and_logs_hold_no_secret(origin, open_cache, quick_retries, caplog, reply):
    caplog.set_level(logging.DEBUG)
    origin.always["*"] = reply
    options = HttpOptions(retries=1, max_bytes=1000, headers={origin.base: {"X-Key": SECRET}})
    cache, url = open_cache(http=options), secret_url(origin)
    with pytest.raises(FetchError, match="/it's") as caught:
        cache.get(url)
    report = cache.prefetch([url])
    assert report.failed == 1
    assert SECRET not in told(caught.value) + repr(report) + repr(options) + caplog.text


@pytest.mark.parametrize(
    "url",
    [
        f"http://me:{SECRET}/x@127.0.0.1/a",
        f"http://me:x?{SECRET}@127.0.0.1/a",
        f"s3://me:{SECRET}@bucket/a",
        f"no-scheme/a?token={SECRET}",
        f"pipe:TOKEN={SECRET} false -H 'Authorization: Bearer {SECRET}'",
        f"pipe:echo 'Authorization: Bearer {SECRET}' 'http://127.0.0.1/a?sig={SECRET}' )",
    ],
)
def test_errors_about_bad_urls_hold_no_secret(open_cache, url):
    with pytest.raises(CacheError) as caught:
        open_cache(allow_pipe=True).get(url)
    assert SECRET not in told(caught.value)


def test_an_auth_hook_that_fails_on_the_url_does_not_show_it(origin, open_cache):
    cache = open_cache(http=HttpOptions(auth=lambda url, refresh: {}[url]))
    with pytest.raises(FetchError, match="KeyError") as caught:
        cache.get(secret_url(origin))
    assert SECRET not in told(caught.value)


def test_stored_files_hold_no_secret(origin, open_cache, directory):
    cache = open_cache(http=HttpOptions(headers={origin.base: {"X-Key": SECRET}}))
    for path, size in ("/small", 100), ("/large", 9 * MB):
        origin.add(path, content(size))
        cache.get(secret_url(origin, path), stop=10)
        assert cache.prefetch([secret_url(origin, path)]).ok
    with cache.path(secret_url(origin, "/small")), cache.open(secret_url(origin, "/large")) as file:
        assert SECRET not in file.name
        for stored in [*directory.rglob("*"), *shm_files(directory)]:
            assert SECRET not in str(stored)
            if stored.is_file():
                with stored.open("rb") as raw:
                    assert SECRET.encode() not in raw.read(16 * MB)
