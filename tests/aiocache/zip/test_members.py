"""`zip://MEMBER::URL`: what it costs, when it changes, and where it can be used."""

import json
import math
import random
import zipfile

import pytest

from aiocache import Cache, CacheWarning, FetchError, FormatError, HttpOptions, NotFoundError
from aiocache.datasets import (
    IndexedShardDataset,
    LabelFileDataset,
    UrlDataset,
    iter_samples,
    list_urls,
)
from tests.aiocache.cli.conftest import command  # noqa: F401
from tests.origin import Reply, content
from tests.shards import samples_of, shard_of
from tests.support import KB, MB, in_forks
from tests.zips import files_of, zip_of

pytestmark = pytest.mark.usefixtures("quick_retries")


def serve(origin, members, path="/a.zip"):
    """The members' URLs, with their bytes."""
    archive = origin.add(path, zip_of(members))
    return {f"zip://{name}::{archive}": data for name, data in members.items()}


def sent(origin):
    return sum(seen.sent for seen in origin.log)


def test_a_member_costs_one_request_and_neighbours_share_one(origin, cache):
    members = serve(origin, files_of(300, 10 * KB))
    first, *urls = members
    assert cache.get(first) == members[first]
    origin.log.clear()
    assert cache.get_many(urls[:100:10]) == [members[url] for url in urls[:100:10]]
    assert len(origin.log) == 10 and sent(origin) < 101 * KB
    origin.log.clear()
    assert cache.get_many(urls[100:]) == [members[url] for url in urls[100:]]
    assert len(origin.log) < 50 and sent(origin) < 200 * 10.1 * KB


def test_processes_read_the_directory_and_each_member_once(origin, cache):
    members = serve(origin, files_of(2000, 100))

    def read(number):
        urls = random.Random(number).sample(list(members)[::100], 20)
        return all(cache.get(url) == members[url] for url in urls)

    assert in_forks(4, read) == [True] * 4
    assert len(origin.log) == 3 + 20  # The size, the end, and the rest of the directory.


async def test_every_method(origin, directory):
    data = content(9 * MB)
    archive = origin.add("/a.zip", zip_of({"d/x.bin": data}, zipfile.ZIP_DEFLATED), Reply())
    url = f"zip://d/x.bin::{archive}"
    async with Cache(directory) as cache:
        assert await cache.size(url) == len(data) and sent(origin) < 100 * KB
        origin.scripts["/a.zip"] = [Reply(cut=MB)]
        assert await cache.get(url, start=5, stop=9) == data[5:9]
        async with cache.open(url) as file, cache.path(url) as path:
            assert await file.read() == path.read_bytes() == await cache.view(url) == data
            assert path.suffix == ".bin"
        assert sent(origin) < 9.6 * MB
        with pytest.raises(NotFoundError, match=r"no such member.*'d/x\.bin'"):
            await cache.get(f"zip://x.bin::{archive}")
        with pytest.raises(NotFoundError):
            await cache.get(f"zip://x.bin::{origin.base}/none.zip")
        with pytest.raises(FetchError, match="zip://MEMBER::URL"):
            await cache.get("zip://x.bin")


def test_a_job_confirms_the_archive_once(origin, open_cache):
    members = serve(origin, files_of(200))
    assert open_cache().prefetch(members).failed == 0
    origin.log.clear()
    job = open_cache()
    assert in_forks(2, lambda _: job.get_many(members) == [*members.values()]) == [True] * 2
    assert [job.get(url) for url in members] == [*members.values()]
    assert [seen.status for seen in origin.log] == [304]


@pytest.mark.parametrize("options", [{}, {"revalidate_after": 0}])
def test_a_replaced_archive_gives_no_old_member(origin, open_cache, options):
    old, earlier_job = serve(origin, files_of(20)), open_cache(**options)
    earlier_job.get_many(old)
    new = serve(origin, files_of(19, seed=1))
    job = earlier_job if options else open_cache()
    earlier_job.get_many(new)  # What it may still use must not pass for confirmed.
    assert job.get_many(new) == [*new.values()]
    with pytest.raises(NotFoundError):
        job.get([*old][-1])


def test_an_archive_that_changes_during_a_job(origin, cache):
    first, second = serve(origin, files_of(2))
    cache.get(first)
    new = serve(origin, files_of(2, 1100, seed=1))
    assert [cache.get(second), cache.get(first)] == [new[second], new[first]]


