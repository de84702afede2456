import os
from pathlib import Path

import pytest

import aiocache.transfer as tq
from aiocache.stores.folder import Folder, resolve
from tests.support import own_folder, until


@pytest.fixture(autouse=True)
def _leave_nothing(monkeypatch, directory):
    """After each test, no queue of its own is left in shared memory."""
    monkeypatch.delenv("AIOCACHE_QUEUE", raising=False)
    monkeypatch.setenv("AIOCACHE_DIR", str(directory))
    yield
    tq.close()
    named = f"aiocache-queue-{Folder(resolve(directory)).machine_name()}-*"
    until(lambda: not list(Path("/dev/shm").glob(named)))
    until(lambda: not list(own_folder(directory).glob("queues/unnamed-*")))
    assert not [name for name in os.environ if "AIOCACHE_QUEUE_" in name]


@pytest.fixture
def client():
    tq.init()
    return tq.get_client()
