"""`open` and fsspec download a whole object only when it is being read through."""

import io
import os
import random
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aiocache import Cache, CorruptDataError, NotFoundError
from tests.origin import Reply, content
from tests.support import KB, MB, in_forks
from tests.zips import files_of, zip_of

TABLE = pa.table({f"c{n}": np.random.default_rng(n).random(40_000) for n in range(20)})


def parquet():
    pq.write_table(TABLE, buffer := io.BytesIO(), row_group_size=20_000, use_dictionary=False)
    return buffer.getvalue()


def sent(origin):
    return sum(seen.sent for seen in origin.log)


@pytest.mark.parametrize("column", ["c0", "c7"])
def test_a_parquet_column_costs_that_column(origin, open_cache, column):
    url = origin.add("/t.parquet", parquet())

    def read(**options):
        fs = fsspec.filesystem("aiocache", cache=open_cache(**options))
        return pq.read_table(url, filesystem=fs, columns=[column])

    assert read() == TABLE.select([column])
    assert sent(origin) < 320_000 + 160 * KB
    origin.log.clear()
    assert read() == read(offline=True) == TABLE.select([column])
    assert [seen.status for seen in origin.log] == [304]


def test_a_whole_table_is_left_cached(origin, cache):
    url = origin.add("/t.parquet", data := parquet())
    with cache.open(url) as file:
        assert pq.read_table(file) == TABLE
    assert cache.contains(url) and sent(origin) < len(data) + 128 * KB


@pytest.mark.parametrize("path", ["/a.zip", "/a.bin"])
@pytest.mark.parametrize("step", [-1, 2, 100 * KB])
def test_reading_through_leaves_the_object_cached(origin, cache, path, step):
    url = origin.add(path, data := content(3 * MB))
    with cache.open(url) as file:
        start = file.read(step)
        assert start + b"".join(iter(lambda: file.read(50 * KB), b"")) == data
    assert cache.contains(url) and len(origin.log) == 1 + (path == "/a.zip")


@pytest.mark.parametrize("shuffled", [True, False])
def test_a_zip_larger_than_the_cache_costs_what_is_read(origin, open_cache, shuffled):
    members, cache = files_of(80, 300 * KB), open_cache(memory=0, shared="4MB", disk="8MB")
    url, names = origin.add("/a.zip", zip_of(members)), list(members)
    names = random.Random(0).sample(names, 40) if shuffled else names
    with cache.open(url) as file, zipfile.ZipFile(file) as archive:
        assert all(archive.read(name) == members[name] for name in names)
    assert sent(origin) < 1.15 * len(names) * 300 * KB
    assert len(origin.log) <= 2 * len(names) + 3


def test_another_order_and_other_processes_find_the_same_blocks(origin, cache):
    url = origin.add("/a.zip", zip_of(members := files_of(60, 50 * KB)))

    def read(seed):
        with cache.open(url) as file, zipfile.ZipFile(file) as archive:
            names = random.Random(seed).sample(list(members)[1::3], 20)
            return all(archive.read(name) == members[name] for name in names)

    assert read(9) and not cache.contains(url)
    origin.log.clear()
    assert (in_forks(2, read), origin.log) == ([True, True], [])


async def test_a_jump_ends_the_download_whatever_the_name(origin, directory):
    url = origin.add("/a", data := content(20 * MB), Reply(pause_at=64 * KB))
    async with Cache(directory) as cache:
        for _ in range(2):
            async with cache.open(url) as file:
                file.seek(-10, os.SEEK_END)
                assert await file.read() == data[-10:]
                file.seek(5 * MB + 1)
                assert await file.read(MB) == data[5 * MB + 1 : 6 * MB + 1]
            assert len(origin.log) == 3 and sent(origin) < 1.1 * MB
        assert await cache.get(url) == data


@pytest.mark.parametrize("reply", [Reply(ranges=False), Reply(etag=False)])
def test_without_sound_ranges_it_is_read_whole(origin, cache, reply):
    url, origin.always["*"] = origin.add("/t.parquet", parquet()), reply
    with cache.open(url) as file:
        assert pq.read_table(file, columns=["c3"]) == TABLE.select(["c3"])
    assert cache.contains(url)


@pytest.mark.parametrize("offset", [0, 2 * MB])
def test_two_versions_never_mix(origin, cache, offset):
    url = origin.add("/a.zip", content(4 * MB))
    with cache.open(url) as file:
        file.seek(3 * MB)
        file.read(10)
        origin.add("/a.zip", new := content(4 * MB, "new"))
        file.seek(offset)
        with pytest.raises(CorruptDataError, match="Open it again"):
            file.read()
    with cache.open(url) as file:
        file.seek(3 * MB)
        assert file.read(10) == new[3 * MB :][:10]


def test_any_reads_give_the_right_bytes(origin, cache):
    data, chance = content(2 * MB + 5), random.Random(0)
    for number in range(12):
        url = origin.add(f"/{number}.{'zip' if number % 2 else 'bin'}", data)
        with cache.open(url) as file:
            model = io.BytesIO(data)
            for _ in range(25):
                if chance.random() < 0.5:
                    file.seek(model.seek(chance.choice([0, chance.randrange(len(data) + 9999)])))
                size = chance.choice([0, 1, 5000, 16 * KB, 300 * KB])
                method = chance.choice(["read", "readline"])
                assert getattr(file, method)(size) == getattr(model, method)(size)


def test_missing_empty_and_small_objects(origin, cache):
    with pytest.raises(NotFoundError), cache.open(f"{origin.base}/none.parquet"):
        pass
    for size in (0, 1, 16 * KB, 100 * KB):
        with cache.open(url := origin.add(f"/{size}.zip", content(size))) as file:
            assert file.read() == content(size)
        assert cache.contains(url)
