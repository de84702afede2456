"""The driver's side of a prefetch: batches to the nodes that own them, and their replies.

The caller's thread reads the list, which may block for ever, so replies are handled in a thread of
their own. A prefetch has three passes: the list; under `partition`, what lost nodes had finished;
and an audit of all of it, since later objects may have evicted earlier ones. What has been done is
spooled to a nameless file for the last two, so the length of the list costs no memory.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import json
import os
import queue
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

import aiocache
from aiocache._core.client import Keys, PrefetchReport
from aiocache.cluster import _placement, _ray
from aiocache.cluster._agent import RemoteAgent
from aiocache.cluster._cache_spec import CacheOptions, CacheSpec
from aiocache.cluster._messages import BatchResult, ClusterInfo, Heartbeat, Item, NodeInfo, Totals
from aiocache.cluster._placement import fingerprint
from aiocache.cluster._ray import GONE, failure_on, ray
from aiocache.cluster._work_queue import MAX_BATCH_OBJECTS, WorkQueue
from aiocache.datasets._shards.specs import Shards
from aiocache.errors import CacheError, CacheWarning
from aiocache.fetchers.urls import redact

_BATCH, _FAILURES_KEPT = 1024, 1000

PLACEMENTS = ("replicate", "partition")
#: Seconds that agents get to close their caches. One that is killed loses nothing either.
_CLOSE_TIMEOUT = 10.0
#: Nodes are asked for their progress this often, or less so as to keep to so many calls a second.
#: It is also the longest that a batch waits to be filled.
_HEARTBEAT_SECONDS, _MAX_HEARTBEAT_RATE = 0.5, 200

OnFailure = Callable[[str, str | None, Exception], None]


@dataclass(frozen=True, slots=True)
class ClusterReport(PrefetchReport):
    """Each object counts once. It was `downloaded` if it came from the origin, `already_cached` if
    any node had it, and is `not_kept` if a node that should have it does not. `failures` has
    those too, with the node's name."""

    #: The caches that took part.
    nodes: int
    #: Those that died, each as its host and the start of its Ray id.
    lost_nodes: tuple[str, ...]
    #: Objects that went from node to node, once for each node that they went to.
    copied: int
    copied_bytes: int

    @property
    def ok(self) -> bool:
        """Whether every object is where it belongs, and no node was lost."""
        return not (self.failed or self.not_kept or self.lost_nodes)


def prefetch(
    urls: Shards,
    *,
    placement: Literal["replicate", "partition"] = "replicate",
    tar: bool = False,
    resource: str = "CPU",
    cache_options: CacheOptions | None = None,
) -> ClusterReport:
    """Fill the caches of a Ray cluster's nodes, asking the origin once for each missing object.

    Args:
        urls: Any number of URLs, or one pattern as for `UrlDataset`. With `tar`, a shard spec,
            a list of them, or a manifest.
        placement: "replicate" leaves every object on every node, and "partition" on one.
        tar: The objects are tar shards: validate and index each.
        resource: The nodes that have this Ray resource take part.
        cache_options: The arguments of `SyncCache`, with which each node opens its cache.
    """
    if placement not in PLACEMENTS:
        raise ValueError(f'placement={placement!r} is not known. Use "replicate" or "partition".')
    spec = CacheSpec(cache_options)
    given = spec.shards(urls) if tar else spec.urls(cast(str, urls))
    failures: list[tuple[str, Exception]] = []

    def note(url: str, _digest: str | None, error: Exception) -> None:
        if len(failures) < _FAILURES_KEPT:
            failures.append((redact(url), error))

    _ray.connect()
    with (
        contextlib.closing(AgentPool(spec, placement, tar, resource)) as pool,
        contextlib.closing(Dispatcher(pool, spec.keys(), note)) as dispatcher,
    ):
        dispatcher.run(_batches(given))
    totals = dispatcher.totals()
    return ClusterReport(
        total=totals.downloaded + totals.already_cached + totals.failed,
        failures=tuple(failures),
        nodes=len(pool.nodes),
        lost_nodes=tuple(dispatcher.lost()),
        **vars(totals),
    )


def _batches(rest: Iterator[str]) -> Iterator[list[Item]]:
    while batch := list(itertools.islice(rest, _BATCH)):
        yield [(url, None) for url in batch]


