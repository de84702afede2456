"""Running ahead of a loader, to tell its workers which samples are coming."""

from __future__ import annotations

import collections
import copy
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from aiocache._core.client import Client
from aiocache._sizes import format_size
from aiocache.datasets._elastic import BlockReads
from aiocache.datasets._lookahead.plan import MOST_BATCHES, SAMPLES_AHEAD, Plan, Sample
from aiocache.datasets._lookahead.scatter import is_first_warning
from aiocache.datasets._nesting import Mixed, Node, nesting_of
from aiocache.datasets._remote import PlanFeed, RemoteDataset
from aiocache.errors import CacheWarning

_LEAST_BATCHES = 8
#: Steps between the slowest worker and the look-ahead, which the cache allows for if it can.
_SPREAD = 24
#: Samples. All must be drawn before the first batch.
_MOST_AHEAD = 1 << 15


class Planner:
    """`batches` is how many to know ahead, or None for the default."""

    def __init__(self, dataset: Any, batches: int | None) -> None:
        self.__setstate__((dataset, batches))

    def __getstate__(self) -> tuple[Any, int | None]:
        return self.dataset, self.batches

    def __setstate__(self, state: tuple[Any, int | None]) -> None:
        """The dataset is not looked at: if it holds this object, it is not yet whole."""
        self.dataset, self.batches = state
        self._pid = 0
        self._feed: PlanFeed | None = None

    def feed(self) -> PlanFeed | None:
        """None if no dataset of ours is found. Ranks that were forked with this object must not
        publish to the same plan."""
        if self._pid != os.getpid():
            self._node = nesting_of(self.dataset)
            leaves = {id(leaf): leaf for leaf in self._node.leaves()}
            self._numbers = {key: number for number, key in enumerate(leaves)}
            self._feed, self._pid = PlanFeed([*leaves.values()]) if leaves else None, os.getpid()
        return self._feed

    @property
    def node(self) -> Node:
        self.feed()
        return self._node

    def ahead_of(
        self, batches: Iterator[Any], reads: BlockReads | None, snapshot: Callable[[], Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Each batch, with the `snapshot` from just after it was drawn."""
        if (feed := self.feed()) is None:
            return ((batch, snapshot()) for batch in batches)
        feed.subscribe()
        by_blocks = {self._numbers[id(each)] for each in _read_by_blocks(reads)} if reads else set()
        return self._pass(feed.plan, batches, reads if by_blocks else None, by_blocks, snapshot)

    def _pass(
        self,
        plan: Plan,
        batches: Iterator[Any],
        reads: BlockReads | None,
        by_blocks: set[int],
        snapshot: Callable[[], Any],
    ) -> Iterator[tuple[Any, Any]]:
        wanted = SAMPLES_AHEAD
        if reads:
            wanted = sum(order.ahead // order.sample_size for _, order in reads.orders)
            wanted = min(wanted, _MOST_AHEAD)
        leaders = _Leaders.of(self._node) if reads else None
        waiting: collections.deque[tuple[Any, Any, int]] = collections.deque()
        first, count, failure = plan.begin(), 0, None
        while True:
            while failure is None and not self._is_enough(len(waiting), count, wanted):
                try:
                    batch = next(batches)
                except Exception as error:  # The end too. It is raised in its turn.
                    failure = error
                    break
                batch, indices = _kept(batch)
                samples, flags = leaders.among(indices) if leaders else self._samples(indices), []
                if reads:
                    strays = self._samples(reads.strays)
                    flags = [each[0] in by_blocks and each not in strays for each in samples]
                plan.publish(samples, flags)
                waiting.append((batch, snapshot(), len(indices)))
                count += len(indices)
            if not waiting:
                if isinstance(failure, StopIteration) or failure is None:
                    return
                raise failure
            batch, state, size = waiting.popleft()
            count -= size
            try:
                yield batch, state
            except GeneratorExit:
                plan.abandon(first)  # Or another loader's workers might follow what is left of it.
                raise

    def _is_enough(self, batches: int, samples: int, wanted: int) -> bool:
        if self.batches is not None:
            return batches > self.batches
        return batches > MOST_BATCHES // 2 or (batches > _LEAST_BATCHES and samples > wanted)

    def _samples(self, indices: list[Any]) -> list[Sample]:
        samples, find, numbers = [], self._node.find, self._numbers
        for index in indices:
            try:
                if found := find(index):
                    samples.append((numbers[id(found[0])], found[1]))
            except (LookupError, TypeError):
                continue  # The dataset will report it.
        return samples


class _Leaders:
    """For a dataset that needs to hear only of blocks: of each batch the first sample, by which a
    worker finds its place, and those that are the first of their block in this pass."""

    def __init__(self, node: Node, blocks_of: Callable[[list[Any]], list[int]]) -> None:
        self._node, self._blocks_of = node, blocks_of
        self._seen: set[int] = set()

    @classmethod
    def of(cls, node: Node) -> _Leaders | None:
        leaf, *others = node.leaves()
        blocks_of = None if others or isinstance(node, Mixed) else leaf._blocks_to_plan()
        return blocks_of and cls(node, blocks_of)

    def among(self, indices: list[Any]) -> list[Sample]:
        if self._node.children:
            indices = [found[1] for found in map(self._node.find, indices) if found]
        if len(self._seen) > _MOST_AHEAD:
            self._seen.clear()
        leaders = indices[:1]
        if not self._seen.issuperset(blocks := self._blocks_of(indices)):
            by_block = dict(zip(blocks[::-1], indices[::-1], strict=True))
            leaders += [by_block[each] for each in dict.fromkeys(blocks) if each not in self._seen]
            self._seen.update(blocks)
        return [(0, index) for index in leaders]


def _read_by_blocks(reads: BlockReads) -> list[RemoteDataset]:
    """The datasets that download whole blocks, and whose cache has made room for the window."""
    datasets: dict[Path, list[RemoteDataset]] = collections.defaultdict(list)
    held, roomy = collections.Counter[Path](), collections.Counter[Path]()
    for node, order in reads.orders:
        remote = [leaf for leaf in node.leaves() if leaf._downloads_blocks()]
        for leaf in remote:
            datasets[leaf.cache.directory].append(leaf)
        for directory in {leaf.cache.directory for leaf in remote}:
            held[directory] += order.held()
            roomy[directory] += order.held(_SPREAD * reads.step)
    found = []
    for directory, users in datasets.items():
        sizes = roomy[directory], (roomy[directory] + held[directory]) // 2, held[directory]
        if any(
            Client.of(users[0].cache).tiers.reserve_window(reads.partitions, size) for size in sizes
        ):
            found += users
            continue
        is_first_warning(users[0].cache)  # The workers need not say it again.
        warnings.warn(
            f"The shuffle window takes {format_size(held[directory])} for each partition on this"
            " machine, which no tier of the cache can hold. So each sample will cost a request, or"
            " a whole row group or compressed file. Lower shuffle_window=, or raise the cache's"
            " disk=.",
            CacheWarning,
            stacklevel=1,
        )
    return found


def _kept(batch: Any) -> tuple[Any, list[Any]]:
    """A batch that is safe to hold, since some samplers refill one list; and its indices."""
    if isinstance(batch, list | Iterator):
        batch = list(batch)
        return batch, batch
    if not isinstance(batch, Iterable) or isinstance(batch, str):
        raise TypeError(
            "Lookahead needs a sampler of batches, not of single indices. Wrap yours in"
            " torch.utils.data.BatchSampler."
        )
    return copy.copy(batch), list(batch.tolist() if hasattr(batch, "tolist") else batch)
