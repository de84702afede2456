"""The driver, with stand-ins for agents that do what a small real cluster cannot be made to."""

import concurrent.futures
import contextlib
from types import SimpleNamespace

import pytest

ray = pytest.importorskip("ray")

from aiocache.cluster import _driver  # noqa: E402
from aiocache.cluster._cache_spec import CacheSpec  # noqa: E402
from aiocache.cluster._driver import _batches  # noqa: E402
from aiocache.cluster._messages import BatchResult, Heartbeat, Totals  # noqa: E402
from aiocache.cluster._ray import Node  # noqa: E402


class Agent:
    """It answers at once, or fails every call with `error`."""

    def __init__(self, error=None):
        self.error, self.calls = error, 0
        self.fill = self._method(lambda some, _: BatchResult(Totals(len(some)), done=some, size=1))
        self.audit = self._method(lambda *_: BatchResult())
        self.heartbeat = self._method(lambda: Heartbeat(0, []))

    def _method(self, answer):
        def remote(*args):
            self.calls += 1
            assert self.calls < 5000, "the driver goes round in circles"
            reply = concurrent.futures.Future()
            reply.set_exception(self.error) if self.error else reply.set_result(answer(*args))
            return SimpleNamespace(future=lambda: reply)

        return SimpleNamespace(remote=remote)


def run(agents, count):
    names = [str(n) for n in range(len(agents))]
    pool = SimpleNamespace(
        agents=agents,
        names=names,
        absent=[],
        nodes=[Node(name, name, 1) for name in names],
        replicate=False,
        warn=lambda *_: None,
        kill=lambda _: None,
    )
    with contextlib.closing(_driver.Dispatcher(pool, CacheSpec(None).keys(), print)) as driver:
        driver.run(_batches(f"https://host/{n}" for n in range(count)))
    assert driver.totals() == Totals(downloaded=count)
    return driver


def test_it_ends_though_the_next_heartbeat_is_due_before_the_last_is_answered(monkeypatch):
    monkeypatch.setattr(_driver, "_HEARTBEAT_SECONDS", 0)
    monkeypatch.setattr(_driver, "_MAX_HEARTBEAT_RATE", 1e12)
    assert run([Agent(), Agent()], 10).lost() == []


def test_an_agent_that_ray_kills_for_memory_is_a_lost_node():
    error = ray.exceptions.OutOfMemoryError("The node is running low on memory.")
    assert run([Agent(), Agent(error), Agent()], 100).lost() == ["1"]


def test_over_many_nodes_a_call_still_carries_many_objects(monkeypatch):
    monkeypatch.setattr(_driver, "_HEARTBEAT_SECONDS", 1000)
    agents = [Agent() for _ in range(500)]
    run(agents, 50_000)
    assert sum(agent.calls for agent in agents) < 50_000 / 4
