"""The main job's workload: objects of 100 KB behind nginx, read by a shuffled DataLoader."""

import contextlib
import random
import time
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.nginx import Nginx

COUNT, SIZE = 4000, 100_000
LATENCY = 0.05
WORKERS, BATCH = 4, 32

warnings.filterwarnings("ignore", "This DataLoader will create")


class Workload:
    """`count` objects named by `names` in `root`. `expected` is the sum of their CRC-32s.

    With `files`, only that many are written, and the other names reach them through links.
    """

    def __init__(
        self, scratch: Path, count: int = COUNT, size: int = SIZE, files: int | None = None
    ) -> None:
        self.scratch, self.root = scratch, scratch / "objects"
        self.root.mkdir()
        self.names = [f"{number:06}.jpg" for number in range(min(count, files or count))]
        noise, sums = random.Random(0).randbytes(size), []
        for name in self.names:
            data = name.encode() + noise[len(name) :]
            (self.root / name).write_bytes(data)
            sums.append(zlib.crc32(data))
        for number in range(len(sums), count):
            link, file = divmod(number, len(sums))
            if file == 0:
                (self.root / str(link)).symlink_to(".")
            self.names.append(f"{link}/{self.names[file]}")
        self.expected = sum(sums[number % len(sums)] for number in range(count))

    @contextlib.contextmanager
    def served(self) -> Iterator[Nginx]:
        with Nginx(self.root, self.scratch / "nginx") as nginx:
            yield nginx

    def urls(self, base: str) -> list[str]:
        return [f"{base}/{name}" for name in self.names]

    def epoch(self, loader: Any) -> float:
        """Seconds for one pass, workers' start and end included. The bytes must be right."""
        began = time.perf_counter()
        total = sum(int(batch.sum()) for batch in loader)
        seconds = time.perf_counter() - began
        if total != self.expected:
            raise AssertionError("a contender returned the wrong bytes")
        return seconds


def torch_loader(dataset: Any, *, lookahead: bool = False, **options: Any) -> Any:
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    from aiocache.datasets import Lookahead

    sampler = BatchSampler(RandomSampler(dataset), BATCH, drop_last=False)
    sampler = Lookahead(sampler, dataset) if lookahead else sampler
    return DataLoader(dataset, batch_sampler=sampler, num_workers=WORKERS, **options)
