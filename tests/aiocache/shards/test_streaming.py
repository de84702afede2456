import tarfile
import threading

import pytest
import webdataset

from aiocache import Cache, FetchError, FormatError, NotFoundError
from aiocache.datasets import aiter_samples, iter_samples
from aiocache.datasets._shards.specs import expand
from tests.origin import Reply
from tests.shards import COMPRESSORS, key_of, plain, samples_of, serve, shard_of, tar_of
from tests.support import KB, MB, in_forks, own_folder, python, run_python, until


def test_specs(tmp_path, monkeypatch):
    monkeypatch.setenv("WDS_HOST", "http://[::1]:8/${SPLIT}")
    monkeypatch.setenv("WDS_SPLIT", "val")
    assert list(expand(["${HOST}-{08..10}.tar::pipe:cat {a,b}.tar", "c.tar"])) == [
        *(f"http://[::1]:8/val-{n}.tar" for n in ("08", "09", "10")),
        *("pipe:cat a.tar", "pipe:cat b.tar", "c.tar"),
    ]
    paths = [tmp_path / name for name in ("a[1]{.tar", "b.tar")]
    for path in paths:
        path.touch()
    assert list(expand(tmp_path / "*.tar")) == list(expand(paths)) == list(map(str, paths))
    with pytest.raises(NotFoundError, match="No file matches"):
        list(expand(tmp_path / "*.tgz"))
    monkeypatch.setenv("WDS_LOOP", "${LOOP}")
    for spec, message in [("${NO}", "WDS_NO"), ("${LOOP}", "cycle"), ("{0..99999999}", "more")]:
        with pytest.raises(ValueError, match=message):
            next(expand(spec))


@pytest.mark.parametrize("kind", [None, *COMPRESSORS])
def test_in_order_and_one_download_each(cache, origin, kind):
    _, samples = serve(origin, [30, 1, 12], 9000, COMPRESSORS.get(kind, bytes))
    for _ in range(2):
        assert plain(iter_samples(origin.base + "/{0..2}.tar", cache=cache)) == samples
    assert len(origin.log) == 3


