import gzip
import io
import itertools
import statistics
import tarfile
import warnings

import pytest
import torch.utils.data

from aiocache import CacheWarning, FormatError, NotFoundError
from aiocache.datasets import IndexedShardDataset, Mix, TableDataset
from aiocache.torch import DataLoader
from tests.aiocache.tables import files
from tests.origin import Reply
from tests.support import MB, run_python


def loader_of(dataset, batch_size=32, **options):
    return DataLoader(dataset, batch_size, **{"shuffle": True, "collate_fn": files.ids, **options})


def flat(batches):
    return [each for batch in batches for each in batch]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_epochs_are_widely_shuffled_and_fetched_once(context, origin, open_cache):
    dataset = TableDataset(files.serve(origin, 4, 1000), cache=open_cache(policy="epoch"))
    origin.log.clear()
    options = {"multiprocessing_context": context, "persistent_workers": context == "spawn"}
    loader = loader_of(dataset, num_workers=2, **options)
    first, second = list(loader), list(loader)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(4000)) and first != second
    assert statistics.mean(len({n // 50 for n in batch}) for batch in first) > 20
    assert len(origin.log) == 80


def test_groups_are_fetched_before_they_are_read(origin, open_cache):
    urls = files.serve(origin, 1, 2000)
    for number, make in enumerate((DataLoader, torch.utils.data.DataLoader)):
        dataset = TableDataset(f"{urls[0]}?copy={number}", cache=open_cache(policy="epoch"))
        origin.log.clear()
        assert flat(itertools.islice(make(dataset, 10, collate_fn=files.ids), 3)) == [*range(30)]
        origin.wait_for(lambda: len(origin.log) > 5)


@pytest.mark.parametrize("shared", [4 * MB, MB // 2])
def test_a_small_cache_fetches_each_group_once_an_epoch(shared, origin, open_cache):
    urls = files.serve(origin, 4, 1200, size=5000, group=20)
    cache = open_cache(policy="epoch", shared=shared, disk=6 * MB - shared, memory=0)
    loader = loader_of(TableDataset(urls, cache=cache), 8, num_workers=2, shuffle_window="1MB")
    for _ in range(2):
        origin.log.clear()
        assert sorted(flat(loader)) == list(range(4800))
        assert files.sent(origin) < 1.1 * sum(map(len, origin.objects.values()))


def test_a_job_resumes_on_other_ranks(origin, cache):
    dataset = TableDataset(urls := files.serve(origin, 3, 320), cache=cache)
    whole = list(loader_of(dataset, 24, partitions=2))
    stopped = loader_of(dataset, 12, rank=0, world_size=2)
    list(itertools.islice(stopped, 5))
    rests = []
    for rank in range(3):
        loader = loader_of(TableDataset(urls, cache=cache), 8, rank=rank, world_size=3)
        loader.load_state_dict(stopped.state_dict())
        rests.append(list(loader))
    assert [sorted(flat(step)) for step in zip(*rests, strict=True)] == [*map(sorted, whole[5:])]
    with pytest.raises(ValueError, match="other data"):
        other = TableDataset(urls, columns=["id"], cache=cache)
        loader_of(other).load_state_dict(stopped.state_dict())


def test_each_machine_fetches_only_its_share_of_a_mix(origin, open_cache):
    urls = files.serve(origin, 6, 500, group=25)
    for rank in range(2):
        (cache := open_cache(policy="epoch")).clear()
        mix = Mix([TableDataset(urls[n : n + 3], cache=cache) for n in (0, 3)], [0.7, 0.3])
        origin.log.clear()
        batches = list(loader_of(mix, 15, rank=rank, world_size=2))
        assert all(sum(n < 1500 for n in batch) in (10, 11) for batch in batches)
        assert sum(seen.status == 206 for seen in origin.log) <= 60


def test_a_filter_keeps_the_cheap_order(origin, open_cache):
    urls = files.serve(origin, 2, 500, size=4000)
    whole = TableDataset(urls, columns=["text"], cache=open_cache(policy="epoch"))
    thirds = whole.filter(lambda row: row["id"] % 3 == 0, ["id"])
    assert files.sent(origin) < len(origin.objects["/0.parquet"]) / 5
    late = thirds.filter(lambda row: row["id"] >= 500, ["id"])
    assert (len(whole), len(thirds)) == (1000, 334) and late[0] == whole[501]
    texts = flat(loader_of(late, num_workers=2, collate_fn=list))
    assert sorted(row["text"] for row in texts) == sorted(
        whole[n]["text"] for n in range(501, 1000, 3)
    )
    assert len(whole.filter(lambda row: False, "id")) == 0
    # With a window of two row groups, they are gone through a few at a time.
    numbered = TableDataset(urls, cache=whole.cache).filter(lambda row: row["id"] % 3, ["id"])
    order = flat(loader_of(numbered, shuffle_window="900KB"))
    assert max(len({n // 50 for n in order[at : at + 20]}) for at in range(len(order))) <= 5


def shard(first):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for row in files.rows(100, first, 5000):
            member = tarfile.TarInfo(f"{row['id']}.txt")
            member.size = 5000
            archive.addfile(member, io.BytesIO(row["text"].encode()))
    return gzip.compress(file.getvalue(), 1)


@pytest.mark.parametrize("kind", ["row group", "compressed shard"])
def test_an_order_that_unpacks_many_times_is_told_once(kind, origin, open_cache):
    cache = open_cache(policy="epoch", shared=4 * MB, disk=4 * MB)
    if kind == "row group":
        dataset = TableDataset(files.serve(origin, 4, 600, 5000, 100), cache=cache)
    else:
        urls = [origin.add(f"/{n}.tar.gz", shard(100 * n)) for n in range(24)]
        dataset = IndexedShardDataset(urls, cache=cache)
    options = {"batch_size": 24, "collate_fn": len}
    list(itertools.islice(torch.utils.data.DataLoader(dataset, **options), 12))
    ours = DataLoader(dataset, shuffle=True, shuffle_window=MB, num_workers=1, **options)
    list(itertools.islice(ours, 6))
    jumps = torch.utils.data.DataLoader(dataset, sampler=[*range(2399, 0, -101)] * 2, **options)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", CacheWarning)
        batches = iter(jumps)
        assert next(batches) == 24 and len(told) == 1
        assert next(batches) == 24 and len(told) == 1
    assert f"jumps between {kind}s" in str(told[0].message)
    assert "aiocache.torch.DataLoader" in str(told[0].message)


def linked(origin, count, write=files.parquet):
    rows = [{"id": n, "url": origin.add(f"/img/{n}", b"%d" % n)} for n in range(count)]
    return origin.add("/table", write(rows))


def test_fetch_adds_the_bytes_and_looks_ahead(origin, open_cache):
    url, cache = linked(origin, 600), open_cache(policy="epoch")
    dataset = TableDataset(url, columns=["id"], fetch={"image": "url"}, cache=cache)
    assert dataset[5] == {"id": 5, "image": b"5"}
    assert dataset.urls_for(5) == [f"{origin.base}/img/5"]
    batches = iter(DataLoader(dataset, 8, collate_fn=list))
    next(batches), next(batches), next(batches)
    origin.wait_for(lambda: origin.requests("/img/40"))
    rows = flat(loader_of(dataset, num_workers=2, collate_fn=list))
    assert sorted(int(row["image"]) for row in rows if row["image"] == b"%d" % row["id"]) == [
        *range(600)
    ]
    assert sum(seen.path.startswith("/img/") for seen in origin.log) <= 600 + 64


def test_fetch_takes_relative_paths_lists_and_empty_cells(origin, cache, tmp_path):
    origin.add("/set/a%25.jpg", b"A")
    body = files.jsonl([{"u": "a%.jpg"}, {"u": ["a%.jpg", None]}, {"u": ""}, {"u": 3}])
    dataset = TableDataset(origin.add("/set/t.jsonl", body), fetch={"u": "u"}, cache=cache)
    assert [dataset[n]["u"] for n in range(3)] == [b"A", [b"A", None], None]
    with pytest.raises(FormatError, match=r"t.jsonl: row 3 has a value of type int"):
        dataset[3]
    (tmp_path / "t.jsonl").write_bytes(body)
    (tmp_path / "a%.jpg").write_bytes(b"local")
    local = TableDataset(tmp_path / "t.jsonl", fetch={"x": "u"}, data_dir=tmp_path, cache=cache)
    assert local[0] == {"u": "a%.jpg", "x": b"local"}
    with pytest.raises(ValueError, match="no column 'url'"):
        TableDataset(tmp_path / "t.jsonl", fetch={"x": "url"}, cache=cache)


def test_a_remote_table_cannot_name_local_files(origin, open_cache, tmp_path):
    (secret := tmp_path / "secret").write_text("mine")
    names = [str(secret), secret.as_uri(), f" FILE://{secret}", f"pipe:touch {tmp_path}/ran"]
    url = origin.add("/t.jsonl", files.jsonl([{"url": name} for name in names]))
    dataset = TableDataset(url, fetch={"x": "url"}, cache=open_cache(allow_pipe=True))
    for index in range(len(names)):
        with pytest.raises(FormatError, match="a remote table cannot name a local file"):
            dataset.__getitems__([index])
    assert not (tmp_path / "ran").exists()


def test_dead_links_are_substituted_and_wrong_pages_fetched_again(origin, cache):
    url = linked(origin, 100, files.delimited)
    del origin.objects["/img/3"]
    origin.add("/img/4", b"4", Reply(body=b"<p>"))
    options = {"fetch": {"x": "url"}, "transform": lambda row: int(row["x"]), "cache": cache}
    with pytest.raises(NotFoundError) as raised:
        TableDataset(url, **options)[3]
    assert raised.value.__notes__ == [f"The sample is in {url}, row 3."]
    lenient = TableDataset(url, on_error="substitute", **options)
    found = flat(loader_of(lenient, collate_fn=list))
    assert len(found) == 100 and set(found) == set(range(100)) - {3}


def test_the_language_model_example():
    out = run_python("from examples.train_tables import main; main()")
    assert "the same batches as a job that never stopped" in out
