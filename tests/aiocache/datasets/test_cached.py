"""`Cached`: what it keeps, and when it makes a sample anew."""

import collections
import contextlib
import enum
import functools
import multiprocessing
import os
import sqlite3
import struct
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from aiocache import CacheWarning, FormatError, NotFoundError
from aiocache.datasets import (
    Cached,
    IndexedShardDataset,
    LabelFileDataset,
    Mix,
    RemoteDataset,
    UrlDataset,
)
from aiocache.torch import DataLoader
from tests import shards
from tests.origin import Reply
from tests.stores.helpers import tiers_of
from tests.support import KB, MB, in_forks, run_python

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

Pair = collections.namedtuple("Pair", "left right")


def note():
    with open(os.environ["DECODES"], "ab") as file:
        file.write(b".")


@pytest.fixture(autouse=True)
def decodes(tmp_path, monkeypatch):
    """How many samples any process has decoded since the last call."""
    (path := tmp_path / "decodes").touch()
    monkeypatch.setenv("DECODES", str(path))

    def count():
        found = path.stat().st_size
        path.write_bytes(b"")
        return found

    return count


def decode(data):
    note()
    return np.frombuffer(data, np.uint8)


def epoch(loader):
    return sorted(item.tobytes() for batch in loader for item in batch)


def loader_of(dataset, **options):
    return DataLoader(dataset, 8, shuffle=True, num_workers=2, collate_fn=list, **options)


def statuses(origin):
    seen, origin.log[:] = collections.Counter(each.status for each in origin.log), []
    return seen


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_epochs_and_jobs_decode_once(origin, open_cache, decodes, start):
    objects = origin.add_many(100, KB)
    for job in range(2):
        dataset = Cached(UrlDataset(objects, cache=open_cache(), transform=decode), 1)
        options = {"multiprocessing_context": start, "persistent_workers": start == "spawn"}
        loader = loader_of(dataset, **options if job else {})
        assert epoch(loader) == epoch(loader) == sorted(objects.values())
        assert (decodes(), statuses(origin)) == ((0, {304: 100}) if job else (100, {200: 100}))


def test_jobs_at_work_together_decode_once(origin, open_cache, decodes):
    objects, _ = origin.add_many(60, KB), open_cache()

    def job(_):
        with open_cache() as cache:
            dataset = Cached(UrlDataset(objects, cache=cache, transform=decode), "v")
            return [dataset[n].tobytes() for n in range(60)]

    assert in_forks(3, job) == [list(objects.values())] * 3
    assert decodes() == 60


@pytest.mark.parametrize("has_validator", [True, False])
def test_a_decoded_value_needs_no_raw_bytes(origin, open_cache, decodes, has_validator):
    origin.always["*"] = Reply(etag=has_validator)
    objects, cache = origin.add_many(40, KB), open_cache(memory=0)
    epoch(loader_of(Cached(UrlDataset(objects, cache=cache, transform=decode), 1)))
    for url in objects:
        tiers_of(cache).forget(cache._handle.keys.of_url(url))  # As an eviction would.
    decodes(), statuses(origin)
    loader = loader_of(Cached(UrlDataset(objects, cache=cache, transform=decode), 1))
    assert epoch(loader) == epoch(loader) == sorted(objects.values())
    assert (decodes(), statuses(origin)) == (0, {304: 40} if has_validator else {})


@pytest.mark.parametrize("is_evicted", [False, True])
def test_a_changed_object_is_decoded_anew(origin, cache, decodes, is_evicted):
    urls = [origin.add("/a", b"old"), origin.add("/b", b"same")]
    Cached(UrlDataset(urls, cache=cache, transform=decode), 1).__getitems__([0, 1])
    if is_evicted:
        tiers_of(cache).forget(cache._handle.keys.of_url(urls[0]))
    origin.add("/a", b"new")
    dataset = Cached(UrlDataset(urls[::-1], cache=cache, transform=decode), 1)
    assert [item.tobytes() for item in dataset] == [b"same", b"new"]
    assert decodes() == 3


