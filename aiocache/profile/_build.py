"""From a trace's folder to a profile's three files. Each is replaced whole, or not at all."""

from __future__ import annotations

import contextlib
import sqlite3
import tempfile
from pathlib import Path
from typing import NamedTuple

from aiocache.errors import CacheError, FormatError
from aiocache.profile import _attribution, _load, _metrics, _perfetto, _report, _summary

_VERSION = 1
FILES = {
    "report": "aiocache-report.html",
    "perfetto": "aiocache-perfetto.json.gz",
    "database": "aiocache-profile.db",
}


class Profile(NamedTuple):
    metrics: _metrics.Metrics
    findings: list[_summary.Finding]
    paths: dict[str, Path]


def build(directory: str, out: Path) -> Profile:
    traces = _load.find_traces(directory)
    _refuse_newer(out / FILES["database"])
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".aiocache-profile-", dir=out) as scratch:
        try:
            metrics, findings = _write(traces, Path(scratch))
        except sqlite3.OperationalError as error:
            raise CacheError(
                f"SQLite could not write the profile: {error}. It needs room in {out} and in"
                " SQLITE_TMPDIR or /var/tmp, each a few times the trace's size."
            ) from error
        paths = {role: Path(scratch, name).replace(out / name) for role, name in FILES.items()}
    return Profile(metrics, findings, paths)


def _write(
    traces: list[_load.ProcessTrace], folder: Path
) -> tuple[_metrics.Metrics, list[_summary.Finding]]:
    with contextlib.closing(sqlite3.connect(folder / FILES["database"])) as database:
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536;"
            f" PRAGMA user_version = {_VERSION};"
        )
        _load.load(traces, database)
        _attribution.attribute(database)
        metrics = _metrics.gather(database)
        findings = _summary.findings(database, metrics)
        (folder / FILES["report"]).write_text(_report.render(database, metrics, findings), "utf-8")
        _perfetto.write(database, metrics.seconds, folder / FILES["perfetto"])
        database.commit()
    return metrics, findings


def _refuse_newer(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        head = file.read(64)
        version = int.from_bytes(head[60:], "big")  # Where SQLite keeps `user_version`.
        if head.startswith(b"SQLite format 3\0") and version > _VERSION:
            raise FormatError(
                f"this profile has format {version}, and this aiocache writes format {_VERSION}."
                " Upgrade aiocache, or write to another folder with --out.",
                file=str(path),
            )
