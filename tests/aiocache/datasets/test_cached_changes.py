"""What a user changes while a job reads a `Cached`."""

import argparse
import collections
import dataclasses
import functools
import multiprocessing
import pickle
import sys

import numpy as np
import pandas
import pytest
import torch

from aiocache.datasets import (
    Cached,
    IndexedShardDataset,
    LabelFileDataset,
    TableDataset,
    UrlDataset,
)
from aiocache.datasets._cached import watch
from aiocache.torch import DataLoader
from tests import shards
from tests.support import run_python

SIZE, COUNT = 1, 3000


class Rows:
    def __init__(self, held, read):
        self.held, self.read, self.made = held, read, 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.made += 1
        return int(self.read(self.held))


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


def last(held):
    return held[-1]


def set_last(held, value):
    held[-1] = value


def size(held):
    return held.size


def set_size(held, value):
    held.size = value


def in_closure():
    value = 1

    def change(_, new):
        nonlocal value
        value = new

    return None, lambda _: value, change


WAYS = {
    "list": lambda: ([1], last, set_last),
    "long list": lambda: ([1] * COUNT, last, set_last),
    "long dict": lambda: (dict.fromkeys(range(-COUNT, 0), 1), last, set_last),
    "defaultdict": lambda: (collections.defaultdict(int, {-1: 1}), last, set_last),
    "rows": lambda: (
        [[1] for _ in range(COUNT)],
        lambda rows: rows[-1][-1],
        lambda rows, value: set_last(rows[-1], value),
    ),
    "set": lambda: ({1}, max, set.add),
    "array": lambda: (np.ones(3), last, set_last),
    "long array": lambda: (np.ones(COUNT), last, set_last),
    "object array": lambda: (np.ones(3, object), last, set_last),
    "tensor": lambda: (torch.ones(COUNT), last, set_last),
    "data frame": lambda: (
        pandas.DataFrame({"path": ["a"], "label": [1]}),
        lambda frame: frame["label"].iloc[0],
        lambda frame, value: frame.__setitem__("label", [value]),
    ),
    "shared": lambda: (multiprocessing.Array("i", [1]), last, set_last),
    "namespace": lambda: (argparse.Namespace(size=1), size, set_size),
    "slots": lambda: (Slotted(1), size, set_size),
    "class": lambda: (type("Config", (), {"size": 1}), size, set_size),
    "partial": lambda: (
        functools.partial(dict, size=1),
        lambda make: make()["size"],
        lambda make, value: make.keywords.update(size=value),
    ),
    "closure": in_closure,
    "global": lambda: (None, lambda _: SIZE, lambda _, value: globals().update(SIZE=value)),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("way", WAYS)
def test_a_change_between_epochs_is_seen(cache, monkeypatch, way, workers):
    monkeypatch.setattr(sys.modules[__name__], "SIZE", 1)
    held, read, change = WAYS[way]()
    dataset = Cached(Rows(held, read), 1, cache=cache)
    start = {"multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(dataset, 4, num_workers=workers, collate_fn=list, **start)
    for value in (2, 3):
        assert list(loader) == list(loader) == [[value - 1] * 4]
        change(held, value)
    assert list(loader) == [[3] * 4]
    assert dataset.dataset.made == (0 if workers else 12)


def test_a_persistent_worker_sees_a_change_in_shared_memory(cache):
    labels = torch.ones(COUNT).share_memory_()
    dataset = Cached(Rows(labels, last), 1, cache=cache)
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=True, collate_fn=list)
    assert list(loader) == [[1] * 4]
    labels[-1] = 2
    assert list(loader) == [[2] * 4]


def test_a_value_deep_in_a_transform_is_seen_and_logged(origin, cache, caplog):
    table = [argparse.Namespace(size=1) for _ in range(COUNT)]
    url = origin.add("/a", b"x")
    dataset = Cached(UrlDataset([url], cache=cache, transform=lambda _: table[-1].size), 1)
    assert dataset[0] == 1 and not caplog.records
    table[-1].size = 2
    assert dataset[0] == dataset[0] == 2
    assert ["decoding samples anew" in each.message for each in caplog.records] == [True]


def test_a_change_before_the_first_decode_is_not_blamed_on_it(cache):
    assert Cached(Rows([1] * COUNT, last), 1, cache=cache)[0] == 1
    dataset = Cached(Rows(labels := [1] * COUNT, last), 1, cache=cache)
    assert dataset[0] == 1
    labels[-1] = 2
    assert (dataset[1], dataset[0]) == (2, 2)


class Labels:
    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.labels[index]


@pytest.mark.parametrize("has_time", [True, False])
def test_a_change_within_an_epoch_spoils_no_value(cache, monkeypatch, has_time):
    dataset = Cached(Labels(labels := [1] * COUNT), 1, cache=cache)
    assert dataset[0] == 1
    labels[:20] = [2] * 20
    with monkeypatch.context() as patch:
        patch.setattr(watch._Allowance, "is_left", lambda _: has_time)
        assert [dataset[n] for n in range(1, 20)] == [2] * 19
    assert dataset[0] == 2
    fresh = Cached(Labels([1] * COUNT), 1, cache=cache)
    assert [fresh[n] for n in range(20)] == [1] * 20


class Lazy(Rows):
    def __getitem__(self, index):
        self.held = self.held or argparse.Namespace(size=1)
        return super().__getitem__(index)


def test_what_the_first_read_builds_is_watched(cache):
    dataset = Cached(inner := Lazy(None, size), 1, cache=cache)
    assert (dataset[0], dataset[1], dataset[0], inner.made) == (1, 1, 1, 2)
    inner.held.size = 2
    assert dataset[0] == 2


def test_a_copy_is_watched_too(cache):
    copy = pickle.loads(pickle.dumps(Cached(Rows([1] * COUNT, last), 1, cache=cache)))
    assert copy[0] == 1
    copy.dataset.held[-1] = 2
    assert copy[0] == 2


class Memo:
    def __init__(self, memo, length):
        self.memo, self.length, self.made = memo, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.made += 1
        self.memo[index] = index
        return index


def test_a_memo_that_reads_fill_is_no_change(cache):
    dataset = Cached(Memo({}, COUNT), 1, cache=cache)
    for _ in range(2):
        assert [dataset[n] for n in range(COUNT)] == list(range(COUNT))
    assert dataset.dataset.made == COUNT


def test_datasets_may_share_a_memo_and_still_be_changed(cache):
    memo = {}
    both = [Cached(Memo(memo, length), 1, cache=cache) for length in (20, 30)]
    other = Cached(Rows(held := [1], last), 1, cache=cache)
    assert other[0] == 1
    held[-1] = 2
    for _ in range(2):
        assert all(each[n] == n for n in range(20) for each in both)
    assert [each.dataset.made for each in both] == [20, 20] and other[0] == 2


def test_reads_that_write_to_a_long_list_do_not_make_each_repeat_a_decode(cache):
    dataset = Cached(Memo([None] * COUNT, 100), 1, cache=cache)
    order = [n // 2 for n in range(100)]
    assert [dataset[n] for n in order] == order and dataset.dataset.made == 50


@pytest.mark.parametrize("kind", [UrlDataset, LabelFileDataset, IndexedShardDataset, TableDataset])
def test_what_reading_changes_in_a_subclass_of_ours_is_no_change(origin, cache, caplog, kind):
    class Own(kind):
        pass

    urls = list(origin.add_many(40, 100))
    source = {
        UrlDataset: urls,
        LabelFileDataset: origin.add("/a.txt", "".join(f"{url}\t1\n" for url in urls).encode()),
        IndexedShardDataset: shards.serve(origin, [20, 20])[0],
        TableDataset: origin.add("/a.jsonl", b'{"a": 1}\n' * 40),
    }[kind]
    dataset = Cached(Own(source, cache=cache), 1)
    for workers in (0, 0, 1, 0):
        loader = DataLoader(dataset, 8, shuffle=True, num_workers=workers, collate_fn=list)
        assert sum(map(len, loader)) == 40
    assert not caplog.records


SPAWNED = """
import sys
from aiocache import SyncCache
from aiocache.datasets import Cached
from aiocache.torch import DataLoader
SIZE = 1
class Sizes:
    def __len__(self): return 1
    def __getitem__(self, index): return SIZE
if __name__ == "__main__":
    SIZE = 2
    dataset = Cached(Sizes(), 1, cache=SyncCache(sys.argv[1]))
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context="spawn", collate_fn=list)
    print(*loader, dataset[0])
"""


def test_a_spawned_worker_goes_by_its_own_globals(tmp_path, directory):
    (script := tmp_path / "job.py").write_text(SPAWNED)
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    assert run_python(code, script, directory) == "[1] 2\n"
