"""Zip archives and parts of files

The archive holds 2,000 stored members of 100 KB, 20 ms away, read shuffled by 4 workers in batches
of 32. fsspec's zip file system is opened once in each worker. It runs over HTTP with a read-ahead
of one member, so that a member costs it one request, and for epoch 2 over a local copy. The Parquet
file has 20 columns in 4 row groups, and pyarrow reads one of them.
"""

import functools
import os
import tempfile
import zipfile
import zlib

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.utils.data

from aiocache import SyncCache
from aiocache.datasets import UrlDataset
from aiocache.torch import DataLoader
from benchmarks.harness import Row, interleave, isolated, rates
from benchmarks.loading import BATCH, SIZE, WORKERS, Workload
from benchmarks.nginx import Nginx

COUNT, LATENCY = 2000, 0.02


class FsspecZip(torch.utils.data.Dataset):
    def __init__(self, url, names):
        self.url, self.names = url, names

    @functools.cached_property
    def archive(self):
        options = {"block_size": SIZE + 1000, "cache_type": "readahead"}
        file = fsspec.url_to_fs(self.url)[0].open(self.url, **options)
        return fsspec.filesystem("zip", fo=file)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return zlib.crc32(self.archive.cat_file(self.names[index]))


def epochs(scratch):
    def ours():
        with (
            tempfile.TemporaryDirectory(dir=scratch) as folder,
            SyncCache(folder, policy="epoch") as cache,
        ):
            urls = [f"zip://{name}::{url}" for name in work.names]
            dataset = UrlDataset(urls, cache=cache, transform=zlib.crc32)
            loader = DataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS)
            return {"cold": work.epoch(loader), "warm": work.epoch(loader)}

    def theirs(source):
        dataset = FsspecZip(source, work.names)
        return work.epoch(torch.utils.data.DataLoader(dataset, BATCH, True, num_workers=WORKERS))

    work = Workload(scratch, COUNT)
    with zipfile.ZipFile(path := work.root / "all.zip", "w") as archive:
        for name in work.names:
            archive.write(work.root / name, name)
    os.sync()
    with work.served() as nginx:
        url = f"{nginx.base(latency=LATENCY)}/all.zip"
        t = interleave(
            {
                "ours": lambda: isolated(ours),
                "remote": lambda: isolated(theirs, url),
                "local": lambda: isolated(theirs, str(path)),
            }
        )
    yield rates("Epoch 1", COUNT, t["ours:cold"], "fsspec's zip over HTTP", t["remote"], None)
    yield rates("Epoch 2", COUNT, t["ours:warm"], "The same, local", t["local"], None)


def column(scratch):
    def ours():
        with SyncCache(scratch / "cache") as cache, cache.open(url) as file:
            assert pq.read_table(file, columns=["c7"]) == table.select(["c7"])

    def theirs():
        with fsspec.filesystem("http").open(url, cache_type="none") as file:
            assert pq.read_table(file, columns=["c7"]) == table.select(["c7"])

    (root := scratch / "served").mkdir()
    table = pa.table({f"c{n}": np.random.default_rng(n).random(250_000) for n in range(20)})
    pq.write_table(table, root / "t.parquet", row_group_size=62_500, use_dictionary=False)
    with Nginx(root, scratch / "nginx") as nginx:
        url, costs = f"{nginx.base()}/t.parquet", []
        for read in (ours, theirs):
            read()
            costs.append(nginx.take_bytes())
    yield Row(
        f"Bytes for one column of a {(root / 't.parquet').stat().st_size / 1e6:.0f} MB file",
        f"{costs[0] / 1e6:.2f} MB",
        "fsspec's HTTP file, exact ranges",
        f"{costs[1] / 1e6:.2f} MB",
        f"{costs[0] / costs[1]:.2f}x its bytes",
    )


CASES = [epochs, column]
