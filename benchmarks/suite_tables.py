"""Tables

Shuffled epochs under a DataLoader with 2 workers and batches of 64, from nginx at 20 ms. TEXT is
400,000 rows of 2 KB in 16 zstd Parquet files, with row groups of 1,000. IMAGES is 8,000 rows of
100 KB in 8 files, with row groups of 100. Each run is a new process with an empty cache, and its
first epoch includes making the dataset. The workers turn each batch into its rows' ids and their
bytes in all, so the pipe to the main process is not what is measured.

litdata has `StreamingDataset` with `ParquetLoader`, reads nginx as a bucket, and is given its
index. It runs in torch's DataLoader, since its own would insist on spawning the workers, which is
slower. Hugging Face `datasets` streams with its default shuffle, and keeps nothing, so only one
epoch is run. JSONL is TEXT as 16 `.jsonl.zst` files, and ours has a manifest of them.
Private memory is a worker's anonymous memory that no other process shares, at its highest.

The first epochs are bound by CPU, and the profile is flat. A row of TEXT takes about 30 us: 6 in
the main process, 11 to read it and pass it on in a worker, and 11 to download it, decode it and
store it in shared memory. litdata stores no decoded rows, and so mixes few row groups. A row of
JSONL takes 4 us more, for zstd and JSON. Of an image's 650 us in the workers, about 400 are spent
copying bytes and filling fresh pages: in the decoder, in shared memory and in the page cache.
"""

import functools
import importlib.metadata
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.utils.data
import zstandard

from aiocache import SyncCache
from aiocache.datasets import TableDataset
from aiocache.datasets._tables.layout import TextOptions
from aiocache.datasets._tables.tools import write_manifest
from aiocache.torch import DataLoader
from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.nginx import Nginx
from benchmarks.suite_s3 import _LITDATA, _environment

WORKERS, BATCH, LATENCY = 2, 64, 0.02
_LOADING = {"batch_size": BATCH, "num_workers": WORKERS}
_CONTENDERS = "ours", "litdata", "datasets"


class Data(NamedTuple):
    name: str
    files: int
    rows_each: int
    row_size: int
    group: int
    suffix: str = "parquet"
    #: How many times each file is served, under other names.
    copies: int = 1

    @property
    def rows(self) -> int:
        return self.files * self.rows_each * self.copies

    def names(self) -> list[str]:
        return [f"{number:03}.{self.suffix}" for number in range(self.files * self.copies)]

    def urls(self, base: str) -> list[str]:
        return [f"{base}/{self.name}/{name}" for name in self.names()]


TEXT = Data("TEXT", 16, 25_000, 2000, 1000)
IMAGES = Data("IMAGES", 8, 1000, 100_000, 100)
JSONL = TEXT._replace(name="JSONL", suffix="jsonl.zst")


