"""More rows than Ray's object store holds."""

import pytest

import aiocache.transfer as tq
from tests.aiocache.transfer.support import numbered, numbers, open_queue
from tests.raycluster import RayCluster
from tests.support import MB

STORE, WIDTH = 80 * MB, 8 * MB // 8


def put(client, n, **options):
    return client.put(numbered(n, n + 1, WIDTH), partition_id="p", **options)


def test_rows_spill_past_the_store():
    with RayCluster(1, object_store=STORE) as cluster:
        cluster.connect()
        client = open_queue(backend="ray")
        metas = [put(client, n) for n in range(14)]
        assert numbers(client.get_data(tq.BatchMeta.concat(metas))) == list(range(14))
        tq.close()


def test_with_no_disk_to_spill_to_put_raises_and_nothing_is_dropped():
    disk_counts_as_full = {"RAY_local_fs_capacity_threshold": "0"}
    with RayCluster([disk_counts_as_full], object_store=STORE) as cluster:
        cluster.connect()
        client, metas = open_queue(backend="ray"), []
        with pytest.raises(tq.QueueFullError):
            metas.extend(put(client, n, timeout=0) for n in range(30))
        assert len(client.get_production_status(["x"], "p")[0]) == len(metas) > 0
        for n, meta in enumerate(metas):
            assert numbers(client.get_data(meta)) == [n]
            client.clear_samples(meta)
        assert numbers(client.get_data(put(client, 99))) == [99]
        tq.close()
