import gzip

import pytest

ray = pytest.importorskip("ray")

from aiocache.cluster import prefetch, read_shards, read_urls  # noqa: E402
from tests.shards import key_of, plain, serve, tar_of  # noqa: E402
from tests.support import KB, MB  # noqa: E402


def by_url(dataset):
    rows = dataset.take_all()
    found = {row["url"]: row["bytes"] for row in rows}
    assert len(found) == len(rows)
    return found


def test_a_second_epoch_makes_no_request(site, origin):
    objects = origin.add_many(200, KB) | origin.add_many(1, 9 * MB, "/big")
    objects[origin.add("/zeros", b"a\0\0")] = b"a\0\0"
    dataset = read_urls(objects, cache_options=site.options)
    assert not origin.log
    for _ in range(2):
        assert by_url(dataset) == objects
        assert len(origin.log) == len(objects)
    assert sum(map(len, site.holdings(objects))) == len(objects)


def test_tasks_find_what_partition_has_placed_though_every_cpu_is_taken(site, origin):
    objects = origin.add_many(100, KB)
    prefetch(objects, placement="partition", cache_options=site.options)
    trainers = [ray.remote(num_cpus=1)(type("Trainer", (), {})).remote() for _ in range(3)]
    ray.get([trainer.__ray_ready__.remote() for trainer in trainers])
    try:
        assert (
            by_url(read_urls(objects, cache_options={**site.options, "offline": True})) == objects
        )
    finally:
        for trainer in trainers:
            ray.kill(trainer)


def test_shards_give_their_samples_and_are_fetched_once(site, origin):
    urls, samples = serve(origin, [20, 1, 30, 7, 12, 9], pack=gzip.compress)
    dataset = read_shards(origin.base + "/{0..5}.tar", cache_options=site.options)
    for _ in range(2):
        rows = sorted(dataset.take_all(), key=key_of)
        assert plain(rows) == sorted(samples, key=key_of)
        assert {row["__url__"] for row in rows} == set(urls) and len(origin.log) == 6


def test_a_member_that_a_sample_lacks_is_none(site, origin):
    members = [("a.jpg", b"1"), ("a.txt", b"x"), ("b\udcff.jpg", b"2"), ("b\udcff.cls", b"3")]
    url = origin.add("/0.tar", tar_of(members))
    dataset = read_shards(url, select=lambda name: "txt" not in name, cache_options=site.options)
    assert plain(dataset.take_all()) == [
        {"__key__": "a", "jpg": b"1", "cls": None},
        {"__key__": "b\\udcff", "jpg": b"2", "cls": b"3"},
    ]


def test_a_missing_object_is_raised_or_skipped(site, origin):
    objects = origin.add_many(10, KB)
    urls = [*objects, f"{origin.base}/missing"]
    assert by_url(read_urls(urls, on_error="skip", cache_options=site.options)) == objects
    with pytest.raises(FileNotFoundError, match="status 404"):
        read_urls(urls, cache_options=site.options).take_all()
    with pytest.raises(ValueError, match="on_error"):
        read_urls(urls, on_error="substitute")
    with pytest.raises(ValueError, match="No URLs"):
        read_urls([])


def test_others_read_the_share_of_a_dead_node(site, origin):
    objects = origin.add_many(60, KB)
    dataset = read_urls(objects, cache_options=site.options)
    assert by_url(dataset) == objects
    share, node = site.holdings(objects)[2], site.cluster.nodes[2]
    site.kill(node)
    origin.log.clear()
    assert by_url(dataset) == objects
    assert sorted(origin.base + seen.path for seen in origin.log) == sorted(share)
    site.add_node(node.environment["HOME"])
