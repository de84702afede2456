"""ElasticSampler, with no framework."""

import collections
import itertools
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocache.datasets import ElasticSampler, Mix, UrlDataset
from aiocache.datasets._order.permutation import permute, scramble
from tests.aiocache.order.jobs import Files, Subset, flat, global_batches, job

datasets = st.one_of(
    st.integers(1, 150).map(range),
    st.lists(st.integers(0, 60), min_size=1, max_size=5).filter(sum).map(Files),
    st.lists(st.integers(-70, 69), min_size=1).map(lambda some: Subset(Files([30, 0, 40]), some)),
)
orders = st.fixed_dictionaries(
    {
        "shuffle": st.booleans(),
        "seed": st.integers(0, 3),
        "partitions": st.integers(1, 5),
        "shuffle_window": st.sampled_from([1, 40_000, 10**9]),
    }
)


@settings(max_examples=60)
@given(datasets, orders, st.integers(1, 4), st.integers(1, 5), st.sampled_from("pdk"))
def test_every_sample_once_in_equal_steps(dataset, order, ranks, size, end):
    samplers = job(dataset, size, ranks, drop_last=end == "d", pad=end != "k", **order)
    parts, length = [list(each) for each in samplers], len(dataset)
    assert list(map(len, parts)) == list(map(len, samplers))
    taken = flat(flat(parts))
    if end == "k":
        assert sorted(taken) == list(range(length))
        assert len(set(map(len, parts))) == 1 or size == 1 or length < ranks
        return
    assert len({tuple(map(len, part)) for part in parts}) == 1
    if end == "d":
        assert len(set(taken)) == len(taken) == length - length % (size * ranks)
    else:
        assert set(taken) == set(range(length)) and len(taken) < length + ranks


