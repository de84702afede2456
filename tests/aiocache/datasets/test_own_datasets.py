"""Subclasses of RemoteDataset, as people write them."""

import concurrent.futures
import dataclasses
import os
import pickle
import threading
from typing import Generic, TypeVar

import pytest
from torch.utils.data import DataLoader, Dataset

from aiocache import CacheWarning, NotFoundError
from aiocache.datasets import Lookahead, RemoteDataset, UrlDataset
from tests.origin import Reply
from tests.support import in_forks

T = TypeVar("T")


class Reads:
    def __len__(self):
        return len(self.urls)

    def __getitem__(self, index):
        return self.cache.get(self.urls[index])


class Remote(RemoteDataset):
    def urls_for(self, index):
        return [self.urls[index]]


class OursFirst(Remote, Reads, Dataset[T], Generic[T]):
    pass


class OursLast(Reads, Dataset[bytes], Remote):
    pass


@pytest.mark.parametrize("kind", [OursFirst, OursLast])
def test_any_order_of_bases_will_do_and_init_need_not_be_called(origin, kind):
    objects = origin.add_many(8, 10)
    origin.always["*"] = Reply(wait=threading.Barrier(8))
    dataset = kind()
    dataset.urls, dataset._cache = list(objects), {"the user's": "own"}
    with dataset.cache:
        read = [dataset[n] for batch in Lookahead([range(8)], dataset) for n in batch]
    assert read == list(objects.values())


def test_a_diamond_keeps_pythons_order_of_methods(origin, cache):
    class Named(UrlDataset):
        name = "only an attribute"

    class Upper(UrlDataset):
        def __getitem__(self, index):
            return super().__getitem__(index).upper()

    class Both(Named, Upper):
        pass

    assert Both([origin.add("/a", b"a")], cache=cache)[0] == b"A"


def test_getitem_may_take_more_arguments(origin, cache):
    class Repeating(UrlDataset):
        def __getitem__(self, at, times=1):
            return super().__getitem__(at) * times

    dataset = Repeating([origin.add("/a", b"a")], cache=cache)
    assert dataset.__getitem__(0, 2) == dataset.__getitem__(at=0, times=2) == b"aa"


def test_what_a_class_refers_to_can_be_pickled_with_it():
    """cloudpickle sends a script's classes by value, with the globals that their methods use."""
    wrapper = UrlDataset.__getitem__
    used = [
        value for name, value in wrapper.__globals__.items() if name in wrapper.__code__.co_names
    ]
    assert pickle.loads(pickle.dumps(used)) == used != []


def test_a_frozen_dataclass(origin):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Reads, Remote):
        urls: tuple

    dataset = Frozen((origin.add("/a", b"a"),))
    with dataset.cache:
        assert list(DataLoader(dataset, batch_sampler=Lookahead([[0]], dataset))) == [[b"a"]]


def test_a_slip_in_urls_for_is_not_silent(origin, cache):
    class Slip(UrlDataset):
        def urls_for(self, index):
            return [self.misspelt[index]]

    with pytest.warns(CacheWarning, match="Slip.urls_for.*misspelt"):
        assert Slip([origin.add("/a", b"a")], cache=cache).__getitems__([0]) == [b"a"]


class Scripted(UrlDataset):
    """Its item is whatever `script` returns, in the middle of a batch."""

    def __getitem__(self, index):
        return self.script()


def in_batch(cache, urls, script):
    dataset = Scripted(urls, cache=cache)
    dataset.script = script
    return dataset.__getitems__(range(len(urls)))[0]


@pytest.mark.parametrize("forget", ["invalidate", "clear"])
def test_a_batch_never_gives_what_another_process_has_invalidated(origin, cache, forget):
    url = origin.add("/a", b"old")

    def script():
        origin.add("/a", b"new")
        in_forks(1, lambda _: cache.clear() if forget == "clear" else cache.invalidate(url))
        return cache.get(url)

    assert in_batch(cache, [url], script) == b"new"


def test_a_retry_within_a_batch_asks_the_source_again(origin, cache):
    url = origin.add("/a", b"a", Reply(status=404))

    def script():
        with pytest.raises(NotFoundError):
            cache.get(url)
        assert len(origin.log) == 1
        return cache.get(url)

    assert in_batch(cache, [url], script) == b"a"


def test_a_child_forked_during_a_batch_does_not_inherit_it(origin, cache):
    url = origin.add("/a", b"a", Reply(status=404))
    [(data, pid)] = in_batch(
        cache, [url], lambda: in_forks(1, lambda _: (cache.get(url), os.getpid()))
    )
    assert (data, pid != os.getpid()) == (b"a", True)


def test_batches_that_overlap_keep_their_own_results(origin, open_cache):
    cache = open_cache(memory=0, shared=0, disk=0)
    first, second, third = (origin.add(f"/{n}", b"%d" % n) for n in range(3))

    def script():
        with concurrent.futures.ThreadPoolExecutor() as pool:
            beside = pool.submit(in_batch, cache, [second], lambda: cache.get(second)).result()
            within = in_batch(cache, [third], lambda: cache.get(third))
            return pool.submit(cache.get, first).result(), beside, within

    assert in_batch(cache, [first], script) == (b"0", b"1", b"2")
    assert len(origin.log) == 3
