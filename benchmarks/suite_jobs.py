"""A new job over a warm disk

The cold epoch's workload is read by one job, which ends, and so frees the shared tier. A second job
then reads it from the disk, and confirms each object with a conditional request at 50 ms. It may
download no body. The first job has written past the page cache, so the second reads the device.
"""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness, suite_cold
from benchmarks.harness import Row
from benchmarks.loading import LATENCY, Workload


def confirmed(scratch: Path) -> Iterator[Row]:
    setting = suite_cold.PLAIN
    work = Workload(scratch, setting.count, setting.size, files=suite_cold.FILES)
    with work.served() as nginx:
        urls = work.urls(nginx.base(latency=LATENCY))

        def jobs() -> dict[str, float]:
            run = suite_cold.Run(setting, work, urls, None, Path(tempfile.mkdtemp(dir=scratch)))
            seconds = {}
            for name, body in (("cold", setting.size), ("warm", 0)):
                seconds[name], seconds[f"{name} cpu"] = harness.isolated_with_cpu(
                    suite_cold.CONTENDERS["ours"], run
                )
                assert nginx.take_sizes() == {body: setting.count}
            shutil.rmtree(run.folder)
            return seconds

        t = harness.interleave({"job": jobs}, harness.ROUNDS)
    count, cold = setting.count, "our cold epoch"
    yield harness.rates(f"{setting}, first epoch", count, t["job:warm"], cold, t["job:cold"], 1.5)
    yield harness.times(
        f"{setting}, CPU for each",
        t["job:warm cpu"],
        cold,
        t["job:cold cpu"],
        count=count,
        unit="us",
    )


CASES = [confirmed]
