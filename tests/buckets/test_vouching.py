"""A new job over a warm cache: what its listing confirms, and what a conditional request does."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiocache import CacheWarning, FetchError, HttpOptions, SyncCache
from aiocache._core import listings
from aiocache.datasets import IndexedShardDataset, ShardDataset, UrlDataset, list_urls
from tests.origin import Reply, content
from tests.shards import plain, samples_of, shard_of
from tests.support import MB

#: The Hub keeps the last in git, and the others in LFS.
KEYS = ["d/0.jpg", "d/1 +é.jpg", "d/2.jpg", "d/e/3.jpg", "d/4.txt"]


def job(directory, work, **options):
    """What `work` gives, and the requests and downloads that it took."""
    with SyncCache(directory, **options) as cache:
        before, found = cache.stats(), work(cache)
        after = cache.stats()
    return found, after.requests - before.requests, after.downloads - before.downloads


def epoch(pattern):
    def work(cache):
        dataset = UrlDataset(pattern, cache=cache)
        return dataset.__getitems__(list(range(len(dataset))))

    return work


def cost_of_listing(directory, pattern):
    return job(directory.with_name("other"), lambda cache: list_urls(pattern, cache=cache))[1]


def test_a_new_job_makes_only_the_listing_s_requests(store, directory):
    store.fill(KEYS)
    store.put("d/large", content(9 * MB))
    pattern = store.root + "d/"
    first, listing = job(directory, epoch(pattern))[0], cost_of_listing(directory, pattern)
    assert job(directory, epoch(pattern)) == (first, listing, 0)
    store.put("d/0.jpg", b"D/0.JPG")
    assert job(directory, epoch(pattern))[::2] == ([b"D/0.JPG", *first[1:]], 1)


def test_a_listing_confirms_ranges(store, directory):
    def work(cache):
        [url] = list_urls(store.root + "*", cache=cache)
        return cache.get(url, stop=2) + cache.get(url, start=8)

    store.put("a", b"0123456789")
    assert job(directory, work)[0] == b"0189"
    assert job(directory, work) == (b"0189", 1, 0)
    store.put("a", b"abcdefghij")
    assert job(directory, work)[0] == b"abij"


@pytest.mark.parametrize("kind", [ShardDataset, IndexedShardDataset])
def test_a_listing_confirms_shards(s3, directory, kind):
    def work(cache):
        dataset = kind(s3.root + "*.tar", cache=cache)
        found = dataset if kind is ShardDataset else map(dataset.__getitem__, range(len(dataset)))
        return sorted(map(str, plain(found)))

    for number in range(3):
        s3.put(f"{number}.tar", shard_of(samples_of(4, prefix=f"s{number}-")))
    first = job(directory, work)[0]
    assert job(directory, work) == (first, 1, 0)


def test_two_datasets_of_a_job_are_both_confirmed(s3, directory):
    def work(cache):
        datasets = [UrlDataset(f"{s3.root}{name}/", cache=cache) for name in ("train", "val")]
        return [dataset[0] for dataset in datasets]

    s3.fill(["train/a", "val/a"])
    job(directory, work)
    assert job(directory, work) == ([b"train/a", b"val/a"], 2, 0)


@pytest.mark.parametrize("ranges", [False, True])
def test_with_no_listing_each_copy_costs_a_304(store, directory, ranges):
    def work(cache):
        before = cache.stats().not_modified
        found = [cache.get(url, stop=3 if ranges else None) for url in urls]
        return found, cache.stats().not_modified - before

    urls = store.fill(KEYS)
    first = job(directory, work)[0][0]
    assert job(directory, work) == ((first, len(KEYS)), len(KEYS), 0)


def test_a_kept_listing_confirms_nothing(gs, directory):
    gs.put("a", b"old")
    job(directory, epoch(gs.root))
    gs.put("a", b"new")
    gs.api.origin.always["/storage/v1/b/bucket/o"] = Reply(403)
    with pytest.warns(CacheWarning, match="cannot be listed"):
        assert job(directory, epoch(gs.root))[0] == [b"new"]


def test_a_job_that_begins_during_a_listing_sees_what_has_changed(gs, open_cache):
    urls, reached, resume = gs.fill("bcdef"), threading.Event(), threading.Event()
    earlier = open_cache()
    earlier.get_many(urls)

    def hold_the_second_page(seen):
        if "pageToken" in seen.path:
            reached.set()
            resume.wait(30)
        return gs.api.answer(seen)

    gs.api.origin.always["*"] = hold_the_second_page
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(list_urls, gs.root, cache=open_cache())
        reached.wait(30)
        gs.fill("a")
        second = pool.submit(epoch(gs.root), open_cache())
        threading.Timer(0.1, resume.set).start()
        assert second.result() == [name.encode() for name in "abcdef"]
        first.result()


def test_an_empty_cache_looks_nothing_up(gs, open_cache, monkeypatch):
    calls, urls, cache = [], gs.fill("ab"), open_cache()
    monkeypatch.setattr(listings, "vouch", lambda *given: calls.append(given) is None)
    assert list_urls(gs.root, cache=cache) == urls
    assert not calls
    cache.get(urls[0])
    list_urls(gs.root, cache=cache)
    assert calls


def test_one_tenant_is_not_given_another_s_listing(scripted_s3, open_cache, setenv):
    page = b"<ListBucketResult><Contents><Key>mine</Key></Contents></ListBucketResult>"
    scripted_s3.scripts["/bucket/"], scripted_s3.always["*"] = [Reply(200, body=page)], Reply(403)
    assert list_urls("s3://bucket/", cache=open_cache()) == ["s3://bucket/mine"]
    setenv(AWS_ACCESS_KEY_ID="another")
    with pytest.raises(FetchError, match="may not list"):
        options = {"revalidate_after": 600, "http": HttpOptions(retries=0)}
        list_urls("s3://bucket/", cache=open_cache(**options))
    assert list_urls("s3://bucket/", cache=open_cache(offline=True)) == ["s3://bucket/mine"]


def test_a_listing_begins_the_job_of_the_dataset_that_is_made_of_it(gs, open_cache):
    cache = open_cache()
    for data in (b"old", b"new"):
        gs.put("d/a", data)
        cache.get(gs.put("other", b""))
        assert list(UrlDataset(list_urls(gs.root + "d/", cache=cache), cache=cache)) == [data]
