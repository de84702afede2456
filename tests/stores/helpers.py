"""What the tests of the tiers share: values that name themselves, and looks behind the scenes."""

import collections
import contextlib
import functools
import itertools
import os
import signal
import sys
import traceback

from aiocache._core import keys
from aiocache._process import files
from aiocache.stores.backlog import Backlog
from aiocache.stores.ipc import control_block
from aiocache.stores.log import media, policy
from aiocache.stores.log.mapped_index import MappedIndex
from tests.support import KB, MB, allocated, own_folder, shm_files

BLOB = 8 * MB + 1
#: With its header it fills a page, so that the tiny segments of a test waste nothing.
SMALL = 4 * KB - 64

#: Every arrangement of tiers that has at least one.
ARRANGEMENTS = {
    "+".join(names): {tier: None if tier in names else 0 for tier in ("memory", "shared", "disk")}
    for count in (1, 2, 3)
    for names in itertools.combinations(("memory", "shared", "disk"), count)
}


def sized(arrangement, budget):
    return {tier: budget if on is None else 0 for tier, on in ARRANGEMENTS[arrangement].items()}


def only(tier, budget, **options):
    return {**sized(tier, budget), **options}


def value(name, size=SMALL):
    unit = f"<{name}>".encode()
    return (unit * (size // len(unit) + 1))[:size]


def read(cache, name):
    view = cache.lookup(str(name))
    return None if view is None else bytes(view)


def fill(cache, names, size=SMALL):
    for name in names:
        cache.put(str(name), value(name, size))


def present(cache, names, size=SMALL):
    """The names that are cached. Each must have its own bytes."""
    found = {name: read(cache, name) for name in names}
    assert all(data in (None, value(name, size)) for name, data in found.items())
    return [name for name, data in found.items() if data is not None]


def tiers_of(cache):
    return cache._handle.attach()


def flush(cache):
    tiers_of(cache).mover.flush()


def listed(cache, tier, name):
    """Whether the tier has `name`, without that counting as a read."""
    return getattr(tiers_of(cache).session, tier).find(keys.of_value(str(name))) is not None


def segments(directory, pattern="*.seg"):
    return sorted(own_folder(directory).glob(pattern))


def taken(directory, tier):
    """Bytes that the tier's files really take, less the fixed control block."""
    paths = shm_files(directory) if tier == "shared" else own_folder(directory).rglob("*")
    return allocated(path for path in paths if not path.name.endswith(control_block.CONTROL))


def margin(budget):
    """What docs/tiers.md allows beyond a budget."""
    return policy.segment_size(budget) + 64 * KB


def flip(path, offset):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)


class Child:
    """`work()` in a forked process, which ends without any clean-up. A context manager."""

    def __init__(self, work):
        self.pid = os.fork()
        if not self.pid:
            try:
                work()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def wait(self):
        """What happened to it next: "done", "killed" or "stopped"."""
        status = os.waitpid(self.pid, os.WUNTRACED)[1]
        if os.WIFSTOPPED(status):
            return "stopped"
        self.pid = None
        return {0: "done", -signal.SIGKILL: "killed"}[os.waitstatus_to_exitcode(status)]

    def send(self, number):
        os.kill(self.pid, number)
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.pid is not None:
            with contextlib.suppress(KeyError):
                self.send(signal.SIGKILL)


_STEPS = [
    (files.File, "write"),
    (files.File, "write_through"),
    (MappedIndex, "write"),
    (media.SharedMedium, "unlink"),
    (media.FolderMedium, "unlink"),
    (os, "ftruncate"),
    (control_block.Machine, "bump"),
    (control_block.Machine, "bump_all"),
    (Backlog, "push"),
]


def signal_at_step(step, number):
    """In a child: send this process a signal just before its `step`th change to the cache."""
    steps = itertools.count()

    def counted(function):
        def wrapper(*args):
            if next(steps) == step:
                signal.raise_signal(number)
            return function(*args)

        return wrapper

    for owner, name in _STEPS:
        setattr(owner, name, counted(getattr(owner, name)))


def signal_at_line(step, number, modules):
    """In a child: send this process a signal as its main thread comes to the `step`th line run in
    `modules`. It reaches what no function of `_STEPS` stands for, such as a store to a mapping."""
    steps, paths = itertools.count(), {os.path.realpath(module.__file__) for module in modules}
    is_traced = functools.cache(lambda path: os.path.realpath(path) in paths)
    runs = collections.Counter()

    def on_line(frame, event, argument):
        runs[place := (frame.f_code, frame.f_lineno)] += event == "line"
        # A loop's later turns are like its first few.
        if event == "line" and runs[place] <= 3 and next(steps) == step:
            signal.raise_signal(number)
        return on_line

    sys.settrace(lambda frame, *_: on_line if is_traced(frame.f_code.co_filename) else None)
