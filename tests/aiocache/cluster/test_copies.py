"""Objects from one cache to another, without Ray."""

import hashlib
import time

import pytest

from aiocache import SyncCache
from aiocache.cluster import _copies
from aiocache.cluster._copies import CHUNK_SIZE, BadChunk, LargeCopy
from aiocache.stores.blobs.placement import NoRoom
from tests.origin import Reply, content
from tests.support import KB, MB

LARGE = 2 * CHUNK_SIZE + 5


class Side:
    def __init__(self, cache, url, digest=None):
        self.cache, self.tiers = cache, cache._handle.attach()
        self.target = cache._operations.target(url, digest)

    def info(self):
        return _copies.stat(self.tiers, [self.target])[0]

    def chunk(self, start=0):
        return _copies.read_chunk(self.tiers, self.target.key, start)

    def store(self, chunk):
        return _copies.store_whole(self.tiers, [(self.target, chunk)])[0]

    def begin(self, source):
        return LargeCopy(self.tiers, self.target, source.info())

    def copy_from(self, source):
        if source.info().size <= CHUNK_SIZE:
            assert self.store(source.chunk())
            return
        copy = self.begin(source)
        for start in copy.starts:
            copy.write(start, source.chunk(start))
        copy.finish()


@pytest.fixture
def source(origin, tmp_path):
    with SyncCache(tmp_path / "source") as cache:

        def holding(data, *script):
            url = origin.add("/a", data, *script)
            cache.invalidate(url)
            cache.prefetch([url])
            origin.log.clear()
            return Side(cache, url)

        yield holding


@pytest.mark.parametrize("size", [0, KB, LARGE])
def test_a_copy_has_the_version_and_the_age(source, open_cache, origin, monkeypatch, size):
    theirs, now = source(content(size)), time.time
    monkeypatch.setattr(time, "time", lambda: now() + 1000)
    url = theirs.target.url
    Side(open_cache(), url).copy_from(theirs)
    assert open_cache(revalidate_after=2000).get(url) == content(size) and not origin.log
    assert open_cache(revalidate_after=500).get(url) == content(size)
    assert [seen.status for seen in origin.log] == [304]


@pytest.mark.parametrize("old", [KB, LARGE])
@pytest.mark.parametrize("new", [2 * KB, LARGE + 1])
def test_a_copy_replaces_the_old_object_in_every_tier(source, cache, origin, old, new):
    url = origin.add("/a", content(old))
    assert cache.view(url) == content(old)
    Side(cache, url).copy_from(source(content(new)))
    assert cache.get(url) == content(new) and not origin.log


def test_a_second_copy_never_takes_the_first_away(source, open_cache):
    theirs = source(content(KB))
    ours = Side(open_cache(revalidate_after=1000), theirs.target.url)
    ours.copy_from(theirs)
    before = ours.tiers.version(ours.target.key)
    ours.copy_from(theirs)
    assert ours.tiers.version(ours.target.key) == before
    assert ours.cache.get(theirs.target.url) == content(KB)


def test_only_the_same_version_is_renewed(source, cache, origin, monkeypatch):
    ours, now = Side(cache, origin.add("/a", b"one")), time.time
    cache.prefetch([ours.target.url])
    monkeypatch.setattr(time, "time", lambda: now() + 1000)
    _copies.renew(ours.tiers, ours.target.key, source(b"two").info())
    assert ours.info().age >= 1000
    _copies.renew(ours.tiers, ours.target.key, source(b"one").info())
    assert ours.info().age < 500


def test_a_chunk_that_changed_on_its_way_is_refused(source, cache):
    theirs = source(b"small")
    ours = Side(cache, theirs.target.url)
    assert ours.store(theirs.chunk()._replace(data=b"smell")) is None
    theirs = source(content(LARGE))
    assert ours.store(theirs.chunk()) is None
    with pytest.raises(BadChunk):
        ours.begin(theirs).write(0, theirs.chunk()._replace(data=bytes(CHUNK_SIZE)))
    assert ours.info() is None


def test_chunks_of_two_objects_never_mix_though_nothing_tells_versions(source, cache):
    first = source(content(LARGE, 1), Reply(etag=False))
    copy = Side(cache, first.target.url).begin(first)
    copy.write(0, first.chunk())
    second = source(content(LARGE, 2), Reply(etag=False))
    with pytest.raises(BadChunk):
        copy.write(CHUNK_SIZE, second.chunk(CHUNK_SIZE))
    Side(cache, first.target.url).copy_from(second)
    assert cache.get(first.target.url) == content(LARGE, 2)


def test_an_interrupted_copy_is_continued_by_a_copy_or_a_download(source, cache, origin):
    theirs = source(content(LARGE))
    ours = Side(cache, theirs.target.url)
    ours.begin(theirs).write(CHUNK_SIZE, theirs.chunk(CHUNK_SIZE))
    assert ours.info() is None and ours.chunk(CHUNK_SIZE) is None
    assert ours.begin(theirs).starts == [0, 2 * CHUNK_SIZE]
    assert cache.get(theirs.target.url) == content(LARGE)
    assert cache.stats().downloaded_bytes == LARGE - CHUNK_SIZE


@pytest.mark.parametrize("size", [KB, LARGE])
def test_a_digest_is_checked_before_a_copy_is_kept(source, cache, size):
    theirs = source(content(size))
    url, wrong = theirs.target.url, "0" * 64
    with pytest.raises(BadChunk if size > CHUNK_SIZE else AssertionError):
        Side(cache, url, wrong).copy_from(theirs)
    assert not cache.contains(url)
    Side(cache, url, hashlib.sha256(content(size)).hexdigest()).copy_from(theirs)
    assert Side(cache, url).info().size == size and Side(cache, url, wrong).info() is None


def test_a_copy_that_does_not_fit_says_so(source, open_cache):
    theirs = source(content(6 * MB))
    ours = Side(open_cache(disk="4MB"), theirs.target.url)
    assert ours.store(theirs.chunk()) is False
    with pytest.raises(NoRoom):
        ours.begin(source(content(LARGE)))
