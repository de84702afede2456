"""DataLoader

4,000 objects of 100 KB at 50 ms latency, read by a shuffled DataLoader with 4 workers and batches
of 32. Every contender returns `zlib.crc32(data)`, and the sum is checked. Times include starting
and ending the workers. Up to 256 MiB of epoch 1 may still be on its way to disk when it ends. Epoch
2 stands for any later epoch, each with new workers.

Where targets are missed:

- **Epoch 1 against the bare loop.** It is one process that keeps nothing, while we also start the
  DataLoader's workers and copy each object to shared memory and to disk.
- **Over TLS.** nginx does its half of the handshakes and the encryption on the same two cores. This
  machine's OpenSSL prefers the P-384 curve, at about 4 ms of CPU a side even for a resumed session,
  so the connections that hide the latency take much of so short an epoch.
- **Epoch 2.** A quarter of the epoch is starting workers, and much of the rest is the CRC, so all
  three contenders are close.
"""

import asyncio
import functools
import os
import shutil
import ssl
import tempfile
import zlib

import aiohttp
import fsspec
import fsspec.implementations.cached
import fsspec.implementations.http
import torch.utils.data

from aiocache import HttpOptions, SyncCache
from aiocache.datasets import UrlDataset
from benchmarks.harness import Row, interleave, isolated, private_memory, rates, timed
from benchmarks.loading import COUNT, LATENCY, Workload, torch_loader

FSSPEC = "fsspec simplecache, `cat(list)`"
BARE = "bare aiohttp, 256 in flight, no cache"


class FsspecDataset(torch.utils.data.Dataset):
    def __init__(self, urls, folder, ca, transform=zlib.crc32):
        self.urls, self.folder, self.ca, self.fs = urls, folder, ca, None
        self.transform = transform

    def __len__(self):
        return len(self.urls)

    def __getitems__(self, indices):
        if self.fs is None:
            options = {"ssl": ssl.create_default_context(cafile=self.ca)} if self.ca else {}
            self.fs = fsspec.filesystem(
                "simplecache",
                target_protocol="http",
                target_options=options,
                cache_storage=self.folder,
            )
        urls = [self.urls[index] for index in indices]
        found = self.fs.cat(urls)
        return [self.transform(found[url]) for url in urls]


class LocalDataset(torch.utils.data.Dataset):
    def __init__(self, paths, transform=zlib.crc32):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb", buffering=0) as file:
            return self.transform(file.readall())


def ours(work, urls, ca, folder, lookahead):
    http = HttpOptions(verify=ca or True)
    with SyncCache(folder, policy="epoch", http=http) as cache:
        dataset = UrlDataset(urls, cache=cache, transform=zlib.crc32)
        return two_epochs(work, torch_loader(dataset, lookahead=lookahead))


def with_fsspec(work, urls, ca, folder):
    return two_epochs(work, torch_loader(FsspecDataset(urls, folder, ca)))


def two_epochs(work, loader):
    return {"1": work.epoch(loader), "2": work.epoch(loader)}


def bare(work, urls, ca, folder):
    async def lane(session, rest):
        total = 0
        for url in rest:
            async with session.get(url) as response:
                total += zlib.crc32(await response.read())
        return total

    async def main():
        tls = ssl.create_default_context(cafile=ca) if ca else True
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=tls)) as s:
            rest = iter(urls)
            assert sum(await asyncio.gather(*(lane(s, rest) for _ in range(256)))) == work.expected

    return timed(lambda: asyncio.run(main()))


def local(work, urls, ca, folder):
    return work.epoch(torch_loader(LocalDataset([str(work.root / name) for name in work.names])))


CONTENDERS = {
    "plain": functools.partial(ours, lookahead=False),
    "ahead": functools.partial(ours, lookahead=True),
    "fsspec": with_fsspec,
    "bare": bare,
    "local": local,
}


