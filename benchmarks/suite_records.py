"""Capture streams into SQLite

`capture_streams` against a plain Python loop that does the same job: `struct.iter_unpack` over the
joined slices, a test of magic and status, a stable sort, a set for duplicates, a dict for batch
ids, and one `executemany` in one transaction. The loop has the garbage collector off, which makes
it faster, and it neither looks for lost alignment nor notes its rows for a second run. Both run in
a fresh process, from the page cache to a committed database, and their tables must be equal.

The records come from 8 devices with 256 streams each, nearly in order, in two series of slices of
2 MB. One in 100 is a duplicate, and one in 100 is an end.
"""

import gc
import os
import shutil
import sqlite3
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from aiocache.records import capture_streams
from benchmarks import harness
from benchmarks.harness import Row

MILLION, SLICE = 1_000_000, 2_000_003
RECORD = struct.Struct("<HHIIIQHHHHH30x")


def _write_profile(result: Path, count: int) -> Path:
    rng = np.random.default_rng(0)
    words = np.zeros((count, 32), "<u2")
    words[:, :8] = 0x5A5A, 5000, 803, 0, 4242, 0, 40, 0
    ticks = 75838889645892 + np.arange(count) * 1000 + rng.integers(0, 5000, count)
    words.view("<u8")[:, 2] = ticks
    words[:, 12] = rng.random(count) < 0.01
    words[:, 13] = rng.integers(256, 512, count)
    words[:, 14] = words[:, 13] // 4
    words[:, 15] = rng.integers(0, 64, count)
    words[:, 16] = rng.integers(0, 8, count)
    words[1::100] = words[::100]
    (result / "data").mkdir(parents=True)
    for name, half in (("aging", words[0::2]), ("unaging", words[1::2])):
        data = memoryview(half.tobytes())
        for number, start in enumerate(range(0, len(data), SLICE)):
            path = result / "data" / f"{name}.compact.capture_stream_info.slice_{number}"
            path.write_bytes(data[start : start + SLICE])
    return result


def _plain_loop(result: Path, out: Path) -> None:
    gc.disable()
    records = []
    for name in ("aging", "unaging"):
        paths = (result / "data").glob(f"{name}.*")
        ordered = sorted(paths, key=lambda path: int(path.name.rpartition("_")[2]))
        for record in RECORD.iter_unpack(b"".join(path.read_bytes() for path in ordered)):
            if record[0] == 0x5A5A and record[6] <= 1:
                records.append(record[5:])
    records.sort(key=lambda record: record[0])
    seen, started, ended, batches, rows = set(), set(), set(), {}, []
    for record in records:
        if record in seen:
            continue
        seen.add(record)
        timestamp, status, stream, original, model, device = record
        if status:
            ended.add(model)
            continue
        started.add(model)
        batch = batches[device, stream] = batches.get((device, stream), -1) + 1
        rows.append((device, model, original, stream, batch, status, timestamp))
    assert started == ended
    out.mkdir()
    with closing(sqlite3.connect(out / "stream_info.db")) as db, db:
        db.execute(
            "CREATE TABLE CaptureStreamInfo (device_id INTEGER, model_id INTEGER,"
            " original_stream_id INTEGER, stream_id INTEGER, batch_id INTEGER,"
            " capture_status INTEGER, timestamp NUMERIC)"
        )
        db.executemany("INSERT INTO CaptureStreamInfo VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


def _ours(result: Path, out: Path) -> None:
    warnings.simplefilter("ignore")
    assert not capture_streams(result, out).damaged


def _contender(work: Callable[[Path, Path], None], result: Path, out: Path) -> Callable[[], float]:
    def run() -> float:
        shutil.rmtree(out, ignore_errors=True)
        os.sync()  # So that no run pays for the writes of the one before.
        return harness.isolated(harness.timed, lambda: work(result, out))

    return run


def _assert_same_table(one: Path, other: Path) -> None:
    query = "SELECT * FROM CaptureStreamInfo"
    first, second = (sqlite3.connect(folder / "stream_info.db") for folder in (one, other))
    with closing(first), closing(second):
        pairs = zip(first.execute(query), second.execute(query), strict=True)
        assert all(mine == theirs for mine, theirs in pairs)


def million(scratch: Path) -> Iterator[Row]:
    result = harness.isolated(_write_profile, scratch / "result", MILLION)
    timings = harness.interleave(
        {
            "ours": _contender(_ours, result, scratch / "ours"),
            "loop": _contender(_plain_loop, result, scratch / "loop"),
        }
    )
    _assert_same_table(scratch / "ours", scratch / "loop")
    case = "A million records"
    yield harness.rates(case, MILLION, timings["ours"], "`struct` loop", timings["loop"], 3)


def ten_million(scratch: Path) -> Iterator[Row]:
    contenders = {}
    for name, count in (("one", MILLION), ("ten", 10 * MILLION)):
        result = harness.isolated(_write_profile, scratch / name, count)
        contenders[name] = _contender(_ours, result, scratch / "out")
    timings = harness.interleave(contenders)
    yield harness.times(
        "Time per record, at ten million",
        [seconds / 10 for seconds in timings["ten"]],
        "At one million",
        timings["one"],
        at_most=1.25,
        count=MILLION,
        unit="us",
    )


CASES = [million, ten_million]
