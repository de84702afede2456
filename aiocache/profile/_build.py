"""From a trace's folder to a profile's three files. Each is replaced whole, or not at all."""

from __future__ import annotations

import contextlib
import sqlite3
import tempfile
from pathlib import Path
from typing import NamedTuple

from aiocache.errors import CacheError, FormatError
from aiocache.profile import _advice, _blame, _facts, _load, _perfetto, _report, _slices

_VERSION = 1
FILES = {
    "report": "aiocache-report.html",
    "perfetto": "aiocache-perfetto.json.gz",
    "database": "aiocache-profile.db",
}


class Profile(NamedTuple):
    facts: _facts.Facts
    findings: list[_advice.Finding]
    paths: dict[str, Path]


def build(directory: str, out: Path) -> Profile:
    streams = _slices.find_streams(directory)
    _refuse_newer(out / FILES["database"])
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".aiocache-profile-", dir=out) as scratch:
        try:
            facts, findings = _write(streams, Path(scratch))
        except sqlite3.OperationalError as error:
            raise CacheError(
                f"SQLite could not write the profile: {error}. It needs room in {out} and in"
                " SQLITE_TMPDIR or /var/tmp, each a few times the trace's size."
            ) from error
        paths = {role: Path(scratch, name).replace(out / name) for role, name in FILES.items()}
    return Profile(facts, findings, paths)


def _write(
    streams: list[_slices.Stream], folder: Path
) -> tuple[_facts.Facts, list[_advice.Finding]]:
    with contextlib.closing(sqlite3.connect(folder / FILES["database"])) as database:
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536;"
            f" PRAGMA user_version = {_VERSION};"
        )
        _load.load(streams, database)
        _blame.blame(database)
        facts = _facts.gather(database)
        findings = _advice.findings(database, facts)
        (folder / FILES["report"]).write_text(_report.render(database, facts, findings), "utf-8")
        _perfetto.write(database, facts.seconds, folder / FILES["perfetto"])
        database.commit()
    return facts, findings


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
