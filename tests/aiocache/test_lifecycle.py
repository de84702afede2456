"""Forks and exits: what the library does then, and what it leaves alone."""

import multiprocessing
import os
import re
import threading
from pathlib import Path

import pytest

import aiocache
from tests.origin import Reply
from tests.support import in_forks, python, run_python, shm_files

QUIET = {**os.environ, "PYTHONWARNINGS": "ignore"}
LOADERS = {"torch": "torch.utils.data", "paddle": "paddle.io"}


def test_one_module_has_every_fork_and_exit_hook():
    root = Path(aiocache.__file__).parent
    hooks = re.compile(r"register_at_fork|register_after_fork|atexit|\bFinalize\b|excepthook")
    files = [
        Path(folder, name)
        for folder, _, names in os.walk(root, followlinks=True)
        for name in names
        if name.endswith(".py")
    ]
    assert root / "stores/session.py" in files
    assert [path for path in files if hooks.search(path.read_text())] == [root / "_process/fork.py"]


@pytest.mark.parametrize(
    "call",
    [
        "cache.get(url)",
        "cache.get_many([url])",
        "cache.size(url)",
        "list(cache.stream([url]))",
        "cache.prefetch([url])",
    ],
)
def test_a_reading_daemon_ends_silently_at_exit_with_no_hook_replaced(origin, directory, call):
    code = f"""
        import atexit, sys, threading
        hook = threading.excepthook
        # It runs after ours.
        atexit.register(lambda: reader.join() or print(threading.excepthook is hook))
        from aiocache import SyncCache
        cache, url = SyncCache(sys.argv[1]), sys.argv[2]
        reader = threading.Thread(target=lambda: {call}, daemon=True)
        reader.start()
        sys.stdin.readline()
    """
    process = python(code, directory, origin.add("/never", b"b", Reply(wait=threading.Event())))
    origin.wait_for(lambda: origin.requests("/never"))
    assert process.communicate(timeout=20) == ("True\n", "")


def test_a_daemon_that_uses_a_closed_cache_before_the_exit_is_told(directory):
    code = """
        import sys, threading
        from aiocache import SyncCache
        with SyncCache(sys.argv[1]) as cache:
            reader = threading.Thread(target=cache.stats, daemon=True)
        reader.start(), reader.join()
    """
    assert "has been closed" in python(code, directory).communicate(timeout=20)[1]


def test_a_workers_thread_may_read_after_its_main_function_has_returned(origin, directory):
    url, results = origin.add("/a", b"a"), multiprocessing.get_context("fork").SimpleQueue()

    def start(_):
        cache = aiocache.SyncCache(directory)

        def read():
            threading.main_thread().join()
            results.put(cache.get(url))

        threading.Thread(target=read).start()

    in_forks(1, start)
    assert not results.empty()
    assert results.get() == b"a"


def test_exit_frees_a_cache_a_store_and_a_queue_with_no_reaper(directory):
    code = """
        import multiprocessing, sys
        from aiocache import SyncCache, transfer
        from aiocache.stores.ipc import reaper
        from aiocache.video import SharedGopStore
        reaper.ensure = lambda machine, *_: print(machine.name, flush=True)
        def open_all():
            global held
            held = SyncCache(sys.argv[1]), SharedGopStore.create(4, sys.argv[1])
            transfer.init(directory=sys.argv[1])
        worker = multiprocessing.get_context("fork").Process(target=open_all)
        worker.start(), worker.join()
        open_all()
    """
    names = run_python(code, directory).split()
    assert len(names) == 6
    assert not [file for file in os.listdir("/dev/shm") for name in names if name in file]
    assert not shm_files(directory)


@pytest.mark.parametrize(
    "fork",
    [
        "os.waitpid(os.fork() or os._exit(0), 0)",
        "(child := multiprocessing.get_context('fork').Process()).start(), child.join()",
        "subprocess.run(['true'], preexec_fn=int)",
    ],
)
def test_other_forks_wait_for_neither_the_loop_nor_a_blocking_call(fork):
    code = f"""
        import multiprocessing, os, subprocess, threading, time
        os.register_at_fork(before=lambda: times.append(time.monotonic()))  # After ours.
        from aiocache._process import loop_thread, threads
        os.register_at_fork(before=lambda: times.append(time.monotonic()))
        stuck, never, waits = threading.Semaphore(0), threading.Event(), []
        def block():
            stuck.release(), never.wait()
        loop_thread.loop().call_soon_threadsafe(lambda: (threads.in_thread(block), block()))
        stuck.acquire(), stuck.acquire()
        for _ in range(3):
            times = []
            {fork}
            waits.append(times[1] - times[0])
        print(min(waits))
    """
    assert float(run_python(code, env=QUIET)) < 0.05