class AgentPool:
    """One agent for each distinct cache among the nodes that take part. Ray ends the agents if the
    driver dies. Otherwise `close` does."""

    def __init__(self, spec: CacheSpec, placement: str, tar: bool, resource: str) -> None:
        self.replicate = placement == "replicate"
        self._warned: set[str] = set()
        nodes = _ray.live_nodes(resource)
        self._started = [RemoteAgent.options(**_ray.pinned_to(node)).remote() for node in nodes]
        try:
            opening = [agent.open.remote(spec, aiocache.__version__) for agent in self._started]
            infos: list[NodeInfo | None] = _ray.results_of(nodes, opening)
            #: The labels of the nodes that died before they could take part.
            self.absent = [n.label for n, info in zip(nodes, infos, strict=True) if not info]
            named = _placement.names([info and info.identity for info in infos])
            if not named:
                raise CacheError("Every node died as the prefetch began. Check `ray status`.")
            present = [info for n in named if (info := infos[n])]
            self.nodes, self.agents = [nodes[n] for n in named], [self._started[n] for n in named]
            self.names, self.rooms = list(named.values()), [info.room for info in present]
            self._configure(frozenset(n for n, each in enumerate(present) if each.is_empty), tar)
        except BaseException:
            self._kill_all()
            raise

    def _configure(self, empty: frozenset[int], tar: bool) -> None:
        labels = [node.label for node in self.nodes]
        budgets = [room.budget for room in self.rooms]
        cluster = ray.put(
            ClusterInfo(self.agents, self.names, labels, budgets, empty, self.replicate, tar)
        )
        calls = [agent.configure.remote(cluster, n) for n, agent in enumerate(self.agents)]
        _ray.results_of(self.nodes, calls)

    def warn(self, node: int, messages: list[str]) -> None:
        """Each text once: a thousand nodes tend to have the same trouble."""
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                text = f"On node {self.nodes[node].label}: {message}"
                warnings.warn(text, CacheWarning, stacklevel=1)

    def kill(self, node: int) -> None:
        """If it only seemed dead, it must not go on fetching what others now own."""
        ray.kill(self.agents[node])

    def close(self) -> None:
        try:
            closings = [agent.close.remote().future() for agent in self._started]
            concurrent.futures.wait(closings, _CLOSE_TIMEOUT)
        finally:
            self._kill_all()

    def _kill_all(self) -> None:
        for agent in self._started:
            ray.kill(agent)


