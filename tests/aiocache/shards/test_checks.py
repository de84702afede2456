"""What a stream makes sure of before it gives out a shard's samples."""

import gzip
import json
import lzma
import os
import threading

import pytest
import webdataset
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from aiocache import Cache, CorruptDataError, FormatError
from aiocache._formats.tar_keys import KeyLog
from aiocache._formats.tar_samples import NamingRules
from aiocache.datasets import IndexedShardDataset, ShardDataset, aiter_samples, iter_samples
from aiocache.datasets._shards import checks
from aiocache.datasets._shards.index import ListingWriter, SampleTable, build_table
from aiocache.datasets._shards.tools import write_manifest
from tests.origin import Reply
from tests.shards import COMPRESSORS, key_of, plain, publish, samples_of, serve, shard_of, tar_of
from tests.support import KB, MB, in_forks, until

STREAMS = [iter_samples, ShardDataset]
PACKS = {
    "gzip": lambda data: gzip.compress(data, 0),
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}


@pytest.fixture
def scans(monkeypatch, tmp_path):
    """The names of the shards that any process has passed over to check them."""
    real, log = checks._pass_over, tmp_path / "scans"
    log.touch()

    async def logged(listed, *rest):
        fits = await real(listed, *rest)
        with log.open("a") as file:
            file.write(f"{listed.url.rpartition('/')[2]}\n")
        return fits

    monkeypatch.setattr(checks, "_pass_over", logged)
    return lambda: sorted(log.read_text().split())


def damaged(pack):
    """Random bytes are stored as they are, so only the checksum can tell."""
    samples = samples_of(30, 100 * KB)
    data = bytearray(PACKS[pack](shard_of(samples)))
    middles = (data.find(sample["jpg"][50 * KB :][:16]) for sample in samples[2:])
    data[next(at for at in middles if at > 0)] ^= 1
    return bytes(data)


def downloads(origin, path):
    return sum(seen.status in (200, 206) for seen in origin.requests(path))


def until_error(samples, kind, message):
    found = []
    with pytest.raises(kind, match=message):
        found.extend(samples)
    return found


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("pack", PACKS)
def test_a_damaged_compressed_shard_gives_no_sample(cache, origin, tmp_path, stream, pack):
    (tmp_path / "bad").write_bytes(data := damaged(pack))
    [good], samples = serve(origin, [3])
    for bad in (origin.add("/bad", data), tmp_path / "bad"):
        assert until_error(stream(bad, cache=cache), FormatError, "cannot be unpacked") == []
        assert not cache.contains(bad)
        before = cache.stats().bad_samples
        assert plain(stream([bad, good], cache=cache, on_error="skip")) == samples
        assert cache.stats().bad_samples == before + 1


def test_a_rank_that_reads_only_the_start_of_a_damaged_shard_hears_of_it(cache, origin):
    listed = {"shardlist": [{"url": origin.add("/bad", damaged("gzip")), "nsamples": 30}]}
    manifest = origin.add("/set.json", json.dumps(listed).encode())
    dataset = ShardDataset(manifest, cache=cache, rank=0, world_size=3)
    assert until_error(dataset, FormatError, "cannot be unpacked") == []


@pytest.mark.parametrize("pack", [bytes, PACKS["gzip"]], ids=["plain", "gzip"])
async def test_awaited_streams_check_too(directory, origin, pack):
    manifest, keys = publish(origin, [200, 3, 3], 10 * KB, pack)
    urls = [origin.add("/bad", damaged("gzip")), manifest]
    async with Cache(directory) as cache:
        found = [each async for each in aiter_samples(urls, cache=cache, on_error="skip")]
    assert list(map(key_of, found)) == keys


def test_a_machine_checks_a_shard_once(open_cache, origin, scans):
    cache = open_cache()
    urls, samples = serve(origin, [200, 200], 10 * KB, COMPRESSORS["gzip"])
    assert all(in_forks(4, lambda _: plain(iter_samples(urls, cache=cache)) == samples))
    cache.invalidate(urls[0])
    assert plain(ShardDataset(urls, cache=open_cache())) == samples
    assert sum(1 for _ in iter_samples(urls, cache=cache, select=lambda name: "cls" in name)) == 400
    assert scans() == ["0.tar", "1.tar"]


