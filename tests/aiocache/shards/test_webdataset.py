import functools
import gzip
import os
import pickle
import threading
from pathlib import Path

import pytest
import webdataset as wds

from aiocache import FetchError, FormatError, SyncCache
from aiocache import webdataset as ours
from tests.origin import Reply, content
from tests.shards import COMPRESSORS, key_of, plain, samples_of, serve, shard_of, tar_of
from tests.support import MB, allocated, in_forks, own_folder


@pytest.fixture(autouse=True)
def _wds_cache(monkeypatch, directory):
    monkeypatch.setenv("WDS_CACHE", str(directory))
    yield
    ours._release_all()
    while ours._handles:
        ours._handles.popitem()[1].close()


def test_as_a_stage_of_a_pipeline(origin, directory):
    urls, samples = serve(origin, [3, 4], pack=COMPRESSORS["zstd"])
    stage = pickle.loads(pickle.dumps(ours.cached_tarfile_to_samples(cache_dir=directory)))
    pipeline = wds.DataPipeline(
        wds.SimpleShardList(urls), wds.split_by_worker, stage, wds.decode(only="cls")
    )
    expected = [{**sample, "cls": int(sample["cls"])} for sample in samples]
    loader = wds.WebLoader(pipeline, batch_size=None, num_workers=2)
    assert sorted(plain(loader), key=key_of) == expected
    assert plain(pipeline) == expected
    assert len(origin.log) == 2


def test_the_opener_feeds_webdatasets_own_stages(origin, tmp_path):
    urls, samples = serve(origin, [3, 4])
    (tmp_path / "1.tar").write_bytes(origin.objects["/1.tar"])
    page = origin.add("/page.tar", b"<html>Sign in")

    def pipeline(**options):
        return wds.DataPipeline(
            wds.SimpleShardList([urls[0], page, f"pipe:cat {tmp_path}/1.tar"]),
            functools.partial(ours.cached_url_opener, **options),
            wds.tariterators.tar_file_expander,
            wds.tariterators.group_by_keys,
        )

    assert plain(pipeline(handler=wds.ignore_and_continue)) == samples
    assert plain(pipeline(handler=wds.ignore_and_stop)) == samples[:3]
    with pytest.raises(FormatError, match=r"HTML document.*Sign in"):
        list(pipeline())
    assert (len(origin.requests("/0.tar")), len(origin.requests("/page.tar"))) == (1, 3)
    [opened] = ours.cached_url_opener([{"url": page, "own": 1}], validator=None)
    with opened["stream"] as stream:
        assert (stream.read(), opened["own"]) == (b"<html>Sign in", 1)


def test_an_open_stream_outlasts_eviction(origin, cache):
    url = origin.add("/a", content(9 * MB))
    [opened] = ours.cached_url_opener([{"url": url}], validator=None)
    cache.clear()
    with opened["stream"] as stream:
        assert stream.read() == content(9 * MB)


def test_always_caches_local_files(tmp_path):
    (path := tmp_path / "a{.tar").write_bytes(shard_of(samples := samples_of(2)))
    source = [{"url": str(path)}]
    assert ours.get_file_cached(path) == str(path)
    assert plain(ours.cached_tarfile_samples(source, always=True)) == samples
    path.unlink()
    assert plain(ours.cached_tarfile_samples(source, always=True)) == samples
    assert list(ours.cached_tarfile_samples(source, wds.ignore_and_continue)) == []
    with pytest.raises(FileNotFoundError):
        list(ours.cached_tarfile_samples(source))


@pytest.mark.parametrize("size", [100, 9 * MB])
def test_a_path_lasts_until_the_next_call(origin, directory, size):
    url = origin.add("/a.tar", content(size))
    path = Path(ours.get_file_cached(url))
    with SyncCache(directory) as cache:
        cache.clear()
    assert path.read_bytes() == content(size)


