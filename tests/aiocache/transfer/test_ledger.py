"""The ledger beside a naive model, and beside copies made from its events and its dumps."""

import json
import random

import pytest

from aiocache.transfer._codec.layout import Piece
from aiocache.transfer._ledger import partition
from aiocache.transfer._ledger.ledger import Ledger
from aiocache.transfer._ledger.replay import apply_all
from aiocache.transfer._ledger.terms import Batch, Keys, Request, Settings


def through_json(value):
    return json.loads(json.dumps(value))


def known_by(ledger):
    """All but where the rows lie in their columns, which depends on when they were packed."""
    rows = {}
    for name, each in ledger.partitions.items():
        slots = each.all_slots()
        columns = {**each.cells, **each.states, "index": each.index, "ordinal": each.ordinal}
        counts = {key: count for key, count in (each.filled | each.consumed).items() if count}
        filled = {
            key: column[slots].tolist() for key, column in columns.items() if column[slots].any()
        }
        rows[name] = filled, counts, each.keys, each.rows_by_key, each.custom
    return through_json([rows, ledger.storage.dump(), ledger.leases, ledger.next_row])


class Model:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.ledger, self.copy = Ledger(Settings(1, [], False)), Ledger(Settings(1, [], False))
        #: By row: its block and position for each field, and the tasks that have had it.
        self.cells, self.had = {}, {}
        self.claims = []

    def some(self):
        return self.chance.sample(list(self.cells), min(len(self.cells), self.chance.randint(1, 9)))

    def put(self):
        old = self.some() if self.chance.random() < 0.5 else []
        field, count = self.chance.choice("ab"), len(old) or self.chance.randint(1, 9)
        block = self.ledger.storage.next_block
        self.ledger.emit("reserve", 0, 64, 5)
        layout = self.chance.choice(["dense numpy int8 0"] * 3 + ["values   0"])
        pieces = {field: Piece(block, 0, 64, 0, layout, None)}
        first = self.ledger.put([("p", old)] if old else "p", count, None, pieces)
        for position, row in enumerate(old or range(first, first + count)):
            self.cells.setdefault(row, {})[field] = block, position
            self.had.setdefault(row, set())

    def use_keys(self):
        keys = Keys("keyed", self.chance.sample("klmno", 2))
        if self.chance.random() < 0.5:
            self.ledger.clear_keys(keys)
        else:
            self.ledger.put(keys, 2, [{"1": str(self.ledger.next_row)}] * 2, {})

    def fetch(self):
        task, fields = self.chance.choice("tu"), self.chance.choice([("a",), ("a", "b")])
        size, group = self.chance.choice([(1, 1), (5, 1), (4, 2)])
        ready = [r for r, c in self.cells.items() if task not in self.had[r] and {*fields} <= {*c}]
        ordinals = {row: n for n, row in enumerate(self.had)}
        paired = {ordinals[row] ^ 1 for row in ready}
        whole = [row for row in ready if group == 1 or ordinals[row] in paired]
        found = self.ledger.fetch(Request("p", task, fields, size, group, None, 7))
        assert isinstance(found, Batch) == (len(whole) >= size)
        if isinstance(found, Batch):
            assert found.rows == whole[:size]
            self.claims.append(found.claim)
            for row in found.rows:
                self.had[row].add(task)

    def settle(self):
        if self.claims:
            claim, keep = self.claims.pop(0), self.chance.random() < 0.6
            self.ledger.settle(claim, keep)
            for row in () if keep else claim.rows:
                self.had[row].discard(claim.task)

    def clear(self):
        self.ledger.clear_rows([("p", rows := self.some())])
        for row in rows:
            del self.cells[row]

    def check(self):
        rows = [row for row in self.some() if "a" in self.cells[row]]
        runs = self.ledger.locate([("p", rows)], ["a"])["a"] if rows else []
        found = [(run.piece.block, n) for run in runs for n in range(run.start, run.stop)]
        assert found == [self.cells[row]["a"] for row in rows]
        needed = {block for cells in self.cells.values() for block, _ in cells.values()}
        assert set(self.ledger.storage.blocks) - self.ledger.storage.garbage == needed
        have = [("b" in cells) for cells in self.cells.values()]
        assert self.ledger.is_produced("p", ["b"]) == (bool(have) and all(have))
        if status := self.ledger.consumption("p", "t"):
            assert self.ledger.is_consumed("p", "t") == (bool(have) and status.values.all())

    def replicate(self):
        apply_all(self.copy, through_json(self.ledger.outbox))
        self.ledger.outbox.clear()
        values, raw = self.ledger.dump()
        assert known_by(self.copy) == known_by(self.ledger)
        self.ledger, self.copy = self.copy, Ledger.load(through_json(values), map(memoryview, raw))


@pytest.mark.parametrize("seed", range(8))
def test_against_a_model(seed, monkeypatch):
    monkeypatch.setattr(partition, "_SMALLEST", 4)
    model = Model(seed)
    actions = [model.put, model.fetch, model.settle, model.clear, model.use_keys, model.replicate]
    for action in model.chance.choices(actions, [9, 8, 6, 2 + seed % 4, 4, 1], k=700):
        action()
        model.check()


def test_a_replay_agrees_on_what_a_field_holds():
    ledger, copy = Ledger(Settings(1, [], False)), Ledger(Settings(1, [], False))
    ledger.emit("reserve", 0, 640, 0)
    for layout in ("dense numpy int8 0", "values   0"):
        ledger.clear_rows([("p", [0])])
        ledger.put("p", 1, None, {"x": Piece(1, 0, 64, 0, layout, None)})
    apply_all(copy, through_json(ledger.outbox))
    assert copy.partitions["p"].layouts == ledger.partitions["p"].layouts == {"x": "values   0"}
