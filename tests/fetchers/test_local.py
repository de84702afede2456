"""Paths, `file://` and `pipe:`."""

import hashlib
import os
from pathlib import Path

import pytest

from aiocache import CorruptDataError, FetchError, HttpOptions, NotFoundError
from tests.origin import content
from tests.support import KB, MB, until


@pytest.mark.parametrize("cache_local", [False, True])
@pytest.mark.parametrize("size", [0, 10 * KB, 33 * MB])
def test_a_file_reads_the_same_by_every_name(open_cache, tmp_path, monkeypatch, cache_local, size):
    cache, data = open_cache(cache_local=cache_local), content(size)
    (file := tmp_path / "a b%41#図?.bin").write_bytes(data)
    monkeypatch.chdir(tmp_path)
    assert cache.get(file, start=5, stop=9) == data[5:9]
    assert cache.get(file, start=size + 5) == b""
    assert cache.size(file) == size
    for name in file, str(file), file.as_uri(), file.name:
        assert cache.get(name) == data
        assert cache.contains(name) == cache_local
    with cache.open(file) as opened, cache.path(file) as path:
        assert opened.read(100) == data[:100]
        assert (path == file) != cache_local
    cache.invalidate(file)
    cache.clear()
    assert file.stat().st_size == size


def test_a_file_is_read_in_place_unless_cache_local(open_cache, tmp_path):
    (file := tmp_path / "a").write_bytes(b"old")
    caches = [open_cache(), open_cache(cache_local=True)]
    assert [cache.get(file) for cache in caches] == [b"old", b"old"]
    file.write_bytes(b"newer")
    assert [cache.get(file) for cache in caches] == [b"newer", b"old"]
    checking = open_cache(cache_local=True, revalidate_after=0)
    assert checking.get(file) == checking.get(file) == b"newer"
    assert checking.stats().not_modified == 1
    file.unlink()
    assert caches[1].get(file) == b"newer"


@pytest.mark.parametrize("cache_local", [False, True])
def test_what_is_no_readable_file_is_a_clear_error(open_cache, tmp_path, cache_local):
    cache = open_cache(cache_local=cache_local)
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "a").write_bytes(b"a")
    with pytest.raises(NotFoundError, match="no such file"):
        cache.get(tmp_path / "missing")
    with pytest.raises(CorruptDataError):
        cache.get(tmp_path / "a", sha256=hashlib.sha256(b"b").hexdigest())
    for url, cause in [
        (tmp_path, "directory"),
        (tmp_path / "fifo", "regular"),
        ("file://elsewhere/a", "another host"),
    ]:
        with pytest.raises(FetchError, match=cause):
            cache.get(url)


def test_a_command_runs_only_if_allowed(cache, tmp_path):
    with pytest.raises(FetchError, match="allow_pipe"):
        cache.get(f"pipe:touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", [0, 10 * KB, 9 * MB])
def test_a_command_runs_once(open_cache, tmp_path, size):
    cache, data = open_cache(allow_pipe=True), content(size)
    (tmp_path / "a").write_bytes(data)
    url = f"pipe:echo >> {tmp_path}/runs; head -c 200000 /dev/zero >&2; cat {tmp_path}/a"
    assert cache.get(url, start=3, stop=9) == data[3:9]
    assert cache.get_many([url, url]) == [data, data]
    assert cache.size(url) == size
    assert (tmp_path / "runs").read_text() == "\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo part; echo no such key >&2; exit 3", "exited with 3, saying 'no such key'"),
        ("head -c 9000000 /dev/zero; exit 1", "exited with 1"),
        ("cat /no/shard-7.tar | cat", r"exited with 1.*pipe:cat \.\.\. /no/shard-7\.tar"),
        ("echo part; kill -9 $$", "exited with -9"),
        ("cat /dev/zero", "max_bytes"),
    ],
)
def test_a_failed_command_is_an_error_and_nothing_is_cached(open_cache, command, message):
    cache = open_cache(allow_pipe=True, http=HttpOptions(max_bytes="10MB"))
    with pytest.raises(FetchError, match=message):
        cache.get(f"pipe:{command}")
    with pytest.raises(FetchError, match=message), cache.open(f"pipe:{command}") as file:
        file.read()
    assert not cache.contains(f"pipe:{command}")


def test_a_silent_command_is_stopped(open_cache):
    with pytest.raises(FetchError, match="printed nothing"):
        open_cache(allow_pipe=True, http=HttpOptions(stall_timeout=0.1)).get("pipe:sleep 60")


def test_a_command_that_nobody_reads_any_more_is_ended(open_cache):
    with open_cache(allow_pipe=True).open("pipe:echo $$; exec sleep 60") as file:
        process = Path(f"/proc/{int(file.readline())}")
        assert process.exists()
    until(lambda: not process.exists())
