"""Nodes that die, come back, and join."""

import collections
import concurrent.futures
import os
import threading

import pytest

pytest.importorskip("ray")

from aiocache import CacheWarning
from aiocache.cluster import prefetch
from tests.origin import Reply
from tests.support import KB, until


def kill_midway(site, origin, objects, placement):
    """The last node dies when the first half is cached, and every node is waiting for more."""
    early, late, gate = list(objects)[:150], list(objects)[150:], threading.Event()
    for url in late:
        origin.always[url.removeprefix(origin.base)] = Reply(wait=gate)
    victim, half_done = site.cluster.nodes[2], threading.Event()
    wanted = 150 * (3 if placement == "replicate" else 1)

    def urls():
        yield from early * 7  # More than one read of the list takes, so that these start now.
        assert half_done.wait(60)
        yield from late

    with concurrent.futures.ThreadPoolExecutor() as pool:
        running = pool.submit(prefetch, urls(), placement=placement, cache_options=site.options)
        try:
            until(lambda: len(origin.log) == 150, 60)
            until(lambda: sum(map(len, site.holdings(early))) == wanted, 60)
            lost_share = site.holdings(early)[2]
            half_done.set()
            origin.wait_for(lambda: len(origin.log) > 155)
            site.kill(victim)
        finally:
            half_done.set()
            gate.set()
        report = running.result(60)
    assert not report.ok and [victim.id[:8] in label for label in report.lost_nodes] == [True]
    assert (report.total, report.failed, report.not_kept) == (1200, 0, 0)
    return victim, lost_share


def test_replicate_finishes_without_a_dead_node_and_a_rerun_copies_to_it(site, origin):
    objects = origin.add_many(300, KB)
    victim, early = kill_midway(site, origin, objects, "replicate")
    assert site.holdings(objects) == [objects] * 2
    counts = collections.Counter(origin.base + seen.path for seen in origin.log)
    assert max(counts.values()) <= 2 and all(counts[url] == 1 for url in early)

    site.add_node(victim.environment["HOME"])
    origin.log.clear()
    report = prefetch(objects, cache_options=site.options)
    assert report.ok and report.copied == 150
    assert [seen.status for seen in origin.log] == [304] * 300
    assert site.holdings(objects) == [objects] * 3


def test_partition_hands_a_dead_node_s_share_on_and_back(site, origin):
    objects = origin.add_many(300, KB)
    victim, early_share = kill_midway(site, origin, objects, "partition")
    first, second = site.holdings(objects)
    assert first | second == objects and len(first) + len(second) == 300

    site.add_node(victim.environment["HOME"])
    origin.log.clear()
    report = prefetch(objects, placement="partition", cache_options=site.options)
    shares = site.holdings(objects)
    assert report.ok and shares[:2] == [first, second]
    assert [seen.status for seen in origin.log] == [304] * 300
    # Under a new Ray id it owns what it did before, and needs only what came while it was away.
    assert shares[2].keys() & set(list(objects)[:150]) == early_share.keys()
    assert report.copied == len(shares[2]) - len(early_share) > 0


def test_a_node_whose_agent_dies_at_the_start_counts_as_lost(site, origin):
    objects, victim = origin.add_many(30, KB), site.cluster.nodes[1]
    home = str(victim.environment["HOME"])

    def arrive():
        return os._exit(1) if os.environ["HOME"] == home else str

    class FatalKey:
        def __call__(self, url):
            return url

        def __reduce__(self):
            return arrive, ()

    with pytest.warns(CacheWarning, match="is left out"):
        report = prefetch(objects, cache_options={**site.options, "key": FatalKey()})
    assert not report.ok and [victim.id[:8] in label for label in report.lost_nodes] == [True]
    assert (report.nodes, report.downloaded, report.copied, report.failed) == (2, 30, 30, 0)


def test_a_new_node_takes_only_its_share_and_from_its_peers(site, origin, tmp_path):
    objects = origin.add_many(400, KB)
    prefetch(objects, placement="partition", cache_options=site.options)
    before = site.holdings(objects)
    node = site.add_node(tmp_path)
    report = prefetch(objects, placement="partition", cache_options=site.options)
    *old, new = site.holdings(objects)
    site.kill(node)
    assert report.ok, report
    assert old == before
    assert [seen.status for seen in origin.log] == [200] * 400 + [304] * 400
    assert 50 < report.copied == len(new) < 150


def test_the_command_says_so_when_its_last_node_dies(site, origin, tmp_path):
    node = site.add_node(tmp_path, resources={"fast": 1})
    url = origin.add("/held", b"x")
    # Retries too, or a kill that took longer than `stall_timeout` would find the work done.
    origin.always["/held"] = Reply(wait=threading.Event())
    process = site.start(url, "--resource", "fast", "--json")
    origin.wait_for(lambda: origin.requests("/held"), 60)
    site.kill(node)
    result, _ = site.finish(process, 2)  # Ray's own news of the death is not among the JSON.
    assert "Every node has been lost" in result["error"] and len(result["lost_nodes"]) == 1
