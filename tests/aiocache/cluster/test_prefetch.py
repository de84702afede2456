import collections
import hashlib
import json
import operator
import signal
import socket
import threading

import pytest

pytest.importorskip("ray")

import aiocache.cluster
from aiocache import CacheError, CacheWarning, NotFoundError, SyncCache, fetchers
from aiocache.cluster import prefetch
from aiocache.datasets import ShardDataset
from aiocache.fetchers import registry
from tests.buckets.fakes import FakeGcs
from tests.origin import Reply, content
from tests.shards import serve
from tests.support import KB, MB, own_folder, run_python


def asked_once(origin, objects):
    paths = collections.Counter(origin.base + seen.path for seen in origin.log)
    return paths == dict.fromkeys(objects, 1)


def test_the_public_names():
    assert aiocache.cluster.__all__ == ["ClusterReport", "prefetch", "read_shards", "read_urls"]


def test_replicate_asks_once_and_a_rerun_only_confirms(site, origin):
    objects = origin.add_many(300, 3 * KB)
    for size in (0, 8 * MB, 8 * MB + 1, 27 * MB):
        objects[origin.add(f"/{size}", content(size))] = content(size)
    size = sum(map(len, objects.values()))
    report = prefetch([*objects, *list(objects)[:5]], cache_options=site.options)
    assert report.ok and (report.total, report.nodes) == (309, 3)
    assert (report.downloaded, report.downloaded_bytes) == (304, size)
    assert asked_once(origin, objects)
    assert site.holdings(objects) == [objects] * 3
    assert 2 * size <= report.copied_bytes <= 2 * (size + 15 * KB)

    with site.cache(site.cluster.nodes[1]) as cache:
        cache.clear()
    origin.log.clear()
    report = prefetch(iter(objects), cache_options=site.options)
    assert report.ok and (report.already_cached, report.copied) == (304, 304)
    assert asked_once(origin, objects) and {seen.status for seen in origin.log} == {304}
    assert site.holdings(objects) == [objects] * 3


def test_partition_puts_each_on_one_node_and_lists_the_failures(site, origin):
    objects = origin.add_many(300, KB)
    bad = [f"{origin.base}/missing?token=hunter2", "gopher://nowhere/x"]
    report = prefetch([*objects, *bad], placement="partition", cache_options=site.options)
    assert not report.ok and (report.downloaded, report.failed, report.copied) == (300, 2, 0)
    assert "hunter2" not in repr(report.failures)
    [missing] = [error for _, error in report.failures if isinstance(error, NotFoundError)]
    assert missing.status == 404 and len(origin.log) == 301
    shares = site.holdings(objects)
    assert sum(map(len, shares)) == 300 and all(len(share) > 50 for share in shares)
    assert shares[0] | shares[1] | shares[2] == objects


def test_revalidation_costs_one_request_and_leaves_one_version(site, origin):
    same, small, big = (
        origin.add(f"/{n}", content(size)) for n, size in enumerate((KB, 2 * KB, 9 * MB))
    )
    prefetch([same, small, big], cache_options=site.options)
    new = {same: content(KB), small: b"new", big: content(10 * MB)}
    origin.add("/1", new[small]), origin.add("/2", new[big]), origin.log.clear()
    report = prefetch(new, cache_options={**site.options, "revalidate_after": 0})
    assert report.ok and (report.downloaded, report.copied) == (2, 4)
    assert sorted(seen.status for seen in origin.log) == [200, 200, 304]
    assert site.holdings(new) == [new] * 3


def test_a_damaged_copy_is_not_passed_on(site, origin):
    objects = origin.add_many(4, 9 * MB)
    head = site.cluster.nodes[0]
    with site.cache(head, offline=False) as cache:
        cache.prefetch(objects)
    for path in own_folder(site.folder(head)).rglob("*"):
        if path.is_file() and path.stat().st_size == 9 * MB:
            with path.open("r+b") as file:
                file.seek(8 * MB + 5)
                file.write(b"damage")
    assert prefetch(objects, cache_options=site.options).ok
    assert site.holdings(objects) == [objects] * 3


def test_a_node_without_room_is_named_and_costs_the_others_nothing(site, origin):
    objects = origin.add_many(12, 512 * KB) | origin.add_many(12, 5 * MB, "/big")
    node = site.cluster.nodes[2]
    with site.cache(node, disk="4MB"), pytest.warns(CacheWarning, match=f"node .*{node.id[:8]}"):
        report = prefetch(objects, cache_options={**site.options, "disk": "1GB"})
    assert not report.ok and not report.failed and 16 <= report.not_kept == len(report.failures)
    assert all(node.id[:8] in str(error) for _, error in report.failures)
    assert site.holdings(objects)[:2] == [objects] * 2


def test_shards_are_indexed_everywhere_and_a_bad_one_kept_nowhere(site, origin):
    urls, _ = serve(origin, [3, 4, 5])
    bad = origin.add("/3.tar", b"<html>" * 200)
    report = prefetch(origin.base + "/{0..3}.tar", tar=True, cache_options=site.options)
    assert [url for url, _ in report.failures] == [bad]
    assert sorted(origin.base + seen.path for seen in origin.log) == [*urls, bad, bad]
    origin.log.clear()
    for node in site.cluster.nodes:
        with site.cache(node) as cache:
            assert len(ShardDataset(urls, cache=cache, index=True)) == 12
            assert not cache.contains(bad)
    assert {seen.status for seen in origin.log} <= {304}


