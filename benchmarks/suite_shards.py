"""Tar shards

8 shards of 128 MB in the page cache, read by one process. spdl yields members and checks nothing;
the others yield samples.

At 110 KB, copying a sample takes about 10 us, and page faults and the header walk 4 us. That is
already spdl's whole time, before our checks, the lease on the file and the sample's dict. A file
that cannot be leased, such as another user's, is read in windows with `pread` and copied twice. So
is the disk tier, which also verifies. Reading each member straight into its result was slower than
the mapping, and reading ahead in a second thread gained nothing that repeated.

The cold shards have no manifest, so by default the first sample waits for its whole shard, while
the next two download beside it.

A hit rate is the share of the data that the origin did not send, in the epochs after the first.
With a cache of half the data it cannot pass 50%.
"""

import contextlib
import functools
import io
import mmap
import os
import random
import resource
import shutil
import statistics
import tarfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import spdl.io
import webdataset
import wids
from isal import igzip
from torch.utils.data import DataLoader

from aiocache import SyncCache
from aiocache.datasets import IndexedShardDataset, ShardDataset, iter_samples
from benchmarks.harness import (
    Row,
    interleave,
    isolated,
    private_memory,
    rates,
    spread,
    timed,
    times,
)
from benchmarks.nginx import Nginx

#: Fewer shards make a quick run for tuning.
SHARDS = int(os.environ.get("BENCH_SHARDS", "8"))
SHARD_BYTES = 128_000_000
RATE = 50_000_000
RANDOM_READS = 20_000


def write_shard(path: Path, count: int, size: int) -> None:
    """Samples of an image and a class, in ustar, which every peer reads fastest."""
    noise = random.Random(0).randbytes(2 * size)
    with path.open("wb", buffering=1 << 20) as file:
        for number in range(count):
            image = noise[number % size :][:size]
            for extension, data in (("jpg", image), ("cls", b"%d" % (number % 1000))):
                member = tarfile.TarInfo(f"{number:08d}.{extension}")
                member.size = len(data)
                file.write(member.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % 512))
        file.write(bytes(1024))


def write_shards(folder: Path, size: int, shards: int = SHARDS) -> tuple[list[str], int]:
    """Their paths, and the samples in each."""
    folder.mkdir()
    paths, count = [folder / f"{n}.tar" for n in range(shards)], SHARD_BYTES // (size + 1600)
    write_shard(paths[0], count, size)
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    os.sync()
    return list(map(str, paths)), count


def epoch(items: Callable[[], Iterable[object]], expected: int) -> Callable[[], float]:
    def count() -> None:
        assert sum(1 for _ in items()) == expected

    return lambda: isolated(timed, count)


def spdl_reading(paths: list[str]) -> Iterator[object]:
    for path in paths:
        with open(path, "rb") as file:
            yield from spdl.io.iter_tarfile(file)


def spdl_mapping(paths: list[str]) -> Iterator[object]:
    for path in paths:
        with open(path, "rb") as file:
            mapped = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        for _, view in spdl.io.iter_tarfile(mapped):
            yield view.tobytes()


def unleased(paths: list[str], cache: SyncCache) -> Iterator[object]:
    """A file that is open for writing cannot be leased, just as another user's cannot."""
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.enter_context(open(path, "r+b"))
        yield from iter_samples(paths, cache=cache)


def with_webdataset(paths: list[str]) -> Iterable[object]:
    return webdataset.WebDataset(paths, shardshuffle=False)


