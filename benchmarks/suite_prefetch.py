"""Prefetch command

The DataLoader's objects, from process start to exit.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.nginx import Nginx

OBJECTS, SIZE, LATENCY = 4000, 100_000, 0.05
COMMAND = [sys.executable, "-m", "aiocache", "prefetch", "--json"]
CURL = "curl --parallel --parallel-max 256"


def _serve(scratch: Path, count: int, size: int) -> Nginx:
    root, draw = scratch / "origin", random.Random(0)
    root.mkdir()
    for number in range(count):
        (root / f"{number}.bin").write_bytes(draw.randbytes(size))
    return Nginx(root, scratch / "nginx")


def _compiled(scratch: Path) -> dict[str, str]:
    """An environment in which our modules have bytecode, as they do once installed."""
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment


def _timed(command: list[str | Path], output: Path, nginx: Nginx) -> tuple[float, bytes]:
    """Seconds for one cold run, which must ask for each object exactly once."""
    environment = _compiled(output.parent)
    began = time.perf_counter()
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
    seconds = time.perf_counter() - began
    requests = nginx.take_requests()
    assert len(requests) == requests.total() == OBJECTS, f"{requests.total()} requests"
    shutil.rmtree(output)
    os.sync()  # So that no run pays for the writes of the one before.
    return seconds, printed


def _compare(scratch: Path, case: str, *, tls: bool) -> Row:
    listing, output = scratch / "urls.txt", scratch / "output"
    with _serve(scratch, OBJECTS, SIZE) as nginx:
        base = nginx.base(latency=LATENCY, tls=tls)
        listing.write_text("".join(f"{base}/{n}.bin\n" for n in range(OBJECTS)))

        def ours() -> float:
            trust = ["--ca-file", nginx.ca] if tls else []
            command = [*COMMAND, "--dir", output, "--from", listing, *trust]
            seconds, printed = _timed(command, output, nginx)
            assert json.loads(printed)["downloaded_bytes"] == OBJECTS * SIZE
            return seconds

        def curl() -> float:
            # Without --parallel-immediate, curl waits to see whether the server can multiplex.
            command = [*CURL.split(), "--parallel-immediate", "--no-progress-meter", "--fail"]
            command += ["--cacert", nginx.ca, "--create-dirs", "--output", output / "#1.bin"]
            return _timed([*command, f"{base}/[0-{OBJECTS - 1}].bin"], output, nginx)[0]

        ours(), curl()  # These warm the page cache and write the bytecode.
        timings = harness.interleave({"ours": ours, "curl": curl})
    target = None if tls else 1
    return harness.times(case, timings["ours"], f"`{CURL}`", timings["curl"], at_most=target)


def plain(scratch: Path) -> Iterator[Row]:
    yield _compare(scratch, "`aiocache prefetch`, whole process", tls=False)


def tls(scratch: Path) -> Iterator[Row]:
    yield _compare(scratch, "The same over TLS", tls=True)


def _peak_memory(command: list[str | Path]) -> int:
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, harness.private_memory(process.pid))
            time.sleep(0.05)
    assert process.returncode == 0
    return peak


def memory(scratch: Path) -> Iterator[Row]:
    """Private memory should not grow with the length of the list."""
    peaks = []
    with _serve(scratch, 1, 100) as nginx:
        for count in (10_000, 100_000):
            listing = scratch / "urls.txt"
            listing.write_text("".join(f"{nginx.base()}/0.bin?{n}\n" for n in range(count)))
            command = [*COMMAND, "--quiet", "--dir", scratch / str(count), "--from", listing]
            peaks.append(_peak_memory(command))
    short, long = (f"{peak / 1e6:.0f} MB" for peak in peaks)
    ratio = f"{peaks[1] / peaks[0]:.2f}x"
    yield Row("Private memory of `prefetch`, 100,000 URLs", long, "10,000 URLs", short, ratio)


CASES = [plain, tls, memory]
