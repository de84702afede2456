"""ShardDataset's splitting and resuming, with no framework."""

import contextlib
import functools
import itertools
import json
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiocache import CacheWarning, CorruptDataError, FormatError, NotFoundError
from aiocache.datasets import IndexedShardDataset, ShardDataset
from aiocache.datasets._frameworks.ranks import Worker
from aiocache.datasets._shards import streaming
from aiocache.datasets._shards.assignment import Assignment, OrderSettings, PassSettings, WorkerId
from tests.origin import Reply
from tests.shards import COMPRESSORS, hard_link, key_of, plain, samples_of, serve, shard_of, tar_of
from tests.support import KB, in_forks

seats = st.tuples(st.integers(1, 4), st.integers(0, 3))


@pytest.fixture
def sit(monkeypatch):
    def sit(rank, ranks, worker=0, workers=0):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        seated = Worker(worker, workers, seed=0) if workers else None
        monkeypatch.setattr(streaming, "this_worker", lambda: seated)

    return sit


def planned(order, seat, counts, epoch=0, unit=None):
    plan = Assignment(
        order, PassSettings(epoch, seat, unit or order.batch_size), len(counts), counts
    )
    parts = (plan.part(part) for part in itertools.count())
    ring = ((part.shard, n) for part in parts for n in range(part.first, part.stop))
    skipped = plan.quota and plan.first - plan.part(0).first
    return list(itertools.islice(ring, skipped, skipped + plan.quota))


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=6),
    seats,
    st.builds(
        OrderSettings,
        st.booleans(),
        st.just(1),
        st.integers(0, 9),
        st.integers(1, 5),
        st.sampled_from(["pad", "drop"]),
    ),
)
def test_every_rank_gets_the_same_whole_batches(counts, job, order):
    ranks, workers = job
    parts = [
        [
            planned(order, WorkerId(rank, ranks, worker, workers), counts)
            for worker in range(workers or 1)
        ]
        for rank in range(ranks)
    ]
    assert len({tuple(map(len, rank)) for rank in parts}) == 1
    assert all(len(part) % order.batch_size == 0 for part in parts[0])
    taken = [sample for rank in parts for part in rank for sample in part]
    assert abs(len(taken) - sum(counts)) < ranks * order.batch_size
    assert len(set(taken)) == (sum(counts) if order.remainder == "pad" else len(taken))


@pytest.mark.parametrize("counts", [[24], [1, 17, 6]])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.filterwarnings("ignore::aiocache.CacheWarning")
def test_ranks_and_workers_read_each_sample_once(cache, origin, sit, counts, index):
    urls, samples = serve(origin, counts)
    dataset = ShardDataset(urls, cache=cache, shuffle=True, buffer_size=4, index=index)
    dataset.set_epoch(0)
    parts = []
    for rank, worker in itertools.product(range(2), range(3)):
        sit(rank, 2, worker, 3)
        parts.append(plain(dataset))
    assert sorted(itertools.chain(*parts), key=key_of) == samples
    if index:
        assert (len(dataset), set(map(len, parts))) == (12, {4})
    assert len(origin.log) == len(counts)


def test_counts_from_a_wids_list_are_used_and_checked(cache, origin, sit):
    urls, samples = serve(origin, [10])

    def listing(count):
        text = json.dumps({"shardlist": [{"url": urls[0], "nsamples": count}]})
        return ShardDataset(origin.add(f"/{count}.json", text.encode()), cache=cache)

    sit(1, 2)
    assert plain(listing(10)) == samples[5:]
    for count in (8, 12):
        with pytest.raises(FormatError, match=f"has 10 samples, but was counted at {count}"):
            next(iter(listing(count)))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=6), seats, st.integers(1, 5))
def test_a_rank_has_the_same_share_in_every_epoch_and_one_short_batch(counts, job, unit):
    (ranks, workers), order = job, OrderSettings(True, 1, 0, 1, "pad")
    for rank in range(ranks):
        seats = [WorkerId(rank, ranks, worker, workers) for worker in range(workers or 1)]
        epochs = [[planned(order, seat, counts, e, unit) for seat in seats] for e in range(3)]
        assert len({frozenset(itertools.chain(*parts)) for parts in epochs}) == 1
        assert sum(len(part) % unit > 0 for part in epochs[0]) <= 1


