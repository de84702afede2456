"""Objects that come over several connections, and downloads that outlive their process."""

import errno
import hashlib
import itertools
import os
import signal
import threading

import pytest

from aiocache import CacheError, CorruptDataError, FetchError, HttpOptions, NotFoundError
from aiocache.stores.blobs.blob import Blob
from tests.origin import Reply, content
from tests.support import KB, MB, in_forks, python, until

pytestmark = pytest.mark.usefixtures("quick_retries")

SIZE = 32 * MB + 5
GET = """
    import sys, aiocache
    cache = aiocache.SyncCache(sys.argv[1], http=aiocache.HttpOptions(per_host=1))
    print(len(cache.get(sys.argv[2])))
"""


def first_byte(seen):
    return int(seen.headers.get("range", "bytes=0-").removeprefix("bytes=").partition("-")[0])


def test_parts_come_at_once_and_are_tied_to_one_version(origin, cache):
    together = threading.Barrier(4)
    origin.always["/a"] = lambda seen: Reply(wait=together if "range" in seen.headers else None)
    url, digest = origin.add("/a", content(SIZE)), hashlib.sha256(content(SIZE)).hexdigest()
    assert cache.get(url, sha256=digest) == content(SIZE)
    assert sorted(map(first_byte, origin.log)) == [n * 8 * MB for n in range(5)]
    assert all("if-range" in seen.headers for seen in origin.log[1:])
    assert cache.stats().downloaded_bytes == SIZE


def test_parts_that_fail_are_continued(origin, cache):
    troubles = [Reply(cut=MB + 1), Reply(503), Reply(cut=3), Reply(reset=True), Reply(cut=2 * MB)]
    assert cache.get(origin.add("/a", content(SIZE), *troubles)) == content(SIZE)
    assert cache.stats().downloaded_bytes == SIZE


@pytest.mark.parametrize("server", ["ignores ranges", "no validator", "an ETag per connection"])
def test_a_server_that_cannot_give_parts_gives_the_same_bytes(origin, cache, server):
    tags = itertools.count()
    origin.always["/a"] = {
        "ignores ranges": Reply(ranges=False, headers={"Accept-Ranges": "bytes"}),
        "no validator": Reply(etag=False),
        "an ETag per connection": lambda _: Reply(etag=False, headers={"ETag": f'"{next(tags)}"'}),
    }[server]
    assert cache.get(url := origin.add("/a", content(SIZE))) == content(SIZE)
    assert cache.contains(url)


@pytest.mark.parametrize("new_size", [SIZE, 100])
def test_an_object_that_changes_between_parts_starts_over(origin, cache, new_size):
    new = content(new_size, "new")
    url = origin.add(
        "/a", content(SIZE), Reply(), Reply(), lambda _: origin.add("/a", new) and None
    )
    assert cache.get(url) == cache.get(url) == new


def test_a_disk_that_damages_every_copy_is_blamed_and_not_the_origin(origin, cache, monkeypatch):
    write = Blob.write

    def write_badly(blob, offset, data):
        write(blob, offset, data)
        blob.content.write(offset, b"rotten")

    monkeypatch.setattr(Blob, "write", write_badly)
    data = content(9 * MB)
    with pytest.raises(CorruptDataError, match="Check the disk"):
        cache.get(origin.add("/a", data), sha256=hashlib.sha256(data).hexdigest())


def test_want_of_room_is_blamed_and_not_the_origin(origin, cache, monkeypatch):
    """Two starts are lost to changes, and one to each place that the object could go."""

    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Blob, "finish", no_room)
    changing = [Reply(cut=MB, headers={"ETag": '"old"'}), Reply()] * 2
    with (
        pytest.raises(CacheError, match="ran out of room"),
        cache.path(origin.add("/a", content(9 * MB), *changing)),
    ):
        pass


