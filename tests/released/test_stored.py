"""What a release stored opens, whole, in this version."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import aiocache
import aiocache.transfer as tq
from aiocache import SyncCache
from aiocache.datasets import IndexedShardDataset, ShardDataset, TableDataset, list_urls
from tests.released.store import LARGE, LOADERS, RAGGED, ROWS, SAMPLES, SMALL, TABLE, shuffled
from tests.shards import key_of, plain, samples_of, shard_of

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
RANK_STATES = Path(__file__).with_name("1.0.0-rank-1-of-2.json")
since_2 = pytest.mark.parametrize("facts", ARCHIVES[1:], ids=lambda path: path.name, indirect=True)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def facts(request, directory, monkeypatch):
    monkeypatch.chdir(directory.parent)
    with tarfile.open(request.param) as archive:
        archive.extractall(filter="tar")
    (directory / "aiocache-UID").rename(directory / f"aiocache-{os.geteuid()}")
    return json.loads(Path("facts.json").read_text())


def test_this_release_has_an_archive():
    assert ARCHIVES[-1].name == f"{aiocache.__version__}.tar.xz"


def test_a_cache(facts, open_cache, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", base := facts["base"])
    cache = open_cache(offline=True)
    assert cache.stats().disk.budget == 123_000_000
    assert cache.get_many([f"{base}/small?v=1", f"{base}/large"]) == [SMALL, LARGE]
    assert cache.get(f"{base}/part", start=10, stop=99) == SMALL[10:99]
    assert list(list_urls("s3://bucket/*", cache=cache)) == ["s3://bucket/a b"]
    assert cache.get("s3://bucket/a b") == cache.lookup("value") == SMALL


def test_a_manifest(facts):
    with SyncCache() as cache:
        dataset = IndexedShardDataset("shards/set.json", cache=cache)
        assert plain(dataset[n] for n in range(len(dataset))) == SAMPLES[0] + SAMPLES[1]


def test_a_checkpoint_goes_on_with_the_same_samples(facts):
    dataset = shuffled()
    dataset.load_state_dict(facts["state"])
    assert [sample["__key__"] for sample in dataset] == facts["rest"]


@pytest.mark.parametrize("saved", json.loads(RANK_STATES.read_text()), ids=["counted", "not"])
@pytest.mark.filterwarnings("ignore:The shards' sample counts")
def test_a_checkpoint_of_one_rank_among_two(saved, cache, tmp_path):
    """Since then, shards are dealt to the ranks in another way."""
    for number, count in enumerate([6, 3, 7, 5]):
        (tmp_path / f"{number}.tar").write_bytes(shard_of(samples_of(count, prefix="abcd"[number])))
    options = {"shuffle": True, "buffer_size": 3, "seed": 1, "batch_size": 4, "transform": key_of}
    dataset = ShardDataset(
        f"{tmp_path}/*.tar", cache=cache, index=saved["index"], rank=1, world_size=2, **options
    )
    dataset.load_state_dict(saved["state"])
    first = next(iter(dataset))
    dataset.load_state_dict(dataset.state_dict())
    assert [first, *dataset] == saved["rest"]


def test_a_named_queue(facts, directory):
    tq.init(name="kept", directory=directory)
    try:
        client = tq.get_client()
        meta = client.get_meta([*ROWS, "ragged"], 2, "p", task_name="begun", timeout=0)
        data = client.get_data(meta)
    finally:
        tq.close()
    assert meta.custom_meta == [{"row": 1}, {"row": 2}] and data["plain"] == ROWS["plain"][1:]
    assert np.array_equal(data["dense"], ROWS["dense"][1:])
    assert [row.tolist() for row in data["ragged"]] == [row.tolist() for row in RAGGED[1:]]


def test_a_trace(facts):
    command = [sys.executable, "-m", "aiocache", "profile", "trace", "--json"]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert json.loads(said)["reads"] == {"memory": 2, "shared": 0, "disk": 0, "source": 1}


@since_2
def test_tables_and_zip_members(facts, open_cache):
    cache, base = open_cache(offline=True), facts["base"]
    assert cache.get(f"zip://in/side::{base}/a.zip") == SMALL
    assert list(TableDataset(f"{base}/a.parquet", cache=cache)) == TABLE
    assert list(TableDataset("tables/set.json", cache=cache)) == TABLE


@since_2
@pytest.mark.parametrize("name", LOADERS)
def test_a_loaders_state_goes_on_with_the_same_batches(facts, name):
    loader, saved = LOADERS[name](), facts["loaders"][name]
    loader.load_state_dict(saved["state"])
    assert list(loader) == saved["rest"] != []


@since_2
@pytest.mark.parametrize("name", ["keyed", "restored"])
def test_rows_by_key_and_their_checkpoint(facts, directory, name):
    tq.init(name=name, directory=directory)
    try:
        if name == "restored":
            tq.load_checkpoint("checkpoint")
        assert tq.kv_list("p") == {"p": {"k": {"step": 7}}}
        assert tq.kv_batch_get(["k"], "p")["dense"][0].tolist() == [0, 1, 2]
    finally:
        tq.close()
