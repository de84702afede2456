import glob
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiocache import CacheWarning, FetchError, FormatError, HttpOptions, NotFoundError
from aiocache._core import listings
from aiocache.datasets import list_urls
from aiocache.fetchers import globs
from aiocache.fetchers.buckets import base
from aiocache.fetchers.globs import Glob
from tests.buckets.fakes import as_json
from tests.origin import Reply
from tests.support import in_forks

FOLDERS = ["", "a/", "b/", "a/a/", "a/b/", ".a/", "a/.b/", "a/b/ab/"]
KEYS = [folder + name for folder in FOLDERS for name in ("a.x", "ab.y", ".a.x")]
SEGMENTS = st.sampled_from(["a", "b", "*", "**", "?", "a*", "[ab]", "[!a]*", ".*", "*.x", "a.x"])


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for key in KEYS:
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).touch()
    return root


@given(segments=st.lists(SEGMENTS, min_size=1, max_size=4))
def test_a_glob_matches_as_it_does_in_a_folder(tree, segments):
    pattern = "/".join(segments)
    found = glob.glob(pattern, root_dir=tree, recursive=True)
    assert Glob(pattern).select(KEYS) == sorted({n for n in found if os.path.isfile(tree / n)})


@pytest.mark.parametrize(("service", "limit"), [("s3", "max-keys"), ("az", "maxresults")])
def test_real_servers_are_paged(request, service, limit, open_cache, monkeypatch):
    query, store = base.query, request.getfixturevalue(service)
    monkeypatch.setattr(base, "query", lambda asked: query({**asked, limit: "3"}))
    urls, cache = store.fill(f"many/{n} +é.txt" for n in range(11)), open_cache()
    assert list_urls(f"{store.root}many/*.txt", cache=cache) == sorted(urls)
    assert cache.stats().requests == 4


def test_a_key_that_looks_like_a_glob_is_itself(gs, open_cache):
    literal, other, _ = gs.fill(["d[1]/a[1].jpg", "d1/a1.jpg", "d[1]/"])
    cache = open_cache()
    assert list_urls(literal, cache=cache) == [literal]
    assert list_urls(gs.root + "d[[]1]/*", cache=cache) == [literal]
    assert list_urls(gs.root + "d[1]/a*", cache=cache) == [other]


def test_a_glob_lists_only_the_folders_that_it_can_match(gs, open_cache, monkeypatch):
    wanted, cache = gs.fill(["a/1/x.tar", "a/2/x.tar"]), open_cache()
    gs.fill(f"a/1/images/{n}.jpg" for n in range(60))
    assert list_urls(gs.root + "a/*/*.tar", cache=cache) == wanted
    assert len(gs.api.origin.log) == 3
    monkeypatch.setattr(globs, "_MOST_FOLDERS", 1)
    assert list_urls(gs.root + "a/*/*.tar", cache=cache) == wanted
    assert "delimiter" not in gs.api.origin.log[-1].path


def test_too_many_matches_are_refused_early(gs, open_cache, monkeypatch):
    monkeypatch.setattr(globs, "MOST", 4)
    gs.fill(map(str, range(30)))
    with pytest.raises(FetchError, match="More than 4 objects"):
        list_urls(gs.root, cache=open_cache())
    assert len(gs.api.origin.log) == 2


def test_new_objects_are_seen_unless_a_listing_may_be_older(gs, open_cache):
    first = gs.fill(["a"])
    assert list_urls(gs.root, cache=open_cache()) == first
    both = first + gs.fill(["b"])
    assert list_urls(gs.root, cache=open_cache(revalidate_after=600)) == first
    assert list_urls(gs.root, cache=open_cache()) == both


def test_offline_uses_a_kept_listing_of_the_pattern_or_of_a_prefix(gs, open_cache):
    urls = gs.fill(["a/1.tar", "a/2.txt", "b/1.tar"])
    with open_cache() as online:
        list_urls(gs.root + "{a/,b/*.tar}", cache=online)
    gs.api.origin.log.clear()
    cache = open_cache(offline=True)
    assert list_urls(gs.root + "{a,b}/*.tar", cache=cache) == urls[::2]
    with pytest.raises(FetchError, match="No listing of this pattern is cached"):
        list_urls(gs.root + "b/", cache=cache)
    assert not gs.api.origin.log


