import collections
import itertools
import pickle
import random

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    random_split,
)

from aiocache import CacheWarning
from aiocache.datasets import Lookahead, RemoteDataset, UrlDataset
from aiocache.datasets._lookahead.sequential import Guesser
from aiocache.stores.ipc.control_block import Count
from tests.aiocache.datasets.samples import Pairs, as_list, hold_until_asked_for, shuffled

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def wrapped(kind, urls, cache):
    def plain(some):
        return UrlDataset(some, cache=cache)

    if kind == "subset":
        return Subset(plain(urls[::-1]), range(len(urls) - 1, -1, -1))
    if kind == "concat":
        return ConcatDataset([plain(urls[:10]), Subset(plain(urls), range(10, len(urls)))])
    return plain(urls)


@pytest.mark.parametrize(
    ("kind", "workers", "start"),
    [
        *itertools.product(["plain", "subset", "concat"], [0, 3], ["fork"]),
        ("concat", 2, "spawn"),
    ],
)
def test_workers_start_on_the_batches_ahead(origin, cache, kind, workers, start):
    objects = origin.add_many(96, 10)
    data, batches = list(objects.values()), shuffled(96)
    dataset = wrapped(kind, list(objects), cache)
    enough = hold_until_asked_for(origin, 96 if workers else 64)
    loader = DataLoader(
        dataset,
        batch_sampler=Lookahead(batches, dataset),
        num_workers=workers,
        collate_fn=as_list,
        multiprocessing_context=start if workers else None,
    )
    assert list(loader) == [[data[n] for n in batch] for batch in batches]
    assert enough.is_set()
    assert len(origin.log) == 96
    own_requests = cache._handle.tiers.counts[Count.requests]
    assert own_requests == (0 if workers else 96)


def test_each_worker_hints_its_own_batches_only(origin, cache, tmp_path):
    class Telling(UrlDataset):
        def _hint(self, indices):
            worker = torch.utils.data.get_worker_info().id
            with open(tmp_path / f"hints-{worker}", "a") as file:
                print(*indices, file=file)
            super()._hint(indices)

    dataset, batches = Telling(origin.add_many(120, 10), cache=cache), shuffled(120)
    lookahead = Lookahead(batches, dataset, batches=6)
    assert len(list(DataLoader(dataset, batch_sampler=lookahead, num_workers=3))) == 30
    for worker in range(3):
        hinted = [int(n) for n in (tmp_path / f"hints-{worker}").read_text().split()]
        assert hinted == [n for batch in batches[worker::3] for n in batch]


def test_look_ahead_reaches_persistent_workers_in_every_epoch(origin, cache):
    dataset = Pairs(origin.base, 24, cache)
    origin.add_many(48, 10)
    sampler = BatchSampler(RandomSampler(dataset), 4, drop_last=False)
    loader = DataLoader(
        dataset, batch_sampler=Lookahead(sampler, dataset), num_workers=2, persistent_workers=True
    )
    for _ in range(3):
        cache.clear()
        enough = hold_until_asked_for(origin, 48)
        assert sum(map(len, loader)) == 24
        assert enough.is_set()
        assert len(origin.log) == 48


def test_only_what_the_sampler_will_ask_for_is_fetched(origin, cache):
    whole = UrlDataset(origin.add_many(100, 10), cache=cache)
    train, validation = random_split(whole, [60, 40], torch.Generator().manual_seed(0))
    weighted = BatchSampler(WeightedRandomSampler([1] * 5 + [0] * 55, 200), 4, drop_last=False)
    Lookahead(shuffled(40), validation)
    loader = DataLoader(train, batch_sampler=Lookahead(weighted, train), num_workers=2)
    assert sum(map(len, loader)) == 200
    assert sorted(seen.path for seen in origin.log) == sorted(f"/o/{n}" for n in train.indices[:5])


def test_look_ahead_stays_within_its_number_of_batches(origin, cache):
    dataset, batches = UrlDataset(origin.add_many(100, 10), cache=cache), shuffled(100)
    next(iter(DataLoader(dataset, batch_sampler=Lookahead(batches, dataset, batches=2))))
    origin.wait_for(lambda: len(origin.log) >= 12)
    cache.close()
    assert {seen.path for seen in origin.log} == {f"/o/{n}" for b in batches[:3] for n in b}


def test_a_cache_smaller_than_the_look_ahead_causes_no_second_download(origin, open_cache):
    cache = open_cache(memory="2MB", shared="1MB", disk=0, policy="epoch")
    dataset = UrlDataset(origin.add_many(400, 50_000), cache=cache, transform=len)
    loader = DataLoader(dataset, batch_sampler=Lookahead(shuffled(400), dataset), num_workers=2)
    assert sum(int(batch.sum()) for batch in loader) == 400 * 50_000
    assert len(origin.log) == 400


