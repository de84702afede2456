"""Answers at start-up, while Ray still lists every node as alive. No cluster is started."""

import concurrent.futures
import types

import pytest

pytest.importorskip("ray")

import ray

from aiocache import CacheError, CacheWarning
from aiocache.cluster import _ray

NODES = [_ray.Node(name, name, 1) for name in "ab"]


def results_with(error, monkeypatch):
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "NodeID": n.id} for n in NODES])
    answered, failed = concurrent.futures.Future(), concurrent.futures.Future()
    answered.set_result("hello"), failed.set_exception(error)
    calls = [types.SimpleNamespace(future=lambda f=f: f) for f in (answered, failed)]
    return _ray.results_of(NODES, calls)


def test_a_node_whose_agent_has_died_is_left_out(monkeypatch):
    with pytest.warns(CacheWarning, match="Node b is left out"):
        assert results_with(ray.exceptions.ActorDiedError(), monkeypatch) == ["hello", None]


def test_an_agent_that_cannot_be_made_is_an_error(monkeypatch):
    with pytest.raises(CacheError, match="On node b"):
        results_with(ray.exceptions.RayActorError(actor_init_failed=True), monkeypatch)
