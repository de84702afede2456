import gzip
import io
import pickle
import threading
import zipfile

import fsspec
import pandas as pd
import pyarrow.parquet as pq
import pytest

import aiocache.fsspec
from aiocache import FetchError, HttpOptions, NotFoundError
from aiocache.fsspec import AiocacheFileSystem
from tests.origin import Reply, content
from tests.support import KB, MB, in_forks, run_python

FRAME = pd.DataFrame({"n": range(1000), "text": [f"é{n}" for n in range(1000)]})


@pytest.fixture(autouse=True)
def _close_shared_handles(directory):
    yield
    while aiocache.fsspec._shared:
        aiocache.fsspec._shared.pop()[1].close()


@pytest.fixture
def fs(cache):
    return fsspec.filesystem("aiocache", cache=cache)


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def test_surface():
    assert aiocache.fsspec.__all__ == ["AiocacheFileSystem"]


def test_a_fresh_interpreter_needs_no_import_and_a_second_no_download(origin):
    code = """
        import sys
        import fsspec, pandas, pyarrow.parquet
        csv, parquet, archive = (f"aiocache::{url}" for url in sys.argv[1:])
        with fsspec.open(csv, "rt", compression="infer") as file:
            assert file.readline() == "n,text\\n"
        frames = [pandas.read_csv(csv, compression="gzip"), pandas.read_parquet(parquet)]
        frames.append(pandas.read_csv(f"aiocache://{sys.argv[1]}"))
        frames.append(pandas.read_csv(f"zip://inner::{archive}"))
        fs, path = fsspec.url_to_fs(parquet)
        frames.append(pyarrow.parquet.read_table(path, filesystem=fs).to_pandas())
        print([(len(frame), frame.text[999]) for frame in frames])
    """
    csv = FRAME.to_csv(index=False).encode()
    urls = [
        origin.add("/t.csv.gz", gzip.compress(csv)),
        origin.add("/t.parquet", FRAME.to_parquet()),
        origin.add("/t.zip", zipped(inner=csv)),
    ]
    assert run_python(code, *urls) == f"{[(1000, 'é999')] * 5}\n"
    origin.log.clear()
    assert run_python(code, *urls) == f"{[(1000, 'é999')] * 5}\n"
    assert [seen.status for seen in origin.log] == [304] * 3


@pytest.mark.parametrize("prefix", ["aiocache::", "aiocache://"])
@pytest.mark.parametrize("path", ["/a", "/a/", "/a?x=[1]&y=*", "/a%20b"])
def test_urls_reach_the_server_as_they_are(origin, prefix, path):
    url = origin.add(path, b"data")
    with fsspec.open(prefix + url) as one, fsspec.open_files(prefix + url) as [other]:
        assert one.read() == other.read() == one.fs.cat(url) == b"data"
    assert [seen.path for seen in origin.log] == [path]


def test_files_seek_and_pickle_and_are_read_while_they_download(origin, fs):
    data, resume = content(12 * MB), threading.Event()
    with fs.open(origin.add("/big", data, Reply(pause_at=4 * MB, resume=resume))) as file:
        assert (file.read(10), file.size, file.info()["type"]) == (data[:10], len(data), "file")
        resume.set()
        file.seek(-100, 2)
        with pickle.loads(pickle.dumps(file)) as copy:
            assert copy.read() == file.read() == data[-100:]
        copy.fs.cache.close()
    assert file.closed


def test_many_urls_share_one_handle_but_not_across_credentials(origin):
    urls = list(origin.add_many(20, KB))
    assert len({fsspec.open(f"aiocache::{url}").fs.cache for url in urls}) == 1
    for url, token in zip(urls, "ab", strict=False):
        http = {"headers": {origin.base: {"Authorization": token}}}
        for given in (http, HttpOptions(**http)):
            with fsspec.open(f"aiocache::{url}", aiocache={"http": given}) as file:
                file.read()
    assert [seen.headers["authorization"] for seen in origin.log] == ["a", "b"]
    assert len(aiocache.fsspec._shared) == 3


