"""verl's way with the queue, beside the real TransferQueue."""

import inspect

import pytest

import aiocache.transfer as tq
from tests.aiocache.transfer import verl_pattern
from tests.raycluster import RayCluster

peer = pytest.importorskip("transfer_queue")


def test_every_export_is_here_and_takes_the_same_arguments():
    assert set(peer.__all__) <= set(tq.__all__)
    for name in set(peer.__all__) - {"TransferQueueClient", "BatchMeta", "StorageKeyNotFoundError"}:
        theirs, ours = (list(inspect.signature(getattr(m, name)).parameters) for m in (peer, tq))
        assert ours[: len(theirs)] == theirs, name


def test_actors_on_two_nodes_meet_and_get_transfer_queues_answers(tmp_path):
    with RayCluster(2, cpus=3) as cluster:
        ray, nodes = cluster.connect(), [node.id for node in cluster.nodes]
        runner = verl_pattern.on(nodes[1], verl_pattern.Runner).remote()
        ours, theirs = (
            ray.get(runner.train.remote(package, nodes, tmp_path / package), timeout=240)
            for package in ("aiocache.transfer", "transfer_queue")
        )
    for mine, other in zip(ours, theirs, strict=True):
        assert mine == other