@pytest.mark.parametrize("is_local", [False, True])
def test_invalidating_an_archive_reaches_its_members(origin, open_cache, tmp_path, is_local):
    def write(data):
        (tmp_path / "a.zip").write_bytes(archive := zip_of({"a": data}))
        return tmp_path / "a.zip" if is_local else origin.add("/a.zip", archive)

    cache, archive = open_cache(revalidate_after=math.inf), write(b"old")
    assert cache.get(f"zip://a::{archive}") == b"old"
    write(b"newer")
    assert cache.get(f"zip://a::{archive}") == b"old"
    in_forks(1, lambda _: cache.invalidate(archive))
    assert cache.get(f"zip://a::{archive}") == b"newer"


def test_a_local_archive_is_looked_at_by_each_job(tmp_path, open_cache):
    for data in (b"old", b"newer"):
        (tmp_path / "a.zip").write_bytes(zip_of({"a": data}))
        assert open_cache().get(f"zip://a::{tmp_path}/a.zip") == data


def test_members_outlast_their_source(origin, open_cache):
    members = serve(origin, files_of(5))
    open_cache().prefetch(members)
    origin.always["*"] = Reply(status=403)
    offline, pattern = open_cache(offline=True), f"zip://d/::{origin.base}/a.zip"
    assert offline.get_many(list_urls(pattern, cache=offline)) == [*members.values()]
    with pytest.warns(CacheWarning, match="cannot be checked"):
        assert open_cache().get_many(members) == [*members.values()]


SERVERS = {
    "no ranges": Reply(ranges=False),
    "no validator": Reply(etag=False),
    "claims ranges": Reply(ranges=False, headers={"Accept-Ranges": "bytes"}),
}


@pytest.mark.parametrize("server", SERVERS)
def test_without_ranges_the_archive_is_downloaded_once(origin, open_cache, server):
    members, origin.always["*"] = serve(origin, files_of(20)), SERVERS[server]
    urls = list(members)
    assert open_cache().get_many(urls[:10]) == [*members.values()][:10]
    assert open_cache().get_many(urls) == [*members.values()]
    assert sum("range" not in seen.headers and seen.status == 200 for seen in origin.log) == 1


def test_a_cached_archive_serves_its_members(origin, open_cache):
    members = serve(origin, files_of(9, MB + 1))
    open_cache().prefetch([f"{origin.base}/a.zip"])
    assert open_cache(offline=True).get_many(members) == [*members.values()]


def test_a_cache_that_keeps_nothing(origin, open_cache):
    members = serve(origin, files_of(5))
    assert open_cache(memory=0, shared=0, disk=0).get_many(members) == [*members.values()]


def test_archives_within_archives(origin, cache):
    archive = origin.add("/a.zip", zip_of({"in.zip": zip_of({"a": b"deep"})}))
    assert list(UrlDataset(f"zip://*::zip://in.zip::{archive}", cache=cache)) == [b"deep"]
    with pytest.raises(FetchError, match="nested 4 deep"):
        cache.get("zip://a::" * 500 + archive)


def test_patterns(origin, cache):
    names = ["a/1.jpg", "a/2.png", "a/.3.jpg", "a/b/4.jpg", "ab/5.jpg", "__MACOSX/a/x.jpg"]
    archive = origin.add("/a.zip?v=[1]", zip_of(dict.fromkeys(names, b"")))

    def matches(pattern):
        return [
            url[6:].split("::")[0] for url in list_urls(f"zip://{pattern}::{archive}", cache=cache)
        ]

    assert matches("a/*.jpg") == ["a/1.jpg"]
    assert matches("**/*.jpg") == ["a/1.jpg", "a/b/4.jpg", "ab/5.jpg"]
    assert matches("a/") == sorted(names[:4])
    assert matches("{ab,a}/?.jpg") == ["ab/5.jpg", "a/1.jpg"]
    with pytest.raises(NotFoundError, match="first member"):
        matches("*.jpg")


def test_label_files_beside_and_inside_the_archive(origin, cache):
    labels = b"1.jpg\tcat\nsub\\2 #.jpg\tdog\n../top.jpg\tbird\n"
    members = {"d/1.jpg": b"1", "d/sub/2 #.jpg": b"2", "top.jpg": b"3", "d/labels.txt": labels}
    archive = origin.add("/a.zip", zip_of(members))
    for dataset in (
        LabelFileDataset(origin.add("/l.txt", labels), data_dir=f"zip://d::{archive}", cache=cache),
        LabelFileDataset(f"zip://d/labels.txt::{archive}", cache=cache),
    ):
        assert [cache.get(dataset.urls_for(n)[0]) for n in range(3)] == [b"1", b"2", b"3"]


