"""Loans cost no rows, no entries that could have stayed, and no time that grows with the rows."""

import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest

import aiocache.transfer as tq
from aiocache import SyncCache
from aiocache.stores import budgets, queues
from aiocache.stores.ipc import control_block, reaper
from aiocache.stores.ipc.locks import LockFile
from aiocache.stores.upkeep import lasting_capacity
from tests.aiocache.transfer.support import (
    everything,
    files,
    numbered,
    numbers,
    open_queue,
    set_budgets,
)
from tests.aiocache.transfer.test_budgets import (
    BUDGET,
    ENTRY,
    TIERS,
    childs_own_queue,
    fill_cache,
    killed_with_rows,
    one_tier,
    put_rows,
    queued,
)
from tests.aiocache.transfer.test_local import PRELUDE, needs_root, with_own_shm
from tests.stores.helpers import Child, fill, only, tiers_of
from tests.support import KB, MB, own_folder, run_python, until


@pytest.fixture
def no_reaper(monkeypatch):
    monkeypatch.setattr(reaper, "ensure", lambda *arguments: None)


def stop():
    signal.raise_signal(signal.SIGSTOP)


def blocks(directory):
    return sorted(own_folder(directory).glob("queues/*/block-*"))


def age(directory):
    for path in own_folder(directory).glob("queues/**/*"):
        os.utime(path, (0, 0))


@pytest.mark.usefixtures("no_reaper")
@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"?" * 24), os.unlink])
def test_rows_whose_host_is_unknown_are_left_for_a_day(directory, open_cache, monkeypatch, harm):
    """To this host, a live queue on another whose locks do not show looks like a killed one."""
    cache = open_cache(**one_tier(directory, "disk"))
    with monkeypatch.context() as patch:
        patch.setattr(control_block, "boot", lambda: "far away")
        killed_with_rows()
    before = blocks(directory)
    harm(*own_folder(directory).glob("queues/*/loan"))
    cache.stats()
    assert before and blocks(directory) == before
    age(directory)
    until(lambda: cache.stats() and not blocks(directory))


@pytest.mark.usefixtures("no_reaper")
def test_a_dead_queue_that_has_lost_its_lock_file_is_freed_in_the_end(directory, open_cache):
    cache = open_cache(**one_tier(directory, "disk"))
    killed_with_rows()
    os.unlink(*own_folder(directory).glob("queues/*/lock"))
    age(directory)
    until(lambda: queued(cache, "disk") == 0 and not blocks(directory))


@pytest.mark.usefixtures("no_reaper")
def test_a_slow_sweep_spares_a_queue_that_starts_again(directory, monkeypatch):
    """Children of a dead job inherit its queue's name, and `init` starts it afresh."""
    one_tier(directory, "disk")
    monkeypatch.setattr("secrets.token_hex", lambda _: str(directory))
    killed_with_rows()

    def sweep_slowly():
        remove, removed = queues.remove_folder, []
        queues.remove_folder = lambda folder: removed.append((stop(), remove(folder)))
        until(lambda: SyncCache(directory).close() or removed)

    def start_again():
        put_rows(client := childs_own_queue(), MB)
        stop()
        assert numbers(client.get_data(everything(client))) == [0, 1, 2, 3]
        tq.close()

    with Child(sweep_slowly) as sweeper:
        assert sweeper.wait() == "stopped"
        with Child(start_again) as job:
            time.sleep(0.5)  # Long enough to put its rows, if nothing makes it wait.
            assert (sweeper.send(signal.SIGCONT), job.wait()) == ("done", "stopped")
            assert job.send(signal.SIGCONT) == "done"


@pytest.mark.parametrize("tier", TIERS)
def test_a_cache_never_takes_the_join_lock_of_a_live_queue(directory, open_cache, tier):
    """If it were stopped there, nobody could join that queue."""
    cache = open_cache(**one_tier(directory, tier))
    put_rows(open_queue(), MB)

    def look():
        cache.stats()
        real = LockFile.try_lock
        LockFile.try_lock = lambda *given, **more: real(*given, **more) and not stop()
        cache.stats()

    with Child(look) as child:
        assert child.wait() == "done"


def test_a_link_among_the_queues_is_not_followed(directory, open_cache, tmp_path):
    cache = open_cache(**one_tier(directory, "disk"))
    put_rows(open_queue(), MB)
    (theirs := tmp_path / "theirs").mkdir()
    for name in ("block-1", "lock"):
        (theirs / name).touch()
    os.utime(theirs, (0, 0))
    (link := own_folder(directory) / f"queues/unnamed-{'0' * 16}").symlink_to(theirs)
    cache.stats()
    link.unlink()
    assert len(list(theirs.iterdir())) == 2


