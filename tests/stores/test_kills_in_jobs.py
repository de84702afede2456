"""A kill at each step of the write paths above the tiers: downloads, shards' indexes, attaching and
leaving, and the GOP store. `test_kills` has those of the tiers themselves."""

import contextlib
import gzip
import itertools
import shutil
import signal
from pathlib import Path

import pytest

from aiocache import EvictedError, SyncCache
from aiocache.datasets import IndexedShardDataset
from aiocache.stores import folder, session
from aiocache.stores.ipc import control_block, membership
from aiocache.stores.log.media import SharedMedium
from aiocache.video import SharedGopStore, _attachment, _catalog, _log, _writer
from tests.origin import Reply, content
from tests.shards import plain, samples_of, shard_of
from tests.stores.helpers import (
    BLOB,
    Child,
    fill,
    flip,
    flush,
    present,
    segments,
    signal_at_line,
    signal_at_step,
    taken,
    value,
)
from tests.stores.test_kills import at_each_step
from tests.support import KB, MB, own_folder, shm_files

pytestmark = pytest.mark.usefixtures("no_reaper", "no_janitor")

ROOMY = {"memory": 0, "shared": 4 * MB, "disk": 12 * MB}


def nothing(cache, url):
    pass


def get(cache, url):
    cache.get(url)
    flush(cache)


def get_ranges(cache, url):
    for start in (0, 100):
        cache.get(url, start=start, stop=start + 100)
    flush(cache)


def get_both(cache, url):
    get_ranges(cache, url)
    get(cache, url)


def follow(cache, url):
    with cache.open(url) as file:
        file.read()


def lease(cache, url):
    with cache.path(url):
        flush(cache)


def damage(cache, url):
    follow(cache, url)
    flip(*segments(cache.directory, "*.bin"), 100 * KB)


def crowd(cache, url):
    fill(cache, ["in the way"], BLOB)


def assert_sound(cache):
    flush(cache)
    assert cache.verify().damaged == 0
    stats = cache.stats()
    for tier in ("shared", "disk"):
        assert taken(cache.directory, tier) <= getattr(stats, tier).used + 16 * KB
    assert not list(own_folder(cache.directory).glob("leases/*"))


DOWNLOADS = {
    "small": (20 * KB, Reply(), nothing, get),
    "ranges": (20 * KB, Reply(), nothing, get_ranges),
    "large, evicting another": (BLOB, Reply(), crowd, get),
    "of undeclared size": (MB + 1, Reply(framing="chunked"), nothing, follow),
    "mending": (MB + 1, Reply(), damage, get),
    "leased": (20 * KB, Reply(), nothing, lease),
}


@pytest.mark.parametrize("path", DOWNLOADS)
def test_a_download_killed_at_each_step_is_finished_by_the_next(tmp_path, origin, path):
    size, origin.always["*"], prepare, work = DOWNLOADS[path]
    url = origin.add("/a", data := content(size))
    steps = (lambda cache: prepare(cache, url)), (lambda cache: work(cache, url))
    for cache, _ in at_each_step(tmp_path, ROOMY, *steps, signal.SIGKILL):
        assert cache.get(url, start=100, stop=200) == data[100:200] and cache.get(url) == data
        assert_sound(cache)
        requests = len(origin.log)
        assert cache.view(url) == data and len(origin.log) == requests
        cache.clear()


def revalidate(cache, url):
    with SyncCache(cache.directory, memory=0, revalidate_after=0) as other:
        get(other, url)


@pytest.mark.parametrize("work", [SyncCache.invalidate, revalidate])
@pytest.mark.parametrize("prepare", [get_both, follow])
def test_a_removal_killed_at_each_step_can_be_repeated(tmp_path, origin, prepare, work):
    old, new = content(MB + 1, "old"), content(MB + 1, "new")
    url = origin.add("/a", old)

    def cache_the_old(cache):
        prepare(cache, origin.add("/a", old))
        origin.add("/a", new)

    for cache, _ in at_each_step(
        tmp_path, ROOMY, cache_the_old, lambda cache: work(cache, url), signal.SIGKILL
    ):
        assert cache.get(url) in (old, new)
        cache.invalidate(url)
        assert_sound(cache)
        cache.close()
        (own_folder(cache.directory) / "index").unlink()
        with SyncCache(cache.directory) as again:
            assert again.get(url, stop=100) == new[:100] and again.get(url) == new


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_indexing_a_shard_killed_at_each_step(tmp_path, origin, pack):
    samples = samples_of(5)
    url = origin.add("/a.tar", pack(shard_of(samples)))

    def read(cache):
        dataset = IndexedShardDataset(url, cache=cache)
        found = plain(dataset[n] for n in range(len(dataset)))
        flush(cache)
        return found

    for cache, _ in at_each_step(tmp_path, ROOMY, lambda cache: None, read, signal.SIGKILL):
        assert read(cache) == samples
        assert_sound(cache)


