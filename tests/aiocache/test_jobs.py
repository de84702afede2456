"""By default, a job sees its sources as they were when it began, or later."""

import functools
import hashlib
import http.server
import math
import os
import pickle
import threading
import warnings

import pytest

from aiocache import Cache, CacheWarning, FetchError, HttpOptions, NotFoundError
from aiocache._core.client import Client, drive
from tests.aiocache.test_revalidation import TIERS
from tests.origin import Reply, content
from tests.support import KB, MB, in_forks, until

pytestmark = pytest.mark.usefixtures("quick_retries")

COMMIT = "0123456789abcdef" * 2 + "01234567"


def _opened(cache, url):
    with cache.open(url) as file:
        return file.read()


def _at_path(cache, url):
    with cache.path(url) as path:
        return path.read_bytes()


def _prefetched(cache, url):
    assert not cache.prefetch([url]).failed
    return cache.get(url)


WAYS = {
    "get": lambda cache, url: cache.get(url),
    "view": lambda cache, url: bytes(cache.view(url)),
    "get_many": lambda cache, url: cache.get_many([url])[0],
    "stream": lambda cache, url: next(iter(dict(cache.stream([url])).values())),
    "open": _opened,
    "path": _at_path,
    "ranges": lambda cache, url: cache.get(url, stop=10) + cache.get(url, start=10),
    "size": lambda cache, url: cache.get(url, stop=cache.size(url)),
    "resolve": lambda cache, url: bytes(cache.resolve([cache.ref(url)])[0]),
    "prefetch": _prefetched,
}
each_way = pytest.mark.parametrize("read", WAYS.values(), ids=WAYS)
each_size = pytest.mark.parametrize("size", [KB, 9 * MB])


def statuses(origin):
    seen, origin.log[:] = [each.status for each in origin.log], []
    return seen


@each_way
@each_size
def test_a_new_job_asks_once_and_sees_a_change(origin, open_cache, read, size):
    url = origin.add("/a", old := content(size))
    assert read(open_cache(), url) == old
    statuses(origin)
    second = open_cache()
    assert read(second, url) == read(second, url) == old
    assert statuses(origin) == [304]
    origin.add("/a", new := content(size + 1))
    assert read(second, url) == old
    assert read(open_cache(), url) == new


@pytest.mark.parametrize("tiers", ["all", "shared", "disk"])
def test_a_batch_is_confirmed_with_one_request_each(origin, open_cache, tiers):
    objects, options = (
        origin.add_many(200, KB),
        {**TIERS[tiers], "http": HttpOptions(concurrency=4)},
    )
    open_cache(**options).get_many(objects)
    objects[origin.add("/o/150", b"new")] = b"new"
    statuses(origin)
    cache = open_cache(**options)
    for _ in range(2):
        assert cache.get_many(objects) == list(objects.values())
    assert sorted(statuses(origin)) == [200] + [304] * 199


async def test_an_awaited_cache_confirms_too(origin, directory):
    objects = origin.add_many(50, KB)
    for expected in (200, 304):
        async with Cache(directory, http=HttpOptions(concurrency=2)) as cache:
            assert await cache.get_many(objects) == list(objects.values())
        assert statuses(origin) == [expected] * 50


def test_workers_are_of_the_same_job(origin, open_cache):
    objects = origin.add_many(100, KB)
    open_cache().get_many(objects)
    statuses(origin)
    cache = open_cache()
    assert in_forks(3, lambda _: cache.get_many(objects)) == [list(objects.values())] * 3
    with pickle.loads(pickle.dumps(cache)) as spawned:
        assert spawned.get_many(objects) == list(objects.values())
    assert statuses(origin) == [304] * 100


def test_a_handle_that_an_ended_program_saved_is_a_new_job(origin, open_cache):
    url, cache = origin.add("/a", b"old"), open_cache()
    [saved] = in_forks(1, lambda _: cache.get(url) and pickle.dumps(cache))
    origin.add("/a", b"new")
    with pickle.loads(saved) as loaded:
        assert loaded.get(url) == b"new"


def test_a_deleted_object_is_missing(origin, open_cache):
    open_cache().get(url := origin.add("/a", b"old"))
    del origin.objects["/a"]
    with pytest.raises(NotFoundError):
        open_cache().get(url)


