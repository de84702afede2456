"""Writes one of each stored thing with this version: `python -m tests.released.store`.

Run it for each release, and commit the archive. Old archives never change.
"""

import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch.utils.data

import aiocache
import aiocache.transfer as tq
from aiocache import SyncCache
from aiocache.datasets import IndexedShardDataset, Mix, ShardDataset, TableDataset, list_urls
from aiocache.torch import DataLoader
from tests.aiocache.tables import files
from tests.buckets import servers
from tests.origin import Origin
from tests.shards import samples_of, shard_of

SMALL, LARGE = bytes(range(251)) * 20, bytes(range(251)) * 36_000
SAMPLES = [samples_of(20, prefix=name) for name in "ab"]
ROWS = {"dense": np.arange(6).reshape(3, 2), "plain": ["a", {"b": (1, b"2")}, None]}
RAGGED = [np.ones(length, np.float32) for length in (1, 2, 3)]
TABLE = files.rows(120)
_LISTING = b"<ListBucketResult><Contents><Key>a b</Key></Contents></ListBucketResult>"


def shuffled():
    return ShardDataset("shards/set.json", shuffle=True, buffer_size=8, seed=3)


def _names(batch):
    return [each.get("__key__", each.get("id")) for each in batch]


def _table():
    return TableDataset("tables/set.json")


def _own_sampler():
    sampler = torch.utils.data.RandomSampler(TABLE, generator=torch.Generator().manual_seed(1))
    return DataLoader(_table(), 8, sampler=sampler, collate_fn=_names)


LOADERS = {
    "table": lambda: DataLoader(_table(), 8, shuffle=True, seed=2, collate_fn=_names),
    "mix": lambda: DataLoader(
        Mix([_table(), IndexedShardDataset("shards/set.json")], [3, 1]),
        8,
        shuffle=True,
        collate_fn=_names,
    ),
    "sampler": _own_sampler,
    "stream": lambda: DataLoader(shuffled(), 8, collate_fn=_names),
}


def store_cache(origin):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as out:
        out.writestr("in/side", SMALL)
    origin.add("/bucket/a%20b", SMALL)
    origin.add("/bucket", _LISTING)
    origin.add("/bucket/", _LISTING)
    with SyncCache("cache", disk="123MB") as cache:
        cache.get(origin.add("/small", SMALL) + "?v=1")
        cache.get(origin.add("/large", LARGE))
        cache.get(origin.add("/part", SMALL), start=10, stop=99)
        cache.get_many(list_urls("s3://bucket/*", cache=cache))
        cache.put("value", SMALL)
        cache.get(f"zip://in/side::{origin.add('/a.zip', archive.getvalue())}")
        list(TableDataset(origin.add("/a.parquet", files.parquet(TABLE)), cache=cache))


def store_shards():
    Path("shards").mkdir()
    for number, samples in enumerate(SAMPLES):
        Path(f"shards/{number}.tar").write_bytes(shard_of(samples))
    command = [sys.executable, "-m", "aiocache", "index", "{0,1}.tar", "-o", "set.json"]
    subprocess.run(command, cwd="shards", check=True)
    dataset = shuffled()
    samples = iter(dataset)
    list(itertools.islice(samples, 13))
    return {"state": dataset.state_dict(), "rest": [sample["__key__"] for sample in samples]}


def store_tables():
    Path("tables").mkdir()
    for number, (suffix, write) in enumerate(
        {"parquet": files.parquet, "jsonl": files.jsonl}.items()
    ):
        Path(f"tables/{number}.{suffix}").write_bytes(write(TABLE[60 * number :][:60]))
    command = [sys.executable, "-m", "aiocache", "index", "0.parquet", "1.jsonl", "-o", "set.json"]
    subprocess.run(command, cwd="tables", check=True)


def store_loaders():
    found = {}
    for name, make in LOADERS.items():
        batches = iter(loader := make())
        list(itertools.islice(batches, 3))
        found[name] = {"state": loader.state_dict(), "rest": list(batches)}
    return found


def store_keys():
    tq.init(name="keyed", directory="cache")
    tq.kv_put("k", "p", fields={"dense": np.arange(3)}, tag={"step": 7})
    tq.save_checkpoint("checkpoint")
    tq.close()


def store_queue():
    tq.init(name="kept", directory="cache")
    meta = tq.get_client().put({**ROWS, "ragged": RAGGED}, partition_id="p")
    meta.update_custom_meta([{"row": row} for row in range(3)])
    tq.get_client().set_custom_meta(meta)
    tq.get_client().get_meta(["dense"], 1, "p", task_name="begun")
    tq.close()


def store_trace(origin):
    code = "import sys, aiocache; c = aiocache.SyncCache(); [c.get(sys.argv[1]) for _ in range(3)]"
    command = [sys.executable, "-c", code, f"{origin.base}/part"]
    subprocess.run(command, env={**os.environ, "AIOCACHE_TRACE": "trace"}, check=True)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    archive = Path(__file__).with_name(f"{aiocache.__version__}.tar.xz").absolute()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as home:
        origin = Origin()
        for name in list(filter(servers.is_vendors, os.environ)):
            del os.environ[name]
        os.environ.update(servers.sealed(home), AIOCACHE_DIR=home, NO_PROXY="127.0.0.1")
        os.environ.update(AWS_ENDPOINT_URL=origin.base, AWS_NO_SIGN_REQUEST="true")
        os.environ["PYTHONPATH"] = str(Path(aiocache.__file__).parents[1])
        os.chdir(scratch)
        store_cache(origin)
        store_queue()
        store_trace(origin)
        store_keys()
        store_tables()
        facts = {"base": origin.base, **store_shards(), "loaders": store_loaders()}
        Path("facts.json").write_text(json.dumps(facts))
        origin.close()
        Path(f"cache/aiocache-{os.geteuid()}").rename("cache/aiocache-UID")
        with tarfile.open(archive, "x:xz") as out:
            out.add(".", filter=anonymous)


if __name__ == "__main__":
    main()
