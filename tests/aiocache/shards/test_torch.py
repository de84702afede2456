import itertools
import json
import os

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from aiocache.datasets import IndexedShardDataset, ShardDataset
from aiocache.datasets._shards.tools import write_manifest
from tests.shards import key_of, samples_of, serve, shard_of
from tests.support import KB, python, run_python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_the_dataset_may_be_made_before_torch_is_imported(origin, directory):
    urls, samples = serve(origin, [3, 4])
    code = """
        import sys
        from aiocache import SyncCache
        from aiocache.datasets import ShardDataset
        dataset = ShardDataset(sys.argv[2:], cache=SyncCache(sys.argv[1]))
        assert "torch" not in sys.modules
        from torch.utils.data import DataLoader
        loader = DataLoader(dataset, batch_size=2, num_workers=1, multiprocessing_context="spawn")
        print(*(key for batch in loader for key in batch["__key__"]))
    """
    assert run_python(code, directory, *urls).split() == list(map(key_of, samples))


@pytest.mark.parametrize("persistent", [False, True])
def test_set_epoch_reaches_the_workers_and_epoch_2_makes_no_request(cache, origin, persistent):
    urls, samples = serve(origin, [9, 2, 13])
    dataset = ShardDataset(urls, cache=cache, transform=key_of, shuffle=True)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=persistent)
    orders = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(list(loader))
    assert orders[0] == orders[2] != orders[1]
    assert sorted(orders[1]) == list(map(key_of, samples))
    assert len(origin.log) == 3


def test_many_readers_leave_a_small_cache_full_for_the_next_epoch(open_cache, origin):
    """The readers' shards and two more each would take 18 of the cache's 23 places."""
    data = shard_of(samples_of(4, 270 * KB))
    urls = [origin.add(f"/{n}.tar", data) for n in range(48)]
    cache = open_cache(shared=0, disk=24 * len(data), policy="epoch")
    dataset = ShardDataset(urls, cache=cache, transform=key_of, shuffle=True, buffer_size=1)
    requests = []
    for _ in range(4):
        origin.log.clear()
        assert len(list(DataLoader(dataset, batch_size=None, num_workers=6))) == 4 * 48
        requests.append(len(origin.log))
    assert requests[0] == 48
    # How many places hold a hit depends on how the readers interleave. About 18 do.
    assert sum(requests[1:]) <= 3 * (48 - 13)


def test_a_global_shuffle(cache, origin):
    urls, samples = serve(origin, [20, 20])
    dataset = IndexedShardDataset(urls, cache=cache, transform=key_of)
    loader = DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2)
    keys = [key for batch in loader for key in batch]
    assert keys != sorted(keys) == list(map(key_of, samples))


@pytest.mark.parametrize(
    ("workers", "persistent", "index"), [(0, False, True), (2, False, False), (2, True, True)]
)
def test_stateful_loader_resumes_at_every_step(cache, origin, workers, persistent, index):
    urls, _ = serve(origin, [9, 2, 8])

    def make(epoch):
        options = {"shuffle": True, "buffer_size": 5, "batch_size": 4, "index": index}
        dataset = ShardDataset(urls, cache=cache, transform=key_of, **options)
        dataset.set_epoch(epoch)
        return StatefulDataLoader(dataset, 4, num_workers=workers, persistent_workers=persistent)

    loader, batches, states = make(1), [], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    finished, following = loader.state_dict(), list(make(2))
    for step, state in enumerate(states, 1):
        loader = make(1)
        loader.load_state_dict(state)
        assert list(loader) == batches[step:]
    loader.dataset.set_epoch(2)
    assert list(loader) == following
    loader = make(2)
    loader.load_state_dict(finished)
    assert list(loader) == following
    for state in (states[0], states[-1]):
        loader = make(2)
        loader.load_state_dict(state)
        assert sorted(loader) == sorted(following)


RANK = """
import datetime, json, sys
import torch, torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader
from aiocache import SyncCache
from aiocache.datasets import ShardDataset

rank, meeting, directory, manifest = int(sys.argv[1]), *sys.argv[2:]
limit = datetime.timedelta(seconds=60)
dist.init_process_group("gloo", f"file://{meeting}", limit, world_size=2, rank=rank)

def make():
    options = dict(shuffle=True, buffer_size=8, batch_size=4)
    dataset = ShardDataset(manifest, cache=SyncCache(directory), **options)
    return StatefulDataLoader(dataset, 4, num_workers=2)

def train(loader, stop=None):
    keys = []
    for batch in loader:
        dist.all_reduce(torch.ones(1))
        keys.append(batch["__key__"])
        if len(keys) == stop:
            break
    return keys

loader = make()
before = train(loader, 3)
resumed = make()
resumed.load_state_dict(loader.state_dict())
after = train(resumed)
whole = train(make())
resumed.dataset.set_epoch(1)
following = train(resumed)
# Rank 0 abandons its iterator, and rank 1 must still get to the end of its own.
alone = iter(make())
next(alone) if rank == 0 else list(alone)
dist.barrier()
print(json.dumps([len(loader), before + after, whole, following]))
dist.destroy_process_group()
"""


def test_a_two_rank_gloo_job_on_one_shard(cache, origin, directory, tmp_path):
    [url], samples = serve(origin, [53])
    manifest = write_manifest(cache, url, tmp_path / "shards.json").manifest
    cache.clear()
    origin.log.clear()
    environ = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    arguments = tmp_path / "meeting", directory, manifest
    ranks = [python(RANK, rank, *arguments, env=environ) for rank in range(2)]
    try:
        outputs = [rank.communicate(timeout=100) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    results = [json.loads(out.splitlines()[-1]) for out, _ in outputs]
    for length, resumed, whole, following in results:
        assert length == len(whole) == len(following) == 7
        assert resumed == whole != following
    for epoch in (2, 3):
        keys = [key for result in results for batch in result[epoch] for key in batch]
        assert (len(keys), set(keys)) == (56, set(map(key_of, samples)))
    assert [seen.status for seen in origin.log].count(200) == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 3, "prefetch_factor": 3},
        {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "forkserver"},
    ],
)
def test_workers_agree_on_the_next_epoch_and_a_peek_is_none(cache, origin, options):
    urls, _ = serve(origin, [30, 31, 32])

    def make():
        dataset = ShardDataset(urls, cache=cache, transform=key_of, shuffle=True, index=True)
        return DataLoader(dataset, 4, **options)

    counting, told = make(), make()
    # Workers cannot tell a pass that is shorter than their queues from a look at one batch.
    for epoch, steps in enumerate([None, 12, None]):
        next(iter(counting))
        told.dataset.set_epoch(epoch)
        expected = list(told)
        assert len(expected) == len(told)
        assert list(itertools.islice(counting, steps)) == expected[:steps]
