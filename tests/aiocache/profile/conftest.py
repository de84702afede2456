import pytest

from aiocache import _trace


@pytest.fixture
def trace(tmp_path, monkeypatch):
    """The folder that this process and its children trace to."""
    folder = tmp_path / "trace"
    monkeypatch.setenv("AIOCACHE_TRACE", str(folder))
    _trace.start()
    yield folder
    monkeypatch.delenv("AIOCACHE_TRACE", raising=False)
    _trace.start()
