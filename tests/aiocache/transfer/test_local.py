"""Processes, budgets, lifetime and damage on one machine."""

import multiprocessing
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import aiocache.transfer as tq
from aiocache import CacheError, CorruptDataError, FormatError, SyncCache
from aiocache.transfer._local import journal
from tests.aiocache.transfer.support import (
    everything,
    fetch,
    files,
    numbered,
    numbers,
    open_queue,
    set_budgets,
)
from tests.support import KB, MB, ROOT, allocated, in_forks, own_folder, python, run_python

PRELUDE = """
        import os, sys, numpy as np, aiocache.transfer as tq
        from tests.aiocache.transfer.support import *
"""


def mapping_of(array):
    address = array.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= address < stop:
            return line
    return None


def test_contiguous_rows_are_a_private_mapping(client):
    meta = client.put({"x": torch.ones(8, 10_000), "r": [np.ones(9999)] * 8}, partition_id="p")
    data = client.get_data(meta[1:6])
    for array in (data["x"].numpy(), data["r"][2]):
        assert " rw-p " in mapping_of(array) and "-block-" in mapping_of(array)


def test_many_processes_produce_and_consume(client, monkeypatch):
    monkeypatch.setattr(journal, "SLACK", 2 * KB)

    def work(number):
        seen = []
        for n in range(number * 200, number * 200 + 200, 2):
            client.put(numbered(n, n + 2, 10_000 if n % 10 == 0 else 4), None, "p")
            for _ in range(2):
                seen += numbers(client.get_data(meta := fetch(client, 1)))
                client.clear_samples(meta)
        return seen

    assert sorted(n for seen in in_forks(4, work) for n in seen) == list(range(800))
    assert everything(client).size == 0 and len(files(client, 0, "block")) == 1


def test_the_journal_and_the_ledger_stay_bounded(monkeypatch):
    monkeypatch.setattr(journal, "SLACK", 16 * KB)
    client = open_queue(sampler="RankAwareSampler")
    client.put({"other": [0]}, partition_id="p")  # One row that stays must not keep the rest.
    for number in range(1500):
        client.put(numbered(0, 8, 64), partition_id="p")
        meta = fetch(client, 8, sampling_config={"dp_rank": 0, "batch_index": number})
        meta.update_custom_meta([{"n": number}] * 8)
        client.set_custom_meta(meta)
        client.clear_samples(meta)
        assert allocated(files(client, 0, "journal")) <= 40 * KB
    assert len(files(client, 0, "block")) <= 2
    with pytest.raises(tq.EvictedError):
        fetch(client, 8, sampling_config={"dp_rank": 0, "batch_index": 3})


def test_a_large_dump_is_not_rewritten_often_and_shrinks_with_the_queue(client, monkeypatch):
    monkeypatch.setattr(journal, "SLACK", 4 * KB)
    for n in range(60):
        client.clear_samples(client.put(numbered(0, 200), partition_id=f"emptied {n}"))
    journals = set()
    for _ in range(20):
        client.clear_samples(client.put(numbered(0, 1, 20_000), partition_id="p"))
        journals.update(files(client, 0, "journal"))
    assert len(journals) <= 2
    for _ in range(100):
        client.put({str(field): [0] for field in range(200)}, partition_id="p")
    assert allocated(files(client, 0, "journal")) > 800 * KB
    client.clear_partition("p")
    assert allocated(files(client, 0, "journal")) < 400 * KB


def test_processes_come_and_go_on_a_named_queue():
    def work(number):
        for n in range(number * 10, number * 10 + 10):
            open_queue(name="q").put(numbered(n, n + 1, 20_000), partition_id="p")
            tq.close()

    in_forks(4, work)
    client = open_queue(name="q")
    assert sorted(numbers(client.get_data(fetch(client, 40)))) == list(range(40))


def test_jobs_meet_only_by_name(monkeypatch):
    job = PRELUDE + "        print(open_queue().put(numbered(0, 2), None, 'p').global_indexes)"
    first = python(job + "; sys.stdout.flush(); input()")
    assert first.stdout.readline() == run_python(job) == "[0, 1]\n"
    first.communicate("\n")
    monkeypatch.setenv("AIOCACHE_QUEUE", "../a name/\n")
    assert [run_python(job), run_python(job)] == ["[0, 1]\n", "[2, 3]\n"]
    assert everything(tq.get_client()).size == 4


def test_a_spawned_child_joins_with_its_parents_folder_and_sampler(tmp_path):
    client = open_queue(directory=tmp_path / "own", sampler=tq.GRPOGroupNSampler(2))
    client.clear_samples(client.put(numbered(0, 4), partition_id="p")[0])
    code = PRELUDE + "        print(fetch(tq.get_client(), 2).global_indexes)"
    assert run_python(code) == "[2, 3]\n"


