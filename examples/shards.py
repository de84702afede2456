"""WebDataset shards behind HTTP: streamed, read at random, and resumed, with no conversion."""

import io
import itertools
import json
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from _origin import Origin

from aiocache import SyncCache
from aiocache.datasets import IndexedShardDataset, ShardDataset, iter_samples

SHARDS, SAMPLES = 4, 500


def write_shards(folder: Path) -> None:
    for shard in range(SHARDS):
        with tarfile.open(folder / f"train-{shard:03}.tar", "w") as archive:
            for number in range(shard * SAMPLES, (shard + 1) * SAMPLES):
                for extension, data in (("bin", random.randbytes(20_000)), ("cls", b"%d" % number)):
                    member = tarfile.TarInfo(f"{number:06}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def stream(origin: Origin, cache: SyncCache) -> None:
    for epoch in (1, 2):
        began, asked = time.perf_counter(), origin.requests
        samples = iter_samples(f"{origin.url}/train-{{000..{SHARDS - 1:03}}}.tar", cache=cache)
        next(samples)
        first = time.perf_counter() - began
        count = 1 + sum(1 for _ in samples)
        print(
            f"Epoch {epoch}: the first sample after {first * 1000:.0f} ms, all {count} after"
            f" {time.perf_counter() - began:.2f} s, {origin.requests - asked} requests."
        )


def read_at_random(origin: Origin, cache: SyncCache) -> None:
    dataset = IndexedShardDataset(f"{origin.url}/shards.json", cache=cache)
    sample = dataset[1234]
    print(
        f"With a manifest and an empty cache: sample {sample['__key__']} of {len(dataset)}, for"
        f" {cache.stats().downloaded_bytes / 1000:.0f} kB of downloads."
    )


def resume(origin: Origin, cache: SyncCache) -> None:
    def make() -> ShardDataset:
        manifest = f"{origin.url}/shards.json"
        return ShardDataset(manifest, cache=cache, shuffle=True, buffer_size=100)

    stopped, resumed = make(), make()
    before = list(itertools.islice(stopped, 700))
    state = json.dumps(stopped.state_dict())
    resumed.load_state_dict(json.loads(state))
    same = before + list(resumed) == list(make())
    print(
        f"Stopped after {len(before)} shuffled samples and resumed from {len(state)} bytes of"
        f" state. The same as an uninterrupted epoch: {same}."
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (bucket := Path(scratch, "bucket")).mkdir()
        write_shards(bucket)
        index = ["index", "*.tar", "-o", "shards.json", "--dir", f"{scratch}/indexing"]
        subprocess.run([sys.executable, "-m", "aiocache", *index], cwd=bucket, check=True)
        with Origin(bucket, latency=0.02) as origin:
            for step in (stream, read_at_random, resume):
                with SyncCache(Path(scratch, step.__name__)) as cache:
                    step(origin, cache)


if __name__ == "__main__":
    main()
