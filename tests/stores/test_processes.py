"""Who makes, shares and frees a cache: many processes, two jobs, two users, the reaper."""

import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from aiocache import SyncCache
from aiocache._core import keys
from aiocache.stores import upkeep
from aiocache.stores.folder import Folder
from aiocache.stores.ipc import membership
from aiocache.stores.ipc.control_block import CONTROL, REAPER
from aiocache.stores.ipc.locks import LockFile
from aiocache.stores.log.media import SharedMedium
from aiocache.stores.tiers import Tiers
from tests.stores.helpers import Child, fill, present, tiers_of
from tests.support import in_forks, own_folder, shm_files, until


def test_sixteen_processes_create_one_cache_at_once(directory):
    def work(me):
        with SyncCache(directory, shared="8MB", disk="8MB") as cache:
            fill(cache, [me])
            made = cache.get_or_put("once", lambda: str(me).encode())
            return made, tiers_of(cache).session.folder.settings["id"]

    assert len(set(in_forks(16, work))) == 1
    assert not shm_files(directory)
    with SyncCache(directory) as cache:
        assert len(present(cache, range(16))) == 16 and cache.verify().ok


def test_processes_that_come_and_go_leave_nothing(directory, no_reaper):
    def work(me):
        for turn in range(15):
            with SyncCache(directory) as cache:
                fill(cache, [f"{me} {turn}"])
                assert present(cache, [f"{me} {turn}"])

    in_forks(4, work)
    assert not shm_files(directory)
    with SyncCache(directory) as cache:
        assert cache.stats().disk.entries == 60


@pytest.mark.parametrize("first_out", ["the maker", "the joiner"])
def test_either_of_two_jobs_may_exit_first(directory, first_out):
    def job():
        with SyncCache(directory, disk=0) as cache:
            fill(cache, ["theirs"])
            signal.raise_signal(signal.SIGSTOP)
            assert present(cache, ["ours", "theirs"]) == ["ours", "theirs"]

    with Child(job) as maker:
        assert maker.wait() == "stopped"
        with SyncCache(directory, disk=0) as cache:
            fill(cache, ["ours"])
            assert cache.stats().handles == 2
            if first_out == "the maker":
                assert maker.send(signal.SIGCONT) == "done"
            assert present(cache, ["theirs"])
        if first_out == "the joiner":
            assert maker.send(signal.SIGCONT) == "done"
    assert not shm_files(directory)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become two users")
def test_two_users_share_a_directory_and_nothing_else(no_reaper):
    directory = Path(tempfile.mkdtemp())
    directory.chmod(0o1777)

    def work(me):
        os.setuid(60000 + me)
        with SyncCache(directory) as cache:
            fill(cache, [me])
            until(lambda: len(list(directory.iterdir())) == 2)
            [theirs] = set(directory.iterdir()) - {own_folder(directory)}
            assert not os.access(theirs, os.R_OK)
        with SyncCache(directory) as cache:
            return present(cache, range(2)), membership.leftovers()

    try:
        assert in_forks(2, work) == [([0], {}), ([1], {})]
    finally:
        shutil.rmtree(directory)


def killed_job(directory):
    def job():
        cache = SyncCache(directory)
        fill(cache, range(20))
        assert cache.stats().disk.entries == 0
        signal.raise_signal(signal.SIGKILL)

    with Child(job) as child:
        assert child.wait() == "killed"


def test_the_reaper_finishes_a_killed_job_s_writes_and_frees_its_memory(directory, no_janitor):
    killed_job(directory)
    membership.leftovers(remove=True)  # As any other cache does when it opens.
    until(lambda: not shm_files(directory))
    with SyncCache(directory, shared=0) as cache:
        assert len(present(cache, range(20))) == 20


@pytest.fixture
def as_the_reaper(directory):
    """Its lock keeps any other job on the machine from sweeping up what a killed one left."""
    name = Folder(str(directory)).machine_name()
    with contextlib.closing(membership.Membership(name).locks):
        held = LockFile(lambda: SharedMedium(name).open(CONTROL))
        assert held.try_lock(REAPER)
    with contextlib.closing(held):
        yield


def test_a_job_that_starts_while_the_reaper_works_sets_the_budgets(
    directory, open_cache, as_the_reaper, no_janitor, monkeypatch
):
    killed_job(directory)
    membership.leftovers(remove=True)
    close, restarted = Tiers.close, []

    def restart_then_close(tiers):
        restarted.append(open_cache(shared=8_000_000, disk=9_000_000))
        close(tiers)

    with monkeypatch.context() as patch:
        patch.setattr(Tiers, "close", restart_then_close)
        upkeep.reap(str(directory), Folder(str(directory)).machine_name())
    stats = restarted[0].stats()
    assert (stats.shared.budget, stats.disk.budget, stats.disk.entries) == (8e6, 9e6, 20)


def reapers(directory):
    def is_reaper(path):
        try:
            return os.fsencode(directory) in path.read_bytes().split(b"\0")
        except OSError:
            return False

    return list(filter(is_reaper, Path("/proc").glob("[0-9]*/cmdline")))


def test_one_reaper_serves_a_cache_and_goes_with_it(open_cache, directory):
    caches = [open_cache(), open_cache()]
    until(lambda: len(reapers(directory)) == 1)
    for cache in caches:
        cache.close()
    until(lambda: not reapers(directory))


def test_without_a_reaper_the_next_cache_frees_what_was_left(
    directory, tmp_path, no_reaper, no_janitor
):
    killed_job(directory)
    SyncCache(tmp_path / "another").close()
    until(lambda: not shm_files(directory))


def test_what_was_left_is_not_reused_for_a_new_folder(directory, no_reaper, no_janitor):
    killed_job(directory)
    shutil.rmtree(directory)
    with SyncCache(directory) as cache:
        assert present(cache, range(20)) == []


def test_a_killed_process_s_local_file_is_swept(open_cache, origin, directory):
    cache, url = open_cache(), origin.add("/o.jpg", b"x")
    cache.get(url)

    def hold():
        with cache.path(url):
            signal.raise_signal(signal.SIGSTOP)

    leases = own_folder(directory) / "leases"
    with Child(hold) as child:
        assert child.wait() == "stopped"
        cache.verify()
        assert len(list(leases.iterdir())) == 1
    cache.verify()
    assert not any(leases.iterdir())


def test_a_slot_that_was_half_emptied_is_not_taken_for_a_broken_disk(cache, no_janitor):
    fill(cache, ["k"])
    shared = tiers_of(cache).shared
    slot = shared.slot_of(keys.of_value("k"))
    assert len(list(shared.runs([slot]))) == 1
    assert list(shared.runs([(*slot[:2], 0, 0, 0, 0, 0)])) == []
