"""Spill and promotion, recency under `lru`, and what `epoch` keeps."""

import random

import pytest

from aiocache import HttpOptions, SyncCache
from aiocache._core import keys
from aiocache.datasets import Lookahead, UrlDataset
from aiocache.stores import mover
from aiocache.stores.blobs import placement
from aiocache.stores.session import TierConfig
from aiocache.stores.tiers import Tiers
from tests.stores.helpers import (
    BLOB,
    SMALL,
    fill,
    flush,
    listed,
    only,
    present,
    read,
    tiers_of,
    value,
)
from tests.support import KB, MB, until

pytestmark = pytest.mark.usefixtures("no_reaper")
logs = pytest.mark.parametrize("tier", ["shared", "disk"])


def test_a_put_is_written_behind_and_a_disk_hit_is_promoted(open_cache):
    cache = open_cache()
    fill(cache, ["k"])
    until(lambda: listed(cache, "disk", "k"))
    cache.close()
    cache = open_cache()
    assert not listed(cache, "shared", "k")
    assert present(cache, ["k"]) and present(cache, ["k"])
    stats = cache.stats()
    assert (stats.disk.hits, stats.shared.hits, stats.memory.entries) == (1, 1, 0)


def test_nothing_is_lost_when_the_shared_tier_evicts_before_the_write_behind(
    open_cache, no_janitor
):
    cache = open_cache(memory=0, shared=256 * KB, disk=8 * MB)
    fill(cache, range(300))
    assert cache.stats().backlog <= 132 * KB
    assert len(present(cache, range(300))) == 300
    assert cache.stats().disk.entries == 300


def test_a_hurried_close_leaves_the_backlog_to_the_last_handle(directory, no_janitor):
    first, last = (Tiers(TierConfig(str(directory))) for _ in range(2))
    key = keys.of_value("k")
    first.replace(key, first.entry(key, value("k")))
    first.close(hurry=True)
    assert len(last.mover.backlog) == 1
    last.close(hurry=True)
    with SyncCache(directory) as cache:
        assert present(cache, ["k"])


def test_a_shared_only_put_replaces_what_the_disk_gained_meanwhile(open_cache):
    cache = open_cache(disk=0)
    cache.put("k", b"first")
    on_disk = open_cache(memory=0, shared=0)
    on_disk.put("k", b"old")
    cache.put("k", b"new")
    assert read(on_disk, "k") is None and read(cache, "k") == b"new"


def test_the_shared_tier_spills_what_the_disk_has_since_evicted(open_cache):
    cache, on_disk = open_cache(shared=256 * KB, disk=MB), open_cache(memory=0, shared=0)
    fill(cache, ["k"])
    flush(cache)
    fill(on_disk, range(300))
    assert not listed(cache, "disk", "k")
    fill(cache, range(300, 400))
    assert listed(cache, "disk", "k") and not listed(cache, "shared", "k")


def test_memory_spills_what_the_next_tier_has_since_evicted(open_cache, origin):
    cache, other = (
        open_cache(memory=64 * KB, shared=0, disk=256 * KB),
        open_cache(memory=0, shared=0),
    )
    first, *rest = origin.add_many(20, 4 * KB)
    cache.get(first)
    fill(other, range(100))
    assert not other.contains(first)
    for url in rest:
        cache.get(url)
    until(lambda: other.contains(first))


def test_a_handle_without_a_disk_tier_leaves_nothing_there(open_cache):
    keeper, cache = open_cache(shared=256 * KB), open_cache(disk=0)
    fill(cache, range(200))
    fill(keeper, range(200, 400))
    flush(keeper)
    assert keeper.stats().disk.entries == 200


def test_a_handle_without_a_shared_tier_finds_what_is_still_owed(open_cache, no_janitor):
    fill(open_cache(), ["k"])
    assert present(open_cache(shared=0), ["k"])


