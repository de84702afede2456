"""A write through a view changes that view and nothing else."""

import os
import secrets
import warnings
import weakref

import numpy as np
import pytest

from aiocache import Cache
from aiocache._process import views
from aiocache.datasets import IndexedShardDataset, iter_samples
from aiocache.video import SharedGopStore
from tests.origin import content
from tests.shards import COMPRESSORS, hard_link, publish, samples_of, tar_of
from tests.support import KB, MB, in_forks, run_python, until

torch = pytest.importorskip("torch")

SIZES = [1, 4 * KB, 300 * KB, 9 * MB]
TIERS = {
    "all": {},
    "memory": {"shared": 0, "disk": 0},
    "shared": {"memory": 0, "disk": 0},
    "disk": {"memory": 0, "shared": 0},
    "memory and disk": {"shared": 0},
}


def scribble(view):
    before = bytes(view)
    with warnings.catch_warnings(action="ignore"):
        array = np.frombuffer(view, np.uint8)
        assert not array.flags.writeable
        torch.from_numpy(array).numpy()[:] += 1  # torch's own threads do not survive a fork.
    assert bytes(view) != before


def spoil_each(takes, expected):
    expected, kept = bytearray(expected), []
    for take in takes * 2:
        kept.append(take())
        scribble(take())
        assert [bytearray(view) == expected for view in kept] == [True] * len(kept)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("tiers", TIERS)
def test_downloads_and_values_outlast_writes(open_cache, origin, tiers, size):
    cache, data = open_cache(**TIERS[tiers]), content(size)
    url, right = origin.add("/a", data), bytearray(data)
    scribble(cache.view(url))
    ref = cache.ref(url)
    spoil_each([lambda: cache.view(url), lambda: cache.resolve([ref])[0]], right)
    cache.put("value", data)
    spoil_each([lambda: cache.lookup("value")], right)
    assert cache.get(url) == cache.get_or_put("value", bytes) == data == right


async def test_the_awaited_views_are_as_safe(directory, origin):
    url = origin.add("/a", content(KB))
    async with Cache(directory) as cache:
        await cache.put("value", bytearray(content(KB)))
        for _ in range(2):
            scribble(await cache.view(url))
            scribble(await cache.lookup("value"))
        assert await cache.get(url) == await cache.lookup("value") == content(KB)


def test_other_processes_see_no_write(cache, directory, origin):
    urls = [origin.add(f"/{size}", content(size)) for size in SIZES[1:]]
    cache.get_many(urls)
    for view in (held := [cache.view(url) for url in urls]):
        scribble(view)
    code = """
        import sys, aiocache
        from tests.origin import content
        with aiocache.SyncCache(sys.argv[1], offline=True) as cache:
            for url in sys.argv[2:]:
                assert cache.view(url) == cache.get(url) == content(int(url.split("/")[-1]))
    """
    run_python(code, directory, *urls)
    del held


def test_views_leave_the_process_mappings_to_spare(cache, monkeypatch):
    def mappings():
        with open("/proc/self/maps") as file:
            return sum(".seg" in line for line in file)

    monkeypatch.setattr(views, "_MOST_MAPPINGS", 10)
    monkeypatch.setattr(views, "_mappings", set())
    cache.put("value", content(300 * KB))
    cache.lookup("value")
    before = mappings()
    for _ in range(2):
        held = [cache.lookup("value") for _ in range(30)]
        assert mappings() - before in (9, 10) and held == [content(300 * KB)] * 30
        del held


def test_a_mapping_serves_again_only_if_it_is_unused_and_unwritten(cache):
    cache.put("value", content(MB))
    area = weakref.ref(cache.lookup("value").obj)
    piece = np.frombuffer(cache.lookup("value"), np.uint8)[-5:]
    assert piece.base.base.obj is area() and cache.lookup("value").obj is not area()

    def in_a_child(_):
        scribble(cache.lookup("value"))
        return cache.lookup("value") == content(MB)

    assert in_forks(2, in_a_child) == [True, True]
    area = weakref.ref((view := cache.lookup("value")).obj)
    scribble(view[-1:])
    del view
    until(lambda: area() is None)


@pytest.mark.parametrize("size", SIZES)
def test_gops_outlast_writes(size):
    with SharedGopStore.create(4, secrets.randbits(48)) as store:
        ref = store.put("a.mp4", 0, 10, content(size))
        spoil_each([lambda: store.read(ref), lambda: store.get_batch([ref])[0]], content(size))


@pytest.mark.parametrize("size", [1, 4 * KB, 300 * KB, 3 * MB])
@pytest.mark.parametrize("place", ["local", "remote", "memory", "gzip"])
def test_shard_members_outlast_writes(open_cache, origin, tmp_path, place, size):
    cache = open_cache(**TIERS["memory" if place == "memory" else "all"])
    members = [(f"{n}.bin", os.urandom(size)) for n in range(4)]
    right = [bytearray(data) for _, data in [*members, members[-1]]]
    shard = tar_of([*members, hard_link("4.bin", "3.bin")])
    (tmp_path / "a.tar").write_bytes(shard)
    url = origin.add("/a.tar", COMPRESSORS["gzip"](shard) if place == "gzip" else shard)
    url = tmp_path / "a.tar" if place == "local" else url
    for _ in range(2):
        for sample, data in zip(iter_samples(url, cache=cache, views=True), right, strict=True):
            assert sample["bin"] == data
            scribble(sample["bin"])
    dataset = IndexedShardDataset(url, cache=cache, views=True)
    spoil_each([lambda: dataset[3]["bin"], lambda: dataset[4]["bin"]], right[3])
    assert (tmp_path / "a.tar").read_bytes() == shard


def test_members_read_by_range_outlast_writes(cache, origin):
    manifest, _ = publish(origin, [3])
    dataset = IndexedShardDataset(
        manifest, cache=cache, views=True, select=lambda name: name.endswith("jpg")
    )
    spoil_each([lambda: dataset[1]["jpg"]], samples_of(3, 100, "s000-")[1]["jpg"])
    assert len(origin.requests("/set/000.tar")) == 1
