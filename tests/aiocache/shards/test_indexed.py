import json
import os
import pickle
import resource
import shutil
import tarfile
import threading

import numpy as np
import pytest
import wids

from aiocache import CorruptDataError, FormatError, NotFoundError, SyncCache
from aiocache.datasets import IndexedShardDataset, Lookahead, iter_samples
from aiocache.datasets._shards.tools import index_shard, write_manifest
from tests.origin import Reply
from tests.shards import COMPRESSORS, plain, samples_of, serve, shard_of, tar_of
from tests.support import KB, MB, in_forks, own_folder, run_python, until


@pytest.fixture
def published(origin, tmp_path):
    """Shards that were indexed in a local folder, with another cache, and then uploaded."""

    def publish(counts, size=100, pack=bytes):
        _, samples = serve(origin, counts, size, pack)
        (folder := tmp_path / "shards").mkdir()
        for path, data in origin.objects.items():
            (folder / path[1:]).write_bytes(data)
        with SyncCache(tmp_path / "publisher") as cache:
            write_manifest(cache, folder / "*.tar", tmp_path / "shards.json")
        origin.add("/shards.idx", (tmp_path / "shards.idx").read_bytes())
        return origin.add("/shards.json", (tmp_path / "shards.json").read_bytes()), samples

    return publish


def test_any_index_in_any_order(cache, origin):
    urls, samples = serve(origin, [5, 0, 40, 1])
    dataset = IndexedShardDataset(urls, cache=cache)
    order = np.random.default_rng(0).permutation(len(samples))
    assert len(dataset) == 46
    assert plain(dataset[n] for n in order) == [samples[n] for n in order]
    assert dataset[-1] == {**samples[-1], "__url__": urls[-1]}
    assert plain(pickle.loads(pickle.dumps(dataset)).__getitems__([7, 0])) == [
        samples[7],
        samples[0],
    ]
    for index in (46, -47):
        with pytest.raises(IndexError):
            dataset[index]
    assert len(origin.log) == 4


def test_indexes_are_built_together_and_once_per_machine(cache, origin):
    urls, samples = serve(origin, [20] * 4)
    origin.always["*"] = Reply(wait=threading.Barrier(4))
    assert in_forks(3, lambda _: plain(IndexedShardDataset(urls, cache=cache))) == [samples] * 3
    assert len(origin.log) == 4


def test_an_index_outlasts_its_shard_and_a_sample_then_costs_one_range(cache, origin):
    [url], samples = serve(origin, [50], 5000)
    assert index_shard(cache, url) == 50
    cache.invalidate(url)
    dataset = IndexedShardDataset(url, cache=cache)
    assert [seen.sent for seen in origin.log[1:]] == [1]
    assert plain([dataset[31], dataset[31]]) == [samples[31]] * 2
    [seen] = origin.log[2:]
    assert seen.status == 206
    assert seen.sent < 6500


@pytest.mark.parametrize("etag", [True, False])
def test_an_index_is_tied_to_its_shards_version(cache, origin, etag):
    origin.always["*"] = Reply(etag=etag)
    url = origin.add("/a.tar", shard_of(samples_of(3)))
    old = IndexedShardDataset(url, cache=cache)
    origin.add("/a.tar", shard_of(samples := samples_of(4)))
    cache.invalidate(url)
    with pytest.raises(CorruptDataError, match="has changed since it was indexed"):
        old[1]
    assert plain(IndexedShardDataset(url, cache=cache)) == samples


