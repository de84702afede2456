import collections
import os
import signal
import sys
import threading
import warnings

import pytest

from aiocache import CacheWarning, _trace
from tests.support import in_forks, python, run_python


def streams(folder):
    """For each process, its records as (kind, detail, id, time, key, value)."""
    found = collections.defaultdict(list)
    names = [_trace.SLICE_NAME.fullmatch(path.name) for path in folder.iterdir()]
    for name in sorted(names, key=lambda name: int(name[3])):
        for magic, *fields in _trace.RECORD.iter_unpack((folder / name[0]).read_bytes()):
            assert magic == _trace.MAGIC
            found[int(name[2].partition("-")[0])] += [fields] if fields[0] else []
    return found


def hits(records):
    return [record[5] for record in records if record[0] == _trace.HIT]


def emit_hits(values):
    for value in values:
        _trace.emit(_trace.HIT, value=value)


def test_threads_lose_nothing_across_slices(trace):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        shares = [range(n, 80_000, 4) for n in range(4)]
        threads = [threading.Thread(target=emit_hits, args=(share,)) for share in shares]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(hits(streams(trace)[os.getpid()])) == list(range(80_000))
    assert len(list(trace.iterdir())) == 6
    assert {path.stat().st_mode & 0o777 for path in trace.iterdir()} == {0o600}


def test_each_fork_has_its_own_stream(trace):
    emit_hits([-1])
    children = in_forks(3, lambda n: emit_hits([n] * 5000) or os.getpid())
    emit_hits([-2])
    found = {pid: hits(records) for pid, records in streams(trace).items()}
    assert found == {os.getpid(): [-1, -2], **{pid: [n] * 5000 for n, pid in enumerate(children)}}


def test_every_event_outlives_a_kill(trace):
    code = """
        import os, signal
        from aiocache import _trace
        _trace.start()
        for n in range(10_000):
            _trace.emit(_trace.HIT, value=n)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    process = python(code)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert hits(streams(trace)[process.pid]) == list(range(10_000))


def test_the_folder_keeps_to_its_limit(trace, monkeypatch):
    monkeypatch.setenv("AIOCACHE_TRACE_LIMIT", "500kB")
    with pytest.warns(CacheWarning, match="raise AIOCACHE_TRACE_LIMIT") as caught:
        emit_hits(range(100_000))
    assert len(caught) == 1
    assert 250_000 < sum(path.stat().st_size for path in trace.iterdir()) <= 500_000
    assert streams(trace)[os.getpid()][-1][0] == _trace.STOPPED


@pytest.mark.parametrize("fault", ["a file in the way", "a bad limit"])
def test_trouble_costs_one_warning(trace, open_cache, origin, monkeypatch, fault):
    if fault == "a bad limit":
        monkeypatch.setenv("AIOCACHE_TRACE_LIMIT", "lots")
    else:
        trace.write_text("mine")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CacheWarning)
        assert open_cache().get(origin.add("/a", b"abc")) == b"abc"
    assert [str(each.message).startswith(f"Tracing to {trace} has") for each in caught] == [True]


@pytest.mark.skipif(os.geteuid(), reason="only root can mount a small disk")
@pytest.mark.parametrize("spare", ["_trace._SPARE", "-1 << 30"])
def test_a_full_disk_costs_one_warning(trace, spare):
    trace.mkdir()
    mount = 'mount -t tmpfs -o size=300k tmpfs "$AIOCACHE_TRACE" && exec "$@"'
    prefix = ["unshare", "-m", "sh", "-c", mount, "sh"]
    probe = python("", prefix=prefix)
    if probe.communicate()[1]:
        pytest.skip("mounts are not allowed here")
    code = f"""
        import warnings
        from aiocache import _trace
        _trace._SPARE = {spare}
        _trace.start()
        with warnings.catch_warnings(record=True) as caught:
            for n in range(100_000):
                _trace.emit(_trace.HIT)
        print(*[each.message for each in caught], sep="\\n")
    """
    [said] = run_python(code, prefix=prefix).splitlines()
    assert ("to spare" if "SPARE" in spare else "No space left") in said


def test_nothing_is_traced_unasked(open_cache, origin):
    cache = open_cache()
    cache.get(origin.add("/a", b"abc"))
    assert not _trace.on and not cache._handle.tiers.trace_id


def test_no_secret_is_written(trace, open_cache, origin):
    origin.add("/a", b"abc")
    cache = open_cache(allow_pipe=True)
    cache.get(origin.base.replace("//", "//me:hunter2@") + "/a?v=hunter3#hunter4")
    cache.get(f"pipe:echo -H hunter5 '{origin.base}/b?v=hunter6'")
    raw = b"".join(path.read_bytes() for path in trace.iterdir())
    text = b"".join(raw[at + 8 : at + 32] for at in range(0, len(raw), 32))
    assert f":{origin.port}/a".encode() in text and b"pipe:echo" in text
    assert b"hunter" not in text