def test_an_object_that_vanishes_between_parts_leaves_nothing(origin, cache):
    with pytest.raises(NotFoundError):
        cache.get(origin.add("/a", content(SIZE), Reply(), Reply(404)))
    assert cache.stats().disk.entries == 0


def test_one_connection_is_enough(origin, open_cache):
    cache = open_cache(http=HttpOptions(per_host=1))
    urls = [origin.add(f"/{n}", content(SIZE)) for n in range(2)]
    assert cache.get_many(urls) == [content(SIZE)] * 2


@pytest.mark.parametrize("then", ["same", "changed", "wrong digest"])
def test_a_failed_download_is_continued_by_the_next_call(origin, open_cache, then):
    cache, data = open_cache(http=HttpOptions(retries=0)), content(9 * MB)
    url = origin.add("/a", data, Reply(cut=5 * MB + 100))
    with pytest.raises(FetchError):
        cache.get(url)
    assert not cache.contains(url)
    assert cache.get(url, start=MB, stop=2 * MB) == data[MB : 2 * MB]
    if then == "changed":
        origin.add("/a", data := content(9 * MB, "new"))
    elif then == "wrong digest":
        with pytest.raises(CorruptDataError):
            cache.get(url, sha256="0" * 64)
    assert cache.get(url) == data
    assert first_byte(origin.log[1]) == 5 * MB


@pytest.mark.parametrize("size", [100 * KB, 9 * MB])
def test_processes_share_one_download(origin, cache, size):
    url = origin.add("/a", content(size), Reply(delay=0.1))
    assert all(in_forks(4, lambda _: cache.get(url) == content(size)))
    assert len(origin.log) == 1


@pytest.mark.parametrize(
    ("size", "fate"),
    [(100 * KB, signal.SIGKILL), (9 * MB, signal.SIGKILL), (9 * MB, signal.SIGSTOP)],
)
def test_a_killed_or_stopped_downloader_is_taken_over(origin, open_cache, directory, size, fate):
    cache, data, resume = open_cache(http=HttpOptions(per_host=1)), content(size), threading.Event()
    url = origin.add("/a", data, Reply(pause_at=size // 2, resume=resume))
    with python(GET, directory, url) as other:
        try:
            origin.wait_for(lambda: origin.log and origin.log[0].sent == size // 2)
            if size > MB:
                with cache.open(url) as file:
                    assert file.read(size // 2 - MB // 2) == data[: size // 2 - MB // 2]
            cache.hint([url])
            os.kill(other.pid, fate)
            assert cache.get(url) == data
            assert len(origin.log) == 2
            assert first_byte(origin.log[1]) >= (size // 2 - MB // 2 if size > MB else 0)
            if fate == signal.SIGSTOP:
                os.kill(other.pid, signal.SIGCONT)
                resume.set()
                assert other.communicate() == (f"{size}\n", "")
                assert cache.get(url) == data
        finally:
            other.kill()


def test_an_object_too_large_for_the_cache_is_still_served(origin, open_cache):
    cache, data = open_cache(disk="16MiB", shared=0), content(SIZE)
    origin.always["/chunked"] = Reply(framing="chunked")
    for url in origin.add("/a", data), origin.add("/chunked", data):
        assert cache.get(url) == data
        with cache.open(url) as file:
            assert file.read() == data
        assert not cache.prefetch([url]).ok


def test_large_prefetches_queue_but_a_read_does_not(origin, cache):
    resume = threading.Event()
    origin.always["*"] = Reply(
        body=bytes(8 * MB + 1), pause_at=1, resume=resume, wait=threading.Barrier(36)
    )
    urls = [f"{origin.base}/{n}" for n in range(36)]
    cache.hint(urls)
    until(lambda: cache.stats().disk.entries == 32)
    origin.always["*"] = Reply(body=bytes(8 * MB + 1))
    assert cache.get(origin.add("/wanted", content(9 * MB), Reply())) == content(9 * MB)
    assert cache.stats().disk.entries == 33
    resume.set()
    until(lambda: all(map(cache.contains, urls)))