def killed_at_each(arm, work):
    """Yields after each kill. `arm(step)` runs in the child, before `work`."""
    for step in itertools.count():
        with Child(lambda step=step: (arm(step), work())) as child:
            if child.wait() == "done":
                assert step > 10
                return
        yield step


def at_lines(*modules):
    return lambda step: signal_at_line(step, signal.SIGKILL, modules)


@pytest.mark.parametrize("arm", ["lines", "writes"])
def test_the_only_process_killed_at_each_step_of_opening_and_closing(directory, arm):
    def life():
        with SyncCache(directory, **ROOMY) as cache:
            fill(cache, ["k"])

    arms = {
        "lines": at_lines(control_block, membership, folder, session),
        "writes": lambda step: signal_at_step(step, signal.SIGKILL),
    }
    for _ in killed_at_each(arms[arm], life):
        with SyncCache(directory, **ROOMY) as cache:
            present(cache, ["k"])
            fill(cache, ["next"])
            assert present(cache, ["next"]) and cache.verify().damaged == 0
        assert not shm_files(directory)
        shutil.rmtree(directory)


def test_a_sweep_makes_no_file_for_a_cache_that_closes_meanwhile(directory, monkeypatch):
    cache, made, real = SyncCache(directory, **ROOMY), [], SharedMedium.open
    fill(cache, ["k"])

    def close_then_open(medium, name, flags=0):
        monkeypatch.setattr(SharedMedium, "open", real)
        cache.close()
        made.append(flags)
        return real(medium, name, flags)

    name = folder.Folder(folder.resolve(directory)).machine_name()
    monkeypatch.setattr(SharedMedium, "open", close_then_open)
    assert membership.abandoned(name, remove=True) and made == [0]


def test_a_sweep_makes_no_file_for_a_cache_that_has_just_closed(directory):
    """Another job saw its files a moment ago."""
    with SyncCache(directory, **ROOMY) as cache:
        fill(cache, ["k"])
    name = folder.Folder(folder.resolve(directory)).machine_name()
    for step in itertools.count():

        def sweep(step=step):
            at_lines(membership)(step)
            membership.abandoned(name, remove=True)

        with Child(sweep) as child:
            outcome = child.wait()
        assert not shm_files(directory)
        if outcome == "done":
            break


def gop(number):
    return value(number, 40 * KB)


def put_gops(store, numbers):
    return [store.put("v", 10 * n, 10, gop(n)) for n in numbers]


def gops_in(store, numbers):
    refs = {n: store.lookup("v", 10 * n + 5) for n in numbers}
    assert all(store.read(ref).tobytes() == gop(n) for n, ref in refs.items() if ref)
    return [n for n, ref in refs.items() if ref]


def gop_files(name):
    return list(Path("/dev/shm").glob(f"aiocache-{_attachment.name_of(name)}-*"))


@pytest.mark.parametrize("path", ["put", "get_batch"])
def test_a_gop_store_s_writer_killed_at_each_line(tmp_path, path):
    """The store is full and so is its grace, so a put evicts one GOP and frees another."""
    for step in itertools.count():
        with SharedGopStore.create(3, str(tmp_path), grace_bytes=100 * KB) as store:
            refs = put_gops(store, range(5))

            def work(step=step, refs=refs):
                store.get_stats()
                at_lines(_writer, _catalog, _log)(step)
                if path == "put":
                    return put_gops(store, [5])
                return [store.get_batch(each) for each in (refs[:2], refs[2:])]

            with Child(work) as child:
                if child.wait() == "done":
                    break
            assert {3, 4} <= set(gops_in(store, range(6)))
            put_gops(store, range(5, 9))
            assert gops_in(store, range(9)) == [6, 7, 8]
            assert store.get_stats()["pool_usage"] == "3/3"
            for number, ref in enumerate(refs):
                with contextlib.suppress(EvictedError):
                    assert store.read(ref).tobytes() == gop(number)
    assert step > 30 and not gop_files(str(tmp_path))


def test_a_gop_store_s_creator_killed_at_each_line(tmp_path):
    def life():
        with SharedGopStore.create(3, str(tmp_path)) as store:
            put_gops(store, [0])

    for _ in killed_at_each(at_lines(_attachment), life):
        with SharedGopStore.create(3, str(tmp_path)) as store:
            put_gops(store, [1])
            assert gops_in(store, range(2)) == [1]
        assert not gop_files(str(tmp_path))