def compare(scratch, names, *, latency, tls=False, enough=()):
    """Timings, and the numbers of requests that any object got from our runs."""
    work, requests = Workload(scratch), set()
    with work.served() as nginx:
        urls = work.urls(nginx.base(latency=latency, tls=tls))

        def run(name):
            folder = tempfile.mkdtemp(dir=scratch)
            result = isolated(CONTENDERS[name], work, urls, str(nginx.ca) if tls else None, folder)
            shutil.rmtree(folder)
            os.sync()  # So that no contender pays for another's writes.
            counts = nginx.take_requests()
            if name in ("plain", "ahead"):
                requests.update(counts.values(), [0] * (len(counts) < COUNT))
            if enough and isinstance(result, dict):
                return {phase: result[phase] for phase in enough}
            return result

        return interleave({name: functools.partial(run, name) for name in names}), requests


def first_epoch(scratch, tls=False):
    names = ["plain", "ahead", "fsspec", "bare"]
    t, requests = compare(scratch, names, latency=LATENCY, tls=tls, enough="1")
    label = "Epoch 1 over TLS" if tls else "Epoch 1"
    yield rates(f"{label}, plain DataLoader", COUNT, t["plain:1"], FSSPEC, t["fsspec:1"], 1)
    yield rates(f"{label}, `Lookahead`", COUNT, t["ahead:1"], FSSPEC, t["fsspec:1"], 1.5)
    yield rates(f"{label}, `Lookahead`", COUNT, t["ahead:1"], BARE, t["bare"], 0.8)
    each = " or ".join(map(str, sorted(requests)))
    case = f"Origin requests per object, both epochs{', TLS' * tls}"
    yield Row(case, each, target="exactly 1", met=requests == {1})


def first_epoch_tls(scratch):
    return first_epoch(scratch, tls=True)


def far_origin(scratch, tls=False):
    t, _ = compare(scratch, ["ahead", "fsspec"], latency=0.2, tls=tls, enough="1")
    label = f"Epoch 1 at 200 ms{' over TLS' * tls}, `Lookahead`"
    yield rates(label, COUNT, t["ahead:1"], FSSPEC, t["fsspec:1"], 3)


def far_origin_tls(scratch):
    return far_origin(scratch, tls=True)


def second_epoch(scratch):
    """Each loader has had its first epoch, and starts new workers for every further one."""
    work = Workload(scratch)
    with work.served() as nginx, SyncCache(scratch / "ours", policy="epoch") as cache:
        urls = work.urls(nginx.base())
        dataset = functools.partial(UrlDataset, urls, cache=cache, transform=zlib.crc32)
        loaders = {
            "plain": torch_loader(dataset()),
            "ahead": torch_loader(dataset(), lookahead=True),
            "fsspec": torch_loader(FsspecDataset(urls, str(scratch / "fsspec"), None)),
            "local": torch_loader(LocalDataset([str(work.root / name) for name in work.names])),
        }
        for loader in loaders.values():
            work.epoch(loader)
        os.sync()
        t = interleave({name: functools.partial(work.epoch, it) for name, it in loaders.items()})
    for name, label in (("plain", "Epoch 2, plain DataLoader"), ("ahead", "Epoch 2, `Lookahead`")):
        yield rates(label, COUNT, t[name], FSSPEC, t["fsspec"], 1.25)
        yield rates(label, COUNT, t[name], "local files", t["local"], 0.9)


class Watched(UrlDataset):
    """Every 500th item is the worker's private memory, and the rest are 0."""

    def __getitem__(self, index):
        super().__getitem__(index)
        return private_memory() if index % 500 == 0 else 0


def worker_memory(scratch):
    work = Workload(scratch, 10 * COUNT)
    with work.served() as nginx, SyncCache(scratch / "ours", policy="epoch") as cache:
        dataset = Watched(work.urls(nginx.base(latency=LATENCY)), cache=cache)
        peak = max(int(batch.max()) for batch in torch_loader(dataset, lookahead=True))
        budget = cache.stats().memory.budget
    yield Row(
        f"A worker's peak private memory, {10 * COUNT:,} objects",
        f"{peak / 1e6:.0f} MB",
        "its `memory` budget",
        f"{budget / 1e6:.0f} MB",
        f"{(peak - budget) / 1e6:+.0f} MB",
        "at most +100 MB",
        peak - budget <= 100e6,
    )


CASES = [first_epoch, first_epoch_tls, far_origin, far_origin_tls, second_epoch, worker_memory]
