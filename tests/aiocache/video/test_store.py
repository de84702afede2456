"""The store as one process sees it."""

import array
import collections
import mmap
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

from aiocache import CacheError, EvictedError
from aiocache._process.views import LARGEST_COPY
from aiocache.video import GopRef, SharedGopStore, _log, _store
from tests.aiocache.video.support import audit, gop_bytes, payload, store_files
from tests.support import KB, MB, until


def churn(store, count, size=1000, video="other"):
    return [store.put(video, n, 1, payload(n, size)) for n in range(count)]


def test_a_reference_is_a_small_named_tuple(store):
    ref = store.put("/videos/front.mp4", 120_000, 30, bytes(MB))
    assert ref._fields == ("shm_name", "data_size", "first_frame_id", "gop_len")
    assert ref[1:] == (MB, 120_000, 30)
    assert len(pickle.dumps(ref)) <= 110
    assert type(copy := pickle.loads(pickle.dumps(ref))) is GopRef
    assert copy == ref == store.lookup("/videos/front.mp4", 120_029)
    assert len(store.read(GopRef(*ref))) == MB


@pytest.mark.parametrize("first", [0, 10, 31, 2**40])
@pytest.mark.parametrize("length", [1, 2, 30, 32, 33, 10**9])
def test_a_range_of_frames_is_half_open(store, first, length):
    ref = store.put("a", first, length, b"x")
    frames = (first - 1, first, first + length // 2, first + length - 1, first + length)
    assert [store.lookup("a", frame) for frame in frames] == [None, ref, ref, ref, None]
    assert store.lookup("b", first) is None


def test_the_first_put_of_an_exact_triple_wins(store):
    ref = store.put("a", 0, 30, b"first")
    assert store.put("a", 0, 30, b"second") == ref
    others = [store.put("a", 0, 20, b"shorter"), store.put("a", 20, 30, b"overlapping")]
    found = [bytes(each) for each in store.get_batch([*others, ref])]
    assert found == [b"shorter", b"overlapping", b"first"]
    assert store.get_stats()["puts"] == 3


def test_paths_and_numbers_come_in_any_usual_form(store):
    ref = store.put(Path("/v/\udcff视频.mp4"), np.int32(10), np.uint8(250), b"x")
    assert store.lookup("/v/\udcff视频.mp4", np.int64(259)) == ref
    assert store.lookup(Path("/v/\udcff视频.mp4"), 10) == ref
    assert store.lookup("/v/\udcff视频.mp4", 10**30) is None
    assert {type(number) for number in ref[1:]} == {int}


GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        bytearray(b"abc"),
        memoryview(b"abcdef")[::2],
        array.array("i", [1, 2]),
        GRID,
        GRID.T,
        GRID[::2, 1],
        np.empty((0, 3)),
        np.array(7),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.zeros(2, [("a", "i2"), ("b", "f8")]),
    ],
)
def test_any_array_or_buffer_is_stored_as_raw_bytes(store, data):
    expected = data.tobytes() if isinstance(data, np.ndarray) else bytes(data)
    ref = store.put("a", 0, 1, data)
    for found in (store.read(ref), store.read(ref)):
        assert (found.dtype, found.shape) == (np.uint8, (ref.data_size,))
        assert found.tobytes() == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((-1, 1, b""), ValueError, "first_frame_id=-1"),
        ((0, 0, b""), ValueError, "gop_len=0"),
        ((0.5, 1, b""), TypeError, "first_frame_id must be an integer"),
        ((0, 1, "text"), TypeError, "not str"),
        ((0, 1, np.array([{}])), TypeError, "Python objects"),
    ],
)
def test_a_bad_put_is_refused(store, arguments, error, message):
    with pytest.raises(error, match=message):
        store.put("a", *arguments)
    assert store.get_stats()["pool_usage"] == "0/8"


