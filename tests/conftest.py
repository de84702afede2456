import gc
import os
import re

import hypothesis
import pytest

from aiocache import SyncCache
from aiocache.fetchers.http import retry
from tests.buckets import servers
from tests.origin import Origin
from tests.support import shm_files, until

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """No test reaches the user's cache or credentials, a proxy or a metadata server."""
    for name in list(os.environ):
        ours = name in ("AIOCACHE_TRACE", "AIOCACHE_QUEUE")
        ours |= name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE") or name.startswith("SLURM_")
        if ours or name.lower().endswith("_proxy") or servers.is_vendors(name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AIOCACHE_DIR", str(tmp_path / "default-cache"))
    for name, value in servers.sealed(tmp_path).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "backoff", lambda failures: 0.001)


@pytest.fixture
def origins():
    made = []

    def make(**options):
        made.append(Origin(**options))
        return made[-1]

    yield make
    for origin in made:
        origin.close()


@pytest.fixture
def origin(origins):
    return origins()


@pytest.fixture
def directory(tmp_path):
    """A cache folder. After the test, nothing of it may be left in shared memory."""
    path = tmp_path / "cache"
    yield path
    if shm_files(path):
        gc.collect()
        until(lambda: not shm_files(path))


@pytest.fixture
def open_cache(directory):
    """Opens blocking handles on `directory`. Afterwards the cache must pass its own audit."""
    opened = []

    def open_one(**options):
        opened.append(SyncCache(directory, **options))
        return opened[-1]

    yield open_one
    try:
        for cache in [cache for cache in opened if not cache._handle.closed][:1]:
            assert cache.verify().damaged == 0
    finally:
        for cache in opened:
            cache.close()


@pytest.fixture
def cache(open_cache):
    return open_cache()


_SLOW = (
    "aiocache/cluster",
    "aiocache/labels/test_loaders.py::test_the_example_learns",
    "aiocache/loader/test_splits.py::test_a_samplers_split_is_noticed_in_workers",
    "aiocache/profile",
    "aiocache/shards/test_replaced.py",
    "aiocache/shards/test_torch.py::test_a_two_rank_gloo_job",
    "aiocache/shards/test_torch.py::test_the_dataset_may_be_made_before_torch",
    "aiocache/shards/test_torch.py::test_workers_agree_on_the_next_epoch",
    "aiocache/tables/test_training.py::test_the_language_model_example",
    "aiocache/transfer/test_budgets.py::test_kills_while",
    "aiocache/transfer/test_kills.py",
    "aiocache/transfer/test_ray_room.py",
    "aiocache/transfer/test_verl.py",
    "aiocache/video/test_example.py",
    "aiocache/video/test_lifetime.py::test_a_thousand_kills",
    "aiocache/zip/test_coco_example.py",
    "buckets/test_recipes.py",
    "chaos",
    "frameworks",
    "stores/test_kills",
    "test_docs.py",
    "test_readme.py",
)


def pytest_itemcollected(item):
    """Slow tests start clusters, frameworks, a browser or fresh interpreters that import torch, or
    kill many processes."""
    starts_afresh = re.search(r"\[.*\b(ray|spawn|forkserver)\b", item.name)
    if starts_afresh or item.nodeid.removeprefix("tests/").startswith(_SLOW):
        item.add_marker("slow")
