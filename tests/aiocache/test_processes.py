"""Threads, forks, spawns, signals and exits."""

import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from aiocache import EvictedError, HttpOptions, SyncCache
from aiocache._core import references
from tests.origin import Reply, content
from tests.support import MB, in_forks, python, run_python, shm_files, until


@pytest.mark.parametrize("tiers", [{}, {"shared": 0}, {"disk": 0}])
def test_threads_and_processes_cause_one_download_each(origin, open_cache, tiers):
    objects = {**origin.add_many(150, 5000), **origin.add_many(1, 9 * MB, "/large")}
    origin.always["*"] = Reply(delay=0.002)
    cache, urls = open_cache(**tiers), list(objects)

    def read(number):
        cache.hint(urls[number::3])
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            some = pool.submit(cache.get_many, urls[::-1])
            each = list(pool.map(cache.get, urls))
        return each == some.result()[::-1] == list(objects.values())

    assert in_forks(6, read) == [True] * 6
    assert len(origin.log) == len(objects)


def test_make_runs_once_per_machine(cache, tmp_path):
    def make():
        (tmp_path / f"made-by-{os.getpid()}").touch()
        time.sleep(0.05)
        return b"%d" % os.getpid()

    assert len(set(in_forks(6, lambda _: cache.get_or_put("k", make)))) == 1
    assert len(list(tmp_path.glob("made-by-*"))) == 1


def test_parent_and_child_go_on_after_a_fork_made_mid_download(origin, directory):
    code = """
        import concurrent.futures, os, sys
        from aiocache import SyncCache
        cache, (slow, other, later) = SyncCache(sys.argv[1]), sys.argv[2:]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            reading = pool.submit(cache.get, slow)
            sys.stdin.readline()
            if not (child := os.fork()):
                assert cache.get(other) == b"other"
                print("forked", flush=True)
                assert len(cache.get(slow)) == 100_000
                cache.close()
                import gc; gc.collect()
                os._exit(0)
            assert len(reading.result()) == 100_000
        assert os.waitpid(child, 0)[1] == 0
        if not (child := os.fork()):
            sys.exit()  # This one runs every finalizer.
        assert os.waitpid(child, 0)[1] == 0
        print(cache.get(later).decode())
    """
    resume = threading.Event()
    slow = origin.add("/slow", content(100_000), Reply(pause_at=50_000, resume=resume))
    urls = slow, origin.add("/other", b"other"), origin.add("/later", b"later")
    process = python(code, directory, *urls, env={**os.environ, "PYTHONWARNINGS": "ignore"})
    origin.wait_for(lambda: origin.log and origin.log[0].sent)
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "forked\n"
    resume.set()
    assert process.communicate(timeout=60) == ("later\n", "")
    assert len(origin.log) == 3
    assert origin.connections == 2  # The parent's connection outlived both children.


def key_of(url):
    return url.rpartition("/")[2]


def read_in_worker(cache, url):
    return cache.get(url), cache.ref(url)


@pytest.mark.parametrize("start", ["spawn", "forkserver"])
def test_a_handle_travels_as_its_settings(origin, open_cache, start):
    cache = open_cache(key=key_of, http=HttpOptions(headers={origin.base: {"X-Team": "a"}}))
    cache.put("big", bytes(MB))
    assert len(pickle.dumps(cache)) < 2000
    with multiprocessing.get_context(start).Pool(1) as pool:
        data, ref = pool.apply(read_in_worker, (cache, origin.add("/x/a", b"data")))
    assert data == cache.get(origin.base + "/y/a") == cache.resolve([ref])[0] == b"data"
    assert [seen.headers["x-team"] for seen in origin.log] == ["a"]


def test_hits_never_start_a_loop(origin, cache):
    objects = origin.add_many(5, 100)
    cache.prefetch(objects)

    def read(_):
        cache.hint(objects)
        assert cache.get_many(objects) == [bytes(cache.view(url)) for url in objects]
        assert dict(cache.stream(objects)) == {url: cache.get(url) for url in objects} == objects
        return [thread.name for thread in threading.enumerate() if "loop" in thread.name]

    assert in_forks(1, read) == [[]]


