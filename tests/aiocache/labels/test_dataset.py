"""LabelFileDataset: epochs, ratios, bad samples, and what its workers see."""

import collections
import copy
import multiprocessing
import pickle
import random

import numpy as np
import pytest

from aiocache import NotFoundError
from aiocache.datasets import LabelFileDataset, Lookahead
from tests.support import until


def numbers(dataset):
    return [int(item["label"]) for item in dataset]


def test_by_default_the_files_are_read_in_order(numbered):
    dataset = LabelFileDataset(numbered(3, 2), transform=lambda item: item["image"])
    assert list(dataset) == [b"image %d" % n for n in range(5)]
    assert dataset[-1] == dataset[np.int32(4)] == b"image 4"
    with pytest.raises(IndexError, match="5 samples"):
        dataset[5]


def test_each_epoch_takes_its_share_of_each_file(numbered, cache):
    files = numbered(10, 25, 4, 3, 0)
    dataset = LabelFileDataset(files, ratios=[0.25, 0.5, 2.5, 0, 1], cache=cache)
    seen = set()
    for epoch in range(4):
        dataset.set_epoch(epoch)
        taken = numbers(dataset)
        assert len(taken) == len(dataset) == 2 + 12 + 10
        assert taken[:14] == sorted(set(taken[:14]))
        assert taken[1] < 10 <= taken[2] <= taken[13] < 35
        assert sorted(collections.Counter(taken[14:]).values()) == [2, 2, 3, 3]
        seen.add(tuple(taken))
    assert len(seen) == 4


def test_the_order_follows_from_seed_and_epoch_alone(numbered, cache):
    files, states = numbered(20, 20), (random.getstate(), np.random.get_state()[1].tolist())

    def order(seed, *epochs):
        dataset = LabelFileDataset(files, shuffle=True, seed=seed, cache=cache)
        for epoch in epochs:
            dataset.set_epoch(epoch)
        return numbers(dataset)

    assert order(0) == order(0, 5, 0) != sorted(order(0)) == list(range(40))
    assert order(0, 1) not in (order(0), order(1), order(1, 1), order(-1, 1))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratios": [1, 1]}, "2 ratios for 1 label files"),
        ({"ratios": -0.1}, "not a number from 0"),
        ({"ratios": float("nan")}, "not a number from 0"),
        ({"ratios": "0.5"}, "not a number from 0"),
        ({"ratios": 0.01}, "take none of 3 lines"),
        ({"delimiter": ""}, "delimiter="),
        ({"encoding": "klingon"}, "not a known encoding"),
        ({"on_error": "skip"}, "on_error="),
    ],
)
def test_bad_arguments_are_refused(numbered, cache, options, message):
    with pytest.raises(ValueError, match=message):
        LabelFileDataset(numbered(3), cache=cache, **options)


def serve(dataset, pipe):
    while pipe.recv():
        pipe.send(numbers(dataset))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_running_worker_follows_set_epoch(numbered, cache, method, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    dataset = LabelFileDataset(numbered(10, 10), ratios=0.5, shuffle=True, cache=cache)
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    worker = context.Process(target=serve, args=(dataset, theirs), daemon=True)
    worker.start()
    theirs.close()
    orders = set()
    for epochs in ([], [1], [2, 3], [4]):
        for epoch in epochs:
            dataset.set_epoch(epoch)
        ours.send(True)
        assert ours.recv() == numbers(dataset)
        orders.add(tuple(numbers(dataset)))
    ours.send(False)
    worker.join()
    assert (worker.exitcode, len(orders)) == (0, 4)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_keeps_its_epoch_and_goes_its_own_way(numbered, cache, clone):
    dataset = LabelFileDataset(numbered(12), shuffle=True, cache=cache)
    dataset.set_epoch(3)
    other, before = clone(dataset), numbers(dataset)
    dataset.set_epoch(4)
    assert numbers(other) == before != numbers(dataset)
    other.cache.close()


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("ratio", [1.0, 0.5])
def test_reads_are_fetched_ahead_all_epoch_long(numbered, origin, open_cache, ratio, planned):
    cache = open_cache()
    dataset = LabelFileDataset(numbered(300), ratios=ratio, shuffle=True, cache=cache)
    order = list(range(len(dataset)))
    if planned:
        random.Random(0).shuffle(order)
    batches = [order[start : start + 10] for start in range(0, len(order), 10)]
    sampler = Lookahead(batches, dataset, batches=2) if planned else batches
    for epoch in range(2):
        cache.clear()
        origin.log.clear()
        dataset.set_epoch(epoch)
        for step, index in enumerate(index for batch in sampler for index in batch):
            if step >= 10:
                until(lambda index=index: cache.contains(*dataset.urls_for(index)))
            dataset[index]
        assert len(origin.log) == len(dataset)


def test_an_error_names_the_line(write, origin, cache):
    good = origin.add("/a.jpg", b"a")
    text = "path\tlabel\n\n" + f"{good}\tx\n" * 20_000 + f"\n{origin.base}/gone.jpg\ty\n"
    dataset = LabelFileDataset([write(f"{good}\tx\n", "first.txt"), write(text)], cache=cache)
    with pytest.raises(NotFoundError, match=r"gone\.jpg(?s:.*)labels\.txt, line 20004\."):
        dataset[-1]


def test_a_bad_sample_is_substituted_and_counted(numbered, origin, cache):
    dataset = LabelFileDataset(numbered(6), on_error="substitute", cache=cache)
    del origin.objects["/2.jpg"]
    item = dataset[2]
    assert item["label"] != "2"
    assert item["image"] == b"image " + item["label"].encode()
    assert dataset.__getitems__([2]) == [item]
    assert cache.stats().bad_samples == 2


def test_when_every_image_is_missing_the_cause_comes_quickly(write, origin, cache):
    file = write("".join(f"{n}.jpg\tx\n" for n in range(5000)))
    dataset = LabelFileDataset(file, data_dir=origin.base, on_error="substitute", cache=cache)
    with pytest.raises(NotFoundError, match=r"/7\.jpg"):
        dataset[7]
    assert len(origin.log) == cache.stats().bad_samples == 21


def test_an_epoch_that_would_not_fit_in_memory_is_refused(write, cache, monkeypatch):
    monkeypatch.setattr("aiocache.datasets._labels.epochs.usable_memory", lambda: 50_000_000)
    labels = write("a.jpg\tx\n" * 1000)
    with pytest.raises(ValueError, match=r"1,000,000 samples needs 32\.0 MB.*Lower the ratios"):
        LabelFileDataset(labels, ratios=1000, cache=cache)


def test_a_hundred_datasets_fit_through_a_fork_server(write, cache):
    """It passes on 256 descriptors at most, and is Python's default from 3.14."""
    labels = write("a.jpg\tx\nb.jpg\ty\n")
    datasets = [LabelFileDataset(labels, cache=cache) for _ in range(100)]
    worker = multiprocessing.get_context("forkserver").Process(target=len, args=(datasets,))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
