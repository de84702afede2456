"""Label files

The DataLoader's workload, under both frameworks. The baseline is the usual loader for such files:
four urllib threads and a 200-entry LRU in each worker. It, and Paddle shuffled with no set-up, are
timed over 8 batches. The long file has short relative paths, and a third of its labels are Chinese.

The baseline only waits and we fill both cores, so the ratio moves with the machine's speed.
"""

import collections
import concurrent.futures
import importlib
import multiprocessing
import os
import random
import tempfile
import time
import urllib.request
import warnings
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from aiocache import CacheWarning, SyncCache
from aiocache.datasets import LabelFileDataset, Lookahead, UrlDataset
from aiocache.datasets._remote import default_cache
from aiocache.datasets.paddleocr import SimpleDataSet
from benchmarks import harness, loading
from benchmarks.harness import Row, interleave, isolated, rates, timed, times
from benchmarks.loading import BATCH, COUNT, LATENCY, WORKERS, Workload
from benchmarks.nginx import Nginx

LINES = 10_000_000
#: Without look-ahead an epoch takes nearly a minute, so only this many batches are read.
SLOW_BATCHES = 12
SLOW_COUNT = (SLOW_BATCHES - WORKERS) * BATCH
BASELINE = "4 urllib threads and an LRU"


class ThreadedLru:
    """The usual loader. Each worker has four urllib threads and a 200-entry LRU, and starts by
    fetching the first 200 URLs of the list."""

    def __init__(self, labels: Path) -> None:
        self._urls = [line.partition("\t")[0] for line in labels.read_text().splitlines()]
        self._pool: concurrent.futures.ThreadPoolExecutor | None = None
        self._kept: collections.OrderedDict[str, Any] = collections.OrderedDict()

    def __len__(self) -> int:
        return len(self._urls)

    def __getitem__(self, index: int) -> int:
        if self._pool is None:
            self._pool = concurrent.futures.ThreadPoolExecutor(4)
            self._kept.update((url, self._pool.submit(download, url)) for url in self._urls[:200])
        kept = self._kept.pop(url := self._urls[index], None)
        if isinstance(kept, concurrent.futures.Future):
            kept = None if kept.cancel() else kept.result()
        self._kept[url] = data = kept or download(url)
        if len(self._kept) > 200:
            self._kept.popitem(last=False)
        return zlib.crc32(data)


def download(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=30) as response:
        return response.read()


def checksum(item: dict[str, Any]) -> int:
    return zlib.crc32(item["image"])


def simple_dataset(labels: Path) -> SimpleDataSet:
    settings = {"label_file_list": [labels], "transforms": [checksum]}
    config = {"Global": {}, "Train": {"dataset": settings, "loader": {"shuffle": True}}}
    return SimpleDataSet(config, "Train", None, seed=0)


def paddle_loader(dataset: Any, *, lookahead: bool = False, shuffle: bool = True) -> Any:
    from paddle.io import DataLoader, DistributedBatchSampler

    sampler = DistributedBatchSampler(dataset, BATCH, shuffle=shuffle)
    sampler = Lookahead(sampler, dataset) if lookahead else sampler
    return DataLoader(dataset, batch_sampler=sampler, num_workers=WORKERS)