@pytest.mark.parametrize("options", [{"revalidate_after": math.inf}, {"offline": True}])
def test_some_handles_never_ask(origin, open_cache, options):
    open_cache().get(url := origin.add("/a", b"old"))
    origin.add("/a", b"new")
    assert open_cache(**options).get(url) == b"old"
    assert statuses(origin) == [200]


@pytest.mark.parametrize(
    ("path", "asks"),
    [
        (f"/set/resolve/{COMMIT}/a", False),
        ("/a?versionId=3sL4kqtJlcpXroDTDmJ.rmSpXd3dIbrHY", False),
        ("/a?generation=1360887697105000", False),
        ("/a?versionid=2024-03-09T01:42:34.9360000Z", False),
        ("/set/resolve/main/a", True),
        ("/a?versionId=null", True),
        ("/a?generation=3", True),
        ("/a?snapshot=latest", True),
    ],
)
def test_a_url_that_names_its_version_needs_no_request(origin, open_cache, path, asks):
    origin.always["*"] = Reply(body=b"data", headers={"ETag": '"1"'})
    for _ in range(2):
        assert open_cache().get(origin.base + path) == b"data"
    assert len(origin.log) == 1 + asks


def test_a_digest_needs_no_request(origin, open_cache):
    open_cache().get(url := origin.add("/a", b"data"))
    assert open_cache().get(url, sha256=hashlib.sha256(b"data").hexdigest()) == b"data"
    assert statuses(origin) == [200]


def test_a_server_that_ignores_conditions_does_not_replace_the_copy(origin, open_cache):
    origin.always["/a"] = Reply(status=200, body=content(MB), headers={"ETag": '"1"'})
    open_cache().get(url := f"{origin.base}/a")
    cache = open_cache()
    assert cache.get(url) == content(MB) and cache.stats().downloads == 1


@pytest.mark.parametrize(
    ("reply", "is_trusted"),
    [
        (Reply(etag=False), True),
        (Reply(etag=False, headers={"Cache-Control": "private, no-store"}), False),
        (Reply(etag=False, headers={"Cache-Control": "No-Cache"}), False),
        (Reply(etag=False, headers={"Content-Type": "text/html; charset=utf-8"}), False),
    ],
)
def test_replies_with_no_validator(origin, open_cache, reply, is_trusted):
    origin.always["*"], options = reply, {"http": HttpOptions(concurrency=1)}
    objects = origin.add_many(5, KB)  # The first opens the connection that the rest take.
    for job in range(2):
        cache = open_cache(**options)
        for _ in range(2):
            assert cache.get_many(objects) == list(objects.values())
        assert len(statuses(origin)) == (0 if job and is_trusted else 5)


def test_no_store_beside_a_validator_is_cached(origin, open_cache):
    origin.always["*"] = Reply(headers={"Cache-Control": "no-cache, no-store, max-age=0"})
    url = origin.add("/a", b"data")
    assert open_cache().get(url) == open_cache().get(url) == b"data"
    assert statuses(origin) == [200, 304]


@each_way
@each_size
@pytest.mark.parametrize("fault", ["stopped", 403, 500])
def test_a_copy_that_cannot_be_checked_is_used_with_one_warning(
    origin, open_cache, read, size, fault
):
    urls = [origin.add(f"/{n}", content(size)) for n in range(2)]
    with open_cache() as first:
        assert [read(first, url) for url in urls] == [content(size)] * 2
    if fault == "stopped":
        origin.close()
    else:
        origin.always["*"] = Reply(status=fault)
    cache = open_cache()
    with pytest.warns(CacheWarning, match="may be out of date") as caught:
        assert [read(cache, url) for url in urls * 2] == [content(size)] * 4
    assert len(caught) == 1


@pytest.mark.parametrize("fault", [Reply(status=403), Reply(wait=threading.Event())])
def test_a_failing_host_is_not_asked_about_each_object(origin, open_cache, fault):
    objects = origin.add_many(100, KB)
    open_cache().get_many(objects)
    origin.always["*"], cache = fault, open_cache(http=HttpOptions(stall_timeout=0.2))
    statuses(origin)
    with pytest.warns(CacheWarning):
        assert [cache.get(url) for url in objects] == list(objects.values())
    assert len(origin.log) < 20


def test_the_workers_of_a_job_warn_once_between_them(origin, open_cache):
    open_cache().get(url := origin.add("/a", b"data"))
    origin.close()
    cache = open_cache()

    def count_warnings(_):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert cache.get(url) == b"data"
        return len(caught)

    assert sum(in_forks(3, count_warnings)) == 1


