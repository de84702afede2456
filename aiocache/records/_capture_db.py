"""Writing CaptureStreamInfo and Mc2CommInfo, which other programs write too.

Invariants:

- Each database has a table of ours, its *undo log*, that lists the rows we added. A run removes
  those rows, adds the new ones and rewrites the log, for both files in one transaction.
- An undo log lies in the file that it describes, so each file is consistent alone. That matters in
  WAL mode, where SQLite commits one file after the other.
- Rows are recognised by their values. VACUUM renumbers rowids, and deleted ones are reused.
- A copy can equal a row of the table's owner, its *twin*. The undo log counts those, so that they
  are not taken for copies after the owner has written the table anew.
"""

from __future__ import annotations

import contextlib
import functools
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocache.errors import CacheError, FormatError

#: Rows handled at a time.
_PART = 50_000

STREAMS_FILE, MC2_FILE = "stream_info.db", "mc2_comm_info.db"
_VERSION = 1
#: Seconds to wait for another program's lock.
_BUSY_TIMEOUT = 20.0
#: Rows in one INSERT. Old SQLite takes only 999 values.
_ROWS_PER_INSERT = 250

_INTEGERS = ("device_id", "model_id", "original_stream_id", "stream_id", "batch_id")
#: Where the first four lie in a row's ids.
_SHIFTS = (48, 32, 16, 0)
_COLUMNS = ", ".join([*_INTEGERS, "capture_status", "timestamp"])
_DECLARED = " INTEGER, ".join([*_INTEGERS, "capture_status", "timestamp NUMERIC"])
_MC2_STREAM = "aicpu_kfc_stream_id"
_MC2_COLUMNS = f"group_name, rank_size, rank_id, usr_rank_id, {_MC2_STREAM}, comm_stream_ids"


class Rows(NamedTuple):
    """Rows of CaptureStreamInfo, by column. `ids` is four u16 read as one: model stream, original
    stream, model and device."""

    ids: NDArray[Any]
    timestamps: NDArray[Any]

    def tables(self) -> Iterator[NDArray[np.int64]]:
        """Parts of the table, with three columns: ids, batch id and timestamp."""
        fields = self.ids.view("<u2").reshape(-1, 4)
        seen: dict[int, int] = {}
        for start in range(0, len(fields), _PART):
            part = slice(start, start + _PART)
            batches = _count_within(fields[part, 3], fields[part, 0], seen)
            yield np.column_stack([self.ids[part].view("<i8"), batches, self.timestamps[part]])

    def stream_pairs(self) -> set[tuple[int, int]]:
        """Each original stream with each model stream that is mapped from it."""
        return {divmod(pair, 1 << 16) for pair in np.unique(self.ids.view("<u4")[::2]).tolist()}

    def pack(self) -> Iterator[bytes]:
        for start in range(0, len(self.ids), _PART):
            yield b"".join(column[start : start + _PART].data for column in self)


def unpack(packed: Iterable[bytes]) -> Rows:
    parts = (np.frombuffer(each, "<i8").reshape(2, -1) for each in packed)
    ids, timestamps = np.concatenate([np.empty((2, 0), "<i8"), *parts], axis=1)
    return Rows(ids.view("<u8"), timestamps)


def _count_within(
    devices: NDArray[Any], streams: NDArray[Any], seen: dict[int, int]
) -> NDArray[np.int64]:
    """For each row, how many before it have the same device and stream. `seen` has the counts of
    earlier parts, and is brought up to date."""
    order = np.lexsort((streams, devices))  # On 16-bit keys this is a radix sort.
    keys = (devices.astype(np.uint32) << 16 | streams)[order]
    firsts = np.r_[0, np.flatnonzero(np.diff(keys)) + 1]
    sizes, groups = np.diff(np.r_[firsts, len(order)]), keys[firsts].tolist()
    before = [seen.get(key, 0) for key in groups]
    seen.update(zip(groups, (sizes + before).tolist(), strict=True))
    counts = np.empty(len(order), np.int64)
    counts[order] = np.arange(len(order)) - np.repeat(firsts - before, sizes)
    return counts


def store(folder: Path, source: bytes, rows: Rows) -> int:
    """Replace the rows that came from `source`. Returns the number of Mc2 copies."""
    streams, mc2 = folder / STREAMS_FILE, folder / MC2_FILE
    folder.mkdir(parents=True, exist_ok=True)
    with _explained(streams):
        db = sqlite3.connect(streams, _BUSY_TIMEOUT, isolation_level=None)
    with contextlib.closing(db):  # Closing rolls back what was not committed.
        db.text_factory = functools.partial(bytes.decode, errors="surrogateescape")
        with _explained(streams):
            db.execute("PRAGMA page_size = 32768")  # For a new file only. It saves system calls.
            db.execute("SELECT count(*) FROM sqlite_master").fetchall()
        with _explained(mc2):
            has_mc2 = mc2.exists() and _attach_mc2(db, mc2)
        both = f"{streams} or {MC2_FILE}" if has_mc2 else streams
        with _explained(both):
            db.execute("BEGIN IMMEDIATE")
        with _explained(streams):
            _replace_streams(db, streams, source, rows)
            pairs = _stream_pairs(db) if has_mc2 else {}
        with _explained(mc2):
            copies = _replace_copies(db, mc2, pairs) if has_mc2 else 0
        with _explained(both):
            db.execute("COMMIT")
    return copies


