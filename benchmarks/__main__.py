"""Runs every `benchmarks/suite_*.py`, or those named, and prints a Markdown table for each.

A suite is a module with `CASES`: functions that take a scratch folder and yield `Row`s.
"""

import argparse
import importlib
import pkgutil
import tempfile
from pathlib import Path

from benchmarks import harness


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    suites = [m.name.removeprefix("suite_") for m in modules if m.name.startswith("suite_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SUITE[:CASE]", help=", ".join(suites))
    parser.add_argument("--seconds", type=float, default=harness.SECONDS, help="per contender")
    arguments = parser.parse_args()
    harness.SECONDS = arguments.seconds
    print(harness.describe_machine())
    for name in arguments.names or suites:
        suite, _, only = name.partition(":")
        if suite not in suites:
            parser.error(f"there is no suite {suite!r}")
        cases = importlib.import_module(f"benchmarks.suite_{suite}").CASES
        if not (cases := [case for case in cases if only in ("", case.__name__)]):
            parser.error(f"{suite} has no case {only!r}")
        print(f"\n## {suite}\n\n{harness.HEADER}", flush=True)
        for case in cases:
            with tempfile.TemporaryDirectory(prefix="aiocache-bench-") as scratch:
                for row in case(Path(scratch)):
                    print(row, flush=True)


if __name__ == "__main__":
    main()