def test_tuple_indices(origin, cache):
    class Scaled(RemoteDataset):
        def urls_for(self, index):
            return [f"{origin.base}/o/{index[1]}"]

        def __getitem__(self, index):
            return len(self.cache.get(self.urls_for(index)[0])) * index[0]

    origin.add_many(12, 10)
    dataset, enough = Scaled(cache=cache), hold_until_asked_for(origin, 12)
    batches = [[(2, n, None) for n in batch] for batch in shuffled(12)]
    assert [[dataset[i] for i in batch] for batch in Lookahead(batches, dataset)] == [[20] * 4] * 3
    assert enough.is_set()


def test_it_is_the_sampler_in_all_else(cache):
    dataset = UrlDataset(map(str, range(20)), cache=cache)
    inner = BatchSampler(DistributedSampler(dataset, 2, 1), 3, drop_last=False)
    lookahead = Lookahead(inner, dataset)
    first = list(lookahead)
    assert first == list(inner)
    assert all(type(batch) is list for batch in first)
    assert (len(lookahead), lookahead.batch_size, lookahead.sampler) == (4, 3, inner.sampler)
    lookahead.set_epoch(5)
    assert list(lookahead) == list(inner) != first
    lookahead.batch_size = 5
    twin = pickle.loads(pickle.dumps(lookahead))
    assert list(twin) == list(inner)
    assert len(inner) == 2
    with pytest.raises(AttributeError):
        lookahead.nothing  # noqa: B018


def test_a_seeded_run_has_the_same_order_with_it_as_without(cache):
    dataset = UrlDataset(map(str, range(50)), cache=cache)
    sampler = BatchSampler(RandomSampler(dataset), 4, drop_last=False)
    orders = []
    for batches in (sampler, Lookahead(sampler, dataset)):
        torch.manual_seed(1)
        orders.append(list(DataLoader(range(50), batch_sampler=batches, collate_fn=list)))
    assert orders[0] == orders[1]


def test_a_stateful_sampler_reports_where_the_loader_is(cache):
    class Counting:
        done = 0

        def __iter__(self):
            batch = []
            while self.done < 10:
                batch[:] = [self.done]
                self.done += 1
                yield batch
            raise OSError("the sampler broke")

        def state_dict(self):
            return {"done": self.done}

    lookahead = Lookahead(Counting(), UrlDataset(map(str, range(10)), cache=cache))
    batches = iter(lookahead)
    assert list(itertools.islice(batches, 3)) == [[0], [1], [2]]
    assert lookahead.state_dict() == {"done": 3}
    assert len(list(itertools.islice(batches, 7))) == 7
    with pytest.raises(OSError, match="broke"):
        next(batches)


def test_misuse_is_named(cache):
    with pytest.warns(CacheWarning, match="no aiocache dataset"):
        assert list(Lookahead([[0, 1]], Subset([5, 6], [0, 1]))) == [[0, 1]]
    dataset = UrlDataset(["a"], cache=cache)
    with pytest.raises(TypeError, match="BatchSampler"):
        list(Lookahead(range(1), dataset))
    with pytest.raises(ValueError, match="batches=-1"):
        Lookahead([], dataset, batches=-1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sequential_loader_needs_no_set_up(origin, cache, workers):
    objects = origin.add_many(200, 10)
    loader = DataLoader(
        UrlDataset(objects, cache=cache), batch_size=8, num_workers=workers, collate_fn=as_list
    )
    enough = hold_until_asked_for(origin, 40)
    assert [data for batch in loader for data in batch] == list(objects.values())
    assert enough.is_set()
    assert collections.Counter(seen.path for seen in origin.log).most_common(1)[0][1] == 1


def guessed_in_time(order):
    """The share of `order` that was guessed before it came, and the guesses that never came."""
    guesser, guessed, early = Guesser(), set(), 0
    for index in order:
        early += index in guessed
        guesser.saw(index)
        if guesser.is_due(64):
            guessed.update(guesser.guess(64, 20_000))
    return early / len(order), len(guessed - set(order))


@pytest.mark.parametrize(
    ("batch", "workers", "ranks"), [*itertools.product([1, 2, 3, 8, 32], [1, 4], [1, 3])]
)
def test_guesses_follow_any_worker_of_any_rank(batch, workers, ranks):
    own = range(ranks - 1, 20_000, ranks)
    starts = range((workers - 1) * batch, len(own), batch * workers)
    share, wasted = guessed_in_time([n for start in starts for n in own[start : start + batch]])
    assert share > 0.95
    assert wasted <= 64


def test_nothing_is_guessed_from_a_shuffled_order():
    assert guessed_in_time(random.Random(0).sample(range(20_000), 10_000)) == (0, 0)