def test_without_counts_it_starts_at_once_and_says_how_to_get_them(cache, origin, sit):
    urls, _ = serve(origin, [3, 5])
    dataset = ShardDataset(urls, cache=cache)
    with pytest.raises(TypeError, match="index=True"):
        len(dataset)
    sit(0, 2)
    with pytest.warns(CacheWarning, match="aiocache index"):
        iter(ShardDataset(urls, cache=cache, index=False))
    assert not origin.log


@pytest.mark.parametrize(
    ("launcher", "is_refused"),
    [
        ({}, False),
        ({"LOCAL_WORLD_SIZE": "2"}, False),
        ({"LOCAL_WORLD_SIZE": "1"}, True),
        ({"SLURM_NNODES": "2"}, True),
    ],
)
def test_several_ranks_count_the_shards_unless_each_machine_would_download_all(
    cache, origin, sit, monkeypatch, launcher, is_refused
):
    urls, _ = serve(origin, [3, 5])
    dataset = ShardDataset(urls, cache=cache)
    sit(0, 2)
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
    refused = pytest.raises(ValueError, match="aiocache index")
    with refused if is_refused else contextlib.nullcontext():
        assert len([*iter(dataset)]) == len(dataset) == 4
    assert len(ShardDataset(urls, cache=cache, index=True)) == 4


def test_what_is_cached_changes_neither_the_order_nor_the_count(cache, origin):
    urls, _ = serve(origin, [7, 6])
    options = {"cache": cache, "shuffle": True, "batch_size": 4, "transform": key_of}
    before = list(ShardDataset(urls, **options))
    IndexedShardDataset(urls, cache=cache)
    assert list(ShardDataset(urls, **options)) == before


def test_the_rank_may_be_given_and_the_length_needs_none(cache, origin, monkeypatch):
    urls, samples = serve(origin, [3, 5])
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert plain(ShardDataset(urls, cache=cache, rank=1, world_size=2)) == samples[4:]
    dataset = ShardDataset(urls, cache=cache)
    assert len(dataset) == 2
    with pytest.raises(ValueError, match="Set RANK"):
        iter(dataset)


def test_each_pass_is_the_next_epoch_until_one_is_set(cache, origin):
    urls, _ = serve(origin, [10] * 4)
    counting, told = (ShardDataset(urls, cache=cache, transform=key_of, shuffle=True) for _ in "ab")
    next(iter(counting))
    for epoch in range(3):
        told.set_epoch(epoch)
        assert list(counting) == list(told) == list(told)


def test_shuffling_follows_seed_and_epoch(cache, origin):
    urls, samples = serve(origin, [10] * 8)

    def order(epoch, **options):
        dataset = ShardDataset(urls, cache=cache, transform=key_of, shuffle=True, **options)
        dataset.set_epoch(epoch)
        return tuple(dataset)

    orders = {order(0), order(0), order(1), order(0, seed=1), order(0, buffer_size=1)}
    assert len(orders) == 4
    assert all(sorted(each) == list(map(key_of, samples)) != list(each) for each in orders)
    assert len(list(itertools.groupby(key[:2] for key in order(0, buffer_size=1)))) == 8
    assert len(list(itertools.groupby(key[:2] for key in order(0, buffer_size=20)))) > 20


def fussy(sample):
    if sample["__key__"].endswith("3"):
        raise ValueError("cannot be decoded")
    return sample["__key__"], sample["jpg"]


