"""A cold epoch against the floor

A shuffled DataLoader with `Lookahead`, 4 workers and batches of 32 reads from nginx at 50 ms, with
an empty cache. Every contender returns `zlib.crc32(data)`, and the sum is checked. nginx serves
1,000 files under all the URLs.

The floor, `benchmarks/floor.py`, is the least that a caching loader can do in Python: request,
parse, hash the URL, checksum, write to shared memory and to disk, and read back. It shares nothing
between processes, survives no fault, and has the number of connections that did best in a trial.
Like us it fills the cores, so a ratio to it moves less with the machine than one to fsspec.

A rate includes starting and ending the workers. CPU is user and system time of the whole process
tree, without nginx. Ours includes opening and closing the cache, and so all of its writing to disk.

The CPU that we take beyond the floor is Python: claims, two indexes and their look-ups, the host's
limits and the scheduler. By `perf`, the interpreter takes about 195 us of a 100 KB object against
the floor's 55, and 125 against 40 of a 4 KB one, while the kernel's time is about the same. No
function is a tenth of ours. System time varies by a third between rounds, with the cost of fresh
pages on this machine.
"""

import dataclasses
import functools
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from aiocache import HttpOptions, SyncCache
from aiocache.datasets import UrlDataset
from benchmarks import harness
from benchmarks.floor import floor_loader
from benchmarks.harness import Row, Timings
from benchmarks.loading import LATENCY, Workload, torch_loader
from benchmarks.suite_loader import FSSPEC, FsspecDataset

FILES = 1000


@dataclasses.dataclass(frozen=True)
class Setting:
    count: int
    size: int
    tls: bool
    #: The floor's, in each worker.
    connections: int

    def __str__(self) -> str:
        return f"{self.count:,} x {self.size // 1000} KB{' over TLS' * self.tls}"


PLAIN = Setting(16_000, 100_000, tls=False, connections=160)
TLS = Setting(16_000, 100_000, tls=True, connections=64)
TINY = Setting(24_000, 4000, tls=False, connections=256)


@dataclasses.dataclass(frozen=True)
class Run:
    setting: Setting
    work: Workload
    urls: list[str]
    ca: str | None
    folder: Path
    revalidate_after: float | None = None


def _ours(run: Run) -> float:
    options = {"http": HttpOptions(verify=run.ca or True), "revalidate_after": run.revalidate_after}
    with SyncCache(run.folder, policy="epoch", **options) as cache:
        dataset = UrlDataset(run.urls, cache=cache, transform=zlib.crc32)
        return run.work.epoch(torch_loader(dataset, lookahead=True))


def _floor(run: Run) -> float:
    return run.work.epoch(floor_loader(run.urls, run.folder, run.ca, run.setting.connections))


def _fsspec(run: Run) -> float:
    return run.work.epoch(torch_loader(FsspecDataset(run.urls, str(run.folder), run.ca)))


CONTENDERS = {"ours": _ours, "floor": _floor, "fsspec": _fsspec}


def measure(
    scratch: Path, setting: Setting, names: list[str], rounds: int = harness.ROUNDS
) -> Timings:
    """Seconds of each epoch as "name:clock", and of its CPU as "name:cpu"."""
    work = Workload(scratch, setting.count, setting.size, files=FILES)
    with work.served() as nginx:
        urls = work.urls(nginx.base(latency=LATENCY, tls=setting.tls))
        ca = str(nginx.ca) if setting.tls else None

        def epoch(name: str) -> dict[str, float]:
            os.sync()  # So that no contender pays for another's writes.
            run = Run(setting, work, urls, ca, Path(tempfile.mkdtemp(dir=scratch)))
            clock, cpu = harness.isolated_with_cpu(CONTENDERS[name], run)
            shutil.rmtree(run.folder)
            requests = nginx.take_requests().total()
            assert name == "fsspec" or requests == setting.count, f"{name}: {requests} requests"
            return {"clock": clock, "cpu": cpu}

        return harness.interleave({name: functools.partial(epoch, name) for name in names}, rounds)


def against_floor(
    setting: Setting, t: Timings, rate: float | None = None, cpu: float | None = None
) -> tuple[Row, Row]:
    """We should reach `rate` times the floor's rate, on at most `cpu` times its CPU."""
    floor, count = f"the floor, {setting.connections} connections a worker", setting.count
    case = f"{setting}, CPU for each"
    return (
        harness.rates(str(setting), count, t["ours:clock"], floor, t["floor:clock"], rate),
        harness.times(
            case, t["ours:cpu"], floor, t["floor:cpu"], at_most=cpu, count=count, unit="us"
        ),
    )


def _with_fsspec(scratch: Path, setting: Setting, rate: float, cpu: float) -> Iterator[Row]:
    t = measure(scratch, setting, ["ours", "floor", "fsspec"])
    yield from against_floor(setting, t, rate, cpu)
    ours, theirs = t["ours:clock"], t["fsspec:clock"]
    yield harness.rates(str(setting), setting.count, ours, FSSPEC, theirs, None)


def plain(scratch: Path) -> Iterator[Row]:
    yield from _with_fsspec(scratch, PLAIN, rate=0.75, cpu=1.4)


def tls(scratch: Path) -> Iterator[Row]:
    yield from _with_fsspec(scratch, TLS, rate=0.8, cpu=1.3)


def tiny(scratch: Path) -> Iterator[Row]:
    yield from against_floor(TINY, measure(scratch, TINY, ["ours", "floor"]), rate=0.6, cpu=1.8)


CASES = [plain, tls, tiny]
