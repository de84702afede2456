"""Tracing

With tracing off, the package is set beside a copy from which every test for tracing has been cut.
With it on, an event costs the extra time of a memory hit, which writes one, or a seventh of that of
a download. This includes finding out what to write, and making the slice files. Downloads are of
10 KB objects from a local nginx. These are CPU times. In each run three new processes take short
turns, so a change in the machine's speed falls on all alike. The last row is the whole command.

A download's event misses its target since tracing adds about 50 Python calls to a download, spread
along its path, and no one of them stands out in a profile.
"""

import ast
import collections
import contextlib
import os
import random
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import aiocache
from benchmarks import harness
from benchmarks.harness import Row, spread, timed, times
from benchmarks.nginx import Nginx

#: In one run: the turns, and the downloads and hits of each.
TURNS, DOWNLOADS, HITS = 60, 50, 4000
#: A download writes its miss, URL, request, sending, reply, end and count.
EVENTS = {"hit": 1, "download": 7}
ROOT = Path(aiocache.__file__).parent.parent

JOB = f"""
import sys, time
from aiocache import SyncCache
with SyncCache(sys.argv[1], memory="100MB", shared="100MB", disk=0) as cache:
    for turn in sys.stdin:
        urls = [f"{{sys.argv[2]}}/{{int(turn)}}-{{n}}" for n in range({DOWNLOADS})]
        again = urls * {HITS // DOWNLOADS}
        began = time.process_time()
        cache.get_many(urls)
        fetched = time.process_time()
        for url in again:
            cache.get(url)
        print(fetched - began, time.process_time() - fetched, flush=True)
"""


class WithoutTracing(ast.NodeTransformer):
    def __init__(self) -> None:
        self.cuts = 0

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        if not re.search(r"\b(_trace\.on|trace_id|traced)\b", ast.unparse(node.test)):
            return node
        self.cuts += 1
        return node.orelse or ast.Pass()


def stripped_copy(folder: Path) -> Path:
    shutil.copytree(ROOT / "aiocache", folder / "aiocache")
    cutter = WithoutTracing()
    for path in folder.rglob("*.py"):
        path.write_text(ast.unparse(cutter.visit(ast.parse(path.read_text()))))
    assert cutter.cuts, "no test for tracing was found"
    return folder


def start(package: Path, trace: Path | str, *arguments: object) -> subprocess.Popen[str]:
    environment = {**os.environ, "PYTHONPATH": str(package), "AIOCACHE_TRACE": str(trace)}
    line, pipe = [sys.executable, "-P", *map(str, arguments)], subprocess.PIPE
    return subprocess.Popen(line, env=environment, stdin=pipe, stdout=pipe, text=True)


def take_turns(jobs: dict[str, subprocess.Popen[str]]) -> dict[str, float]:
    """Seconds by contender and phase. One more turn comes first, to start the loop and connect."""
    totals: dict[str, float] = collections.defaultdict(float)
    for turn in range(TURNS + 1):
        for name in random.Random(turn).sample(list(jobs), len(jobs)):
            print(turn, file=jobs[name].stdin, flush=True)
            seconds = map(float, jobs[name].stdout.readline().split())
            for phase, took in zip(("download", "hit"), seconds, strict=True):
                totals[f"{name}:{phase}"] += took if turn else 0
    return totals


def measure(scratch: Path, base: str) -> harness.Timings:
    bare, trace = stripped_copy(scratch / "bare"), scratch / "trace"
    contenders = {"bare": (bare, ""), "off": (ROOT, ""), "on": (ROOT, trace)}
    found: harness.Timings = collections.defaultdict(list)
    while len(found["off:hit"]) < harness.ROUNDS or sum(found["off:hit"]) < harness.SECONDS:
        shutil.rmtree(trace, ignore_errors=True)
        with contextlib.ExitStack() as stack:
            jobs = {
                name: stack.enter_context(start(*how, "-c", JOB, scratch / f"cache-{name}", base))
                for name, how in contenders.items()
            }
            for name, seconds in take_turns(jobs).items():
                found[name].append(seconds)
    return found


def profile(trace: Path) -> None:
    with start(ROOT, "", "-m", "aiocache", "profile", trace) as command:
        assert "Report:" in command.communicate()[0]


def cost(scratch: Path) -> Iterator[Row]:
    (served := scratch / "served").mkdir()
    for turn in range(TURNS + 1):
        for number in range(DOWNLOADS):
            (served / f"{turn}-{number}").write_bytes(os.urandom(10_000))
    with Nginx(served, scratch / "nginx") as nginx:
        found = measure(scratch, nginx.base())
    hits, downloads = TURNS * HITS, TURNS * DOWNLOADS
    for name, count in (("hit", hits), ("download", downloads)):
        without, off, on = (found[f"{each}:{name}"] for each in ("bare", "off", "on"))
        each = {"count": count, "unit": "us"}
        yield times(f"A {name}, tracing off", off, "no tracing code", without, at_most=1.03, **each)
        yield times(f"A {name}, tracing on", on, "tracing off", off, **each)
        events = count * EVENTS[name]
        extra = [(more - less) / events * 1e6 for more, less in zip(on, off, strict=True)]
        yield Row(f"One event of a {name}", spread(extra, " us"))
    took = [timed(lambda: profile(scratch / "trace")) for _ in range(harness.ROUNDS)]
    yield Row(f"Profile of {hits:,} hits and {downloads:,} downloads", spread(took, " s"))


CASES = [cost]