@pytest.mark.parametrize("size", [MB, 9 * MB])
def test_paths_last_while_the_budget_allows(origin, directory, size):
    objects, budget = origin.add_many(16, size), 12 * size
    paths = [Path(ours.get_file_cached(url, cache_size=budget)) for url in [*objects][:5]]
    assert [path.read_bytes() for path in paths] == [*objects.values()][:5]
    paths = [Path(ours.get_file_cached(url, cache_size=budget)) for url in objects]
    assert paths[-1].exists() and sum(map(Path.exists, paths)) <= 12
    ours._release_all()
    assert not list((own_folder(directory) / "leases").iterdir())


def test_the_paths_of_a_killed_process_are_removed(origin, directory):
    url = origin.add("/a.tar", b"data")
    [left] = in_forks(1, lambda _: (ours.get_file_cached(url), ours._kept.clear())[0])
    ours.get_file_cached(url)
    assert not os.path.exists(os.path.dirname(left))


@pytest.mark.parametrize("opener", [ours.FileCache, ours.StreamingOpen])
def test_todays_openers_in_a_pipeline(origin, opener):
    urls, samples = serve(origin, [3, 4])
    stage = pickle.loads(pickle.dumps(opener(handler=wds.ignore_and_continue)))
    pipeline = wds.DataPipeline(
        wds.SimpleShardList([f"{origin.base}/none.tar", *urls]),
        stage,
        wds.tariterators.tar_file_expander,
        wds.tariterators.group_by_keys,
    )
    for _ in range(2):
        origin.log.clear()
        assert list(map(key_of, pipeline)) == list(map(key_of, samples))
    assert [seen.status for seen in origin.log] == [404]


def test_a_file_cache_gives_paths_and_refuses_what_is_no_tar(origin):
    cache, data = ours.FileCache(), shard_of(samples_of(2))
    path = cache.get_file(url := origin.add("/a.tar", data))
    [item] = cache([url])
    with item["stream"] as stream:
        assert stream.read() == Path(path).read_bytes() == data and item["local_path"] == path
    assert ours.check_tar_format(fname=path) and "tar" in ours.get_filetype(fname=path)
    with pytest.raises(ValueError, match="validator refused"):
        cache.get_file(page := origin.add("/b.tar", b"Sign in"))
    with pytest.raises(ValueError, match="not a tar"):
        list(ours.cached_tarfile_samples([{"url": page}]))


def test_cleanup_keeps_to_its_interval(origin, directory, cache):
    cleaner, url = ours.LRUCleanup(directory, 0), origin.add("/a", content(9 * MB))
    for is_kept in (False, True):
        cache.prefetch([url])
        cleaner.cleanup()
        assert cache.contains(url) == is_kept


@pytest.mark.parametrize(
    "url", ["https://h/a/b/c.tar?x=1", "s3://b/c.tar", "/a/c.tar", "pipe:curl " + "x /" * 99]
)
def test_cache_names_are_webdatasets(url):
    for ndir in range(3):
        assert ours.url_to_cache_name(url, ndir) == wds.cache.url_to_cache_name(url, ndir)


def test_keys(tmp_path):
    first, second = (f"pipe:echo {word} # https://host/a.tar" for word in ("one", "two"))

    def read(spec, **options):
        return Path(ours.get_file_cached(spec, **options)).read_text()

    assert [read(first), read(second)] == ["one\n", "two\n"]
    assert [read(each, url_to_name=ours.pipe_cleaner) for each in (first, second)] == ["one\n"] * 2
    assert (
        ours.pipe_cleaner("pipe:curl -s 'https://host/a.tar?v=1'|cat") == "https://host/a.tar?v=1"
    )
    assert ours.pipe_cleaner("pipe:aws s3 cp s3://bucket/a.tar -") == "s3://bucket/a.tar"
    assert ours.pipe_cleaner("pipe:cat a.tar") == "cat a.tar"
    assert ours.pipe_cleaner("a.tar") == "a.tar"


