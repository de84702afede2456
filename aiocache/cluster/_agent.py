"""The actor that works on one node's cache for the length of a prefetch.

The driver calls `fill` and `audit` with objects that this node owns. Other agents call the rest.

Only an object's owner asks the origin for it, and only if no node that it has asked has a copy.
Under `replicate` the owner then has the others copy it. Each node that has the whole batch serves
further nodes, so one object reaches N nodes in about log N steps. No bytes pass the driver.
What the owner has no room to pass on, a node with more room fetches in its place.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import pickle
import random
import warnings
from typing import Any

import aiocache
from aiocache._core.client import Client, NotKept, Prefetch, Target
from aiocache._process.tuning import tune_for_downloads
from aiocache.cluster import _copies
from aiocache.cluster._cache_spec import CacheSpec
from aiocache.cluster._copies import Chunk, ObjectInfo, PullResult, Receiver
from aiocache.cluster._messages import BatchResult, ClusterInfo, Failure, Heartbeat, Item, NodeInfo
from aiocache.cluster._placement import Placement, fingerprint, identify
from aiocache.cluster._ray import GONE, ray
from aiocache.datasets._shards.tools import index_shard
from aiocache.errors import CacheError, CacheWarning
from aiocache.fetchers.urls import redact, scrub
from aiocache.stores.upkeep import lasting_capacity

#: Calls of `read_chunks` that other nodes are served at a time.
_MAX_READS = 4
#: Under `partition`, how many nodes next in line are asked for what its owner lacks.
_NEXT_IN_LINE = 4
#: Nodes that copy one batch from one node at a time.
_FAN_OUT = 2

Inventory = dict[Item, ObjectInfo]


class Agent:
    async def open(self, spec: CacheSpec, version: str) -> NodeInfo:
        if version != aiocache.__version__:
            raise CacheError(
                f"It has aiocache-loader {aiocache.__version__}, and the driver has {version}."
                " Install the same on every node."
            )
        self._warnings: list[str] = []
        warnings.simplefilter("default", CacheWarning)
        warnings.showwarning = self._note_warning
        tune_for_downloads(reused=2 * _copies.CHUNK_SIZE)
        self._cache = spec.open(memory=0)
        self._client = client = Client.of(self._cache).for_loop()
        self.keys, self._tiers, self._receiver = client.keys, client.tiers, Receiver(client)
        self._reads = asyncio.Semaphore(_MAX_READS)
        self._fetching: dict[_BatchJob, list[Prefetch]] = {}
        stats = self._cache.stats()
        is_empty = not (stats.disk.entries or stats.shared.entries)
        return NodeInfo(identify(self._tiers), lasting_capacity(self._tiers), is_empty)

    def _note_warning(self, message: Warning | str, category: type, *_: Any, **__: Any) -> None:
        if issubclass(category, CacheWarning):
            self._warnings.append(str(message))

    async def configure(self, cluster: ClusterInfo, me: int) -> bool:
        self.cluster, self.me, self.placement = cluster, me, Placement(cluster.names)
        return True

    async def fill(self, wanted: list[Item], lost: frozenset[int]) -> BatchResult:
        batch = _BatchJob(self, lost)
        self._fetching[batch] = []
        try:
            return await batch.fill(wanted)
        finally:
            del self._fetching[batch]

    async def audit(self, wanted: list[Item], lost: frozenset[int]) -> BatchResult:
        return await _BatchJob(self, lost).audit(wanted)

    async def fetch(self, batch: _BatchJob, wanted: list[Item]) -> tuple[Prefetch, list[Failure]]:
        """From the origin, whatever is not here."""
        failures: list[Failure] = []
        prefetch = self._client.prefetch(
            lambda url, digest, error: failures.append((url, digest, _picklable(error))),
            self._index if self.cluster.tar else None,
        )
        self._fetching[batch].append(prefetch)
        with contextlib.closing(prefetch):
            await prefetch.add([*wanted])
            await prefetch.drain()
        return prefetch, failures

    async def heartbeat(self) -> Heartbeat:
        prefetches = [each for some in self._fetching.values() for each in some]
        whole = sum(each.downloaded_bytes for each in prefetches)
        # Any one that is waiting sees the partial downloads of all.
        partial = next((each.arriving for each in prefetches if each._outstanding), 0)
        noted, self._warnings = self._warnings, []
        return Heartbeat(whole + partial, noted)

    def target(self, wanted: Item) -> Target | None:
        """None for a local file that is read in place, and for a URL that fetching will refuse."""
        try:
            target = self.keys.target(*wanted)
        except Exception:
            return None
        return target if target.key else None

    async def stat(self, wanted: list[Item]) -> list[ObjectInfo | None]:
        return await self._client.blocking(_copies.stat, self._tiers, [*map(self.target, wanted)])

    async def read_chunks(self, urls: list[str], start: int) -> list[Chunk | None]:
        def read(url: str) -> Chunk | None:
            target = self.target((url, None))
            chunk = target and _copies.read_chunk(self._tiers, target.key, start)
            # Ray then copies the bytes once, into its store, and the receiver maps them.
            mapped: Any = chunk and pickle.PickleBuffer(chunk.data)
            return chunk._replace(data=mapped) if chunk else None

        async with self._reads:
            return await self._client.blocking(lambda: [*map(read, urls)])

    async def pull(self, offered: dict[Item, ObjectInfo], source: int) -> PullResult:
        """Copy these from another node."""
        targets = {each: target for each in offered if (target := self.target(each))}
        return await self._receiver.pull(self.cluster.agents[source], offered, targets)

    async def renew(self, confirmed: dict[Item, ObjectInfo]) -> None:
        def renew_all() -> None:
            for each, info in confirmed.items():
                if target := self.target(each):
                    _copies.renew(self._tiers, target.key, info)

        await self._client.blocking(renew_all)

    async def index(self, wanted: list[Item]) -> list[Failure]:
        """Index those of the shards that are here. Indexing another would download it."""
        failures: list[Failure] = []
        for (url, digest), info in zip(wanted, await self.stat(wanted), strict=True):
            try:
                if info is not None:
                    await asyncio.to_thread(self._index, url)
            except Exception as error:
                failures.append((url, digest, _picklable(error)))
        return failures

    def _index(self, url: str) -> None:
        index_shard(self._cache, url)

    async def close(self) -> None:
        await self._client.close()


def _picklable(error: Exception) -> Exception:
    """One that the driver can load: a user's hook may raise any class."""
    if type(error).__module__.partition(".")[0] in ("aiocache", "builtins"):
        return error
    return CacheError(scrub(f"{type(error).__name__}: {error}"))


