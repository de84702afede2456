"""A worker's memory does not follow the number of samples. The benchmarks go further."""

import tarfile
import tracemalloc

import pytest

from aiocache.datasets import IndexedShardDataset, ShardDataset
from aiocache.datasets._shards import shard
from tests.support import KB, in_forks


def peak_of_a_worker(dataset):
    def work(_):
        tracemalloc.start()
        return sum(1 for _ in dataset), tracemalloc.get_traced_memory()[1]

    [(count, peak)] = in_forks(1, work)
    assert count == len(dataset)
    return peak


@pytest.mark.parametrize(
    ("reader", "options"),
    [(IndexedShardDataset, {}), (ShardDataset, {"index": True, "shuffle": True})],
)
def test_ten_times_the_samples_take_no_more_private_memory(
    cache, tmp_path, monkeypatch, reader, options
):
    # So that the smaller shard already fills all that is bounded.
    for name in ("_FIRST", "_NEAR", "CHUNK"):
        monkeypatch.setattr(shard, name, 256 * KB)
    headers = [tarfile.TarInfo(f"{n:08}.cls").tobuf(tarfile.USTAR_FORMAT) for n in range(20_000)]
    peaks = []
    for count in (2000, 20_000):
        (path := tmp_path / f"{count}.tar").write_bytes(b"".join(headers[:count]) + bytes(1024))
        peaks.append(peak_of_a_worker(reader(path, cache=cache, **options)))
    assert peaks[1] - peaks[0] < 16 * 18_000