def test_a_changed_local_file_or_label_is_decoded_anew(tmp_path, cache, decodes):
    def finish(item):
        return decode(item["image"]).tobytes(), item["label"]

    def read():
        labels = LabelFileDataset(tmp_path / "l", data_dir=tmp_path, cache=cache, transform=finish)
        return Cached(labels, 1)[0], decodes()

    (tmp_path / "a").write_bytes(b"old")
    (tmp_path / "l").write_text("a\tcat\n")
    assert [read(), read()] == [((b"old", "cat"), 1), ((b"old", "cat"), 0)]
    (tmp_path / "l").write_text("a\tdog\n")
    assert read() == ((b"old", "dog"), 1)
    (tmp_path / "a").write_bytes(b"newer")
    assert read() == ((b"newer", "dog"), 1)


def _text(sample):
    note()
    return sample["txt"]


def test_samples_of_shards_follow_their_shard(origin, cache, decodes):
    for text, expected in ((b"old", 3), (b"old", 0), (b"new", 3)):
        url = origin.add(
            "/s.tar", shards.tar_of([(f"{n}.txt", text + b"%d" % n) for n in range(3)])
        )
        dataset = Cached(IndexedShardDataset(url, cache=cache, transform=_text), 1)
        assert dataset.__getitems__([2, 0, 1]) == [text + b"2", text + b"0", text + b"1"]
        assert decodes() == expected


class Files:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            return decode(file.read()).tobytes()


def test_a_dataset_that_is_not_ours_follows_the_files_that_it_names(tmp_path, cache, decodes):
    (path := tmp_path / "a").write_bytes(b"old")
    assert [Cached(Files([path]), 1, cache=cache)[0] for _ in range(2)] == [b"old"] * 2
    path.write_bytes(b"newer")
    assert Cached(Files([path]), 1, cache=cache)[0] == b"newer" and decodes() == 2


class Labelled(RemoteDataset):
    def __init__(self, url, labels, cache):
        super().__init__(cache=cache)
        self.url, self._labels = url, labels

    def __len__(self):
        return len(self._labels)

    def urls_for(self, index):
        return [self.url]

    def __getitem__(self, index):
        return decode(self.cache.get(self.url)).tobytes(), self._labels[index]


def test_a_subclass_counts_by_what_it_holds(origin, cache, decodes):
    url = origin.add("/a", b"x")
    for labels, expected in (([1, 2], 2), ([1, 2], 0), ([1, 3], 2)):
        assert list(Cached(Labelled(url, labels, cache), 1)) == [(b"x", n) for n in labels]
        assert decodes() == expected


def test_parts_and_mixes_share_values(origin, cache, decodes):
    objects = origin.add_many(16, 10)
    whole, data = UrlDataset(objects, cache=cache, transform=decode), list(objects.values())
    assert Cached(Subset(whole, [3, 1]), 1)[0].tobytes() == data[3]
    assert Cached(ConcatDataset([Subset(whole, [2]), whole]), 1)[4].tobytes() == data[3]
    assert decodes() == 1
    mix = Mix([Cached(whole, 1), Subset(Cached(whole, 1), range(16))], [1, 1])
    assert epoch(loader_of(mix)) == sorted(data * 2) and decodes() == 15


SCRIPT = """
    import dataclasses, functools, re, sys
    import numpy as np
    from aiocache.datasets import Cached, UrlDataset
    sys.path.insert(0, sys.argv[2])
    import helpers

    SCALE, WORDS, PATTERN, TABLE = 1, {"a", "b", "c"}, re.compile("x"), np.zeros(3)

    def inner(n, extra=0):
        return n + extra + 0

    @dataclasses.dataclass
    class Step:
        size: int

        def __call__(self, n):
            return n * self.size * 1

    def make(offset):
        step = Step(2)

        def decode(data, bias):
            import late
            print("decoded")
            parts = [inner(len(data)), SCALE, step(1), helpers.f(), late.g(), offset, bias]
            return [*parts, sorted(WORDS), PATTERN.pattern, TABLE.sum()]

        return functools.partial(decode, bias=0)

    Cached(UrlDataset([sys.argv[1]], transform=make(5)), "v1")[0]
"""
EDITS = [
    ('"v1"', '"v2"'),
    ("len(data))", "len(data) + 1)"),
    ("extra + 0", "extra + 1"),
    ("extra=0", "extra=1"),
    ("TABLE = 1,", "TABLE = 2,"),
    ('"c"}', '"d"}'),
    ('compile("x")', 'compile("y")'),
    ("np.zeros", "np.ones"),
    ("size * 1", "size * 2"),
    ("Step(2)", "Step(3)"),
    ("make(5)", "make(6)"),
    ("bias=0", "bias=1"),
]


