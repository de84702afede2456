"""S3

MinIO on loopback checks every signature, and shares the machine's cores with the client. Each run
is a new process, timed once it has its credentials and a connection. Ours starts with an empty
cache and keeps what it downloads: `get_many` for small objects, and `prefetch` for the large one.
The peers only return the bytes, or write one file. Each peer runs at the width, in threads or
requests, that did best in a trial, and `download_file` with parts of 32 MiB.

The DataLoader's case is one shuffled epoch of 16,000 objects of 100 KB, with 4 workers and batches
of 32. Its origin is nginx over TLS at 20 ms, which ignores the signatures that both contenders
send, since MinIO would be the limit. Ours has `Lookahead` and an empty cache that keeps everything.
litdata keeps nothing, and is handed its listing. It looks ahead only when it is read in order, so a
trial picks the faster of a shuffling sampler and a list that was shuffled beforehand.

Both fill the two cores, and by `perf` nginx takes 170 to 200 us of them for each object. The target
would leave a loader about 400 us, which is less than the floor of the cold epoch needs over TLS.
Our writes to shared memory and disk, which litdata does not make, take 100 us or more.
"""

import contextlib
import functools
import io
import os
import random
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from torch.utils.data import DataLoader

from aiocache import SyncCache
from aiocache.datasets import UrlDataset
from aiocache.fetchers.buckets.sigv4 import AwsKeys
from benchmarks import harness, s3_peers
from benchmarks.harness import Row
from benchmarks.loading import BATCH, WORKERS, Workload, torch_loader
from benchmarks.s3_peers import BUCKET, LARGE, SMALL
from tests.buckets import servers
from tests.support import ROOT

OBJECTS, EPOCH = 2000, 16_000
_S3FS = ROOT / ".servers/s3fs/bin/python"
_LITDATA = ROOT / ".servers/litdata"


def _environment(scratch: Path, endpoint: str) -> contextlib.AbstractContextManager[object]:
    """One in which every client goes to `endpoint`, and none asks a metadata server."""
    kept = {name: value for name, value in os.environ.items() if not servers.is_vendors(name)}
    own = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "PYTHONPATH": str(ROOT)}
    settings = kept | own | servers.sealed(scratch) | servers.s3_settings(endpoint)
    return mock.patch.dict(os.environ, settings, clear=True)


@contextlib.contextmanager
def _bucket(scratch: Path) -> Iterator[Callable[[str, bytes], object]]:
    """Sets the environment for it, and yields a function that uploads."""
    with servers.minio(scratch / "minio") as endpoint, _environment(scratch, endpoint):
        client = boto3.Session().client("s3")
        place = {"LocationConstraint": servers.REGION}
        client.create_bucket(Bucket=BUCKET, CreateBucketConfiguration=place)
        client.put_object(Bucket=BUCKET, Key="first", Body=b"x")
        yield lambda key, data: client.upload_fileobj(io.BytesIO(data), BUCKET, key)


def _run(scratch: Path, name: str, width: int, count: int) -> Callable[[], dict[str, float]]:
    def run() -> dict[str, float]:
        os.sync()  # So that no run pays for the writes of the one before.
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            python = _S3FS if name == "s3fs" else sys.executable
            line = [python, s3_peers.__file__, name, str(width), str(count), folder]
            printed = subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout
        return dict(zip(("clock", "cpu"), map(float, printed.split()), strict=True))

    return run


def _best(scratch: Path, name: str, widths: tuple[int, ...], count: int) -> int:
    return min(widths, key=lambda width: _run(scratch, name, width, count)()["clock"])


