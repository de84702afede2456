"""The latest rows of every case, kept so that one case can be measured again on its own."""

import contextlib
import dataclasses
import importlib.metadata
import json
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from benchmarks import harness
from benchmarks.harness import Row

FILE = Path(__file__).with_name("results.json")
PACKAGES = (
    "aiohttp av boto3 diskcache fsspec lmdb numpy paddlepaddle ray s3fs spdl torch TransferQueue"
    " webdataset wids"
)
PROGRAMS = {"curl": ["curl", "--version"], "nginx": ["/usr/sbin/nginx", "-v"]}


@dataclasses.dataclass
class Results:
    machine: str = ""
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    #: By suite, then by case.
    suites: dict[str, dict[str, list[dict]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls) -> Self:
        return cls(**json.loads(FILE.read_text())) if FILE.exists() else cls()

    def rows(self, suite: str) -> list[Row]:
        return [Row(**row) for rows in self.suites.get(suite, {}).values() for row in rows]

    def record(
        self, suite: str, cases: Sequence[Callable], case: Callable, rows: list[Row]
    ) -> Self:
        """Figures from another machine or other versions are dropped, never mixed with these."""
        setting = harness.describe_machine(), _versions()
        if setting != (self.machine, self.versions):
            self.machine, self.versions, self.suites = *setting, {}
        known = {**self.suites.get(suite, {}), case.__name__: list(map(dataclasses.asdict, rows))}
        self.suites[suite] = {c.__name__: known[c.__name__] for c in cases if c.__name__ in known}
        FILE.write_text(json.dumps(vars(self), indent=1) + "\n")
        return self


def _versions() -> dict[str, str]:
    found = {}
    for name in PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    for name, command in PROGRAMS.items():
        with contextlib.suppress(FileNotFoundError):
            said = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
            found[name] = next(w for w in said.replace("/", " ").split() if w[0].isdigit())
    return found