def test_no_child_inherits_half_of_an_import_by_one_of_our_threads(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, time\n__main__.began.set()\ntime.sleep(1)\nwhole = True\n"
    )
    code = """
        import os, signal, sys, threading
        from aiocache._process import loop_thread, threads
        sys.path.append(sys.argv[1])
        began = threading.Event()
        loop_thread.loop().call_soon_threadsafe(threads.in_thread, __import__, "slow")
        began.wait()
        if not os.fork():
            signal.alarm(10)
            import slow
            print(slow.whole, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code, tmp_path, env=QUIET) == "True\n"


def test_a_fork_lets_a_call_into_openssl_finish():
    """The peer answers a handshake, by hanging up, only once the fork has begun."""
    code = """
        import contextlib, os, socket, ssl, threading
        from aiocache._process import fork, loop_thread, threads
        fork._CALL_WAIT = 30
        ours, peer = socket.socketpair()
        tls = ssl.create_default_context().wrap_socket(
            ours, server_hostname="peer", do_handshake_on_connect=False
        )
        def shake():
            with contextlib.suppress(OSError):
                tls.do_handshake()
        loop_thread.loop().call_soon_threadsafe(threads.in_thread, shake)
        peer.recv(1)
        os.register_at_fork(before=threading.Timer(0.05, peer.close).start)
        if not os.fork():
            print(peer.fileno(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code, env=QUIET) == "-1\n"


@pytest.mark.parametrize("framework", LOADERS)
def test_the_loop_stands_still_while_loaders_in_several_threads_fork(framework):
    pytest.importorskip(framework)
    code = f"""
        import os, threading, time
        from {LOADERS[framework]} import DataLoader, Dataset
        def look():  # Registered first, so it runs after ours and just before the fork.
            before = turns
            time.sleep(0.01)
            moved.append(turns != before)
        os.register_at_fork(before=look)
        import multiprocessing
        multiprocessing.set_start_method("fork", force=True)
        from aiocache._process import loop_thread
        turns, moved = 0, []
        def turn():
            global turns
            turns += 1
            loop_thread.loop().call_later(0.0005, turn)
        class One(Dataset):
            __len__, __getitem__ = lambda self: 1, lambda self, index: 1
        def load():
            list(DataLoader(One(), num_workers=2))
        loop_thread.loop().call_soon_threadsafe(turn)
        load()
        threads = [threading.Thread(target=load) for _ in range({2 * (framework == "torch")})]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        before = turns
        time.sleep(0.2)
        print(set(moved), turns > before)
    """
    assert python(code, env=QUIET).communicate(timeout=100)[0] == "{False} True\n"


@pytest.mark.parametrize("framework", LOADERS)
def test_the_collector_is_tuned_only_in_a_loaders_workers(origin, directory, framework):
    pytest.importorskip(framework)
    code = f"""
        import gc, multiprocessing, sys
        from {LOADERS[framework]} import DataLoader, Dataset
        from aiocache import SyncCache
        multiprocessing.set_start_method("fork", force=True)
        cache, usual = SyncCache(sys.argv[1]), (gc.get_freeze_count(), gc.get_threshold()[0])
        def changes(number):
            cache.get(f"{{sys.argv[2]}}/o/{{number}}")
            return (gc.get_freeze_count() > usual[0]) + (gc.get_threshold()[0] > usual[1])
        class One(Dataset):
            __len__, __getitem__ = lambda self: 1, lambda self, index: changes(0)
        [batch] = DataLoader(One(), num_workers=1)
        with multiprocessing.Pool(1) as pool:
            print(int(batch[0]), pool.apply(changes, [1]), changes(2))
            pool.close(), pool.join()
    """
    origin.add_many(3, 10)
    process = python(code, directory, origin.base, env=QUIET)
    assert process.communicate(timeout=100)[0] == "2 0 0\n"
