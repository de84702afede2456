"""A process dies, or is interrupted, before each thing that it does to a file."""

import functools
import itertools
import os
import signal
import subprocess
import sys

import pytest

import aiocache.transfer as tq
from aiocache import CacheError, CacheWarning, SyncCache
from aiocache._process.files import File
from aiocache.stores.ipc import membership, reaper
from aiocache.stores.log import media
from aiocache.transfer._ledger.ledger import Ledger
from aiocache.transfer._local import backend, journal
from tests.aiocache.transfer.support import everything, fetch, files, numbered, numbers, open_queue
from tests.support import own_folder, python, until

WIDE = 20_000


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    raise KeyboardInterrupt


def arm(step, strike, patch=setattr):
    """Strike before, in the middle of, or after the `step`-th effect."""
    count = itertools.count()

    def tick():
        if next(count) == step:
            strike()

    def guard(owner, name):
        real = getattr(owner, name)

        def guarded(*arguments):
            tick()
            if name == "write":
                real(*arguments[:2], bytes(arguments[2])[: len(arguments[2]) // 2])
                tick()
            result = real(*arguments)
            tick()
            return result

        patch(owner, name, guarded)

    guard(File, "write"), guard(Ledger, "apply"), guard(os, "replace"), guard(os, "sendfile")
    guard(media.SharedMedium, "unlink"), guard(media.FolderMedium, "unlink")


def is_killed_at(step, work, first=lambda: None):
    if not (pid := os.fork()):
        code = 1
        try:
            first()
            arm(step, die)
            work()
            code = 0
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def busy_life(client):
    meta = client.put(numbered(0, 2, WIDE), partition_id="p")
    client.put({"y": ["a", "b"], "z": [1, 2]}, meta)
    with client.lease(["x"], 2, "p", "t") as leased:
        client.clear_samples(leased)


def audit(client):
    """Each put is there whole or not at all, no row is stuck in a lease, and nothing leaks."""
    if everything(client).size:
        assert numbers(client.get_data(fetch(client, 2, timeout=0))) == [0, 1]
        rest = everything(client, ["y", "z"])
        assert client.get_data(rest) in ({}, {"y": ["a", "b"], "z": [1, 2]})
    client.clear_partition("p")
    storage = client._backend()._journal.ledger.storage
    assert not storage.reserved and not storage.pieces and not storage.garbage
    assert sum(path.stat().st_size > WIDE * 8 for path in files(client, 0, "block")) == 0
    assert len(files(client, 0, "journal")) <= 2
    for loan, used in zip(client._backend()._files.loans, storage.used, strict=True):
        assert used <= loan._lender.lent() <= used + 2 * loan._step


@pytest.fixture(params=["frames", "dumps"])
def _journal_style(request, monkeypatch):
    if request.param == "dumps":
        monkeypatch.setattr(journal.Journal, "_is_wasteful", lambda self, length: True)


@pytest.mark.usefixtures("_journal_style")
def test_a_kill_at_every_step(client):
    for step in itertools.count():
        killed = is_killed_at(step, lambda: busy_life(client), client._backend)
        audit(client)
        if not killed:
            break
    assert step > 40


@pytest.mark.usefixtures("_journal_style")
def test_ctrl_c_at_every_step_of_a_put(client):
    for step in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            arm(step, interrupt, patch.setattr)
            try:
                meta = client.put(numbered(0, 2, WIDE), partition_id="p")
                client.put({"y": ["a", "b"], "z": [1, 2]}, meta)
            except KeyboardInterrupt:
                meta = None
        audit(client)
        if meta:
            break
    assert step > 15


def test_a_kill_at_every_step_of_parking_and_unparking(monkeypatch):
    monkeypatch.setattr(reaper, "ensure", lambda *arguments: None)

    def produce():
        open_queue(name="q").put({**numbered(0, 2, WIDE), "y": ["a", "b"]}, partition_id="p")

    for step in itertools.count():
        killed = is_killed_at(step, lambda: (tq.close(), tq.init(name="q")), produce)
        membership.leftovers(remove=True)
        client = open_queue(name="q")
        data = client.get_data(fetch(client, 2, ["x", "y"], timeout=0))
        assert numbers(data) == [0, 1] and data["y"] == ["a", "b"]
        assert len(files(client, 0, "block") + files(client, 1, "block")) == 1
        client.clear_partition("p")
        tq.close()
        if not killed:
            break
    assert step > 15


KILLED_JOB = """
    import os, sys
    from aiocache.stores.ipc import reaper
    from tests.aiocache.transfer.support import *
    if sys.argv[2] == "alone":
        reaper.ensure = lambda *arguments: None
    client = open_queue(name=sys.argv[1] or None)
    client.put(numbered(0, 4, 50_000), None, "p")
    print(*files(client, 0), flush=True)
    os.kill(os.getpid(), 9)
"""


def killed_job(name, reaped="reaped"):
    paths = python(KILLED_JOB, name, reaped, stderr=subprocess.DEVNULL).communicate()[0].split()
    assert len(paths) == 4
    return lambda: not any(map(os.path.exists, paths))


def test_the_reaper_parks_a_named_queue_and_frees_an_unnamed_one(directory):
    until(killed_job("q")), until(killed_job(""))
    assert [path.name[:6] for path in own_folder(directory).glob("queues/*")] == ["named-"]
    with SyncCache(directory) as cache:
        cache.clear()
    client = open_queue(name="q")
    assert numbers(client.get_data(fetch(client, 4))) == [0, 1, 2, 3]


def test_a_named_queue_that_lost_its_memory_says_so():
    for path in python(KILLED_JOB, "q", "alone").communicate()[0].split():
        os.unlink(path)
    with pytest.warns(CacheWarning, match="starts empty"):
        assert open_queue(name="q").get_partition_list() == []


def test_the_next_job_frees_what_no_reaper_did(directory):
    is_gone = killed_job("", "alone")

    def is_alone():
        tq.close()
        tq.init()
        return len(list(own_folder(directory).glob("queues/*"))) == 1

    until(is_alone)  # Another job's sweep may have the dead one's lock for a moment.
    until(is_gone)


def test_a_stopped_writer_stops_no_reader_and_is_named(client, monkeypatch):
    meta = client.put(numbered(0, 2), partition_id="p")
    code = """
        import os, signal, aiocache.transfer as tq
        tq.get_client()._backend()._change(lambda ledger: os.kill(os.getpid(), signal.SIGSTOP))
    """
    stopped = python(code, stdout=sys.__stdout__)
    try:
        os.waitpid(stopped.pid, os.WUNTRACED)
        assert numbers(client.get_data(meta)) == [0, 1] and everything(client).size == 2
        with monkeypatch.context() as patch, pytest.raises(CacheError, match="stopped"):
            patch.setattr(backend, "LOCK_WAIT", 0.05)
            fetch(client, 2)
    finally:
        stopped.kill()
        stopped.communicate()
    assert fetch(client, 2).size == 2


def keyed_state():
    tags = tq.kv_list("p")["p"]
    return tags, numbers(tq.get_client().get_data(everything(tq.get_client())))


def put_keys(start, stop):
    keys = list(map(str, range(start, stop)))
    tq.kv_batch_put(keys, "p", numbered(start, stop, WIDE), [{"n": start}] * len(keys))


@pytest.mark.parametrize("work", ["put", "load"])
def test_a_put_of_keys_or_a_load_is_whole_or_absent_and_leaks_nothing(client, tmp_path, work):
    for start in range(0, 8, 2):
        put_keys(start, start + 2)
    after, folder = keyed_state(), tmp_path / "saved"
    tq.save_checkpoint(folder)
    act = (lambda: put_keys(6, 8)) if work == "put" else lambda: tq.load_checkpoint(folder)
    for step in itertools.count():
        tq.kv_clear(["6", "7"], "p")
        before, killed = keyed_state(), is_killed_at(step, act, tq.kv_list)
        assert keyed_state() in ([before, after] if killed else [after])
        if not killed:
            break
    client.clear_partition("p")
    assert step > 5 and not files(client, 0, "block")


@pytest.mark.parametrize("existing", [False, True])
def test_a_killed_save_leaves_the_last_checkpoint(client, tmp_path, existing):
    for step in itertools.count():
        folder = tmp_path / str(step) / "saved"
        client.clear_partition("p"), put_keys(0, 2)
        states = [keyed_state()] * existing
        if existing:
            tq.save_checkpoint(folder)
        put_keys(2, 4), states.append(keyed_state())
        killed = is_killed_at(step, functools.partial(tq.save_checkpoint, folder), tq.kv_list)
        if existing or folder.exists() or not killed:
            tq.load_checkpoint(folder)
            assert keyed_state() in (states if killed else states[-1:])
        tq.save_checkpoint(folder)
        assert len(list(folder.parent.rglob("*"))) == 4
        if not killed:
            break
    client.clear_partition("p")
    assert step > 5 and not files(client, 0, "block")


def test_rows_that_are_cleared_during_a_save_are_still_in_it(client, tmp_path, monkeypatch):
    put_keys(0, 2)
    state, locate = keyed_state(), backend.LocalBackend.locate

    def clearing(*arguments):
        client.clear_partition("p")
        return locate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(backend.LocalBackend, "locate", clearing)
        tq.save_checkpoint(tmp_path / "saved")
    assert not files(client, 0, "block")
    tq.load_checkpoint(tmp_path / "saved")
    assert keyed_state() == state
