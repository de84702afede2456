"""Tracing

With tracing off, the package is set beside a copy from which every test for tracing has been cut.
With it on, an event's cost is the extra time of a memory hit, which writes one, and includes making
the slice files. Downloads are of 10 KB objects from a local nginx, about ten events each. All these
are CPU times, each run in a new process. The last row is the whole `aiocache profile` command.
"""

import ast
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import aiocache
from benchmarks.harness import Row, interleave, spread, timed, times
from benchmarks.nginx import Nginx

OBJECTS, PASSES = 5000, 100
ROOT = Path(aiocache.__file__).parent.parent

JOB = f"""
import json, sys, time
from aiocache import SyncCache
urls = [f"{{sys.argv[2]}}/{{n}}" for n in range({OBJECTS})]
with SyncCache(sys.argv[1], memory="100MB", shared="200MB", disk=0) as cache:
    began = time.process_time()
    for first in range(0, len(urls), 50):
        cache.get_many(urls[first : first + 50])
    fetched = time.process_time()
    for url in urls * {PASSES}:
        cache.get(url)
    print(json.dumps({{"download": fetched - began, "hit": time.process_time() - fetched}}))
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


def run(package: Path, *arguments: object, trace: Path | str = "") -> str:
    environment = {**os.environ, "PYTHONPATH": str(package), "AIOCACHE_TRACE": str(trace)}
    line = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.run(line, env=environment, check=True, stdout=subprocess.PIPE).stdout.decode()


def cost(scratch: Path) -> Iterator[Row]:
    (served := scratch / "served").mkdir()
    for number in range(OBJECTS):
        (served / str(number)).write_bytes(os.urandom(10_000))
    bare, trace = stripped_copy(scratch / "bare"), scratch / "trace"
    with Nginx(served, scratch / "nginx") as nginx:

        def job(package: Path, folder: Path | str = "") -> dict[str, float]:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            return json.loads(run(package, "-c", JOB, scratch / "c", nginx.base(), trace=folder))

        found = interleave(
            {"bare": lambda: job(bare), "off": lambda: job(ROOT), "on": lambda: job(ROOT, trace)}
        )
    hits = OBJECTS * PASSES
    for name, count in (("hit", hits), ("download", OBJECTS)):
        without, off, on = (found[f"{each}:{name}"] for each in ("bare", "off", "on"))
        each = {"count": count, "unit": "us"}
        yield times(f"A {name}, tracing off", off, "no tracing code", without, at_most=1.03, **each)
        yield times(f"A {name}, tracing on", on, "tracing off", off, **each)
    base = statistics.median(found["off:hit"])
    events = [(seconds - base) / hits * 1e6 for seconds in found["on:hit"]]
    met = statistics.median(events) < 2
    yield Row("One event", spread(events, " us"), target="under 2 us", met=met)
    took = [timed(lambda: run(ROOT, "-m", "aiocache", "profile", trace)) for _ in range(3)]
    yield Row(f"Profile of {hits:,} hits and {OBJECTS:,} downloads", spread(took, " s"))


CASES = [cost]