def test_an_edit_of_the_code_is_seen_and_a_comment_is_not(tmp_path):
    (source := tmp_path / "a").write_bytes(b"x")
    (tmp_path / "helpers.py").write_text("def f(): return 1")
    (tmp_path / "late.py").write_text("def g(): return 1")

    def decodes(script):
        return bool(run_python(script, source, tmp_path))

    assert decodes(SCRIPT)
    assert not decodes(SCRIPT.replace("    def inner", "    # A comment.\n\n    def inner"))
    (tmp_path / "helpers.py").write_text("def f(): return 22")
    assert decodes(SCRIPT)
    (tmp_path / "late.py").write_text("def g(): return 22")
    assert decodes(SCRIPT)
    edited = [textwrap.dedent(SCRIPT.replace(*edit)) for edit in [("", ""), *EDITS]]
    each = f"for code in {edited!r}: exec(code, globals()); print('|')"
    assert run_python(each, source, tmp_path).split() == ["|", *["decoded", "|"] * len(EDITS)]


def test_a_models_weights_count(origin, cache):
    url, model = origin.add("/a", b"x"), torch.nn.Linear(1, 1, bias=False)

    def embed(data, model):
        return model(torch.ones(1)).item()

    for weight in (1.0, 2.0):
        torch.nn.init.constant_(model.weight, weight)
        dataset = UrlDataset([url], cache=cache, transform=functools.partial(embed, model=model))
        assert Cached(dataset, 1)[0] == weight


def test_a_transform_that_is_replaced_later_is_seen(origin, cache):
    inner = UrlDataset([origin.add("/a", b"x")], cache=cache, transform=len)
    assert (dataset := Cached(inner, 1))[0] == 1
    inner.transform = bytes.upper
    assert dataset[0] == b"X"


class Times:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, data):
        return len(data) * self.factor


class Steps:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, data):
        return self.steps[0](data)


def test_a_change_inside_a_transform_is_seen_and_spoils_no_value(origin, cache):
    def make(transform):
        inner = UrlDataset([origin.add("/a", b"x")], cache=cache, transform=transform)
        return inner, Cached(inner, 1)

    inner, dataset = make(Steps(Times(2)))
    inner.transform.steps[0].factor = 3
    assert (dataset[0], make(Steps(Times(2)))[1][0]) == (3, 2)
    inner, dataset = make(Times(4).__call__)
    assert dataset[0] == 4
    inner.transform = Times(5).__call__
    assert dataset[0] == 5

    def scaled(data):
        return scaled.factor

    for scaled.factor in (6, 7):
        assert make(scaled)[1][0] == scaled.factor


class Listing:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return 1

    def __getitem__(self, index):
        note()
        return self.values[index]


def test_values_in_shared_memory_count(cache, decodes):
    with multiprocessing.get_context("spawn").Manager() as manager:
        for hold in (
            manager.list,
            functools.partial(multiprocessing.Array, "i"),
            functools.partial(multiprocessing.RawArray, "i"),
        ):
            found = [Cached(Listing(hold([n])), 1, cache=cache)[0] for n in (1, 2, 1)]
            assert (found, decodes()) == ([1, 2, 1], 2)


class Reversed(Listing):
    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[len(self) - 1 - index]


def test_a_wrapper_that_moves_samples_is_refused(origin, cache):
    inner = UrlDataset([origin.add(f"/{n}", b"x") for n in range(2)], cache=cache)
    with pytest.raises(TypeError, match=r"cannot tell which objects.*Reversed"):
        Cached(Reversed(inner), 1)[0]


def _everything(data):
    return {
        "array": np.arange(12, dtype=">i2").reshape(3, 4).T,
        "tensor": torch.arange(6, dtype=torch.bfloat16).reshape(2, 3),
        "large": np.zeros(int(data), np.uint8),
        "plain": [None, True, 2**70, float("inf"), "é\ud800", b"\0", np.float32(1), (1, {2})],
        3: Pair(np.zeros(0), torch.tensor(1)),
    }


@pytest.mark.parametrize("size", [10, 9 * MB])
def test_values_come_back_whole_and_can_be_written_to(origin, cache, size):
    dataset = UrlDataset([origin.add("/a", b"%d" % size)], cache=cache, transform=_everything)
    cached, expected = Cached(dataset, 1), dataset[0]
    for _ in range(3):
        item = cached[0]
        np.testing.assert_array_equal(item["array"], expected["array"], strict=True)
        torch.testing.assert_close(item["tensor"], expected["tensor"])
        assert repr(item["plain"]) == repr(expected["plain"]) and item[3].right == 1
        assert len(item["large"]) == size and not item["large"].any()
        for name in ("array", "tensor", "large"):
            item[name] += 1
    assert cache.stats().shared.hits + cache.stats().disk.hits + cache.stats().memory.hits >= 2


