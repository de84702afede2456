"""A dataset is made, the origin changes, and another is made."""

import math

import pytest

from aiocache import CacheWarning
from aiocache.datasets import LabelFileDataset, RemoteDataset, UrlDataset
from aiocache.torch import DataLoader
from tests.origin import Reply
from tests.support import KB

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

PAGE = Reply(status=200, body=b'{"error": "try again"}')


def _epoch(loader):
    return sorted(data for batch in loader for data in batch)


def _loader(urls, cache, **options):
    dataset = UrlDataset(list(urls), cache=cache)
    return DataLoader(dataset, 16, shuffle=True, num_workers=2, collate_fn=list, **options)


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.parametrize("shared", [None, 0])
def test_only_a_jobs_first_epoch_asks(origin, open_cache, start, shared):
    objects = origin.add_many(300, KB)
    with open_cache() as first:
        first.get_many(objects)
    objects[origin.add("/o/7", b"new")] = b"new"
    origin.log.clear()
    cache = open_cache(policy="epoch", shared=shared)
    loader = _loader(
        objects, cache, multiprocessing_context=start, persistent_workers=start != "fork"
    )
    assert _epoch(loader) == _epoch(loader) == sorted(objects.values())
    assert sorted(seen.status for seen in origin.log) == [200] + [304] * 299


def test_a_warm_job_runs_with_the_server_stopped(origin, open_cache):
    objects = origin.add_many(300, KB)
    open_cache().get_many(objects)
    origin.close()
    dataset = UrlDataset(list(objects), cache=open_cache())
    with pytest.warns(CacheWarning, match="out of date") as caught:
        assert _epoch(DataLoader(dataset, 16, collate_fn=list)) == sorted(objects.values())
    assert len(caught) == 1


@pytest.mark.parametrize("has_validator", [True, False])
def test_a_new_dataset_on_the_same_handle_sees_new_labels(origin, cache, has_validator):
    origin.always["/train.txt"] = Reply(etag=has_validator)
    origin.add("/a.jpg", b"old")
    assert LabelFileDataset(origin.add("/train.txt", b"a.jpg\tcat\n"), cache=cache)[0]["image"]
    origin.add("/a.jpg", b"new")
    dataset = LabelFileDataset(origin.add("/train.txt", b"a.jpg\tdog\na.jpg\tox\n"), cache=cache)
    assert len(dataset) == 2 and (dataset[0]["label"], dataset[0]["image"]) == ("dog", b"new")


def test_labels_with_no_validator_outlast_their_server(origin, cache):
    url = origin.add("/train.txt", b"a.jpg\tcat\n", Reply(etag=False))
    LabelFileDataset(url, cache=cache)
    origin.close()
    with pytest.warns(CacheWarning, match="out of date"):
        assert len(LabelFileDataset(url, cache=cache)) == 1


def _decode(data):
    if not data.startswith(b"pixels"):
        raise ValueError("not an image")
    return data


class Own(RemoteDataset):
    def __init__(self, url, cache):
        super().__init__(cache=cache)
        self.url = url

    def urls_for(self, index):
        return [self.url]

    def __getitem__(self, index):
        return _decode(self.cache.get(self.url))


@pytest.fixture(params=["urls", "labels", "own"])
def make(request, origin, cache):
    url, labels = f"{origin.base}/a.jpg", origin.add("/train.txt", b"a.jpg\tcat\n")
    return {
        "urls": lambda: UrlDataset([url], cache=cache, transform=_decode),
        "labels": lambda: LabelFileDataset(
            labels, cache=cache, transform=lambda item: _decode(item["image"])
        ),
        "own": lambda: Own(url, cache),
    }[request.param]


@pytest.mark.parametrize("in_a_batch", [False, True])
def test_a_sample_that_fails_is_fetched_once_more(origin, make, in_a_batch):
    origin.add("/a.jpg", b"pixels", PAGE)
    dataset = make()
    assert (dataset.__getitems__([0]) if in_a_batch else [dataset[0]]) == [b"pixels"]


def test_a_bad_sample_is_fetched_once_more_in_each_job(origin, make):
    origin.add("/a.jpg", b"garbage")
    for _ in range(2):
        dataset = make()
        for _ in range(3):
            with pytest.raises(ValueError, match="not an image"):
                dataset[0]
    assert [seen.status for seen in origin.requests("/a.jpg")] == [200, 200, 304, 200]


def test_a_sample_that_another_reader_has_mended_meanwhile_is_read_again(origin, cache):
    url, other = origin.add("/a.jpg", b"pixels", PAGE), []

    def decode(data):
        if not other:
            other.append(None)
            assert dataset[0] == b"pixels"
        return _decode(data)

    dataset = UrlDataset([url], cache=cache, transform=decode)
    assert dataset[0] == b"pixels"


@pytest.mark.parametrize("faults", [[], [Reply(cut=3)]])
def test_a_second_fetch_that_fails_leaves_the_copy_and_the_error(origin, make, cache, faults):
    url = origin.add("/a.jpg", b"garbage", Reply(), *faults, Reply(status=403))
    with pytest.raises(ValueError, match="not an image"):
        make()[0]
    assert cache.contains(url)


def test_a_batch_from_the_disk_is_promoted_and_counted(origin, open_cache):
    objects = origin.add_many(64, 100 * KB)
    with open_cache() as first:
        first.get_many(objects)
    cache = open_cache(revalidate_after=math.inf)
    dataset = UrlDataset(list(objects), cache=cache)
    for _ in range(2):
        assert dataset.__getitems__(range(64)) == list(objects.values())
    assert (cache.stats().disk.hits, cache.stats().shared.hits) == (64, 64)
