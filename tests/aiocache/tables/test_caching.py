import gzip
import json
import pickle
import threading

import pytest

from aiocache import CorruptDataError, FormatError, SyncCache
from aiocache.datasets import TableDataset
from aiocache.datasets._tables import access, parquet
from aiocache.datasets._tables.layout import TextOptions
from aiocache.datasets._tables.tools import write_manifest
from tests.aiocache.tables import files
from tests.origin import Reply
from tests.support import MB, in_forks, own_folder


def test_only_the_chosen_columns_are_fetched(origin, cache):
    urls = files.serve(origin, 1, 500, size=4000)
    assert list(TableDataset(urls, columns=["id"], cache=cache)) == [{"id": n} for n in range(500)]
    assert files.sent(origin) < len(origin.objects["/0.parquet"]) / 10


def test_footers_are_read_together(origin, cache):
    urls = files.serve(origin, 6, 10)
    together = Reply(wait=threading.Barrier(6))
    origin.scripts.update({path: [together] for path in origin.objects})
    assert len(TableDataset(urls, cache=cache)) == 60


def test_a_machine_counts_and_decodes_once(origin, cache, tmp_path, monkeypatch):
    urls = [*files.serve(origin, 2, 200), origin.add("/a.jsonl", files.jsonl(files.rows(9, 400)))]
    records = parquet.ParquetReader.records

    def noted(self, client, file, group):
        with open(tmp_path / "decoded", "a") as log:
            print(self.source.url, group, file=log)
        return records(self, client, file, group)

    monkeypatch.setattr(parquet.ParquetReader, "records", noted)
    cache.stats()
    found = in_forks(3, lambda _: files.ids(TableDataset(urls, cache=cache)))
    assert found == [list(range(409))] * 3
    assert len((tmp_path / "decoded").read_text().splitlines()) == 8
    bodies = [(seen.path, seen.headers.get("range")) for seen in origin.log if seen.status != 304]
    assert len(bodies) == len(set(bodies))
    origin.log.clear()
    assert files.ids(pickle.loads(pickle.dumps(TableDataset(urls, cache=cache)))) == found[0]
    assert [seen.status for seen in origin.log] == [304] * 3


@pytest.mark.parametrize("reply", [Reply(), Reply(etag=False), Reply(ranges=False), None])
@pytest.mark.parametrize("write", [files.parquet, files.jsonl])
def test_a_new_job_sees_a_changed_file(write, reply, origin, cache, tmp_path):
    origin.always["*"] = reply
    for rows in ([{"a": "old"}], [{"a": "new"}], [{"a": "one"}, {"a": "more"}]):
        (path := tmp_path / "t.new").write_bytes(write(rows))
        url = origin.add("/t", write(rows)) if reply else path.rename(tmp_path / "t")
        assert list(TableDataset(url, cache=cache)) == rows


@pytest.mark.parametrize("is_local", [False, True])
def test_a_file_that_changes_in_a_job_is_an_error(is_local, origin, cache, tmp_path):
    def publish(first):
        body = files.parquet(files.rows(200, first, 4000), compression="none")
        (tmp_path / "a.new").write_bytes(body)
        return (tmp_path / "a.new").rename(tmp_path / "a") if is_local else origin.add("/a", body)

    dataset = TableDataset(publish(0), cache=cache)
    assert dataset[0]["id"] == 0
    publish(1000)
    for index in (60, 60, 120):
        with pytest.raises(CorruptDataError, match="changed"):
            dataset[index]


def test_offline_reads_what_an_earlier_job_did(origin, directory):
    urls = files.serve(origin, 2, 100)
    with SyncCache(directory) as cache:
        rows = list(TableDataset(urls, cache=cache))
    origin.close()
    with SyncCache(directory, offline=True) as cache:
        assert list(TableDataset(urls, cache=cache)) == rows


