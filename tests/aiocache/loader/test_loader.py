"""aiocache.torch.DataLoader in its own order."""

import inspect
import json
import pickle

import pytest
import torch.utils.data
from torch.utils.data import ConcatDataset, Subset

from aiocache.datasets import ElasticSampler, Mix, ShardDataset
from aiocache.torch import DataLoader
from tests.aiocache.datasets.samples import hold_until_asked_for
from tests.aiocache.loader.parts import Counting, Transformed, batches, numbers, samples
from tests.shards import key_of, publish

WORKERS = [
    {},
    {"num_workers": 2},
    {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 5},
]


def test_it_takes_torchs_arguments_and_unshuffled_gives_torchs_batches():
    arguments = range(10), 4, False, None, None, 0, list, False, False
    assert list(DataLoader(*arguments)) == list(torch.utils.data.DataLoader(*arguments))
    assert list(DataLoader(range(3), batch_size=None)) == [0, 1, 2]
    assert isinstance(
        loader := DataLoader(range(10), 4, drop_last=True), torch.utils.data.DataLoader
    )
    assert (len(loader), loader.batch_size, list(loader.sampler), len(loader.sampler)) == (
        2,
        4,
        [*range(8)],
        8,
    )
    ours = [*inspect.signature(DataLoader).parameters][6:-1]
    assert ours == ["seed", "rank", "world_size", "partitions", "shuffle_window", "pad"]


@pytest.mark.parametrize("workers", WORKERS)
def test_each_pass_is_the_next_epoch_and_a_peek_is_none(origin, cache, workers):
    dataset = numbers(origin, 42, cache)
    loader = DataLoader(dataset, 4, shuffle=True, seed=3, rank=1, world_size=2, **workers)
    expected = ElasticSampler(42, 4, seed=3, rank=1, world_size=2)
    next(iter(loader))
    epochs = [batches(loader), batches(loader, 2), batches(loader)]
    assert epochs == [list(expected), list(expected)[:2], list(expected)]
    # The peek's workers may be stopped in a download, which the next pass then makes again.
    assert len({request.path for request in origin.log}) == 21


@pytest.mark.parametrize("workers", WORKERS)
def test_the_state_counts_only_what_was_delivered(origin, cache, workers):
    dataset = numbers(origin, 60, cache)
    loader = DataLoader(dataset, 6, shuffle=True, **workers)
    whole, states = [], []
    for batch in loader:
        whole.append(batch.tolist())
        states.append(json.loads(json.dumps(loader.state_dict())))
    for step in (1, 6, 10):
        cache.clear()
        origin.log.clear()
        ranks = [DataLoader(dataset, 2, shuffle=True, rank=n, world_size=3) for n in range(3)]
        for rank in ranks:
            rank.load_state_dict(states[step - 1])
        next(iter(ranks[0]), None) if step < 10 else None
        assert [a + b + c for a, b, c in zip(*map(batches, ranks), strict=True)] == whole[step:]
        assert len(origin.log) == 60 - 6 * step


def test_a_state_saved_after_an_error_starts_at_the_batch_that_failed():
    def collate(batch):
        assert 4 not in batch
        return batch

    loader, resumed = DataLoader(range(8), 2, collate_fn=collate), DataLoader(range(8), 2)
    with pytest.raises(AssertionError):
        for _ in (passing := iter(loader)):
            pass
    resumed.load_state_dict(loader.state_dict())
    assert samples(resumed) == [4, 5, 6, 7]
    assert next(passing) == [6, 7] and loader.state_dict()["position"] == 8


@pytest.mark.parametrize("sampler", [None, range(40)])
def test_a_peek_in_the_middle_of_a_pass_leaves_its_state_alone(sampler):
    loader = DataLoader(range(40), 4, sampler=sampler)
    batches(passing := iter(loader), 3)
    next(iter(loader))
    batches(passing, 2)
    (resumed := DataLoader(range(40), 4, sampler=sampler)).load_state_dict(loader.state_dict())
    assert samples(resumed) == list(range(20, 40))


def test_a_loop_that_takes_each_batch_from_a_new_iterator_gets_new_ones():
    loader = DataLoader(range(1000), 4, shuffle=True)
    assert len({tuple(next(iter(loader)).tolist()) for _ in range(20)}) == 17


def test_a_generator_seeds_the_order_of_a_lone_rank_only():
    def order(seed, **options):
        generator = torch.Generator().manual_seed(seed)
        return samples(DataLoader(range(20), shuffle=True, generator=generator, **options))

    assert order(1) == order(1) != order(2)
    assert sorted(order(1, rank=0, world_size=2) + order(2, rank=1, world_size=2)) == [*range(20)]


