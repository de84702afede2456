"""Throttling and dead links

Shuffled epochs of 4 KB objects through our DataLoader, with default options, from a server in
Python that answers after 20 ms.

**Throttling.** The server lets 100 requests a second through and refuses the rest. Eight workers
read 2,048 objects in batches of 256.

**Dead links.** Four workers read 20,000 links on 500 hosts in batches of 256, with
`on_error="substitute"`. Of the hosts, 25 refuse connections and 25 accept them and say nothing. The
other list has the same hosts, all well. Workers are new in each epoch.
"""

import logging
import shutil
import statistics
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

from aiocache import SyncCache
from aiocache.datasets import UrlDataset
from aiocache.torch import DataLoader
from benchmarks import harness
from benchmarks.harness import Row
from tests.hosts import SILENT, Hosts, token_bucket

SIZE, LATENCY, BATCH = 4000, 0.02, 256
RATE, THROTTLED = 100, 2048
HOSTS, LINKS = 500, 20_000

warnings.filterwarnings("ignore", "This DataLoader will create")


def _epochs(scratch: Path, urls: list[str], workers: int, count: int, on_error: str) -> list[float]:
    logging.getLogger("aiocache").setLevel(logging.ERROR)

    def epoch() -> None:
        if sum(map(len, loader)) != len(urls):
            raise AssertionError("the epoch is short")

    with SyncCache(scratch / "cache", policy="epoch") as cache:
        dataset = UrlDataset(urls, cache=cache, transform=zlib.crc32, on_error=on_error)
        loader = DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
        seconds = [harness.timed(epoch) for _ in range(count)]
    shutil.rmtree(scratch / "cache")
    return seconds


def throttling(scratch: Path) -> Iterator[Row]:
    with Hosts(size=SIZE, latency=LATENCY) as hosts:
        urls = [f"{hosts.bases[0]}/{n}" for n in range(THROTTLED)]
        refusals: dict[int, list[float]] = {503: [], 429: []}

        def run(status: int) -> float:
            hosts.answer = token_bucket(RATE, status)
            [seconds] = harness.isolated(_epochs, scratch, urls, 8, 1, "raise")
            refusals[status].append(hosts.statuses.pop(status) / THROTTLED)
            return seconds

        timings = harness.interleave({"503": lambda: run(503), "429": lambda: run(429)})
    for status, refused in refusals.items():
        case = f"Throttled by {status}, {statistics.median(refused):.1f} refusals a sample"
        allowed = [THROTTLED / RATE]
        yield harness.rates(case, THROTTLED, timings[str(status)], "The allowed rate", allowed, 0.8)


def dead_links(scratch: Path) -> Iterator[Row]:
    with Hosts(HOSTS, size=SIZE, latency=LATENCY) as hosts:
        urls = [f"{hosts.bases[n % HOSTS]}/{n}" for n in range(LINKS)]

        def run(refusing: range, silent: range) -> dict[str, float]:
            hosts.stop(refusing)
            hosts.answer = lambda host, path: SILENT if host in silent else 200
            first, *later = harness.isolated(_epochs, scratch, urls, 4, 5, "substitute")
            hosts.start(refusing)
            return {"first": first, "later": sum(later)}

        timings = harness.interleave(
            {
                "dead": lambda: run(range(0, HOSTS, 20), range(1, HOSTS, 20)),
                "good": lambda: run(range(0), range(0)),
            }
        )
    for phase, count, target in ("first", LINKS, None), ("later", 4 * LINKS, 0.5):
        case = f"10% dead links, {phase} epoch{'s' * (phase == 'later')}"
        ours, theirs = timings[f"dead:{phase}"], timings[f"good:{phase}"]
        yield harness.rates(case, count, ours, "An all-good list", theirs, target)


CASES = [throttling, dead_links]
