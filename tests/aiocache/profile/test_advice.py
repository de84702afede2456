"""Each bottleneck is caused for real. A sleep stands for the training step. What a busy machine
adds shows as local reads and other work, so a cause is weighed against the rest."""

import asyncio
import random
import re
import time

import pytest

from aiocache import Cache, HttpOptions, NotFoundError, SyncCache
from aiocache.datasets import Lookahead, ShardDataset, UrlDataset, iter_samples
from aiocache.profile import watch
from tests.origin import Reply, content
from tests.shards import tar_of
from tests.support import KB, MB, in_forks, until

SLOW = Reply(delay=0.25)


@pytest.fixture(autouse=True)
def _warm(origins, tmp_path):
    """Before tracing begins. A first request loads modules, which would count as its latency."""
    with SyncCache(tmp_path / "warm", shared=0, disk=0) as cache:
        cache.get(origins().add("/warm", b"abc"))


def blames(profile, cause, setting):
    causes = profile.metrics.waiting.causes
    rivals = sum(s for name, s in causes.items() if name not in (cause, "disk", "other"))
    assert causes.get(cause, 0) > rivals, causes
    [finding] = (each for each in profile.findings if each.cause == cause)
    assert finding.setting == setting
    return finding


@pytest.mark.parametrize("limit", ["concurrency", "per_host"])
def test_latency_behind_a_limit(profiled, open_cache, origin, limit):
    urls, origin.always["*"] = list(origin.add_many(16, KB)), SLOW
    cache = open_cache(http=HttpOptions(rate=5000, **{limit: 2}))  # This rate is never reached.
    cache.hint(urls)
    for url in urls:
        cache.get(url)
    finding = blames(profile := profiled(), "latency", limit)
    assert f"({limit}=...) above 2" in finding.advice
    assert profile.metrics.waiting.share > 0.5 and profile.metrics.hosts[0].latency[0] >= 0.25


def test_a_limit_that_no_process_reaches_is_not_blamed(profiled, open_cache, origin):
    urls, origin.always["*"] = list(origin.add_many(20, KB)), Reply(delay=1.5)
    cache = open_cache(http=HttpOptions(concurrency=32))
    in_forks(4, lambda number: len(cache.get_many(urls[number::4])))
    blames(profiled(), "latency", "prefetch")


def test_latency_names_the_slow_host(profiled, open_cache, origins):
    quick, slow = origins(), origins()
    slow.always["*"] = Reply(delay=1.5)
    open_cache().get_many([*quick.add_many(20, KB), *slow.add_many(2, KB)])
    finding = blames(profile := profiled(), "latency", "prefetch")
    assert slow.base in finding.evidence and profile.metrics.hosts[0].name == slow.base


def test_latency_of_awaited_reads_counts_once(profiled, directory, origin):
    urls, origin.always["*"] = origin.add_many(10, KB), Reply(delay=1.5)

    async def main():
        async with Cache(directory) as cache:
            await asyncio.gather(*map(cache.get, urls))

    asyncio.run(main())
    blames(profile := profiled(), "latency", "prefetch")
    assert 1.5 <= profile.metrics.waiting.seconds <= profile.metrics.seconds


def test_bandwidth(profiled, open_cache, origin):
    urls, origin.always["*"] = origin.add_many(4, 320 * KB), Reply(pace=(16 * KB, 0.1))
    assert len(list(open_cache().stream(urls))) == 4
    finding = blames(profiled(), "bandwidth", "prefetch")
    assert "sent 1.3 MB at" in finding.evidence


@pytest.mark.parametrize("read", [ShardDataset, iter_samples])
def test_bandwidth_while_streaming_shards(profiled, open_cache, origin, read):
    shard = tar_of([(f"{n}.bin", content(100 * KB, n)) for n in range(20)])
    url = origin.add("/0.tar", shard, Reply(pace=(100 * KB, 0.1)))
    assert sum(1 for _ in read([url], cache=open_cache())) == 20
    blames(profile := profiled(), "bandwidth", "prefetch")
    assert profile.metrics.waiting.share > 0.5


def test_waiting_for_another_process_has_that_download_s_cause(profiled, open_cache, origin):
    url, cache = origin.add("/a", content(320 * KB), Reply(pace=(16 * KB, 0.1))), open_cache()
    in_forks(2, lambda _: len(cache.get(url)))
    blames(profile := profiled(), "bandwidth", "prefetch")
    assert len(origin.log) == 1
    assert profile.rows("SELECT count(DISTINCT process) FROM blame WHERE request = 1") == [(2,)]


def test_throttling(profiled, open_cache, origin):
    urls = list(origin.add_many(12, KB))
    origin.scripts["/o/3"] = [Reply(status=429, headers={"Retry-After": "1"})]
    origin.scripts["/o/7"] = [Reply(status=503, headers={"Retry-After": "1"})]
    cache = open_cache()
    for url in urls:
        cache.get(url)
    finding = blames(profiled(), "throttling", "rate")
    assert "refused 2 attempts" in finding.evidence


def test_throttling_by_the_user_s_own_rate(profiled, open_cache, origin):
    open_cache(http=HttpOptions(rate=5)).get_many(origin.add_many(14, KB))
    finding = blames(profiled(), "throttling", "rate")
    assert "(rate=...) above 5" in finding.advice


def test_failed_attempts(profiled, open_cache, origin):
    url = origin.add("/a", b"abc", *[Reply(status=500, delay=0.5)] * 2)
    open_cache().get(url)
    finding = blames(profiled(), "errors", "stall_timeout")
    assert "2 retries" in finding.evidence


