"""Tiers

`get` is timed through `get_or_put`, on values that are cached. The hit rate is counted at the
origin, over epochs 2 to 6. The disk's rows have a warm page cache, and `AIOCACHE_BENCH_OBJECTS`
sets their size.

`view` and a small `put` are Python's own overhead, spread over hashing the URL, the index and the
record's checks, where LMDB is C. Most of a 100 KB `get` is the kernel's copy.
"""

import functools
import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import diskcache
import lmdb
from xxhash import xxh3_64_intdigest

from aiocache import SyncCache
from aiocache._core.keys import of_value
from benchmarks import harness
from benchmarks.harness import Row, interleave, spread, timed, times
from benchmarks.nginx import Nginx

KB, MB = 1 << 10, 1 << 20
OBJECTS = int(os.environ.get("AIOCACHE_BENCH_OBJECTS", "2000000"))
#: Times that each entry is read after it has been put.
READS = 4
SMALL, SAMPLE, PUTS = bytes(200), 5000, 100


def in_shared_memory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="bench-peer-", dir="/dev/shm")


def names(numbers: Sequence[int]) -> list[str]:
    return [f"sample/{number:09d}" for number in numbers]


def each(action: Callable[..., object], keys: Sequence[object], *rest: object) -> float:
    def loop() -> None:
        for call in calls:
            action(*call)

    calls = [(key, *rest) for key in keys]
    return timed(loop)


def load(cache: SyncCache, digests: Iterable[bytes], data: bytes) -> None:
    """Set-up only: store `data` as a batch of downloads would, which spares minutes."""
    tiers = cache._handle.attach()
    tiers.store_many([(tiers.entry(key, data), tiers.version(key)) for key in digests], quick=False)


def shared_view(scratch: Path) -> Iterator[Row]:
    count, data = 100_000, os.urandom(4 * KB)
    with (
        SyncCache(scratch / "cache", memory=0, shared=600 * MB, disk=0, offline=True) as cache,
        in_shared_memory() as folder,
        lmdb.open(folder, map_size=2048 * MB, sync=False, readahead=False) as env,
    ):
        urls = [f"http://127.0.0.1/{name}.jpg" for name in names(range(count))]
        load(cache, map(cache._handle.keys.of_url, urls), data)
        with env.begin(write=True) as writing:
            for url in urls:
                writing.put(url.encode(), data)
        random.Random(0).shuffle(urls)

        def lmdb_read(url: str) -> object:
            with env.begin(buffers=True) as reading:
                return reading.get(url.encode())

        def lmdb_reads() -> float:
            with env.begin(buffers=True) as reading:
                return each(reading.get, encoded)

        encoded = [url.encode() for url in urls]
        assert cache.view(urls[0]) == lmdb_read(urls[0]) == data
        found = interleave(
            {
                "ours": lambda: each(cache.view, urls),
                "read": lambda: each(lmdb_read, urls),
                "held": lmdb_reads,
            }
        )
    row = functools.partial(times, "Shared-tier `view`, 4 KB, 100,000 entries", found["ours"])
    yield row("an LMDB read", found["read"], at_most=2, count=count, unit="us")
    yield row("LMDB in one long transaction (a snapshot)", found["held"], count=count, unit="us")


