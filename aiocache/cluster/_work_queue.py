"""The driver's work queue: what waits for which node, and what has been done.

It takes values and returns values, and its caller holds the lock. Every entry that it has been
given is in exactly one place: a node's queue, a batch that is out, or a node's totals.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

from aiocache._sizes import MIB
from aiocache.cluster._messages import BatchResult, Item, Totals
from aiocache.cluster._placement import Placement

#: An entry with its fingerprint.
PlacedItem = tuple[Item, int]

#: Batches out at one node. Each ends with its slowest object, and the others keep the node busy.
MAX_BATCHES_PER_NODE = 8
#: A batch has at most this many objects, and about this many bytes. It starts as one object.
MAX_BATCH_OBJECTS, _BATCH_BYTES = 256, 32 * MIB
#: Entries that may wait in the driver, for each node.
_MAX_WAITING = 1024


class Assignment(NamedTuple):
    number: int
    node: int
    wanted: list[Item]


class WorkQueue:
    def __init__(self, names: list[str]) -> None:
        self.lost: frozenset[int] = frozenset()
        #: What each node has finished as an owner.
        self.node_totals = [Totals() for _ in names]
        self._batch_size, self._adapts = 1, True
        self._placement = Placement(names)
        self._queues: list[collections.deque[PlacedItem]] = [collections.deque() for _ in names]
        self._in_flight: dict[int, tuple[int, list[PlacedItem]]] = {}
        self._busy = [0] * len(names)
        #: The nodes that may have both a free slot and a queue.
        self._ready: set[int] = set()
        #: Those that were last seen with a free slot and less than a batch.
        self._short: set[int] = set()
        self._waiting = self._last_number = 0

    @property
    def has_room(self) -> bool:
        return self._waiting < _MAX_WAITING * len(self._queues)

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._in_flight

    @property
    def has_nodes(self) -> bool:
        return len(self.lost) < len(self._queues)

    def total(self) -> Totals:
        total = Totals()
        for totals in self.node_totals:
            total.add(totals)
        return total

    def add(self, entries: list[PlacedItem]) -> None:
        if entries and self.has_nodes:
            owners = self._placement.owners([each[1] for each in entries], self.lost)
            for entry, node in zip(entries, owners, strict=True):
                self._queues[node].append(entry)
            self._ready.update(owners)
            self._waiting += len(entries)

    def assign(self, *, short: bool) -> Iterator[Assignment]:
        """The batches to send now. Unless `short`, one that is not full waits for more entries:
        over many nodes, a stretch of the list has only one or two for each."""
        if short:
            self._ready |= self._short
            self._short.clear()
        while self._ready:
            queue = self._queues[node := self._ready.pop()]
            while queue and self._busy[node] < MAX_BATCHES_PER_NODE:
                if not short and len(queue) < self._batch_size:
                    self._short.add(node)
                    break
                entries = [queue.popleft() for _ in range(min(len(queue), self._batch_size))]
                self._waiting -= len(entries)
                self._busy[node] += 1
                self._last_number += 1
                self._in_flight[self._last_number] = node, entries
                yield Assignment(self._last_number, node, [wanted for wanted, _ in entries])

    def complete(self, number: int, result: BatchResult) -> bool:
        """False if the batch has been given to other nodes meanwhile, and so does not count."""
        if number not in self._in_flight:
            return False
        node, _ = self._in_flight.pop(number)
        self._busy[node] -= 1
        self._ready.add(node)
        self.node_totals[node].add(result.totals)
        if self._adapts and result.done:
            mean = max(1, result.size // len(result.done))
            self._batch_size = min(MAX_BATCH_OBJECTS, max(1, _BATCH_BYTES // mean))
        elif self._adapts:  # Failures say nothing of sizes, but a list of them must not crawl.
            self._batch_size = min(MAX_BATCH_OBJECTS, self._batch_size + 1)
        return True

    def fix_batch_size(self, size: int) -> None:
        self._batch_size, self._adapts = size, False

    def lose(self, node: int) -> None:
        """Its unfinished entries go to those next in line."""
        if node in self.lost:
            return
        self.lost |= {node}
        entries = list(self._queues[node])
        self._queues[node].clear()
        self._waiting -= len(entries)
        for number in [number for number, (owner, _) in self._in_flight.items() if owner == node]:
            entries += self._in_flight.pop(number)[1]
        self.add(entries)

    def undo(self, node: int) -> None:
        """What a lost node had fetched went with it, and is about to be added again."""
        self.node_totals[node] = Totals(failed=self.node_totals[node].failed)
