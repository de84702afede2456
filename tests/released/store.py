"""Writes one of each stored thing with this version: `python -m tests.released.store`.

Run it for a release that changes a format, and commit the archive. Old archives never change.
"""

import itertools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import aiocache
import aiocache.transfer as tq
from aiocache import SyncCache
from aiocache.datasets import ShardDataset, list_urls
from tests.buckets import servers
from tests.origin import Origin
from tests.shards import samples_of, shard_of

SMALL, LARGE = bytes(range(251)) * 20, bytes(range(251)) * 36_000
SAMPLES = [samples_of(20, prefix=name) for name in "ab"]
ROWS = {"dense": np.arange(6).reshape(3, 2), "plain": ["a", {"b": (1, b"2")}, None]}
RAGGED = [np.ones(length, np.float32) for length in (1, 2, 3)]
_LISTING = b"<ListBucketResult><Contents><Key>a b</Key></Contents></ListBucketResult>"


def shuffled():
    return ShardDataset("shards/set.json", shuffle=True, buffer_size=8, seed=3)


def store_cache(origin):
    origin.add("/bucket/a%20b", SMALL)
    origin.add("/bucket", _LISTING)
    origin.add("/bucket/", _LISTING)
    with SyncCache("cache", disk="123MB") as cache:
        cache.get(origin.add("/small", SMALL) + "?v=1")
        cache.get(origin.add("/large", LARGE))
        cache.get(origin.add("/part", SMALL), start=10, stop=99)
        cache.get_many(list_urls("s3://bucket/*", cache=cache))
        cache.put("value", SMALL)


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
        Path("facts.json").write_text(json.dumps({"base": origin.base, **store_shards()}))
        origin.close()
        Path(f"cache/aiocache-{os.geteuid()}").rename("cache/aiocache-UID")
        with tarfile.open(archive, "x:xz") as out:
            out.add(".", filter=anonymous)


if __name__ == "__main__":
    main()
