"""A folder's two budgets cover its cache and all its queues together."""

import contextlib
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import aiocache.transfer as tq
from aiocache import SyncCache
from aiocache.stores import lender, queues
from aiocache.stores.ipc import control_block, reaper
from aiocache.stores.log import eviction, transaction
from aiocache.transfer import _joining
from tests.aiocache.transfer.support import (
    everything,
    files,
    numbered,
    numbers,
    open_queue,
    set_budgets,
)
from tests.aiocache.transfer.test_kills import die, is_killed_at
from tests.stores.helpers import Child, fill, margin, only, present, taken, tiers_of
from tests.support import KB, MB, allocated, in_forks, own_folder, python, run_python, until

BUDGET = 8 * MB
LENDABLE = BUDGET * 15 // 16
#: The most that a queue keeps of a loan which it does not use, with its empty open block.
SLACK = BUDGET // 8
ENTRY, WIDE = 32 * KB, 32 * KB
TIERS = ["shared", "disk"]


@pytest.fixture(autouse=True)
def _count_often(monkeypatch):
    monkeypatch.setattr(queues, "_REVIEW", 0.0)


@pytest.fixture
def no_reaper(monkeypatch):
    monkeypatch.setattr(reaper, "ensure", lambda *arguments: None)


def one_tier(directory, tier, **options):
    """Budgets that leave a queue only `tier`, and the options of a cache that uses only that."""
    set_budgets(directory, **{name: BUDGET if name == tier else 1 for name in TIERS})
    return only(tier, BUDGET, **options)


