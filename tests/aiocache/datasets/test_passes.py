"""Look-ahead over a job's life: many loaders, abandoned passes, copies and ranks."""

import collections
import copy
import itertools
import multiprocessing
import os
import pickle
import random

import pytest
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from aiocache.datasets import Lookahead, UrlDataset
from aiocache.datasets._lookahead.plan import Follower, Plan
from tests.aiocache.datasets.samples import as_list, hold_until_asked_for, shuffled
from tests.support import in_forks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Telling(UrlDataset):
    """Notes its hints, and fetches nothing."""

    def __init__(self, count, cache):
        super().__init__(map(str, range(count)), cache=cache)
        self.hinted = []

    def _hint(self, indices):
        self.hinted += indices

    def __getitem__(self, index):
        return index


def read(dataset, batches):
    return [[dataset[index] for index in batch] for batch in batches]


def test_a_new_validation_loader_each_epoch_leaves_training_its_look_ahead(cache):
    dataset, batches = Telling(40, cache), shuffled(40)
    training = Lookahead(batches, dataset)
    others = [Lookahead([[0]], dataset) for _ in range(20)]
    assert read(dataset, training) == batches
    assert dataset.hinted == [*itertools.chain(*batches)]
    assert len(dataset._subscriptions) < len(others)


def test_an_abandoned_pass_is_not_followed_by_another_loader(cache):
    dataset, batches = Telling(40, cache), shuffled(40)
    lookahead = Lookahead(batches, dataset)
    next(iter(lookahead))
    dataset[batches[1][0]]
    assert dataset.hinted == []


def test_dropping_an_old_iterator_does_not_end_the_new_pass(cache):
    dataset, batches = Telling(40, cache), shuffled(40)
    lookahead = Lookahead(batches, dataset)
    next(old := iter(lookahead))
    first = next(new := iter(lookahead))
    old.close()
    assert read(dataset, itertools.chain([first], new)) == batches
    assert dataset.hinted == [*itertools.chain(*batches)]


def test_workers_that_take_batches_out_of_turn_do_not_hint_the_same_ones():
    """As with `in_order=False`."""
    plan, hinted, choose = Plan(), collections.Counter(), random.Random(0).choice
    plan.begin()
    for number in range(200):
        plan.publish([(0, number)])
    followers = [Follower(plan, hinted.update, lambda _: 20) for _ in range(4)]
    for follower in followers:
        follower._stride = 4
    for number in range(200):
        choose(followers).reached((0, number), whole_batch=True)
    assert len(hinted) == 200
    assert max(hinted.values()) <= 2  # Ahead by one worker, and by the one that is given it.


def test_workers_that_begin_at_once_in_one_turn_hint_the_other_too():
    plan, hinted = Plan(), set()
    plan.begin()
    for number in range(20):
        plan.publish([(0, number)])
    other = Follower(plan, hinted.update, lambda _: 20)

    def room(_):
        other.reached((0, 2), whole_batch=True)
        return 20

    slow = Follower(plan, hinted.update, room)
    slow._stride = other._stride = 2
    slow.reached((0, 0), whole_batch=True)
    assert hinted == {(0, number) for number in range(20)}


def test_ranks_forked_after_it_was_made_keep_their_own_orders(cache):
    dataset = Telling(80, cache)
    sampler = DistributedSampler(dataset, 2, 0)
    lookahead = Lookahead(BatchSampler(sampler, 4, drop_last=False), dataset)
    both_began = multiprocessing.get_context("fork").Barrier(2)

    def train(rank):
        sampler.rank = rank
        first = next(batches := iter(lookahead))
        both_began.wait(30)
        read(dataset, itertools.chain([first], batches))
        return dataset.hinted == list(sampler)

    assert in_forks(2, train) == [True, True]


