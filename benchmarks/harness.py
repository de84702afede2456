"""Measuring contenders side by side, and reporting them as ratios of medians."""

import contextlib
import ctypes
import multiprocessing
import os
import platform
import resource
import statistics
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: Each contender is measured for at least this long in all, and at least `ROUNDS` times.
SECONDS = 5.0
ROUNDS = 3

HEADER = "| Case | Ours | Against | Theirs | Ratio | Target | Met |\n|---|---|---|---|---|---|---|"

_PR_SET_CHILD_SUBREAPER = 36

Timings = dict[str, list[float]]


def interleave(
    contenders: Mapping[str, Callable[[], float | Mapping[str, float]]], rounds: int = ROUNDS
) -> Timings:
    """Run the contenders in turn. Each call returns the seconds that it measured, or several by
    phase, which are then listed as "contender:phase". Close contenders need more `rounds`."""
    timings: Timings = defaultdict(list)
    done = dict.fromkeys(contenders, 0)

    def needs_more(name: str) -> bool:
        spent = [sum(v) for key, v in timings.items() if key.partition(":")[0] == name]
        return done[name] < rounds or min(spent) < SECONDS

    while wanting := [name for name in contenders if needs_more(name)]:
        for name in wanting:
            result = contenders[name]()
            done[name] += 1
            phases = result if isinstance(result, Mapping) else {"": result}
            for phase, seconds in phases.items():
                timings[f"{name}:{phase}" if phase else name].append(seconds)
    return dict(timings)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def isolated(work: Callable[..., Any], *args: Any) -> Any:
    """`work(*args)` in a forked process, so that no run inherits another's connections or heap."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def main() -> None:
        try:
            sender.send((True, work(*args)))
        except BaseException:
            sender.send((False, traceback.format_exc()))

    process = context.Process(target=main)
    process.start()
    sender.close()
    succeeded, result = receiver.recv()
    process.join()
    if not succeeded:
        raise RuntimeError(result)
    return result


def isolated_with_cpu(work: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """As `isolated`, with the CPU seconds of that process and of all that descend from it."""

    def measured() -> tuple[Any, float]:
        # Detached descendants become our children, so that their time is counted too.
        if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise OSError("this process cannot adopt its descendants")
        result = work(*args)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return result, sum(usage.ru_utime + usage.ru_stime for usage in usages)

    return isolated(measured)


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def private_memory(pid: int | str = "self") -> int:
    """Bytes of anonymous memory that only this process has."""
    total, private = 0, 0
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        name, _, rest = line.partition(":")
        if name == "Private_Dirty":
            private = int(rest.split()[0])
        elif name == "Anonymous":
            total += min(private, int(rest.split()[0]))
    return total * 1024


@dataclass
class Row:
    case: str
    ours: str
    against: str = ""
    theirs: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None
    #: For the chart: our speed over theirs, and the least that meets the target.
    speed: float | None = None
    wanted: float | None = None

    def __str__(self) -> str:
        verdict = {True: "yes", False: "**no**", None: ""}[self.met]
        cells = (self.case, self.ours, self.against, self.theirs, self.ratio, self.target, verdict)
        return f"| {' | '.join(cells)} |"


def spread(values: list[float], unit: str) -> str:
    """The median, then the lowest and the highest."""
    middle = statistics.median(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    return f"{middle:,.{digits}f}{unit} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def rates(
    case: str,
    count: int,
    ours: list[float],
    against: str,
    theirs: list[float],
    target: float | None,
) -> Row:
    """Runs of `count` items each, as items per second. Ours should be `target` times theirs."""
    ratio = statistics.median(theirs) / statistics.median(ours)
    mine, others = (spread([count / s for s in runs], "/s") for runs in (ours, theirs))
    goal, met = ("", None) if target is None else (f"{target:g}x", ratio >= target)
    return Row(case, mine, against, others, f"{ratio:.2f}x", goal, met, ratio, target)


def times(
    case: str,
    ours: list[float],
    against: str,
    theirs: list[float],
    *,
    at_most: float | None = None,
    sooner: float | None = None,
    count: int = 1,
    unit: str = "s",
) -> Row:
    """Time per item. Ours should take `at_most` times theirs, or be `sooner` times faster."""
    scale = {"s": 1, "ms": 1e3, "us": 1e6}[unit] / count
    mine, others = (spread([s * scale for s in runs], f" {unit}") for runs in (ours, theirs))
    ratio = statistics.median(ours) / statistics.median(theirs)
    row = Row(case, mine, against, others, f"{ratio:.2f}x its time", speed=1 / ratio)
    if sooner is not None:
        row.ratio, row.target, row.wanted = f"{1 / ratio:.2f}x", f"{sooner:g}x", sooner
        row.met = 1 / ratio >= sooner
    elif at_most is not None:
        row.target, row.met, row.wanted = f"at most {at_most:g}x", ratio <= at_most, 1 / at_most
    return row


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((x.partition(": ")[2] for x in lines if x.startswith("model name")), "")
    memory = physical_memory() / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model or platform.machine()}), {memory:.0f} GiB,"
        f" Python {platform.python_version()}"
    )