def test_the_transform_runs_at_each_read(origin, cache, decodes):
    draws = iter(range(2))
    inner = UrlDataset([origin.add("/a", b"\1")], cache=cache, transform=decode)
    dataset = Cached(inner, 1, transform=lambda array: array[0] + next(draws))
    assert [dataset[0], dataset[0], decodes()] == [1, 2, 1]


@pytest.mark.parametrize("policy", ["epoch", "lru"])
def test_it_works_when_it_does_not_fit(origin, open_cache, policy):
    objects = origin.add_many(150, 20 * KB)
    cache = open_cache(memory=0, shared=MB, disk=2 * MB, policy=policy)
    loader = loader_of(Cached(UrlDataset(objects, cache=cache, transform=decode), 1))
    assert epoch(loader) == epoch(loader) == sorted(objects.values())


def _strict(data):
    if data == b"bad":
        raise ValueError
    return data


def test_a_substitute_is_not_kept(origin, cache):
    urls = [origin.add("/a", b"bad"), origin.add("/b", b"good")]
    lenient = UrlDataset(urls, cache=cache, transform=_strict, on_error="substitute")
    assert Cached(lenient, 1).__getitems__([0, 1]) == [b"good"] * 2
    strict = UrlDataset(urls, cache=cache, transform=_strict)
    with pytest.raises(ValueError):
        Cached(strict, 1)[0]
    assert Cached(strict, 1, on_error="substitute").__getitems__([0, 1]) == [b"good"] * 2


def test_a_deleted_object_is_missing(origin, cache):
    url = origin.add("/a", b"x")
    assert Cached(UrlDataset([url], cache=cache), 1)[0] == b"x"
    del origin.objects["/a"]
    with pytest.raises(NotFoundError):
        Cached(UrlDataset([url], cache=cache), 1)[0]


def test_what_it_refuses(origin, cache):
    urls = UrlDataset([origin.add("/a", b"x")], cache=cache, transform=lambda data: object())
    with pytest.raises(TypeError, match="object cannot be stored"):
        Cached(urls, 1)[0]
    hidden = Files(["a"])
    hidden.cache = cache
    for dataset, message in (
        (Mix([urls], [1]), "Mix of Cached"),
        (Cached(urls, 1), "another Cached"),
        (hidden, "define urls_for"),
        (iter([]), "an index and a length"),
    ):
        with pytest.raises(TypeError, match=message):
            Cached(dataset, 1)


def test_memory_serves_again_only_when_nothing_refers_to_it(origin, cache):
    objects = origin.add_many(8, 20 * KB)
    dataset, data = (
        Cached(UrlDataset(objects, cache=cache, transform=decode), 1),
        [*objects.values()],
    )
    kept = [dataset[0], dataset[1][5:], torch.from_numpy(dataset[2]), memoryview(dataset[3])]
    for _ in range(3):
        assert [item.tobytes() for item in dataset.__getitems__(range(4, 8))] == data[4:]
    assert [bytes(np.asarray(each)) for each in kept] == [data[0], data[1][5:], *data[2:4]]


def test_an_open_shard_that_is_replaced_gives_no_value_to_the_new_one(tmp_path, cache):
    def write(text):
        (tmp_path / "new").write_bytes(shards.tar_of([(f"{n}.txt", text) for n in range(2)]))
        (tmp_path / "new").rename(tmp_path / "s.tar")
        return Cached(IndexedShardDataset(tmp_path / "s.tar", cache=cache, transform=_text), 1)

    old = write(b"old")
    assert old[0] == b"old"
    new = write(b"new")
    with contextlib.suppress(FormatError):
        old[1]
    assert list(new) == [b"new"] * 2


class Holding(RemoteDataset):
    def __init__(self, inner):
        super().__init__(cache=inner.cache)
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def urls_for(self, index):
        return self.inner.urls_for(index)

    def __getitem__(self, index):
        return self.inner[index]


