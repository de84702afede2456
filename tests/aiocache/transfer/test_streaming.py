"""A `StreamingDataset` without an end, behind a DataLoader's workers."""

import itertools
import random

import pytest
from tensordict import TensorDict

import aiocache.transfer as tq
from tests.aiocache.transfer import kinds
from tests.aiocache.transfer.support import numbered, numbers

DataLoader = pytest.importorskip("torch.utils.data").DataLoader


def loader_of(dataset, workers, **options):
    options |= {"num_workers": workers, "multiprocessing_context": "fork", "timeout": 20}
    return DataLoader(dataset, batch_size=None, **options)


def take(batches, count):
    return [row for data, _ in itertools.islice(batches, count) for row in numbers(data)]


def test_no_batch_is_stuck_behind_a_worker_that_waits(client):
    """On-policy training puts no more rows until it has had these."""
    dataset = tq.StreamingDataset(None, 4, 2, ["x"], "p", "t", 0)
    batches = iter(loader_of(dataset, 2))
    for start in (0, 12):
        client.put(numbered(start, start + 12), partition_id="p")
        assert take(batches, 6) == list(range(start, start + 12))
    dataset.step("over")


@pytest.mark.parametrize("workers", [1, 2])
def test_requests_left_from_one_step_take_no_rows_of_the_next(client, workers):
    dataset = tq.StreamingDataset(None, 2, 2, ["x"], "0", "t", 0)
    loader = loader_of(dataset, workers, persistent_workers=True)
    for step in range(3):
        client.put(numbered(0, 8), partition_id=str(step))
        assert take(loader, 4) == list(range(8))
        dataset.step(str(step + 1))


def test_without_workers_an_iteration_follows_step(client):
    dataset = tq.StreamingDataset(None, 2, 2, ["x"], "0", "t", 0, timeout=20)
    batches = iter(dataset)
    for step in range(2):
        client.put(numbered(step, step + 2), partition_id=str(step))
        assert take(batches, 1) == [step, step + 1]
        dataset.step(str(step + 1))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_repeats_a_steps_batches_even_once_they_are_cleared(client, workers):
    dataset = tq.StreamingDataset(None, 4, 3, ["x"], "0", "t", 0, timeout=20)
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    loader = tq.StreamingDataLoader(dataset, workers, **options)
    for step in range(2):
        client.put(numbered(step, step + 8), partition_id=str(step))
        for _ in range(2):
            assert take(loader, 4) == list(range(step, step + 8))
            client.clear_partition(str(step))
            loader.reset()
        assert len(loader.get_buffer()) == (0 if workers else 2)
        loader.step(str(step + 1))
        assert not loader.get_buffer()


def test_reset_is_refused_where_nothing_could_repeat_the_batches(client):
    loader = tq.StreamingDataLoader(tq.StreamingDataset(None, 2, 2, ["x"], "p", "t", 0), 1)
    with pytest.raises(ValueError, match="persistent_workers"):
        loader.reset()


def test_hooks_fetch_and_split(client):
    def fetch(tq_client, data_fields, batch_size, partition_id, task_name, **_):
        meta = tq_client.get_meta(data_fields, batch_size, partition_id, task_name=task_name)
        return (tq_client.get_data(meta) if meta else None), meta

    def backwards(data, meta, micro_batch_size):
        return [({"x": data["x"][::-1]}, meta)]

    client.put(numbered(0, 4), partition_id="p")
    dataset = tq.StreamingDataset(None, 2, 1, ["x"], "p", "t", 0, True, fetch, backwards)
    assert take(dataset, 9) == [1, 0, 3, 2]


@pytest.mark.parametrize("kind", ["boxed jagged columns", "boxed values", "strided", "strings"])
def test_kept_batches_are_split_by_rows(client, kind):
    column, rows = kinds.make(kind, random.Random(1), 5)
    client.put(TensorDict({"f": column}, 5) if "boxed" in kind else {"f": column}, None, "p")
    dataset = tq.StreamingDataset(None, 5, 2, ["f"], "p", "t", 0, True)
    for at, (data, _) in zip((0, 2, 4), tq.StreamingDataLoader(dataset), strict=True):
        kinds.check(kind, data, rows[at : at + 2])


def test_a_write_to_a_batch_is_not_repeated(client):
    client.put(numbered(0, 2), partition_id="p")
    loader = tq.StreamingDataLoader(tq.StreamingDataset(None, 2, 2, ["x"], "p", "t", 0, True))
    for data, _ in loader:
        data["x"] += 5
    loader.reset()
    assert take(loader, 9) == [0, 1]
