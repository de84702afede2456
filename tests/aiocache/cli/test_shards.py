import io
import json
import tarfile

import pytest

from aiocache.datasets import IndexedShardDataset


def shard(first, count):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for number in range(first, first + count):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = 2000
            archive.addfile(member, io.BytesIO(b"%2000d" % number))
    return file.getvalue()


@pytest.mark.parametrize("processes", [1, 2])
def test_tar_keeps_good_shards_and_fails_bad_ones(command, origin, open_cache, tmp_path, processes):
    good = [origin.add(f"/{n}.tar", shard(5 * n, 5)) for n in range(2)]
    bad = [origin.add("/2.tar", shard(0, 5)[:3000]), origin.add("/page", b"<html>Sign in</html>")]
    failures = tmp_path / "failed"
    flags = "--tar", "--processes", processes, "--failures", failures
    report = command.json("prefetch", f"{origin.base}/{{0..2}}.tar::{bad[1]}", *flags, status=1)
    assert (report["total"], report["downloaded"], report["failed"]) == (4, 2, 2)
    found = [json.loads(line) for line in failures.read_text().splitlines()]
    assert sorted((each["url"], each["kind"]) for each in found) == [
        (u, "FormatError") for u in bad
    ]
    assert len(origin.log) == 2 + 2 * 2  # A bad copy is fetched once more.
    cache = open_cache(offline=True)
    assert not any(map(cache.contains, bad))
    assert int(IndexedShardDataset(good, cache=cache)[7]["txt"]) == 7


def test_a_manifest_lets_a_cold_job_start_without_the_shards(command, origin, cache, tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.tar").write_bytes(shard(4 * number, 4))
    report = command.json("index", tmp_path / "{0..2}.tar", "-o", tmp_path / "set.json")
    assert (report["shards"], report["samples"]) == (3, 12)
    cache.clear()
    for path in tmp_path.glob("*.*"):
        origin.add(f"/data/{path.name}", path.read_bytes())
    manifest = f"{origin.base}/data/set.json"
    assert len(IndexedShardDataset(manifest, cache=cache)) == 12
    assert not any(seen.path.endswith(".tar") for seen in origin.log)
    assert command.json("prefetch", "--tar", manifest)["downloaded"] == 3


def test_a_bad_shard_means_no_manifest(command, tmp_path):
    (tmp_path / "0.tar").write_bytes(shard(0, 4)[:3000])
    _, err = command("index", tmp_path / "*.tar", "-o", tmp_path / "set.json", status=2)
    assert "0.tar, offset" in err and not list(tmp_path.glob("set.*"))
    assert (tmp_path / "0.tar").stat().st_size == 3000
