"""docs/benchmarks.md, from the suites' docstrings and the recorded results."""

import ast
import textwrap
from pathlib import Path

from benchmarks import harness
from benchmarks.results import Results

HERE = Path(__file__).parent
PAGE, CHART = HERE.parent / "docs/benchmarks.md", "benchmarks.svg"
#: These come first, and the rest by name.
_FIRST = (
    "loader cold tenfold jobs limits order training prefetch s3 tiers large shards labels video"
)

_OPENING = """\
# Benchmarks

```sh
make bench                             # the main comparisons; installs what it needs
make bench ARGS=all                    # everything, in about two hours
make bench ARGS="loader:first_epoch"   # one suite, or one case of it
```

Each rewrites its part of this page. For its text, edit the suites' docstrings and pass `ARGS=--page`.

{setting}

Contenders take turns in one run, each for at least {seconds:g} s and {rounds} rounds. A figure is the median,
with the lowest and highest round, and a ratio is one of medians. The machine is noisy: a ratio
within about a tenth of its target can fall on either side of it in another run.

**{met} of {targets} targets are met.**

![Our speed over each peer's, beside its target]({chart})
"""  # noqa: E501


def suites() -> list[str]:
    names = sorted(path.stem.removeprefix("suite_") for path in HERE.glob("suite_*.py"))
    first = [name for name in _FIRST.split() if name in names]
    return first + [name for name in names if name not in first]


def section(suite: str) -> tuple[str, str]:
    """The title and the method. The suite is not imported, as that takes its peers."""
    text = ast.get_docstring(ast.parse((HERE / f"suite_{suite}.py").read_text()))
    title, _, method = text.partition("\n")
    return title.removesuffix("."), method.strip()


def render(results: Results) -> str:
    verdicts = [row.met for suite in suites() for row in results.rows(suite) if row.met is not None]
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    setting = (
        f"Measured on {results.machine}. Servers run on loopback and share those cores; the origin"
        f" is nginx unless a section says otherwise. Versions: {versions}."
    )
    parts = [
        _OPENING.format(
            setting=textwrap.fill(setting, 100),
            seconds=harness.SECONDS,
            rounds=harness.ROUNDS,
            met=sum(verdicts),
            targets=len(verdicts),
            chart=CHART,
        )
    ]
    for suite in suites():
        title, method = section(suite)
        rows = "\n".join(map(str, results.rows(suite)))
        table = f"{harness.HEADER}\n{rows}" if rows else "Not measured on this machine."
        parts.append(f"## {title}\n\n{method}\n\n{table}\n")
    return "\n".join(parts)