@contextlib.contextmanager
def _explained(file: object) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        advice = "Repair or move the file, or free some space"
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            advice = "Close the program that is using it"
        raise CacheError(
            f"{file} cannot be updated: {error}. No table was changed. {advice}, and run again."
        ) from error


def _check_version(db: sqlite3.Connection, undo_log: str, file: Path) -> None:
    if (found := db.execute(f"SELECT max(version) FROM {undo_log}").fetchone()[0]) is not None:
        if found != _VERSION:
            raise FormatError(
                f"Its table {undo_log.partition('.')[2]} has version {found}, and this aiocache"
                f" knows {_VERSION}. Upgrade aiocache. No table was changed.",
                file=str(file),
            )


def _replace_streams(db: sqlite3.Connection, file: Path, source: bytes, rows: Rows) -> None:
    undo_log, table = "main.AiocacheCaptureRows", "main.CaptureStreamInfo"
    db.execute(f"CREATE TABLE IF NOT EXISTS {table} ({_DECLARED})")
    db.execute(
        f"CREATE TABLE IF NOT EXISTS {undo_log}"
        " (version INTEGER, source BLOB, first_row INTEGER, packed BLOB)"
    )
    _check_version(db, undo_log, file)
    noted = f"FROM {undo_log} WHERE source = ?"
    if (first := db.execute(f"SELECT min(first_row) {noted}", [source]).fetchone()[0]) is not None:
        parts = db.execute(f"SELECT packed {noted} ORDER BY rowid", [source])
        _remove(db, unpack(packed for (packed,) in parts), first)
        db.execute(f"DELETE {noted}", [source])
    (first,) = db.execute(f"SELECT coalesce(max(rowid), 0) + 1 FROM {table}").fetchone()
    _insert(db, table, rows)
    entries = ((_VERSION, source, first, packed) for packed in rows.pack())
    db.executemany(f"INSERT INTO {undo_log} VALUES (?, ?, ?, ?)", entries)


def _insert(db: sqlite3.Connection, table: str, rows: Rows) -> None:
    """Many rows to a statement: running one costs more than a row does. SQLite takes the ids
    apart for less than it costs to bind each."""
    ids = ", ".join(f"column1 >> {shift} & 65535" for shift in _SHIFTS)
    head = f"INSERT OR FAIL INTO {table} ({_COLUMNS}) SELECT {ids}, column2, 0, column3"

    def statement(count: int) -> str:
        values = ", ".join(["(?, ?, ?)"] * count)
        return f"{head} FROM (VALUES {values})"

    for part in rows.tables():
        whole = len(part) - len(part) % _ROWS_PER_INSERT
        groups = part[:whole].reshape(-1, _ROWS_PER_INSERT * part.shape[1])
        db.executemany(statement(_ROWS_PER_INSERT), map(np.ndarray.tolist, groups))
        db.executemany(statement(1), part[whole:].tolist())


def _remove(db: sqlite3.Connection, rows: Rows, first: int) -> None:
    """One row of the table for each of `rows`, which all differ and were put at rowid `first`."""
    last = first + len(rows.ids) - 1
    place = f"FROM main.CaptureStreamInfo WHERE rowid BETWEEN {first} AND {last}"
    if _are_still_at(db, rows, place):
        db.execute(f"DELETE {place}")
        return
    key = ", ".join(["timestamp", *_INTEGERS, "capture_status"])  # The order that they are in.
    db.execute(f"CREATE TEMP TABLE ours ({_DECLARED}, PRIMARY KEY ({key})) WITHOUT ROWID")
    _insert(db, "temp.ours", rows)
    db.execute(
        "DELETE FROM main.CaptureStreamInfo WHERE rowid IN (SELECT max(stored.rowid) FROM"
        f" main.CaptureStreamInfo stored CROSS JOIN temp.ours USING ({key}) GROUP BY {key})"
    )


