"""A writer killed, interrupted or stopped at each step of each write path, and at random."""

import contextlib
import itertools
import mmap
import os
import random
import signal
import sys

import pytest

from aiocache import CacheError, SyncCache
from aiocache._core import keys
from aiocache.stores.blobs import placement
from aiocache.stores.ipc import locks
from aiocache.stores.log import index, transaction
from tests.stores.helpers import (
    Child,
    fill,
    flush,
    margin,
    only,
    present,
    read,
    signal_at_step,
    taken,
    tiers_of,
    value,
)
from tests.support import KB, own_folder, until

pytestmark = pytest.mark.usefixtures("no_reaper")

BUDGET, SIZE = 96 * KB, 3 * KB
BOTH = {"memory": 0, "shared": BUDGET, "disk": BUDGET}
OLD, NEW = value("k", SIZE), value("new", SIZE)


def put_blob(cache, data):
    placement.put(tiers_of(cache), keys.of_value("k"), memoryview(data))


def put_and_flush(cache):
    cache.put("k", NEW)
    flush(cache)


def stored(cache):
    fill(cache, ["k", 0, 1], SIZE)
    flush(cache)


def about_to_split(cache):
    for name in range(index.MEAN_LOAD):
        cache.put(f"small {name}", b"")
    flush(cache)


def about_to_carry(cache):
    """The tiers are full, and `k` has been read but its neighbours have not."""
    fill(cache, ["k", *range(20)], SIZE)
    flush(cache)
    for tier in (tiers_of(cache).shared, tiers_of(cache).disk):
        if tier is not None:
            tier.read(keys.of_value("k"))


def evict(cache):
    evictions = cache.stats().shared.evictions + cache.stats().disk.evictions
    fill(cache, [20, 21], SIZE)
    flush(cache)
    assert cache.stats().shared.evictions + cache.stats().disk.evictions > evictions


def rebuild(cache):
    (own_folder(cache.directory) / "table").unlink()
    cache.verify()


PATHS = {
    "first put": (BOTH, lambda cache: None, put_and_flush),
    "overwrite": (BOTH, stored, put_and_flush),
    "discard": (BOTH, stored, lambda cache: cache.discard("k")),
    "clear": (BOTH, stored, SyncCache.clear),
    "split": (BOTH, about_to_split, put_and_flush),
    "evict and spill": (BOTH, about_to_carry, evict),
    "evict on disk": (only("disk", BUDGET), about_to_carry, evict),
    "blob": (BOTH, lambda cache: put_blob(cache, OLD), lambda cache: put_blob(cache, NEW)),
    "promote a blob": (BOTH, lambda cache: put_blob(cache, OLD), lambda cache: read(cache, "k")),
    "rebuild": (BOTH, stored, rebuild),
}


def at_each_step(tmp_path, options, prepare, work, number):
    """Yields a fresh cache and a child that got the signal, for each step that `work` takes."""
    for step in itertools.count():
        with SyncCache(tmp_path / str(step), **options) as cache:
            prepare(cache)

            def run(cache=cache, step=step):
                tiers_of(cache)
                signal_at_step(step, number)
                work(cache)

            with Child(run) as child:
                if child.wait() == "done":
                    assert step > 3
                    return
                yield cache, child


def after_rebuild(cache, options):
    """Whatever is still live in a segment comes back here."""
    cache.close()
    (own_folder(cache.directory) / "index").unlink()
    with SyncCache(cache.directory, **options) as again:
        return read(again, "k")


@pytest.mark.parametrize("path", PATHS)
def test_a_kill_at_each_step(tmp_path, no_janitor, path):
    options, prepare, work = PATHS[path]
    for cache, _ in at_each_step(tmp_path, options, prepare, work, signal.SIGKILL):
        assert read(cache, "k") in (None, OLD, NEW)
        kept = present(cache, range(22), SIZE)
        assert path not in ("overwrite", "discard", "rebuild") or kept == [0, 1]
        cache.discard("k")
        flush(cache)
        report = cache.verify()
        assert report.damaged == 0 and (report.ok or path in ("clear", "rebuild"))
        stats = cache.stats()
        for tier in ("shared", "disk"):
            assert taken(cache.directory, tier) <= getattr(stats, tier).used + 16 * KB
        assert read(cache, "k") is None and after_rebuild(cache, options) is None


def only_on_disk(cache):
    with SyncCache(cache.directory, memory=0, shared=0) as other:
        other.put("k", OLD)


STOPS = {
    "promoting": (only_on_disk, lambda cache: read(cache, "k")),
    "writing behind": (lambda cache: cache.put("k", OLD), flush),
    "carrying": (about_to_carry, evict),
    "on another key": (lambda cache: None, lambda cache: (fill(cache, [0]), flush(cache))),
}


@pytest.mark.parametrize("change", ["put", "clear"])
@pytest.mark.parametrize("path", STOPS)
def test_a_stop_at_each_step(tmp_path, no_janitor, short_waits, path, change):
    """The change is refused, or else the stopped process cannot undo it when it goes on."""
    if (path, change) == ("carrying", "clear"):
        change = "discard"
    arguments = {"put": ("k", NEW), "discard": ("k",), "clear": ()}[change]
    for cache, child in at_each_step(tmp_path, BOTH, *STOPS[path], signal.SIGSTOP):
        refused = False
        try:
            getattr(cache, change)(*arguments)
        except CacheError as error:
            refused = "resume or end it" in str(error)
            assert refused and (path, change) != ("on another key", "put")
        assert refused or read(cache, "k") != OLD
        with contextlib.suppress(KeyError):  # Its own check may fail now that `k` is gone.
            child.send(signal.SIGCONT)
        if refused:
            getattr(cache, change)(*arguments)
        assert read(cache, "k") != OLD and after_rebuild(cache, BOTH) != OLD


