"""Clusters

Ray nodes on loopback, each with a cache folder of its own, share this machine's cores with each
other and with nginx. So the request counts hold anywhere, and the rates say what a node's CPU can
do, not what a network can.

The per-node rates leave out the start of the agents, which has a row of its own. A node fetches
alone, or copies from one other node, which is the work of one node when all send and receive at
once. The driver's rate is objects per second of its own CPU time.

The Ray Data epochs are over 100 KB objects at 50 ms latency, on three nodes of one CPU each.
The peer maps fsspec's concurrent `cat` over a dataset of the URLs, one block for each node.
`read_binary_files` is left out, as it asks for each object's size before it starts.
"""

import contextlib
import logging
import os
import random
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.nginx import Nginx
from tests.raycluster import RayCluster

LATENCY = 0.05
SMALL, SMALL_COUNT = 100_000, 4000
LARGE, LARGE_COUNT = 200_000_000, 3


def _serve(scratch: Path, sizes: dict[str, int]) -> Nginx:
    root, block = scratch / "origin", random.Random(0).randbytes(10_000_000)
    root.mkdir()
    for name, size in sizes.items():
        with open(root / name, "wb") as file:
            for start in range(0, size, len(block)):
                file.write(block[: size - start])
    return Nginx(root, scratch / "nginx")


@contextlib.contextmanager
def _cluster(scratch: Path, count: int, **options: int) -> Iterator[RayCluster]:
    """Node n has the resource `node{n}` if it is not the head, and its caches under its home."""
    compiled = {"PYTHONDONTWRITEBYTECODE": ""}  # Our modules have bytecode once installed.
    homes = [{"HOME": scratch / f"home{n}", **compiled} for n in range(count)]
    with RayCluster(homes[:1], object_store=500 << 20, **options) as cluster:
        for number in range(1, count):
            cluster.add(homes[number], resources={f"node{number}": 1})
        cluster.connect()
        yield cluster


def _empty(scratch: Path) -> None:
    for folder in scratch.glob("home*/cache*"):
        shutil.rmtree(folder)
    os.sync()


def _run(urls: list[str], resource: str, placement: str = "replicate") -> dict[str, float]:
    """`cluster.prefetch`, taken apart so that its start is timed by itself."""
    from aiocache.cluster._cache_spec import CacheSpec
    from aiocache.cluster._driver import AgentPool, Dispatcher, _batches

    spec, began = CacheSpec({"directory": "~/cache"}), time.perf_counter()
    with (
        contextlib.closing(AgentPool(spec, placement, False, resource)) as pool,
        contextlib.closing(Dispatcher(pool, spec.keys(), print)) as dispatcher,
        _watching_memory(pool.agents) as peak,
    ):
        start, cpu = time.perf_counter() - began, time.process_time()
        seconds = harness.timed(lambda: dispatcher.run(_batches(iter(urls))))
        cpu, totals = time.process_time() - cpu, dispatcher.totals()
    assert totals.downloaded + totals.copied >= len(urls) and not totals.failed + totals.not_kept
    return {"start": start, "seconds": seconds, "cpu": cpu, "memory": peak[0]}


@contextlib.contextmanager
def _watching_memory(agents: list) -> Iterator[list[int]]:
    import ray

    pids = ray.get([agent.__ray_call__.remote(lambda _: os.getpid()) for agent in agents])
    peak, ended = [0], threading.Event()

    def watch() -> None:
        while not ended.wait(0.05):
            for pid in pids:
                status = Path(f"/proc/{pid}/status").read_text()
                peak[0] = max(peak[0], int(status.split("RssAnon:")[1].split()[0]) * 1024)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        ended.set()
        watcher.join()


def _per_node(scratch: Path, what: str, count: int, size: int) -> Iterator[Row]:
    sizes = {f"{n}.bin": size for n in range(count)}
    with _serve(scratch, sizes) as nginx, _cluster(scratch, 2):
        urls = [f"{nginx.base(latency=LATENCY)}/{name}" for name in sizes]
        fetches, copies = [], []
        for _ in range(harness.ROUNDS):
            fetches.append(_run(urls, "node1"))
            nginx.take_requests()
            copies.append(_run(urls, "CPU"))
            assert not nginx.take_requests()
            _empty(scratch)
    for case, runs in (("fetches", fetches), ("copies", copies)):
        flows = [count * size / run["seconds"] / 1e6 for run in runs]
        yield Row(f"A node {case} {what}", harness.spread(flows, " MB/s"))
    peaks = [run["memory"] / 1e6 for run in copies]
    yield Row("An agent's private memory while it copies them", harness.spread(peaks, " MB"))
    if count > 1000:
        rates = [count / run["cpu"] for run in fetches]
        yield Row("The driver hands out objects", harness.spread(rates, "/s"))
        yield Row("Starting two agents", harness.spread([run["start"] for run in copies], " s"))