def _are_still_at(db: sqlite3.Connection, rows: Rows, place: str) -> bool:
    """By the count and the sum of each column, which is much faster than matching rows."""
    expected = np.zeros(7, np.int64)
    for part in rows.tables():
        ids = [part[:, 0] >> shift & 65535 for shift in _SHIFTS]
        expected += [each.sum() for each in (*ids, part[:, 1], *divmod(part[:, 2], 1 << 32))]
    terms = [*_INTEGERS, "timestamp >> 32", "timestamp & 0xFFFFFFFF", "capture_status IS 0"]
    found = db.execute(f"SELECT {', '.join(f'sum({term})' for term in terms)} {place}").fetchone()
    return list(found) == [*expected.tolist(), len(rows.ids)]


def _stream_pairs(db: sqlite3.Connection) -> dict[int, list[int]]:
    """The model streams of each original stream, over all the rows that we have stored."""
    parts = db.execute("SELECT packed FROM main.AiocacheCaptureRows")
    mapped = defaultdict(list)
    for original, stream in sorted(set().union(*(unpack(part).stream_pairs() for part in parts))):
        mapped[original].append(stream)
    return dict(mapped)


def _attach_mc2(db: sqlite3.Connection, file: Path) -> bool:
    db.execute("ATTACH ? AS mc2", [bytes(file)])
    if db.execute("PRAGMA mc2.table_info(Mc2CommInfo)").fetchall():
        db.execute(f"SELECT rowid, {_MC2_COLUMNS} FROM mc2.Mc2CommInfo LIMIT 0")
        return True
    db.execute("DETACH mc2")
    return False


def _replace_copies(db: sqlite3.Connection, file: Path, mapped: dict[int, list[int]]) -> int:
    undo_log = "mc2.AiocacheMc2Copies"
    db.execute(
        f"CREATE TABLE IF NOT EXISTS {undo_log}"
        f" (version INTEGER, row INTEGER, twins INTEGER, {_MC2_COLUMNS})"
    )
    _check_version(db, undo_log, file)
    _remove_copies(db, undo_log)
    copy = _copying_statement(db)
    originals = db.execute(
        f"SELECT rowid, CAST({_MC2_STREAM} AS INTEGER) FROM mc2.Mc2CommInfo"
        f" WHERE {_MC2_STREAM} = CAST({_MC2_STREAM} AS INTEGER) ORDER BY rowid"
    )
    made = {
        db.execute(copy, [stream, row]).lastrowid
        for row, original in originals.fetchall()
        for stream in mapped.get(original, ())
    }
    note = (
        f"INSERT INTO {undo_log} SELECT ?, rowid, ?, {_MC2_COLUMNS} FROM mc2.Mc2CommInfo"
        " WHERE rowid = ?"
    )
    for rows in _equal_rows(db).values():
        ours = [row for row in rows if row in made]
        db.executemany(note, [(_VERSION, len(rows) - len(ours), row) for row in ours])
    return len(made)


def _equal_rows(db: sqlite3.Connection) -> dict[tuple[object, ...], list[int]]:
    rows_with = defaultdict(list)
    for row, *values in db.execute(f"SELECT rowid, {_MC2_COLUMNS} FROM mc2.Mc2CommInfo"):
        rows_with[tuple(values)].append(row)
    return rows_with


def _remove_copies(db: sqlite3.Connection, undo_log: str) -> None:
    """Of rows with equal values, ours have the noted rowids, or are the latest beyond the twins."""
    rows_with = _equal_rows(db)
    noted_for: dict[tuple[tuple[object, ...], int], set[int]] = defaultdict(set)
    for row, twins, *values in db.execute(f"SELECT row, twins, {_MC2_COLUMNS} FROM {undo_log}"):
        noted_for[tuple(values), twins].add(row)
    for (key, twins), noted in noted_for.items():
        ranked = sorted(((row in noted, row) for row in rows_with[key]), reverse=True)
        count = max(len(noted.intersection(rows_with[key])), min(len(noted), len(ranked) - twins))
        ours = [[row] for _, row in ranked[:count]]
        db.executemany("DELETE FROM mc2.Mc2CommInfo WHERE rowid = ?", ours)
    db.execute(f"DELETE FROM {undo_log}")


def _copying_statement(db: sqlite3.Connection) -> str:
    """Takes the new stream and a rowid. Further columns are copied too, but not a row's own id."""
    columns = db.execute("PRAGMA mc2.table_info(Mc2CommInfo)").fetchall()
    keys = [(name, kind.upper()) for _, name, kind, _, _, in_key in columns if in_key]
    others = ", ".join(
        '"{}"'.format(name.replace('"', '""'))
        for _, name, *_ in columns
        if name.lower() != _MC2_STREAM and keys != [(name, "INTEGER")]
    )
    return (
        f"INSERT OR ABORT INTO mc2.Mc2CommInfo ({_MC2_STREAM}, {others})"
        f" SELECT ?, {others} FROM mc2.Mc2CommInfo WHERE rowid = ?"
    )