@pytest.mark.parametrize("sizes", [(MB, 200 * MB), (MB, 2 * MB), (0, 0)])
def test_a_row_group_larger_than_the_tiers(sizes, origin, open_cache, monkeypatch):
    monkeypatch.setattr(parquet, "_READ_AT_ONCE", MB)
    rows = [*files.rows(300, size=20_000), {"id": 300, "text": "x" * 9 * MB}]
    cache = open_cache(shared=sizes[0], disk=sizes[1])
    bodies = files.parquet(rows, 1000), gzip.compress(files.jsonl(rows[:300]), 1)
    for number, body in enumerate(bodies):
        dataset = TableDataset(origin.add(f"/{number}", body), cache=cache)
        assert dataset[7] == rows[7]
        origin.log.clear()
        assert list(dataset) == rows[: len(dataset)] and not files.sent(origin)


def test_damaged_and_evicted_rows_are_unpacked_again(origin, open_cache, directory):
    cache, rows = open_cache(shared=0, memory=0), files.rows(100)
    dataset = TableDataset(origin.add("/a", files.parquet(rows, compression="gzip")), cache=cache)
    assert list(dataset) == rows
    for segment in own_folder(directory).glob("*.seg"):
        with open(segment, "r+b") as file:
            if (at := file.read().find(b"\x28" + rows[7]["text"].encode())) >= 0:
                file.seek(at + 10)
                file.write(b"!")
    assert list(dataset) == rows and cache.stats().damaged == 1
    cache.clear()
    assert list(dataset) == rows


@pytest.fixture
def manifest(tmp_path, origin):
    """Of three formats, all served."""
    (folder := tmp_path / "data").mkdir()
    writers = {"a b%.parquet": files.parquet, "b.jsonl": files.jsonl, "c.arrow": files.arrow}
    for number, (name, write) in enumerate(writers.items()):
        (folder / name).write_bytes(body := write(files.rows(120, 120 * number)))
        origin.add(f"/set/{name}".replace("%", "%25").replace(" ", "%20"), body)
    with SyncCache(tmp_path / "elsewhere") as cache:
        assert write_manifest(cache, folder, tmp_path / "index.json", TextOptions()).rows == 360
    return tmp_path / "index.json"


def test_a_manifest_starts_a_job_with_one_request(manifest, origin, cache):
    dataset = TableDataset(origin.add("/set/index.json", manifest.read_bytes()), cache=cache)
    assert len(dataset) == 360 and len(origin.log) == 1
    assert list(dataset) == files.rows(360) == list(TableDataset(manifest, cache=cache))
    manifest.rename(manifest.parent / "data/index.json")
    assert len(TableDataset(f"{manifest.parent}/data/*", cache=cache)) == 360
    origin.add("/set/b.jsonl", files.jsonl(files.rows(121)))
    with pytest.raises(CorruptDataError, match=r"b.jsonl has changed.*aiocache index"):
        TableDataset(f"{origin.base}/set/index.json", cache=cache)[130]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"url": "/etc/hostname"}, "only a local manifest may name local files"),
        ({"url": "pipe:true"}, "only a local manifest may name local files"),
        ({"runs": [[1, 10**14, 1]]}, "is damaged"),
        ({"weights": [1]}, "is damaged"),
        ({"other": 1}, "are damaged"),
        (None, "has format 2"),
    ],
)
def test_a_bad_manifest_is_refused(change, message, manifest, origin, cache):
    top = json.loads(manifest.read_text())
    top["files"][0].update(change or {})
    top["aiocache_tables"] += change is None
    with pytest.raises(FormatError, match=message):
        TableDataset(origin.add("/set/index.json", json.dumps(top).encode()), cache=cache)


def test_a_worker_closes_the_pieces_that_it_has_left_behind(origin, cache, monkeypatch):
    monkeypatch.setattr(access, "_SWEEP_AFTER", 4)
    rows = files.rows(4000)
    dataset = TableDataset(origin.add("/a.parquet", files.parquet(rows, 100)), cache=cache)
    for _ in range(2):
        assert dataset.__getitems__(range(len(rows))) == rows
        assert len(dataset._opened._open) <= 12
