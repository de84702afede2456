"""What the origin sees

Counts, not speeds, of one shuffled epoch with `Lookahead` and an empty cache.

**Bytes.** A look-ahead that runs further than the cache holds evicts objects before they are read,
and downloads them again. Four workers read batches of one from nginx at 50 ms, and take 50 ms over
each 10 MB. The two budgets together hold the stated number of objects, half each, and the data is
at least twice that. The figure is the worse of the two policies. Each connection is as fast as
the disk here. Over slower ones, a reply that holds up a reader is cut for parallel parts, which
wastes up to 4 MB for each object that was asked for before any size was known.

**Connections.** Eight workers read 4 KB objects at 500 ms with 8,192 samples known ahead, so each
could use its own limit in full. Their open connections are counted ten times a second. A worker's
share is its mean over the time when all together have at least half of their peak.
"""

import contextlib
import os
import shutil
import statistics
import threading
import time
import zlib
from collections.abc import Iterator
from multiprocessing import active_children
from pathlib import Path
from urllib.parse import urlsplit

from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from aiocache import SyncCache
from aiocache.datasets import Lookahead, UrlDataset
from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.loading import BATCH, LATENCY, WORKERS, Workload

MB = 10**6
#: "About 1,024".
MAX_CONNECTIONS = 1100


def _loader(dataset: UrlDataset, batch: int, workers: int, ahead: int | None = None) -> DataLoader:
    sampler = BatchSampler(RandomSampler(dataset), batch, drop_last=False)
    lookahead = Lookahead(sampler, dataset, batches=ahead)
    return DataLoader(dataset, batch_sampler=lookahead, num_workers=workers)


def _slow_crc(data: bytes) -> int:
    time.sleep(0.005 * len(data) / MB)
    return zlib.crc32(data)


def _epoch_in(budget: int, policy: str, work: Workload, urls: list[str]) -> None:
    folder = work.scratch / "cache"
    with SyncCache(folder, shared=budget // 2, disk=budget // 2, policy=policy) as cache:
        work.epoch(_loader(UrlDataset(urls, cache=cache, transform=_slow_crc), 1, WORKERS))
    shutil.rmtree(folder)


def _origin_bytes(scratch: Path, size: int, count: int) -> Iterator[Row]:
    work = Workload(scratch, count, size, files=4)
    with work.served() as nginx:
        urls = work.urls(nginx.base(latency=LATENCY))
        for held in (4, 10, 25):
            sent = []
            for policy in ("epoch", "lru"):
                harness.isolated(_epoch_in, held * size, policy, work, urls)
                sent.append(nginx.take_bytes())
            ratio = max(sent) / (count * size)
            case = f"Origin bytes over data size, {count} x {size // MB} MB, a cache of {held}"
            yield Row(case, f"{ratio:.2f}", target="at most 1", met=ratio <= 1)


def bytes_10mb(scratch: Path) -> Iterator[Row]:
    yield from _origin_bytes(scratch, 10 * MB, 100)


def bytes_100mb(scratch: Path) -> Iterator[Row]:
    yield from _origin_bytes(scratch, 100 * MB, 50)


def _connections_by_child(port: int) -> dict[int, int]:
    table = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
    sockets = {f"socket:[{row[9]}]" for row in table if row[2].endswith(f":{port:04X}")}
    counts = {}
    for child in active_children():
        files = set()
        with contextlib.suppress(OSError):  # The worker has ended.
            for entry in os.scandir(f"/proc/{child.pid}/fd"):
                with contextlib.suppress(OSError):
                    files.add(os.readlink(entry))
        counts[child.pid] = len(files & sockets)
    return counts


def _watched_epoch(work: Workload, base: str, workers: int) -> list[dict[int, int]]:
    samples, ended = [], threading.Event()

    def watch() -> None:
        while not ended.wait(0.1):
            samples.append(_connections_by_child(urlsplit(base).port))

    with SyncCache(work.scratch / "cache", policy="epoch") as cache:
        dataset = UrlDataset(work.urls(base), cache=cache, transform=zlib.crc32)
        batches = iter(_loader(dataset, BATCH, workers, ahead=8192 // BATCH))
        (watcher := threading.Thread(target=watch)).start()
        try:
            work.epoch(batches)
        finally:
            ended.set()
            watcher.join()
    return samples


def connections(scratch: Path) -> Iterator[Row]:
    work, workers = Workload(scratch, 24_000, 4000, files=1000), 8
    with work.served() as nginx:
        samples = harness.isolated(_watched_epoch, work, nginx.base(latency=0.5), workers)
    peak = max(sum(sample.values()) for sample in samples)
    case = f"Connections to one host from {workers} workers, at the peak"
    yield Row(case, f"{peak:,}", target="about 1,024", met=peak <= MAX_CONNECTIONS)
    busy = [sample for sample in samples if 2 * sum(sample.values()) >= peak]
    pids = {pid for sample in busy for pid in sample}
    shares = sorted(statistics.mean(sample.get(pid, 0) for sample in busy) for pid in pids)
    yield Row(
        "Each worker's share of them",
        ", ".join(f"{share:.0f}" for share in shares),
        target="the least is half of the most, or more",
        met=2 * shares[0] >= shares[-1],
    )


CASES = [bytes_10mb, bytes_100mb, connections]
