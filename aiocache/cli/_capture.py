"""`capture-streams`: an Ascend profile's capture streams, into SQLite."""

from __future__ import annotations

import dataclasses
import os
from typing import TYPE_CHECKING, Any

import click

from aiocache.cli import _output
from aiocache.cli._output import plural

if TYPE_CHECKING:
    from aiocache.records import CaptureReport


@click.command("capture-streams")
@click.argument("result_dir", type=click.Path(exists=True, file_okay=False))
@click.option(
    "--out",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="The folder of the databases. Default: RESULT_DIR/../host/sqlite.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as one line of JSON.")
def capture_streams(result_dir: str, out: str | None, as_json: bool) -> int:
    """Store the capture streams of an Ascend profile in SQLite.

    It reads RESULT_DIR/data, writes stream_info.db, and extends mc2_comm_info.db if there is one.
    Running it again is safe. It exits with 1 if it had to pass over damage or missing slices.
    """
    from aiocache import records  # It loads numpy.

    report = records.capture_streams(result_dir, out)
    # A capture that is still running, or was killed, ends in a cut record.
    ok = report.damaged == sum(error.kind in ("head", "tail") for error in report.damage)
    _output.result(as_json, {"ok": ok, **_fields(report)}, _describe(report, result_dir))
    return 0 if ok else _output.INCOMPLETE


def _fields(report: CaptureReport) -> dict[str, Any]:
    return {
        **{field.name: getattr(report, field.name) for field in dataclasses.fields(report)},
        "database": report.database and str(report.database),
        "damage": [
            {name: getattr(error, name) for name in ("kind", "file", "offset", "size")}
            for error in report.damage
        ],
    }


def _describe(report: CaptureReport, result_dir: str) -> str:
    if report.database is None:
        return (
            f"There are no slices in {os.path.join(result_dir, 'data')}, so nothing was written."
            " They are named {aging,unaging}.compact.capture_stream_info.slice_N."
        )
    text = (
        f"Stored {plural(report.rows, 'row')} in {report.database}, from"
        f" {plural(report.records, 'record')} in {plural(report.slices, 'slice')}."
    )
    if report.mc2_copies:
        text += f" Mc2CommInfo has {plural(report.mc2_copies, 'copy', 'copies')} for model streams."
    return text