@pytest.mark.parametrize("size", [700, 70_000, 5 * MB])
@pytest.mark.parametrize("pack", [bytes, COMPRESSORS["zstd"]])
async def test_members_across_windows(directory, origin, tmp_path, size, pack):
    samples = samples_of(min(1500, 10 * MB // size), size)
    data = pack(shard_of(samples, format=tarfile.PAX_FORMAT, mtime=1.5))
    (path := tmp_path / "a.tar").write_bytes(data)
    urls = [origin.add("/a.tar", data, Reply(framing="chunked")), path]
    async with Cache(directory) as cache:
        assert plain([sample async for sample in aiter_samples(urls, cache=cache)]) == samples * 2
        assert (await cache.stats()).downloads == 1


async def test_async_with_the_default_cache_skips_in_turn(origin):
    urls, samples = serve(origin, [3, 3])
    found = aiter_samples([urls[0], origin.base + "/gone", urls[1]], on_error="skip")
    assert plain([sample async for sample in found]) == samples


def test_the_first_sample_comes_early_and_the_next_shards_download(cache, origin):
    urls, samples = serve(origin, [200, 5, 5], 10 * KB)
    resume = threading.Event()
    origin.scripts["/0.tar"] = [Reply(pause_at=512 * KB, resume=resume)]
    stream = iter_samples(urls, cache=cache, check_first=False)
    first = next(stream)
    until(lambda: cache.contains(urls[1]) and cache.contains(urls[2]))
    assert not cache.contains(urls[0])
    resume.set()
    assert plain([first, *stream]) == samples
    assert len(origin.log) == 3


FOLLOWER = """
import sys
from aiocache import SyncCache
from aiocache.datasets import iter_samples
samples = iter_samples(sys.argv[2], cache=SyncCache(sys.argv[1]), check_first=False)
print(next(samples)["__key__"], flush=True)
if len(sys.argv) < 4:
    print(1 + sum(1 for _ in samples))
"""


def test_a_second_process_follows_a_download(cache, directory, origin):
    [url], samples = serve(origin, [200], 10 * KB)
    resume = threading.Event()
    origin.scripts["/0.tar"] = [Reply(pause_at=512 * KB, resume=resume)]
    stream = iter_samples(url, cache=cache, check_first=False)
    next(stream)
    with python(FOLLOWER, directory, url) as follower:
        assert follower.stdout.readline().strip() == key_of(samples[0])
        assert not cache.contains(url)
        resume.set()
        assert follower.communicate(timeout=60) == ("200\n", "")
    assert plain(stream) == samples[1:]
    assert [seen.status for seen in origin.log] == [200, 304]  # The follower is a later job.


def test_a_process_that_breaks_off_exits_cleanly(directory, origin):
    serve(origin, [200] * 3, 10 * KB)
    origin.always["*"] = Reply(pause_at=512 * KB)
    assert run_python(FOLLOWER, directory, origin.base + "/{0..2}.tar", "break") == "s0-00000\n"


def test_many_processes_one_download(cache, origin):
    urls, samples = serve(origin, [150, 150, 3], 10 * KB)
    assert in_forks(3, lambda _: plain(iter_samples(urls, cache=cache)) == samples) == [True] * 3
    assert len(origin.log) == 3


@pytest.mark.filterwarnings("ignore::aiocache.CacheWarning")
def test_shards_larger_than_the_cache(open_cache, origin):
    urls, samples = serve(origin, [30, 30, 30], 100 * KB)
    assert plain(iter_samples(urls, cache=open_cache(memory=0, shared=0, disk="2MB"))) == samples


def test_pipes_need_permission(open_cache, tmp_path):
    (tmp_path / "a.tar").write_bytes(shard_of(samples := samples_of(3)))
    spec = f"pipe:cat {tmp_path}/a.tar"
    with pytest.raises(FetchError, match="allow_pipe"):
        list(iter_samples(spec, cache=open_cache()))
    assert plain(iter_samples(spec, cache=open_cache(allow_pipe=True))) == samples


@pytest.mark.parametrize("count", [12, 1000])
def test_a_cut_shard_gives_whole_samples_then_an_error_and_is_not_kept(cache, origin, count):
    samples = samples_of(count)
    data, last = shard_of(samples), (count - 2) * 2048
    for extra in (0, 100, 512, 550, 1024, 1536, 2048, 4096, 4607):
        url, found = origin.add(f"/{extra}.tar", data[: last + extra]), []
        with pytest.raises(FormatError, match="cut short") as caught:
            found.extend(iter_samples(url, cache=cache))
        assert plain(found) == samples[: count - 3 + (extra >= 512) + (extra >= 2560)]
        assert caught.value.file == url
        assert abs(caught.value.offset - last - extra) <= 1024
        assert not cache.contains(url)


def test_a_bad_header_gives_whole_samples_then_an_error_and_is_not_kept(cache, origin):
    data = bytearray(shard_of(samples := samples_of(100)))
    data[(offset := 50 * 2048 + 1024) + 3] ^= 1
    url, found = origin.add("/a.tar", bytes(data)), []
    with pytest.raises(FormatError, match=f"a.tar, offset {offset}: .*checksum"):
        found.extend(iter_samples(url, cache=cache))
    assert plain(found) == samples[:50]
    assert not cache.contains(url)


def test_a_login_page_is_shown_and_not_kept(cache, origin):
    data = shard_of(samples := samples_of(2))
    url = origin.add("/a.tar", data, Reply(body=b"<!DOCTYPE html>Sign in"))
    with pytest.raises(FormatError, match="<!DOCTYPE html>Sign in"):
        list(iter_samples(url, cache=cache))
    assert plain(iter_samples(url, cache=cache)) == samples


def test_a_bomb_is_refused_at_its_header(cache, origin):
    member = tarfile.TarInfo("a.bin")
    member.size = 7 << 30
    url = origin.add("/a.tgz", COMPRESSORS["gzip"](member.tobuf() + bytes(MB)))
    with pytest.raises(FormatError, match=r"would unpack to 7.5 GB"):
        list(iter_samples(url, cache=cache))


@pytest.mark.parametrize("content", [b"", b"notes\n" * 200])
def test_a_local_file_that_is_no_tar_is_left_alone(open_cache, tmp_path, content):
    (path := tmp_path / "notes.tar").write_bytes(content)
    for cache_local in (False, True):
        with pytest.raises(FormatError, match="not a tar archive"):
            list(iter_samples(path, cache=open_cache(cache_local=cache_local)))
    assert path.read_bytes() == content


def test_a_damaged_cached_copy_is_mended(open_cache, directory, origin):
    cache = open_cache(shared=0)
    [url], samples = serve(origin, [90], 100 * KB)
    list(iter_samples(url, cache=cache))
    copy = max(own_folder(directory).rglob("*"), key=lambda path: path.stat().st_size)
    with copy.open("r+b") as file:
        file.seek(5 * MB)
        file.write(b"damage")
    assert plain(iter_samples(url, cache=cache)) == samples
    assert cache.stats().damaged == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("on_error", "expected", "counted"),
    [
        ("skip", "acd", 2),
        (webdataset.ignore_and_continue, "acd", 2),
        (webdataset.ignore_and_stop, "a", 0),
    ],
)
def test_handlers(cache, origin, on_error, expected, counted):
    first = tar_of([("a.x", b""), ("b.x", b""), ("b.x", b""), ("c.x", b"")])
    urls = [
        origin.add("/0", first),
        origin.base + "/gone",
        origin.add("/1", tar_of([("d.x", b"")])),
    ]
    assert "".join(map(key_of, iter_samples(urls, cache=cache, on_error=on_error))) == expected
    assert cache.stats().bad_samples == counted
    with pytest.raises(NotFoundError):
        list(iter_samples(urls[1], cache=cache, on_error=webdataset.reraise_exception))


def test_skipping_is_bounded(cache, tmp_path):
    with pytest.raises(NotFoundError) as caught:
        list(iter_samples(f"{tmp_path}/{{0..99999}}.tar", cache=cache, on_error="skip"))
    assert "21 shards" in caught.value.__notes__[0]


def test_reading_ahead_stays_within_a_small_cache(origin, open_cache):
    urls, samples = serve(origin, [4] * 24, size=50_000)
    cache, found = open_cache(memory=0, shared=0, disk="2MB"), []
    for sample in iter_samples(urls, cache=cache):
        until(lambda: cache.stats().downloads == len(origin.log))
        found.append(sample)
    assert plain(found) == samples and len(origin.log) == len(urls)