def test_what_a_worker_left_unwritten_reaches_the_disk(origin, directory):
    objects = origin.add_many(50, 10_000)
    with SyncCache(directory) as cache:
        if not (child := os.fork()):
            cache.get_many(objects)
            os._exit(0)
        os.waitpid(child, 0)
    assert not shm_files(directory)
    with SyncCache(directory, offline=True) as cache:
        assert cache.get_many(objects) == list(objects.values())


def test_a_worker_that_opened_the_cache_itself_frees_it(origin, directory):
    url = origin.add("/a", b"a")
    held = []
    assert in_forks(1, lambda _: held.append(SyncCache(directory)) or held[0].get(url)) == [b"a"]
    assert not shm_files(directory)


def test_a_forgotten_handle_lets_go_of_everything(origin, directory):
    url = origin.add("/a", b"a")
    with SyncCache(directory) as warm_up:
        warm_up.get(origin.add("/b", b"b"))
    until(lambda: not origin._server.sockets)
    before = set(os.listdir("/proc/self/fd"))
    assert SyncCache(directory).get(url) == b"a"
    gc.collect()
    until(lambda: not shm_files(directory))
    until(lambda: gc.collect() is None or set(os.listdir("/proc/self/fd")) <= before)


def all_asleep(pid):
    with contextlib.suppress(OSError):  # A thread has just ended.
        states = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]
        return all(state.rpartition(") ")[2].startswith("S") for state in states)
    return False


ENDINGS = {
    "get": "cache.get(urls[-1])",
    "stream": "list(cache.stream(urls))",
    "prefetch": "cache.prefetch(urls)",
    "open": "cache.open(urls[-1]).__enter__()",
    "async": "asyncio.run(Cache(sys.argv[1]).get_many(urls))",
    "loader": "from torch.utils.data import DataLoader; from aiocache.datasets import UrlDataset;"
    " list(DataLoader(UrlDataset(urls, cache=cache), num_workers=2))",
}


@pytest.mark.parametrize(
    ("how", "number"),
    [(how, signal.SIGINT) for how in ENDINGS if how != "loader"]
    + [("stream", signal.SIGTERM), ("loader", signal.SIGTERM), ("get", signal.SIGKILL)],
)
def test_a_signal_ends_the_job_promptly_and_leaks_nothing(origin, directory, how, number):
    if how == "loader":
        pytest.importorskip("torch")
    code = f"""
        import asyncio, signal, sys
        from aiocache import Cache, SyncCache
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cache, urls = SyncCache(sys.argv[1]), sys.argv[2:]
        cache.get(urls[0])
        try:
            {ENDINGS[how]}
        except KeyboardInterrupt:
            print("interrupted")
    """
    urls = origin.add("/a", b"a"), origin.add("/never", b"b", Reply(wait=threading.Event()))
    # Under forkserver, Python itself reports the semaphores of a DataLoader that was killed.
    env = {**os.environ, "PYTHONWARNINGS": "ignore:resource_tracker"}
    process = python(code, directory, *urls, start_new_session=True, env=env)
    origin.wait_for(lambda: origin.requests("/never"), 90)
    # Python loses a KeyboardInterrupt that lands in a weak reference's callback.
    until(lambda: all_asleep(process.pid))
    os.killpg(process.pid, number)
    said = "interrupted\n" if number == signal.SIGINT else ""
    assert process.communicate(timeout=20) == (said, "")
    until(lambda: not shm_files(directory))
    with SyncCache(directory, offline=True) as cache:
        assert cache.get(urls[0]) == b"a"


def test_a_hook_that_exits_does_not_take_the_loop_with_it(origin, open_cache):
    url = origin.add("/a", b"a")
    with pytest.raises(SystemExit, match="no token"):
        open_cache(http=HttpOptions(auth=lambda url, refresh: sys.exit("no token"))).get(url)
    assert open_cache().get(url) == b"a"


