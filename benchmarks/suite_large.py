"""One large object

Its throughput, how soon it can be read, and the memory that it takes.
"""

import asyncio
import os
import shutil
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import aiohttp
import fsspec

from aiocache import SyncCache
from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.nginx import Nginx

MB = 10**6
SIZE, HUGE, RATE = 256 * MB, 5000 * MB, 50 * MB
MEMORY = 64 * MB
_READ = 1 << 20


def _served(scratch: Path, size: int, *, sparse: bool = False) -> Nginx:
    (root := scratch / "root").mkdir()
    with (root / "object").open("wb") as file:
        for _ in range(0 if sparse else size // MB):
            file.write(os.urandom(MB))
        file.truncate(size)
    return Nginx(root, scratch / "nginx")


def _cold(scratch: Path, work: Callable[[str, Path], object], url: str) -> Callable[[], object]:
    """Runs `work` in a new process, on a new folder."""

    def run() -> object:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            return harness.isolated(work, url, Path(folder))

    return run


def _prefetch(url: str, folder: Path) -> float:
    with SyncCache(folder, disk="8GB") as cache:
        seconds = harness.timed(lambda: cache.prefetch([url]))
        assert cache.contains(url)
    return seconds


def _curl(url: str, folder: Path) -> float:
    return harness.timed(
        lambda: subprocess.run(["curl", "-sf", "-o", folder / "a", url], check=True)
    )


def _bare_parts(url: str, folder: Path) -> float:
    """Eight ranges at once into one file, with no checksums and no retries."""

    async def part(session: aiohttp.ClientSession, fd: int, start: int) -> None:
        span = {"Range": f"bytes={start}-{start + SIZE // 8 - 1}"}
        async with session.get(url, headers=span) as response:
            async for chunk in response.content.iter_any():
                start += os.pwrite(fd, chunk, start)

    async def download(fd: int) -> None:
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(part(session, fd, n * SIZE // 8) for n in range(8)))

    with (folder / "a").open("wb") as file:
        seconds = harness.timed(lambda: asyncio.run(download(file.fileno())))
    assert (folder / "a").stat().st_size == SIZE
    return seconds


def throughput(scratch: Path) -> Iterator[Row]:
    peers = {"bare aiohttp, 8 ranges": _bare_parts}
    peers |= {"curl": _curl} if shutil.which("curl") else {}
    with _served(scratch, SIZE) as nginx:
        for rate, link in (RATE, "50 MB/s a connection"), (0, "no limit"):
            url = f"{nginx.base(rate=rate)}/object"
            works = {"ours": _prefetch, **peers}
            runs = harness.interleave({name: _cold(scratch, w, url) for name, w in works.items()})
            for name in peers:
                case = f"Megabytes of one 256 MB object to disk, {link}"
                yield harness.rates(case, SIZE // MB, runs["ours"], name, runs[name], None)


def _read_through(began: float, file) -> tuple[float, float]:
    count, first = len(file.read(512)), time.perf_counter() - began
    while chunk := file.read(_READ):
        count += len(chunk)
    assert count == SIZE
    return first, time.perf_counter() - began


def _open(url: str, folder: Path) -> tuple[float, float]:
    with SyncCache(folder, disk="8GB") as cache:
        began = time.perf_counter()
        with cache.open(url) as file:
            return _read_through(began, file)


def _urlopen(url: str, folder: Path) -> tuple[float, float]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    began = time.perf_counter()
    with opener.open(url) as file:
        return _read_through(began, file)


def _simplecache(url: str, folder: Path) -> tuple[float, float]:
    files = fsspec.filesystem("simplecache", target_protocol="http", cache_storage=str(folder))
    began = time.perf_counter()
    with files.open(url) as file:
        return _read_through(began, file)


def reading(scratch: Path) -> Iterator[Row]:
    works = {"ours": _open, "fsspec simplecache": _simplecache, "urllib, no cache": _urlopen}
    firsts: dict[str, list[float]] = {name: [] for name in works}

    def contender(name: str, url: str) -> Callable[[], float]:
        def run() -> float:
            first, last = _cold(scratch, works[name], url)()
            firsts[name].append(first)
            return last

        return run

    with _served(scratch, SIZE) as nginx:
        url = f"{nginx.base(rate=RATE)}/object"
        runs = harness.interleave({name: contender(name, url) for name in works})
    case, plain = "`open`, 256 MB at 50 MB/s a connection", "urllib, no cache"
    yield harness.times(f"{case}: first byte", firsts["ours"], plain, firsts[plain], unit="ms")
    for name in list(works)[1:]:
        yield harness.times(f"{case}: last byte", runs["ours"], name, runs[name])


def _peak_memory(url: str, folder: Path) -> tuple[int, int]:
    """Anonymous memory before and at its peak, with what is shared with the parent."""

    def resident() -> int:
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

    samples, done = [resident()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(resident())

    (watcher := threading.Thread(target=watch)).start()
    try:
        with SyncCache(folder, memory=MEMORY, disk="8GB") as cache:
            assert cache.prefetch([url]).downloaded_bytes == cache.size(url) == HUGE
    finally:
        done.set()
        watcher.join()
    return samples[0], max(samples)


def memory(scratch: Path) -> Iterator[Row]:
    with _served(scratch, HUGE, sparse=True) as nginx:
        before, peak = _cold(scratch, _peak_memory, f"{nginx.base()}/object")()
    yield Row(
        "Private memory, one 5 GB object to disk",
        f"{peak / MB:.0f} MB ({before / MB:.0f} MB before)",
        target=f"{MEMORY // MB} MB budget + 100 MB",
        met=peak <= MEMORY + 100 * MB,
    )


CASES = [throughput, reading, memory]