def small(scratch: Path) -> Iterator[Row]:
    yield from _per_node(scratch, "100 KB objects", SMALL_COUNT, SMALL)


def large(scratch: Path) -> Iterator[Row]:
    yield from _per_node(scratch, "200 MB objects", LARGE_COUNT, LARGE)


def _requests(case: str, ours: int, against: str, theirs: int, target: int) -> Row:
    return Row(case, f"{ours:,}", against, f"{theirs:,}", "", f"{target:,}", ours == target)


def replicate(scratch: Path) -> Iterator[Row]:
    from aiocache import SyncCache

    sizes = {f"{n}.bin": SMALL for n in range(2000)}
    with _serve(scratch, sizes) as nginx, _cluster(scratch, 3) as cluster:
        import ray

        from aiocache.cluster import prefetch

        urls = [f"{nginx.base(latency=LATENCY)}/{name}" for name in sizes]

        @ray.remote(max_calls=1)  # A new process each time, as an agent is.
        def alone() -> None:
            with SyncCache("~/cache") as cache:
                assert cache.prefetch(urls).ok

        def each_alone() -> None:
            places = [{"ray.io/node-id": node.id} for node in cluster.nodes]
            ray.get([alone.options(label_selector=place).remote() for place in places])

        def together() -> None:
            assert prefetch(urls, cache_options={"directory": "~/cache"}).ok

        asked = {}

        def measure(work) -> float:
            seconds = harness.timed(work)
            asked[work] = nginx.take_requests().total()
            _empty(scratch)
            return seconds

        times = harness.interleave(
            {"ours": lambda: measure(together), "theirs": lambda: measure(each_alone)}
        )
    case, against = "2,000 objects onto three nodes", "each node by itself"
    yield _requests(f"{case}: requests", asked[together], against, asked[each_alone], len(urls))
    yield harness.times(f"{case}: time", times["ours"], against, times["theirs"])


def data(scratch: Path) -> Iterator[Row]:
    sizes = {f"{n}.bin": SMALL for n in range(500)}
    with _serve(scratch, sizes) as nginx, _cluster(scratch, 3):
        import pyarrow
        import ray.data
        from fsspec.implementations.http import HTTPFileSystem

        from aiocache.cluster import read_urls

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray.data.DataContext.get_current().enable_progress_bars = False
        urls = [f"{nginx.base(latency=LATENCY)}/{name}" for name in sizes]
        asked, folders = {}, iter(range(1000))

        def epoch(name: str, dataset) -> float:
            nginx.take_requests()
            began = time.perf_counter()
            batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
            assert sum(map(len, batches)) == len(urls)
            seconds = time.perf_counter() - began
            asked[name] = nginx.take_requests().total()
            return seconds

        def ours() -> dict[str, float]:
            dataset = read_urls(urls, cache_options={"directory": f"~/cache{next(folders)}"})
            return {name: epoch(name, dataset) for name in ("first", "second")}

        def cat(batch: dict) -> pyarrow.Table:
            found = HTTPFileSystem().cat(list(batch["item"]), batch_size=256)
            return pyarrow.table({"url": list(found), "bytes": list(found.values())})

        plain = ray.data.from_items(urls, override_num_blocks=3).map_batches(cat, batch_size=None)
        ours(), epoch("theirs", plain)  # These start the workers.
        rounds = [(ours(), epoch("theirs", plain)) for _ in range(harness.ROUNDS)]
    against, theirs = "`map_batches` of fsspec `cat`", [seconds for _, seconds in rounds]
    yield _requests(
        "Requests in a second Ray Data epoch", asked["second"], against, asked["theirs"], 0
    )
    for name, target in (("first", 1), ("second", None)):
        runs = [both[name] for both, _ in rounds]
        yield harness.rates(f"`read_urls`, {name} epoch", len(urls), runs, against, theirs, target)


CASES = [replicate, small, large, data]