@pytest.mark.parametrize(("size", "in_order"), [(1, True), (4, False)])
def test_repeats_and_a_half_cached_set(origin, cache, size, in_order):
    objects = origin.add_many(48, 10)
    dataset = UrlDataset(objects, cache=cache)
    cache.prefetch(list(objects)[:24])
    order = [*range(24), *(24 + n for [n] in shuffled(24, 1) for _ in range(3))]
    loader = DataLoader(
        dataset,
        batch_sampler=Lookahead(BatchSampler(order, size, drop_last=False), dataset),
        num_workers=2,
        collate_fn=as_list,
        in_order=in_order,
    )
    enough = hold_until_asked_for(origin, 24)
    assert sorted(itertools.chain(*loader)) == sorted([*objects.values()][n] for n in order)
    assert enough.is_set()
    assert len(origin.log) == 24


def test_persistent_workers_look_ahead_again_after_a_break(origin, cache):
    first, second = origin.add_many(48, 10), origin.add_many(48, 10, "/second")
    dataset, batches = UrlDataset([*first, *second], cache=cache), shuffled(48)
    loader = DataLoader(
        dataset,
        batch_sampler=Lookahead(batches, dataset),
        num_workers=2,
        persistent_workers=True,
        multiprocessing_context="forkserver",
        collate_fn=as_list,
    )
    next(iter(loader))
    origin.wait_for(lambda: len(origin.log) == 48)
    batches[:] = [[48 + index for index in batch] for batch in batches]
    enough = hold_until_asked_for(origin, 48)
    assert sorted(itertools.chain(*loader)) == sorted(second.values())
    assert enough.is_set()
    assert len(origin.log) == 48


class Counting:
    done = epoch = 0

    def __iter__(self):
        while self.done < 10:
            self.done += 1
            yield [self.done - 1]

    def set_epoch(self, epoch):
        self.done, self.epoch = 0, epoch

    def state_dict(self):
        return {"done": self.done, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_saved_state_is_never_that_of_the_batches_ahead(cache):
    lookahead = Lookahead(Counting(), Telling(10, cache))
    save = lookahead.state_dict
    next(batches := iter(lookahead))
    assert hasattr(lookahead, "load_state_dict")  # As a checkpointer asks first.
    assert save() == lookahead.state_dict() == {"done": 1, "epoch": 0}
    batches.close()
    lookahead.set_epoch(1)
    assert save() == {"done": 0, "epoch": 1}
    next(iter(lookahead))
    lookahead.load_state_dict({"done": 7})
    assert save() == {"done": 7, "epoch": 1}


def test_a_dataset_that_holds_its_lookahead_can_be_copied(cache, tmp_path):
    dataset, batches = Telling(40, cache), shuffled(40)
    dataset.batches = Lookahead(batches, dataset)
    before = len(os.listdir("/proc/self/fd"))
    twins = [copy.deepcopy(dataset), *(pickle.loads(pickle.dumps(dataset)) for _ in range(20))]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert not (tmp_path / "default-cache").exists()
    for twin in twins[:2]:
        with twin.cache:
            assert read(twin, twin.batches) == batches
        assert twin.hinted == [*itertools.chain(*batches)]


def test_the_full_look_ahead_waits_for_the_second_batch():
    plan, hinted = Plan(), []
    plan.begin()
    for first in range(0, 640, 32):
        plan.publish([(0, index) for index in range(first, first + 32)])
    follower = Follower(plan, hinted.extend, lambda number: 1000)
    follower.reached((0, 0), whole_batch=True)
    assert hinted == [(0, index) for index in range(64)]
    follower.reached((0, 32), whole_batch=True)
    assert hinted == [(0, index) for index in range(640)]


def test_two_workers_that_begin_in_the_same_turn_leave_no_batch_out():
    plan, hinted = Plan(), []
    plan.begin()
    for index in range(12):
        plan.publish([(0, index)])
    for first in (2, 0):
        follower = Follower(plan, hinted.extend, lambda number: 1000)
        follower._stride = 2
        follower.reached((0, first), whole_batch=True)
    assert {index for _, index in hinted} == set(range(12))
