"""A new job over a warm disk

The cold epoch's workload is read by one job, which ends, and so frees the shared tier. A second job
reads it from the disk into the shared tier, and confirms each object with a conditional request at
50 ms. It may download no body. A third makes no request, as when a bucket's listing vouches for the
copies. Each finds the page cache empty.

The epoch is bound by CPU, and reading an object from the disk takes more than receiving it from
loopback: by `perf`, about 120 us of kernel time against 22. The request and the copy to the shared
tier are the same in both. So here a warm disk saves the network's bytes, and no time.
"""

import dataclasses
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness, suite_cold
from benchmarks.harness import Row
from benchmarks.loading import LATENCY, Workload


def _drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*.seg"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def confirmed(scratch: Path) -> Iterator[Row]:
    setting, count = suite_cold.PLAIN, suite_cold.PLAIN.count
    work = Workload(scratch, count, setting.size, files=suite_cold.FILES)
    with work.served() as nginx:
        urls = work.urls(nginx.base(latency=LATENCY))

        def epoch(run: suite_cold.Run, bodies: dict[int, int]) -> float:
            _drop_from_page_cache(run.folder)
            seconds = harness.isolated(suite_cold.CONTENDERS["ours"], run)
            assert nginx.take_sizes() == bodies
            return seconds

        def jobs() -> dict[str, float]:
            run = suite_cold.Run(setting, work, urls, None, Path(tempfile.mkdtemp(dir=scratch)))
            seconds = {
                "cold": epoch(run, {setting.size: count}),
                "confirmed": epoch(run, {0: count}),
                "with no request": epoch(dataclasses.replace(run, revalidate_after=math.inf), {}),
            }
            shutil.rmtree(run.folder)
            return seconds

        t = harness.interleave({"job": jobs})
    for name, target in (("confirmed", 1.5), ("with no request", None)):
        case = f"{setting}, first epoch, {name}"
        yield harness.rates(case, count, t[f"job:{name}"], "our cold epoch", t["job:cold"], target)


CASES = [confirmed]
