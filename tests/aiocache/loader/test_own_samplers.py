"""A sampler that the user gives to our loader, to `Lookahead`, and to torchdata's loader."""

import json
import random

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as stateful

from aiocache.datasets import ElasticSampler, Lookahead
from aiocache.torch import DataLoader
from tests.aiocache.datasets.samples import hold_until_asked_for
from tests.aiocache.loader.parts import batches, numbers, samples

SAMPLERS = {
    "global": lambda: data.RandomSampler(range(40)),
    "seeded": lambda: data.WeightedRandomSampler(
        [1, 2] * 20, 40, generator=torch.manual_seed(1).clone_state()
    ),
    "distributed": lambda: data.DistributedSampler(range(40), 2, 1),
    "stateful": lambda: stateful.StatefulDistributedSampler(range(40), 2, 1),
}


def test_the_order_is_kept_and_fetched_ahead(origin, cache):
    dataset, order = numbers(origin, 48, cache), random.Random(0).sample(range(48), 48)
    enough = hold_until_asked_for(origin, 48)
    assert samples(DataLoader(dataset, 4, sampler=order, num_workers=2)) == order
    assert enough.is_set()
    assert batches(DataLoader(dataset, batch_sampler=[[3], [1, 2]])) == [[3], [1, 2]]
    assert list(DataLoader(dataset, None, sampler=order)) == order
    orders = []
    for kind in (DataLoader, data.DataLoader):
        torch.manual_seed(0)
        orders.append(samples(kind(dataset, 4, sampler=data.RandomSampler(dataset))))
    assert orders[0] == orders[1]


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_and_reads_nothing_that_came_before(origin, cache, name, workers):
    dataset = numbers(origin, 40, cache)

    def make():
        return DataLoader(dataset, 4, sampler=SAMPLERS[name](), num_workers=workers)

    loader = make()
    first, passing = batches(loader), iter(loader)
    before = batches(passing, 2)
    state, rest = json.loads(json.dumps(loader.state_dict())), batches(passing)
    finished, following = loader.state_dict(), batches(loader)
    assert first != before + rest != following
    cache.clear()
    origin.log.clear()
    (resumed := make()).load_state_dict(state)
    assert batches(resumed) == rest
    assert {int(seen.path[3:]) for seen in origin.log} == {n for batch in rest for n in batch}
    again = make()
    again.load_state_dict(finished)
    for each in (batches(resumed), batches(again)):
        assert each == following or (name == "global" and len(each) == len(following))


def test_an_order_that_cannot_be_repeated_is_not_resumed():
    class Anyhow:
        def __iter__(self):
            return iter(random.sample(range(1000), 1000))

    loader = DataLoader(range(1000), 2, sampler=Anyhow())
    batches(loader, 5)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="does not give the order"):
        next(iter(loader))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("count", [12, 80])
@pytest.mark.parametrize("kind", ["torch", "elastic", "elastic alone"])
def test_lookahead_advances_the_epoch_but_not_for_a_peek(origin, cache, workers, count, kind):
    def make():
        if kind == "torch":
            return data.BatchSampler(data.DistributedSampler(range(count), 1, 0), 4, False)
        return ElasticSampler(count, 4)

    dataset, expected = numbers(origin, count, cache), make()
    sampler = make() if kind == "elastic alone" else Lookahead(make(), dataset)
    loader = data.DataLoader(dataset, batch_sampler=sampler, num_workers=workers)
    for epoch, steps in enumerate([None, 2, None]):
        next(iter(loader))
        expected.sampler.set_epoch(epoch)
        assert batches(loader, steps) == list(expected)[:steps]


def test_a_sampler_that_is_given_epochs_is_left_alone(origin, cache):
    dataset, sampler = numbers(origin, 20, cache), data.DistributedSampler(range(20), 1, 0)
    lookahead = Lookahead(data.BatchSampler(sampler, 4, False), dataset)
    first = list(lookahead)
    sampler.set_epoch(0)
    assert list(lookahead) == list(lookahead) == first


@pytest.mark.parametrize("workers", [0, 3])
def test_elastic_sampler_knows_what_torchs_loader_has_delivered(origin, cache, workers):
    dataset = numbers(origin, 40, cache)
    sampler = Lookahead(ElasticSampler(dataset, 4), dataset)
    loader = data.DataLoader(dataset, batch_sampler=sampler, num_workers=workers)
    assert [sampler.state_dict()["position"] for _ in loader] == list(range(4, 41, 4))


BATCH_SAMPLERS = {
    "in the iterator": lambda: stateful.BatchSampler(stateful.RandomSampler(range(40)), 4, False),
    "no state": lambda: data.BatchSampler(data.DistributedSampler(range(40), 1, 0), 4, False),
    "elastic": lambda: ElasticSampler(40, 4),
}


@pytest.mark.parametrize("name", [*BATCH_SAMPLERS, "elastic alone"])
@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_resumes_it(origin, cache, name, workers):
    dataset = numbers(origin, 40, cache)

    def make(state=None):
        torch.manual_seed(0)
        sampler = BATCH_SAMPLERS[name.removesuffix(" alone")]()
        sampler = sampler if name.endswith("alone") else Lookahead(sampler, dataset)
        loader = StatefulDataLoader(dataset, batch_sampler=sampler, num_workers=workers)
        return loader.load_state_dict(state) or loader if state else loader

    loader = make()
    batches(loader)
    second, states = zip(*((b.tolist(), loader.state_dict()) for b in loader), strict=True)
    finished, third = loader.state_dict(), batches(loader)
    for step in (1, 7, 10):
        assert batches(resumed := make(states[step - 1])) == list(second[step:])
    assert batches(resumed) == batches(make(finished)) == third
    batches(resumed := make(states[2]), 2)
    assert batches(make(resumed.state_dict())) == list(second[5:])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_that_torchdata_saved_with_1_0_0(origin, cache, workers):
    """Then, as without `Lookahead`, it had only the count of batches."""
    dataset, order = numbers(origin, 20, cache), [[n, n + 10] for n in range(10)]
    old = StatefulDataLoader(dataset, batch_sampler=order, num_workers=workers)
    batches(old, 3)
    new = StatefulDataLoader(dataset, batch_sampler=Lookahead(order, dataset), num_workers=workers)
    new.load_state_dict(old.state_dict())
    assert [batches(new), batches(new)] == [order[3:], order]


def test_a_samplers_state_is_seen_without_getattr(origin, cache):
    """That is how `isinstance` looks for a protocol's methods from Python 3.12."""
    dataset = numbers(origin, 4, cache)
    assert "state_dict" in vars(Lookahead(ElasticSampler(4, 2), dataset))
    assert not hasattr(Lookahead([[0]], dataset), "state_dict")


@pytest.mark.parametrize("name", SAMPLERS)
def test_setting_each_epoch_gives_each_its_own_order(name):
    loader, orders = DataLoader(list(range(40)), 4, sampler=SAMPLERS[name]()), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        state = loader.state_dict()
        orders.append(tuple(torch.cat(list(loader)).tolist()))
    assert len(set(orders)) == 3
    resumed = DataLoader(list(range(40)), 4, sampler=SAMPLERS[name]())
    resumed.load_state_dict(state)
    assert tuple(torch.cat(list(resumed)).tolist()) not in orders[:2]