def test_a_thread_may_go_on_reading_after_the_main_one_has_ended(origin, directory):
    code = """
        import sys, threading
        from aiocache import SyncCache
        def work():
            threading.main_thread().join()
            print(cache.get(sys.argv[2].replace("127.0.0.1", "localhost")).decode())
        cache = SyncCache(sys.argv[1])
        cache.get(sys.argv[2])
        threading.Thread(target=work).start()
    """
    assert run_python(code, directory, origin.add("/a", b"a")) == "a\n"


def test_exit_is_silent_with_a_daemon_reading_and_a_loop_left_stopped(origin, directory):
    code = """
        import asyncio, atexit, sys, threading
        atexit.register(lambda: reader.join())  # It runs after ours.
        from aiocache import Cache, SyncCache
        cache, awaited = SyncCache(sys.argv[1]), Cache(sys.argv[1])
        asyncio.new_event_loop().run_until_complete(awaited.get(sys.argv[2]))
        reader = threading.Thread(target=cache.get, args=sys.argv[3:], daemon=True)
        reader.start()
        sys.stdin.readline()
    """
    urls = origin.add("/a", b"a"), origin.add("/never", b"b", Reply(wait=threading.Event()))
    process = python(code, directory, *urls)
    origin.wait_for(lambda: origin.requests("/never"))
    assert process.communicate(timeout=20) == ("", "")
    assert not shm_files(directory)


def test_breaking_out_of_a_loader_is_clean(origin, directory):
    pytest.importorskip("torch")  # `make test-core` has none.
    code = """
        import sys
        from torch.utils.data import BatchSampler, DataLoader, RandomSampler
        from aiocache import SyncCache
        from aiocache.datasets import Lookahead, UrlDataset
        urls = [f"{sys.argv[2]}/o/{n}" for n in range(600)]
        dataset = UrlDataset(urls, cache=SyncCache(sys.argv[1]), transform=len)
        batches = Lookahead(BatchSampler(RandomSampler(dataset), 4, False), dataset)
        for _ in range(2):
            for batch in DataLoader(dataset, batch_sampler=batches, num_workers=2):
                print(batch.tolist())
                break
    """
    origin.add_many(600, 10)
    origin.always["*"] = Reply(delay=0.05)
    env = {**os.environ, "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run_python(code, directory, origin.base, env=env) == "[10, 10, 10, 10]\n" * 2
    assert not shm_files(directory)


@pytest.mark.parametrize("size", [0, 1000, 9 * MB])
def test_a_reference_is_small_and_resolves_in_another_process(origin, cache, size):
    url = origin.add("/a", data := content(size)) + "?token=hunter2"
    [ref] = in_forks(1, lambda _: cache.ref(url))
    assert len(pickle.dumps(ref)) < 250
    assert "hunter2" not in repr(ref)
    [view] = cache.resolve([ref])
    assert (view, view.readonly, ref.size, len(origin.log)) == (data, True, size, 1)
    cache.clear()
    assert cache.resolve([ref, ref]) == [data, data]
    assert len(origin.log) == 2


def test_a_reference_made_while_its_object_is_replaced_is_to_the_old_bytes(
    origin, cache, monkeypatch
):
    url, real = origin.add("/a", b"old"), references._hash

    async def replace_meanwhile(operations, view):
        monkeypatch.setattr(references, "_hash", real)
        cache.invalidate(origin.add("/a", b"new"))
        cache.get(url)
        return await real(operations, view)

    monkeypatch.setattr(references, "_hash", replace_meanwhile)
    ref = cache.ref(url)
    with pytest.raises(EvictedError, match="changed"):
        cache.resolve([ref])


def test_a_reference_never_resolves_to_other_bytes(origin, cache):
    ref = cache.ref(url := origin.add("/a", b"old"))
    origin.add("/a", b"new")
    assert cache.resolve([ref]) == [b"old"]
    cache.invalidate(url)
    with pytest.raises(EvictedError, match="changed"):
        cache.resolve([ref])
    with pytest.raises(TypeError, match=r"\[ref\]"):
        cache.resolve(ref)
