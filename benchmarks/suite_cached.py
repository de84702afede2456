"""Decoding once

JPEGs of about 100 KB are decoded by Pillow and resized to 256 x 256, in a shuffled DataLoader with
2 workers and batches of 64. Ours is `Cached` over a `UrlDataset` behind nginx at 20 ms, after its
first epoch. The other decodes local files from the page cache. Both keep their workers.

Collating the arrays and passing them to the main process is most of what is left: the same loader
over arrays that are already in each worker's memory is the most that any cache could give.
"""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch.utils.data
from PIL import Image

from aiocache import SyncCache
from aiocache.datasets import Cached, UrlDataset
from aiocache.torch import DataLoader
from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.nginx import Nginx

COUNT, DISTINCT = 4096, 64
LOADING = {"batch_size": 64, "shuffle": True, "num_workers": 2, "persistent_workers": True}


def decode(data: bytes) -> np.ndarray:
    return np.array(Image.open(io.BytesIO(data)).resize((256, 256), Image.Resampling.BILINEAR))


class Files(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return decode(self.paths[index].read_bytes())


def _write(folder: Path) -> list[Path]:
    folder.mkdir()
    paths = [folder / f"{number}.jpg" for number in range(COUNT)]
    for number, path in enumerate(paths):
        if number < DISTINCT:
            noise = np.random.default_rng(number).integers(256, size=(125, 166, 3), dtype=np.uint8)
            Image.fromarray(noise).resize((500, 375)).save(path, quality=88)
        else:
            path.hardlink_to(paths[number % DISTINCT])
    assert 90_000 < paths[0].stat().st_size < 115_000
    return paths


def _epochs(paths: list[Path], base: str, folder: Path) -> harness.Timings:
    expected = COUNT // DISTINCT * sum(int(Files(paths)[n][0].sum()) for n in range(DISTINCT))

    def epoch(loader: torch.utils.data.DataLoader) -> None:
        assert sum(int(batch[:, 0].sum()) for batch in loader) == expected

    with SyncCache(folder, policy="epoch") as cache:
        urls = UrlDataset([f"{base}/{path.name}" for path in paths], cache=cache, transform=decode)
        ours = DataLoader(Cached(urls, 1), **LOADING)
        local = torch.utils.data.DataLoader(Files(paths), **LOADING)
        decoded = [Files(paths)[n] for n in range(DISTINCT)] * (COUNT // DISTINCT)
        memory = torch.utils.data.DataLoader(decoded, **LOADING)
        first = harness.timed(lambda: epoch(ours))
        contenders = {
            "ours": lambda: harness.timed(lambda: epoch(ours)),
            "local": lambda: harness.timed(lambda: epoch(local)),
            "memory": lambda: harness.timed(lambda: epoch(memory)),
        }
        return {"first": [first], **harness.interleave(contenders)}


def jpegs(scratch: Path) -> Iterator[Row]:
    paths = _write(scratch / "images")
    with Nginx(scratch / "images", scratch / "nginx") as nginx:
        t = harness.isolated(_epochs, paths, nginx.base(latency=0.02), scratch / "cache")
        assert nginx.take_requests().total() == COUNT
    against = "decoding local files"
    yield harness.rates("Later epochs", COUNT, t["ours"], against, t["local"], 8)
    yield harness.rates("Later epochs", COUNT, t["ours"], "arrays in memory", t["memory"], None)
    yield harness.rates("The first epoch, once", COUNT, t["first"], against, t["local"], None)


CASES = [jpegs]