def _values(data: Data) -> list[Any]:
    """Noise for images. Text has words by Zipf's law, and packs about as well as English."""
    chance, size = np.random.default_rng(0), data.rows_each * data.row_size
    whole: Any = chance.bytes(size)
    if data.row_size < 10_000:
        letters = (chance.integers(97, 123, n, np.uint8) for n in chance.integers(2, 10, 30_000))
        words = np.array([each.tobytes().decode() for each in letters], object)
        odds = 1 / np.arange(1, len(words) + 1)
        whole = " ".join(chance.choice(words, size // 4, p=odds / odds.sum()))
    return [whole[at : at + data.row_size] for at in range(0, size, data.row_size)]


def _write(data: Data, root: Path) -> None:
    (folder := root / data.name).mkdir(parents=True)
    values, names = _values(data), data.names()
    for number, name in enumerate(names[: data.files]):
        ids = range(number * data.rows_each, (number + 1) * data.rows_each)
        if data.suffix == "parquet":
            table = pa.table({"id": ids, "value": values})
            pq.write_table(table, folder / name, data.group, compression="zstd")
        else:
            rows = ({"id": id_, "value": value} for id_, value in zip(ids, values, strict=True))
            text = "".join(json.dumps(row) + "\n" for row in rows)
            (folder / name).write_bytes(zstandard.compress(text.encode()))
    for number, name in enumerate(names[data.files :]):
        (folder / name).symlink_to(names[number % data.files])
    if data.suffix != "parquet":
        with SyncCache(root.with_name("counting")) as cache:
            write_manifest(cache, folder, folder / "manifest.json", TextOptions())
        return
    chunks = [
        {"filename": name, "chunk_size": data.rows_each, "dim": None}
        | {"chunk_bytes": (folder / name).stat().st_size}
        for name in names
    ]
    config = dict.fromkeys(("compression", "chunk_size", "chunk_bytes", "data_spec", "encryption"))
    config |= {"data_format": list(map(str, table.schema.types)), "item_loader": "ParquetLoader"}
    index = {"chunks": chunks, "config": config, "updated_at": "0"}
    (folder / "index.json").write_text(json.dumps(index))


class _Reduce:
    """A `collate_fn`. It looks at its worker's memory twice a second."""

    due = 0.0

    def __call__(self, rows: list[dict[str, Any]]) -> tuple[list[int], int, int]:
        memory = 0
        if time.monotonic() > self.due:
            memory, self.due = _private_memory(), time.monotonic() + 0.5
        return [row["id"] for row in rows], sum(len(row["value"]) for row in rows), memory


def _private_memory() -> int:
    """Anonymous pages, less those that are shared. `harness.private_memory` takes too long."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
    sizes = {line.split()[0]: int(line.split()[1]) for line in lines}
    return 1024 * min(sizes["Pss_Anon:"], sizes["Private_Dirty:"])


def _epochs(data: Data, make: Callable[[], Iterable[Any]], count: int) -> dict[str, float]:
    began, found = time.perf_counter(), {"memory": 0.0}
    loader = make()
    for epoch in range(1, count + 1):
        batches, size = [], 0
        for ids, some, memory in loader:
            found.setdefault("first", time.perf_counter() - began)
            found["memory"], size = max(found["memory"], memory / 1e6), size + some
            batches.append(ids)
        found[f"epoch {epoch}"] = time.perf_counter() - began
        seen = np.bincount(np.concatenate(batches))
        if size != data.rows * data.row_size or (seen != data.copies).any():
            raise AssertionError("a contender returned the wrong rows")
        found["groups"] = statistics.mean(len({n // data.group for n in ids}) for ids in batches)
        began = time.perf_counter()
    return found


def _ours(data: Data, base: str, folder: str, epochs: int = 2, **sizes: Any) -> dict[str, float]:
    urls = data.urls(base) if data.suffix == "parquet" else f"{base}/{data.name}/manifest.json"
    window = {"shuffle_window": sizes.pop("window")} if "window" in sizes else {}
    with SyncCache(folder, policy="epoch", **sizes) as cache:

        def make() -> Any:
            dataset = TableDataset(urls, cache=cache)
            return DataLoader(dataset, shuffle=True, collate_fn=_Reduce(), **_LOADING, **window)

        return _epochs(data, make, epochs)


def _litdata(data: Data, base: str, folder: str) -> dict[str, float]:
    from litdata import StreamingDataset
    from litdata.streaming import downloader, item_loader

    item_loader._POLARS_AVAILABLE = True  # It asks for Polars, which its default mode never uses.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True

    def make() -> Any:
        # The first folder of nginx's path serves as the bucket's name.
        bucket, rows = f"s3:/{urlsplit(base).path}/{data.name}", item_loader.ParquetLoader()
        dataset = StreamingDataset(bucket, cache_dir=folder, item_loader=rows, shuffle=True)
        return torch.utils.data.DataLoader(dataset, collate_fn=_Reduce(), **_LOADING)

    return _epochs(data, make, 2)


def _datasets(data: Data, base: str, folder: str) -> dict[str, float]:
    import datasets

    def make() -> Any:
        kind = "parquet" if data.suffix == "parquet" else "json"
        options = {"data_files": data.urls(base), "split": "train", "cache_dir": folder}
        dataset = datasets.load_dataset(kind, streaming=True, **options).shuffle(seed=0)
        return torch.utils.data.DataLoader(dataset, collate_fn=_Reduce(), **_LOADING)

    return _epochs(data, make, 1)


def _run(scratch: Path, way: Callable[..., dict[str, float]], data: Data, base: str) -> Any:
    os.sync()  # So that no run pays for the writes of the one before.
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        found, cpu = harness.isolated_with_cpu(way, data, base, folder)
    return {**found, "cpu": cpu}


def _compare(scratch: Path, data: Data, peers: list[str]) -> harness.Timings:
    """It changes the environment and the import path, so it needs a process of its own."""
    os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", ENABLE_STATUS_REPORT="0")
    os.environ.pop("LIGHTNING_CLOUD_PROJECT_ID", None)  # With it, litdata asks a metadata server.
    sys.path.append(str(_LITDATA))
    ways = {"ours": _ours, "litdata": _litdata, "datasets": _datasets}
    runs: harness.Timings = {}
    with Nginx(scratch / "served", scratch / "nginx") as nginx:
        base = nginx.base(latency=LATENCY)
        with _environment(scratch, f"http://{urlsplit(base).netloc}"):
            os.environ.update(HF_HOME=str(scratch / "hf"), HF_ENDPOINT=f"{base}/no-hub")
            os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")
            for peer in peers:
                __import__(peer)  # Here, so that no run pays for it.
            for name in ["ours", *peers] * harness.ROUNDS:
                for phase, value in _run(scratch, ways[name], data, base).items():
                    runs.setdefault(f"{name}:{phase}", []).append(value)
    return runs


def _measured(scratch: Path, data: Data, *peers: str) -> harness.Timings:
    if "litdata" in peers and not _LITDATA.exists():
        raise SystemExit("litdata is not installed. Run .ci/servers litdata.")
    harness.isolated(_write, data, scratch / "served")
    return harness.isolated(_compare, scratch, data, list(peers))


def _label(peer: str) -> str:
    if peer == "litdata":
        return f"litdata {(_LITDATA / '.pin').read_text().split()[0].partition('==')[2]}"
    return f"`datasets` {importlib.metadata.version('datasets')}"


def _parquet(scratch: Path, data: Data, cold: float) -> Iterator[Row]:
    runs = _measured(scratch, data, "litdata", "datasets")
    for phase, peer, target in (
        ("epoch 1", "litdata", cold),
        ("epoch 1", "datasets", None),
        ("epoch 2", "litdata", 1),
    ):
        ours, theirs = runs[f"ours:{phase}"], runs[f"{peer}:{phase}"]
        yield harness.rates(f"{data.name}, {phase}", data.rows, ours, _label(peer), theirs, target)
    bounds = [("first batch", "first", " s", 1), ("private memory", "memory", " MB", 250)]
    for case, phase, unit, bound in bounds + [("row groups in a batch", "groups", "", 48)] * (
        data is TEXT
    ):
        middle = statistics.median(runs[f"ours:{phase}"])
        ours, *theirs = (harness.spread(runs[f"{n}:{phase}"], unit) for n in _CONTENDERS)
        word, met = ("under", middle < bound) if unit else ("at least", middle >= bound)
        against, target = "litdata; `datasets`", f"{word} {bound}{unit}"
        yield Row(f"{data.name}, {case}", ours, against, "; ".join(theirs), "", target, met)


def text(scratch: Path) -> Iterator[Row]:
    return _parquet(scratch, TEXT, 1.3)


def images(scratch: Path) -> Iterator[Row]:
    return _parquet(scratch, IMAGES, 2)


def json_lines(scratch: Path) -> Iterator[Row]:
    runs = _measured(scratch, JSONL, "datasets")
    against, theirs = _label("datasets"), runs["datasets:epoch 1"]
    for phase, target in (("epoch 1", 2), ("epoch 2", None)):
        ours = runs[f"ours:{phase}"]
        yield harness.rates(f"JSONL, {phase}", JSONL.rows, ours, against, theirs, target)


def small_cache(scratch: Path) -> Iterator[Row]:
    harness.isolated(_write, TEXT, scratch / "served")
    size = sum((scratch / "served/TEXT" / name).stat().st_size for name in TEXT.names())
    way = functools.partial(_ours, epochs=1, shared=size // 8, disk=size // 8, window=size // 20)
    with Nginx(scratch / "served", scratch / "nginx") as nginx:
        _run(scratch, way, TEXT, nginx.base(latency=LATENCY))
        share = nginx.take_bytes() / size
    case = "TEXT, an epoch's downloads with a cache of a quarter of the files"
    yield Row(case, f"{share:.2f}x the files", target="at most 1.1x", met=share <= 1.1)


def tenfold(scratch: Path) -> Iterator[Row]:
    """The same budgets for both, which the smaller fills too."""
    large = TEXT._replace(copies=10)
    harness.isolated(_write, large, scratch / "served")
    way = functools.partial(_ours, epochs=1, shared="1GB", disk="1GB")
    with Nginx(scratch / "served", scratch / "nginx") as nginx:
        base = nginx.base(latency=LATENCY)
        before, many, after = (_run(scratch, way, data, base) for data in (TEXT, large, TEXT))
    against, case = "400,000 rows", "TEXT at ten times the rows"
    few = [run["cpu"] / TEXT.rows for run in (before, after)]
    each = [many["cpu"] / large.rows]
    yield harness.times(f"{case}, CPU for each", each, against, few, at_most=1.2, unit="us")
    ours, theirs = many["memory"], statistics.mean(run["memory"] for run in (before, after))
    cells = f"{ours:.0f} MB", against, f"{theirs:.0f} MB", f"{ours / theirs:.2f}x"
    yield Row(f"{case}, private memory", *cells, "at most 1.2x", ours <= 1.2 * theirs)


CASES = [text, images, json_lines, small_cache, tenfold]
