"""Budgets: held by the bytes really allocated, stored with the cache, and shared with views."""

import errno
import gc
import json
import os
import random
import resource
import shutil
import signal

import pytest

from aiocache import CacheWarning
from aiocache._core import keys
from aiocache.stores import budgets
from aiocache.stores.blobs import placement
from aiocache.stores.ipc import control_block
from aiocache.stores.log import eviction, policy
from tests.stores.helpers import (
    BLOB,
    SMALL,
    Child,
    fill,
    flip,
    flush,
    margin,
    only,
    present,
    segments,
    taken,
    tiers_of,
    value,
)
from tests.support import KB, MB, in_forks, own_folder, until

pytestmark = pytest.mark.usefixtures("no_reaper")


@pytest.mark.parametrize("policy", ["lru", "epoch"])
def test_budgets_hold_across_processes(open_cache, directory, policy):
    limits = {"shared": MB, "disk": 2 * MB}
    cache = open_cache(memory=128 * KB, policy=policy, **limits)

    def over(tier):
        """Measured under the tier's lock, so that no file is counted after it has gone."""
        log = getattr(tiers_of(cache), tier)
        used = log.mutex.run(lambda: taken(directory, tier), 20, patient=True)
        return used - limits[tier]

    def work(me):
        chance, worst = random.Random(me), {"shared": -MB, "disk": -2 * MB}
        for turn in range(250):
            name, size = f"{me} {turn}", chance.choice([0, 100, 3 * KB, 20 * KB, 90 * KB])
            if turn % 25:
                fill(cache, [name], size)
            else:
                placement.put(tiers_of(cache), keys.of_value(name), memoryview(bytes(200 * KB)))
                worst = {tier: max(worst[tier], over(tier)) for tier in worst}
            cache.lookup(f"{chance.randrange(4)} {chance.randrange(turn + 1)}")
        assert cache.stats().memory.used <= 128 * KB
        return worst

    results = in_forks(4, work)
    for tier, limit in limits.items():
        assert -limit // 4 < max(worst[tier] for worst in results) <= margin(limit)


@pytest.mark.parametrize("tier", ["shared", "disk"])
def test_the_index_of_tiny_entries_is_counted(open_cache, directory, tier):
    cache = open_cache(**only(tier, 256 * KB))
    fill(cache, range(3000), 1)
    stats = getattr(cache.stats(), tier)
    assert stats.evictions and stats.entries + stats.evictions == 3000
    assert abs(taken(directory, tier) - stats.used) <= 12 * KB and stats.used <= 256 * KB


@pytest.mark.parametrize("size", [BLOB, None])
@pytest.mark.parametrize("event", ["nothing", "cut", "discarded", "record damaged"])
def test_a_partial_blob_counts_in_full_even_after_a_rebuild(open_cache, directory, size, event):
    cache = open_cache(**only("disk", 20 * MB))
    tiers, key = tiers_of(cache), keys.of_value("k")
    blob = placement.create(tiers, key, size, b"", tiers.version(key), [])
    placement.write(tiers, blob, 0, bytes(MB))
    if event == "cut":
        os.truncate(*segments(directory, "*.bin"), 0)
    elif event == "discarded":
        cache.discard("k")
    elif event == "record damaged":
        flip(*segments(directory), 78)  # In the declared size.
    (own_folder(directory) / "index").unlink()
    assert blob.reserved < cache.stats().disk.used < 20 * MB and not blob.is_complete()
    cache.clear()


def test_a_finished_blob_of_undeclared_size_counts_as_it_is_after_a_rebuild(open_cache, directory):
    cache = open_cache(**only("disk", 20 * MB))
    tiers, key = tiers_of(cache), keys.of_value("k")
    blob = placement.create(tiers, key, None, b"", tiers.version(key), [])
    placement.write(tiers, blob, 0, bytes(MB))
    placement.finish(tiers, blob, MB)
    used = cache.stats().disk.used
    (own_folder(directory) / "index").unlink()
    assert cache.stats().disk.used == used < 2 * MB


def test_a_long_eviction_lets_go_of_the_lock_and_still_ends(open_cache, monkeypatch):
    monkeypatch.setattr(eviction, "_TURN", 0.0)
    with open_cache(**only("disk", 2 * MB)) as cache:
        fill(cache, range(400))
    cache = open_cache(**only("disk", 256 * KB))
    fill(cache, ["k"])
    assert present(cache, ["k"]) and cache.stats().disk.used <= 256 * KB


def test_stored_budgets_are_adopted(open_cache, directory):
    open_cache(shared="3MB", disk="5MB").close()
    stored = (own_folder(directory) / "cache.json").read_bytes()
    open_cache(shared=0, disk=0).close()
    stats = open_cache().stats()
    assert (stats.shared.budget, stats.disk.budget) == (3_000_000, 5_000_000)
    assert (own_folder(directory) / "cache.json").read_bytes() == stored


