"""The tables hold what happened, whatever became of the job or its trace."""

import contextlib
import random
import sqlite3
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import aiocache.profile
from aiocache import FormatError, NotFoundError, SyncCache, _trace
from aiocache.profile import _attribution, _load, _replay, _summary, watch
from tests.origin import Reply, content
from tests.support import KB, MB, python, run_python


def test_the_public_face():
    assert aiocache.profile.__all__ == ["watch"]
    assert _load.DTYPE.itemsize == _trace.RECORD.size == 32
    assert run_python("import sys, aiocache.profile; print('numpy' in sys.modules)") == "False\n"
    batches = iter([1, 2])
    assert watch(batches) is batches


def test_counts_agree_with_the_cache_s_own(profiled, open_cache, origin):
    urls = list(origin.add_many(60, 40 * KB))
    origin.scripts["/o/0"] = [Reply(status=429)]
    cache = open_cache(memory=400 * KB, shared=MB, disk=2 * MB)
    for url in [*urls, *urls[::-1]]:
        cache.get(url)
        cache.view(url)
    cache._handle.tiers._housekeeper.finish(hurry=False)  # Or it would go on evicting.
    stats, profile = cache.stats(), profiled()
    metrics, tiers = (
        profile.metrics,
        {name: getattr(stats, name) for name in ("memory", "shared", "disk")},
    )
    assert metrics.reads == {**{t: s.hits for t, s in tiers.items()}, "source": stats.downloads}
    assert metrics.evicted == {tier: each.evictions for tier, each in tiers.items()}
    assert min(metrics.reads.values()) and min(metrics.evicted.values())
    assert (metrics.downloads, metrics.downloaded_bytes) == (
        stats.downloads,
        stats.downloaded_bytes,
    )
    assert metrics.hosts[0][:5] == (origin.base, stats.downloads, stats.downloaded_bytes, 1, 1)
    assert profile.rows("SELECT count(*) >= 60 FROM moves WHERE kind = 'write'") == [(1,)]


def test_spills(profiled, open_cache, origin):
    cache = open_cache(memory=100 * KB, shared=MB, disk=0)
    tiers = cache._handle.tiers
    for number in range(1, 5):
        key = bytes([number]) * 15 + b"\0"
        tiers.remember(tiers.entry(key, bytes(40 * KB)), tiers.version(key))
    cache.close()
    assert profiled().metrics.spilled == {"memory": 0, "shared": 2, "disk": 0}


def test_ranges_large_objects_failures_and_renewals(profiled, open_cache, origin):
    large, small = origin.add("/large", content(9 * MB)), origin.add("/small", content(KB))
    cache = open_cache()
    for _ in range(2):
        cache.get(small, start=10, stop=30)
        cache.get(large)
    with pytest.raises(NotFoundError):
        cache.get(f"{origin.base}/none")
    origin.add("/large", b"new")
    assert open_cache(revalidate_after=0).get(large) == b"new"
    profile = profiled()
    assert profile.rows("SELECT kind, bytes, request, is_repeat FROM downloads ORDER BY time") == [
        ("range", 20, 1, 0),
        ("whole", 9 * MB, None, 0),
        ("renewal", 3, None, 0),
    ]
    assert profile.rows("SELECT tier, bytes FROM hits") == [("memory", 20), ("disk", 9 * MB)]
    assert profile.rows("SELECT url, bytes, outcome FROM requests ORDER BY id") == [
        (small, 20, "done"),
        (large, 9 * MB, "done"),
        (f"{origin.base}/none", 0, "failed"),
        (large, 3, "done"),
    ]
    assert profile.rows("SELECT count(DISTINCT request) FROM blame") == [(4,)]


def test_a_worker_killed_while_it_waits(profiled, origin, open_cache, directory):
    open_cache().close()
    done, stuck = origin.add("/a", b"abc"), origin.add("/b", b"", Reply(wait=threading.Event()))
    code = "import sys, aiocache; list(map(aiocache.SyncCache(sys.argv[1]).get, sys.argv[2:]))"
    with python(code, directory, done, stuck) as worker:
        origin.wait_for(lambda: origin.requests("/b"))
        worker.kill()
    profile = profiled()
    assert profile.rows("SELECT url, outcome FROM requests") == [(done, "done"), (stuck, "open")]
    assert profile.rows(f"SELECT ending FROM processes WHERE pid = {worker.pid}") == [("open",)]
    assert profile.rows("SELECT count(*) FROM waits WHERE kind = 'source'") == [(2,)]
    assert profile.metrics.endings == {"closed": 1, "open": 1}