@pytest.mark.parametrize("trouble", ["index deleted", "locks do nothing"])
def test_a_stopped_writer_is_waited_for_though_the_folder_s_lock_is_of_no_use(
    tmp_path, no_janitor, short_waits, monkeypatch, trouble
):
    """It is writing the old value to disk, where a rebuild would find it."""
    real = locks.LockFile.try_lock

    def unless_in_folder(file, byte, **options):
        in_folder = os.readlink(f"/proc/self/fd/{file.fd}").startswith(str(tmp_path))
        return in_folder or real(file, byte, **options)

    if trouble == "locks do nothing":
        monkeypatch.setattr(locks.LockFile, "try_lock", unless_in_folder)
    for cache, child in at_each_step(tmp_path, BOTH, *STOPS["writing behind"], signal.SIGSTOP):
        if trouble == "index deleted":
            (own_folder(cache.directory) / "index").unlink()
        try:
            with SyncCache(cache.directory, **BOTH) as newcomer:
                newcomer.discard("k")
            assert child.send(signal.SIGCONT) == "done"
        except CacheError:
            assert child.send(signal.SIGCONT) == "done"
            cache.discard("k")
        assert read(cache, "k") is None and after_rebuild(cache, BOTH) is None


def test_downloads_and_hits_go_on_past_a_stopped_holder_of_both_locks(
    open_cache, origin, short_waits
):
    cache, objects = open_cache(), origin.add_many(20, 4 * KB)
    fill(cache, ["a"])
    flush(cache)

    def stop_in_both():
        tiers_of(cache).machine.bump = lambda key: signal.raise_signal(signal.SIGSTOP)
        cache.discard("other")

    with Child(stop_in_both) as child:
        assert child.wait() == "stopped"
        assert present(cache, ["a"]) and cache.get_many(objects) == list(objects.values())
    fill(cache, ["b"])
    assert present(open_cache(), "ab") == ["a", "b"]


def test_ctrl_c_anywhere_in_a_put_leaves_the_locks_free(open_cache, no_janitor, short_waits):
    cache, other = open_cache(**BOTH), open_cache(**BOTH)
    for step in itertools.count():
        calls = itertools.count()

        def interrupt(frame, event, argument, step=step, calls=calls):
            # Python delivers signals on entering a function and on leaving a native one.
            if event in ("call", "c_return") and frame.f_code.co_name != "__del__":
                if next(calls) == step:
                    raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            cache.put("k", OLD)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        other.put("k", NEW)
        assert read(cache, "k") == NEW
    assert step > 50


@pytest.mark.parametrize("policy", ["lru", "epoch"])
def test_kills_at_random_never_bring_an_old_value_back(open_cache, directory, policy):
    """Each writer owns eight keys, and notes in shared memory the last change that returned."""
    budget = 256 * KB
    cache = open_cache(memory=32 * KB, shared=budget, disk=2 * budget, policy=policy)
    returned = memoryview(mmap.mmap(-1, 8 * 25)).cast("q")

    def check(name):
        least, data = returned[name], read(cache, name)
        if data is not None:
            owner, turn = map(int, data[1 : data.index(b">")].split())
            assert owner == name and turn >= least and data == value(f"{name} {turn}", len(data))

    def work(writer, life):
        chance = random.Random(life)
        for turn in itertools.count(life << 20):
            name = writer * 8 + chance.randrange(8)
            data = value(f"{name} {turn}", chance.choice([100, 5 * KB, 30 * KB]))
            if (kind := chance.random()) < 0.1:
                cache.discard(str(name))
            elif kind < 0.2:
                placement.put(tiers_of(cache), keys.of_value(str(name)), memoryview(data))
            else:
                cache.put(str(name), data)
            returned[name] = turn
            fill(cache, [f"noise {turn}"])
            check(chance.randrange(24))
            returned[24] += 1

    chance = random.Random(0)
    with contextlib.ExitStack() as stack:
        children = {}
        for life in range(1, 31):
            if (writer := life % 3) in children:
                assert children[writer].send(signal.SIGKILL) == "killed"
            children[writer] = stack.enter_context(Child(lambda w=writer, n=life: work(w, n)))
            goal = returned[24] + chance.randrange(10, 60)
            until(lambda goal=goal: returned[24] >= goal)
        assert {child.send(signal.SIGKILL) for child in children.values()} == {"killed"}
    assert cache.verify().damaged == 0
    assert taken(directory, "shared") <= budget + margin(budget)
    assert taken(directory, "disk") <= 2 * budget + margin(2 * budget)
    cache.close()
    os.unlink(own_folder(directory) / "index")
    cache = open_cache()
    for name in range(24):
        check(name)


@pytest.mark.parametrize("tier", ["shared", "disk"])
def test_a_half_removed_entry_is_no_damage_once_its_segment_has_gone(open_cache, tier):
    cache = open_cache(**only(tier, BUDGET))
    fill(cache, ["k"], SIZE)
    log = getattr(tiers_of(cache), tier)
    slot = log.find(keys.of_value("k")).slot
    transaction.write(log, lambda writer: writer.bury(slot.segment, slot.offset))
    fill(cache, range(40), SIZE)
    assert cache.verify().ok
