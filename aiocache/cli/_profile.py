"""`profile`: why a traced job waited for its data."""

from __future__ import annotations

from pathlib import Path

import click

from aiocache.cli import _output


@click.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False), metavar="DIR")
@click.option(
    "--out",
    type=click.Path(file_okay=False, readable=False),
    metavar="DIR",
    help="Where to write the three files. Default: beside the trace.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def profile(directory: str, out: str | None, as_json: bool) -> None:
    """Say why a job waited for data, and what to change.

    DIR holds the trace of a job that was run with AIOCACHE_TRACE=DIR.
    """
    from aiocache.profile import _build, _summary  # They load numpy.

    metrics, findings, paths = _build.build(directory, Path(out or directory))
    written = "\n".join(f"{role.capitalize() + ':':<10}{path}" for role, path in paths.items())
    fields = {"ok": True, **_summary.as_fields(metrics, findings)}
    fields["files"] = {role: str(path) for role, path in paths.items()}
    _output.result(as_json, fields, f"{_summary.as_text(metrics, findings)}\n\n{written}")
