"""Clauses of docs/promises.md that the tests of the single parts do not reach."""

import asyncio
import hashlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import pytest

from aiocache import Cache, FormatError
from aiocache.datasets import IndexedShardDataset, iter_samples
from aiocache.stores.janitor import Janitor
from aiocache.video import SharedGopStore
from tests.origin import Reply, content
from tests.shards import tar_of
from tests.stores.helpers import BLOB, Child, fill, flush, taken, tiers_of
from tests.support import KB, MB, ROOT, in_forks


def test_one_path_on_two_hosts_is_two_objects(origin, cache):
    origin.always["*"] = lambda seen: Reply(body=seen.headers["host"].encode())
    hosts = [f"{name}:{origin.port}" for name in ("127.0.0.1", "localhost")]
    for _ in range(2):
        assert [cache.get(f"http://{host}/a.jpg").decode() for host in hosts] == hosts
    assert len(origin.log) == 2


def test_a_range_is_downloaded_once_per_machine(origin, cache):
    url = origin.add("/a", content(MB), Reply(delay=0.05))
    found = in_forks(4, lambda _: cache.get(url, start=5, stop=5000))
    assert found == [content(MB)[5:5000]] * 4 and len(origin.log) == 1


def test_a_download_is_shared_at_once_and_written_later(origin, open_cache, monkeypatch):
    monkeypatch.setattr(Janitor, "wake", lambda self: None)
    first, second = open_cache(), open_cache(offline=True)
    first.get(url := origin.add("/a", content(KB)))
    stats = first.stats()
    assert (stats.memory.entries, stats.shared.entries, stats.disk.entries) == (1, 1, 0)
    assert second.get(url) == second.get(url) == content(KB)
    assert second.stats().memory.entries == 0 and stats.backlog > KB
    second.close()
    assert first.stats().disk.entries == 1


def test_the_backlog_is_bounded(origin, open_cache, monkeypatch):
    monkeypatch.setattr(Janitor, "wake", lambda self: None)
    cache, backlogs = open_cache(shared=MB), []
    for number, url in enumerate(origin.add_many(60, 20 * KB)):
        cache.get(url), fill(cache, [number], 20 * KB)
        backlogs.append(cache.stats().backlog)
    assert MB // 4 < max(backlogs) <= MB // 2 + 21 * KB


def test_what_the_disk_holds_already_is_not_spilled_again(origin, open_cache, directory):
    cache, objects = open_cache(memory=64 * KB, shared=256 * KB), origin.add_many(100, 10 * KB)
    cache.prefetch(objects)
    before = taken(directory, "disk"), cache.stats().shared.evictions
    for _ in range(2):
        assert [cache.get(url) for url in objects] == list(objects.values())
    flush(cache)
    assert taken(directory, "disk") == before[0] and cache.stats().shared.evictions > before[1]


async def use_every_method(cache, url):
    await cache.get(url, start=1, stop=9), await cache.size(url), await cache.get(url)
    await cache.view(url), await cache.get_many([url]), await cache.contains(url)
    await cache.resolve([await cache.ref(url)]), await cache.prefetch([url])
    await cache.invalidate(url)
    async with cache.open(url) as file, cache.path(url):
        data = await file.read()
    assert [each async for _, each in cache.stream([url])] == [data]
    await cache.put("k", data), await cache.lookup("k"), await cache.discard("k")
    await cache.get_or_put("k", lambda: data), await cache.stats(), await cache.verify()
    await cache.clear()


@pytest.mark.parametrize("shared", [0, None])
@pytest.mark.parametrize("size", [KB, BLOB])
async def test_the_loop_never_touches_the_disk(origin, directory, monkeypatch, size, shared):
    on_loop, elsewhere, loop_thread = [], [], threading.current_thread()

    def watched(name, real):
        def call(file, *args, **options):
            path = os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else str(file)
            if path.startswith(str(directory)):
                here = threading.current_thread() is loop_thread
                (on_loop if here else elsewhere).append((name, sys._getframe(1).f_code.co_qualname))
            return real(file, *args, **options)

        return call

    async with Cache(directory, memory=0, shared=shared) as cache:
        with monkeypatch.context() as patch:
            for name in ("open", "pread", "pwritev", "stat", "unlink", "ftruncate", "listdir"):
                patch.setattr(os, name, watched(name, getattr(os, name)))
            await use_every_method(cache, origin.add("/a", content(size)))
    assert elsewhere and not on_loop


