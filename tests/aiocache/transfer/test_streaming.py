"""A `StreamingDataset` without an end, behind a DataLoader's workers."""

import itertools

import pytest

import aiocache.transfer as tq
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