def put_rows(client, size, width=WIDE):
    for n in range(size // (8 * width)):
        client.put(numbered(n, n + 1, width), None, "p", timeout=0)


def put_until_full(client, width=WIDE, timeout=0):
    """Returns the bytes put."""
    count = 0
    with contextlib.suppress(tq.QueueFullError):
        while True:
            client.put(numbered(count, count + 1, width), None, "p", timeout=timeout)
            count += 1
    return count * 8 * width


def fill_cache(cache, name="a"):
    """Returns the bytes that stayed."""
    fill(cache, names := [f"{name}{n}" for n in range(BUDGET // ENTRY + 20)], ENTRY)
    return len(present(cache, names, ENTRY)) * ENTRY


def all_taken(directory, tier, *clients):
    """What the files of the cache and the queues' blocks really take."""
    blocks = [path for client in clients for path in files(client, 0, "block")]
    return taken(directory, tier) + (allocated(blocks) if tier == "shared" else 0)


def queued(cache, tier):
    return getattr(cache.stats(), tier).queued


@pytest.mark.parametrize("width", [1000, WIDE])
@pytest.mark.parametrize("policy", ["lru", "epoch"])
@pytest.mark.parametrize("tier", TIERS)
def test_a_full_cache_gives_way_and_gets_its_room_back(directory, open_cache, tier, policy, width):
    cache, client = open_cache(**one_tier(directory, tier, policy=policy)), open_queue()
    assert fill_cache(cache) > 0.85 * BUDGET
    for _ in range(4):
        put_rows(client, MB, width)
        assert all_taken(directory, tier, client) <= BUDGET + margin(BUDGET)
    assert getattr(cache.stats(), tier).used > 3 * MB  # It has given no more than it had to.
    assert put_until_full(client, width) > LENDABLE - 4.5 * MB
    rows = numbers(client.get_data(everything(client)))
    assert len(rows) * 8 * width <= queued(cache, tier) <= LENDABLE

    assert 0 < fill_cache(cache, "b") <= BUDGET - len(rows) * 8 * width
    assert all_taken(directory, tier, client) <= BUDGET + margin(BUDGET)
    cache.clear()
    assert numbers(client.get_data(everything(client))) == rows

    client.clear_partition("p")
    assert queued(cache, tier) <= SLACK and fill_cache(cache, "c") > 0.85 * BUDGET - SLACK
    tq.close()
    assert tiers_of(cache).session.disk.lent() == tiers_of(cache).session.shared.lent() == 0


def test_what_the_shared_tier_gives_up_is_still_on_disk(directory, open_cache):
    cache = open_cache(memory=0, shared=BUDGET, disk=8 * BUDGET)
    fill(cache, range(200), ENTRY)
    put_rows(client := open_queue(), 2 * BUDGET)
    stats = cache.stats()
    assert stats.shared.used + stats.shared.queued <= BUDGET < stats.disk.queued
    assert len(present(cache, range(200), ENTRY)) == 200 and stats.handles == 1
    assert all_taken(directory, "shared", client) <= BUDGET + margin(BUDGET)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_disk_tier_that_nobody_has_open_gives_way(directory, has_index):
    with SyncCache(directory, **one_tier(directory, "disk")) as cache:
        fill_cache(cache)
    if not has_index:
        (own_folder(directory) / "index").unlink()
    put_rows(open_queue(), 6 * MB)
    assert 7 * MB < taken(directory, "disk") <= BUDGET + margin(BUDGET)
    with SyncCache(directory) as cache:
        assert cache.stats().disk.entries > 30 and cache.verify().ok


def test_an_idle_process_that_once_had_views_gives_way(directory):
    one_tier(directory, "shared")
    code = """
        import sys
        from aiocache import SyncCache
        cache = SyncCache(sys.argv[1], memory=0, disk=0)
        for n in range(240):
            cache.put(str(n), bytes(32 << 10))
            cache.lookup(str(n))
        print(flush=True)
        input()
    """
    with python(code, directory) as idle:
        idle.stdout.readline()
        (client := open_queue()).put(numbered(0, 7, MB // 8), None, "p", timeout=0)
        assert all_taken(directory, "shared", client) <= BUDGET + margin(BUDGET)
        idle.communicate("\n")


def test_rows_spill_past_memory_that_views_hold(directory, open_cache):
    set_budgets(directory, disk=BUDGET)
    cache = open_cache(**only("shared", BUDGET))
    fill(cache, keys := range(22), 10 * ENTRY)  # A small view would be a copy.
    views = [cache.lookup(str(n)) for n in keys]
    (client := open_queue()).put(numbered(0, 4, MB // 8), None, "p", timeout=0)
    assert all(views) and not files(client, 0, "block") and queued(cache, "shared") <= SLACK
    assert numbers(client.get_data(everything(client))) == [0, 1, 2, 3]


@pytest.mark.parametrize("tier", TIERS)
def test_two_queues_share_what_there_is(directory, tier):
    one_tier(directory, tier)
    first, second = open_queue(name="first"), open_queue()
    put_rows(first, 5 * MB)
    assert LENDABLE - 5 * MB - SLACK <= put_until_full(second) <= LENDABLE - 5 * MB

    def work(number):
        if number:
            return second.put(numbered(0, 4, MB // 8), None, "p", timeout=30).size
        return first.clear_partition("p")

    assert in_forks(2, work) == [None, 4]


def test_queues_and_a_cache_that_race_stay_within_both_budgets(directory, open_cache):
    cache = open_cache(memory=0, shared=BUDGET, disk=BUDGET)
    clients = [open_queue(name=name) for name in "abc"]

    def work(number):
        if number < 6:
            return put_until_full(clients[number % 3], (WIDE, 2000)[number % 2], timeout=0.3)
        fill(cache, range(600), ENTRY)
        return 0

    assert 2 * LENDABLE - 3 * SLACK < sum(in_forks(7, work)) <= 2 * LENDABLE
    for tier in TIERS:
        assert all_taken(directory, tier, *clients) <= BUDGET + margin(BUDGET)
    for client in clients:
        client.clear_partition("p")


def test_a_budget_that_is_set_later_counts(directory, open_cache):
    client = open_queue()
    cache = open_cache(shared=BUDGET, disk=BUDGET)
    assert cache.stats().shared.budget == BUDGET
    assert put_until_full(client) == 2 * LENDABLE


def test_a_parked_queue_counts_until_it_is_emptied_or_deleted(directory, open_cache):
    set_budgets(directory, shared=BUDGET)
    cache = open_cache(**only("disk", BUDGET))
    fill_cache(cache)
    for name in "ab":
        put_rows(open_queue(name=name), 3 * MB)
        tq.close()
    assert taken(directory, "disk") <= BUDGET + margin(BUDGET)
    assert (queued(cache, "shared"), queued(cache, "disk")) == (0, 6 * MB)
    cache.close()
    cache = open_cache(**only("disk", BUDGET))
    assert MB < fill_cache(cache) <= 2 * MB
    open_queue(name="a").clear_partition("p")
    tq.close()
    assert 4 * MB < fill_cache(cache) <= 5 * MB
    shutil.rmtree(own_folder(directory) / "queues")
    assert fill_cache(cache) > 7 * MB


def test_the_command_line_shows_what_queues_hold(directory):
    put_rows(open_queue(name="q"), MB)
    tq.close()
    code = "import runpy; runpy.run_module('aiocache', run_name='__main__')"
    assert json.loads(run_python(code, "stats", "--json"))["disk"]["queued"] == MB
    assert "Transfer queues have 0 B of the shared budget and 1" in run_python(code, "stats")


def childs_own_queue():
    os.environ.pop(_joining._ADDRESS_VARIABLE, None)
    return open_queue()


def killed_with_rows():
    def work():
        put_until_full(childs_own_queue())
        die()

    with Child(work) as child:
        assert child.wait() == "killed"


@pytest.mark.parametrize("tier", TIERS)
def test_the_reaper_repays_a_killed_queues_loan(directory, open_cache, tier):
    log = getattr(tiers_of(open_cache(**one_tier(directory, tier))), tier)
    with Child(lambda: (put_rows(open_queue(), MB), signal.raise_signal(signal.SIGSTOP))) as child:
        assert child.wait() == "stopped" and log.lent() >= MB
    until(lambda: not log.lent())


@pytest.mark.usefixtures("no_reaper")
@pytest.mark.parametrize("tier", TIERS)
def test_with_no_reaper_a_running_cache_or_queue_takes_the_room_back(directory, open_cache, tier):
    cache = open_cache(**one_tier(directory, tier))
    killed_with_rows()
    until(lambda: fill_cache(cache) > 0.85 * BUDGET)  # Another job's sweep may have its lock.
    client = open_queue(name="q")
    killed_with_rows()
    until(lambda: put_until_full(client) == LENDABLE)
    client.clear_partition("p")
    until(lambda: cache.stats() and not list(own_folder(directory).glob("queues/unnamed-*")))


@pytest.mark.usefixtures("no_reaper")
def test_another_hosts_rows_are_left_for_a_day(directory, open_cache, monkeypatch):
    cache = open_cache(**one_tier(directory, "disk"))
    with monkeypatch.context() as patch:
        patch.setattr(control_block, "boot", lambda: "far away")
        killed_with_rows()
    assert queued(cache, "disk") == LENDABLE
    os.utime(*own_folder(directory).glob("queues/*/loan"), (0, 0))
    until(lambda: queued(cache, "disk") == 0)


@pytest.mark.usefixtures("no_reaper")
@pytest.mark.parametrize(("tier", "stride"), [("shared", 1), ("disk", 5)])
def test_kills_while_borrowing_and_repaying(directory, open_cache, tier, stride):
    cache, client = open_cache(**one_tier(directory, tier)), open_queue()
    fill(cache, range(250), ENTRY)

    def work():
        client.clear_samples(client.put(numbered(0, 3, WIDE), None, "p", timeout=0))

    for step in itertools.count(0, stride):
        killed = is_killed_at(step, work, client._backend)
        client.clear_partition("p")
        assert queued(cache, tier) <= BUDGET // 16
        fill(cache, range(step * 300, step * 300 + 256), ENTRY)
        assert BUDGET - SLACK < all_taken(directory, tier, client) <= BUDGET + margin(BUDGET)
        if not killed:
            break
    assert step > 40


def test_a_stopped_cache_writer_costs_one_wait(directory, open_cache, monkeypatch):
    monkeypatch.setattr(transaction, "LOCK_WAIT", 0.3)
    set_budgets(directory, disk=2 * BUDGET)
    cache, client = open_cache(**only("shared", BUDGET)), open_queue()
    fill(cache, range(128), ENTRY)

    def stop_in_the_lock():
        transaction.write(tiers_of(cache).shared, lambda _: signal.raise_signal(signal.SIGSTOP))

    answers, real = [], lender.Lender.make_room
    monkeypatch.setattr(
        lender.Lender, "make_room", lambda *given: answers.append(real(*given)) or answers[-1]
    )
    with Child(stop_in_the_lock) as child:
        assert child.wait() == "stopped"
        put_rows(client, 6 * MB)
        assert answers.count(False) == 1 and allocated(files(client, 0, "block")) > 3 * MB
        assert all_taken(directory, "shared", client) <= BUDGET


def test_a_queue_stopped_while_it_borrows_holds_up_nobody(directory, open_cache):
    cache, client = open_cache(**one_tier(directory, "shared")), open_queue(name="other")

    def stop_while_counting():
        own = childs_own_queue()
        control_block.Visitor.__setitem__ = lambda *_: signal.raise_signal(signal.SIGSTOP)
        put_rows(own, MB)

    with Child(stop_while_counting) as child:
        assert child.wait() == "stopped"
        assert fill_cache(cache) > 6 * MB and put_until_full(client) > 6 * MB
    client.clear_partition("p")


def test_a_damaged_loan_takes_no_room_and_is_mended(directory, open_cache):
    put_rows(open_queue(name="q"), MB)
    tq.close()
    cache = open_cache()
    Path(*own_folder(directory).glob("queues/*/loan")).write_bytes(b"\xff" * 24)
    assert queued(cache, "disk") == 0
    open_queue(name="q")
    assert queued(cache, "disk") == MB


@pytest.mark.parametrize("size", [3 * MB, 9 * MB], ids=["packed", "blob"])
@pytest.mark.parametrize("moment", ["_free", "lane_for"])
def test_a_queue_does_not_take_the_room_that_a_slow_writer_has_found(
    directory, open_cache, monkeypatch, size, moment
):
    monkeypatch.setattr(transaction, "LOCK_WAIT", 0.1)
    set_budgets(directory, shared=1, disk=2 * BUDGET)
    cache, client = open_cache(**only("disk", 2 * BUDGET)), open_queue()
    fill(cache, ["first"])

    def stop_with_room_found():
        real = getattr(eviction.RoomMaker, moment)

        def stop(*given):
            setattr(eviction.RoomMaker, moment, real)
            found = real(*given)
            signal.raise_signal(signal.SIGSTOP)
            return found

        setattr(eviction.RoomMaker, moment, stop)
        fill(cache, ["large"], size)

    with Child(stop_with_room_found) as child:
        assert child.wait() == "stopped"
        assert put_until_full(client) > 4 * MB
        assert child.send(signal.SIGCONT) == "done"
    assert all_taken(directory, "disk", client) <= 2 * BUDGET + margin(2 * BUDGET)
