"""`open` on an object that is still arriving, changing, or damaged in the cache."""

import os
import threading

import pytest

from aiocache import Cache, CorruptDataError, FetchError, HttpOptions, NotFoundError
from aiocache._core.client import Client
from tests.origin import Reply, content
from tests.support import KB, MB, in_forks, own_folder, python

pytestmark = pytest.mark.usefixtures("quick_retries")


def paused(origin, size, at, **reply):
    """A URL whose first reply stops after `at` bytes, and the event that lets it go on."""
    resume = threading.Event()
    return origin.add("/a", content(size), Reply(pause_at=at, resume=resume, **reply)), resume


@pytest.mark.parametrize("size", [512 * KB, 9 * MB, 33 * MB])
@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_what_has_arrived_can_be_read(origin, cache, size, framing):
    at = min(size // 2, 2 * MB)
    (url, resume), data = paused(origin, size, at, framing=framing), content(size)
    with cache.open(url) as file:
        assert file.read(at) == data[:at]
        file.seek(10)
        assert file.read(10) == data[10:20]
        assert not cache.contains(url)
        resume.set()
        assert file.read() == data[20:]
        assert cache.contains(url)
    assert sum("range" not in seen.headers for seen in origin.log) == 1


async def test_awaited_reads(origin, directory):
    data, resume = b"line\n" * MB, threading.Event()
    url = origin.add("/a", data, Reply(pause_at=2 * MB, resume=resume, framing="chunked"))
    async with Cache(directory) as cache:
        async with cache.open(url) as file:
            assert (await file.readline(), await file.read(3), file.tell()) == (
                b"line\n",
                b"lin",
                8,
            )
            with pytest.raises(OSError, match="size is not known"):
                file.seek(0, os.SEEK_END)
            resume.set()
            assert await file.size() == len(data)
            file.seek(-7, os.SEEK_END)
            assert (await file.read(), await file.read()) == (data[-7:], b"")
        with pytest.raises(ValueError, match="closed"):
            await file.read()
        with pytest.raises(NotFoundError):
            async with cache.open(origin.base + "/missing"):
                pass


def test_another_process_follows_and_then_takes_over(origin, cache, directory):
    (url, _), data = paused(origin, 4 * MB, 2 * MB), content(4 * MB)
    code = """
        import sys, aiocache
        with aiocache.SyncCache(sys.argv[1]).open(sys.argv[2]) as file:
            print(len(file.read(2 << 20)), flush=True)
            sys.stdin.readline()
    """
    with python(code, directory, url) as other:
        assert other.stdout.readline() == f"{2 * MB}\n"
        with cache.open(url) as file:
            assert (file.read(2 * MB), len(origin.log)) == (data[: 2 * MB], 1)
            assert other.communicate("\n") == ("", "")
            assert file.read() == data[2 * MB :]
    assert [seen.headers.get("range") for seen in origin.log] == [
        None,
        f"bytes={2 * MB}-{4 * MB - 1}",
    ]


def test_a_file_opened_before_a_fork_works_on_both_sides(origin, cache):
    (url, resume), data = paused(origin, 4 * MB, 2 * MB), content(4 * MB)
    with cache.open(url) as file:
        assert file.read(MB) == data[:MB]
        threading.Timer(0.2, resume.set).start()
        assert in_forks(1, lambda _: file.read() == data[MB:]) == [True]
        assert file.read() == data[MB:]
    assert len(origin.log) == 1


def test_a_read_far_ahead_in_a_whole_object_does_not_wait_for_the_download(origin, cache):
    size = 31 * MB
    (url, resume), data = paused(origin, size, MB), content(size)
    with Client.of(cache).read_list(url) as file:
        file.seek(-100, os.SEEK_END)
        assert file.read() == data[-100:]
        file.seek(20 * MB)
        assert file.read(7 * MB) == data[20 * MB : 27 * MB]
        assert [seen.sent // MB for seen in origin.log[1:]] == [1, 1, 2, 4]
        resume.set()
        file.seek(0)
        assert file.read() == data


def test_a_far_read_waits_if_the_server_only_claims_to_serve_ranges(origin, cache):
    resume, claim = threading.Event(), {"ranges": False, "headers": {"Accept-Ranges": "bytes"}}
    origin.always["/a"] = lambda _: resume.set() or Reply(**claim)
    url = origin.add("/a", content(31 * MB), Reply(pause_at=MB, resume=resume, **claim))
    with cache.open(url) as file:
        file.seek(30 * MB)
        assert file.read() == content(31 * MB)[30 * MB :]
    assert cache.contains(url) and len(origin.log) <= 4


@pytest.mark.parametrize("size", [512 * KB, 4 * MB])
@pytest.mark.parametrize("etag", [True, False])
def test_a_change_under_a_reader_is_an_error(origin, cache, size, etag):
    url, resume = paused(origin, size, size // 2, cut=size // 2, etag=etag)
    origin.always["/a"] = Reply(etag=etag)
    with cache.open(url) as file:
        assert file.read(100) == content(size)[:100]
        origin.add("/a", new := content(size, "new"))
        resume.set()
        for _ in range(2):
            with pytest.raises(CorruptDataError, match="Open it again"):
                file.read()
    with cache.open(url) as file:
        assert file.read() == new


def test_a_reader_can_go_on_after_a_failure(origin, open_cache):
    cache, data = open_cache(http=HttpOptions(retries=0)), content(4 * MB)
    url, resume = paused(origin, 4 * MB, 2 * MB, cut=2 * MB)
    with cache.open(url) as file:
        assert file.read(2 * MB) == data[: 2 * MB]
        resume.set()
        with pytest.raises(FetchError):
            file.read(1)
        assert file.read() == data[2 * MB :]
    assert cache.stats().damaged == 0


def test_a_finished_file_outlasts_invalidate_and_clear(origin, cache):
    cache.get(url := origin.add("/a", content(9 * MB)))
    with cache.open(url) as file:
        cache.invalidate(url)
        cache.clear()
        assert cache.get(origin.add("/a", b"new")) == b"new"
        assert file.read() == content(9 * MB)


def damage(directory, how):
    [blob] = own_folder(directory).rglob("*.bin")
    with blob.open("r+b") as file:
        file.seek(5 * MB + 3)
        file.truncate() if how == "cut" else file.write(b"damage")


@pytest.mark.parametrize("how", ["flipped", "cut"])
@pytest.mark.parametrize("etag", [True, False])
def test_a_damaged_blob_is_mended_under_a_reader(origin, cache, directory, how, etag):
    origin.always["/a"], data = Reply(etag=etag), content(9 * MB)
    cache.get(url := origin.add("/a", data))
    with cache.open(url) as file:
        assert file.read(MB) == data[:MB]
        damage(directory, how)
        assert file.read() == data[MB:]
    lost = f"bytes={5 * MB}-{(9 * MB if how == 'cut' else 5 * MB + 64 * KB) - 1}"
    assert [seen.headers.get("range") for seen in origin.log] == [None, lost if etag else None]
    assert cache.get(url) == data


@pytest.mark.parametrize("etag", [True, False])
def test_damage_is_not_mended_from_another_version(origin, cache, directory, etag):
    origin.always["/a"] = Reply(etag=etag)
    cache.get(url := origin.add("/a", content(9 * MB)))
    origin.add("/a", content(9 * MB, "new"))
    damage(directory, "flipped")
    with cache.open(url) as file, pytest.raises(CorruptDataError):
        file.read(MB)
        file.read()
    assert cache.get(url) == content(9 * MB, "new")


def test_a_download_ends_with_its_last_reader_and_not_before(origin, cache):
    url, _ = paused(origin, 4 * MB, 2 * MB)
    with cache.open(url) as staying:
        with cache.open(url) as leaving:
            leaving.read(MB)
        assert staying.read(2 * MB) == content(4 * MB)[: 2 * MB]
        assert len(origin.log) == 1
    # Had the paused download gone on, this would wait for it.
    assert in_forks(1, lambda _: cache.get(url) == content(4 * MB)) == [True]
    assert origin.log[1].headers["range"].startswith(f"bytes={2 * MB}-")
