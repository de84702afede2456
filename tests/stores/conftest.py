import pytest

from aiocache.stores import replacing
from aiocache.stores.ipc import reaper
from aiocache.stores.janitor import Janitor
from aiocache.stores.log import transaction


@pytest.fixture
def no_reaper(monkeypatch):
    """Spares tests that open many caches one process for each."""
    monkeypatch.setattr(reaper, "ensure", lambda *arguments: None)


@pytest.fixture
def no_janitor(monkeypatch):
    """Nothing is written behind until a test, a full backlog or `close` asks for it."""
    monkeypatch.setattr(Janitor, "wake", lambda self: None)


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(transaction, "LOCK_WAIT", 0.005)
    monkeypatch.setattr(replacing, "REPLACE_WAIT", 0.02)
