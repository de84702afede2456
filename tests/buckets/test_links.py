"""A signed redirect is asked for once, and never stands in for the source's word on a version."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiocache import FetchError, HttpOptions
from aiocache.fetchers.http import links
from tests.origin import Reply, content
from tests.support import KB, MB, in_forks, shm_files

pytestmark = pytest.mark.usefixtures("quick_retries")

SIZE = 40 * MB


@pytest.fixture(params=["hf", "https"])
def put(request, hf):
    """The same file by its hf:// URL, or by the address that a browser shows."""
    if request.param == "hf":
        return hf.put
    hf.api.token = None
    return lambda name, data: (
        hf.put(name, data) and f"{hf.api.origin.base}/datasets/owner/name/resolve/main/{name}"
    )


def piece(cache, url, number):
    return cache.get(url, start=number * KB, stop=(number + 1) * KB)


def test_parts_and_their_resumes_take_one_resolve(hf, put, cache):
    url = put("a", content(SIZE))
    tag = {"ETag": '"1"', "Accept-Ranges": "bytes"}
    cut = [Reply(body=content(SIZE), etag=False, headers=tag, cut=MB)] * 3

    def serve(seen):
        return cut.pop() if cut else Reply(body=content(SIZE), etag=False, headers=tag)

    hf.api.cdn.always["*"] = serve
    hf.api.cdn.scripts["/main/a"] = [serve, Reply(500), serve, Reply(429)]
    assert cache.get(url) == content(SIZE)
    assert (hf.api.resolves(), len(hf.api.cdn.log) > 5) == (1, True)
    assert not any("authorization" in seen.headers for seen in hf.api.cdn.log)


def test_a_jump_takes_no_resolve(hf, cache):
    data, resume = content(31 * MB), threading.Event()
    reply = {"body": data, "etag": False, "headers": {"ETag": '"1"'}}
    hf.api.cdn.scripts["/main/a"] = [Reply(pause_at=MB, resume=resume, **reply), Reply(**reply)]
    with cache.open(hf.put("a", data)) as file:
        file.seek(30 * MB)
        assert file.read(10) == data[30 * MB :][:10]
        resume.set()
    assert hf.api.resolves() == 1


@pytest.mark.parametrize("shared", [None, 0])
def test_ranges_take_one_resolve_until_the_link_expires(hf, put, open_cache, monkeypatch, shared):
    monkeypatch.setattr(links, "_NEW", 0)
    cache, url = open_cache(shared=shared), put("a", content(MB))
    assert b"".join(piece(cache, url, n) for n in range(5)) == content(MB)[: 5 * KB]
    assert hf.api.resolves() == 1
    hf.api.signature = "second"
    with ThreadPoolExecutor(8) as pool:
        pieces = pool.map(lambda n: piece(cache, url, n), range(21))
        assert b"".join(pieces) == content(MB)[: 21 * KB]
    assert hf.api.resolves() == 2


def test_workers_that_begin_together_share_one_resolve(hf, cache, monkeypatch):
    monkeypatch.setattr(links, "_NEW", 60)
    url, answer = hf.put("a", content(MB)), hf.api.answer
    hf.api.origin.always["*"] = lambda seen: threading.Event().wait(0.1) or answer(seen)
    found = in_forks(4, lambda w: b"".join(piece(cache, url, 3 * w + n) for n in range(3)))
    assert b"".join(found) == content(MB)[: 12 * KB]
    assert hf.api.resolves() == 1


def test_a_later_worker_uses_the_link_and_no_file_shows_it(hf, put, cache, directory):
    url = put("a", content(MB))
    assert in_forks(1, lambda _: piece(cache, url, 0)) == [content(MB)[:KB]]
    assert in_forks(1, lambda _: piece(cache, url, 1)) == [content(MB)[KB : 2 * KB]]
    assert hf.api.resolves() == 1
    roots = [directory, *shm_files(directory)]
    files = [path for root in roots for path in (root, *root.rglob("*")) if path.is_file()]
    stored = [path.read_bytes() for path in files]
    assert any(content(MB)[:KB] in each for each in stored)
    assert not any(hf.api.signature.encode() in each for each in stored)


def test_the_whole_follows_its_size_with_no_resolve(hf, put, cache, monkeypatch):
    monkeypatch.setattr(links, "_NEW", 60)
    url = put("a", content(MB))
    assert (cache.size(url), cache.get(url), hf.api.resolves()) == (MB, content(MB), 1)


@pytest.mark.parametrize("after", ["invalidate", "a new job", "a while"])
def test_an_old_link_does_not_hide_a_new_version(hf, put, open_cache, monkeypatch, after):
    monkeypatch.setattr(links, "_NEW", 0 if after == "a while" else 60)
    cache, url = open_cache(), put("a", old := content(9 * MB))
    assert cache.size(url) == len(old)
    # Like the real ones, the link goes on giving what it was made for.
    from_cdn, expired = hf.api.cdn.always["*"], hf.api.signature
    first = from_cdn(hf.api.cdn.log[0])
    hf.api.cdn.always["*"] = lambda seen: first if expired in seen.path else from_cdn(seen)
    hf.api.signature = "second"
    put("a", b"new")
    if after == "invalidate":
        cache.invalidate(url)
    assert (open_cache() if after == "a new job" else cache).get(url) == b"new"


def test_a_link_that_expires_into_a_page_is_not_believed(hf, cache, monkeypatch):
    monkeypatch.setattr(links, "_NEW", 60)
    assert cache.size(url := hf.put("a", b"data")) == 4
    hf.api.cdn.scripts["/main/a"] = [Reply(200, {"Content-Type": "text/html"}, b"gone")]
    assert cache.get(url) == b"data"


def test_a_link_is_not_lent_to_other_credentials(hf, open_cache, setenv):
    url, cache = hf.put("a", content(MB)), open_cache()
    other = open_cache()
    assert piece(cache, url, 0) == content(MB)[:KB]
    setenv(HF_TOKEN="hf_other")
    with pytest.raises(FetchError, match="rejects the credentials"):
        piece(other, url, 1)


def test_a_link_on_the_same_origin_keeps_its_credentials_and_may_expire(origin, open_cache):
    cache = open_cache(http=HttpOptions(auth=lambda url, refresh: {"Authorization": "mine"}))
    origin.add("/file", content(MB))
    valid = ["1"]
    origin.always["/a"] = lambda _: Reply(302, {"Location": f"/file?ticket={valid[0]}"})
    origin.always["/file"] = lambda seen: None if seen.path[-1] in valid else Reply(403)
    for number in range(4):
        valid[0] = str(number // 2)
        assert piece(cache, origin.base + "/a", number) == content(MB)[number * KB :][:KB]
    assert len(origin.requests("/a")) == 2
    assert all(seen.headers["authorization"] == "mine" for seen in origin.log)


def test_a_redirect_with_no_signature_is_asked_for_each_time(origin, cache):
    origin.add("/file", content(MB))
    origin.always["/a"] = Reply(302, {"Location": "/file"})
    assert b"".join(piece(cache, origin.base + "/a", n) for n in range(2)) == content(MB)[: 2 * KB]
    assert len(origin.requests("/a")) == 2