@pytest.mark.parametrize("size", [100, MB, 9 * MB])
def test_arrays_are_read_only_and_outlive_everything(create, size):
    store = create(1, grace_bytes=0)
    ref = store.put("a", 0, 1, payload("a", size))
    found = store.read(ref)
    with pytest.raises(ValueError, match="read-only"):
        found[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        found.setflags(write=True)
    if size <= MB:
        assert isinstance(found.base.obj, mmap.mmap) == (size > LARGEST_COPY)
    churn(store, 10, MB)
    store.cleanup()
    assert found.tobytes() == payload("a", size)


def test_a_reference_that_the_store_did_not_give_is_an_error(store, store_id):
    ref = store.put("a", 0, 1, b"mine")
    store.read(ref)
    with SharedGopStore.create(8, store_id + 1) as other:
        foreign = other.put("a", 0, 1, b"theirs")
    forged = [ref.shm_name[:24] + row for row in ("ffffffff", "-0000001", "00000000")]
    for name in (foreign.shm_name, "", "name", "\udcff" * 32):
        with pytest.raises(EvictedError, match="not from this GOP store"):
            store.read(ref._replace(shm_name=name))
    for name in forged:
        with pytest.raises(EvictedError):
            store.read(ref._replace(shm_name=name))
    for wrong in (None, "text", GopRef((ref.shm_name,) * 2, 1, 2, 3)):
        with pytest.raises(TypeError, match="one GopRef"):
            store.read(wrong)
    with pytest.raises(TypeError, match=r"\[ref\]"):
        store.get_batch(ref)


def test_statistics_are_the_handles_own(create, store_id):
    store = create(2)
    churn(store, 3)
    for frame in (0, 1, 2, 2):
        store.lookup("other", frame)
    counts = {"hits": 3, "misses": 1, "hit_rate": 0.75, "puts": 3, "evictions": 1}
    assert store.get_stats() == {**counts, "pool_usage": "2/2"}
    fresh = {**dict.fromkeys(counts, 0), "pool_usage": "2/2"}
    with SharedGopStore.attach(2, store_id) as other:
        assert other.get_stats() == fresh
    store.reset_stats()
    assert store.get_stats() == fresh


@pytest.mark.parametrize(
    ("capacity", "max_bytes", "ordered"),
    [(1, None, True), (7, None, False), (400, None, True), (60, 100 * KB, True)],
)
def test_eviction_is_exactly_lru(create, store_id, monkeypatch, capacity, max_bytes, ordered):
    monkeypatch.setattr(_store, "ORDERED_MEMORY", ordered)
    monkeypatch.setattr(_log, "ORDERED_MEMORY", ordered)
    chance, model = random.Random(capacity), collections.OrderedDict()
    store = create(capacity, max_bytes=max_bytes, grace_bytes=20 * KB)
    with SharedGopStore.attach(capacity, store_id) as other:
        for step in range(5000):
            handle = chance.choice([store, other])
            video, first = f"v{chance.randrange(3)}", 40 * chance.randrange(capacity)
            length = 1 + first // 40 % 40
            if chance.random() < 0.5:
                data = payload(step, chance.randrange(8 * KB))
                ref = handle.put(video, first, length, data)
                model.setdefault((video, first), data)
            else:
                ref = handle.lookup(video, first + chance.randrange(length))
                assert (ref is not None) == ((video, first) in model)
            if ref is not None:
                model.move_to_end((video, first))
                found = handle.read(ref) if step % 3 else handle.get_batch([ref])[0]
                assert found.tobytes() == model[video, first]
            while len(model) > capacity or (
                max_bytes and sum(map(len, model.values())) > max_bytes
            ):
                model.popitem(last=False)
    assert store.get_stats()["pool_usage"] == f"{len(model)}/{capacity}"


def test_a_gop_over_the_byte_budget_is_refused_and_evicts_nothing(create):
    store = create(max_bytes="1kB")
    ref = store.put("a", 0, 1, bytes(1000))
    with pytest.raises(ValueError, match="Raise max_bytes="):
        store.put("b", 0, 1, bytes(1001))
    assert store.lookup("a", 0) == ref


def test_an_evicted_gop_stays_readable_within_the_allowance(create):
    store = create(1, grace_bytes=4000)
    refs = churn(store, 6)
    assert store.lookup("other", 1) is None
    assert [bytes(store.read(ref)) for ref in refs[1:]] == [payload(n) for n in range(1, 6)]
    for attempt in (store.read, lambda ref: store.get_batch([refs[5], ref])):
        with pytest.raises(EvictedError, match="raise grace_bytes="):
            attempt(refs[0])


def test_a_gop_put_again_never_answers_to_its_old_reference(create):
    store = create(1, grace_bytes=0)
    old = store.put("a", 0, 1, b"old")
    store.read(old)
    for _ in range(4):
        store.put("b", 0, 1, b"bbb")
        assert bytes(store.read(store.put("a", 0, 1, b"new"))) == b"new"
        with pytest.raises(EvictedError):
            store.read(old)


def test_what_has_arrived_does_not_use_up_the_allowance(create):
    store = create(1, grace_bytes=3000)
    waiting = store.put("a", 0, 1, payload("a"))
    for n in range(50):
        store.get_batch([store.put("b", n, 1, payload(n))])
    assert bytes(store.read(waiting)) == payload("a")


def test_each_reference_is_owed_its_own_arrival(create):
    store = create(1)
    first, second = store.put("a", 0, 30, b"shared"), store.lookup("a", 7)
    churn(store, 2)
    sample = pickle.loads(pickle.dumps([first, first]))
    for batch in (sample, sample, [], []):
        store.get_batch(batch)
    assert bytes(store.get_batch([second])[0]) == b"shared"
    assert bytes(store.read(second)) == b"shared"
    store.get_batch([])
    with pytest.raises(EvictedError):
        store.read(second)


@pytest.mark.parametrize("size", [100 * KB, 9 * MB])
def test_get_batch_frees_what_nobody_is_owed(create, size):
    store, count = create(1, grace_bytes="100MB"), 40 * MB // size
    refs = churn(store, count, size)
    store.get_batch([])
    assert gop_bytes(store) >= count * size
    store.get_batch(refs)
    store.get_batch([])
    assert gop_bytes(store) < 1.25 * size + MB


def test_memory_is_bounded_without_get_batch_when_hot_gops_lie_among_cold(create):
    store, size = create(64, grace_bytes=MB), 32 * KB
    hot, peak = [], 0
    for n in range(2000):
        store.put("cold", n, 1, payload(n, size))
        if n % 8 == 0 and len(hot) < 50:
            hot.append(store.put("hot", len(hot), 1, payload(f"hot{len(hot)}", size)))
        assert [store.lookup("hot", frame) for frame in range(len(hot))] == hot
        peak = max(peak, gop_bytes(store)) if n % 10 == 0 else peak
    assert peak < 1.25 * (64 * size + MB) + 0.7 * MB
    assert [bytes(store.read(ref)) for ref in hot] == [payload(f"hot{n}", size) for n in range(50)]


def test_tiny_gops_cannot_grow_the_catalog_without_bound(create):
    store = create(2, grace_bytes=100 * KB)
    refs = churn(store, 3000, 0)
    assert len(store._attachment.catalog.table()) <= 512
    assert len(store.read(refs[-400])) == 0
    audit(store)


def test_an_idle_reader_lets_go_of_dropped_segments(create, store_id):
    store = create(16, grace_bytes=0)
    with SharedGopStore.attach(16, store_id) as reader:
        for ref in churn(store, 16, MB):
            reader.read(ref)
        churn(store, 16, 10, "small")
        until(lambda: store.get_batch([]) == [] and gop_bytes(store) < MB)


def test_a_deleted_segment_is_an_error_of_its_own(store, store_id):
    ref = store.put("a", 0, 1, b"x")
    next(path for path in store_files(store_id) if path.suffix == ".seg").unlink()
    with SharedGopStore.attach(8, store_id) as other, pytest.raises(CacheError, match="deleted"):
        other.read(ref)
    store.cleanup()