def test_shards_in_an_archive(origin, cache):
    shards = {f"s/{n}.tar": shard_of(samples_of(3, prefix=f"s{n}")) for n in range(2)}
    archive = origin.add("/a.zip", zip_of({**shards, "s/README": b"hello"}))
    assert len(list(iter_samples(f"zip://s/::{archive}", cache=cache))) == 6
    dataset = IndexedShardDataset(
        f"zip://s/1.tar::{archive}::zip://s/0.tar::{archive}", cache=cache
    )
    assert [dataset[n]["__key__"][:2] for n in (0, 5)] == ["s1", "s0"]


def test_the_prefetch_command(origin, open_cache, command):  # noqa: F811
    members = serve(origin, files_of(500))
    command("prefetch", f"zip://d/*.bin::{origin.base}/a.zip")
    assert len(origin.log) < 100
    assert open_cache(offline=True).get_many(members) == [*members.values()]


@pytest.mark.parametrize("inner", ["{}", "file://{}", "pipe:cat {}", "zip://b::{}"])
def test_a_remote_list_reaches_nothing_local(origin, open_cache, tmp_path, inner):
    (private := tmp_path / "private.zip").write_bytes(zip_of({"a": b"private"}))
    cache, url = open_cache(allow_pipe=True), f"ZIP://a::{inner.format(private)}"
    lines = f"{origin.base}/fine.jpg\tcat\n".encode() * 50 + f"{url}\tcat\n".encode()
    for labels in (
        origin.add("/labels.txt", lines),
        f"zip://l.txt::{origin.add('/l.zip', zip_of({'l.txt': lines}))}",
    ):
        with pytest.raises(FormatError, match=r"line 51.*cannot name a local file"):
            LabelFileDataset(labels, cache=cache)
    shards = {"wids_version": 1, "shardlist": [{"url": url, "nsamples": 1}]}
    with pytest.raises(FormatError, match="only a local manifest"):
        IndexedShardDataset(origin.add("/m.json", json.dumps(shards).encode()), cache=cache)


def test_a_members_name_cannot_choose_the_archive(origin, cache, tmp_path):
    (tmp_path / "private.zip").write_bytes(zip_of({"a": b"private"}))
    name = f"a::{tmp_path}/private.zip"
    archive = origin.add("/a.zip", zip_of({name: b"public", "b:": b"too"}))
    assert list(UrlDataset(f"zip://::{archive}", cache=cache)) == [b"public", b"too"]
    labels = origin.add("/labels.txt", f"{name}\tcat\n".encode())
    dataset = LabelFileDataset(labels, data_dir=f"zip://::{archive}", cache=cache)
    assert cache.get(dataset.urls_for(0)[0]) == b"public"


def test_a_command_needs_leave_and_secrets_stay_hidden(origin, open_cache, tmp_path):
    (tmp_path / "a.zip").write_bytes(zip_of({"a": b"data"}))
    piped = f"pipe:cat {tmp_path}/a.zip # hunter2"
    with pytest.raises(FetchError, match="allow_pipe"):
        list_urls(f"zip://*::{piped}", cache=open_cache())
    cache = open_cache(allow_pipe=True, http=HttpOptions(retries=0))
    assert cache.get(f"zip://a::{piped}") == b"data"
    signed = origin.add("/a.zip", zip_of({"a": b""})).replace("//", "//me:hunter2@")
    for archive in (piped, f"{signed}?token=hunter2"):
        with pytest.raises(NotFoundError, match="zip://b::") as caught:
            cache.get(f"zip://b::{archive}")
        assert "hunter2" not in str(caught.value)


def test_an_archive_that_is_signed_anew_is_still_a_hit(origin, cache):
    archive = origin.add("/a.zip", zip_of({"a": b"data"}))
    signed = f"zip://a::{archive}?X-Goog-Algorithm=a&X-Goog-Credential=b&X-Goog-Signature="
    assert cache.get(signed + "1" * 64) == b"data"
    origin.log.clear()
    assert (cache.get(signed + "2" * 64), origin.log) == (b"data", [])