@settings(max_examples=40)
@given(datasets, orders)
def test_global_batches_do_not_depend_on_the_ranks(dataset, order):
    alone = global_batches(job(dataset, 12, 1, **order))
    for ranks in (2, 3, 12):
        together = global_batches(job(dataset, 12 // ranks, ranks, **order))
        assert together[:-1] == alone[:-1]
        assert not collections.Counter(alone[-1]) - collections.Counter(together[-1])


@settings(max_examples=40)
@given(datasets, orders, st.integers(0, 9), st.sampled_from([(1, 6), (3, 2), (4, 5)]))
def test_a_state_gives_the_rest_on_any_ranks(dataset, order, steps, then):
    first = job(dataset, 3, 2, pad=False, epoch=2, **order)
    steps = min(steps, len(first[1]))
    before = global_batches(first, steps)
    states = [json.loads(json.dumps(each.state_dict())) for each in first]
    assert states[0] == states[1] and len(json.dumps(states[0])) < 250
    resumed = job(dataset, then[1], then[0], pad=False, shuffle=order["shuffle"])
    for sampler in resumed:
        sampler.load_state_dict(states[0])
    after = global_batches(resumed)
    assert sorted(flat(before + after)) == list(range(len(dataset)))
    if then[0] * then[1] == 6:
        whole = global_batches(job(dataset, 6, 1, epoch=2, **order))
        assert (before + after)[:-2] == whole[:-2]
    following = global_batches(job(dataset, then[1], then[0], pad=False, epoch=3, **order))
    assert global_batches(resumed) == following


@pytest.mark.parametrize("dataset", [range(1001), Files([300, 41, 660])], ids=["loose", "files"])
def test_a_machine_has_the_same_share_in_every_epoch(dataset, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "6")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    shares = collections.defaultdict(set)
    for rank in range(6):
        sampler = ElasticSampler(dataset, 5)
        monkeypatch.setenv("RANK", str(rank))
        epochs = [flat(sampler) for _ in range(3)]
        assert set(epochs[0]) != set(epochs[1]) != set(epochs[2])
        shares[rank // 2].update(*epochs)
    assert sorted(map(len, shares.values())) == [333, 334, 334]


@pytest.mark.parametrize(
    ("variables", "rank", "partitions"),
    [
        ("RANK=3 WORLD_SIZE=4", 3, 4),
        ("RANK=3 WORLD_SIZE=4 GROUP_WORLD_SIZE=2 LOCAL_WORLD_SIZE=1", 3, 2),
        ("RANK=3 WORLD_SIZE=4 GROUP_WORLD_SIZE=3", 3, 4),
        ("LOCAL_RANK=2 NODE_RANK=0 WORLD_SIZE=4", 2, 4),
        ("PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=4 PADDLE_NNODES=1", 1, 1),
    ],
)
def test_the_launchers_variables(monkeypatch, variables, rank, partitions):
    sampler = ElasticSampler(40, 2)
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert list(sampler) == list(job(40, 2, 4, partitions=partitions)[rank])


def test_passes_advance_by_themselves_and_peeks_do_not():
    epochs = [list(ElasticSampler(30, 4)), *(list(job(30, 4, 1, epoch=n)[0]) for n in (1, 2))]
    sampler = ElasticSampler(30, 4)
    next(iter(sampler))
    assert list(sampler) == epochs[0] != epochs[1]
    assert list(itertools.islice(sampler, 2)) == epochs[1][:2]
    assert list(sampler) == epochs[2]
    sampler.set_epoch(1)
    assert list(sampler) == list(sampler) == epochs[1]


def test_a_state_from_the_end_of_an_epoch():
    sampler, resumed = ElasticSampler(8, 4), ElasticSampler(8, 4)
    batches = iter(sampler)
    next(batches), next(batches)
    at_last_batch, _, afterwards = sampler.state_dict(), list(batches), sampler.state_dict()
    following = list(sampler)
    resumed.load_state_dict(at_last_batch)
    assert [list(resumed), list(resumed)] == [[], following]
    resumed.load_state_dict(afterwards)
    assert list(resumed) == following
    resumed.set_epoch(1)
    resumed.load_state_dict(at_last_batch)
    assert list(resumed) == following


def test_a_state_of_other_data_is_refused(cache):
    def urls(pattern):
        return UrlDataset(pattern, cache=cache)

    dataset = urls("http://a.test/x/{0..9}")
    state = ElasticSampler(Subset(dataset, [1, 2, 3]), 2).state_dict()
    ElasticSampler(Subset(urls("http://b.test/x/{0..9}"), [1, 2, 3]), 2).load_state_dict(state)
    for other in (Subset(dataset, [1, 2, 4]), Subset(urls("http://a.test/y/{0..9}"), [1, 2, 3]), 3):
        with pytest.raises(ValueError, match="other data"):
            ElasticSampler(other, 2).load_state_dict(state)
    sampler = ElasticSampler(Subset(dataset, [1, 2, 3]), 2)
    for change, message in [
        ({"format": 2}, "upgrade"),
        ({"position": -1}, "damaged"),
        ({"shuffle": False}, "shuffle=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            sampler.load_state_dict({**state, **change})


@pytest.mark.parametrize("dataset", [10**9, Files([10**5] * 10**4, 10**5)], ids=["loose", "files"])
def test_a_billion_samples_take_no_memory_each(dataset):
    tracemalloc.start()
    try:
        sampler = ElasticSampler(dataset, 32, rank=5, world_size=8)
        sampler.load_state_dict({**sampler.state_dict(), "position": 256 * 10**6})
        assert len(set(flat(itertools.islice(sampler, 100)))) == 3200
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_the_order_is_the_same_in_every_version():
    """Checkpoints rest on it."""
    for dataset, first in [
        (10**6, [292967, 535181, 725022, 65031]),
        (Files([10**4] * 99), [557917, 34644, 868284, 869614]),
        (Mix([range(999), range(99)], [3, 1]), [(0, 616), (1, 41), (0, 558), (0, 203)]),
    ]:
        assert next(iter(ElasticSampler(dataset, 4, seed=7, partitions=2))) == first


@pytest.mark.parametrize("count", [2, 5, 23, 300])
def test_any_sample_is_as_likely_at_any_place(count):
    keys = np.repeat(scramble(0, np.arange(6000)), 2)
    pairs = permute(np.tile([0, 1], 6000), count, keys).reshape(-1, 2)
    for values, kinds in (
        (pairs[:, 0], count),
        ((pairs[:, 1] - pairs[:, 0]) % count - 1, count - 1),
    ):
        expected = 6000 / kinds
        chi_squared = ((np.bincount(values, minlength=kinds) - expected) ** 2 / expected).sum()
        assert chi_squared < kinds + 5 * (2 * kinds) ** 0.5


@pytest.mark.parametrize("whole", [True, False])
def test_files_are_read_within_a_sliding_window(whole):
    files = Files([4000] * 50, 10_000)
    dataset = files if whole else Subset(files, np.random.RandomState(0).permutation(200_000)[::3])
    order = np.array(flat(ElasticSampler(dataset, 64, shuffle_window="256MB")))
    blocks = (order if whole else dataset.indices[order]) // 400  # Of 4 MB.
    firsts = np.unique(blocks, return_index=True)[1]
    lasts = len(blocks) - np.unique(blocks[::-1], return_index=True)[1]
    in_use = [((firsts <= at) & (at < lasts)).sum() for at in range(0, len(blocks), 64)]
    assert in_use[0] <= 3 and 55 <= max(in_use) <= 68
    assert max(np.diff(in_use)) <= 12
    assert len(set(blocks[len(blocks) // 2 :][:64])) > 30


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"partitions": 0},
        {"shuffle_window": "big"},
        {"rank": 2, "world_size": 2},
        {"rank": 0},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ElasticSampler(10, **{"batch_size": 2, **options})
