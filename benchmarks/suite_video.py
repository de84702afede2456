"""Video

The GOP store is measured beside LMDB, references beside the DataLoader's queue, and frames beside
PyAV. The gain on random frames comes from samples that share a GOP. The first touch of one costs a
round trip and a decode, much as it does for PyAV.
"""

import contextlib
import functools
import itertools
import os
import random
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import lmdb
import numpy as np

from aiocache import SyncCache
from aiocache.video import SharedGopStore, VideoReader
from benchmarks.harness import Row, interleave, isolated, rates, timed, times
from benchmarks.nginx import Nginx
from examples._footage import decode_all, write_video

SMALL, LARGE = 120, 120_000
GOP, GOP_BYTES = 30, 4096
READS, PUTS = 50_000, 20_000


def _gop_names(start: int, count: int) -> list[tuple[str, int]]:
    """Clips of 20 GOPs each."""
    numbers = range(start, start + count)
    return [(f"/data/clips/{n // 20:06}/front.mp4", n % 20 * GOP) for n in numbers]


@contextlib.contextmanager
def _full_store(capacity: int) -> Iterator[SharedGopStore]:
    data = os.urandom(GOP_BYTES)
    store_id = f"bench {os.getpid()} {capacity}"
    # A small allowance, so that the timed puts also free what they evict.
    with SharedGopStore.create(capacity, store_id, grace_bytes="16MB") as store:
        for video, first in _gop_names(0, capacity):
            store.put(video, first, GOP, data)
        yield store


def _wanted(capacity: int) -> list[tuple[str, int]]:
    chance = random.Random(0)
    chosen = chance.choices(_gop_names(0, capacity), k=READS)
    return [(video, first + chance.randrange(GOP)) for video, first in chosen]


def _store_reads(store: SharedGopStore) -> Callable[[], float]:
    wanted, lookup, read = _wanted(store.capacity), store.lookup, store.read

    def run() -> None:
        for video, frame in wanted:
            read(lookup(video, frame))

    return functools.partial(timed, run)


@contextlib.contextmanager
def _lmdb_reads(capacity: int) -> Iterator[tuple[Callable[[], float], Callable[[], float]]]:
    """Zero-copy arrays from /dev/shm, by exact keys that are ready beforehand. A reader sees other
    processes' puts only in a new transaction; the second contender never does."""
    keys = [f"{video} {frame // GOP * GOP}".encode() for video, frame in _wanted(capacity)]
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        lmdb.open(folder, map_size=4 << 30, sync=False, readahead=False) as database,
    ):
        with database.begin(write=True) as writing:
            for video, first in _gop_names(0, capacity):
                writing.put(f"{video} {first}".encode(), bytes(GOP_BYTES))

        def current() -> None:
            for key in keys:
                with database.begin(buffers=True) as reading:
                    np.frombuffer(reading.get(key), np.uint8)

        def snapshot() -> None:
            with database.begin(buffers=True) as reading:
                for key in keys:
                    np.frombuffer(reading.get(key), np.uint8)

        yield functools.partial(timed, current), functools.partial(timed, snapshot)


def reads(scratch: Path) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        contenders = {}
        for size in (SMALL, LARGE):
            contenders[f"ours {size}"] = _store_reads(stack.enter_context(_full_store(size)))
            pair = stack.enter_context(_lmdb_reads(size))
            contenders[f"lmdb {size}"], contenders[f"snapshot {size}"] = pair
        runs = interleave(contenders)
    row = functools.partial(times, count=READS, unit="us")
    for size in (SMALL, LARGE):
        case, ours = f"`lookup` and `read`, {size:,} GOPs", runs[f"ours {size}"]
        yield row(case, ours, "LMDB, a transaction a read", runs[f"lmdb {size}"], at_most=4)
        yield row(case, ours, "LMDB, one snapshot for all", runs[f"snapshot {size}"])
    yield row(case, ours, f"itself at {SMALL}", runs[f"ours {SMALL}"], at_most=3)