class Dispatcher:
    """Call `run` once, and `close` whatever happens. The figures may be read from any thread."""

    def __init__(self, pool: AgentPool, keys: Keys, on_failure: OnFailure) -> None:
        self._pool = pool
        self._keys = keys
        self._on_failure = on_failure
        self._work = WorkQueue(pool.names)
        self._auditing = self._reading = self._checking_nodes = False
        self._error: Exception | None = None
        self._closed = False
        #: Guards all of the state, and tells of each reply.
        self._changed = threading.Condition()
        self._replies: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._awaiting_heartbeat: set[int] = set()
        self._arriving = [0] * len(pool.nodes)
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._listener = threading.Thread(target=self._listen, name="aiocache-nodes", daemon=True)
        self._listener.start()

    def totals(self) -> Totals:
        return self._work.total()

    def arriving(self) -> int:
        return sum(self._arriving)

    def is_overfull(self) -> bool:
        """Whether some node has been given more than its budget."""
        everything = self.totals()
        return any(
            (everything if self._pool.replicate else own).downloaded_bytes > room.budget
            for own, room in zip(self._work.node_totals, self._pool.rooms, strict=True)
        )

    def lost(self) -> list[str]:
        pool = self._pool
        return pool.absent + [pool.nodes[node].label for node in sorted(self._work.lost)]

    def run(self, batches: Iterable[list[Item]]) -> None:
        self._pass(batches)
        work, redone = self._work, set[int]()
        while not self._pool.replicate and (fresh := self._check_nodes() - redone):
            redone |= fresh
            for node in fresh:
                work.undo(node)
            self._pass(self._spooled(fresh))
        self._auditing = True
        work.fix_batch_size(MAX_BATCH_OBJECTS)
        self._pass(self._spooled(set(range(len(self._pool.nodes))) - redone))
        self._check_nodes()

    def _pass(self, batches: Iterable[list[Item]]) -> None:
        self._reading = True
        for batch in batches:
            entries = [(each, fingerprint(self._keys, each[0])) for each in batch]
            with self._changed:
                self._wait(lambda: self._work.has_room)
                self._work.add(entries)
                self._send()
        with self._changed:
            self._reading = False
            self._send()
            self._wait(lambda: self._work.is_idle)

    def _check_nodes(self) -> frozenset[int]:
        """The nodes that have been lost, up to this moment."""
        with self._changed:
            self._checking_nodes = True  # Or a round of heartbeats might follow another for ever.
            self._wait(lambda: not self._awaiting_heartbeat)
            self._request_heartbeats()
            self._wait(lambda: not self._awaiting_heartbeat)
            self._checking_nodes = False
            return self._work.lost

    def _wait(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._error or condition())
        if self._error is not None:
            raise self._error

    def _spooled(self, owners: Collection[int]) -> Iterator[list[Item]]:
        """What these nodes had finished by now. More may be written meanwhile."""
        with self._changed:
            end = self._spool.seek(0, os.SEEK_END)
        offset = 0
        while offset < end:
            with self._changed:
                self._spool.seek(offset)
                line = self._spool.readline()
            offset += len(line)
            owner, entries = json.loads(line)
            if owner in owners:
                yield [(url, digest) for url, digest in entries]

    def _send(self, *, overdue: bool = False) -> None:
        for number, node, wanted in self._work.assign(short=overdue or not self._reading):
            agent = self._pool.agents[node]
            call = (agent.audit if self._auditing else agent.fill).remote(wanted, self._work.lost)
            self._expect(call, node, functools.partial(self._complete, number))

    def _request_heartbeats(self) -> None:
        for node, agent in enumerate(self._pool.agents):
            if node not in self._work.lost:
                self._awaiting_heartbeat.add(node)
                self._expect(agent.heartbeat.remote(), node, self._on_heartbeat)

    def _expect(self, call: Any, node: int, handle: Callable[[int, Any], None]) -> None:
        def receive(reply: concurrent.futures.Future[Any]) -> None:
            if (error := reply.exception()) is None:
                handle(node, reply.result())
            elif isinstance(error, GONE):
                self._lose(node)
            else:
                raise failure_on(self._pool.nodes[node], error) from error

        # This runs in a thread of Ray's, which must not wait for our lock.
        call.future().add_done_callback(lambda reply: self._replies.put(lambda: receive(reply)))

    def _complete(self, number: int, node: int, result: BatchResult) -> None:
        if not self._work.complete(number, result):
            return
        self._arriving[node] = max(0, self._arriving[node] - result.totals.downloaded_bytes)
        if result.done:
            self._spool.seek(0, os.SEEK_END)
            self._spool.write(json.dumps([node, result.done]).encode() + b"\n")
        for failure in result.failures:
            self._on_failure(*failure)
        for other in result.unreachable:
            self._lose(other)

    def _on_heartbeat(self, node: int, heartbeat: Heartbeat) -> None:
        self._awaiting_heartbeat.discard(node)
        self._arriving[node] = heartbeat.arriving
        self._pool.warn(node, heartbeat.warnings)

    def _lose(self, node: int) -> None:
        self._awaiting_heartbeat.discard(node)
        self._arriving[node] = 0
        if node not in self._work.lost:
            self._work.lose(node)
            self._pool.kill(node)
        if not self._work.has_nodes:
            raise CacheError(
                "Every node has been lost. What they fetched is kept: run this again when the"
                " cluster is back."
            )

    def _listen(self) -> None:
        interval, due = max(_HEARTBEAT_SECONDS, len(self._pool.nodes) / _MAX_HEARTBEAT_RATE), 0.0
        while not self._closed and self._error is None:
            reply = None
            with contextlib.suppress(queue.Empty):
                reply = self._replies.get(timeout=max(0.0, due - time.monotonic()))
            with self._changed:
                try:
                    if reply is not None:
                        reply()
                    if self._closed:
                        return
                    if overdue := time.monotonic() > due:
                        due = time.monotonic() + interval
                        if not (self._awaiting_heartbeat or self._checking_nodes):
                            self._request_heartbeats()
                    self._send(overdue=overdue)
                except Exception as error:
                    self._error = error
                self._changed.notify_all()

    def close(self) -> None:
        self._closed = True
        self._replies.put(lambda: None)
        self._listener.join(1.0)
        self._spool.close()
