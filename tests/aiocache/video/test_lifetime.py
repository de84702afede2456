"""The store among processes and threads, and through their deaths."""

import concurrent.futures
import gc
import multiprocessing
import os
import pickle
import random
import signal
import subprocess

import pytest

from aiocache import CacheError, EvictedError
from aiocache.video import SharedGopStore, _store
from tests.aiocache.video.support import payload, store_files
from tests.support import KB, MB, in_forks, python, run_python, until


def calls(store, ref):
    return [
        lambda: store.put("a", 5, 1, b"x"),
        lambda: store.lookup("a", 0),
        lambda: store.read(ref),
        lambda: store.get_batch([]),
        store.get_stats,
        store.reset_stats,
        store.__enter__,
    ]


def test_the_class_points_to_its_factories():
    with pytest.raises(RuntimeError, match=r"create\(\).*attach\(\)"):
        SharedGopStore(capacity=4, store_id=0)


def test_attaching_needs_a_store_of_that_capacity(create, store_id):
    with pytest.raises(FileNotFoundError, match=r"create\(\)"):
        SharedGopStore.attach(4, store_id)
    assert not store_files(store_id)
    create(4)
    with pytest.raises(ValueError, match="has capacity=4, not 5"):
        SharedGopStore.attach(5, store_id)
    with SharedGopStore.attach(capacity=4, store_id=store_id) as store:
        assert (store.capacity, store.store_id) == (4, store_id)


