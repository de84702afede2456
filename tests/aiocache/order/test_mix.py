import collections
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocache.datasets import ElasticSampler, Mix
from aiocache.datasets._order.mixing import _floor_sum
from tests.aiocache.order.jobs import Files, flat, global_batches, job

SOURCES = [range(50), Files([20, 31]), range(7)]
weights = st.lists(st.sampled_from([0, 0.01, 0.3, 1, 2, 7]), min_size=3, max_size=3).filter(any)


def unpadded(epoch, length):
    """Padding comes last, and repeats."""
    return [*epoch[:-1], epoch[-1][: length - len(flat(epoch[:-1]))]]


def check_weights(batches, weights):
    for batch in batches:
        counts = collections.Counter(source for source, _ in batch)
        for source, weight in enumerate(weights):
            assert abs(counts[source] - len(batch) * weight / sum(weights)) < 1


def check_no_early_repeat(batches):
    seen = [collections.Counter(dict.fromkeys(range(len(each)), 0)) for each in SOURCES]
    for batch in batches:
        for source, index in batch:
            seen[source][index] += 1
        assert all(max(counts.values()) - min(counts.values()) <= 1 for counts in seen)


@settings(max_examples=30)
@given(weights, st.integers(1, 4), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_weights_hold_in_each_batch_and_sources_run_on(weights, ranks, size, partitions, drop):
    mix = Mix(SOURCES, weights, length=67)
    samplers = job(mix, size, ranks, partitions=partitions, drop_last=drop)
    epochs = [global_batches(samplers) for _ in range(4)]
    assert {len(epoch) for epoch in epochs} == {len(samplers[0])}
    lone = job(mix, size * ranks, 1, partitions=partitions, drop_last=drop)
    alone = [global_batches(lone) for _ in epochs]
    assert [unpadded(each, 67) for each in epochs] == alone
    check_weights(flat(alone), weights)
    check_no_early_repeat(flat(alone))
    for sampler in samplers:
        sampler.set_epoch(2)
    assert global_batches(samplers) == epochs[2]


def test_a_small_weight_gets_its_share_over_the_batches():
    mix = Mix(SOURCES, [0.989, 0.01, 0.001], length=8000)
    counts = collections.Counter(source for source, _ in flat(ElasticSampler(mix, 8)))
    assert abs(counts[1] - 80) <= 2 and abs(counts[2] - 8) <= 2


@settings(max_examples=25)
@given(weights, weights, st.integers(0, 10))
def test_it_resumes_on_other_ranks_and_with_other_weights(weights, others, steps):
    whole = job(Mix(SOURCES, weights, length=60), 6, 1, partitions=2)
    expected = flat(global_batches(whole) for _ in range(3))
    first = job(Mix(SOURCES, weights, length=60), 3, 2)
    before = global_batches(first) + global_batches(first, steps)
    state = json.loads(json.dumps(first[1].state_dict()))

    def rest(weights, size, ranks):
        samplers = job(Mix(SOURCES, weights, length=60), size, ranks)
        for sampler in samplers:
            sampler.load_state_dict(state)
        return global_batches(samplers) + global_batches(samplers)

    assert before + rest(weights, 2, 3) == expected
    check_weights(after := rest(others, 5, 1), others)
    check_no_early_repeat(before + after)


def test_a_machine_keeps_to_its_share_but_for_a_few_samples():
    mix = Mix([range(4000), range(3000), range(1000)], [0.5, 0.37, 0.13])
    for rank, sampler in enumerate(job(mix, 64, 4)):
        first, second = set(flat(sampler)), set(flat(sampler))
        assert len(second - first) < 0.07 * len(second), rank


def test_plain_indices_are_mixed_too():
    mix = Mix([range(300), range(1000, 1100)], [3, 1], length=200)
    first = list(mix)
    mix.set_epoch(1)
    assert sum(each >= 1000 for each in first) == 50
    assert sorted(first + list(mix)) == [*range(300), *range(1000, 1100)]


@given(st.integers(0, 40), st.integers(1, 99), st.integers(0, 300), st.integers(0, 999))
def test_the_closed_form(count, divisor, slope, offset):
    expected = sum((slope * n + offset) // divisor for n in range(count))
    assert _floor_sum(count, divisor, slope, offset) == expected


@pytest.mark.parametrize(
    ("datasets", "weights", "message"),
    [
        ([[1], [2]], [1], "1 weights for 2"),
        ([[1]], [-1], "finite number, 0 or more"),
        ([[1]], [float("nan")], "finite number, 0 or more"),
        ([[1]], [0], "at least one"),
        ([[1], []], [1, 1], "Dataset 1 is empty"),
        ([iter([1])], [1], "IndexedShardDataset"),
    ],
)
def test_bad_arguments_are_named(datasets, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Mix(datasets, weights)