def test_mistakes_are_refused_by_name(site, origin, tmp_path):
    url = origin.add("/a", b"a")
    with pytest.raises(ValueError, match="partition"):
        prefetch([url], placement="spread")
    with pytest.raises(TypeError, match=r"pass \[url\]"):
        prefetch(url)
    with pytest.raises(TypeError, match=r"SyncCache.*dsk"):
        prefetch([url], cache_options={"dsk": 1})
    with SyncCache(tmp_path) as cache, pytest.raises(TypeError, match="a dict"):
        prefetch([url], cache_options=cache)
    with pytest.raises(CacheError, match="resource 'GPU'"):
        prefetch([url], resource="GPU")
    with pytest.raises(CacheError, match=r"On node .*nothing would outlast"):
        prefetch([url], cache_options={**site.options, "disk": 0})
    assert not origin.log


def test_nodes_that_share_a_cache_count_as_one(site, origin, directory):
    objects = origin.add_many(20, KB)
    report = prefetch(objects, cache_options={"directory": directory})
    assert report.ok and (report.nodes, report.copied) == (1, 0) and asked_once(origin, objects)


def test_the_command_checks_digests_and_writes_one_failure_list(site, origin, tmp_path):
    objects = origin.add_many(40, KB)
    digests = {url: hashlib.sha256(data).hexdigest() for url, data in objects.items()}
    digests[wrong := next(iter(objects))] = "A" * 64
    rows = "url,sha256\n" + "".join(f"{url},{digest}\n" for url, digest in digests.items())
    failures = tmp_path / "failed.jsonl"
    process = site.start("-", "--json", "--disk", "1GB", "--failures", failures)
    result, err = site.finish(process, 1, rows)
    counts = [result[name] for name in ("total", "downloaded", "failed", "nodes", "copied")]
    assert counts == [40, 39, 1, 3, 78] and asked_once(origin, objects)
    assert [json.loads(line)["url"] for line in failures.read_text().splitlines()] == [wrong]
    assert [line.split()[:2] for line in err.splitlines()] == [["aiocache:", "failed:"]]
    del objects[wrong]
    assert site.holdings(digests) == [objects] * 3
    for node in site.cluster.nodes:
        with site.cache(node) as cache:
            assert cache.stats().disk.budget == 10**9


def test_the_command_shows_bytes_in_flight_and_stops_on_a_signal(site, origin):
    url = origin.add("/big", content(20 * MB), Reply(pause_at=10 * MB, resume=threading.Event()))
    process = site.start(url, "--placement", "partition", "--log-interval", "0.05")
    assert any("0/1" in line and "10.5 MB" in line for line in process.stderr)
    process.send_signal(signal.SIGTERM)
    out, _ = site.finish(process, 143)
    assert "Partitioned over 3 nodes" in out and "Run it again" in out
    report = prefetch([url], placement="partition", cache_options=site.options)
    assert report.ok and report.downloaded_bytes == 10 * MB


def test_the_command_reads_a_label_file_and_refuses_a_wrong_address(site, origin):
    objects = origin.add_many(6, KB)
    labels = origin.add("/train.txt", "".join(f"o/{n}\tcat\n" for n in range(6)).encode())
    out, err = site.finish(site.start("--labels", labels, "--data-dir", origin.base, "--quiet"))
    assert "Replicated on 3 nodes, with 12 copies" in out and not err
    assert site.holdings(objects) == [objects] * 3
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        wrong = {f"127.0.0.1:{deaf.getsockname()[1]}": "No Ray cluster", "head": "HOST:PORT"}
        for address, advice in wrong.items():
            assert advice in site.finish(site.start(labels, "--ray", address), 2)[1]


def test_without_ray_the_extra_is_named(tmp_path):
    code = """
        import sys
        sys.modules["ray"] = None
        sys.argv[1:] = ["prefetch", "--json", "--ray", "auto", "http://127.0.0.1:1/a"]
        sys.stderr = sys.stdout
        from aiocache.cli import main
        try:
            main()
        except SystemExit as ending:
            print("status", ending.code)
    """
    out = run_python(code)
    assert "aiocache-loader[ray]" in out and "status 2" in out


def test_a_registered_source_reaches_the_nodes(site, origin, monkeypatch):
    objects = origin.add_many(12, KB)
    names = [url.replace("http", "mine") for url in objects]
    monkeypatch.setattr(registry, "registered", {})
    fetchers.register("mine", locate=operator.methodcaller("replace", "mine", "http"))
    pattern = names[0].removesuffix("0") + "{0..11}"
    assert prefetch(pattern, cache_options=site.options).ok and asked_once(origin, objects)
    assert site.holdings(names) == [dict(zip(names, objects.values(), strict=True))] * 3


def test_a_bucket_s_glob_and_endpoint_come_from_the_driver(site, origin, monkeypatch):
    bucket = FakeGcs(origin)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", origin.base)
    bucket.objects.update({f"set/{n} é+.jpg": content(KB, n) for n in range(9)} | {"set/x": b""})
    objects = {f"gs://bucket/{key}": data for key, data in bucket.objects.items() if data}
    result, _ = site.finish(site.start("gs://bucket/set/*.jpg", "--json"))
    assert (result["total"], result["downloaded"], result["copied"]) == (9, 9, 18)
    assert site.holdings(objects) == [objects] * 3
    assert prefetch("gs://bucket/set/*.jpg", cache_options=site.options).already_cached == 9