def test_one_refused_object_leaves_the_others_checked(origin, open_cache):
    open_cache().get_many(urls := [origin.add("/a", b"old"), origin.add("/b", b"old")])
    origin.always["/a"] = Reply(status=403)
    origin.add("/b", b"new")
    cache = open_cache()
    with pytest.warns(CacheWarning):
        assert [cache.get(url) for url in urls] == [b"old", b"new"]


def test_a_failed_check_confirms_nothing_for_a_later_job(origin, open_cache):
    open_cache().get(url := origin.add("/a", b"old"))
    origin.add("/a", b"new", Reply(status=403))
    earlier = open_cache()
    with pytest.warns(CacheWarning):
        assert open_cache().get(url) == b"old"
    assert earlier.get(url) == b"new"


def test_half_of_an_old_download_is_not_read(origin, open_cache):
    stuck = Reply(pause_at=5 * MB, resume=threading.Event())
    url = origin.add("/a", content(9 * MB), stuck)
    with open_cache() as first, first.open(url) as file:
        file.read(4 * MB)
    origin.add("/a", new := content(9 * MB, seed=1))
    with open_cache().open(url) as file:
        assert file.read(KB) == new[:KB]


class Token:
    def __init__(self, token):
        self.token = token

    def __call__(self, url, refresh):
        return {"Authorization": self.token}


def _signed(key):
    signing = f"X-Amz-Credential={key}%2F20260101%2Fus-east-1%2Fs3%2Faws4_request"
    times = "X-Amz-Date=20260101T000000Z&X-Amz-Expires=60&X-Amz-SignedHeaders=host"
    return f"?X-Amz-Algorithm=AWS4-HMAC-SHA256&{signing}&{times}&X-Amz-Signature={'ab' * 32}"


@pytest.fixture(params=["headers", "auth", "presigned"])
def tenant(request, origin, open_cache):
    """Opens a handle with some credentials, and gives it with their URL of the one object."""

    def open_as(name, **options):
        url, headers = f"{origin.base}/a", {origin.base: {"Authorization": name}}
        if request.param == "presigned":
            return open_cache(**options), url + _signed(name)
        http = {"auth": Token(name)} if request.param == "auth" else {"headers": headers}
        return open_cache(http=HttpOptions(**http), **options), url

    return open_as


def _who(seen):
    return "alice" if "alice" in seen.path + seen.headers.get("authorization", "") else "bob"


def _serve(origin, bodies):
    def answer(seen):
        if (body := bodies.get(_who(seen))) is None:
            return Reply(status=403)
        etag = f'"{hashlib.sha256(body).hexdigest()}"'
        status = 304 if seen.headers.get("if-none-match") == etag else None
        return Reply(status=status, body=None if status else body, headers={"ETag": etag})

    origin.always["*"] = answer


@each_way
@each_size
def test_tenants_at_work_together_get_their_own_bytes(origin, tenant, read, size):
    _serve(origin, bodies := {"alice": content(size), "bob": content(size, seed=1)})
    handles = {name: tenant(name) for name in bodies}
    for name in [*bodies] * 2:
        assert read(*handles[name]) == bodies[name]


@pytest.mark.parametrize("options", [{}, {"revalidate_after": math.inf}])
def test_new_credentials_confirm_a_copy_once_and_download_nothing(origin, tenant, options):
    _serve(origin, {"alice": b"same", "bob": b"same"})
    bob, alice = tenant("bob", **options), tenant("alice", **options)
    assert [WAYS["get"](*each) for each in (alice, bob, bob, alice)] == [b"same"] * 4
    assert statuses(origin) == [200, 304]
    assert WAYS["get"](*tenant("bob", **options)) == b"same"
    assert statuses(origin) == ([] if options else [304])


def test_two_tenants_urls_in_one_batch(origin, cache):
    _serve(origin, bodies := {"alice": b"hers", "bob": b"his"})
    urls = [f"{origin.base}/a{_signed(name)}" for name in bodies]
    for _ in range(2):
        assert cache.get_many(urls) == list(bodies.values())


def test_refused_credentials_do_not_get_another_tenants_copy(origin, tenant):
    _serve(origin, {"alice": b"hers"})
    bob, alice = tenant("bob"), tenant("alice")
    assert WAYS["get"](*alice) == b"hers"
    with pytest.raises(FetchError, match="refused"):
        WAYS["get"](*bob)