def test_init_explains_itself(tmp_path):
    with pytest.raises(CacheError, match="init"):
        tq.get_client()
    for options in ({"backend": "redis"}, {"name": ""}, {"sampler": "Unknown"}):
        with pytest.raises(ValueError):
            tq.init(**options)
    with pytest.raises(TypeError, match="name='jobs'"):
        tq.init("jobs")
    (tmp_path / "file").touch()
    with pytest.raises(CacheError, match="directory="):
        tq.init(directory=tmp_path / "file")

    class Mine(tq.SequentialSampler):
        pass

    tq.init({"controller": {"sampler": Mine, "polling_mode": True}, "backend": {"any": 1}})
    assert fetch(tq.get_client(), 1).size == 0
    child = python(PRELUDE + "        fetch(tq.get_client(), 1)")
    assert "Mine, and a queue stores no code" in child.communicate()[1]


@pytest.mark.parametrize("width", [1000, 30_000])
def test_rows_spill_then_put_waits_and_nothing_is_dropped(directory, width):
    set_budgets(directory, shared="1MiB", disk="2MiB")
    client, metas = open_queue(), []
    with pytest.raises(tq.QueueFullError, match="clear_samples"):
        for n in range(1000):
            metas.append(client.put(numbered(n, n + 1, width), None, "p", timeout=0.01))
    assert 0.8 * MB < sum(path.stat().st_size for path in files(client, 0, "block")) <= MB
    assert 1.7 * MB < sum(path.stat().st_size for path in files(client, 1, "block")) <= 2 * MB
    with SyncCache(directory) as cache:
        for n in range(40):
            cache.put(str(n), bytes(100 * KB))
        cache.clear()
    assert numbers(client.get_data(everything(client))) == list(range(len(metas)))
    with pytest.raises(tq.QueueFullError, match="larger than both"):
        client.put(numbered(0, 3, MB // 8), None, "p", timeout=None)

    def work(number):
        if number:
            return client.put(numbered(0, 1, width), None, "q", timeout=60).size
        return client.clear_partition("p")

    assert in_forks(2, work) == [None, 1]


def test_a_parked_queue_keeps_all_that_it_knew(directory):
    client = open_queue(name="q")
    meta = client.put(numbered(0, 4, 50_000), partition_id="p")
    meta.update_custom_meta([{"n": n} for n in range(4)])
    client.put({"y": list("abcd")}, meta)
    fetch(client, 1)
    lease = client.lease(["x"], 1, "p", "t")
    lease.__enter__()
    held, memory = client.get_data(meta), files(client, 0)
    tq.close()
    assert not any(path.exists() for path in memory) and numbers(held) == [0, 1, 2, 3]
    with SyncCache(directory) as cache:
        cache.clear()
    client = open_queue(name="q")
    data = client.get_data(rest := fetch(client, 3, ["x", "y"]))
    assert numbers(data) == [each["n"] for each in rest.custom_meta] == [1, 2, 3]
    assert data["y"] == list("bcd")
    client.clear_partition("p")
    tq.close()
    assert not list(own_folder(directory).glob("queues/*"))


def flip(path):
    raw = bytearray(path.read_bytes())
    raw[-9] ^= 1
    path.write_bytes(raw)


@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: os.truncate(path, 5000)])
def test_a_damaged_block_is_an_error_for_its_own_rows(directory, harm):
    set_budgets(directory, shared="1MiB")
    client = open_queue()
    bad, good = (client.put(numbered(n, n + 2, MB // 8), None, "p") for n in (0, 2))
    harm(files(client, 1, "block")[0])
    with pytest.raises(CorruptDataError, match="block-1"):
        client.get_data(bad)
    client.clear_samples(bad)
    assert numbers(client.get_data(good)) == [2, 3]


def test_a_newer_or_damaged_ledger_is_refused_and_left_alone(directory):
    open_queue(name="q").put(numbered(0, 2), partition_id="p")
    tq.close()
    (path,) = own_folder(directory).glob("queues/*/ledger")
    sound = path.read_bytes()
    for error, raw in [(FormatError, b"AIOQUEU9" + sound[8:]), (CorruptDataError, sound[:-1])]:
        path.write_bytes(raw)
        with pytest.raises(error, match="ledger"):
            tq.init(name="q")
        assert path.read_bytes() == raw
    path.write_bytes(sound)
    client = open_queue(name="q")
    assert numbers(client.get_data(fetch(client, 2))) == [0, 1]


def with_own_shm(size):
    script = f'mount -t tmpfs -o size={size} none /dev/shm && ulimit -n 1024 && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh"]


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")


@needs_root
def test_a_small_shm_and_few_descriptors():
    code = """
        client = open_queue()
        for n in range(1500):
            client.put(numbered(n, n + 1, 17_000), None, "p")
        held = [client.get_data(fetch(client, 1)) for _ in range(1500)]
        assert [numbers(data)[0] for data in held] == list(range(1500))
        assert numbers(client.get_data(everything(client))) == list(range(1500))
        status = os.statvfs("/dev/shm")
        assert status.f_bavail > status.f_blocks // 2
        with open("/dev/shm/hog", "wb", buffering=0) as hog:
            hog.write(bytes(64 << 20))
        for n in range(300):  # Now the journal itself must move.
            client.put(numbered(n, n + 1), None, "q")
        assert files(client, 1, "journal")
        if not os.fork():
            os._exit(numbers(client.get_data(fetch(client, 300, partition="q"))) != [*range(300)])
        assert os.wait()[1] == 0
    """
    run_python(PRELUDE + code, prefix=with_own_shm("64m"))


@needs_root
@pytest.mark.parametrize("width", [1000, 30_000])
def test_a_full_disk_refuses_puts_and_loses_nothing(tmp_path, width):
    code = """
        import subprocess, warnings
        folder, width = sys.argv[1], int(sys.argv[2])
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], check=True)
        set_budgets(folder, shared="4MB", disk="1GB")
        client, count = open_queue(name="q", directory=folder), 0
        try:
            while True:
                client.put(numbered(count, count + 1, width), None, "p", timeout=0)
                count += 1
        except tq.QueueFullError:
            assert count * width * 8 > 9 << 20
        with warnings.catch_warnings(record=True) as caught:
            tq.close()
        assert "could not be moved" in str(caught[0].message)
        client = open_queue(name="q", directory=folder)
        assert numbers(client.get_data(everything(client))) == list(range(count))
        client.clear_partition("p")
        for n in range(count // 2):
            client.put(numbered(n, n + 1, width), None, "p", timeout=0)
        client.clear_partition("p")
    """
    run_python(PRELUDE + code, tmp_path, width, prefix=with_own_shm("64m"))


@needs_root
def test_a_name_in_use_on_another_machine_is_refused():
    client = open_queue(name="q")
    client.put(numbered(0, 2), partition_id="p")
    other = python(PRELUDE + "        tq.init(name='q')", prefix=with_own_shm("64m"))
    assert "another /dev/shm" in other.communicate()[1]
    assert numbers(client.get_data(fetch(client, 2))) == [0, 1]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_workers_follow_step_and_a_rank_agrees(method):
    conf = tq.init(sampler=tq.RankAwareSampler())
    for start, partition in ((0, "p"), (100, "q")):
        tq.get_client().put({"x": torch.arange(start, start + 24)[:, None]}, None, partition)
    dataset = tq.StreamingDataset(conf, 4, 2, ["x"], "p", "t", 0, True)
    context = multiprocessing.get_context(method)
    with warnings.catch_warnings(action="ignore"):
        loader = DataLoader(
            dataset, None, num_workers=2, persistent_workers=True, multiprocessing_context=context
        )
        first, again = list(loader), list(loader)
        dataset.step("q")
        later = [n for data, _ in loader for n in numbers(data)]
    assert all(numbers(data) == meta.global_indexes for data, meta in first)
    assert sorted(n for data, _ in first for n in numbers(data)) == list(range(24))
    assert again == [] and sorted(later) == list(range(100, 124))
    mate = DataLoader(
        tq.StreamingDataset(conf, 4, 2, ["x"], "p", "t", 0, True), None, num_workers=2
    )
    assert [numbers(data) for data, _ in mate] == [numbers(data) for data, _ in first]


def test_a_dataset_waits_for_its_producer(client):
    batches = iter(tq.StreamingDataset(client, 2, 2, ["x"], "p", "t", 0, timeout=0.05))
    for n in (0, 2):
        client.put(numbered(n, n + 2), partition_id="p")
        assert numbers(next(batches)[0]) == [n, n + 1]
    with pytest.raises(TimeoutError, match="no batch of 2 rows"):
        next(batches)


def test_the_example():
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    lines = run_python(code, ROOT / "examples/transfer.py").splitlines()
    rewards = [float(line.split()[-1]) for line in lines if line.startswith("step")]
    assert len(rewards) == 12 and rewards[0] < 0.4 and rewards[-1] > 0.8