def small(scratch: Path) -> Iterator[Row]:
    if not _S3FS.exists():
        raise SystemExit("s3fs is not installed. Run .ci/servers minio s3fs.")
    with _bucket(scratch) as upload:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: upload(f"small/{n}", os.urandom(SMALL)), range(OBJECTS)))
        trials = {"s3fs": (16, 128), "boto3": (4, 16)}
        widths = {name: _best(scratch, name, each, OBJECTS // 2) for name, each in trials.items()}
        widths["ours"] = 0
        runs = harness.interleave({n: _run(scratch, n, w, OBJECTS) for n, w in widths.items()})
    peers = {"s3fs": "s3fs `cat`, {} at once", "boto3": "boto3, {} threads"}
    for name, label in peers.items():
        against, case = label.format(widths[name]), "100 KB objects"
        yield harness.rates(case, OBJECTS, runs["ours:clock"], against, runs[f"{name}:clock"], 2)
        ours, theirs = runs["ours:cpu"], runs[f"{name}:cpu"]
        yield harness.times("Client CPU for each", ours, against, theirs, count=OBJECTS, unit="us")


def large(scratch: Path) -> Iterator[Row]:
    with _bucket(scratch) as upload:
        upload("large", os.urandom(LARGE // 100) * 100)
        widths = {"ours": 0, "boto3": _best(scratch, "boto3", (2, 4, 10), 0)}
        runs = harness.interleave({n: _run(scratch, n, w, 0) for n, w in widths.items()})
    against = f"boto3 `download_file`, {widths['boto3']} threads"
    case = "Megabytes of one 1 GB object to disk"
    yield harness.rates(case, LARGE // 10**6, runs["ours:clock"], against, runs["boto3:clock"], 1)


def _our_epoch(work: Workload, prefix: str, folder: str) -> float:
    with SyncCache(folder, policy="epoch") as cache:
        dataset = UrlDataset(work.urls(prefix), cache=cache, transform=zlib.crc32)
        return work.epoch(torch_loader(dataset, lookahead=True))


def _litdata_epoch(work: Workload, prefix: str, folder: str, *, in_order: bool) -> float:
    from litdata import StreamingRawDataset
    from litdata.raw.indexer import FileMetadata

    files = [FileMetadata(url, SMALL) for url in work.urls(prefix)]
    random.shuffle(files)
    indexer = mock.Mock(build_or_load_index=lambda *_: files)
    dataset = StreamingRawDataset(prefix, folder, indexer, cache_files=False, transform=zlib.crc32)
    return work.epoch(DataLoader(dataset, BATCH, shuffle=not in_order, num_workers=WORKERS))


def _against_litdata(scratch: Path) -> tuple[str, harness.Timings]:
    """It changes the environment and the import path, so it needs a process of its own."""
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", ENABLE_STATUS_REPORT="0")
    os.environ.pop("LIGHTNING_CLOUD_PROJECT_ID", None)  # With it, litdata asks a metadata server.
    sys.path.append(str(_LITDATA))
    import litdata  # noqa: F401  # Here, so that no run pays for it.

    work = Workload(scratch, EPOCH, SMALL, files=1000)
    with work.served() as nginx:
        # The first folder of nginx's path serves as the bucket's name.
        base = urlsplit(nginx.base(latency=0.02, tls=True))

        def run(epoch: Callable[[Workload, str, str], float]) -> dict[str, float]:
            os.sync()
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                clock, cpu = harness.isolated_with_cpu(epoch, work, f"s3:/{base.path}", folder)
            assert nginx.take_requests().total() == EPOCH
            return {"clock": clock, "cpu": cpu}

        ways = {
            "a shuffling sampler": functools.partial(_litdata_epoch, in_order=False),
            "a shuffled list": functools.partial(_litdata_epoch, in_order=True),
        }
        with _environment(scratch, f"https://{base.netloc}"):
            os.environ["SSL_CERT_FILE"] = str(nginx.ca)
            best = min(ways, key=lambda way: run(ways[way])["clock"])
            runs = {"ours": lambda: run(_our_epoch), "litdata": lambda: run(ways[best])}
            return best, harness.interleave(runs)


def loader(scratch: Path) -> Iterator[Row]:
    if not _LITDATA.exists():
        raise SystemExit("litdata is not installed. Run .ci/servers litdata.")
    way, t = harness.isolated(_against_litdata, scratch)
    version = (_LITDATA / ".pin").read_text().split()[0].partition("==")[2]
    against = f"litdata {version} `StreamingRawDataset`, no disk cache, {way}"
    case = "A DataLoader over TLS at 20 ms"
    yield harness.rates(case, EPOCH, t["ours:clock"], against, t["litdata:clock"], 1.4)
    ours, theirs = t["ours:cpu"], t["litdata:cpu"]
    yield harness.times("CPU for each", ours, against, theirs, count=EPOCH, unit="us")


def signing(scratch: Path) -> Iterator[Row]:
    urls = [f"https://bucket.s3.test/train/{number}.jpg" for number in range(OBJECTS)]
    keys, signer = AwsKeys("a", "b", "c"), S3SigV4Auth(Credentials("a", "b", "c"), "s3", "r")

    def ours() -> None:
        for url in urls:
            keys.sign(url, "r", {}, time.time())

    def theirs() -> None:
        for url in urls:
            signer.add_auth(AWSRequest("GET", url))

    runs = harness.interleave(
        {"ours": lambda: harness.timed(ours), "botocore": lambda: harness.timed(theirs)}
    )
    case = "Signing a request"
    yield harness.times(case, runs["ours"], "botocore", runs["botocore"], count=OBJECTS, unit="us")


CASES = [loader, small, large, signing]