def test_a_token_for_each_worker_is_one_owner_for_the_job(origin, open_cache):
    objects, token = origin.add_many(10, KB), Token("")
    cache = open_cache(http=HttpOptions(auth=token))
    for epoch in range(2):
        token.token = f"minted in epoch {epoch}"
        assert in_forks(1, lambda _: cache.get_many(objects)) == [list(objects.values())]
    assert statuses(origin) == [200] * 10


DATE = "Mon, 05 Jan 2026 10:00:00 GMT"


@each_way
def test_a_date_says_nothing_of_another_tenants_object(origin, tenant, read):
    bodies = {"alice": b"hers", "bob": b"his!"}
    origin.always["*"] = lambda seen: Reply(body=bodies[_who(seen)], modified=DATE)
    for name in [*bodies] * 2:
        assert read(*tenant(name)) == bodies[name]


@pytest.mark.parametrize("first", ["nothing", "an error"])
def test_a_hooks_first_answer_may_be_no_credentials(origin, open_cache, first):
    _serve(origin, bodies := {"alice": b"hers", "bob": b"his"})

    def hook(name, url, refresh):
        if url.endswith("/public") and first == "an error":
            raise OSError("no token yet")
        return {} if url.endswith("/public") else {"Authorization": name}

    caches = {n: open_cache(http=HttpOptions(auth=functools.partial(hook, n))) for n in bodies}
    for cache in caches.values():
        cache.get_many([f"{origin.base}/public"], return_exceptions=True)
    assert {name: cache.get(f"{origin.base}/a") for name, cache in caches.items()} == bodies


@each_way
def test_an_older_file_put_back_is_seen_on_pythons_own_server(tmp_path, open_cache, read):
    def put(data, time):
        (tmp_path / "a").write_bytes(data)
        os.utime(tmp_path / "a", (time, time))

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a"
        try:
            put(b"the newer one", 2e9 - 5e8)
            assert read(open_cache(), url) == read(cache := open_cache(), url) == b"the newer one"
            assert cache.stats().downloads == 1
            put(b"the older one", 1e9)
            assert read(open_cache(), url) == b"the older one"
        finally:
            server.shutdown()


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_download_that_began_before_a_job_is_not_current_for_it(origin, open_cache, is_plain):
    slow, earlier = Reply(pause_at=10, resume=threading.Event()), open_cache()
    if is_plain:
        earlier.get(origin.add("/opens-a-connection", b""))
    earlier.hint([url := origin.add("/a", content(KB), slow)])
    origin.wait_for(lambda: origin.requests("/a") and origin.requests("/a")[0].sent)
    origin.add("/a", b"new")
    later = open_cache()
    slow.resume.set()
    assert earlier.get(url) == content(KB) and later.get(url) == b"new"


def test_a_new_version_that_cannot_be_read_does_not_excuse_the_old(origin, open_cache):
    open_cache().get(url := origin.add("/a", b"old"))
    origin.add("/a", content(KB))
    with pytest.raises(FetchError, match="max_bytes"):
        open_cache(http=HttpOptions(max_bytes=100)).get(url)


def test_a_304_for_another_date_confirms_nothing_on_either_path(origin, open_cache):
    dates = [f"Wed, 01 Jan {year} 00:00:00 GMT" for year in (2020, 2025)]
    urls = [origin.add(f"/{n}", b"old", Reply(modified=dates[0])) for n in range(3)]
    open_cache().get_many(urls)
    for n in range(3):
        origin.add(f"/{n}", b"new", Reply(304, {"Last-Modified": dates[1]}, b""), Reply())
    assert list(map(open_cache().get, urls)) == [b"new"] * 3


def test_a_confirmed_object_takes_its_size_of_a_window(origin, open_cache):
    open_cache().get_many(urls := [origin.add(f"/{n}", content(200 * KB)) for n in range(8)])
    window = Client.of(open_cache(policy="epoch")).window(4 * MB)
    for url in urls:
        [slot] = drive(window.add([url])).values()
        until(lambda slot=slot: slot.is_done)
    assert window.mean == 200 * KB
    window.close()


async def test_a_bad_item_of_an_async_list_is_counted_like_any_other(origin, directory):
    async def items():
        for item in (None, origin.add("/a", b"x")):
            yield item

    async with Cache(directory) as cache:
        assert (await cache.prefetch(items())).failed == 1