def test_a_dataset_that_only_looks_like_a_subset():
    class Lazy:
        def __init__(self):
            self.dataset, self.indices = None, ["a", "b"]

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return index

    loader = DataLoader(Lazy(), shuffle=True)
    assert sorted(samples(loader)) == [0, 1] and loader.state_dict()["epoch"] == 1


def test_an_epoch_that_is_set_on_a_stream_is_in_the_state(origin, cache):
    manifest, _ = publish(origin, [20, 20])
    streams = [ShardDataset(manifest, cache=cache, shuffle=True, transform=key_of) for _ in "ab"]
    loader, resumed = (DataLoader(each, 4) for each in streams)
    streams[0].set_epoch(5)
    next(passing := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(passing)


def test_out_of_order_batches_have_no_position():
    loader = DataLoader(range(9), num_workers=1, in_order=False)
    next(iter(loader))
    with pytest.raises(ValueError, match="in_order=True"):
        loader.state_dict()


@pytest.mark.parametrize(
    ("wrap", "start"),
    [
        (lambda a, b: Transformed(Subset(ConcatDataset([a, b]), range(63, -1, -1))), "fork"),
        (lambda a, b: ConcatDataset([Transformed(a), b]), "spawn"),
        (lambda a, b: Mix([a, Transformed(b)], [1, 1]), "forkserver"),
    ],
)
def test_it_fetches_ahead_through_wrappers(origin, cache, wrap, start):
    dataset = wrap(numbers(origin, 32, cache), numbers(origin, 32, cache, "/m"))
    enough = hold_until_asked_for(origin, 64)
    loader = DataLoader(dataset, 4, shuffle=True, num_workers=2, multiprocessing_context=start)
    assert sorted(samples(loader)) == sorted([*range(32)] * 2)
    assert enough.is_set() and len(origin.log) == 64


def test_a_copy_goes_on_from_the_same_epoch(origin, cache):
    loader = DataLoader(numbers(origin, 20, cache), 4, shuffle=True)
    samples(loader)
    twin = pickle.loads(pickle.dumps(loader))
    with twin.dataset.cache:
        assert samples(twin) == samples(loader)


@pytest.mark.parametrize("workers", WORKERS)
def test_a_stream_of_shards_is_split_advanced_and_resumed(origin, cache, workers):
    manifest, keys = publish(origin, [20, 9, 21])

    def make(rank):
        dataset = ShardDataset(manifest, cache=cache, shuffle=True, transform=key_of)
        return DataLoader(dataset, 4, rank=rank, world_size=2, collate_fn=list, **workers)

    ranks = [make(0), make(1)]
    next(iter(ranks[0]))
    epochs = [[list(rank) for rank in ranks] for _ in range(2)]
    assert epochs[0][0] == list(make(0)) != epochs[1][0]
    for parts in epochs:
        assert sorted(key for part in parts for batch in part for key in batch) == keys
        assert list(map(len, parts)) == list(map(len, ranks))
    passing = iter(ranks[1])
    next(passing), next(passing), next(passing)
    (resumed := make(1)).load_state_dict(state := ranks[1].state_dict())
    assert list(resumed) == list(passing)
    with pytest.raises(ValueError, match="world_size = 2"):
        DataLoader(resumed.dataset, 4, **workers).load_state_dict(state)


def test_another_stream_is_split_only_when_told_to(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="world_size=1"):
        next(iter(DataLoader(Counting(), 4)))
    assert samples(DataLoader(Counting(), 4, world_size=1)) == [*range(20)]
    loader = DataLoader(Counting(), 4, rank=1, world_size=2)
    assert [batch[0] for batch in batches(loader)] == [4, 12, 16] and len(loader) == 3


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stream_goes_on_after_a_batch_that_fails(ranks):
    def collate(batch):
        return 1 // (batch[0] - 4) * 0 + batch[0]

    def outcomes(loader, most):
        batches, found = iter(loader), []
        while len(found) < most:
            try:
                found.append(next(batches))
            except ZeroDivisionError:
                found.append(None)
            except StopIteration:
                break
        return found

    def make():
        return DataLoader(Counting(), 2, collate_fn=collate, rank=0, world_size=ranks)

    whole = [0, 2, None, 6, 8, 10, 12, 14, 16, 18] if ranks == 1 else [0, None, 6, 10, 14, 18]
    assert outcomes(make(), 99) == whole
    loader = make()
    assert outcomes(loader, 4) == whole[:4]
    for taken in (4, 5):
        (resumed := make()).load_state_dict(loader.state_dict())
        loader = resumed
        assert outcomes(loader, 2) == [None, whole[taken]]
