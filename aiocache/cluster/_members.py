"""The agents of one prefetch: one for each distinct cache among the nodes that take part."""

from __future__ import annotations

import concurrent.futures
import warnings

import aiocache
from aiocache.cluster import _placement, _ray
from aiocache.cluster._agent import RemoteAgent
from aiocache.cluster._messages import Hello, Roster
from aiocache.cluster._ray import ray
from aiocache.cluster._recipe import Recipe
from aiocache.errors import CacheError, CacheWarning

PLACEMENTS = ("replicate", "partition")
#: Seconds that agents get to close their caches. One that is killed loses nothing either.
_CLOSING = 10.0


class Members:
    """Ray ends the agents if the driver dies. Otherwise `close` does."""

    def __init__(self, recipe: Recipe, placement: str, tar: bool, resource: str) -> None:
        self.replicate = placement == "replicate"
        self._warned: set[str] = set()
        nodes = _ray.live_nodes(resource)
        self._started = [RemoteAgent.options(**_ray.pinned_to(node)).remote() for node in nodes]
        try:
            opening = [agent.open.remote(recipe, aiocache.__version__) for agent in self._started]
            hellos: list[Hello | None] = _ray.results_of(nodes, opening)
            #: The labels of the nodes that died before they could take part.
            self.absent = [n.label for n, hello in zip(nodes, hellos, strict=True) if not hello]
            named = _placement.names([hello and hello.identity for hello in hellos])
            if not named:
                raise CacheError("Every node died as the prefetch began. Check `ray status`.")
            present = [hello for n in named if (hello := hellos[n])]
            self.nodes, self.agents = [nodes[n] for n in named], [self._started[n] for n in named]
            self.names, self.rooms = list(named.values()), [hello.room for hello in present]
            self._introduce(frozenset(n for n, each in enumerate(present) if each.is_empty), tar)
        except BaseException:
            self._kill_all()
            raise

    def _introduce(self, empty: frozenset[int], tar: bool) -> None:
        labels = [node.label for node in self.nodes]
        budgets = [room.budget for room in self.rooms]
        roster = ray.put(
            Roster(self.agents, self.names, labels, budgets, empty, self.replicate, tar)
        )
        meetings = [agent.meet.remote(roster, n) for n, agent in enumerate(self.agents)]
        _ray.results_of(self.nodes, meetings)

    def warn(self, node: int, messages: list[str]) -> None:
        """Each text once: a thousand nodes tend to have the same trouble."""
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                text = f"On node {self.nodes[node].label}: {message}"
                warnings.warn(text, CacheWarning, stacklevel=1)

    def dismiss(self, node: int) -> None:
        """If it only seemed dead, it must not go on fetching what others now own."""
        ray.kill(self.agents[node])

    def close(self) -> None:
        try:
            closings = [agent.close.remote().future() for agent in self._started]
            concurrent.futures.wait(closings, _CLOSING)
        finally:
            self._kill_all()

    def _kill_all(self) -> None:
        for agent in self._started:
            ray.kill(agent)
