"""Our DataLoader

`aiocache.torch.DataLoader(shuffle=True)` on the DataLoader section's workload, for 15 rounds cold
and 40 warm. The shards are 16 with a manifest, 50 ms away, read by 4 workers in batches of 32;
torch's loader shuffles them globally, at a range request a sample. Two machines are two caches,
read one after the other. The resumed loaders have 8 ranks and batches of 32, and are timed from
their constructor to their first batch of indices.
"""

import functools
import json
import os
import shutil
import tempfile
import time
import warnings
import zlib

from aiocache import SyncCache
from aiocache.datasets import IndexedShardDataset, UrlDataset
from aiocache.datasets._shards.tools import write_manifest
from aiocache.torch import DataLoader
from benchmarks.harness import Row, interleave, isolated, rates, spread, timed
from benchmarks.loading import BATCH, COUNT, LATENCY, WORKERS, Workload, torch_loader
from benchmarks.nginx import Nginx
from tests.shards import samples_of, shard_of

WRAPPED = "torch's, with `Lookahead`"


def ours(dataset, **options):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS, **options)


LOADERS = {"ours": ours, "wrapped": functools.partial(torch_loader, lookahead=True)}


def with_empty_cache(scratch, work, *args):
    def run():
        with SyncCache(folder, policy="epoch") as cache:
            return work(cache, *args)

    folder = tempfile.mkdtemp(dir=scratch)
    result = isolated(run)
    shutil.rmtree(folder)
    os.sync()  # So that no contender pays for another's writes.
    return result


def cold(scratch):
    def epoch(cache, make):
        return work.epoch(make(UrlDataset(urls, cache=cache, transform=zlib.crc32)))

    work = Workload(scratch)
    with work.served() as nginx:
        urls = work.urls(nginx.base(latency=LATENCY))
        run = functools.partial(functools.partial, with_empty_cache, scratch, epoch)
        t = interleave({name: run(make) for name, make in LOADERS.items()}, rounds=15)
    yield rates("Epoch 1", COUNT, t["ours"], WRAPPED, t["wrapped"], 0.97)


def warm(scratch):
    work = Workload(scratch)
    with work.served() as nginx, SyncCache(scratch / "cache", policy="epoch") as cache:
        dataset = functools.partial(
            UrlDataset, work.urls(nginx.base()), cache=cache, transform=zlib.crc32
        )
        loaders = {"ours": ours(dataset()), "plain": torch_loader(dataset())}
        for loader in loaders.values():
            work.epoch(loader)
        os.sync()
        epochs = {name: functools.partial(work.epoch, it) for name, it in loaders.items()}
        t = interleave(epochs, rounds=40)
    yield rates("Epoch 2", COUNT, t["ours"], "torch's", t["plain"], 0.95)


def checksum(sample):
    return zlib.crc32(sample["jpg"])


def shards(scratch, size=110_000, each=500):
    (root := scratch / "shards").mkdir()
    count, expected = 16 * each, 0
    for number in range(16):
        samples = samples_of(each, size, f"s{number}-")
        expected += sum(map(checksum, samples))
        (root / f"{number:02}.tar").write_bytes(shard_of(samples))
    stored = sum(path.stat().st_size for path in root.iterdir())
    with SyncCache(scratch / "indexing") as cache:
        write_manifest(cache, f"{root}/*.tar", root / "set.json")

    def epochs(cache, make):
        loader = make(IndexedShardDataset(manifest, cache=cache, transform=checksum))
        seconds = {}
        for epoch in "12":
            began = time.perf_counter()
            assert sum(int(batch.sum()) for batch in loader) == expected
            seconds[epoch] = time.perf_counter() - began
        return seconds

    def downloaded(cache, rank):
        dataset = IndexedShardDataset(manifest, cache=cache, transform=checksum)
        loader = ours(dataset, rank=rank, world_size=2)
        assert sum(map(len, loader)) == sum(map(len, loader)) == count // 2
        return cache.stats().downloaded_bytes, cache.stats().requests

    with Nginx(root, scratch / "nginx") as nginx:
        manifest = f"{nginx.base(latency=LATENCY)}/set.json"
        run = functools.partial(functools.partial, with_empty_cache, scratch, epochs)
        t = interleave({name: run(make) for name, make in LOADERS.items()})
        machines = [with_empty_cache(scratch, downloaded, rank) for rank in range(2)]
    label = f"Shards, {count:,} samples of {size // 1000} KB"
    for epoch in "12":
        mine, theirs = t[f"ours:{epoch}"], t[f"wrapped:{epoch}"]
        yield rates(f"{label}, epoch {epoch}", count, mine, WRAPPED, theirs, None)
    sent, requests = map(sum, zip(*machines, strict=True))
    yield Row(
        f"{label}, downloaded by 2 machines in 2 epochs",
        f"{sent / 1e6:.0f} MB in {requests} requests",
        "the shards",
        f"{stored / 1e6:.0f} MB",
        f"{sent / stored:.2f}x",
        "at most 1.2x",
        sent <= 1.2 * stored,
    )


def small_samples(scratch):
    return shards(scratch, 4000, 4000)


def resume(scratch):
    entries = [{"url": f"{n}.tar", "nsamples": 10**5, "filesize": 10**10} for n in range(10**4)]
    entries = [{**entry, "aiocache_index": [0, 1, "0" * 64]} for entry in entries]
    manifest = {"aiocache": {"index": "set.idx"}, "shardlist": entries}
    (scratch / "set.json").write_text(json.dumps(manifest))

    def first_batch(dataset, state):
        loader = DataLoader(dataset, BATCH, shuffle=True, rank=5, world_size=8)
        loader.load_state_dict(state)
        assert len(next(iter(loader.batch_sampler))) == BATCH

    with SyncCache(scratch / "cache") as cache:
        sharded = IndexedShardDataset(scratch / "set.json", cache=cache)
        for name, dataset in (("", range(10**9)), (" in 10,000 shards", sharded)):
            state = DataLoader(dataset, BATCH, shuffle=True, partitions=8).state_dict()
            work = functools.partial(first_batch, dataset, {**state, "position": 8 * BATCH * 10**6})
            seconds = [timed(work) for _ in range(9)]
            yield Row(
                f"Resuming at step one million of a billion samples{name}",
                spread([each * 1000 for each in seconds], " ms"),
                target="under 1 s",
                met=max(seconds) < 1,
            )


CASES = [cold, warm, shards, small_samples, resume]
