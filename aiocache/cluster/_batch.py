"""One batch of objects, seen through by the node that owns them.

Only an object's owner asks the origin for it, and only if no node that it has asked has a copy.
Under `replicate` the owner then has the others copy it. Each node that has the whole batch serves
further nodes, so one object reaches N nodes in about log N steps. No bytes pass the driver.
What the owner has no room to pass on, a node with more room fetches in its place.
"""

from __future__ import annotations

import asyncio
import collections
import random
from typing import TYPE_CHECKING, Any

from aiocache._core.download.large import NotKept
from aiocache.cluster._copies import Held
from aiocache.cluster._messages import Failure, Outcome, Taken, Wanted
from aiocache.cluster._placement import fingerprint
from aiocache.cluster._ray import GONE
from aiocache.fetchers.urls import redact

if TYPE_CHECKING:
    from aiocache.cluster._agent import Agent

Holdings = dict[Wanted, Held]

#: Under `partition`, how many nodes next in line are asked for what its owner lacks.
_RUNNERS_UP = 4
#: Nodes that copy one batch from one node at a time.
_FAN_OUT = 2


class Batch:
    def __init__(self, agent: Agent, lost: frozenset[int]) -> None:
        self._agent = agent
        self._roster, self._me = agent.roster, agent.me
        self._peers = [n for n in range(len(self._roster.agents)) if n not in lost | {self._me}]
        self._lost = lost
        self._outcome = Outcome()
        self._failures: dict[Wanted, Exception] = {}

    async def fill(self, wanted: list[Wanted]) -> Outcome:
        distinct = list(dict.fromkeys(wanted))
        before = await self._survey(self._me, distinct)
        lacking = [each for each in distinct if each not in before]
        theirs = await self._survey_all(self._whom_to_ask(distinct, lacking))
        adopted = await self._adopt(lacking, theirs)
        ours = await self._fetch(distinct)
        if self._roster.replicate:
            sent = await self._spread(ours, theirs)
            # Damage shows only when a copy is read. What was fetched just now did not fit.
            if again := list((ours.keys() - sent) & (before.keys() | adopted)):
                theirs = await self._survey_all(dict.fromkeys(self._peers, again))
                await self._adopt(again, theirs)
                sent |= await self._spread(await self._fetch(again), theirs)
            await self._hand_over([each for each in distinct if each not in sent])
            if self._roster.tar:
                await self._index_everywhere(list(ours))
        self._outcome.size = sum(held.size for held in ours.values())
        return self._conclude(wanted)

    async def audit(self, wanted: list[Wanted]) -> Outcome:
        """Which of these, all fetched earlier, are missing from a node that should have them."""
        cached = [(url, None) for url, _ in wanted if self._agent.target((url, None))]
        nodes = [self._me, *self._peers] if self._roster.replicate else [self._me]
        found = await self._survey_all({node: [*cached] for node in nodes})
        expected, outcome = set(cached), self._outcome
        for url, digest in wanted:
            short = [node for node, held in found.items() if (url, None) not in held]
            if short and (url, None) in expected:
                others = f" and {len(short) - 1} more" * (len(short) > 1)
                where = f"node {self._roster.labels[short[0]]}{others}"
                outcome.failures.append(
                    (url, digest, NotKept(f"{redact(url)} was fetched but not kept on {where}."))
                )
        outcome.tally.not_kept = len(outcome.failures)
        return outcome

    async def _call(self, node: int, method: str, *args: Any) -> Any:
        """None if the node has gone."""
        if node == self._me:
            return await getattr(self._agent, method)(*args)
        if node not in self._outcome.unreachable:
            try:
                return await getattr(self._roster.agents[node], method).remote(*args)
            except GONE:
                self._outcome.unreachable.add(node)
        return None

    async def _survey(self, node: int, wanted: list[Wanted]) -> Holdings:
        found = await self._call(node, "survey", wanted) or []
        return {each: held for each, held in zip(wanted, found, strict=False) if held}

    async def _survey_all(self, asked: dict[int, list[Wanted]]) -> dict[int, Holdings]:
        """Of the nodes that answered."""
        found = await asyncio.gather(*(self._survey(*question) for question in asked.items()))
        gone = self._outcome.unreachable
        return {node: held for node, held in zip(asked, found, strict=True) if node not in gone}

    def _whom_to_ask(self, wanted: list[Wanted], lacking: list[Wanted]) -> dict[int, list[Wanted]]:
        if self._roster.replicate:
            return dict.fromkeys(self._peers, wanted)
        # Next in line is whoever owned it before this node came, or while it was away.
        prints = [fingerprint(self._agent.keys, url) for url, _ in lacking]
        without = self._lost | self._roster.empty | {self._me}
        asked = collections.defaultdict(list)
        for each, nodes in zip(
            lacking, self._agent.placement.ranked(prints, without, _RUNNERS_UP), strict=True
        ):
            for node in nodes:
                asked[node].append(each)
        return asked

    async def _take(self, node: int, offered: Holdings, source: int) -> list[Wanted]:
        """Have `node` copy from `source`. Returns what that did not give."""
        taken: Taken | None = await self._call(node, "take", offered, source) if offered else None
        if taken is None:
            return []
        self._outcome.tally.copied += taken.copied
        self._outcome.tally.copied_bytes += taken.copied_bytes
        if taken.source_is_gone:
            self._outcome.unreachable.add(source)
        return taken.absent

    async def _adopt(self, lacking: list[Wanted], theirs: dict[int, Holdings]) -> set[Wanted]:
        """Copy here what other nodes have, from one after another until it has come."""
        left = set(lacking)
        sources = random.sample(list(theirs), len(theirs))
        for source in sources:
            offered = {each: held for each, held in theirs[source].items() if each in left}
            absent = await self._take(self._me, offered, source)
            left -= offered.keys() - set(absent)
            for each in absent:
                del theirs[source][each]
        return set(lacking) - left

    async def _fetch(self, wanted: list[Wanted]) -> Holdings:
        prefetch, failures = await self._agent.fetch(self, wanted)
        self._outcome.tally.downloaded += prefetch.downloaded
        self._outcome.tally.downloaded_bytes += prefetch.downloaded_bytes
        self._note(failures)
        return await self._survey(self._me, [each for each in wanted if not self._error(each)])

    async def _spread(self, ours: Holdings, theirs: dict[int, Holdings]) -> set[Wanted]:
        """Returns all but what this node could not give after all."""
        sources: asyncio.Queue[int] = asyncio.Queue()
        unsent: set[Wanted] = set()

        def enlist(node: int) -> None:
            for _ in range(_FAN_OUT):
                sources.put_nowait(node)

        async def serve(node: int, offered: Holdings) -> list[Wanted]:
            source = await sources.get()
            try:
                absent = await self._take(node, offered, source)
            finally:
                if source == self._me or source not in self._outcome.unreachable:
                    sources.put_nowait(source)
            if absent and source != self._me:
                return await self._take(node, {each: ours[each] for each in absent}, self._me)
            return absent

        async def bring_up(node: int) -> None:
            offered, confirmed = _compare(ours, theirs[node])
            if confirmed:
                await self._call(node, "renew", confirmed)
            absent = await serve(node, offered) if offered else []
            unsent.update(absent)
            if not absent and node not in self._outcome.unreachable:
                enlist(node)

        enlist(self._me)
        await asyncio.gather(*map(bring_up, random.sample(list(theirs), len(theirs))))
        return ours.keys() - unsent

    async def _hand_over(self, unsent: list[Wanted]) -> None:
        """The roomiest node has nobody to hand them to, so this happens once at most."""
        wanted = [each for each in unsent if self._agent.target(each) and not self._error(each)]
        if not wanted:
            return
        alive = [node for node in self._peers if node not in self._outcome.unreachable]
        node = max([self._me, *alive], key=self._roster.budgets.__getitem__)
        if node != self._me and (
            theirs := await self._call(node, "fill", wanted, self._lost | {self._me})
        ):
            self._outcome.tally.downloaded_bytes += theirs.tally.downloaded_bytes
            self._outcome.tally.copied += theirs.tally.copied
            self._outcome.tally.copied_bytes += theirs.tally.copied_bytes
            self._outcome.unreachable |= theirs.unreachable
            self._note(theirs.failures)

    async def _index_everywhere(self, shards: list[Wanted]) -> None:
        for failures in await asyncio.gather(
            *(self._call(n, "index", shards) for n in self._peers)
        ):
            self._note(failures or [])

    def _note(self, failures: list[Failure]) -> None:
        self._failures.update(((url, d and d.lower()), error) for url, d, error in failures)

    def _error(self, wanted: Wanted) -> Exception | None:
        url, digest = wanted
        return self._failures.get((url, digest and digest.lower()))

    def _conclude(self, wanted: list[Wanted]) -> Outcome:
        outcome, tally = self._outcome, self._outcome.tally
        for each in wanted:
            if (error := self._error(each)) is None:
                outcome.done.append(each)
            else:
                outcome.failures.append((*each, error))
        tally.failed = len(outcome.failures)
        tally.downloaded = min(tally.downloaded, len(outcome.done))
        tally.already_cached = len(outcome.done) - tally.downloaded
        return outcome


def _compare(ours: Holdings, theirs: Holdings) -> tuple[Holdings, Holdings]:
    """What another node must copy, and what it has that only needs a new date."""
    offered, confirmed = {}, {}
    for each, held in ours.items():
        other = theirs.get(each)
        if other is not None and not other.fresh and other.is_same(held):
            confirmed[each] = held
        elif other is None or not other.fresh:
            offered[each] = held
    return offered, confirmed