def test_a_shard_that_was_indexed_or_streamed_whole_is_not_checked_again(cache, origin, scans):
    urls, samples = serve(origin, [5], pack=gzip.compress)
    assert plain(ShardDataset(urls, cache=cache, index=True)) == samples
    [url], samples = serve(origin, [200], 10 * KB)
    cache.invalidate(url)
    origin.scripts["/0.tar"] = [Reply(pause_at=512 * KB, resume=(resume := threading.Event()))]
    next(stream := iter_samples(url, cache=cache, check_first=False))
    resume.set()
    assert plain(stream) == samples[1:]
    assert plain(iter_samples(url, cache=cache)) == samples and scans() == []


def test_the_next_shard_is_checked_while_this_one_is_read(cache, origin, scans):
    urls, samples = serve(origin, [5, 5, 5], pack=gzip.compress)
    first = next(stream := iter_samples(urls, cache=cache))
    until(lambda: scans() == ["0.tar", "1.tar"])
    assert plain([first, *stream]) == samples
    assert len(scans()) == len(origin.log) == 3


def test_checking_ahead_stops_with_its_reader(cache, origin):
    urls, _ = serve(origin, [5, 300], 10 * KB, COMPRESSORS["gzip"])
    origin.scripts["/1.tar"] = [Reply(pace=(KB, 0.02))]
    next(stream := iter_samples(urls, cache=cache))
    until(lambda: origin.requests("/1.tar") and origin.requests("/1.tar")[0].sent > 2 * KB)
    stream.close()
    origin.wait_for(lambda: not origin.active, 10)


def unsorted(count):
    return tar_of([(f"{n}.{kind}", b"x") for kind in ("jpg", "cls") for n in range(count)])


@pytest.mark.parametrize(
    "place", ["local", "cached", "downloading", "gzip", "manifest", "old manifest"]
)
def test_members_that_lie_apart_are_found_before_any_sample(open_cache, origin, tmp_path, place):
    cache, data = open_cache(), unsorted(5000)
    (url := tmp_path / "a.tar").write_bytes(data)
    if place == "cached":
        cache.prefetch([url := origin.add("/a.tar", data)])
    elif place == "downloading":
        url = origin.add("/a.tar", data, Reply(pause_at=512 * KB, resume=(go := threading.Event())))
        threading.Timer(0.3, go.set).start()
    elif place == "gzip":
        url = origin.add("/a.tar", gzip.compress(data, 1))
    elif "manifest" in place:
        write_manifest(cache, url, tmp_path / "a.json")
        text = (tmp_path / "a.json").read_text()
        text = text.replace("aiocache_whole", "unknown") if "old" in place else text
        origin.add("/a.tar", data)
        origin.always["/a.tar"] = Reply(pause_at=512 * KB, resume=threading.Event())
        origin.add("/a.idx", (tmp_path / "a.idx").read_bytes())
        url = origin.add("/a.json", text.encode())
    for stream in STREAMS:
        assert until_error(stream(url, cache=cache), FormatError, "not next to each other") == []
    assert list(iter_samples(url, cache=cache, on_error="skip")) == []


def test_the_naming_decides_what_lies_apart(cache, tmp_path):
    (path := tmp_path / "a.tar").write_bytes(unsorted(20))
    assert len(list(iter_samples(path, cache=cache, select=lambda name: "jpg" in name))) == 20
    assert len(list(iter_samples(path, cache=cache, rename=lambda name: name[-3:] + name))) == 40
    path.write_bytes(tar_of([(name, b"") for name in ("a1.jpg", "b1.jpg", "a2.cls")]))
    assert len(list(iter_samples(path, cache=cache))) == 3
    joining = iter_samples(path, cache=cache, rename=lambda name: name[0] + name[2:])
    assert until_error(joining, FormatError, "'a' are not next to each other") == []


def appended_to():
    names = [f"{n}.{kind}" for n in range(1500) for kind in ("cls", "jpg")]
    return tar_of([*((name, b"") for name in names), ("700.txt", b"")])


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("on_error", ["raise", "skip", webdataset.ignore_and_continue])
def test_a_downloading_shard_that_was_appended_to_gives_no_sample(
    cache, origin, stream, on_error, monkeypatch
):
    go, real = threading.Event(), checks._pass_over
    monkeypatch.setattr(checks, "_pass_over", lambda *given: go.set() or real(*given))
    url = origin.add("/a.tar", appended_to(), Reply(pause_at=512 * KB, resume=go))
    samples = stream(url, cache=cache, on_error=on_error)
    if on_error == "raise":
        assert until_error(samples, FormatError, "'700' are not next") == []
    else:
        assert list(samples) == [] and cache.stats().bad_samples == 1