@pytest.mark.parametrize("views", [False, True])
def test_a_local_shard_that_changes(cache, tmp_path, views):
    (path := tmp_path / "a.tar").write_bytes(shard_of(samples_of(3)))
    old = IndexedShardDataset(path, cache=cache, views=views)
    assert old[0]["cls"] == b"0"
    path.write_bytes(shard_of(samples := samples_of(4)))
    os.utime(path, (1, 1))
    for _ in range(2):
        with pytest.raises(CorruptDataError, match="has changed"):
            old[1]
    assert plain(IndexedShardDataset(path, cache=cache)) == samples


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("size", [100, 400 * KB])
def test_shards_that_cannot_all_stay_open_are_looked_up_once(
    open_cache, origin, monkeypatch, size, views
):
    """Small shards are packed into segments, and large ones are files."""
    monkeypatch.setattr("aiocache.datasets._shards.access._MOST_OPEN", 2)
    cache = open_cache(memory=0)
    urls, samples = serve(origin, [3] * 6, size)
    dataset = IndexedShardDataset(urls, cache=cache, views=views)
    order = np.random.default_rng(0).permutation(len(samples)).tolist()
    hits = []
    for _ in range(4):
        found = dataset.__getitems__(order)
        assert plain(found) == [samples[n] for n in order]
        assert {type(sample["jpg"]) for sample in found} == {memoryview if views else bytes}
        hits.append(cache.stats().shared.hits + cache.stats().disk.hits)
    assert hits[1] == hits[3] and len(origin.log) == 6
    cache.clear()
    assert plain(dataset.__getitems__(order)) == [samples[n] for n in order]