@pytest.mark.parametrize("policy", _replay.POLICIES)
def test_the_replay_predicts_a_real_cache(profiled, origin, tmp_path, policy):
    """The prediction comes from a run with another size and the other policy."""
    urls = list(origin.add_many(200, 64 * KB))

    def run(name, **options):
        origin.log.clear()
        with SyncCache(tmp_path / name, memory=0, shared=0, **options) as cache:
            for epoch in range(4):
                for url in random.Random(epoch).sample(urls, 200):
                    cache.get(url)
        return 1 - (len(origin.log) - 200) / 600

    first = run("first", disk=10 * MB, policy="lru" if policy == "epoch" else "epoch")
    [replay] = profiled().metrics.caches
    assert replay.hit_rate == pytest.approx(first) and replay.working_set == 200 * 64 * KB
    predicted = replay.rates[policy][replay.sizes.index(half := 100 * 64 * KB)]
    assert run("second", disk=half, policy=policy) == pytest.approx(predicted, abs=0.05)


def test_a_sampled_replay_agrees_with_a_whole_one(profiled, open_cache, monkeypatch):
    chance, handle = random.Random(0), open_cache()._handle.tiers.trace_id
    keys = [chance.randbytes(8) for _ in range(8000)]
    for _ in range(3):
        for key in chance.sample(keys, len(keys)):
            _trace.emit(_trace.HIT, _trace.DISK, handle, key, 100_000)
    whole = profiled().metrics.caches[0].rates
    monkeypatch.setattr(_replay, "_READS", 6000)
    sampled = profiled().metrics.caches[0].rates
    assert sampled != whole
    assert sampled == {name: pytest.approx(rates, abs=0.03) for name, rates in whole.items()}


@given(
    st.lists(st.floats(0, 1e4).map(lambda x: round(x, 9)), min_size=7, max_size=7), st.booleans()
)
def test_a_request_s_shares_make_a_whole(seconds, held_back):
    shares = _attribution.shares(_attribution.RequestTiming(*seconds, held_back))
    assert min(shares) >= 0 and sum(shares) == pytest.approx(1)


def busy_trace(open_cache, origin, trace):
    cache = open_cache()
    for url in watch(list(origin.add_many(30, KB)) * 300):
        cache.get(url)
    cache.close()
    return sorted(trace.iterdir())


def test_damage_is_reported_and_the_rest_is_read(profiled, open_cache, origin, trace):
    first, second, third, *_ = busy_trace(open_cache, origin, trace)
    whole = profiled().metrics
    assert whole.damage == [] and sum(whole.reads.values()) == 9000
    with first.open("r+b") as file:
        file.seek(2001)
        file.write(b"\xff" * 500)
    third.unlink()
    second.write_bytes(second.read_bytes()[:-10])
    metrics = profiled().metrics
    assert f"{first}, offset" in metrics.damage[0] and len(metrics.damage) == 3
    assert 0 < sum(metrics.reads.values()) < 9000 and metrics.seconds == whole.seconds
    assert any(note.startswith("Left out: ") for note in _summary.notes(metrics))


@pytest.mark.parametrize("seed", range(8))
def test_flipped_bytes_never_crash_it(profiled, open_cache, origin, trace, seed):
    cache, chance = open_cache(), random.Random(seed)
    for url in watch(list(origin.add_many(30, KB)) * 2):
        cache.get(url)
    cache.close()
    [path] = trace.iterdir()
    raw = bytearray(path.read_bytes())
    for _ in range(150):
        raw[chance.randrange(32, 15_000)] = chance.randrange(256)
    path.write_bytes(raw)
    metrics = profiled().metrics
    assert metrics.downloads > 15 and metrics.damage


def test_a_process_without_its_clock_is_reported(profiled, open_cache, trace):
    open_cache().close()
    [path] = trace.iterdir()
    (trace / "aiocache-trace-v1.1-ab.slice_0").write_bytes(path.read_bytes()[32:])
    [message] = profiled().metrics.damage
    assert "1-ab.slice_0: this process's clock record is lost" in message


def test_newer_formats_are_refused_and_left(profiled, open_cache, trace):
    open_cache().close()
    path = profiled().paths["database"]
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(FormatError, match="profile has format 2"):
        profiled()
    (trace / "aiocache-trace-v2.1-ab.slice_0").write_bytes(b"new")
    with pytest.raises(FormatError, match="trace has format 2"):
        profiled()
    assert path.read_bytes() == before
