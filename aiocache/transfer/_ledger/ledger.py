"""All that a queue knows and decides, the same for both back ends. No I/O.

Commands change the ledger only by emitting events. Each checks all that can fail before its first
event, so a refused one changes nothing. The back end takes the emitted events from `outbox`.

An event is a list of JSON values, and never fails. The same events in the same order give the same
state, which is how the processes of a machine agree. Events and dumps are stored formats.
"""

from __future__ import annotations

import base64
import collections
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiocache._formats import plain
from aiocache.errors import EvictedError
from aiocache.transfer import _samplers
from aiocache.transfer._codec import layout
from aiocache.transfer._codec.layout import Piece, Run, parse
from aiocache.transfer._ledger import storage
from aiocache.transfer._ledger.partition import CONSUMED, FREE, LEASED, Numbers, Partition
from aiocache.transfer._ledger.storage import Storage
from aiocache.transfer._ledger.terms import (
    Batch,
    Claim,
    Custom,
    Figures,
    Hold,
    Keys,
    Request,
    Rows,
    Settings,
    Status,
    StorageKeyNotFoundError,
    Target,
)
from aiocache.transfer._samplers import Ready

Event = list[Any]
_PLAIN = layout.Layout(layout.VALUES, "", "", False).text()
_LENGTH = plain.dumps("total_lengths")


