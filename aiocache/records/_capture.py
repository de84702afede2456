"""The Ascend profiler's capture streams: from slices to the rows that are stored."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocache.records import _capture_db
from aiocache.records._capture_db import Rows
from aiocache.records._reader import DamageError, read_records

_SLICE = re.compile(r"(aging|unaging)\.compact\.capture_stream_info\.slice_[0-9]{1,18}")
_MAGIC = b"\x5a\x5a"
#: `ids` is four u16 read as one: model stream, original stream, model and device.
_RECORD = np.dtype(
    {
        "names": ["timestamp", "status", "ids", "unused"],
        "formats": ["<u8", "<u2", "<u8", ("u1", 30)],
        "offsets": [16, 24, 26, 34],
        "itemsize": 64,
    }
)
_MOST_WARNED, _MOST_LISTED = 10, 1000


@dataclass(frozen=True, slots=True)
class CaptureReport:
    """What `capture_streams` read and stored. Without slices, `database` is None."""

    database: Path | None = None
    slices: int = 0
    #: Sound records, with duplicates and ends; and the rows that were made of them.
    records: int = 0
    rows: int = 0
    duplicates: int = 0
    #: Models that started and never ended, and the reverse.
    never_ended: tuple[int, ...] = ()
    never_started: tuple[int, ...] = ()
    mc2_copies: int = 0
    #: Places that gave no records, and the first 1,000 of them.
    damaged: int = 0
    damage: tuple[DamageError, ...] = ()


class _Columns:
    """One stream's records by column, and its damage."""

    def __init__(self, slices: list[Path], check: Callable[[NDArray[Any]], Any]) -> None:
        self.damage: list[DamageError] = []
        self.damaged = self.count = self.lost = 0
        self.columns: dict[str, list[NDArray[Any]]] = {"timestamp": [], "status": [], "ids": []}
        for array in read_records(slices, _RECORD, magic=_MAGIC, check=check, on_damage=self._note):
            self.count += len(array)
            for name, parts in self.columns.items():
                parts.append(array[name].copy())

    def _note(self, error: DamageError) -> None:
        self.damaged += 1
        self.lost = max(self.lost, error.size)
        if len(self.damage) < _MOST_LISTED:
            self.damage.append(error)


def capture_streams(
    result_dir: str | os.PathLike[str], out: str | os.PathLike[str] | None = None
) -> CaptureReport:
    """Store the capture streams of an Ascend profile in SQLite, and extend its Mc2 table.

    The slices are in `result_dir/data`, and `out` is by default `result_dir/../host/sqlite`. What
    an earlier run stored is replaced. Duplicates, unmatched models and damage are warned of.
    """
    source = Path(result_dir).resolve(strict=True)
    streams = _find_slices(source)
    if not streams:
        return CaptureReport()
    readings = [_read(slices) for slices in streams]
    timestamps, statuses, ids = (
        np.concatenate(
            [np.empty(0, _RECORD[name]), *(p for r in readings for p in r.columns[name])]
        )
        for name in ("timestamp", "status", "ids")
    )
    for reading in readings:
        reading.columns.clear()
    kept = _distinct_in_order(timestamps, statuses, ids)
    is_start = statuses[kept] == 0
    starts = kept[is_start]
    rows, ended = Rows(ids[starts], timestamps[starts].view("<i8")), _models(ids[kept[~is_start]])
    usual = (source.parent / "host" / "sqlite").resolve()
    folder = usual if out is None else Path(out).resolve()
    # Sibling folders, such as device_0 and device_1, share the usual place.
    copies = _capture_db.store(folder, os.fsencode(source.name) if folder == usual else b"", rows)
    started = _models(rows.ids)
    report = CaptureReport(
        database=folder / _capture_db.STREAMS_FILE,
        slices=sum(map(len, streams)),
        records=len(ids),
        rows=len(starts),
        duplicates=len(ids) - len(kept),
        never_ended=tuple(sorted(started - ended)),
        never_started=tuple(sorted(ended - started)),
        mc2_copies=copies,
        damaged=sum(reading.damaged for reading in readings),
        damage=tuple(error for reading in readings for error in reading.damage)[:_MOST_LISTED],
    )
    for text in _warnings(report):
        warnings.warn(text, stacklevel=2)
    return report


def _find_slices(source: Path) -> list[list[Path]]:
    try:
        names = os.listdir(source / "data")
    except FileNotFoundError:
        return []
    streams: dict[str, list[Path]] = {"aging": [], "unaging": []}
    for match in filter(None, map(_SLICE.fullmatch, names)):
        streams[match[1]].append(source / "data" / match[0])
    return [slices for slices in streams.values() if slices]


def _is_possible(records: NDArray[Any]) -> Any:
    """No clock gets to 2**63, which SQLite would round."""
    return (records["status"] <= 1) & (records["timestamp"] < 1 << 63)


def _is_typical(records: NDArray[Any]) -> Any:
    return _is_possible(records) & ~records["unused"].any(axis=1)


def _read(slices: list[Path]) -> _Columns:
    """A thread id or a timestamp can hold the magic in every record, which after damage leaves two
    alignments. Zeros in the unused bytes tell them apart, but the format does not promise those."""
    reading = _Columns(slices, _is_possible)
    if reading.lost < 4 * _RECORD.itemsize:
        return reading
    return max(reading, _Columns(slices, _is_typical), key=lambda each: each.count)


def _distinct_in_order(
    timestamps: NDArray[Any], statuses: NDArray[Any], ids: NDArray[Any]
) -> NDArray[np.intp]:
    """Indices of the first of each set of equal records, sorted stably by timestamp."""
    order = np.argsort(timestamps, kind="stable")
    tied = np.diff(timestamps[order]) == 0
    # Only records that share a timestamp can be equal, so only those are sorted by the rest.
    places = np.flatnonzero(np.r_[tied, False] | np.r_[False, tied])
    keys = [column[order[places]] for column in (statuses, ids, timestamps)]
    grouped = np.lexsort(keys)
    repeats = np.logical_and.reduce([np.diff(key[grouped]) == 0 for key in keys])
    return np.delete(order, places[grouped[1:][repeats]])


def _models(ids: NDArray[Any]) -> set[int]:
    return set(np.flatnonzero(np.bincount(ids.view("<u2")[2::4])).tolist())


def _warnings(report: CaptureReport) -> list[str]:
    found = [str(error) for error in report.damage[:_MOST_WARNED]]
    if report.damaged > _MOST_WARNED:
        found.append(f"There is damage in {report.damaged:,} places in all.")
    if count := report.duplicates:
        found.append(f"Left out {count:,} duplicate record{'s' * (count != 1)}.")
    unmatched = [
        f"{what}: {', '.join(map(str, models[:_MOST_WARNED]))}"
        + f" and {len(models) - _MOST_WARNED:,} more" * (len(models) > _MOST_WARNED)
        for what, models in (
            ("Never ended", report.never_ended),
            ("Never started", report.never_started),
        )
        if models
    ]
    if unmatched:
        found.append(
            f"The started and the ended models differ, so the capture may be incomplete."
            f" {'. '.join(unmatched)}."
        )
    return found