def test_missing_objects(profiled, open_cache, origin):
    origin.always["*"], cache = Reply(status=404, delay=0.25), open_cache()
    for number in range(4):
        with pytest.raises(NotFoundError):
            cache.get(f"{origin.base}/{number}")
    assert "4 failed for good" in blames(profiled(), "errors", "urls").evidence


def epochs(cache, urls, count, batch=20):
    for epoch in range(count):
        order = random.Random(epoch).sample(urls, len(urls))
        for first in range(0, len(order), batch):
            cache.get_many(order[first : first + batch])


def test_a_cache_too_small_and_the_size_that_cures_it(profiled, origin, tmp_path, monkeypatch):
    urls, origin.always["*"] = list(origin.add_many(60, 50 * KB)), Reply(delay=0.2)
    with SyncCache(tmp_path / "small", memory=0, shared=0, disk=MB) as cache:
        epochs(cache, urls, 5)
    finding = blames(profile := profiled(), "cache", "disk")
    assert profile.metrics.caches[0].repeat_downloads == len(origin.log) - 60
    assert 'policy="epoch"' in finding.advice

    monkeypatch.setenv("AIOCACHE_TRACE", str(tmp_path / "after"))
    origin.log.clear()
    size = re.search(r'disk="(\w+)"', finding.advice)[1]
    with SyncCache(tmp_path / "large", memory=0, shared=0, disk=size) as cache:
        epochs(cache, urls, 5)
    assert len(origin.log) == 60
    assert "cache" not in profiled(tmp_path / "after").metrics.waiting.causes


def test_an_invalidated_object_is_no_sign_of_a_small_cache(profiled, open_cache, origin):
    url, cache = origin.add("/a", b"abc"), open_cache()
    for _ in range(3):
        cache.get(url)
        cache.invalidate(url)
    assert "cache" not in profiled().metrics.waiting.causes


def train(cache, urls, step, *, look_ahead):
    torch = pytest.importorskip("torch")
    order = random.Random(0).sample(range(len(urls)), len(urls))
    dataset = UrlDataset(urls, cache=cache, transform=len)
    batches = [order[first : first + 4] for first in range(0, len(order), 4)]
    sampler = Lookahead(batches, dataset) if look_ahead else batches
    for _ in watch(torch.utils.data.DataLoader(dataset, batch_sampler=sampler, num_workers=1)):
        time.sleep(step)


def test_no_look_ahead_and_its_cure(profiled, origin, tmp_path, monkeypatch):
    urls, origin.always["*"] = list(origin.add_many(56, KB)), SLOW
    with SyncCache(tmp_path / "first") as cache:
        train(cache, urls, 0.02, look_ahead=False)
    finding = blames(before := profiled(), "lookahead", "Lookahead")
    assert before.metrics.waiting.who == "loop" and before.metrics.waiting.share > 0.3

    monkeypatch.setenv("AIOCACHE_TRACE", str(tmp_path / "after"))
    with SyncCache(tmp_path / "second") as cache:
        train(cache, urls, 0.02, look_ahead=True)
    after = profiled(tmp_path / "after").metrics.waiting.causes
    assert after.get("lookahead", 0) < finding.seconds / 3


def test_look_ahead_that_is_too_short(profiled, open_cache, origin):
    urls, origin.always["*"], cache = list(origin.add_many(20, KB)), SLOW, open_cache()
    for number, url in enumerate(urls):
        cache.hint(urls[number + 1 : number + 2])
        cache.get(url)
    blames(profiled(), "lookahead", "batches")


def test_transfers_that_could_run_during_the_step(profiled, open_cache, origin):
    urls, origin.always["*"] = origin.add_many(6, 64 * KB), Reply(pace=(16 * KB, 0.08))
    cache = open_cache()
    for url in urls:
        cache.get(url)
        time.sleep(0.4)
    blames(profiled(), "lookahead", "Lookahead")


def test_a_loop_that_waits_for_decoding(profiled, open_cache, origin):
    url, cache = origin.add("/a", b"abc"), open_cache()
    cache.get(url)
    assert len(list(watch(time.sleep(0.1) or cache.get(url) for _ in range(15)))) == 15
    blames(profiled(), "other", "num_workers")


def test_a_healthy_run_gets_no_advice(profiled, open_cache, origin):
    urls, origin.always["*"], cache = list(origin.add_many(20, KB)), SLOW, open_cache()
    cache.hint(urls)
    until(lambda: cache.stats().shared.entries == 20)
    for url in urls:
        cache.get(url)
        time.sleep(0.02)
    profile = profiled()
    assert (profile.findings, profile.metrics.waiting.seconds) == ([], 0)
    assert profile.metrics.waiting.out_of > 0.3 and profile.metrics.downloads == 20


@pytest.mark.parametrize("read", ["stream", ShardDataset, iter_samples])
def test_what_looks_ahead_by_itself_is_not_told_to(profiled, open_cache, origin, read):
    shards = [origin.add(f"/{n}.tar", tar_of([(f"{n}.bin", b"abc")])) for n in range(4)]
    origin.always["*"], cache = SLOW, open_cache()
    for shard in shards:
        assert list(cache.stream([shard]) if read == "stream" else read([shard], cache=cache))
        time.sleep(0.1)
    assert "looks ahead by itself" in blames(profiled(), "lookahead", "prefetch").evidence
