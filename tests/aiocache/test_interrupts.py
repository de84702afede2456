"""Ctrl-C at any instant of a blocking call, after which the user goes on, as in a notebook."""

import _thread
import faulthandler
import gc
import itertools
import random
import signal
import sys
import threading
import warnings

import pytest

from aiocache import SyncCache
from aiocache.stores.ipc import reaper
from tests.origin import Reply
from tests.stores.helpers import Child
from tests.support import KB, MB, shm_files, until

DATA = bytes(range(256)) * 20
#: Instants tried in each call, besides all those inside the standard library's locking code.
SAMPLE = 25
#: Seconds after which a child shows its threads and ends.
HANG = 60
_LOCKING = ("threading.py", "concurrent/futures", "queue.py")


def read_open(cache, urls):
    with cache.open(urls[0]) as file:
        return [file.read(10) + file.read()]


def read_path(cache, urls):
    with cache.path(urls[0]) as path:
        return [path.read_bytes()]


def leave_a_stream(cache, urls):
    stream = cache.stream(urls)
    try:
        return [next(stream)[1]]
    finally:
        stream.close()


def prefetch(cache, urls):
    """The caller counts a cached object while the loop counts downloads."""
    listed = [*urls, *[urls[0].rsplit("/", 2)[0]] * 130]
    return [DATA * cache.prefetch(listed).ok]


def close_another(cache, urls):
    other = SyncCache(cache.directory)
    try:
        return [other.get(urls[0])]
    finally:
        other.close()


CALLS = {
    "get": lambda cache, urls: [cache.get(urls[0])],
    "range": lambda cache, urls: [DATA[:9] + cache.get(urls[0], start=9)],
    "view": lambda cache, urls: [cache.view(urls[0]), cache.view(urls[0])],
    "get_many": lambda cache, urls: cache.get_many(urls),
    "stream": lambda cache, urls: [data for _, data in cache.stream(urls)],
    "leaving a stream": leave_a_stream,
    "prefetch": prefetch,
    "close": close_another,
    "hint": lambda cache, urls: cache.hint(urls) or [cache.get(urls[0])],
    "open": read_open,
    "path": read_path,
    "references": lambda cache, urls: cache.resolve([cache.ref(urls[0])]),
    "invalidate": lambda cache, urls: cache.invalidate(urls[0]) or [cache.get(urls[0])],
    "put": lambda cache, urls: cache.put(urls[0], DATA) or [cache.lookup(urls[0])],
    "get_or_put": lambda cache, urls: [cache.get_or_put(urls[0], lambda: DATA)],
}


def interrupted(call, *arguments, at=None):
    """Runs `call` with Ctrl-C at its `at`th instant. Returns the file of each instant reached."""
    files = []

    def profile(frame, event, argument):
        # Python delivers signals on entering a function and on leaving a native one.
        if event == "c_return" and argument.__name__ == "__enter__":
            return  # Only 3.14 has this instant, and no `with` can survive it: cpython#148874.
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__:
            files.append(frame.f_code.co_filename)
            if len(files) - 1 == at:
                raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call(*arguments)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return files


def still_works(cache, call, urls):
    """In another thread, which a lock that the interrupted one still holds would block."""
    found = []
    thread = threading.Thread(target=lambda: found.extend(call(cache, urls)), daemon=True)
    thread.start()
    thread.join()
    assert found and all(data == DATA for data in found + call(cache, urls))


def in_a_child(work):
    """A wedged loop would stay wedged for all later tests."""

    def run():
        reaper.ensure = lambda *arguments: None
        sys.unraisablehook = lambda unraisable: None  # Python drops a Ctrl-C in a finalizer.
        warnings.simplefilter("ignore")
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
        gc.freeze()
        work()

    with Child(run) as child:
        assert child.wait() == "done"


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_an_instant_leaves_the_cache_working(origin, directory, name):
    origin.always["*"], call = Reply(body=DATA), CALLS[name]
    batches = ([f"{origin.base}/{turn}/{n}" for n in range(2)] for turn in itertools.count())

    def one_turn(at):
        signal.alarm(HANG)
        with SyncCache(directory, memory=12 * KB, shared=MB, disk=MB) as cache:
            files = interrupted(call, cache, urls := next(batches), at=at)
            still_works(cache, call, urls)
            assert cache.verify().damaged == 0
        return files

    def work():
        files = [one_turn(None) for _ in range(2)][-1]
        locking = [at for at, file in enumerate(files) if any(each in file for each in _LOCKING)]
        others = random.Random(name).sample(range(len(files)), min(SAMPLE, len(files)))
        for at in sorted({*locking, *others}):
            one_turn(at)
        assert len(files) > 20 and (name == "close" or not shm_files(directory))

    in_a_child(work)
    SyncCache(directory).close()  # In place of the reaper, for a `close` that was cut short.


def test_a_close_cut_short_leaves_no_download_task_to_the_collector(origin, directory):
    """It would run the task's clean-up at any allocation, even inside a thread pool's lock."""
    origin.always["*"] = Reply(body=DATA)

    def one_turn(at):
        signal.alarm(HANG)
        cache = SyncCache(directory)
        assert cache.get(f"{origin.base}/{at}") == DATA
        [lifetime] = [engine._lifetime for engine in cache._handle._engines.values()]
        files = interrupted(cache.close, at=at)
        del cache
        until(lambda: gc.collect() >= 0 and lifetime.done())
        return files

    def work():
        files = one_turn(None)
        ours = [at for at, file in enumerate(files) if "_core" in file]
        for at in ours:
            one_turn(at)
        assert len(ours) > 5

    in_a_child(work)
    SyncCache(directory).close()  # In place of the reaper.


def test_real_signals_at_random_moments(origin, directory):
    origin.always["*"] = Reply(body=DATA)

    def work():
        chance, hits, delivered = random.Random(0), 0, []

        def ctrl_c(*_):
            delivered.append(None)  # A signal arrives some time after it is sent.
            raise KeyboardInterrupt

        def repeat(call, urls, turn):
            """Python 3.13 lets a signal escape a `try` that ends with the loop itself."""
            while len(delivered) == turn:
                call(cache, urls)

        signal.signal(signal.SIGINT, ctrl_c)
        with SyncCache(directory, memory=32 * KB, shared=256 * KB, disk=MB) as cache:
            for turn in range(150):
                signal.alarm(HANG)
                call = chance.choice(list(CALLS.values()))
                arguments = threading.get_ident(), signal.SIGINT
                timer = threading.Timer(chance.uniform(0, 0.004), signal.pthread_kill, arguments)
                urls = [f"{origin.base}/{turn}/{n}" for n in range(4)]
                try:
                    _thread.start_new_thread(timer.run, ())  # `start` could itself be hit.
                    repeat(call, urls, turn)
                except KeyboardInterrupt:
                    hits += 1
                still_works(cache, call, urls)
            assert hits > 100 and cache.verify().damaged == 0

    in_a_child(work)
    SyncCache(directory).close()  # In place of the reaper, for a `close` that was cut short.