def in_order(scratch: Path, size: int, over_webdataset: float) -> Iterator[Row]:
    paths, each = write_shards(scratch / "shards", size)
    count, label = each * SHARDS, f"{size // 1000} KB samples"
    with Nginx(scratch / "shards", scratch / "nginx") as nginx, open_cache(scratch) as cache:
        urls = [f"{nginx.base()}/{n}.tar" for n in range(SHARDS)]
        assert isolated(lambda: cache.prefetch(urls).ok)
        os.sync()
        # webdataset is so much slower that one shard tells its rate.
        runs = interleave(
            {
                "ours": epoch(lambda: iter_samples(paths, cache=cache), count),
                "cached": epoch(lambda: iter_samples(urls, cache=cache), count),
                "unleased": epoch(lambda: unleased(paths, cache), count),
                "read": epoch(lambda: spdl_reading(paths), 2 * count),
                "mapped": epoch(lambda: spdl_mapping(paths), 2 * count),
                "wds": epoch(lambda: with_webdataset(paths[:1]), each),
            }
        )
    case, ours = f"Local shards, {label}, as bytes", runs["ours"]
    whole = [seconds * SHARDS for seconds in runs["wds"]]
    yield rates(case, count, ours, "webdataset", whole, over_webdataset)
    for name, how in (("read", "from a file object"), ("mapped", "from a mapping, then copied")):
        yield rates(
            case,
            count,
            ours,
            f"spdl `iter_tarfile` {how}",
            runs[name],
            1 if size < 100_000 else None,
        )
    case = f"Local shards that cannot be leased, {label}"
    yield rates(case, count, runs["unleased"], "our local rate", ours, None)
    case = f"From the disk tier, checksums verified, {label}"
    yield rates(case, count, runs["cached"], "our local rate", ours, 0.7)


def open_cache(scratch: Path) -> SyncCache:
    return SyncCache(scratch / "cache", disk="4GB")


def large(scratch: Path) -> Iterator[Row]:
    return in_order(scratch, 110_000, 8)


def small(scratch: Path) -> Iterator[Row]:
    return in_order(scratch, 4_000, 10)


def compressed(scratch: Path) -> Iterator[Row]:
    """A machine's first epoch also verifies each shard's checksum, in the background."""
    paths, each = write_shards(scratch / "shards", 110_000, 1)
    packed, count = igzip.compress(Path(paths[0]).read_bytes(), 1), each * SHARDS
    for number in range(SHARDS):
        (scratch / f"{number}.tgz").write_bytes(packed)
    with open_cache(scratch) as cache:
        read = epoch(lambda: iter_samples(f"{scratch}/*.tgz", cache=cache), count)

        def both() -> dict[str, float]:
            cache.clear()
            return {"first": read(), "later": read()}

        runs = interleave({"epoch": both})
    case = "Local gzip shards, 110 KB samples, a machine's first epoch"
    yield rates(case, count, runs["epoch:first"], "later epochs", runs["epoch:later"], None)


def random_reads(scratch: Path) -> Iterator[Row]:
    for size in (110_000, 4_000):
        paths, each = write_shards(scratch / "shards", size)
        order = random.Random(1).choices(range(each * SHARDS), k=RANDOM_READS)
        with open_cache(scratch) as cache, contextlib.redirect_stderr(io.StringIO()):
            listed = [{"url": path, "nsamples": each} for path in paths]
            theirs = wids.ShardListDataset(listed, localname=str, transformations=[], keep=True)
            datasets = {"ours": IndexedShardDataset(paths, cache=cache), "wids": theirs}
            for index in range(0, each * SHARDS, each):  # wids indexes a shard at its first read.
                assert datasets["ours"][index]["jpg"] == theirs[index][".jpg"].getvalue()
            runs = interleave(
                {name: functools.partial(read_all, one, order) for name, one in datasets.items()}
            )
        case = f"Random reads, {size // 1000} KB samples"
        yield rates(case, RANDOM_READS, runs["ours"], "wids", runs["wids"], 1.3)
        shutil.rmtree(scratch / "shards")


def read_all(dataset: IndexedShardDataset, order: list[int]) -> float:
    began = time.perf_counter()
    for index in order:
        dataset[index]
    return time.perf_counter() - began


