"""`ls`, `rm`, and `invalidate` with a prefix or a pattern."""

import gzip
import math
import time

import pytest

from aiocache import CacheWarning, SyncCache
from aiocache._core.keys import Keys
from aiocache.datasets import Cached, IndexedShardDataset, TableDataset, UrlDataset
from tests.origin import Reply, content
from tests.shards import samples_of, shard_of
from tests.support import KB, MB, allocated, own_folder
from tests.zips import zip_of


def folders(command, *arguments):
    return {row.pop("folder"): row for row in command.json("ls", *arguments)["folders"]}


def test_ls_groups_by_origin_and_folder(command, origin, cache):
    began, base = time.time(), origin.base
    cache.get_many([*origin.add_many(30, 10 * KB, "/a/b/c"), *origin.add_many(2, 9 * MB, "/d")])
    url = origin.add("/d/parts", content(MB))
    cache.get(url, stop=100), cache.get(url, start=500, stop=600), cache.put("mine", b"x")
    cache.get(f"zip://in/1::{origin.add('/e.zip', zip_of({'in/1': b'1'}))}")
    found = folders(command)
    counts = {name.removeprefix(base): row["objects"] for name, row in found.items()}
    assert counts == {"/": 1, "/a/b/": 30, "/d/": 3, "/e.zip::in/": 1, "(values)": 2}
    assert (
        300 * KB
        < found[f"{base}/a/b/"]["bytes"]
        < 320 * KB
        < 18 * MB
        < found[f"{base}/d/"]["bytes"]
    )
    assert all(began <= row["last_use"] <= time.time() for row in found.values())
    assert list(folders(command, f"{base}/a/")) == [f"{base}/a/b/c/"]
    assert f"{base}/d/" in command("ls")[0]


def test_a_later_job_counts_as_a_use(command, origin, open_cache):
    with open_cache() as first:
        first.get_many([origin.add("/a/1", b"1"), url := origin.add("/b/1", b"2")])
    between = time.time()
    open_cache().get(url)
    assert [row["last_use"] > between for row in folders(command).values()] == [False, True]


def test_names_hold_no_secret(command, origin, directory):
    origin.always["*"] = Reply(body=b"data")
    host = origin.base.removeprefix("http://")
    with SyncCache(directory, allow_pipe=True) as cache:
        cache.get(f"http://me:hunter2@{host}/a?key=hunter2#hunter2")
        cache.get(f"{origin.base}/token=hunter2hunter2hunter2/b")
        cache.get("pipe:echo data # hunter2")
    assert len(folders(command)) == 3
    for path in own_folder(directory).glob("*.seg"):
        assert b"hunter2" not in path.read_bytes()


@pytest.mark.parametrize("way", ["prefix", "glob", "braces", "list", "invalidate"])
def test_removing_gives_the_room_back(command, origin, open_cache, directory, way):
    gone, kept = origin.add_many(100, 100 * KB, "/a"), origin.add_many(100, 100 * KB, "/ab")
    gone[origin.add("/a/100", content(9 * MB))] = content(9 * MB)
    with open_cache() as first:
        first.get_many(url for pair in zip(gone, [*kept, *kept], strict=False) for url in pair)
    job, before = open_cache(revalidate_after=math.inf), allocated(own_folder(directory).iterdir())
    job.get_many([*gone][:5])
    pattern = {"glob": "/a/*", "braces": "/a/{0..100}"}.get(way, "/a/")
    if way == "invalidate":
        open_cache().invalidate(origin.base + pattern)
    else:
        arguments = ["--from", "-"] if way == "list" else [origin.base + pattern]
        report = command.json("rm", *arguments, given="\n".join(gone))
        assert report["objects"] == 101 and report["freed_bytes"] > 18 * MB
    assert before - allocated(own_folder(directory).iterdir()) > 18 * MB
    origin.log.clear()
    assert not any(map(job.contains, gone))
    assert job.get_many(kept) == [*kept.values()] and not origin.log


def test_what_was_made_of_an_object_goes_with_it(command, origin, cache):
    rows = origin.add("/a/t.jsonl", b'{"a": 1}\n')
    shard = origin.add("/a/s.tar.gz", gzip.compress(shard_of(samples_of(3))))
    member = f"zip://m::{origin.add('/a/z.zip', zip_of({'m': content(MB)}))}"
    assert TableDataset(rows, cache=cache)[0] and IndexedShardDataset(shard, cache=cache)[0]
    assert Cached(UrlDataset([member], cache=cache), 1)[0] == content(MB)
    assert command.json("rm", f"zip://*::{origin.base}/a/z.zip")["objects"] == 1
    command("rm", f"{origin.base}/a/")
    [(name, rest)] = folders(command).items()
    assert name == "(values)" and rest["bytes"] < 10 * KB
    assert "Nothing matched" in command("rm", f"{origin.base}/a/", status=1)[0]


def test_a_query_tells_objects_apart(command, origin, cache):
    cache.get_many(urls := [origin.add(f"/get?id={n}", b"%d" % n) for n in range(2)])
    command("rm", urls[0])
    assert list(map(cache.contains, urls)) == [False, True]


def test_objects_with_no_name(command, origin, cache, monkeypatch):
    with monkeypatch.context() as patch, SyncCache(cache.directory) as old:
        patch.setattr(Keys, "label", lambda self, url: b"")
        old.get_many(urls := list(origin.add_many(3, KB)))
    assert folders(command)["(unnamed)"]["objects"] == 3
    with pytest.warns(CacheWarning, match="3 cached objects .* no name"):
        cache.invalidate(f"{origin.base}/o/")
    assert "--unnamed" in command("rm", f"{origin.base}/o/", status=1)[1]
    assert command.json("rm", urls[0])["objects"] == 1
    assert command.json("rm", "--unnamed")["objects"] == 2
