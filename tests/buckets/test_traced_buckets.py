from tests.aiocache.profile.conftest import profiled, trace  # noqa: F401
from tests.origin import Reply


def test_a_bucket_is_one_host_under_its_own_name(store, profiled, open_cache):  # noqa: F811
    urls, cache = store.fill(["a", "d/b c"]), open_cache()
    for url in urls * 2:
        cache.get(url)
    profile = profiled()
    assert profile.rows("SELECT url, bytes, outcome, sent <= replied FROM requests") == [
        (urls[0], 1, "done", 1),
        (urls[1], 5, "done", 1),
    ]
    assert len(profile.metrics.hosts) == 1 and profile.metrics.reads["memory"] == 2
    assert profile.rows("SELECT count(DISTINCT request) FROM blame") == [(2,)]


def test_a_bucket_that_throttles(scripted_s3, profiled, open_cache):  # noqa: F811
    slow_down = Reply(status=503, body=b"<Error><Code>SlowDown</Code></Error>")
    scripted_s3.add("/bucket/a", b"abc", slow_down)
    assert open_cache().get("s3://bucket/a") == b"abc"
    metrics = profiled().metrics
    assert metrics.hosts[0][:5] == ("s3://bucket", 1, 3, 1, 1)
    assert "throttling" in metrics.waiting.causes