class Ledger:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.partitions: dict[str, Partition] = {}
        self.storage = Storage()
        self.leases: dict[int, Claim] = {}
        #: The pieces that each hold keeps, and where each member serves metrics.
        self.holds: dict[Hold, list[int]] = {}
        self.endpoints: dict[int, str] = {}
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
            raise StorageKeyNotFoundError(
                f"Row {rows[int(here.argmin())]} is not in partition {name!r}: it has been cleared"
                " since this metadata was made. Clear rows only once every stage has read them."
            )
        return partition, slots

    def check_put(self, rows: Target, layouts: dict[str, str]) -> None:
        """Rows with keys may have any dtypes, as they may in TransferQueue."""
        if isinstance(rows, Hold | Keys):
            return
        for name, some in [(rows, [])] if isinstance(rows, str) else rows:
            partition = self._slots(name, some)[0] if some else self.partitions.get(name)
            for field, text in layouts.items():
                if partition is not None and partition.filled.get(field) and not partition.keys:
                    old, new = parse(partition.layouts[field]), parse(text)
                    if old.dtype != new.dtype and old.is_typed() and new.is_typed():
                        raise ValueError(
                            f"Field {field!r} of partition {name!r} holds {old.dtype}, and this put"
                            f" has {new.dtype}. Convert it, or use another name."
                        )

    def put(self, rows: Target, count: int, custom: Custom | None, pieces: dict[str, Piece]) -> Any:
        """Returns the first index if the rows are new. For keys it returns their custom values
        and the fields that they all have."""
        self.check_put(rows, {field: piece.layout for field, piece in pieces.items()})
        first = self.next_row
        if isinstance(rows, Hold):
            self.emit("stage", rows, list(pieces.values()))
        elif isinstance(rows, Keys):
            partition, found = self._create(rows)
            self._fill([(rows.partition, found)], count, custom, pieces)
            fields = partition.common_fields(partition.find(found)[0])
            return [partition.custom.get(row, {}) for row in found], fields
        else:
            self._fill(rows, count, custom, pieces)
        return first

    def _fill(
        self, rows: Rows | str, count: int, custom: Custom | None, pieces: dict[str, Piece]
    ) -> None:
        if pieces:
            self.emit("put", rows, count, pieces)
        if custom is not None and not isinstance(rows, str):
            self._emit_custom(rows, custom, True)

    def insert(self, name: str, count: int) -> int:
        """Add rows that have no field. Returns the first index."""
        self.emit("add", name, count, None)
        return self.next_row - count

    def _create(self, wanted: Keys) -> tuple[Partition, list[int]]:
        name, keys = wanted
        known = self.partitions[name].rows_by_key if name in self.partitions else {}
        if new := list(dict.fromkeys(key for key in keys if key not in known)):
            self.emit("add", name, len(new), new)
        partition = self.partitions[name]
        return partition, [partition.rows_by_key[key] for key in keys]

    def _known(self, wanted: Keys) -> tuple[Partition, list[int]]:
        """The rows of those keys that are here."""
        partition = self.partitions.get(wanted.partition) or Partition()
        known = partition.rows_by_key
        return partition, [known[key] for key in wanted.keys if key in known]

    def retrieve(self, wanted: Keys, create: bool) -> Batch:
        partition, rows = self._create(wanted) if create else self._known(wanted)
        slots = partition.find(rows)[0]
        return self._describe(partition, slots, partition.common_fields(slots))

    def keys_of(self, name: str, rows: list[int]) -> list[str | None]:
        keys = self.partitions[name].keys if name in self.partitions else {}
        return [keys.get(row) for row in rows]

    def tags(self, only: str | None) -> dict[str, dict[str, dict[str, str]]]:
        return {
            name: {key: partition.custom.get(row, {}) for row, key in partition.keys.items()}
            for name, partition in self.partitions.items()
            if only in (None, name)
        }

    def clear_keys(self, wanted: Keys) -> None:
        if rows := self._known(wanted)[1]:
            self.clear_rows([(wanted.partition, rows)])

    def set_custom(self, rows: Rows, custom: Custom, merge: bool) -> None:
        for name, some in rows:
            self._slots(name, some)
        self._emit_custom(rows, custom, merge)

    def _emit_custom(self, rows: Rows, custom: Custom, merge: bool) -> None:
        at = 0
        for name, some in rows:
            self.emit("custom", name, some, custom[at : at + len(some)], merge)
            at += len(some)

    def fetch(self, request: Request) -> Batch | int:
        """The oldest whole groups, or else how many rows are ready."""
        if (batch := self._repeat(request)) is not None:
            return batch
        limit = size = request.size * (request.ranks or 1)
        while len(ready := self._ready(request, limit)) >= size:
            if rows := _samplers.whole_groups(ready, size, request.group):
                return (
                    self._deal(request, rows) if request.ranks else self._take(request, rows, rows)
                )
            if len(ready) < limit:
                break
            limit *= 4
        return len(ready)

    def _deal(self, request: Request, rows: list[int]) -> Batch:
        """Consume the rows, and remember a share of about the same length for each rank."""
        assert request.batch_key is not None
        name, task, (mine, number) = request.partition, request.task, request.batch_key
        custom = self.partitions[name].custom
        lengths = [_length(custom.get(row, {}).get(_LENGTH, "1")) for row in rows]
        shares = _samplers.balance(rows, lengths, request.group, request.ranks)
        self.emit("mark", name, task, rows, CONSUMED)
        for rank, share in enumerate(shares):
            self.emit("remember", name, task, rank, number, share)
        return self._describe(*self._slots(name, shares[mine]), request.fields)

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
            if keep or claim.batch_key is None:
                return
            if not claim.rows or len(self.partitions[claim.partition].slots_left(claim.rows)):
                self.emit("remember", claim.partition, claim.task, *claim.batch_key, [])

    def release_dead(self, is_alive: Callable[[int], bool]) -> None:
        """Take back all that members which have gone had: leases, holds and unfinished blocks."""
        owners = {claim.owner for claim in self.leases.values()} | {*self.storage.reserved.values()}
        owners.update(self.endpoints, (hold.owner for hold in self.holds))
        if dead := {owner for owner in owners if not is_alive(owner)}:
            for claim in [claim for claim in self.leases.values() if claim.owner in dead]:
                self.settle(claim, False)
            for block in [block for block, who in self.storage.reserved.items() if who in dead]:
                self.emit("seal", block)
            for hold in [hold for hold in self.holds if hold.owner in dead]:
                self.let_go(hold)
            for owner in dead.intersection(self.endpoints):
                self.serve(owner, None)

    def snapshot(self, hold: Hold) -> tuple[list[Any], list[bytes]]:
        """A dump that shares nothing with the ledger. Its pieces stay until `let_go`."""
        self.emit("hold", hold)
        values, raw = self.dump()
        return json.loads(plain.to_json(values)), raw

    def restore(self, hold: Hold, saved: list[Any], raw: list[bytes]) -> None:
        """Replace every partition with the saved ones, whose pieces have been put to `hold`."""
        origin, next_row, numbers, partitions = saved
        # Metadata that this queue has given out must not come to name another queue's rows.
        shift = 0 if origin == self.settings.origin else self.next_row
        for name in list(self.partitions):
            self.clear_partition(name)
        columns = [base64.b64encode(column).decode() for column in raw]
        self.emit("restore", hold, shift, next_row, numbers, plain.to_json(partitions), columns)

    def let_go(self, hold: Hold) -> None:
        if hold in self.holds:
            self.emit("unhold", hold)

    def claim_endpoint(self, owner: int) -> bool:
        """Whether this member is to serve the metrics. It gives their address later."""
        if is_first := not self.endpoints:
            self.serve(owner, "")
        return is_first

    def serve(self, owner: int, endpoint: str | None) -> None:
        self.emit("endpoint", owner, endpoint)

    def endpoint(self) -> str | None:
        return next(filter(None, self.endpoints.values()), None)

    def figures(self) -> tuple[dict[str, Figures], list[int]]:
        """Also the bytes in each tier."""
        each = {
            n: Figures(p.live, {**p.filled}, {**p.consumed}) for n, p in self.partitions.items()
        }
        return each, list(self.storage.used)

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
                mixed = layout.is_mixed(runs)
                described[field] = (
                    (_PLAIN, None) if mixed else (runs[0].piece.layout, _shapes(runs, has))
                )
        custom = [partition.custom.get(row, {}) for row in rows] if partition.custom else None
        return Batch(rows, described, ready, custom)

    def locate_keys(self, wanted: Keys, fields: Sequence[str] | None) -> dict[str, list[Run]]:
        """Those of `fields` that all the keys have."""
        partition, rows = self._known(wanted)
        if len(rows) < len(wanted.keys):
            missing = [key for key in wanted.keys if key not in partition.rows_by_key]
            raise ValueError(
                f"Key {missing[0]!r} was not found in partition {wanted.partition!r}, which lacks"
                f" {len(missing)} of these {len(wanted.keys)} keys."
            )
        slots = partition.find(rows)[0]
        common = partition.common_fields(slots)
        chosen = common if fields is None else filter(common.__contains__, fields)
        return {field: self.storage.runs(partition.cells[field][slots]) for field in chosen}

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
            layouts = [parse(run.piece.layout) for run in runs]
            if len({each.dtype for each in layouts if each.is_typed()}) > 1:
                raise ValueError(f"Field {field!r} has another dtype in each of these partitions.")
        return found

    def locate_pieces(self, numbers: list[int]) -> dict[str, list[Run]]:
        """For a checkpoint, which copies whole pieces: runs of no rows, under no field's name."""
        return {"": [Run(self.storage.pieces[number], 0, 0) for number in numbers]}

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

    def _add(self, name: str, count: int) -> tuple[Partition, Numbers]:
        if name not in self.partitions:
            self.partitions[name] = Partition()
        self.next_row += count
        return self.partitions[name], self.partitions[name].add(self.next_row - count, count)

    def _on_add(self, name: str, count: int, keys: list[str] | None) -> None:
        partition, slots = self._add(name, count)
        if keys is not None:
            partition.name(range(self.next_row - count, self.next_row), keys)
        partition.changed(slots)

    def add_rows(self, name: str, counts: list[int], puts: list[dict[str, list[Any]]]) -> None:
        """What several puts of new rows do, if they have the same fields."""
        partition, slots = self._add(name, sum(counts))
        fields, first = list(puts[0]), self.storage.next_piece
        for count, pieces in zip(counts, puts, strict=True):
            for field, values in pieces.items():
                self.storage.add(piece := Piece(*values), count)
                partition.note(field, piece.layout)
        cells = storage.cells_of(first, len(fields), counts)
        for n, field in enumerate(fields):
            partition.fill(field, slots, cells + n * storage.MOST_ROWS)
        partition.changed(slots)

    def _on_put(self, rows: Rows | str, count: int, pieces: dict[str, list[Any]]) -> None:
        """`rows` is the name of a partition if they are new."""
        if isinstance(rows, str):
            self.add_rows(rows, [count], [pieces])
            return
        places = [(p := self.partitions[name], p.slots_left(some)) for name, some in rows]
        for field, values in pieces.items():
            cells = storage.cells_of(self.storage.next_piece, 1, [count])
            self.storage.add(piece := Piece(*values), count)
            for partition, slots in places:
                partition.note(field, piece.layout)
                self.storage.release(partition.fill(field, slots, cells[: len(slots)]))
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

    def _on_hold(self, hold: list[int]) -> None:
        numbers = self.holds[Hold(*hold)] = list(self.storage.pieces)
        self.storage.count(dict.fromkeys(numbers, 1), 1)

    def _on_stage(self, hold: list[int], pieces: list[list[Any]]) -> None:
        for values in pieces:
            self.holds.setdefault(Hold(*hold), []).append(self.storage.next_piece)
            self.storage.add(Piece(*values), 1)

    def _on_unhold(self, hold: list[int]) -> None:
        self.storage.count(dict.fromkeys(self.holds.pop(Hold(*hold)), 1), -1)

    def _on_restore(
        self,
        hold: list[int],
        shift: int,
        next_row: int,
        numbers: list[int],
        partitions: str,
        columns: list[str],
    ) -> None:
        old, new = (np.array(each, np.int64) for each in (numbers, self.holds.get(Hold(*hold), [])))
        buffers = (memoryview(base64.b64decode(column)) for column in columns)
        for name, values in json.loads(partitions).items():
            partition = self.partitions[name] = Partition.load(values, buffers)
            partition.renumber(shift)
            for cells in partition.cells.values():
                cells[~partition.alive] = 0
                cells[cells != 0] = moved = storage.moved(cells[cells != 0], old, new)
                self.storage.count(collections.Counter(storage.pieces_of(moved).tolist()), 1)
        self.next_row = max(self.next_row, next_row + shift)

    def _on_endpoint(self, owner: int, endpoint: str | None) -> None:
        self.endpoints.pop(owner, None)
        if endpoint is not None:
            self.endpoints[owner] = endpoint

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
            list(self.holds.items()),
            list(self.endpoints.items()),
        ]
        return values, [column for _, columns in dumps.values() for column in columns]

    @classmethod
    def load(cls, values: list[Any], raw: Iterable[memoryview]) -> Self:
        settings, counters, leases, stored, partitions, holds, endpoints = values
        self, buffers = cls(Settings(*settings)), iter(raw)
        self.next_row, self.next_lease = counters
        self.leases = {claim.lease: claim for claim in map(Claim._make, leases)}
        self.storage = Storage.load(stored)
        self.holds = {Hold(*hold): numbers for hold, numbers in holds}
        self.endpoints = dict(endpoints)
        self.partitions = {name: Partition.load(each, buffers) for name, each in partitions.items()}
        return self


def from_format_1(values: list[Any]) -> list[Any]:
    """That dump had no keys, holds or endpoints."""
    *rest, partitions = values
    return [*rest, {name: [*each, [[], []]] for name, each in partitions.items()}, [], []]


def _length(text: str) -> float:
    try:
        return float(plain.loads(text))
    except (TypeError, ValueError, ImportError):
        raise ValueError(f'A row\'s "total_lengths" must be a number, not {text}.') from None


def _shapes(runs: list[Run], has: NDArray[np.bool_]) -> list[list[int] | None] | None:
    if not parse(runs[0].piece.layout).library or layout.is_dense(runs):
        return None
    shapes = (shape for run in runs for shape in run.shapes())
    return [next(shapes) if present else None for present in has.tolist()]


def _status(partition: Partition, slots: Numbers, values: NDArray[np.bool_]) -> Status:
    torch = any(parse(text).library == "torch" for text in partition.layouts.values())
    return Status(partition.index[slots], values.astype(np.int8), torch)