def cold(scratch: Path) -> Iterator[Row]:
    _, each = write_shards(scratch / "shards", 110_000)
    folder = scratch / "cache"

    def ours(check_first: bool = True) -> Iterator[object]:
        with open_cache(scratch) as cache:
            yield from iter_samples(urls, cache=cache, check_first=check_first)

    def unchecked() -> Iterator[object]:
        return ours(check_first=False)

    def theirs() -> Iterable[object]:
        folder.mkdir()
        return webdataset.WebDataset(urls, shardshuffle=False, cache_dir=str(folder))

    def measure(samples: Callable[[], Iterable[object]]) -> tuple[float, float]:
        began, rest = time.perf_counter(), iter(samples())
        next(rest)
        first = time.perf_counter() - began
        assert 1 + sum(1 for _ in rest) == each * SHARDS
        return first, time.perf_counter() - began

    firsts: dict[object, list[float]] = {ours: [], unchecked: [], theirs: []}

    def run(samples: Callable[[], Iterable[object]]) -> float:
        first, whole = isolated(measure, samples)
        shutil.rmtree(folder)
        firsts[samples].append(first)
        return whole

    with Nginx(scratch / "shards", scratch / "nginx") as nginx:
        urls = [f"{nginx.base(rate=RATE)}/{n}.tar" for n in range(SHARDS)]
        each_way = {"ours": ours, "unchecked": unchecked, "theirs": theirs}
        runs = interleave({name: functools.partial(run, way) for name, way in each_way.items()})
    case, against = "Cold, 50 MB/s per connection", "webdataset with `cache_dir`"
    for way, how in (ours, ""), (unchecked, " with `check_first=False`"):
        name = f"{case}: first sample{how}"
        yield times(name, firsts[way], against, firsts[theirs], sooner=30, unit="ms")
    yield times(f"{case}: whole epoch", runs["ours"], against, runs["theirs"], sooner=5)


def linked_shards(folder: Path, shards: int, count: int, size: int) -> int:
    """Names for one file, which a cache takes for as many shards. Returns the size of one."""
    folder.mkdir()
    write_shard(folder / "0.tar", count, size)
    for number in range(1, shards):
        os.link(folder / "0.tar", folder / f"{number}.tar")
    return (folder / "0.tar").stat().st_size


def hit_rate(scratch: Path) -> Iterator[Row]:
    shards, readers = 256, 16

    def later_epochs(nginx: Nginx, total: int) -> list[float]:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        urls, percents = f"{nginx.base()}/{{0..{shards - 1}}}.tar", []
        with SyncCache(scratch / "cache", shared=0, disk=total // 2, policy="epoch") as cache:
            dataset = ShardDataset(urls, cache=cache, transform=len, shuffle=True, buffer_size=10)
            for _ in range(4):
                assert sum(map(len, DataLoader(dataset, 10, num_workers=readers))) == 20 * shards
                percents.append(100 - 100 * nginx.take_bytes() / total)
        return percents[1:]

    for size in (500_000, 2_000_000, 10_000_000):
        total = shards * linked_shards(scratch / "shards", shards, 20, size // 20)
        with Nginx(scratch / "shards", scratch / "nginx") as nginx:
            percents = isolated(later_epochs, nginx, total)
        case = (
            f"Hit rate, {readers} readers, a cache of half of {shards} shards of {size / 1e6:g} MB"
        )
        met = statistics.median(percents) >= 42
        yield Row(case, spread(percents, "%"), target="42%", met=met)
        for folder in ("shards", "cache"):
            shutil.rmtree(scratch / folder)


def many_shards(scratch: Path) -> Iterator[Row]:
    """Remote shards of 40 KB are packed into shared memory, and those of 1.1 MB are files."""

    def cpu(dataset: IndexedShardDataset, descriptors: int) -> float:
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, most))
        order = random.Random(1).choices(range(len(dataset)), k=3 * RANDOM_READS)
        read_all(dataset, order[: 2 * RANDOM_READS])  # Each shard's first read costs more.
        began = time.process_time()
        read_all(dataset, order[2 * RANDOM_READS :])
        return time.process_time() - began

    most, folder = resource.getrlimit(resource.RLIMIT_NOFILE)[1], scratch / "shards"
    for kind, count in (("local", 10), ("cached 40 KB", 10), ("cached 1.1 MB", 240)):
        linked_shards(folder, 3000, count, 4000)
        with (
            Nginx(folder, scratch / "nginx") as nginx,
            SyncCache(scratch / "cache", shared="1GB", disk="8GB", policy="epoch") as cache,
        ):
            base = folder if kind == "local" else nginx.base()
            datasets = {
                str(shards): IndexedShardDataset(f"{base}/{{0..{shards - 1}}}.tar", cache=cache)
                for shards in (3000, 500)
            }
            for limit in (min(most, 65536), 1024):
                runs = interleave(
                    {n: functools.partial(isolated, cpu, one, limit) for n, one in datasets.items()}
                )
                case = f"CPU of a warm sample, 3,000 {kind} shards, `ulimit -n {limit}`"
                yield times(
                    case,
                    runs["3000"],
                    "500 shards",
                    runs["500"],
                    at_most=1.5,
                    count=RANDOM_READS,
                    unit="us",
                )
        for each in (folder, scratch / "cache"):
            shutil.rmtree(each)