class _BatchJob:
    """One call of `fill` or `audit`, on the node that owns its objects."""

    def __init__(self, agent: Agent, lost: frozenset[int]) -> None:
        self._agent = agent
        self._cluster, self._me = agent.cluster, agent.me
        self._peers = [n for n in range(len(self._cluster.agents)) if n not in lost | {self._me}]
        self._lost = lost
        self._result = BatchResult()
        self._failures: dict[Item, Exception] = {}

    async def fill(self, wanted: list[Item]) -> BatchResult:
        distinct = list(dict.fromkeys(wanted))
        before = await self._stat(self._me, distinct)
        lacking = [each for each in distinct if each not in before]
        theirs = await self._stat_all(self._whom_to_ask(distinct, lacking))
        copied = await self._copy_from_peers(lacking, theirs)
        ours = await self._fetch(distinct)
        if self._cluster.replicate:
            sent = await self._replicate(ours, theirs)
            # Damage shows only when a copy is read. What was fetched just now did not fit.
            if again := list((ours.keys() - sent) & (before.keys() | copied)):
                theirs = await self._stat_all(dict.fromkeys(self._peers, again))
                await self._copy_from_peers(again, theirs)
                sent |= await self._replicate(await self._fetch(again), theirs)
            await self._delegate([each for each in distinct if each not in sent])
            if self._cluster.tar:
                await self._index_everywhere(list(ours))
        self._result.size = sum(info.size for info in ours.values())
        return self._finish(wanted)

    async def audit(self, wanted: list[Item]) -> BatchResult:
        """Which of these, all fetched earlier, are missing from a node that should have them."""
        cached = [(url, None) for url, _ in wanted if self._agent.target((url, None))]
        nodes = [self._me, *self._peers] if self._cluster.replicate else [self._me]
        found = await self._stat_all({node: [*cached] for node in nodes})
        expected, result = set(cached), self._result
        for url, digest in wanted:
            short = [node for node, has in found.items() if (url, None) not in has]
            if short and (url, None) in expected:
                others = f" and {len(short) - 1} more" * (len(short) > 1)
                where = f"node {self._cluster.labels[short[0]]}{others}"
                result.failures.append(
                    (url, digest, NotKept(f"{redact(url)} was fetched but not kept on {where}."))
                )
        result.totals.not_kept = len(result.failures)
        return result

    async def _call(self, node: int, method: str, *args: Any) -> Any:
        """None if the node has gone."""
        if node == self._me:
            return await getattr(self._agent, method)(*args)
        if node not in self._result.unreachable:
            try:
                return await getattr(self._cluster.agents[node], method).remote(*args)
            except GONE:
                self._result.unreachable.add(node)
        return None

    async def _stat(self, node: int, wanted: list[Item]) -> Inventory:
        found = await self._call(node, "stat", wanted) or []
        return {each: info for each, info in zip(wanted, found, strict=False) if info}

    async def _stat_all(self, asked: dict[int, list[Item]]) -> dict[int, Inventory]:
        """Of the nodes that answered."""
        found = await asyncio.gather(*(self._stat(*question) for question in asked.items()))
        gone = self._result.unreachable
        return {node: has for node, has in zip(asked, found, strict=True) if node not in gone}

    def _whom_to_ask(self, wanted: list[Item], lacking: list[Item]) -> dict[int, list[Item]]:
        if self._cluster.replicate:
            return dict.fromkeys(self._peers, wanted)
        # Next in line is whoever owned it before this node came, or while it was away.
        fingerprints = [fingerprint(self._agent.keys, url) for url, _ in lacking]
        without = self._lost | self._cluster.empty | {self._me}
        asked = collections.defaultdict(list)
        for each, nodes in zip(
            lacking, self._agent.placement.ranked(fingerprints, without, _NEXT_IN_LINE), strict=True
        ):
            for node in nodes:
                asked[node].append(each)
        return asked

    async def _pull(self, node: int, offered: Inventory, source: int) -> list[Item]:
        """Have `node` copy from `source`. Returns what that did not give."""
        pulled: PullResult | None = (
            await self._call(node, "pull", offered, source) if offered else None
        )
        if pulled is None:
            return []
        self._result.totals.copied += pulled.copied
        self._result.totals.copied_bytes += pulled.copied_bytes
        if pulled.source_is_gone:
            self._result.unreachable.add(source)
        return pulled.absent

    async def _copy_from_peers(
        self, lacking: list[Item], theirs: dict[int, Inventory]
    ) -> set[Item]:
        """Copy here what other nodes have, from one after another until it has come."""
        left = set(lacking)
        sources = random.sample(list(theirs), len(theirs))
        for source in sources:
            offered = {each: info for each, info in theirs[source].items() if each in left}
            absent = await self._pull(self._me, offered, source)
            left -= offered.keys() - set(absent)
            for each in absent:
                del theirs[source][each]
        return set(lacking) - left

    async def _fetch(self, wanted: list[Item]) -> Inventory:
        prefetch, failures = await self._agent.fetch(self, wanted)
        self._result.totals.downloaded += prefetch.downloaded
        self._result.totals.downloaded_bytes += prefetch.downloaded_bytes
        self._note(failures)
        return await self._stat(self._me, [each for each in wanted if not self._error(each)])

    async def _replicate(self, ours: Inventory, theirs: dict[int, Inventory]) -> set[Item]:
        """Returns all but what this node could not give after all."""
        sources: asyncio.Queue[int] = asyncio.Queue()
        unsent: set[Item] = set()

        def add_source(node: int) -> None:
            for _ in range(_FAN_OUT):
                sources.put_nowait(node)

        async def serve(node: int, offered: Inventory) -> list[Item]:
            source = await sources.get()
            try:
                absent = await self._pull(node, offered, source)
            finally:
                if source == self._me or source not in self._result.unreachable:
                    sources.put_nowait(source)
            if absent and source != self._me:
                return await self._pull(node, {each: ours[each] for each in absent}, self._me)
            return absent

        async def update(node: int) -> None:
            offered, confirmed = _compare(ours, theirs[node])
            if confirmed:
                await self._call(node, "renew", confirmed)
            absent = await serve(node, offered) if offered else []
            unsent.update(absent)
            if not absent and node not in self._result.unreachable:
                add_source(node)

        add_source(self._me)
        await asyncio.gather(*map(update, random.sample(list(theirs), len(theirs))))
        return ours.keys() - unsent

    async def _delegate(self, unsent: list[Item]) -> None:
        """To the node with the largest budget, which cannot delegate them again."""
        wanted = [each for each in unsent if self._agent.target(each) and not self._error(each)]
        if not wanted:
            return
        alive = [node for node in self._peers if node not in self._result.unreachable]
        node = max([self._me, *alive], key=self._cluster.budgets.__getitem__)
        if node != self._me and (
            theirs := await self._call(node, "fill", wanted, self._lost | {self._me})
        ):
            self._result.totals.downloaded_bytes += theirs.totals.downloaded_bytes
            self._result.totals.copied += theirs.totals.copied
            self._result.totals.copied_bytes += theirs.totals.copied_bytes
            self._result.unreachable |= theirs.unreachable
            self._note(theirs.failures)

    async def _index_everywhere(self, shards: list[Item]) -> None:
        for failures in await asyncio.gather(
            *(self._call(n, "index", shards) for n in self._peers)
        ):
            self._note(failures or [])

    def _note(self, failures: list[Failure]) -> None:
        self._failures.update(((url, d and d.lower()), error) for url, d, error in failures)

    def _error(self, wanted: Item) -> Exception | None:
        url, digest = wanted
        return self._failures.get((url, digest and digest.lower()))

    def _finish(self, wanted: list[Item]) -> BatchResult:
        result, totals = self._result, self._result.totals
        for each in wanted:
            if (error := self._error(each)) is None:
                result.done.append(each)
            else:
                result.failures.append((*each, error))
        totals.failed = len(result.failures)
        totals.downloaded = min(totals.downloaded, len(result.done))
        totals.already_cached = len(result.done) - totals.downloaded
        return result


def _compare(ours: Inventory, theirs: Inventory) -> tuple[Inventory, Inventory]:
    """What another node must copy, and what it has that only needs a new date."""
    offered, confirmed = {}, {}
    for each, info in ours.items():
        other = theirs.get(each)
        if other is not None and not other.fresh and other.is_same(info):
            confirmed[each] = info
        elif other is None or not other.fresh:
            offered[each] = info
    return offered, confirmed


#: Every call is safe to repeat. Calls wait for each other across nodes, so none may be queued.
RemoteAgent = ray.remote(max_concurrency=100_000, max_task_retries=2)(Agent)