def test_options_reach_the_cache_through_a_chain(origin, cache, directory):
    url = origin.add("/t.zip", zipped(a=b"inside"))
    chain, options = f"zip://a::aiocache::{url}", {"directory": directory, "offline": True}
    with pytest.raises(FetchError, match="offline"):
        fsspec.open(chain, aiocache=options).open()
    cache.prefetch([url])
    with fsspec.open(chain, aiocache=options) as file:
        assert file.read() == b"inside"


def test_cat_and_cat_ranges_are_concurrent(origin, fs):
    objects = origin.add_many(8, KB)
    origin.always["*"] = Reply(wait=threading.Barrier(8))
    found = fs.cat_ranges(list(objects), range(8), 100, on_error="raise")
    assert found == [data[n:100] for n, data in enumerate(objects.values())]
    assert fs.cat(list(objects)) == objects
    assert fs.sizes(origin.add_many(8, 5, "/other")) == [5] * 8


def test_ranges_work_as_slices(origin, fs):
    data = content(1000)
    url, edges = origin.add("/a", data), [None, 0, 7, -7, 999, 5000, -5000]
    pairs = [(start, end) for start in edges for end in edges]
    wanted = [data[start:end] for start, end in pairs]
    assert fs.cat_ranges([url] * len(pairs), *zip(*pairs, strict=True)) == wanted
    assert [fs.cat_file(url, *pair) for pair in pairs] == wanted
    assert fs.cat([url], start=1, end=3) == {url: data[1:3]}
    assert (fs.cat([]), fs.cat_ranges([], 0, 1)) == ({}, [])
    with pytest.raises(ValueError, match="one for each path"):
        fs.cat_ranges([url], [0, 1], 5)


def test_missing_objects(origin, fs):
    good, missing = origin.add("/a", b"data"), f"{origin.base}/missing"
    assert fs.cat([good, missing], on_error="omit") == {good: b"data"}
    assert isinstance(fs.cat([good, missing], on_error="return")[missing], NotFoundError)
    assert [type(each) for each in fs.cat_ranges([good, missing], 0, 2)] == [bytes, NotFoundError]
    assert [fs.exists(good), fs.exists(missing), fs.isfile(missing)] == [True, False, False]
    assert fs.ls(good) == [{"name": good, "size": 4, "type": "file"}]
    for call in (fs.open, fs.info, fs.ls, lambda url: fs.cat([good, url])):
        with pytest.raises(FileNotFoundError):
            call(missing)
    with pytest.raises(FileNotFoundError):
        fs.cat_ranges([good, missing], 0, 2, on_error="raise")


def test_a_refusal_is_not_taken_for_absence(origin, fs):
    with pytest.raises(FetchError, match="403") as caught:
        fs.exists(origin.add("/a", b"", Reply(403)) + "?token=hush")
    assert "hush" not in str(caught.value)


def test_get_and_a_mapper(origin, fs, tmp_path):
    objects = origin.add_many(3, KB)
    fs.get(list(objects), f"{tmp_path}/out/")
    assert [(tmp_path / "out" / str(n)).read_bytes() for n in range(3)] == list(objects.values())
    mapper = fs.get_mapper(f"{origin.base}/o")
    assert (mapper["1"], mapper.get("9")) == (objects[f"{origin.base}/o/1"], None)


def test_local_folders(tmp_path):
    (tmp_path / "set").mkdir()
    for n in range(2):
        FRAME.to_parquet(tmp_path / "set" / f"{n}.parquet")
    options = {"cache_local": True}
    assert len(pd.read_parquet(f"aiocache::file://{tmp_path}/set", storage_options=options)) == 2000
    files = fsspec.open_files(f"aiocache::{tmp_path}/set/*.parquet", **options)
    assert [files.fs.cache.contains(each.path) for each in files] == [True, True]


