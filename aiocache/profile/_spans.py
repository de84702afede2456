"""Arithmetic on many spans of time."""

from __future__ import annotations

import sqlite3
from typing import Any

import numpy as np


def as_array(rows: sqlite3.Cursor, width: int) -> Any:
    return np.fromiter(rows, np.dtype((float, width)))


def apart(spans: Any) -> Any:
    """Beginnings and ends, in order and without overlaps."""
    spans = spans[np.argsort(spans[:, 0])]
    spans[1:, 0] = np.maximum(spans[1:, 0], np.maximum.accumulate(spans[:-1, 1]))
    return spans[spans[:, 1] > spans[:, 0]]


def covered(groups: Any, began: Any, ended: Any) -> float:
    """The time that each group's spans cover, summed over the groups."""
    order = np.argsort(groups)
    starts = np.flatnonzero(np.diff(groups[order])) + 1
    parts = np.split(np.column_stack([began, ended])[order], starts)
    return sum(float(np.diff(apart(part)).sum()) for part in parts)


def accrued(spans: Any, amounts: Any, times: Any) -> Any:
    """The total by each of `times`, if each amount builds up evenly over its span."""
    after = np.cumsum(amounts)
    return np.interp(times, spans.ravel(), np.column_stack([after - amounts, after]).ravel())
