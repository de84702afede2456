"""Others' events applied many at a time.

Every process replays every event, and an event of a few rows costs about as much as one of a
thousand. So puts of new rows are joined, and consuming and clearing wait for the next event that
could tell the difference. None comes back to a row that has been cleared.
"""

from __future__ import annotations

import collections
from typing import Any

from aiocache.transfer._codec.layout import Piece
from aiocache.transfer._ledger.ledger import Event, Ledger
from aiocache.transfer._ledger.partition import CONSUMED
from aiocache.transfer._ledger.terms import Rows

_LAYOUT = Piece._fields.index("layout")
#: These do the same whether or not other rows have been consumed or cleared by then.
_INDIFFERENT = frozenset({"add", "put", "custom", "remember"})


def apply_all(ledger: Ledger, events: list[Event]) -> None:
    puts: list[Event] = []
    consumed: dict[tuple[str, str], set[int]] = collections.defaultdict(set)
    cleared: dict[str, set[int]] = collections.defaultdict(set)

    def add_rows() -> None:
        if puts:
            ledger.add_rows(puts[0][1], [put[2] for put in puts], [put[3] for put in puts])
            puts.clear()

    def finish() -> None:
        for (name, task), rows in consumed.items():
            ledger.apply(["mark", name, task, [*rows], CONSUMED])
        for name, rows in cleared.items():
            ledger.apply(["clear", name, [*rows]])
        consumed.clear()
        cleared.clear()

    for event in events:
        kind = event[0]
        if kind == "put" and not _keeps_layouts(ledger, event[1], event[3]):
            add_rows()
            finish()  # Which layout a field then has depends on whether it has rows.
            ledger.apply(event)
        elif kind == "put" and isinstance(event[1], str):
            if puts and (event[1] != puts[0][1] or [*event[3]] != [*puts[0][3]]):
                add_rows()
            puts.append(event)
        elif kind == "mark" and event[4] == CONSUMED:
            consumed[event[1], event[2]].update(event[3])
        elif kind == "clear" and event[2] is not None:
            cleared[event[1]].update(event[2])
        else:
            add_rows()
            if kind not in _INDIFFERENT:
                finish()
            ledger.apply(event)
    add_rows()
    finish()


def _keeps_layouts(ledger: Ledger, rows: Rows | str, pieces: dict[str, list[Any]]) -> bool:
    for name in (rows,) if isinstance(rows, str) else (name for name, _ in rows):
        known = ledger.partitions[name].layouts if name in ledger.partitions else {}
        for field, piece in pieces.items():
            if known.get(field) != piece[_LAYOUT]:
                return False
    return True