def test_an_unchecked_shard_reports_a_key_that_comes_back_from_any_distance(cache, origin):
    data = appended_to()
    resume = threading.Event()
    url = origin.add("/a.tar", data, Reply(pause_at=512 * KB, resume=resume))
    next(stream := iter_samples(url, cache=cache, check_first=False))
    resume.set()
    until_error(stream, FormatError, f"offset {3000 * 512}: .*'700' are not next")


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("kinds", [["jpg"], ["cls jpg", "cls jpg txt"]])
@pytest.mark.parametrize("budget", [None, MB])
def test_a_sound_shard_that_is_waited_for_is_downloaded_once(
    open_cache, origin, stream, kinds, budget
):
    samples = [
        {"__key__": str(n), **dict.fromkeys(kinds[n % len(kinds)].split(), b"%d" % n * KB)}
        for n in range(3000)
    ]
    go = threading.Event()
    url = origin.add("/a.tar", shard_of(samples), Reply(pause_at=512 * KB, resume=go))
    threading.Timer(0.2, go.set).start()
    cache = open_cache(shared=budget, disk=budget)
    assert plain(stream(url, cache=cache)) == samples
    assert len(origin.log) == 1


@given(
    st.lists(
        st.tuples(
            st.integers(0, 40), st.integers(1, 12), st.sampled_from(["jpg cls", "cls", "jpg"])
        )
    ),
    st.sampled_from(["", "./", "v1.0/"]),
    st.integers(1, 40),
)
def test_a_stream_and_an_index_agree_on_what_lies_apart(runs, folder, step):
    names = [
        f"{folder}{key}.{kind}"
        for first, count, kinds in runs
        for key in range(first, first + count)
        for kind in kinds.split()
    ]
    heads, writer, log = list(range(len(names))), ListingWriter(), KeyLog(NamingRules())
    writer.add(names, heads, [head + 1 for head in heads], heads, heads)
    table = SampleTable(memoryview(build_table(writer.finish(0, False, ""), NamingRules(), "")))
    for at in range(0, len(names), step):
        log.add(names[at : at + step], heads[at : at + step])
        log.apart(False)
    assert (log.apart(True) is not None) == table.is_scattered
    assert table.is_scattered or log.samples == table.count


def relabelled(count, size):
    """A published shard with one label changed, and so of the same size and count."""
    samples = samples_of(count, size, "s000-")
    samples[-2]["cls"] = b"X" * len(samples[-2]["cls"])
    return shard_of(samples)


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("place", ["downloading", "cached", "local", "gzip"])
def test_a_manifest_that_no_longer_fits_is_an_error(cache, origin, tmp_path, stream, place):
    pack = PACKS["gzip"] if place == "gzip" else bytes
    manifest, _ = publish(origin, [200], 10 * KB, pack)
    resume = threading.Event()
    url = origin.add("/set/000.tar", pack(relabelled(200, 10 * KB)))
    if place == "downloading":
        origin.scripts["/set/000.tar"] = [Reply(pause_at=512 * KB, resume=resume)]
    elif place == "cached":
        cache.prefetch([url])
    elif place == "local":
        for name in ("000.tar", "set.idx", "set.json"):
            (manifest := tmp_path / name).write_bytes(origin.objects[f"/set/{name}"])
    samples = (resume.set() or each for each in stream(manifest, cache=cache))
    found = until_error(samples, CorruptDataError, "000.tar has changed.*manifest again")
    assert plain(found) == samples_of(200, 10 * KB, "s000-")[: len(found)]
    assert bool(found) == (place == "downloading")


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("entry", [{"nsamples": 4}, {"nsamples": 5, "filesize": 999}])
def test_a_wids_list_that_no_longer_fits_is_an_error(cache, origin, stream, entry):
    [url], _ = serve(origin, [5])
    manifest = origin.add("/a.json", json.dumps({"shardlist": [{"url": url, **entry}]}).encode())
    found = until_error(stream(manifest, cache=cache), (FormatError, CorruptDataError), "manifest")
    assert len(found) < 5