def test_more_local_shards_than_descriptors_and_one_that_changes_while_closed(cache, tmp_path):
    for number in range(300):
        (tmp_path / f"{number:03}.tar").write_bytes(shard_of(samples_of(1, prefix=f"{number}-")))
    dataset = IndexedShardDataset(tmp_path / "*.tar", cache=cache)

    def read(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        first, second = (plain(dataset) for _ in range(2))
        (tmp_path / "new").write_bytes(shard_of(samples_of(1, prefix="x-")))
        os.replace(tmp_path / "new", tmp_path / "007.tar")
        with pytest.raises(CorruptDataError, match="has changed"):
            dataset[7]
        return first == second == [samples_of(1, prefix=f"{n}-")[0] for n in range(300)]

    assert in_forks(1, read) == [True]


def test_a_member_over_8_gib_is_indexed_without_being_read(cache, tmp_path):
    member = tarfile.TarInfo("a.bin")
    member.size = 9 << 30
    with (tmp_path / "a.tar").open("wb") as file:
        file.write(member.tobuf(tarfile.GNU_FORMAT))
        file.seek(member.size, os.SEEK_CUR)
        file.write(tar_of([("b.txt", b"after")]))
    dataset = IndexedShardDataset(file.name, cache=cache, views=True)
    assert (len(dataset[0]["bin"]), dataset[1]["txt"]) == (9 << 30, b"after")
    assert len(next(iter_samples(file.name, cache=cache, views=True))["bin"]) == 9 << 30


def test_with_a_manifest_a_cold_job_reads_no_shard(cache, origin, published):
    url, samples = published([30, 20], 5000)
    dataset = IndexedShardDataset(url, cache=cache)
    assert len(dataset) == 50
    assert [seen.path for seen in origin.log] == ["/shards.json"]
    assert plain([dataset[33], dataset[49]]) == [samples[33], samples[49]]
    assert [seen.path for seen in origin.log[1:]] == ["/shards.idx", "/1.tar", "/1.tar"]
    assert all(seen.sent < 6500 for seen in origin.log)
    assert plain(iter_samples(url, cache=cache)) == samples
    selected = IndexedShardDataset(url, cache=cache, select=lambda name: "s1-0001" in name)
    assert plain(selected) == samples[40:]


def test_a_batchs_ranges_are_fetched_together(cache, origin, published):
    url, samples = published([30])
    origin.always["/0.tar"] = Reply(wait=threading.Barrier(4))
    batch = IndexedShardDataset(url, cache=cache).__getitems__([9, 2, 20, 4])
    assert plain(batch) == [samples[n] for n in (9, 2, 20, 4)]
    assert len(origin.requests("/0.tar")) == 4


def test_lookahead_fetches_ranges(cache, origin, published):
    url, samples = published([30])
    dataset = IndexedShardDataset(url, cache=cache)
    batches = iter(Lookahead([[9, 2], [20, 4], [1, 7]], dataset))
    dataset.__getitems__(next(batches))
    until(lambda: len(origin.requests("/0.tar")) == 6)
    rest = [sample for batch in batches for sample in dataset.__getitems__(batch)]
    assert plain(rest) == [samples[n] for n in (20, 4, 1, 7)]
    assert len(origin.requests("/0.tar")) == 6


def test_a_server_without_ranges(cache, origin, published):
    url, samples = published([10, 10])
    origin.always["*"] = Reply(ranges=False)
    assert plain(IndexedShardDataset(url, cache=cache)) == samples
    assert sum("range" not in seen.headers for seen in origin.requests("/1.tar")) == 1


def test_a_compressed_shard_is_downloaded_and_unpacked_once(cache, origin, published):
    url, samples = published([30], 100 * KB, COMPRESSORS["zstd"])
    dataset = IndexedShardDataset(url, cache=cache)
    assert in_forks(2, lambda _: plain(dataset.__getitems__([29, 3]))) == [samples[29:2:-26]] * 2
    assert plain(dataset) == samples
    assert len(origin.requests("/0.tar")) == 1
    assert cache.verify().ok  # It also writes what the workers left in the backlog.
    assert 6 * MB * 0.95 < cache.stats().disk.used < 8 * MB


@pytest.mark.parametrize("pack", [bytes, COMPRESSORS["zstd"]])
def test_damage_to_cached_copies_and_a_cleared_cache(open_cache, directory, origin, pack):
    cache = open_cache(shared=0)
    [url], samples = serve(origin, [90], 100 * KB, pack)
    dataset = IndexedShardDataset(url, cache=cache)
    dataset[0]
    copy = max(own_folder(directory).rglob("*"), key=lambda path: path.stat().st_size)
    os.truncate(copy, 5 * MB)
    assert plain(dataset) == samples
    cache.clear()
    assert plain(pickle.loads(pickle.dumps(dataset))) == samples


def test_a_manifest_that_no_longer_fits(cache, origin, published):
    url, _ = published([3, 3])
    origin.add("/0.tar", shard_of(samples_of(3, prefix="new")))
    dataset = IndexedShardDataset(url, cache=cache)
    with pytest.raises(CorruptDataError, match="aiocache index"):
        dataset[0]
    origin.add("/shards.idx", origin.objects["/shards.idx"][::-1])
    with pytest.raises(CorruptDataError, match="not the index that was written"):
        dataset[4]


def test_a_manifest_works_where_it_was_written_and_in_wids(cache, origin, tmp_path, published):
    _, samples = published([3, 4])
    remote = write_manifest(cache, origin.base + "/{0,1}.tar", tmp_path / "remote.json")
    assert remote[2:] == (2, 7)
    for manifest in (tmp_path / "shards.json", remote.manifest):
        assert plain(IndexedShardDataset(manifest, cache=cache)) == samples
    beside = shutil.copy(tmp_path / "shards.json", tmp_path / "shards")
    theirs = wids.ShardListDataset(beside, localname=str, transformations=[], keep=True)
    assert (len(theirs), theirs[5][".jpg"].read()) == (7, samples[5]["jpg"])


def test_a_failed_manifest_leaves_the_old_one_and_no_secret_is_written(cache, origin, tmp_path):
    [url], _ = serve(origin, [2])
    (folder := tmp_path / "out").mkdir()
    signed = (
        url.replace("://", "://me:hunter2@") + f"?X-Amz-Signature={0:064}&X-Amz-Credential=hunter2"
    )
    write_manifest(cache, signed, folder / "m.json")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert b"hunter2" not in b"".join(before.values())
    with pytest.raises(NotFoundError):
        write_manifest(cache, [url, origin.base + "/gone.tar"], folder / "m.json")
    with pytest.raises(ValueError, match="secret"):
        write_manifest(cache, url + "?token=hunter2", folder / "m.json")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_wids_lists(cache, origin):
    urls, samples = serve(origin, [2, 3, 4])
    inner = {"shardlist": [{"url": "../1.tar", "nsamples": 3}]}
    origin.add("/more/inner.json", json.dumps(inner).encode("utf-16"))
    wrong = {"shardlist": [{"url": "2.tar", "nsamples": 5}], "base": origin.base}
    top = {
        "wids_version": 1,
        "shardlist": [{"url": urls[0], "nsamples": 2}],
        "datasets": [{"source_url": "more/inner.json"}, wrong],
    }
    dataset = IndexedShardDataset(origin.add("/a.json", json.dumps(top).encode()), cache=cache)
    assert (len(dataset), len(origin.log)) == (10, 2)
    assert plain(dataset[n] for n in range(5)) == samples[:5]
    with pytest.raises(FormatError, match="has 4 samples, but was counted at 5"):
        dataset[5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<html>", "starts with '<html>'"),
        ("[]", "shardlist"),
        ('{"shardlist": []}', "no shards"),
        ('{"shardlist": [{"url": "a.tar"}]}', "nsamples"),
        ('{"shardlist": [{"url": "pipe:true", "nsamples": 1}]}', "only a local manifest"),
        ('{"shardlist": [{"url": "file:///a.tar", "nsamples": 1}]}', "only a local manifest"),
        ('{"datasets": [{"source_url": "a.json"}]}', "only one level deep"),
        ('{"shardlist": [], "aiocache": {"format": 2}}', "format 2.*Upgrade"),
    ],
)
def test_bad_manifests(open_cache, origin, text, message):
    cache, url = open_cache(allow_pipe=True), origin.add("/a.json", text.encode())
    with pytest.raises(FormatError, match=message):
        IndexedShardDataset(url, cache=cache)
    assert not cache.contains(url)