class FirstBatches:
    """The start of a shuffled epoch, as a dataset of its own."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._indices = random.sample(range(len(dataset)), SLOW_BATCHES * BATCH)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[self._indices[index]]


class Race:
    """Contenders for one cold epoch. Each run is a fork of a process that has the framework."""

    def __init__(self, workload: Workload, nginx: Nginx, loader: Callable[..., Any]) -> None:
        self._workload, self._nginx, self._loader = workload, nginx, loader
        self.urls = workload.urls(nginx.base(latency=LATENCY))
        self.labels = workload.scratch / "labels.txt"
        self.labels.write_text("".join(f"{url}\ttext {n}\n" for n, url in enumerate(self.urls)))
        self._requests: set[int] = set()

    def _cold(self, work: Callable[[], float]) -> float:
        def in_fresh_cache(folder: str) -> float:
            os.environ["AIOCACHE_DIR"] = folder
            with default_cache():
                return work()

        with tempfile.TemporaryDirectory(dir=self._workload.scratch) as folder:
            return isolated(in_fresh_cache, folder)

    def epoch(self, make: Callable[[], Any], **options: Any) -> float:
        self._nginx.take_requests()
        seconds = self._cold(lambda: self._workload.epoch(self._loader(make(), **options)))
        self._requests.add(self._nginx.take_requests().total())
        return seconds

    def slow(self, make: Callable[[], Any]) -> float:
        """Seconds for `SLOW_COUNT` samples. The start is left out, which is in their favour."""

        def some_batches() -> float:
            warnings.simplefilter("ignore", CacheWarning)
            arrived = [time.perf_counter() for _ in self._loader(FirstBatches(make()))]
            return arrived[-1] - arrived[WORKERS - 1]

        return self._cold(some_batches)

    def baseline(self) -> float:
        return self.slow(lambda: ThreadedLru(self.labels))

    def requests(self, framework: str) -> Row:
        counts = " or ".join(f"{count:,}" for count in sorted(self._requests))
        case, met = f"Origin requests, {framework}", self._requests == {COUNT}
        return Row(case, counts, "objects", f"{COUNT:,}", "", "exactly 1 each", met)


def _beside_baseline(case: str, ours: list[float], baseline: list[float]) -> Row:
    whole_epochs = [seconds * COUNT / SLOW_COUNT for seconds in baseline]
    return rates(case, COUNT, ours, BASELINE, whole_epochs, 25)


def _torch_rows(scratch: Path) -> list[Row]:
    importlib.import_module("torch")
    workload = Workload(scratch)
    with workload.served() as nginx:
        race = Race(workload, nginx, loading.torch_loader)
        urls = partial(UrlDataset, race.urls, transform=zlib.crc32)
        labels = partial(LabelFileDataset, race.labels, transform=checksum)
        timings = interleave(
            {
                "urls": partial(race.epoch, urls, lookahead=True),
                "labels": partial(race.epoch, labels, lookahead=True),
                "baseline": race.baseline,
            }
        )
    case, ours = "Epoch 1, torch, `LabelFileDataset` with `Lookahead`", timings["labels"]
    return [
        rates(case, COUNT, ours, "`UrlDataset` with `Lookahead`", timings["urls"], 0.9),
        _beside_baseline(case, ours, timings["baseline"]),
        race.requests("torch"),
    ]


def _paddle_rows(scratch: Path) -> list[Row]:
    warnings.filterwarnings("ignore", "No ccache")
    importlib.import_module("paddle")
    workload = Workload(scratch)
    with workload.served() as nginx:
        race = Race(workload, nginx, paddle_loader)
        make = partial(simple_dataset, race.labels)
        timings = interleave(
            {
                "planned": partial(race.epoch, make, lookahead=True),
                "in order": partial(race.epoch, make, shuffle=False),
                "alone": partial(race.slow, make),
                "baseline": race.baseline,
            }
        )
    case, baseline = "Epoch 1, Paddle, `SimpleDataSet`", timings["baseline"]
    return [
        _beside_baseline(f"{case} with `Lookahead`", timings["planned"], baseline),
        _beside_baseline(f"{case}, sampler in order, no set-up", timings["in order"], baseline),
        rates(
            f"{case}, shuffled, no set-up", SLOW_COUNT, timings["alone"], BASELINE, baseline, None
        ),
        race.requests("Paddle"),
    ]


def under_torch(scratch: Path) -> Iterator[Row]:
    yield from isolated(_torch_rows, scratch)


def under_paddle(scratch: Path) -> Iterator[Row]:
    yield from isolated(_paddle_rows, scratch)


def _long_file(scratch: Path) -> Path:
    """Short relative paths are the hard case. A third of the labels are Chinese."""
    words = ["STREET", "no parking", "北京市海淀区"]
    lines = "".join(f"train/@/word_{n:05}.jpg\t{words[n % 3]}\n" for n in range(LINES // 100))
    with (scratch / "long.txt").open("w", encoding="utf-8") as file:
        file.writelines(lines.replace("@", f"{part:02}") for part in range(100))
    return scratch / "long.txt"


def load(scratch: Path) -> Iterator[Row]:
    labels, kept = _long_file(scratch), []

    def readlines() -> float:
        with labels.open("rb") as file:
            return timed(lambda: kept.append(file.readlines()))

    def ours(**options: Any) -> float:
        with SyncCache(scratch / "cache") as cache:
            return timed(lambda: kept.append(LabelFileDataset(labels, cache=cache, **options)))

    timings = interleave(
        {
            "in order": lambda: isolated(ours),
            "shuffled": lambda: isolated(lambda: ours(shuffle=True)),
            "readlines": lambda: isolated(readlines),
        }
    )
    for name in ("in order", "shuffled"):
        case, against = f"Load {LINES:,} lines, {name}", "binary `readlines()`"
        yield times(case, timings[name], against, timings["readlines"], at_most=3)


def _walk(dataset: LabelFileDataset, pipe: Any) -> None:
    """Touch every page of the lines and of the order, in two epochs."""
    for _ in range(2):
        for index in range(0, len(dataset), 101):
            dataset.urls_for(index)
        pipe.send(harness.private_memory())
        pipe.recv()


def _worker_memory(labels: Path, folder: Path, method: str) -> int:
    with SyncCache(folder) as cache:
        dataset = LabelFileDataset(labels, shuffle=True, cache=cache)
        context = multiprocessing.get_context(method)
        ours, theirs = context.Pipe()
        worker = context.Process(target=_walk, args=(dataset, theirs))
        worker.start()
        theirs.close()
        sizes = []
        for epoch in (1, 2):
            sizes.append(ours.recv())
            dataset.set_epoch(epoch)
            ours.send(None)
        worker.join()
    return max(sizes)


def memory(scratch: Path) -> Iterator[Row]:
    long, short = _long_file(scratch), scratch / "short.txt"
    short.write_text("a.jpg\tx\n")
    for method in ("fork", "spawn"):
        sizes = [isolated(_worker_memory, each, scratch / "c", method) for each in (long, short)]
        added = (sizes[0] - sizes[1]) / 1e6
        case = f"Private memory that {LINES:,} lines add to a worker, {method}"
        yield Row(case, f"{added:.1f} MB", target="under 50 MB", met=added < 50)


CASES = [under_torch, under_paddle, load, memory]