def test_forked_and_spawned_workers_download_once(origin, directory):
    objects = origin.add_many(6, KB)
    first, *rest = objects
    fs = fsspec.filesystem("aiocache", directory=directory)
    with fs.open(first) as file:
        results = in_forks(3, lambda _: (file.read(), fs.cat(rest), fs.cat_ranges(rest, 1, 3)))
        assert file.read() == objects.pop(first)
    assert [each[1:] for each in results] == [(objects, [d[1:3] for d in objects.values()])] * 3
    code = "import pickle, sys; print(len(pickle.loads(bytes.fromhex(sys.argv[1])).open().read()))"
    opener = fsspec.open(f"aiocache::{first}", directory=directory)
    assert run_python(code, pickle.dumps(opener).hex()) == f"{KB}\n"
    assert len([seen for seen in origin.log if seen.status != 304]) == 6


def test_parquet_columns_from_a_large_file_do_not_wait_for_all_of_it(origin, fs):
    frame = pd.DataFrame({"wide": [content(MB, n) for n in range(24)], "n": range(24)})
    url = origin.add("/big", frame.to_parquet(compression=None))
    origin.always["/big"] = lambda seen: None if "range" in seen.headers else Reply(pause_at=MB)
    with fs.open(url) as file:
        assert pq.ParquetFile(file).read(columns=["n"])["n"].to_pylist() == list(range(24))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mode": "wb"}, OSError, "only reads"),
        ({"cache_storage": "/tmp"}, TypeError, "use directory"),
        ({"colour": "red"}, TypeError, "colour"),
        ({"cache": "folder"}, TypeError, "must be a SyncCache"),
        ({"http": {"headers": {"Key": "hush"}}}, ValueError, r"for http \(headers\) would have no"),
    ],
)
def test_bad_options(origin, options, error, message):
    with pytest.raises(error, match=message):
        fsspec.open(f"aiocache::{origin.add('/a', b'')}", **options).open()
    assert origin.log == []


def test_a_closed_handle_is_replaced():
    AiocacheFileSystem().cache.close()
    assert AiocacheFileSystem().cache.stats().handles == 1


@pytest.mark.parametrize("path", ["/a", "/a?X-Amz-Signature=hush", "/a[1]", "/a/"])
def test_get_writes_a_url_to_the_file_that_was_named(origin, fs, tmp_path, path):
    fs.get(origin.add(path, b"data"), str(tmp_path / "out" / "copy"))
    assert (tmp_path / "out" / "copy").read_bytes() == b"data"


def test_get_into_a_folder(origin, fs, tmp_path):
    fs.get(origin.add("/a", b"data"), str(tmp_path))
    fs.get(origin.add("/b", b"more"), f"{tmp_path}/new/")
    assert [(tmp_path / name).read_bytes() for name in ("a", "new/b")] == [b"data", b"more"]


def test_a_recursive_read_of_a_missing_url_keeps_its_secret(origin, fs):
    with pytest.raises(NotFoundError) as caught:
        fs.cat(f"{origin.base}/missing?token=hush", recursive=True)
    assert "hush" not in str(caught.value)


def test_a_recursive_read_passes_over_empty_folders(fs, tmp_path):
    (tmp_path / "set" / "empty").mkdir(parents=True)
    (tmp_path / "set" / "a").write_bytes(b"data")
    assert fs.cat(f"{tmp_path}/set", recursive=True) == {f"{tmp_path}/set/a": b"data"}


def test_every_change_is_refused(fs, tmp_path):
    (file := tmp_path / "a").write_bytes(b"data")
    for call in (fs.rm, fs.rm_file, fs.rmdir, fs.mkdir, fs.makedirs, fs.touch):
        with pytest.raises(OSError, match="only reads"):
            call(str(file))
    for call in (fs.mv, fs.copy, fs.put):
        with pytest.raises(OSError, match="only reads"):
            call(str(file), f"{tmp_path}/b")
    assert file.read_bytes() == b"data" and not (tmp_path / "b").exists()