@pytest.mark.parametrize(
    "options",
    [{"capacity": 0}, {"capacity": 10**9}, {"max_bytes": 0}, {"grace_bytes": "plenty"}],
)
def test_bad_limits_are_refused_by_name(create, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        create(**options)


def test_creating_over_a_live_store_leaves_it_alone(store, store_id):
    ref = store.put("a", 0, 1, b"kept")
    with pytest.raises(FileExistsError, match=r"attach\(\)"):
        SharedGopStore.create(8, store_id)
    assert bytes(store.read(ref)) == b"kept"


def test_one_of_many_simultaneous_creators_wins(store_id):
    tried = multiprocessing.get_context("fork").Barrier(6)

    def create(_):
        try:
            store = SharedGopStore.create(4, store_id)
        except FileExistsError:
            store = None
        tried.wait(60)
        return store is not None and store.close() is None

    assert sum(in_forks(6, create)) == 1


HOLD = """
    import sys
    from aiocache.stores.ipc import reaper
    from aiocache.video import SharedGopStore
    if sys.argv[2] == "alone":
        reaper.ensure = lambda *arguments: None
    SharedGopStore.create(4, int(sys.argv[1])).put("a", 0, 1, b"old")
    print(flush=True)
    sys.stdin.read()
"""


def kill_a_creator(store_id, mode):
    with python(HOLD, store_id, mode) as process:
        process.stdout.readline()
        assert store_files(store_id)
        process.kill()


def test_a_dead_store_can_be_created_over_but_not_attached(create, store_id):
    kill_a_creator(store_id, "alone")
    store = create(9)
    assert (store.lookup("a", 0), store.get_stats()["pool_usage"]) == (None, "0/9")
    store.cleanup()
    kill_a_creator(store_id, "alone")
    with pytest.raises(FileNotFoundError, match=r"create\(\)"):
        SharedGopStore.attach(4, store_id)


def test_a_job_that_is_killed_or_just_ends_leaves_nothing(store_id):
    kill_a_creator(store_id, "reaped")
    until(lambda: not store_files(store_id))
    run_python(HOLD, store_id, "alone")
    assert not store_files(store_id)


def test_every_call_after_cleanup_is_an_error_and_spares_a_successor(create, store_id):
    store = create()
    other, copy = SharedGopStore.attach(8, store_id), pickle.loads(pickle.dumps(store))
    ref = other.put("a", 0, 1, b"old")
    other.read(ref)
    store.cleanup()
    assert not store_files(store_id)
    successor = create()
    kept = successor.put("a", 0, 1, b"new")
    for handle in (store, other, copy):
        for call in calls(handle, ref):
            with pytest.raises(CacheError, match=r"create\(\)"):
                call()
        handle.cleanup()
        handle.close()
    with SharedGopStore.attach(8, store_id) as late:
        assert bytes(late.read(kept)) == b"new"


def test_close_detaches_one_handle_and_cleanup_still_works_after_it(store, store_id):
    other = SharedGopStore.attach(8, store_id)
    ref = store.put("a", 0, 1, b"kept")
    store.close()
    for call in calls(store, ref):
        with pytest.raises(CacheError, match="closed"):
            call()
    assert bytes(other.read(ref)) == b"kept"
    store.cleanup()
    assert not store_files(store_id)
    other.close()


def test_only_the_creator_cleans_up_after_a_with_block(store_id):
    def use(handle):
        with handle:
            return handle.put("a", 0, 1, b"kept")

    with SharedGopStore.create(8, store_id) as store:
        idle = SharedGopStore.attach(8, store_id)
        refs = [*in_forks(1, lambda _: use(store)), use(SharedGopStore.attach(8, store_id))]
        assert [bytes(each) for each in store.get_batch(refs)] == [b"kept"] * 2
    assert not store_files(store_id)
    idle.close()


def test_handles_that_are_dropped_detach(store, store_id):
    for _ in range(5):
        SharedGopStore.attach(8, store_id).lookup("a", 0)
    gc.collect()
    until(lambda: store._attachment._membership.machine.members() == 1)


def test_a_fresh_interpreter_takes_a_pickled_handle_and_needs_no_pyav(store):
    code = """
        import pickle, sys
        import aiocache
        assert "aiocache.video" not in sys.modules
        sys.modules["av"] = None
        store = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(pickle.dumps(store.put("a", 0, 30, b"from afar")).hex())
        try:
            aiocache.video.VideoReader()
        except ImportError as error:
            print(error)
    """
    ref, message = run_python(code, pickle.dumps(store).hex()).splitlines()
    assert bytes(store.read(pickle.loads(bytes.fromhex(ref)))) == b"from afar"
    assert "aiocache-loader[video]" in message


def size_of(number):
    return number * 7919 % (40 * KB)


def exercise(store, seed, steps):
    """Returns how many reads came too late. None may give other bytes."""
    chance, late = random.Random(seed), 0
    for _ in range(steps):
        number = chance.randrange(200)
        expected = payload(number, size_of(number))
        ref = store.lookup("v", 30 * number + 7) or store.put("v", 30 * number, 30, expected)
        assert ref[1:] == (len(expected), 30 * number, 30)
        try:
            found = store.read(ref) if number % 2 else store.get_batch([ref])[0]
            assert found.tobytes() == expected
        except EvictedError:
            late += 1
    return late


@pytest.mark.parametrize("grace_bytes", [0, "1GB"])
def test_threads_in_forked_children_read_the_right_bytes(create, grace_bytes):
    store = create(16, grace_bytes=grace_bytes)
    exercise(store, 0, 50)

    def child(number):
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            return sum(threads.map(lambda n: exercise(store, f"{number} {n}", 400), range(3)))

    late = sum(in_forks(3, child))
    assert late == 0 if grace_bytes else late < 1800


def test_simultaneous_look_ups_are_all_owed(create):
    store, count = create(1), 20_000
    store.get_batch([store.put("a", 0, 1, b"x")])
    refs = in_forks(3, lambda _: [store.lookup("a", 0) for _ in range(count)])
    store.put("b", 0, 1, b"y")
    last = refs[0].pop()
    for batch in (*refs, []):
        store.get_batch(batch)
    assert bytes(store.get_batch([last])[0]) == b"x"
    store.get_batch([])
    with pytest.raises(EvictedError):
        store.read(last)


def test_cleanup_under_busy_writers_leaves_nothing(create, store_id):
    store = create(4, grace_bytes=0)

    def work(number):
        if number == 0:
            until(lambda: store.get_stats()["pool_usage"] == "4/4")
            return store.cleanup()
        with pytest.raises(CacheError, match="removed"):
            for n in range(100_000):
                store.put(f"v{number}", n, 1, bytes(300 * KB))
        return None

    in_forks(3, work)
    assert not store_files(store_id)


def test_a_thousand_kills_wedge_nothing(store_id):
    code = """
        import os, random, signal, sys
        from aiocache.video import SharedGopStore
        from aiocache.video._catalog import BUSY
        from tests.aiocache.video.support import audit, gop_bytes, payload

        def write(store, chance):
            store.get_stats()
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.003))  # Fatal.
            while True:
                number = int(chance.expovariate(0.03))
                ref = store.put("v", number, 1, DATA[number % 50])
                if number % 4 == 0:
                    store.get_batch([ref])

        DATA = [payload(n, n * 2003) for n in range(50)]
        with SharedGopStore.create(16, int(sys.argv[1]), grace_bytes=300_000) as store:
            interrupted = 0
            for kill in range(1000):
                if not (pid := os.fork()):
                    write(store, random.Random(kill))
                assert os.waitpid(pid, 0)[1] == signal.SIGALRM
                interrupted += store._attachment.catalog.words[BUSY]
                for number in range(0, 60):
                    if ref := store.lookup("v", number):
                        assert store.read(ref).tobytes() == DATA[number % 50]
                if kill % 3 == 0:
                    audit(store)
            store.get_batch([store.put("last", 0, 1, b"x")])
            print(interrupted, gop_bytes(store))
    """
    interrupted, size = map(int, run_python(code, store_id).split())
    assert interrupted > 100
    assert size < 8 * MB


def test_a_stopped_writer_holds_up_only_puts(create, monkeypatch):
    monkeypatch.setattr(_store, "_LOCK_WAIT", 0.1)
    store = create(1)
    evicted, ref = store.put("a", 0, 1, b"a"), store.put("b", 0, 1, b"b")
    if not (pid := os.fork()):
        store._change(lambda writer: os.kill(os.getpid(), signal.SIGSTOP))
        os._exit(0)
    try:
        os.waitpid(pid, os.WUNTRACED)
        assert store.lookup("b", 0) == ref
        assert [bytes(each) for each in store.get_batch([evicted, ref])] == [b"a", b"b"]
        with pytest.raises(CacheError, match="stopped"):
            store.put("c", 0, 1, b"c")
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    assert bytes(store.read(store.put("c", 0, 1, b"c"))) == b"c"


def test_a_torn_log_header_empties_the_store(store):
    ref = store.put("a", 0, 1, b"old")
    store._attachment.log.index.write(16, b"torn")
    assert bytes(store.read(store.put("b", 0, 1, b"new"))) == b"new"
    assert store.lookup("a", 0) is None
    with pytest.raises(EvictedError):
        store.read(ref)


SMALL_SHM = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=12m none /dev/shm && "$@"', "-")


def test_a_full_dev_shm_is_an_error_that_loses_nothing():
    if subprocess.run(["env", *SMALL_SHM, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a small /dev/shm of its own")
    code = """
        import os, pytest
        from aiocache import CacheError
        from aiocache.video import SharedGopStore
        from tests.aiocache.video.support import audit, payload

        with pytest.raises(OSError, match="--shm-size"):
            SharedGopStore.create(10_000_000)
        assert not os.listdir("/dev/shm")
        with SharedGopStore.create(100_000) as store:
            refs = []
            for size in (11 << 20, 1 << 20, 30_000, 10):
                with pytest.raises(CacheError, match="--shm-size"):
                    while True:
                        refs.append((store.put("v", len(refs), 1, payload(len(refs), size)), size))
            assert len(refs) > 9
            for number, (ref, size) in enumerate(refs):
                assert store.lookup("v", number) == ref
                assert store.read(ref).tobytes() == payload(number, size)
            audit(store)
            with pytest.raises(OSError, match="--shm-size"):
                SharedGopStore.create(1, store_id=1)
        assert not os.listdir("/dev/shm")
    """
    run_python(code, prefix=SMALL_SHM)