def test_the_environment(origin, directory, monkeypatch, capsys):
    monkeypatch.setenv("WDS_CACHE_SIZE", "5e7")
    monkeypatch.setenv("WDS_VERBOSE_CACHE", "1")
    url = origin.add("/a.tar", b"data")
    for _ in range(2):
        assert ours.get_file_cached(url + "?token=hunter2").startswith(str(directory))
    assert capsys.readouterr().err == f"# downloading {url}?token=***\n# opening {url}?token=***\n"
    with SyncCache(directory) as cache:
        assert cache.stats().disk.budget == 50_000_000


def test_lru_cleanup_deletes_only_what_is_ours(origin, directory, cache):
    urls = [origin.add(f"/{n}", content((9 + n) * MB)) for n in range(3)]
    cache.prefetch([small := origin.add("/small", b"small")])
    for url in [*urls, urls[0]]:
        cache.prefetch([url])
    (stranger := directory / "notes.tar").write_bytes(b"mine")
    ours.lru_cleanup(directory, 21 * MB)
    assert list(map(cache.contains, [small, *urls])) == [False, True, False, True]
    ours.lru_cleanup(directory, 12 * MB, keyfn=os.path.getsize)
    assert list(map(cache.contains, urls)) == [False, False, True]
    ours.lru_cleanup(directory, 0)
    assert allocated(own_folder(directory).rglob("*")) < MB
    assert stranger.read_bytes() == b"mine"
    ours.lru_cleanup(directory / "absent", 0)
    assert not (directory / "absent").exists()


def test_download_is_whole_or_nothing(origin, tmp_path, quick_retries):
    (folder := tmp_path / "out").mkdir()
    ours.download(origin.add("/a", content(5000)), folder / "a", chunk_size=999)
    origin.always["/b"] = Reply(cut=100, ranges=False)
    with pytest.raises(FetchError):
        ours.download(origin.add("/b", content(9000)), folder / "a")
    assert [path.read_bytes() for path in folder.iterdir()] == [content(5000)]


def test_file_types_go_by_content(tmp_path):
    shard, path = shard_of(samples_of(2)), tmp_path / "named.jpg"
    for data, kind in [
        (shard, "POSIX tar archive"),
        (COMPRESSORS["gzip"](shard), "POSIX tar archive (gzip compressed data)"),
        (COMPRESSORS["bz2"](shard), "POSIX tar archive (bzip2 compressed data)"),
        (gzip.compress(b"text"), "gzip compressed data"),
        (b"\n<!DOCTYPE HTML>", "HTML document"),
        (b"x" + shard[1:], "data"),
        (b"", "empty"),
    ]:
        path.write_bytes(data)
        assert (ours.get_filetype(path), ours.check_tar_format(path)) == (kind, "tar" in kind)


def test_the_opener_fetches_a_refused_copy_once_more_in_a_job(origin, cache):
    def opened(url):
        items = ours.cached_url_opener([{"url": url}], wds.ignore_and_continue)
        return [item["stream"].close() for item in items]

    cache.get(url := origin.add("/a.tar", shard_of(samples_of(2)), Reply(body=b"no tar")))
    assert len(opened(url)) == 1
    assert [opened(origin.add("/bad", b"no tar")) for _ in range(4)] == [[]] * 4
    assert len(origin.requests("/bad")) == 2


def test_the_stage_gives_no_part_of_a_sample_while_its_shard_downloads(origin, directory):
    members = [(f"{n}.{kind}", bytes(5000)) for n in range(200) for kind in ("cls", "jpg")]
    data, go = tar_of([*members, ("0.txt", b"")]), threading.Event()
    url = origin.add("/a.tar", data, Reply(pause_at=1 << 20, resume=go))
    threading.Timer(0.3, go.set).start()
    stream = ours.cached_tarfile_to_samples(cache_dir=directory)([{"url": url}])
    with pytest.raises(FormatError, match="'0' are not next to each other"):
        next(stream)