def growth(samples: Iterable[object], settled: int, every: int, pause: float) -> int:
    """The most that private memory rises after the first `settled` samples."""
    readings = []
    for number, _ in enumerate(samples):
        if number >= settled and number % every == 0:
            time.sleep(pause)
            readings.append(private_memory())
    return max(readings) - readings[0]


def flat(case: str, samples: Iterable[object], *pace: float) -> Row:
    grown = isolated(growth, samples, *pace) / 1e6
    return Row(f"Memory growth: {case}", f"{grown:.1f} MB", target="under 64 MB", met=grown < 64)


def memory(scratch: Path) -> Iterator[Row]:
    write_shards(scratch / "shards", 110_000)
    write_shard(scratch / "million.tar", 500_000, 10)
    with Nginx(scratch / "shards", scratch / "nginx") as nginx, open_cache(scratch) as cache:
        urls = f"{nginx.base()}/{{0..{SHARDS - 1}}}.tar"
        samples = iter_samples(scratch / "million.tar", cache=cache)
        yield flat("a shard of a million members", samples, 50_000, 10_000, 0)
        yield flat("a slow consumer of cold shards", iter_samples(urls, cache=cache), 0, 200, 0.1)


def ten_million(scratch: Path) -> Iterator[Row]:
    """100 shards of empty members, which take 5 GB of disk."""
    first = scratch / "0.tar"
    headers = (tarfile.TarInfo(f"{n:08d}.cls").tobuf(tarfile.USTAR_FORMAT) for n in range(100_000))
    first.write_bytes(b"".join(headers) + bytes(1024))
    for number in range(1, 100):
        shutil.copyfile(first, scratch / f"{number}.tar")
    with open_cache(scratch) as cache:
        dataset = IndexedShardDataset(scratch / "*.tar", cache=cache)
        assert len(dataset) == 10_000_000
        samples = (dataset[random.randrange(10_000_000)] for _ in range(500_000))
        yield flat("a worker's random reads of ten million samples", samples, 0, 20_000, 0)


def ten_times(scratch: Path) -> Iterator[Row]:
    paths, each = write_shards(scratch / "shards", 110_000, shards := 10 * SHARDS)
    count = each * shards
    with open_cache(scratch) as cache:
        contenders = {
            "ours": epoch(lambda: iter_samples(paths, cache=cache), count),
            "webdataset": epoch(lambda: with_webdataset(paths), count),
            "spdl": epoch(lambda: spdl_reading(paths), 2 * count),
        }
        rounds = [{name: run() for name, run in contenders.items()} for _ in range(3)]
    ours, theirs, spdl = ([one[name] for one in rounds] for name in contenders)
    case = f"{shards} local shards, 110 KB samples, as bytes"
    yield rates(case, count, ours, "webdataset", theirs, 8)
    yield rates(case, count, ours, "spdl `iter_tarfile` from a file object", spdl, None)


CASES = [
    large,
    small,
    compressed,
    random_reads,
    many_shards,
    cold,
    hit_rate,
    memory,
    ten_million,
    ten_times,
]