def test_skipped_samples_and_shards_are_replaced(cache, origin, sit):
    urls, _ = serve(origin, [10, 10, 10])
    options = {"cache": cache, "index": True, "transform": fussy, "batch_size": 4}
    dataset = ShardDataset(urls, on_error="skip", **options)
    with pytest.raises(ValueError, match="decoded") as caught:
        list(ShardDataset(urls, **options))
    assert "'s0-00003'" in caught.value.__notes__[0]
    del origin.objects["/0.tar"]
    cache.invalidate(urls[0])
    for rank in range(2):
        sit(rank, 2)
        assert len(list(dataset)) == len(dataset) == 16
    origin.objects.clear()
    for url in urls:
        cache.invalidate(url)
    with pytest.raises(NotFoundError):
        list(dataset)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    job=st.sampled_from([(0, 1, 0, 0), (1, 2, 0, 0), (0, 1, 1, 2), (1, 2, 1, 3)]),
    options=st.fixed_dictionaries(
        {
            "shuffle": st.booleans(),
            "buffer_size": st.sampled_from([3, 100]),
            "index": st.booleans(),
            "batch_size": st.sampled_from([None, 4]),
        }
    ),
)
@pytest.mark.filterwarnings("ignore::aiocache.CacheWarning")
def test_resume_at_every_step(cache, origin, sit, job, options):
    urls, _ = serve(origin, [6, 1, 5])
    linked = tar_of([("a.jpg", b"1"), ("b.jpg", b"2"), hard_link("c.jpg", "a.jpg")])
    urls += [origin.add("/linked.tgz", COMPRESSORS["gzip"](linked)), origin.base + "/gone.tar"]
    sit(*job)
    whole = ShardDataset(urls, cache=cache, transform=fussy, on_error="skip", **options)
    resumed = ShardDataset(urls, cache=cache, transform=fussy, on_error="skip", **options)
    whole.set_epoch(2)
    following = list(whole)
    whole.set_epoch(1)
    samples, seen = iter(whole), []
    states = [whole.state_dict()]
    for sample in samples:
        seen.append(sample)
        states.append(whole.state_dict())
    for step, state in enumerate([*states, whole.state_dict()]):
        resumed.set_epoch(0)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert resumed.state_dict() == state
        assert list(resumed) == seen[step:]
    resumed.set_epoch(2)
    resumed.load_state_dict(states[-1])
    assert list(resumed) == following


def test_a_cold_resume_reads_of_earlier_shards_only_what_was_buffered(cache, origin):
    urls, _ = serve(origin, [40] * 4, 3000)
    dataset = ShardDataset(urls, cache=cache, shuffle=True, buffer_size=10)
    samples = iter(dataset)
    before = list(itertools.islice(samples, 75))
    state = dataset.state_dict()
    after = list(samples)
    cache.clear()
    origin.log.clear()
    dataset.load_state_dict(state)
    assert list(dataset) == after
    finished = list(dict.fromkeys(sample["__url__"] for sample in before))[:2]
    buffered = sum(sample["__url__"] in finished for sample in after)
    again = sum(seen.sent for seen in origin.log if origin.base + seen.path in finished)
    assert 0 < again == buffered * 4608
    assert len(json.dumps(state)) < 1000


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("fault", [NotFoundError, MemoryError, KeyboardInterrupt])
def test_a_state_saved_after_a_failure_loses_nothing(cache, origin, index, shuffle, fault):
    urls, _ = serve(origin, [6, 6, 6])
    options = {"cache": cache, "index": index, "shuffle": shuffle, "buffer_size": 3}
    whole = list(ShardDataset(urls, transform=key_of, **options))

    def transform(sample):
        if fault is not NotFoundError and key_of(sample) == whole[8]:
            raise fault
        return key_of(sample)

    dataset, before = ShardDataset(urls, transform=transform, **options), []
    gone = {"/1.tar": origin.objects.pop("/1.tar")} if fault is NotFoundError else {}
    cache.invalidate(urls[1])
    with pytest.raises(fault):
        before.extend(dataset)
    origin.objects.update(gone)
    resumed = ShardDataset(urls, transform=key_of, **options)
    resumed.load_state_dict(dataset.state_dict())
    assert before + list(resumed) == whole


def test_a_shard_that_has_changed_is_not_entered_midway(cache, tmp_path, sit):
    (path := tmp_path / "a.tar").write_bytes(shard_of(samples_of(4)))
    resumed, counted = (ShardDataset(path, cache=cache, index=each) for each in (False, True))
    next(iter(resumed))
    resumed.load_state_dict(resumed.state_dict())
    # Where samples started, there are now their second members.
    path.write_bytes(shard_of([{"__key__": "new", "txt": b"1"}, *samples_of(9)]))
    with pytest.raises(CorruptDataError, match="has changed since the state was saved"):
        next(iter(resumed))
    sit(1, 2)
    with pytest.raises(CorruptDataError, match="has changed since it was indexed"):
        next(iter(counted))


