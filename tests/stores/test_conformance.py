"""What every arrangement of tiers must do, by example and against a model."""

import contextlib
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from aiocache import SyncCache
from aiocache.stores.log import log
from tests.stores.helpers import (
    ARRANGEMENTS,
    BLOB,
    fill,
    flush,
    margin,
    present,
    read,
    sized,
    taken,
    value,
)
from tests.support import KB, MB, own_folder

pytestmark = [pytest.mark.parametrize("tiers", ARRANGEMENTS), pytest.mark.usefixtures("no_reaper")]


def test_values_of_every_size_come_back(open_cache, tiers):
    cache = open_cache(**sized(tiers, 64 * MB))
    for size in (0, 1, 63, 64, 4096, 100 * KB, BLOB - 1, BLOB):
        cache.put("k", value(size, size))
        view = cache.lookup("k")
        assert view.readonly and bytes(view) == value(size, size)
    cache.discard("k")
    assert cache.lookup("k") is None


def test_what_fits_is_all_kept(open_cache, tiers):
    cache = open_cache(**sized(tiers, 8 * MB))
    fill(cache, range(600), 100)
    assert len(present(cache, range(600), 100)) == 600
    cache.clear()
    assert present(cache, range(600), 100) == []


def test_a_value_larger_than_the_tiers_displaces_only_its_old_self(open_cache, tiers):
    cache = open_cache(**sized(tiers, MB))
    fill(cache, range(10))
    for name, size in ((0, 2 * MB), (1, BLOB)):
        cache.put(str(name), bytes(size))
    assert present(cache, range(10)) == list(range(2, 10))


@pytest.mark.parametrize("change", ["put", "discard", "clear"])
@pytest.mark.parametrize("changer", ["memory", "shared", "disk"])
def test_no_handle_keeps_a_value_that_another_has_changed(open_cache, tiers, changer, change):
    cache, other = open_cache(**sized(tiers, 4 * MB)), open_cache(**sized(changer, 4 * MB))
    cache.put("k", b"old")
    flush(cache)
    assert read(cache, "k") == b"old"
    getattr(other, change)(*{"put": ("k", b"new"), "discard": ("k",), "clear": ()}[change])
    assert read(cache, "k") in (None, b"new")


def test_an_invalidated_download_is_fetched_again(open_cache, origin, tiers):
    cache, other = open_cache(**sized(tiers, 4 * MB)), open_cache(**sized(tiers, 4 * MB))
    url = origin.add("/o", b"old")
    assert cache.get(url) == cache.get(url) == b"old" and len(origin.log) == 1
    origin.add("/o", b"new")
    other.invalidate(url)
    assert cache.get(url) == b"new"


@pytest.mark.parametrize("size", [4 * KB, BLOB])
def test_a_view_outlasts_replacement_eviction_clear_and_close(open_cache, tiers, size):
    budget = MB if size < MB else 20 * MB
    cache = open_cache(**sized(tiers, budget))
    cache.put("k", value("k", size))
    flush(cache)
    array = np.frombuffer(cache.lookup("k"), np.uint8)
    cache.put("k", value("other", size))
    fill(cache, range(12), budget // 8)
    cache.clear()
    fill(cache, range(3), size)
    cache.close()
    assert array.tobytes() == value("k", size)


@pytest.mark.parametrize("ordered_memory", [True, False])
def test_threads_never_read_behind_a_put(open_cache, monkeypatch, tiers, ordered_memory):
    monkeypatch.setattr(log, "ORDERED_MEMORY", ordered_memory)
    cache = open_cache(**sized(tiers, 256 * KB))
    returned = [0] * 4

    def work(me):
        for turn in range(1, 40):
            cache.put(str(me), value(f"{me} {turn}"))
            returned[me] = turn
            fill(cache, [f"noise {me} {turn}"])
            other = (me + turn) % 4
            least, data = returned[other], read(cache, other)
            assert data is None or data in [value(f"{other} {n}") for n in range(least, 40)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


class Model(RuleBasedStateMachine):
    """Two handles against a dict. A read gives the latest value, or a miss once a tier was full."""

    budget = 192 * KB
    names, handles = st.sampled_from("abcdef"), st.integers(0, 1)

    def __init__(self, tiers):
        super().__init__()
        self.tiers, self.directory = tiers, tempfile.mkdtemp()
        self.caches = [self.open("lru"), self.open("epoch")]
        self.values, self.views, self.written = {}, [], 0

    def open(self, policy):
        return SyncCache(self.directory, policy=policy, **sized(self.tiers, self.budget))

    @rule(handle=handles, name=names, size=st.sampled_from([0, 100, 5 * KB, 20 * KB, 300 * KB]))
    def put(self, handle, name, size):
        self.written += size + 4 * KB
        self.values[name] = value(self.written, size)
        self.caches[handle].put(name, self.values[name])

    @rule(handle=handles, count=st.integers(1, 40))
    def crowd(self, handle, count):
        self.written += count * 5 * KB
        fill(self.caches[handle], range(self.written, self.written + count))

    @rule(handle=handles, name=names, hold=st.booleans())
    def lookup(self, handle, name, hold):
        view = self.caches[handle].lookup(name)
        if view is not None:
            assert view == self.values[name]
            self.views += [(view, self.values[name])] * hold
        elif self.tiers != "memory" and self.written < self.budget // 2:
            assert name not in self.values

    @rule(handle=handles, name=names)
    def discard(self, handle, name):
        self.caches[handle].discard(name)
        self.values.pop(name, None)

    @rule(handle=handles)
    def clear(self, handle):
        self.caches[handle].clear()
        self.values.clear()

    @rule(handle=handles, policy=st.sampled_from(["lru", "epoch"]))
    def reopen(self, handle, policy):
        self.caches[handle].close()
        self.caches[handle] = self.open(policy)

    @precondition(lambda self: "disk" in self.tiers)
    @rule(name=st.sampled_from(["index", "table"]))
    def lose(self, name):
        with contextlib.suppress(FileNotFoundError):
            (own_folder(self.directory) / name).unlink()

    def teardown(self):
        try:
            for name in "abcdef":
                self.lookup(0, name, False)
            assert all(view == data for view, data in self.views)
            assert self.caches[0].verify().damaged == 0
            for tier in ("shared", "disk"):
                assert taken(self.directory, tier) <= self.budget + margin(self.budget)
        finally:
            for cache in self.caches:
                cache.close()
            shutil.rmtree(self.directory)


def test_against_a_model(tiers, no_janitor):
    quick = settings(max_examples=12, stateful_step_count=30)
    run_state_machine_as_test(lambda: Model(tiers), settings=quick)
