"""Traces of several runs and of several machines."""

import pytest

from aiocache.profile import _summary
from tests.origin import Reply
from tests.support import KB, run_python

JOB = """
import socket, sys, time
folder, machine, uptime, *urls = sys.argv[1:]
socket.gethostname = lambda: machine
clock = time.monotonic_ns
time.monotonic_ns = lambda: clock() + int(uptime) * 10**9
from aiocache import SyncCache
from aiocache.profile import watch
with SyncCache(folder) as cache:
    list(watch(map(cache.get, urls)))
    cache.clear()
"""


def test_machines_keep_their_own_caches_and_causes(profiled, origins, directory):
    slow, failing = origins(), origins()
    shared = list(slow.add_many(2, KB))
    broken = failing.add("/a", b"abc", Reply(status=500, delay=0.3))
    run_python(JOB, directory, "one", 0, *shared)
    run_python(JOB, directory, "two", 10**6, *shared, broken)
    metrics = (profile := profiled()).metrics
    assert metrics.seconds < 120 and metrics.runs == 1
    assert [(c.machine, c.objects, c.hit_rate) for c in metrics.caches] == [
        ("two", 3, None),
        ("one", 2, None),
    ]
    [(errors,)] = profile.rows("SELECT sum(seconds) FROM blame WHERE cause = 'errors'")
    assert metrics.waiting.how_many == 2 and metrics.waiting.causes["errors"] == pytest.approx(
        errors
    )
    assert "loop in two Main" in profile.paths["report"].read_text()


def test_runs_that_share_a_folder_are_pointed_out(profiled, origin, directory):
    url = origin.add("/a", b"abc")
    run_python(JOB, directory, "one", 0, url)
    assert not any("runs" in note for note in _summary.notes(profiled().metrics))
    run_python(JOB, directory, "one", 0, url)
    assert "holds 2 runs" in _summary.notes(profiled().metrics)[0]
