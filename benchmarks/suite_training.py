"""End to end

2,000 JPEGs of 500 x 375 pixels and about 100 KB. The DataLoader's 4 workers decode each and crop it
to 224 x 224. A training step on an accelerator is simulated by sleeping 64 or 32 ms a batch, so 500
or 1,000 images a second is the ceiling. Every contender's pixels are checked against local files'.

At 64 ms every contender keeps the step fed, and they differ in the first batch and the last.
Our first batch comes after about 250 ms, and that of local files after about 140. The difference is
one round trip, and about 50 ms of CPU in each worker to attach and open 64 connections.

At 32 ms, decoding alone fills both cores, so what counts at 50 ms latency is CPU, and we also copy
to shared memory.
"""

import functools
import io
import os
import shutil
import tempfile
import time

import numpy as np
from PIL import Image

from aiocache import SyncCache
from aiocache.datasets import UrlDataset
from benchmarks.harness import interleave, isolated, rates
from benchmarks.loading import torch_loader
from benchmarks.nginx import Nginx
from benchmarks.suite_loader import FSSPEC, FsspecDataset, LocalDataset

IMAGES = 2000


def _photos(root):
    """Smooth colour with grain compresses and decodes much like a photograph."""
    draw, kinds = np.random.default_rng(0), []
    for _ in range(20):
        smooth = Image.fromarray(draw.integers(256, size=(12, 16, 3), dtype=np.uint8))
        pixels = np.asarray(smooth.resize((500, 375))) + draw.normal(0, 14, (375, 500, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            file := io.BytesIO(), "JPEG", quality=92
        )
        kinds.append(file.getvalue())
    root.mkdir()
    for number in range(IMAGES):
        (root / f"{number}.jpg").write_bytes(kinds[number % len(kinds)])
    return sum(int(decode(data)[0].sum()) for data in kinds) * (IMAGES // len(kinds))


def decode(data):
    with Image.open(io.BytesIO(data)) as image:
        return np.array(image.crop((138, 75, 362, 299)))


def _epoch(loader, expected, step):
    began, total = time.perf_counter(), 0
    for batch in loader:
        total += int(batch[:, 0].sum())
        time.sleep(step)
    assert total == expected, "a contender returned the wrong pixels"
    return time.perf_counter() - began


def _ours(urls, folder, *rest):
    with SyncCache(folder, policy="epoch") as cache:
        dataset = UrlDataset(urls, cache=cache, transform=decode)
        return _epoch(torch_loader(dataset, lookahead=True), *rest)


def _fsspec(urls, folder, *rest):
    return _epoch(torch_loader(FsspecDataset(urls, folder, None, decode)), *rest)


def _compare(scratch, step, fsspec_target=None, local_target=None):
    root = scratch / "images"
    expected = _photos(root)
    local = torch_loader(LocalDataset([root / f"{n}.jpg" for n in range(IMAGES)], decode))

    def cold(contender, base):
        folder = tempfile.mkdtemp(dir=scratch)
        urls = [f"{base}/{n}.jpg" for n in range(IMAGES)]
        seconds = isolated(contender, urls, folder, expected, step)
        shutil.rmtree(folder)
        os.sync()
        return seconds

    with Nginx(root, scratch / "nginx") as nginx:
        runs = {"local": functools.partial(isolated, _epoch, local, expected, step)}
        for ms in (50, 200):
            base = nginx.base(latency=ms / 1000)
            runs[f"ours {ms}"] = functools.partial(cold, _ours, base)
            runs[f"fsspec {ms}"] = functools.partial(cold, _fsspec, base)
        t = interleave(runs)
    for ms in (50, 200):
        case = f"Epoch 1 at {ms} ms, steps of {step * 1000:.0f} ms, `Lookahead`"
        row = functools.partial(rates, case, IMAGES, t[f"ours {ms}"])
        yield row(FSSPEC, t[f"fsspec {ms}"], fsspec_target)
        yield row("local files", t["local"], local_target if ms == 50 else None)


def first_epoch(scratch):
    return _compare(scratch, 0.064, fsspec_target=1, local_target=0.97)


def quick_steps(scratch):
    return _compare(scratch, 0.032)


CASES = [first_epoch, quick_steps]