@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_a_manifest_over_the_limit_is_refused_before_it_has_arrived(
    cache, origin, monkeypatch, framing
):
    monkeypatch.setattr("aiocache.datasets._shards.manifest._LARGEST", MB)
    resume = threading.Event()
    url = origin.add("/a.json", b" " * 12 * MB)
    origin.always["*"] = Reply(framing=framing, pause_at=10 * MB, resume=resume, ranges=False)
    with pytest.raises(FormatError, match="over the limit"):
        IndexedShardDataset(url, cache=cache)
    assert cache.stats().downloads == 0
    resume.set()


def test_an_error_that_is_kept_in_a_cycle_can_be_collected(directory, tmp_path):
    (path := tmp_path / "a.tar").write_bytes(shard_of(samples_of(3)))
    code = """
        import gc, os, sys
        from aiocache import CorruptDataError, SyncCache
        from aiocache.datasets import IndexedShardDataset

        def read():
            try:
                dataset[1]
            except CorruptDataError as error:
                kept = error
            return type(kept).__name__

        dataset = IndexedShardDataset(sys.argv[2], cache=SyncCache(sys.argv[1]))
        dataset[0]
        os.truncate(sys.argv[2], 0)
        name = read()
        gc.collect()
        print(name)
    """
    assert run_python(code, directory, path) == "CorruptDataError\n"


def test_bad_shards_and_samples(cache, origin):
    urls, samples = serve(origin, [4, 4])
    origin.add("/1.tar", origin.objects["/1.tar"][:4096])
    with pytest.raises(FormatError, match=r"1\.tar, offset 4096"):
        IndexedShardDataset(urls, cache=cache)
    assert not cache.contains(urls[1])
    with pytest.raises(FormatError):
        IndexedShardDataset(urls[1], cache=cache, on_error="substitute")
    before = cache.stats().bad_samples
    dataset = IndexedShardDataset(
        urls, cache=cache, transform=lambda s: 6 // int(s["cls"]), on_error="substitute"
    )
    assert len(dataset) == len(samples) // 2
    assert dataset[0] in (6, 3, 2)
    assert cache.stats().bad_samples == before + 2
