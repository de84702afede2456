"""All that a queue knows and decides, the same for both back ends. No I/O.

Commands change the ledger only by emitting events. Each checks all that can fail before its first
event, so a refused one changes nothing. The back end takes the emitted events from `outbox`.

An event is a list of JSON values, and never fails. The same events in the same order give the same
state, which is how the processes of a machine agree. Events and dumps are stored formats.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from aiocache.errors import EvictedError
from aiocache.transfer import _samplers
from aiocache.transfer._codec import layout
from aiocache.transfer._codec.layout import Piece, Run, parse
from aiocache.transfer._ledger.partition import CONSUMED, FREE, LEASED, Numbers, Partition
from aiocache.transfer._ledger.storage import Storage
from aiocache.transfer._samplers import Ready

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
    batch_key: tuple[int, int] | None
    #: The lease's number and holder, or 0.
    lease: int
    owner: int


class Request(NamedTuple):
    partition: str
    task: str
    fields: tuple[str, ...]
    size: int
    #: Rows to a group.
    group: int = 1
    batch_key: tuple[int, int] | None = None
    #: The member that wants a lease, or 0.
    owner: int = 0


class Batch(NamedTuple):
    rows: list[int]
    #: Each field's layout, and each row's shape unless it is dense.
    fields: dict[str, tuple[str, list[list[int] | None] | None]]
    ready: NDArray[np.bool_]
    custom: Custom | None
    claim: Claim | None = None


class Status(NamedTuple):
    rows: Numbers
    values: NDArray[np.int8]
    #: Whether the partition holds any tensors.
    torch: bool


class Ledger:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.partitions: dict[str, Partition] = {}
        self.storage = Storage()
        self.leases: dict[int, Claim] = {}
        self.next_row, self.next_lease = 0, 1
        self.outbox: list[Event] = []

    def emit(self, *event: Any) -> None:
        self.outbox.append(list(event))
        self.apply(self.outbox[-1])

    def apply(self, event: Event) -> None:
        getattr(self, f"_on_{event[0]}")(*event[1:])

    def is_empty(self) -> bool:
        return not any(partition.live for partition in self.partitions.values())

    def _slots(self, name: str, rows: Sequence[int]) -> tuple[Partition, Numbers]:
        partition = self.partitions.get(name) or Partition()
        slots, here = partition.find(rows)
        if not here.all():
            raise EvictedError(
                f"Row {rows[int(here.argmin())]} is not in partition {name!r}: it has been cleared"
                " since this metadata was made. Clear rows only once every stage has read them."
            )
        return partition, slots

    def check_put(self, rows: Rows | str, layouts: dict[str, str]) -> None:
        for name, some in [(rows, [])] if isinstance(rows, str) else rows:
            partition = self._slots(name, some)[0] if some else self.partitions.get(name)
            for field, text in layouts.items():
                if partition is not None and partition.filled.get(field):
                    old, new = (parse(each).dtype for each in (partition.layouts[field], text))
                    if old != new:
                        raise ValueError(
                            f"Field {field!r} of partition {name!r} holds {old or 'plain values'},"
                            f" and this put has {new or 'plain values'}. Convert it, or use"
                            " another name."
                        )

    def put(
        self, rows: Rows | str, count: int, custom: Custom | None, pieces: dict[str, Piece]
    ) -> int:
        """Returns the first index, if the rows are new."""
        self.check_put(rows, {field: piece.layout for field, piece in pieces.items()})
        first = self.next_row
        self.emit("put", rows, count, pieces)
        if custom is not None and not isinstance(rows, str):
            self.set_custom(rows, custom, True)
        return first

    def set_custom(self, rows: Rows, custom: Custom, merge: bool) -> None:
        for name, some in rows:
            self._slots(name, some)
        at = 0
        for name, some in rows:
            self.emit("custom", name, some, custom[at : at + len(some)], merge)
            at += len(some)

    def fetch(self, request: Request) -> Batch | int:
        """The oldest whole groups, or else how many rows are ready."""
        if (batch := self._repeat(request)) is not None:
            return batch
        limit = request.size
        while len(ready := self._ready(request, limit)) >= request.size:
            rows = _samplers.whole_groups(ready, request.size, request.group)
            if rows:
                return self._take(request, rows, rows)
            if len(ready) < limit:
                break
            limit *= 4
        return len(ready)

    def offer(self, request: Request) -> Batch | Ready | int:
        """All ready rows, for the user's sampler to choose from, if they are enough."""
        if (batch := self._repeat(request)) is not None:
            return batch
        ready = self._ready(request, 1 << 62)
        return ready if len(ready) >= request.size else len(ready)

    def accept(self, request: Request, rows: list[int], consumed: list[int]) -> Batch | None:
        """Take what a sampler chose from an offer. None if someone else has been quicker."""
        if (batch := self._repeat(request)) is not None:
            return batch
        partition = self.partitions.get(request.partition) or Partition()
        slots, here = partition.find(consumed)
        if not here.all() or partition.state(request.task, slots).any():
            return None
        return self._take(request, rows, consumed) if partition.find(rows)[1].all() else None

    def _ready(self, request: Request, limit: int) -> Ready:
        ready = Ready()
        if partition := self.partitions.get(request.partition):
            slots = partition.watch(request.task, request.fields).first(limit)
            ready += partition.index[slots].tolist()
            ready.ordinals = partition.ordinal[slots].tolist()
        return ready

    def _repeat(self, request: Request) -> Batch | None:
        if request.batch_key is None or not (partition := self.partitions.get(request.partition)):
            return None
        rank, number = request.batch_key
        rows = partition.batches.get(request.task, {}).get(rank, {}).get(number, [])
        if rows and partition.find(rows)[1].all():
            return self._describe(*self._slots(request.partition, rows), request.fields)
        if rows or partition.has_forgotten(request.task, rank, number):
            raise EvictedError(
                f"The rows of batch {number} of dp_rank {rank} have been cleared. Go on with a"
                " higher batch_index, or call reset_consumption() to count from 0 again."
            )
        return None

    def _take(self, request: Request, rows: list[int], consumed: list[int]) -> Batch:
        name, task, owner = request.partition, request.task, request.owner
        batch = self._describe(*self._slots(name, rows), request.fields)
        claim = Claim(
            name, task, consumed, request.batch_key, self.next_lease if owner else 0, owner
        )
        self.emit("mark", name, task, consumed, LEASED if owner else CONSUMED)
        if request.batch_key is not None:
            self.emit("remember", name, task, *request.batch_key, rows)
        if owner:
            self.emit("lease", claim)
        return batch._replace(claim=claim)

    def settle(self, claim: Claim, keep: bool) -> None:
        """Consume a fetch's rows for good, or give them back."""
        if claim.lease:
            if claim.lease not in self.leases:
                return
            self.emit("unlease", claim.lease)
        if claim.partition in self.partitions:
            self.emit("mark", claim.partition, claim.task, claim.rows, CONSUMED if keep else FREE)
            if claim.batch_key is not None and not keep:
                self.emit("remember", claim.partition, claim.task, *claim.batch_key, [])

    def release_dead(self, is_alive: Callable[[int], bool]) -> None:
        """Take back the leases and the unfinished blocks of members that have gone."""
        owners = {claim.owner for claim in self.leases.values()} | {*self.storage.reserved.values()}
        if dead := {owner for owner in owners if not is_alive(owner)}:
            for claim in [claim for claim in self.leases.values() if claim.owner in dead]:
                self.settle(claim, False)
            for block in [block for block, who in self.storage.reserved.items() if who in dead]:
                self.emit("seal", block)

    def everything(self, name: str, fields: tuple[str, ...]) -> Batch:
        partition = self.partitions.get(name) or Partition()
        return self._describe(partition, partition.all_slots(), fields)

    def _describe(self, partition: Partition, slots: Numbers, fields: Sequence[str]) -> Batch:
        rows, described = partition.index[slots].tolist(), {}
        ready = np.ones(len(rows), np.bool_)
        for field in fields:
            ready &= (has := partition.has(field, slots))
            if has.any():
                runs = self.storage.runs(partition.cells[field][slots[has]])
                described[field] = runs[0].piece.layout, _shapes(runs, has)
        custom = [partition.custom.get(row, {}) for row in rows] if partition.custom else None
        return Batch(rows, described, ready, custom)

    def locate(self, rows: Rows, fields: Sequence[str]) -> dict[str, list[Run]]:
        found: dict[str, list[Run]] = {field: [] for field in fields}
        for name, some in rows:
            partition, slots = self._slots(name, some)
            for field in fields:
                if not (has := partition.has(field, slots)).all():
                    raise ValueError(
                        f"Row {some[int(has.argmin())]} of partition {name!r} has no field"
                        f" {field!r} yet. Select the samples whose production_status is 1."
                    )
                found[field] += self.storage.runs(partition.cells[field][slots])
        for field, runs in found.items() if len(rows) > 1 else ():
            if len({parse(run.piece.layout).dtype for run in runs}) > 1:
                raise ValueError(f"Field {field!r} has another dtype in each of these partitions.")
        return found

    def clear_rows(self, rows: Rows) -> None:
        for name, some in rows:
            if name in self.partitions:
                self.emit("clear", name, sorted(set(some)))

    def clear_partition(self, name: str) -> None:
        if name in self.partitions:
            self.emit("clear", name, None)

    def reset(self, name: str, task: str | None) -> bool:
        if name in self.partitions:
            self.emit("reset", name, task)
        return True

    def names(self) -> list[str]:
        return list(self.partitions)

    def production(self, name: str, fields: Sequence[str]) -> Status | None:
        partition = self.partitions.get(name)
        if not partition or not fields or not all(map(partition.filled.get, fields)):
            return None
        slots = partition.all_slots()
        return _status(partition, slots, np.stack([partition.has(f, slots) for f in fields], 1))

    def consumption(self, name: str, task: str) -> Status | None:
        if not (partition := self.partitions.get(name)):
            return None
        slots = partition.all_slots()
        return _status(partition, slots, partition.state(task, slots) == CONSUMED)

    def is_produced(self, name: str, fields: Sequence[str]) -> bool:
        if not fields or not (partition := self.partitions.get(name)):
            return False
        return all(partition.filled.get(field) == partition.live > 0 for field in fields)

    def is_consumed(self, name: str, task: str, or_cleared: bool = False) -> bool:
        if not (partition := self.partitions.get(name)):
            return False
        return partition.consumed.get(task) == partition.live if partition.live else or_cleared

    def _on_reserve(self, tier: int, size: int, owner: int) -> None:
        self.storage.reserve(tier, size, owner)

    def _on_seal(self, block: int) -> None:
        self.storage.seal(block)

    def _on_deleted(self, blocks: list[int]) -> None:
        for block in blocks:
            self.storage.deleted(block)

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
            cells = self.storage.add(piece, count)
            for partition, slots in places:
                self.storage.release(partition.fill(field, slots, cells[: len(slots)]))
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
            self.storage.release(cells)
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
            self.storage.dump(),
            partitions,
        ]
        return values, [column for _, columns in dumps.values() for column in columns]

    @classmethod
    def load(cls, values: list[Any], raw: Iterable[memoryview]) -> Self:
        settings, counters, leases, storage, partitions = values
        self, buffers = cls(Settings(*settings)), iter(raw)
        self.next_row, self.next_lease = counters
        self.leases = {claim.lease: claim for claim in map(Claim._make, leases)}
        self.storage = Storage.load(storage)
        self.partitions = {name: Partition.load(each, buffers) for name, each in partitions.items()}
        return self


def _shapes(runs: list[Run], has: NDArray[np.bool_]) -> list[list[int] | None] | None:
    if not parse(runs[0].piece.layout).library or layout.is_dense(runs):
        return None
    shapes = (shape for run in runs for shape in run.shapes())
    return [next(shapes) if present else None for present in has.tolist()]


def _status(partition: Partition, slots: Numbers, values: NDArray[np.bool_]) -> Status:
    torch = any(parse(text).library == "torch" for text in partition.layouts.values())
    return Status(partition.index[slots], values.astype(np.int8), torch)
