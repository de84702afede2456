"""Runs the usual cases, those named, or `all`, and rewrites docs/benchmarks.md.

A suite is a module with `CASES`: functions that take a scratch folder and yield `Row`s. Its
docstring is its section of the page: a title, then the method.
"""

import argparse
import importlib
import tempfile
import time
from pathlib import Path

from benchmarks import chart, harness, page
from benchmarks.results import Results

#: What a user would choose a loader by, each against its best rival.
USUAL = (
    "loader:first_epoch loader:second_epoch cold:plain order:shards training:first_epoch s3:loader"
    " shards:cold tables:text tables:images zip:epochs cached"
)


def main() -> None:
    suites = page.suites()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SUITE[:CASE]", help=", ".join(suites))
    parser.add_argument("--seconds", type=float, help="per contender; the page is left alone")
    parser.add_argument("--page", action="store_true", help="measure nothing, only write the page")
    arguments = parser.parse_args()
    recorded = arguments.seconds is None
    harness.SECONDS = harness.SECONDS if recorded else arguments.seconds
    results = Results.load()
    names = suites if arguments.names == ["all"] else arguments.names or USUAL.split()
    for name in [] if arguments.page else names:
        suite, _, only = name.partition(":")
        if suite not in suites:
            parser.error(f"there is no suite {suite!r}")
        cases = importlib.import_module(f"benchmarks.suite_{suite}").CASES
        if not (chosen := [case for case in cases if only in ("", case.__name__)]):
            parser.error(f"{suite} has no case {only!r}")
        print(f"\n## {suite}\n\n{harness.HEADER}", flush=True)
        for case in chosen:
            rows = measure(case)
            if recorded:
                results = Results.load().record(suite, cases, case, rows)
    if recorded:
        page.PAGE.write_text(page.render(results))
        chart.draw(results, page.PAGE.with_name(page.CHART))


def measure(case) -> list[harness.Row]:
    rows, began = [], time.monotonic()
    with tempfile.TemporaryDirectory(prefix="aiocache-bench-") as scratch:
        for row in case(Path(scratch)):
            print(row, flush=True)
            rows.append(row)
    print(f"({case.__name__} took {time.monotonic() - began:.0f} s)", flush=True)
    return rows


if __name__ == "__main__":
    main()