def test_a_resumed_buffer_is_checked_against_the_manifest(open_cache, origin):
    manifest, _ = publish(origin, [6])
    dataset = ShardDataset(manifest, cache=(cache := open_cache()), shuffle=True)
    next(iter(dataset))
    state = dataset.state_dict()
    cache.clear()
    samples = [{**each, "cls": b"X"} for each in samples_of(6, 100, "s000-")]
    origin.add("/set/000.tar", shard_of(samples))
    resumed = ShardDataset(manifest, cache=cache, shuffle=True)
    resumed.load_state_dict(state)
    assert until_error(resumed, CorruptDataError, "has changed") == []


def test_a_local_shard_rewritten_with_its_size_and_time_is_indexed_again(cache, tmp_path):
    for key in "ab":
        (path := tmp_path / "a.tar").write_bytes(tar_of([(f"{key}.x", b"")]))
        os.utime(path, (1, 1))
        assert key_of(IndexedShardDataset(path, cache=cache)[0]) == key
        changed = path.stat().st_ctime_ns
        until(lambda: (tmp_path / "t").touch() or (tmp_path / "t").stat().st_ctime_ns > changed)  # noqa: B023


def indexed(urls, **options):
    dataset = IndexedShardDataset(urls, **options)
    return [dataset[n] for n in range(len(dataset))]


@pytest.mark.parametrize("read", [*STREAMS, indexed])
@pytest.mark.parametrize("pack", [bytes, PACKS["gzip"]], ids=["plain", "gzip"])
@pytest.mark.parametrize("bad", ["shard", "listed shard", "manifest"])
def test_a_bad_cached_copy_is_fetched_once_more(cache, origin, read, pack, bad):
    manifest, keys = publish(origin, [20], pack=pack)
    path = "/set/set.json" if bad == "manifest" else "/set/000.tar"
    # It has the right one's ETag, so the source confirms it.
    origin.scripts[path] = [Reply(body=origin.objects[path][:-9000][:9000] or b"{")]
    cache.get(origin.base + path)
    urls = origin.base + path if bad == "shard" else manifest
    assert list(map(key_of, read(urls, cache=cache))) == keys
    assert downloads(origin, path) == 2


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("fault", ["cut", "header", "gzip"])
def test_a_shard_that_is_truly_bad_is_downloaded_twice_in_a_job(cache, origin, stream, fault):
    data = shard_of(samples_of(30, 100 * KB))
    data = {"cut": data[:-9999], "header": b"x".join([data[:206_000], data[206_000:]])}.get(fault)
    urls = [*serve(origin, [3])[0], origin.add("/bad", data or damaged("gzip"))][::-1]
    dataset = stream(urls, cache=cache, on_error="skip")
    epochs = [list(dataset)]
    for _ in range(4):
        is_once = stream is iter_samples
        epochs.append(list(stream(urls, cache=cache, on_error="skip") if is_once else dataset))
    assert epochs == [epochs[0]] * 5 and downloads(origin, "/bad") == 2
    assert cache.stats().bad_samples == 5


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_substitutes_for_a_changed_shard_do_not_download_it_each_time(cache, origin, pack):
    manifest, _ = publish(origin, [12, 60], pack=pack)
    cache.prefetch([origin.add("/set/000.tar", pack(shard_of(samples_of(12, 100, "new"))))])
    dataset = IndexedShardDataset(manifest, cache=cache, transform=key_of, on_error="substitute")
    assert all(key.startswith("s001") for key in dataset.__getitems__(list(range(71, -1, -1))))
    assert downloads(origin, "/set/000.tar") == 2


def test_a_page_that_is_skipped_does_not_outlive_its_fault(cache, origin):
    page = Reply(body=b"<html>Sign in")
    url = origin.add("/a.tar", shard_of(samples_of(2)), page, page, page)
    dataset = ShardDataset(url, cache=cache, on_error="skip")
    assert [len(list(iter(dataset))) for _ in range(4)] == [0, 0, 0, 2]


def test_a_handler_that_raises_leaves_no_bad_shard(cache, origin):
    url = origin.add("/a.tar", shard_of(samples_of(20))[:9000])
    for stream in STREAMS:
        samples = stream(url, cache=cache, on_error=webdataset.reraise_exception)
        assert until_error(samples, FormatError, "cut short") and not cache.contains(url)
