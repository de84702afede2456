"""Ten times the objects

The cold epochs again, at ten times the objects and at the usual size, to see whether our ratios to
the floor hold. A long epoch of 100 KB objects is 16 GB and runs once, and the others run three
times. The tar shards' section has its own tenfold case.

16 GB do not fit in shared memory. We keep the default budgets, and so a quarter of memory there and
everything on disk. The floor keeps a quarter of memory in each place and then overwrites its oldest
objects, so from there on it takes no fresh pages and no new disk blocks.

That makes the floor cheaper at this size, and we get dearer. What the shared tier has no room for
is written into fresh pages of the page cache, so that the next epoch can find it there, and is read
back through the disk's index and checksum: by `perf`, about 85 us of kernel time for each object.
At 4 KB our cost stays level, and the floor's falls as its start-up is spread over more objects.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness, suite_cold
from benchmarks.harness import Row
from benchmarks.suite_cold import Setting


def _rows(scratch: Path, setting: Setting, rounds: int) -> tuple[Row, Row]:
    (folder := scratch / str(setting.count)).mkdir()
    timings = suite_cold.measure(folder, setting, ["ours", "floor"], rounds)
    return suite_cold.against_floor(setting, timings)


def _compare(scratch: Path, usual: Setting, rounds: int) -> Iterator[Row]:
    short = _rows(scratch, usual, harness.ROUNDS)
    long = _rows(scratch, dataclasses.replace(usual, count=10 * usual.count), rounds)
    for before, row in zip(short, long, strict=True):
        row.target = f"within a tenth of {before.ratio} at {usual.count:,}, or better"
        row.wanted = 0.9 * before.speed
        row.met = row.speed >= row.wanted
        yield row


def plain(scratch: Path) -> Iterator[Row]:
    yield from _compare(scratch, suite_cold.PLAIN, rounds=1)


def tls(scratch: Path) -> Iterator[Row]:
    yield from _compare(scratch, suite_cold.TLS, rounds=1)


def tiny(scratch: Path) -> Iterator[Row]:
    yield from _compare(scratch, suite_cold.TINY, harness.ROUNDS)


CASES = [plain, tls, tiny]