def test_a_blob_is_served_from_disk_while_its_promotion_is_unfinished(
    open_cache, origin, monkeypatch
):
    cache, url = open_cache(), origin.add("/big", value("big", BLOB))
    cache.get(url)
    with monkeypatch.context() as patch:
        patch.setattr(placement, "finish", lambda *_: None)
        cache.view(url)
    assert cache.get(url) == value("big", BLOB) and len(origin.log) == 1
    cache.view(url)
    hits = cache.stats().shared.hits
    cache.view(url)
    assert cache.stats().shared.hits == hits + 1


@pytest.mark.parametrize("tier", ["memory", "shared", "disk"])
@pytest.mark.parametrize("stride", [1, 7])
def test_lru_keeps_what_is_read_through_a_long_scan(open_cache, tier, stride):
    """With a stride the hot entries lie scattered, and must be carried out of their segments."""
    cache = open_cache(**only(tier, 2 * MB))
    fill(cache, range(350))
    hot = list(range(0, 350, stride))[:50]
    for first in range(1000, 2200, 60):
        assert present(cache, hot) == hot
        fill(cache, range(first, first + 60))
    assert present(cache, range(350)) == hot
    assert len(present(cache, range(1900, 2200))) == 300


@logs
def test_lru_evicts_the_blob_read_longest_ago(open_cache, tier):
    cache = open_cache(**only(tier, 28 * MB))
    fill(cache, "abc", BLOB)
    read(cache, "a")
    fill(cache, "d", BLOB)
    assert [name for name in "abcd" if listed(cache, tier, name)] == ["a", "c", "d"]


def epoch(cache, names, seed, size=lambda name: SMALL, put=None):
    """One shuffled pass. Returns its hit rate."""
    hits = 0
    for name in random.Random(seed).sample(names, len(names)):
        if cache.lookup(name) is not None:
            hits += 1
        else:
            (put or cache.put)(name, value(name, size(name)))
    return hits / len(names)


def dataset(name, count):
    return [f"{name}{n}" for n in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        only("shared", 2 * MB),
        only("disk", 2 * MB),
        {"memory": 0, "shared": MB // 2, "disk": 2 * MB},
    ],
)
def test_epoch_hits_nearly_as_often_as_the_optimum(open_cache, options):
    cache, names = open_cache(policy="epoch", **options), dataset("a", 1024)
    rates = [epoch(cache, names, seed) for seed in range(6)]
    assert min(rates[1:]) >= 0.45


@logs
def test_epoch_ages_out_a_dataset_that_nobody_reads(open_cache, tier):
    cache = open_cache(**only(tier, MB, policy="epoch"))
    epoch(cache, dataset("old", 512), 0)
    rates = [epoch(cache, dataset("new", 512), seed) for seed in range(5)]
    assert rates[-1] >= 0.42
    assert sum(listed(cache, tier, name) for name in dataset("old", 512)) < 4  # One segment.


def test_epoch_ages_out_the_shared_tier_when_the_disk_has_everything(open_cache):
    cache = open_cache(memory=0, shared=MB, policy="epoch")
    epoch(cache, dataset("old", 300), 0)
    fill(open_cache(memory=0, shared=0), dataset("new", 512))
    for seed in range(5):
        assert epoch(cache, dataset("new", 512), seed) == 1
    assert sum(listed(cache, "shared", name) for name in dataset("new", 512)) > 200


def test_a_new_job_on_another_dataset_has_the_cache_from_its_first_epoch(open_cache):
    with open_cache(**only("disk", 4 * MB, policy="epoch")) as cache:
        epoch(cache, dataset("old", 1100), 0)
    cache = open_cache(**only("disk", 4 * MB, policy="epoch"))
    assert [epoch(cache, dataset("new", 2048), seed) for seed in range(2)][1] >= 0.44