@pytest.mark.parametrize("tier", ["shared", "disk"])
def test_a_differing_budget_is_ignored_with_a_warning(open_cache, directory, tier):
    first = open_cache(**{tier: "3MB"})
    with pytest.warns(CacheWarning, match=f"{tier}=4.0 MB is ignored.*{tier}=3.0 MB"):
        second = open_cache(**{tier: "4MB"})
    assert getattr(second.stats(), tier).budget == 3_000_000
    assert json.loads((own_folder(directory) / "cache.json").read_text())[tier] == 3_000_000
    first.close()
    second.close()
    assert getattr(open_cache(**{tier: "4MB"}).stats(), tier).budget == 4_000_000


def test_a_zero_deletes_nothing(open_cache):
    with open_cache() as cache:
        fill(cache, ["k"])
    with open_cache(disk=0) as cache:
        fill(cache, range(10))
        assert not present(cache, ["k"])
    assert present(open_cache(), ["k"])


def test_the_default_disk_budget_does_not_creep_from_run_to_run(monkeypatch):
    size, used = 1000 << 30, 0
    monkeypatch.setattr(budgets, "free_space", lambda path: size - used)
    for _ in range(50):
        used = policy.room(budgets.default_disk("/", used), 0)
    assert 0.49 * size < used <= 0.5 * size


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_defaults_follow_the_tightest_cgroup(tmp_path, line, limit):
    for name, text in (("proc/self/cgroup", line), (f"sys/fs/cgroup/{limit}", "1048576\n")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert budgets.usable_memory(tmp_path) == MB


def test_pinned_segments_are_counted_until_their_views_go(open_cache, directory, monkeypatch):
    monkeypatch.setattr("aiocache._process.views.LARGEST_COPY", 0)
    budget = 2 * MB
    cache, views = open_cache(**only("shared", budget)), {}
    for name in range(700):
        fill(cache, [name])
        if name % 8 == 0 and name < 160:
            views[name] = cache.lookup(str(name))
    stats = cache.stats().shared
    assert budget // 5 < stats.pinned <= budget // 4 and stats.used <= budget + margin(budget)
    assert stats.used - 12 * KB <= taken(directory, "shared") <= budget + margin(budget)
    assert all(view == value(name) for name, view in views.items())
    assert isinstance(cache.lookup("699").obj, bytes)
    views.clear()
    until(lambda: taken(directory, "shared") < stats.used - stats.pinned // 2)
    assert cache.stats().shared.pinned == 0 and not isinstance(cache.lookup("699").obj, bytes)


def test_an_idle_process_lets_go_of_dropped_segments(open_cache, directory):
    cache = open_cache(**only("shared", 2 * MB))
    fill(cache, range(400))
    ready, tell = os.pipe()

    def view_then_idle():
        os.write(tell, bytes([len(present(cache, range(400))) == 400]))
        signal.pause()

    with Child(view_then_idle):
        assert os.read(ready, 1) == b"\1"
        cache.clear()
        until(lambda: cache.stats().shared.pinned == 0)
        assert taken(directory, "shared") < 100 * KB
    os.close(ready)
    os.close(tell)


def test_a_killed_process_s_views_pin_nothing(open_cache):
    cache = open_cache(**only("shared", 2 * MB))
    fill(cache, ["k"])
    with Child(lambda: (cache.lookup("k"), signal.raise_signal(signal.SIGSTOP))) as child:
        assert child.wait() == "stopped"
        cache.clear()
        assert cache.stats().shared.pinned == 4 * KB
    assert cache.stats().shared.pinned == 0


def test_an_open_blob_is_passed_over_by_eviction(open_cache, origin):
    cache = open_cache(**only("disk", 20 * MB))
    url = origin.add("/big", value("big", BLOB))
    with cache.path(url) as path:
        fill(cache, "abc", BLOB)
        assert cache.contains(url) and cache.stats().disk.used <= 20 * MB
        cache.clear()
        assert path.read_bytes() == value("big", BLOB) and cache.stats().disk.pinned > BLOB
    gc.collect()
    assert cache.stats().disk.pinned == 0


def test_hundreds_of_segments_take_few_descriptors(open_cache):
    cache = open_cache(memory=0, shared=MB, disk=MB)

    def work(_):
        room = max(map(int, os.listdir("/proc/self/fd")))
        resource.setrlimit(resource.RLIMIT_NOFILE, (room + 64, room + 64))
        fill(cache, range(1000), SMALL)
        flush(cache)
        return len([cache.lookup(str(name)) for name in present(cache, range(800, 1000))])

    assert in_forks(1, work) == [200]


def test_a_tier_that_had_to_shrink_costs_later_handles_no_second_warning(open_cache, directory):
    session = tiers_of(open_cache(shared=64 * MB)).session
    with pytest.warns(CacheWarning, match="too small"):
        session.failed(session.shared, OSError(errno.ENOSPC, "full"))
    session.words[control_block.SHARED_BUDGET] = MB
    shutil.rmtree(directory)  # With it goes the stored budget.
    assert open_cache(shared=64 * MB).stats().shared.budget == MB