def _store_puts(store: SharedGopStore) -> Callable[[], float]:
    """Every put evicts, and a look-up before each keeps the order of eviction from being FIFO."""
    starts, data = itertools.count(store.capacity, PUTS), os.urandom(GOP_BYTES)
    chance = random.Random(0)

    def run() -> float:
        start = next(starts)
        recent = [_gop_names(start + n - chance.randint(1, store.capacity), 1) for n in range(PUTS)]
        steps = list(zip(recent, _gop_names(start, PUTS), strict=True))

        def work() -> None:
            for [old], (video, first) in steps:
                store.lookup(*old)
                store.put(video, first, GOP, data)

        return timed(work)

    for _ in range(store.capacity // PUTS):  # Until dead records are being compacted away.
        run()
    return run


def puts(scratch: Path) -> Iterator[Row]:
    with _full_store(SMALL) as small, _full_store(LARGE) as large:
        runs = interleave({"small": _store_puts(small), "large": _store_puts(large)})
    case, against = f"`put` of 4 KB that evicts, {LARGE:,} GOPs", f"itself at {SMALL}"
    yield times(case, runs["large"], against, runs["small"], at_most=3, count=PUTS, unit="us")


ITEMS, BATCH, ITEM_BYTES = 256, 16, 1_000_000


class _Items:
    def __init__(self, item: Callable[[int], object]) -> None:
        self._item = item

    def __len__(self) -> int:
        return 4 * ITEMS

    def __getitem__(self, index: int) -> object:
        return self._item(index % ITEMS)


def _epochs(item: Callable[[int], object], receive: Callable, collate: Callable = list) -> Callable:
    """An epoch through two lasting workers. The main process reads a byte of every page."""
    from torch.utils.data import DataLoader

    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": collate}
    loader = DataLoader(_Items(item), BATCH, shuffle=True, **options)

    def epoch() -> None:
        for batch in loader:
            for data in receive(batch):
                assert np.frombuffer(data, np.uint8)[::4096].all()

    epoch()
    return functools.partial(timed, epoch)


def _hand_over(scratch: Path) -> dict[str, list[float]]:
    import torch

    held = [bytes([1 + n % 255]) * ITEM_BYTES for n in range(ITEMS)]
    tensors = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in held]
    (scratch / "files").mkdir()
    with (
        Nginx(scratch / "files", scratch / "nginx") as nginx,
        SyncCache(scratch / "cache", shared="1GB", disk=0) as cache,
        SharedGopStore.create(ITEMS, f"bench {os.getpid()}") as store,
    ):
        urls = [f"{nginx.base()}/{n}" for n in range(ITEMS)]
        for n, data in enumerate(held):
            (scratch / "files" / str(n)).write_bytes(data)
            store.put("video", n * GOP, GOP, data)
        cache.prefetch(urls)
        return interleave(
            {
                "store": _epochs(lambda n: store.lookup("video", n * GOP), store.get_batch),
                "cache": _epochs(lambda n: cache.ref(urls[n]), cache.resolve),
                "bytes": _epochs(held.__getitem__, list),
                "tensors": _epochs(tensors.__getitem__, torch.Tensor.numpy, torch.stack),
            }
        )


def references(scratch: Path) -> Iterator[Row]:
    runs = isolated(_hand_over, scratch)
    for name, how in (("store", "`GopRef`"), ("cache", "`cache.ref`")):
        row = functools.partial(rates, f"1 MB items by {how}", 4 * ITEMS, runs[name])
        yield row("bytes through the DataLoader's queue", runs["bytes"], 5)
        yield row("tensors collated in shared memory", runs["tensors"], None)


CAMERAS, FRAMES, LATENCY = 6, 300, 0.02


def _seek_with_pyav(url: str, frame: int) -> np.ndarray:
    """With a lasting connection and the least probing, on a file with its index in front."""
    options = {"multiple_requests": "1", "probesize": "32", "analyzeduration": "0"}
    with av.open(url, format="mp4", options=options) as file:
        stream = file.streams.video[0]
        time = stream.start_time + int(frame / stream.average_rate / stream.time_base)
        file.seek(time, stream=stream)
        return next(f for f in file.decode(stream) if f.pts >= time).to_ndarray(format="rgb24")


def _sample(fetch: Callable, samples: list[tuple[str, int]], truth: list[np.ndarray]) -> float:
    found = []
    seconds = timed(lambda: found.extend(itertools.starmap(fetch, samples)))
    assert all(map(np.array_equal, found, [truth[frame] for _, frame in samples]))
    return seconds


def _sample_from_cold(scratch: Path, samples: list, truth: list[np.ndarray]) -> float:
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        SyncCache(folder) as cache,
        VideoReader(cache=cache) as reader,
    ):
        return _sample(lambda url, frame: reader.frames(url, [frame])[0], samples, truth)


def frames(scratch: Path) -> Iterator[Row]:
    (root := scratch / "files").mkdir()
    truth = decode_all(write_video(root / "0.mp4", FRAMES, (640, 360), gop=GOP))
    for camera in range(1, CAMERAS):
        shutil.copy(root / "0.mp4", root / f"{camera}.mp4")
    with Nginx(root, scratch / "nginx") as nginx:
        urls = [f"{nginx.base(latency=LATENCY)}/{camera}.mp4" for camera in range(CAMERAS)]
        chance = random.Random(0)
        tenth = chance.sample(list(itertools.product(urls, range(FRAMES))), CAMERAS * FRAMES // 10)
        once = [(url, n + chance.randrange(GOP)) for n in range(0, FRAMES, GOP) for url in urls]
        for what, samples, target in (("a tenth of all", tenth, 2), ("no GOP twice", once, None)):
            runs = interleave(
                {
                    "ours": functools.partial(_sample_from_cold, scratch, samples, truth),
                    "pyav": functools.partial(_sample, _seek_with_pyav, samples, truth),
                }
            )
            case = f"Random 360p frames at 20 ms from a cold cache, {what}"
            against = "PyAV opening and seeking the URL"
            yield rates(case, len(samples), runs["ours"], against, runs["pyav"], target)


CASES = [reads, puts, references, frames]