def test_a_restart_on_the_same_dataset_keeps_its_entries(open_cache):
    rates = []
    for seed in range(5):
        with open_cache(shared=MB // 2, disk=2 * MB, policy="epoch") as cache:
            rates.append(epoch(cache, dataset("a", 1024), seed))
    assert min(rates[1:]) >= 0.45


def test_two_datasets_in_use_do_not_age_each_other_out(open_cache):
    cache = open_cache(**only("shared", 2 * MB, policy="epoch"))
    for seed in range(6):
        small, _ = epoch(cache, dataset("val", 100), seed), epoch(cache, dataset("a", 1024), seed)
    assert small == 1


def as_blob(cache):
    """Stores small values as blobs, so that a dataset of shards takes no gigabytes."""
    return lambda name, data: placement.put(tiers_of(cache), keys.of_value(name), memoryview(data))


@logs
@pytest.mark.parametrize("spread", [0, 60 * KB])
def test_epoch_keeps_and_ages_blobs_larger_than_its_staging_share(open_cache, tier, spread):
    cache = open_cache(**only(tier, 2 * MB, policy="epoch"))

    def size(name):
        return 180 * KB + random.Random(name).randint(-spread, spread)

    for name in ("old", "new"):
        rates = [epoch(cache, dataset(name, 22), seed, size, as_blob(cache)) for seed in range(10)]
        assert min(rates[1 if name == "old" else 4 :]) >= 8 / 22


def test_a_restart_keeps_its_blobs(open_cache):
    rates = []
    for seed in range(5):
        with open_cache(**only("disk", 4 * MB, policy="epoch")) as cache:
            rates.append(epoch(cache, dataset("a", 200), seed, lambda _: 36 * KB, as_blob(cache)))
    assert min(rates[1:]) >= 0.45


def test_a_large_entry_is_not_starved_by_writers_that_take_the_room_it_frees(
    open_cache, monkeypatch
):
    """The lock is free while each victim is spilled. In the end the entry goes to disk instead."""
    cache, rival = (open_cache(memory=0, shared=256 * KB, disk=64 * MB) for _ in range(2))
    fill(rival, range(100))
    ours, rounds = tiers_of(cache).mover, []

    def spill_beside_a_rival(victims, real=ours._spill):
        real(victims)
        rounds.append(None)
        assert len(rounds) < 500, "it would never end"
        fill(rival, [f"{len(rounds)} {n}" for n in range(6)])

    monkeypatch.setattr(ours, "_spill", spill_beside_a_rival)
    monkeypatch.setattr(mover, "_SPILL_WAIT", 0.05)
    fill(cache, ["large"], 128 * KB)
    assert rounds and present(cache, ["large"], 128 * KB)


def _epoch_over(cache, urls):
    dataset = UrlDataset(urls, cache=cache)
    batches = Lookahead([list(range(n, n + 10)) for n in range(0, len(urls), 10)], dataset)
    return [data for batch in batches for data in dataset.__getitems__(batch)]


@pytest.mark.parametrize(("disk", "passes_by"), [(1000 * MB, True), (3 * MB, False)])
def test_look_ahead_goes_past_a_full_shared_tier_to_a_larger_disk(
    open_cache, origin, disk, passes_by
):
    objects = origin.add_many(600, 20 * KB)
    cache = open_cache(policy="epoch", shared=4 * MB, disk=disk, http=HttpOptions(concurrency=8))
    assert _epoch_over(cache, list(objects)) == list(objects.values())
    assert len(origin.requests()) == 600
    assert (tiers_of(cache).shared.header().evictions < 200) == passes_by


def test_a_new_dataset_takes_over_the_shared_tier_that_it_goes_past(open_cache, origin):
    old, new = origin.add_many(400, 20 * KB, "/old"), origin.add_many(400, 20 * KB, "/new")
    options = {"policy": "epoch", "shared": 4 * MB, "disk": 1000 * MB}
    _epoch_over(open_cache(**options), list(old))
    _epoch_over(cache := open_cache(**options), list(new))
    kept = [url for url in new if tiers_of(cache).shared.slot_of(cache._handle.keys.of_url(url))]
    assert len(kept) > 150
