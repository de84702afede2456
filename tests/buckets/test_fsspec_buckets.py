import fsspec
import pandas as pd
import pyarrow.dataset
import pytest

from aiocache import FetchError
from aiocache.datasets import TableDataset
from aiocache.fetchers import register
from tests.aiocache.test_fsspec import FRAME, _close_shared_handles, zipped  # noqa: F401
from tests.buckets import servers
from tests.support import run_python

KEYS = ["d/.hidden", "d/a b+é.txt", "d/b.txt", "d/sub/c.txt", "d/sub/deep/e.bin", "d[1]/f", "top"]


@pytest.mark.parametrize("prefix", ["aiocache::", "aiocache://"])
def test_listings_name_things_as_they_were_asked_for(store, prefix):
    store.fill(KEYS)
    fs, root = fsspec.url_to_fs(prefix + store.root)

    def short(names):
        return [name.removeprefix(f"{root}/") for name in names]

    assert short(fs.ls(root, detail=False)) == ["d", "d[1]", "top"]
    assert [(each["type"], each["size"]) for each in fs.ls(f"{root}/d/")][-2:] == [
        ("file", len("d/b.txt")),
        ("directory", 0),
    ]
    assert short(fs.find(root)) == KEYS
    assert short(fs.find(f"{root}/d[1]")) == ["d[1]/f"]
    assert short(fs.find(f"{root}/top")) == short(fs.ls(f"{root}/top", detail=False)) == ["top"]
    assert short(fs.find(f"{root}/d", 1)) == KEYS[:3]
    found = fs.find(f"{root}/d", 2, withdirs=True)
    assert short(found) == ["d", *KEYS[:3], "d/sub", "d/sub/c.txt", "d/sub/deep"]
    assert short(fs.glob(f"{root}/d/**/*.txt")) == KEYS[1:4]
    assert short(fs.glob(f"{root}/d/*/")) == ["d/sub"]
    assert fs.glob(f"{root}/*.none") == fs.find(f"{root}/none") == []
    assert [fs.isdir(f"{root}{end}") for end in ("", "/d", "/top", "/no")] == [1, 1, 0, 0]
    assert fs.du(root) == sum(len(key.encode()) for key in KEYS)
    assert fs.cat(f"{root}/d/sub", recursive=True) == {f"{root}/{k}": k.encode() for k in KEYS[3:5]}
    with fsspec.open_files(f"{prefix}{store.root}d/*.txt") as files:
        assert [file.read().decode() for file in files] == KEYS[1:3]
    with pytest.raises(FileNotFoundError):
        fs.ls(f"{root}/none")


def test_a_partitioned_parquet_folder_is_read_again_offline(store):
    for year in (2024, 2025):
        store.put(f"set/year={year}/0.parquet", FRAME.to_parquet())
    for options in (None, {"offline": True}):
        frame = pd.read_parquet(f"aiocache::{store.root}set", storage_options=options)
        assert (len(frame), set(frame.year)) == (2000, {2024, 2025})


def test_a_zip_in_a_bucket(store):
    url = store.put("t.zip", zipped(a=b"inside"))
    for prefix in ("aiocache::", "aiocache://"):
        with fsspec.open(f"zip://a::{prefix}{url}") as file:
            assert file.read() == b"inside"


def test_no_package_of_fsspec_for_the_bucket_is_needed(gs):
    code = """
        import sys
        sys.modules["gcsfs"] = None
        import fsspec
        print(fsspec.open(f"aiocache://{sys.argv[1]}").open().read())
        print(fsspec.open(f"aiocache::{sys.argv[1]}").open().read())
        try:
            fsspec.open(sys.argv[1])
        except ImportError as error:
            print("gcsfs" in str(error))
    """
    assert run_python(code, gs.put("a", b"data")) == "b'data'\nb'data'\nTrue\n"


def test_a_denied_listing_is_an_error(gs):
    gs.api.tokens = {"another"}
    fs = fsspec.filesystem("aiocache")
    for call in (fs.ls, fs.find, fs.exists, lambda url: fs.glob(f"{url}/*")):
        with pytest.raises(FetchError, match="401"):
            call(f"{gs.root}d")


def test_a_registered_scheme():
    objects = {"mine://set/a": b"1", "mine://set/b/c": b"22"}

    def read(url):
        if url not in objects:
            raise FileNotFoundError(url)
        return objects[url]

    register("mine", read, list_prefix=lambda prefix: list(objects))
    fs, path = fsspec.url_to_fs("aiocache://mine://set")
    assert fs.ls(path, detail=False) == [f"{path}/a", f"{path}/b"]
    assert fs.cat("mine://set/**") == objects


def test_a_recursive_pattern_goes_into_the_folders_that_it_matches(store, tmp_path):
    store.fill(KEYS)
    fs, out = fsspec.filesystem("aiocache"), tmp_path / "out"
    found = fs.cat(f"{store.root}d/*", recursive=True)
    assert found == {store.root + key: key.encode() for key in KEYS[:5]}
    fs.get(f"{store.root}d/*", f"{out}/", recursive=True)
    assert sorted(f"d/{p.relative_to(out)}" for p in out.rglob("*") if p.is_file()) == KEYS[:5]


def test_an_object_named_like_a_folder_is_not_left_out(gs):
    urls, fs = gs.fill(["d/a", "d/a/b"]), fsspec.filesystem("aiocache")
    assert fs.cat(f"{gs.root}d", recursive=True) == dict(zip(urls, [b"d/a", b"d/a/b"], strict=True))
    assert [each["type"] for each in fs.ls(f"{gs.root}d")] == ["file", "directory"]
    assert [files for _, _, files in fs.walk(f"{gs.root}d")] == [["a"], ["b"]]


@pytest.mark.parametrize("service", ["s3", "gs"])
def test_a_folder_that_is_only_a_marker_is_empty(request, service):
    store, fs = request.getfixturevalue(service), fsspec.filesystem("aiocache")
    store.put("d/empty/", b"")
    [folder] = fs.ls(f"{store.root}d", detail=False)
    assert fs.isdir(folder) and fs.ls(folder) == fs.find(folder) == []


@pytest.mark.parametrize("root", ["az://{}", "abfs://{}", "abfss://{}@{}.dfs.core.windows.net"])
def test_data_lake_folders_are_folders(az, open_cache, root):
    root, cache = root.format(az.name, servers.ACCOUNT), open_cache()
    for folder in ("t", "t/year=1", "t/empty"):
        az.api.upload_blob(folder, b"", metadata={"hdi_isfolder": "true"})
    az.put("t/_SUCCESS", b"")
    url = az.put("t/year=1/a.parquet", FRAME.to_parquet())
    fs = fsspec.filesystem("aiocache", cache=cache)
    kinds = [fs.info(f"{root}/{name}")["type"] for name in ("t", "t/empty", "t/_SUCCESS")]
    assert kinds == ["directory", "directory", "file"]
    assert pyarrow.dataset.dataset(f"{root}/t", filesystem=fs).count_rows() == len(FRAME)
    assert len(TableDataset(f"{root}/t/", cache=cache)) == len(FRAME)
    assert cache.get(f"{root}/t/year=1/a.parquet") and cache.contains(url)
    with pytest.raises(FetchError, match="account 'other'"):
        cache.get(f"abfss://{az.name}@other.dfs.core.windows.net/t/_SUCCESS")