@pytest.mark.parametrize("tier", TIERS)
def test_a_process_without_descriptors_does_not_cancel_the_loans(directory, open_cache, tier):
    cache = open_cache(**one_tier(directory, tier))
    put_rows(open_queue(), 4 * MB)

    def review():
        log = getattr(tiers_of(cache), tier)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        log.review_loans()

    with Child(review) as child:
        assert child.wait() == "done"
    assert getattr(tiers_of(cache), tier).lent() >= 4 * MB


def test_borrowing_and_counting_do_not_list_the_blocks(directory, open_cache, monkeypatch):
    monkeypatch.setattr(queues, "_REVIEW", 0.0)
    cache, client = open_cache(shared=BUDGET), open_queue()
    listed = []
    for name in ("listdir", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: listed.append(path) or real(path))
    put_rows(client, 2 * MB)
    fill(cache, ["a"])
    assert queued(cache, "shared") >= 2 * MB
    client.clear_partition("p")
    assert "/dev/shm" not in listed


def test_a_queue_whose_folder_was_removed_counts_again_once_it_borrows(directory, open_cache):
    cache, client = open_cache(shared=BUDGET), open_queue()
    put_rows(client, MB)
    shutil.rmtree(directory)
    put_rows(client, MB)
    assert queued(cache, "shared") >= 2 * MB


def test_an_old_default_does_not_empty_a_cache_that_has_since_had_more(directory, monkeypatch):
    set_budgets(directory, shared=1)
    with monkeypatch.context() as patch:
        patch.setattr(budgets, "free_space", lambda path: 4 * MB)
        client = open_queue()
    with SyncCache(directory, memory=0, shared=0) as cache:
        fill(cache, range(400), ENTRY)
    put_rows(client, MB)
    with SyncCache(directory, memory=0, shared=0) as cache:
        assert cache.stats().disk.entries == 400


def test_nothing_is_evicted_for_room_that_the_index_takes(directory, open_cache):
    set_budgets(directory, disk=BUDGET)
    cache = open_cache(**only("shared", MB))
    fill(cache, range(5000), 8)
    entries = cache.stats().shared.entries
    (client := open_queue()).put(numbered(0, 1, 950 * KB // 8), None, "p", timeout=0)
    assert files(client, 1, "block") and cache.stats().shared.entries == entries


@needs_root
def test_rows_that_cannot_be_parked_leave_the_disk_as_it_was(tmp_path):
    code = """
        import subprocess, warnings
        from aiocache import SyncCache
        folder = sys.argv[1]
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder], check=True)
        set_budgets(folder, shared="16MB", disk="1GB")
        client = open_queue(name="q", directory=folder)
        for n in range(30):
            client.put(numbered(n, n + 1, 30_000), None, "p", timeout=0)
        with warnings.catch_warnings(record=True) as caught:
            tq.close()
        assert "could not be moved" in str(caught[0].message)
        with SyncCache(folder) as cache:
            assert cache.stats().disk.queued == 0
        assert os.statvfs(folder).f_bavail * 4096 > 3 << 20
        client = open_queue(name="q", directory=folder)
        assert numbers(client.get_data(everything(client))) == list(range(30))
        client.clear_partition("p")
    """
    quiet = "\n        from aiocache.stores.ipc import reaper; reaper.ensure = lambda *_: None"
    run_python(PRELUDE + quiet + code, tmp_path, prefix=with_own_shm("64m"))


def test_a_loan_that_cannot_be_recorded_does_not_keep_rows_from_the_disk(directory):
    put_rows(client := open_queue(name="q"), MB)
    loan = Path(client._backend()._files.path, "loan")
    loan.unlink(missing_ok=True)
    loan.mkdir()
    tq.close()
    assert len(blocks(directory)) == 4


@pytest.mark.parametrize("tier", TIERS)
def test_fetching_ahead_goes_by_what_queues_leave(directory, open_cache, tier):
    cache = open_cache(**one_tier(directory, tier))
    open_cache(**only(tier, BUDGET)).stats()
    alone = tiers_of(cache).holding_room()
    assert lasting_capacity(tiers_of(cache)) == (tier, BUDGET, 0)
    put_rows(open_queue(), 6 * MB)
    assert tiers_of(cache).holding_room() <= alone // 3
    assert fill_cache(cache) <= lasting_capacity(tiers_of(cache)).budget <= 2 * MB
    assert "of transfer queues" in lasting_capacity(tiers_of(cache)).describe()