def large_views(scratch: Path) -> Iterator[Row]:
    """Each view is the caller's own: a copy, or above 256 KiB a mapping that has served before."""
    with SyncCache(scratch / "cache", memory=0, shared=600 * MB, disk=0, offline=True) as cache:
        for size in (100 * KB, MB, 4 * MB):
            urls = [f"http://127.0.0.1/{size}/{name}" for name in names(range(100 * MB // size))]
            load(cache, map(cache._handle.keys.of_url, urls), os.urandom(size))
            uses = {
                "untouched": cache.view,
                "read": lambda url: xxh3_64_intdigest(cache.view(url)),
                "get": lambda url: xxh3_64_intdigest(cache.get(url)),
            }
            found = interleave({k: functools.partial(each, use, urls) for k, use in uses.items()})
            for use in ("untouched", "read"):
                case = f"Shared-tier `view`, {size // KB:,} KB, {use}"
                yield times(
                    case, found[use], "`get`, read", found["get"], count=len(urls), unit="us"
                )


def _never() -> bytes:
    raise AssertionError("one of the newest entries has been evicted")


def _rounds(
    put: Callable[[str, bytes], object],
    get: Callable[..., object],
    data: bytes,
    count: int,
    *rest: object,
) -> Callable[[], dict[str, float]]:
    firsts = itertools.count(0, count)

    def one_round() -> dict[str, float]:
        keys = names(range(first := next(firsts), first + count))
        putting = each(put, keys, data)
        random.Random(first).shuffle(keys)
        return {"put": putting, "get": each(get, keys * READS, *rest)}

    return one_round


def shared_get_put(scratch: Path) -> Iterator[Row]:
    """Each store is full, so every put pays for eviction. Reads are hits among the newest keys,
    through `get_or_put`, which is `get`'s own path for a value."""
    for size, budget, count in ((4 * KB, 64 * MB, 4000), (100 * KB, 256 * MB, 1000)):
        data, label = os.urandom(size), f"{size // KB} KB"
        with (
            SyncCache(scratch / label, memory=0, shared=budget, disk=0) as cache,
            in_shared_memory() as folder,
            diskcache.Cache(
                folder, size_limit=budget, eviction_policy="least-recently-used"
            ) as peer,
        ):
            ours = _rounds(cache.put, cache.get_or_put, data, count, _never)
            theirs = _rounds(peer.set, peer.__getitem__, data, count)
            for _ in range(budget // size // count + 2):
                ours(), theirs()
            assert cache.stats().shared.evictions and "sample/000000000" not in peer
            found = interleave({"ours": ours, "theirs": theirs})
        for phase, target, repeats in (
            ("get", 6 if size < 100 * KB else None, READS),
            ("put", 2, 1),
        ):
            yield times(
                f"Shared-tier `{phase}`, {label}, while evicting",
                found[f"ours:{phase}"],
                "diskcache, LRU, on /dev/shm",
                found[f"theirs:{phase}"],
                sooner=target,
                count=count * repeats,
                unit="us",
            )


def hit_rate(scratch: Path) -> Iterator[Row]:
    """Counted at the origin, over epochs 2 to 6, with the tier's budget half the data."""
    count, size, epochs = 2000, 100 * KB, 6
    (scratch / "root").mkdir()
    (scratch / "root" / "object").write_bytes(os.urandom(size))
    with Nginx(scratch / "root", scratch / "nginx") as nginx:
        urls = [f"{nginx.base()}/object?{number}" for number in range(count)]
        for tier, policy in itertools.product(("shared", "disk"), ("epoch", "lru")):
            budgets = {"memory": 0, "shared": 0, "disk": 0, tier: count * size // 2}
            rates = []
            with SyncCache(scratch / f"{tier}-{policy}", policy=policy, **budgets) as cache:
                for epoch in range(epochs):
                    order = random.Random(epoch).sample(urls, count)
                    for first in range(0, count, 32):
                        cache.get_many(order[first : first + 32])
                    rates.append(100 - 100 * nginx.take_requests().total() / count)
            ratio = statistics.median(rates[1:]) / 50
            case = f"Hit rate from epoch 2, `{policy}`, {tier} tier half the data"
            row = Row(case, spread(rates[1:], "%"), "the optimum", "50%", f"{ratio:.2f}x")
            if policy == "epoch":
                row.target, row.met = "0.9x", ratio >= 0.9
            yield row


def fill_disk(directory: Path, size: int) -> None:
    with SyncCache(directory, memory=0, shared=0) as cache:
        for first in range(cache.stats().disk.entries, size, 10_000):
            load(cache, map(of_value, names(range(first, min(first + 10_000, size)))), SMALL)


def _disk_round(directory: Path, size: int, firsts: Iterator[int]) -> dict[str, float]:
    first = next(firsts)
    hits = names(random.Random(first).choices(range(size), k=SAMPLE))
    new = [f"new/{first}/{number}" for number in range(SAMPLE)]
    began = time.perf_counter()
    with SyncCache(directory, memory=0, shared=0) as cache:
        return {
            "opening": time.perf_counter() - began,
            "hit": each(cache.get_or_put, hits, _never),
            "miss": each(cache.lookup, new),
            "put": each(cache.put, new[:PUTS], SMALL),
        }


def compare_sizes(folders: dict[int, Path]) -> Iterator[Row]:
    """The sizes take turns. Puts are few, so that the smaller cache stays small."""
    few, many = folders
    rounds: dict[int, list[dict[str, float]]] = {few: [], many: []}
    firsts = itertools.count(time.time_ns())
    deadline = time.monotonic() + 2 * harness.SECONDS
    while len(rounds[many]) < harness.ROUNDS or time.monotonic() < deadline:
        for size, directory in folders.items():
            rounds[size].append(_disk_round(directory, size, firsts))
    for phase, count in (("hit", SAMPLE), ("miss", SAMPLE), ("put", PUTS), ("opening", 1)):
        yield times(
            f"Disk tier, {phase}, {many:,} objects of {len(SMALL)} B",
            [spent[phase] for spent in rounds[many]],
            f"itself with {few:,}",
            [spent[phase] for spent in rounds[few]],
            at_most=2,
            count=count,
            unit="us" if count > 1 else "ms",
        )


def disk_scale(scratch: Path) -> Iterator[Row]:
    """The page cache is warm, so this shows our own costs and not the device's."""
    folders = {size: scratch / str(size) for size in (5000, OBJECTS)}
    for size, directory in folders.items():
        fill_disk(directory, size)
    yield from compare_sizes(folders)


CASES = [shared_view, large_views, shared_get_put, hit_rate, disk_scale]