async def test_the_loop_never_waits_for_a_lock(origin, open_cache, directory, monkeypatch):
    """A stopped process has both tiers' locks until some thread has waited for one."""
    holder, waiters, sleep = open_cache(), set(), time.sleep

    def stop_in_both():
        tiers_of(holder).machine.bump = lambda key: signal.raise_signal(signal.SIGSTOP) or (0, 1)
        holder.discard("other")

    def noted(seconds):
        waiters.add(threading.current_thread())
        sleep(seconds)

    async with Cache(directory) as cache:
        with Child(stop_in_both) as child:
            assert child.wait() == "stopped"
            monkeypatch.setattr(time, "sleep", noted)
            work = asyncio.gather(cache.get(origin.add("/a", b"a")), cache.put("k", b"v"))
            while len(waiters) < 2:
                await asyncio.sleep(0.005)
        assert await work == [b"a", None]
    assert threading.current_thread() not in waiters


@pytest.mark.parametrize("size", [KB, BLOB])
def test_a_source_file_is_never_changed_or_deleted(open_cache, directory, size):
    """Not even one that lies in the cache's own directory."""
    directory.mkdir()
    (source := directory / "00000001.bin").write_bytes(content(size))
    before = source.stat()
    for cache_local in (False, True):
        cache = open_cache(cache_local=cache_local, shared=MB, disk=12 * MB)
        for remove in (
            lambda c: c.invalidate(source),
            lambda c: fill(c, "ab", BLOB),
            type(cache).clear,
        ):
            with cache.path(source) as path:
                assert path.read_bytes() == cache.get(source)
            remove(cache)
        cache.verify()
    after = source.stat()
    assert (after.st_ctime_ns, after.st_nlink) == (before.st_ctime_ns, 1)
    assert source.read_bytes() == content(size)


def test_nothing_read_is_unpickled_run_or_made_a_path(origin, cache):
    marker = "mark-$(true);x"
    pickled = pickle.dumps(os.stat_result(range(10)))
    members = [
        (f"{folder}{marker}.{kind}", pickled) for folder in ("../", "/") for kind in ("pkl", "pyd")
    ]
    origin.always["/a.tar"], origin.always["*"] = Reply(body=tar_of(members)), Reply(body=pickled)
    url, shard = f"{origin.base}/../{marker}.pkl", f"{origin.base}/a.tar"

    def read(_):
        events = []
        sys.addaudithook(lambda event, arguments: events.append((event, arguments)))
        cache.put(marker, pickled)
        with cache.path(url) as path:
            assert path.read_bytes() == cache.get(url) == cache.lookup(marker) == pickled
        samples = [*iter_samples(shard, cache=cache), IndexedShardDataset(shard, cache=cache)[0]]
        assert [sample["pkl"] for sample in samples] == [pickled] * 3
        flush(cache)
        running = ("pickle.", "subprocess.", "os.system", "os.exec", "os.posix_spawn")
        ran = [event for event, _ in events if event.startswith(running)]
        files = [str(its) for event, its in events if event == "open" or event.startswith("os.")]
        return ran, [each for each in files if marker in each], len(files) > 5

    assert in_forks(1, read) == [([], [], True)]


def test_a_newer_gop_store_is_refused_and_left_untouched(tmp_path):
    with SharedGopStore.create(4, str(tmp_path)) as store:
        ref, memory = store.put("v", 0, 1, b"gop"), store._attachment.catalog.memory
        memory[:8] = b"AIOGOPS2"
        with pytest.raises(FormatError, match="AIOGOPS2"):
            SharedGopStore.attach(4, str(tmp_path))
        assert memory[:8] == b"AIOGOPS2" and store.read(ref).tobytes() == b"gop"


def test_a_newer_shard_index_is_refused_and_left_untouched(tmp_path, cache):
    (shard := tmp_path / "a.tar").write_bytes(tar_of([("a.txt", b"a")]))
    index, manifest = tmp_path / "m.idx", tmp_path / "m.json"
    command = [sys.executable, "-m", "aiocache", "index", shard, "-o", manifest]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    old = index.read_bytes()
    index.write_bytes(new := old.replace(b"aiotarix\1", b"aiotarix\2"))
    digests = (hashlib.sha256(each[each.index(b"aiotarix") :]).hexdigest() for each in (old, new))
    manifest.write_text(manifest.read_text().replace(*digests))
    with pytest.raises(FormatError, match="has format 2"):
        IndexedShardDataset(manifest, cache=cache)[0]
    assert index.read_bytes() == new