def test_a_listing_that_fails_falls_back_with_a_warning(gs, open_cache):
    urls, cache = gs.fill(["a"]), open_cache(http=HttpOptions(retries=0))
    list_urls(gs.root, cache=cache)
    gs.api.tokens = set()
    with pytest.warns(CacheWarning, match="its listing of .* is used. No credentials"):
        assert list_urls(gs.root, cache=cache) == urls
    gs.api.origin.always["*"] = Reply(404)
    with pytest.raises(NotFoundError):
        list_urls(gs.root, cache=cache)
    gs.api.origin.close()
    with pytest.warns(CacheWarning, match="The transfer failed"):
        assert list_urls(gs.root, cache=cache) == urls


def test_processes_that_ask_together_share_a_listing(gs, open_cache):
    urls, cache = gs.fill(["a"]), open_cache(revalidate_after=600)
    assert in_forks(4, lambda _: list_urls(gs.root, cache=cache)) == [urls] * 4
    assert len(gs.api.origin.log) == 1


def test_a_newer_format_is_refused_and_left(gs, open_cache, monkeypatch):
    urls, cache = gs.fill(["a"]), open_cache()
    with monkeypatch.context() as newer:
        newer.setattr(listings, "FORMAT", 2)
        list_urls(gs.root, cache=cache)
    with pytest.raises(FormatError, match="format 2, and this aiocache reads 1"):
        list_urls(gs.root, cache=cache)
    monkeypatch.setattr(listings, "FORMAT", 2)
    assert list_urls(gs.root, cache=open_cache(offline=True)) == urls


def test_a_page_is_retried_and_is_not_held_to_max_bytes(gs, open_cache, quick_retries):
    urls, cut = gs.fill("abcd"), Reply(200, body=b'{"items": [{"name": "zzzz"}]}', cut=25)
    gs.api.origin.scripts["/storage/v1/b/bucket/o"] = [Reply(503), cut]
    assert list_urls(gs.root, cache=open_cache(http=HttpOptions(max_bytes=5))) == urls


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (Reply(200, body=b"<html>Sign in</html>"), "not a listing"),
        (as_json({"items": [{"name": 1}]}), "not a listing"),
        (as_json({"nextPageToken": "again"}), "repeats a page"),
    ],
)
def test_a_bad_listing_is_an_error(gs, open_cache, reply, said):
    gs.api.origin.always["*"] = reply
    with pytest.raises(FetchError, match=said):
        list_urls(gs.root, cache=open_cache())


@pytest.mark.parametrize(
    "body",
    [b"<html/>", b"<", b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"],
)
def test_a_listing_that_may_be_incomplete_is_an_error(scripted_s3, open_cache, body):
    scripted_s3.always["*"] = Reply(200, body=body)
    with pytest.raises(FetchError, match="not a listing"):
        list_urls("s3://bucket/", cache=open_cache())


def test_azure_folders_and_encoded_names(origin, setenv, open_cache):
    """Azurite has no hierarchical namespace."""

    def page(blobs, marker=""):
        inner = f"<Blobs>{blobs}</Blobs><NextMarker>{marker}</NextMarker>"
        return Reply(200, body=f"\ufeff<EnumerationResults>{inner}</EnumerationResults>".encode())

    folder = "<Properties><ResourceType>directory</ResourceType></Properties>"
    origin.scripts["/c"] = [
        page(f"<Blob><Name>d</Name>{folder}</Blob><Blob><Name>d/a</Name></Blob>", "2!+="),
        page('<Blob><Name Encoded="true">d%2F%EF%BF%BE</Name></Blob>'),
    ]
    setenv(AZURE_STORAGE_SERVICE_ENDPOINT=origin.base)
    assert list_urls("az://c/", cache=open_cache()) == ["az://c/d/a", "az://c/d/\ufffe"]
    assert "marker=2%21%2B%3D" in origin.log[1].path