def test_our_dataset_inside_a_subclass_counts(origin, cache):
    origin.add("/a", b"x")
    for label, transform in (("cat", str), ("dog", str), ("dog", len)):
        url = origin.add("/l", b"a\t%b\n" % label.encode())
        labels = LabelFileDataset(url, cache=cache, transform=transform)
        assert Cached(Holding(labels), 1)[0] == labels[0]


class Uses:
    """Its one sample is `use(held)`."""

    def __init__(self, held, use):
        self.held, self.use = held, use

    def __len__(self):
        return 1

    def __getitem__(self, index):
        note()
        return self.use(self.held)


def test_parts_of_one_mapped_file_differ(tmp_path, cache):
    np.save(tmp_path / "a.npy", np.arange(8))
    whole = np.load(tmp_path / "a.npy", mmap_mode="r")
    for part in (whole[:4], whole[4:], whole[::2]):
        assert Cached(Uses(part, np.ndarray.tolist), 1, cache=cache)[0] == part.tolist()


@pytest.mark.parametrize("kind", ["folder", "array", "set", "open"])
def test_files_are_followed_however_they_are_named(tmp_path, cache, decodes, kind):
    (path := tmp_path / "data" / "0.txt").parent.mkdir()
    for text, expected in (("old", 1), (None, 0), ("newer", 1)):
        if text:
            path.write_text(text)
        with path.open() as file:
            held, use = {
                "folder": (str(path.parent), lambda root: Path(root, "0.txt").read_text()),
                "array": (np.array([str(path)]), lambda paths: Path(paths[0]).read_text()),
                "set": ({path}, lambda paths: min(paths).read_text()),
                "open": (file, lambda opened: opened.read()),
            }[kind]
            assert Cached(Uses(held, use), 1, cache=cache)[0] == path.read_text()
        assert decodes() == expected


def test_what_cannot_be_compared_is_decoded_by_each_job(cache, decodes):
    for number in (1, 2):
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            database.execute(f"create table t as select {number}")
            with pytest.warns(CacheWarning, match="Connection that cannot be compared"):
                dataset = Cached(
                    Uses(database, lambda d: d.execute("select * from t").fetchone()),
                    1,
                    cache=cache,
                )
            assert dataset[0] == dataset[0] == (number,) and decodes() == 1


class Colour(enum.Enum):
    RED = 1


Colour.WARM = frozenset({Colour.RED})


def test_locks_layouts_and_sets_of_members_are_compared(cache, decodes):
    for layout, expected in (("<H", 1), ("<H", 0), ("<I", 1)):
        held = struct.Struct(layout), threading.Lock(), {Colour.RED}
        size = Cached(Uses(held, lambda held: held[0].size), 1, cache=cache)[0]
        assert (size, decodes()) == (struct.calcsize(layout), expected)


class Counting(Uses):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index)


def test_an_attribute_that_the_user_sets_later_is_seen(cache, decodes):
    dataset = Cached(inner := Counting(1000, abs), 1, cache=cache)
    assert (dataset[0], dataset[0], decodes()) == (1000, 1000, 1)
    inner.held = 2000
    assert dataset[0] == 2000 and Cached(Counting(1000, abs), 1, cache=cache)[0] == 1000


WAYS_TO_A_MODULE = """
    import importlib, sys
    from aiocache.datasets import Cached, UrlDataset
    sys.path.insert(0, sys.argv[2])
    sys.dont_write_bytecode = True
    from space import helpers, relative

    def in_closure(module):
        return lambda data: module.f()

    def from_import(data):
        from space import late
        return late.f()

    def by_name(data):
        return getattr(helpers, "f")()

    def unrelated(data):
        print("decoded")
        return helpers.SIZE

    for way in (in_closure(helpers), from_import, relative.decode, by_name, unrelated):
        print(Cached(UrlDataset([sys.argv[1]], transform=way), 1)[0])
"""


def test_an_edit_is_seen_however_its_module_is_reached(tmp_path):
    (source := tmp_path / "a").write_bytes(b"x")
    (space := tmp_path / "space").mkdir()
    (space / "relative.py").write_text("def decode(data):\n from .late import f\n return f()")
    for number, rest in (("1", ["decoded", "7"]), ("2", ["7"])):
        for name in ("helpers.py", "late.py"):
            (space / name).write_text(f"SIZE = 7\ndef f(): return {number}")
        assert run_python(WAYS_TO_A_MODULE, source, tmp_path).split() == [number] * 4 + rest
