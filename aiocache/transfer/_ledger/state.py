"""All that a queue knows, and the events that change it. No I/O.

An event is a list of JSON values, and never fails. The same events in the same order give the same
state, which is how the processes of a machine agree. Events and dumps are stored formats.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from aiocache.transfer._codec.layout import Piece
from aiocache.transfer._ledger.partition import Partition
from aiocache.transfer._ledger.stock import Stock

Event = list[Any]
#: Rows by partition, in stretches that keep a batch's order.
Rows = list[tuple[str, list[int]]]
#: For each row, its custom keys and values, both as JSON.
Custom = list[dict[str, str]]


class Settings(NamedTuple):
    """What the creator of a queue chose."""

    #: Random, so that metadata from another queue, or an earlier one of this name, is known.
    origin: int
    sampler: list[Any]
    polling_mode: bool


class Claim(NamedTuple):
    """What one fetch took, and so what giving it back undoes."""

    partition: str
    task: str
    rows: list[int]
    #: The rank and the number under which the batch is remembered.
    turn: tuple[int, int] | None
    #: The lease's number and holder, or 0.
    lease: int
    owner: int


class State:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.partitions: dict[str, Partition] = {}
        self.stock = Stock()
        self.leases: dict[int, Claim] = {}
        self.next_row, self.next_lease = 0, 1

    def apply(self, event: Event) -> None:
        getattr(self, f"_on_{event[0]}")(*event[1:])

    def is_empty(self) -> bool:
        return not any(partition.live for partition in self.partitions.values())

    def _on_reserve(self, tier: int, size: int, owner: int) -> None:
        self.stock.reserve(tier, size, owner)

    def _on_seal(self, block: int) -> None:
        self.stock.seal(block)

    def _on_deleted(self, blocks: list[int]) -> None:
        for block in blocks:
            self.stock.deleted(block)

    def _on_put(self, rows: Rows | str, count: int, pieces: dict[str, list[Any]]) -> None:
        """`rows` is the name of a partition if they are new."""
        if isinstance(rows, str):
            if rows not in self.partitions:
                self.partitions[rows] = Partition()
            places = [(self.partitions[rows], self.partitions[rows].add(self.next_row, count))]
            self.next_row += count
        else:
            places = [(p := self.partitions[name], p.slots_left(some)) for name, some in rows]
        for field, values in pieces.items():
            piece = Piece(*values)
            cells = self.stock.add(piece, count)
            for partition, slots in places:
                self.stock.release(partition.fill(field, slots, cells[: len(slots)]))
                partition.layouts[field] = piece.layout
                cells = cells[len(slots) :]
        for partition, slots in places:
            partition.changed(slots)

    def _on_custom(self, name: str, rows: list[int], values: Custom, merge: bool) -> None:
        custom = self.partitions[name].custom
        for row, new in zip(rows, values, strict=True):
            old = custom.pop(row, {})
            if kept := (old | new if merge else new):
                custom[row] = kept

    def _on_mark(self, name: str, task: str, rows: list[int], state: int) -> None:
        partition = self.partitions[name]
        partition.mark(task, partition.slots_left(rows), state)

    def _on_remember(self, name: str, task: str, rank: int, number: int, rows: list[int]) -> None:
        batches = self.partitions[name].batches.setdefault(task, {}).setdefault(rank, {})
        if rows:
            batches[number] = list(rows)
        else:
            batches.pop(number, None)

    def _on_lease(self, values: list[Any]) -> None:
        self.leases[self.next_lease] = Claim(*values)
        self.next_lease += 1

    def _on_unlease(self, lease: int) -> None:
        del self.leases[lease]

    def _on_reset(self, name: str, task: str | None) -> None:
        self.partitions[name].reset(task)
        self._drop_leases(name, task)

    def _on_clear(self, name: str, rows: list[int] | None) -> None:
        partition = self.partitions[name]
        slots = partition.all_slots() if rows is None else partition.slots_left(rows)
        for cells in partition.remove(slots):
            self.stock.release(cells)
        if rows is None:
            del self.partitions[name]
            self._drop_leases(name, None)

    def _drop_leases(self, name: str, task: str | None) -> None:
        for lease, claim in list(self.leases.items()):
            if claim.partition == name and task in (None, claim.task):
                del self.leases[lease]

    def dump(self) -> tuple[list[Any], list[bytes]]:
        dumps = {name: partition.dump() for name, partition in self.partitions.items()}
        partitions = {name: values for name, (values, _) in dumps.items()}
        counters = [self.next_row, self.next_lease]
        values = [
            self.settings,
            counters,
            list(self.leases.values()),
            self.stock.dump(),
            partitions,
        ]
        return values, [column for _, columns in dumps.values() for column in columns]

    @classmethod
    def load(cls, values: list[Any], raw: Iterable[memoryview]) -> Self:
        settings, counters, leases, stock, partitions = values
        self, buffers = cls(Settings(*settings)), iter(raw)
        self.next_row, self.next_lease = counters
        self.leases = {claim.lease: claim for claim in map(Claim._make, leases)}
        self.stock = Stock.load(stock)
        self.partitions = {name: Partition.load(each, buffers) for name, each in partitions.items()}
        return self