@pytest.mark.parametrize("change", ["reordered", "shifted", "relabelled"])
@pytest.mark.parametrize("buffer_size", [1, 8])
@pytest.mark.parametrize("taken", [3, 30])
def test_resuming_in_a_replaced_shard_of_the_same_size(cache, origin, change, buffer_size, taken):
    """After 30, with a buffer, the shard has been read to its end and only the buffer needs it."""
    samples = samples_of(34, 600)
    url = origin.add("/a.tar", data := shard_of(samples))
    options = {"cache": cache, "shuffle": True, "buffer_size": buffer_size}
    before = list(itertools.islice(dataset := ShardDataset(url, **options), taken))
    if change == "reordered":
        samples.reverse()
    elif change == "shifted":
        samples[0]["jpg"], samples[-1]["jpg"] = bytes(1100), bytes(100)
    else:
        samples = [{**each, "cls": b"X"} for each in samples]
    origin.add("/a.tar", replaced := shard_of(samples))
    assert len(replaced) == len(data)
    resumed = ShardDataset(url, **options)
    resumed.load_state_dict(dataset.state_dict())
    if change == "relabelled":
        after = list(resumed)
        assert sorted(map(key_of, before + after)) == list(map(key_of, samples))
        assert {each["cls"] for each in after} == {b"X"}
    else:
        with pytest.raises(CorruptDataError, match="has changed since the state was saved"):
            list(resumed)


def test_a_repeated_extension_costs_one_sample_and_not_its_shard(cache, origin):
    url = origin.add("/a.tar", tar_of([(f"{key}.x", b"") for key in "abbc"]))
    options = {"cache": cache, "transform": key_of}
    assert "".join(ShardDataset(url, index=True, on_error="skip", **options)) == "aca"
    indexed = IndexedShardDataset(url, on_error="substitute", **options)
    assert "".join(indexed) in ("aac", "acc")
    for reader in (IndexedShardDataset, functools.partial(ShardDataset, index=True)):
        with pytest.raises(FormatError, match="'b' has the extension 'x' twice"):
            reader(url, cache=cache)


@pytest.mark.parametrize("closed", [False, True])
def test_a_rank_that_abandons_a_download_blocks_nobody(cache, directory, origin, sit, closed):
    [url], _ = serve(origin, [100], 100 * KB)
    resume = threading.Event()
    origin.scripts["/0.tar"] = [Reply(pause_at=512 * KB, resume=resume)]
    listed = {"shardlist": [{"url": url, "nsamples": 100}]}
    manifest = origin.add("/a.json", json.dumps(listed).encode())
    sit(0, 2)
    abandoned = iter(ShardDataset(manifest, cache=cache, check_first=False))
    next(abandoned)
    if closed:
        abandoned.close()
    resume.set()
    sit(1, 2)
    assert in_forks(1, lambda _: sum(1 for _ in ShardDataset(manifest, cache=cache))) == [50]


def test_a_state_that_does_not_fit_is_refused(cache, origin, sit):
    urls, _ = serve(origin, [4, 4])
    dataset = ShardDataset(urls, cache=cache, index=True)
    next(iter(dataset))
    state = dataset.state_dict()
    for other, message in [
        (ShardDataset(urls, cache=cache, seed=1), "seed = 0"),
        (ShardDataset(urls[::-1], cache=cache), "shards"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
    with pytest.raises(ValueError, match="upgrade"):
        dataset.load_state_dict({**state, "format": 3})
    dataset.load_state_dict(state)
    sit(1, 2)
    with pytest.raises(ValueError, match="rank 0 of 1"):
        iter(dataset)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": 5000},
        {"remainder": "keep"},
        {"batch_size": 0},
        {"buffer_size": -1},
        {"on_error": "substitute"},
    ],
)
def test_bad_arguments(cache, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ShardDataset("a.tar", cache=cache, **options)


@pytest.mark.parametrize("reader", [ShardDataset, IndexedShardDataset])
def test_a_transform_must_be_a_function(cache, reader):
    with pytest.raises(TypeError, match="transform must be a function"):
        reader("a.tar", cache=cache, transform="pil", on_error=lambda _: True)


def test_the_epoch_reads_the_same_while_workers_join_a_pass():
    (epochs := streaming.ShardEpochs()).set(7, by_user=True)

    def work(number):
        if number:
            return {epochs.join(1, number, None)[0] for _ in range(30_000)}
        return {epochs.set_by_user for _ in range(1_000_000)}

    assert in_forks(2, work) == [{7}] * 2
