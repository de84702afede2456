import contextlib
import sqlite3

import pytest

from aiocache import _trace
from aiocache.profile import _build


@pytest.fixture
def trace(tmp_path, monkeypatch):
    """The folder that this process and its children trace to."""
    folder = tmp_path / "trace"
    monkeypatch.setenv("AIOCACHE_TRACE", str(folder))
    _trace.start()
    yield folder
    monkeypatch.delenv("AIOCACHE_TRACE", raising=False)
    _trace.start()


class Profiled:
    def __init__(self, folder):
        self.metrics, self.findings, self.paths = _build.build(str(folder), folder)
        self.main = self.findings[0] if self.findings else None

    def rows(self, query):
        with contextlib.closing(sqlite3.connect(self.paths["database"])) as database:
            return database.execute(query).fetchall()


@pytest.fixture
def profiled(trace):
    """Profiles the trace so far, or that in another folder."""
    return lambda folder=trace: Profiled(folder)
