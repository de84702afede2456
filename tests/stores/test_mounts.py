"""A full or read-only disk and a small or full /dev/shm, on real mounts in a private namespace."""

import contextlib
import functools
import os
import re
import secrets
import subprocess
import warnings
from pathlib import Path
from unittest import mock

import pytest

from aiocache import CacheError, CacheWarning, SyncCache
from aiocache.stores import budgets
from aiocache.stores.ipc import control_block, reaper
from tests.origin import Origin
from tests.stores.helpers import BLOB, Child, fill, flush, present, tiers_of, value
from tests.support import KB, MB, in_forks, own_folder, run_python

UNSHARE = ["unshare", "--map-root-user", "--mount"]


@functools.cache
def may_mount():
    with contextlib.suppress(OSError):
        probe = [*UNSHARE, "mount", "-t", "tmpfs", "none", "/dev/shm"]
        return subprocess.run(probe, capture_output=True).returncode == 0
    return False


def mount(path, options, kind=("-t", "tmpfs", "none")):
    subprocess.run(["mount", *kind, "-o", options, path], check=True)


def fill_up(path):
    with open(path, "wb", buffering=0) as file, contextlib.suppress(OSError):
        for _ in range(2048):
            file.write(bytes(64 * KB))


def read_twice(cache, origin, count=60):
    objects = origin.add_many(count, 100 * KB)
    objects[origin.add("/big", value("big", BLOB))] = value("big", BLOB)
    for _ in range(2):
        assert cache.get_many(objects) == list(objects.values())
        flush(cache)
    with cache.path(url := next(iter(objects))) as path:
        assert path.read_bytes() == cache.view(url) == objects[url]
    return objects


def disk_that_fills(folder, origin):
    mount(folder, "size=2m")
    with SyncCache(folder, disk="1GB", shared="64MB") as cache:
        objects = read_twice(cache, origin)
        assert len(origin.log) == len(objects)
        fill(cache, ["k"])
        assert present(cache, ["k"]) and cache.verify().damaged == 0
        mount(folder, "remount,size=64m", ())
        tiers_of(cache).machine.words[control_block.DISK_PAUSED_UNTIL] = 0
        fill(cache, ["later"])
    with SyncCache(folder) as cache:
        assert present(cache, ["later"]) and cache.verify().ok
    return "cannot be written to .*No space left"


def disk_full_from_the_start(folder, origin):
    mount(folder, "size=1m")
    fill_up(folder / "other")
    with SyncCache(folder) as cache:
        read_twice(cache, origin)
        fill(cache, ["k"])
        cache.clear()
    return "cannot be written to .*No space left"


def disk_too_full_to_rebuild_the_index(folder, origin):
    mount(folder, "size=4m")
    with SyncCache(folder, memory=0, shared=0, disk="3MB") as cache:
        fill(cache, range(600))
        (own_folder(folder) / "index").write_bytes(b"")
        fill_up(folder / "other")
        cache.discard("599")
        kept = present(cache, range(600))
        assert len(kept) > 500 and kept == list(range(kept[0], 599))  # The oldest have gone.
        fill_up(folder / "more")
        fill(cache, ["k"])
    return "cannot be written to .*No space left"


def disk_that_fills_during_a_clear(folder, origin):
    def truncate_then_fill(fd, size, truncate=os.ftruncate):
        truncate(fd, size)
        fill_up(folder / secrets.token_hex(4))

    mount(folder, "size=4m")
    with SyncCache(folder, memory=0, shared=0, disk="3MB") as cache:
        fill(cache, range(100))
        with mock.patch("os.ftruncate", truncate_then_fill):
            cache.clear()
        assert not present(cache, range(100))


def read_only_with_entries(folder, origin):
    mount(folder, "size=64m")
    with SyncCache(folder) as cache:
        fill(cache, ["k"])
    mount(folder, "remount,ro", ())
    with SyncCache(folder) as cache:
        read_twice(cache, origin)
        fill(cache, ["new"])
        assert present(cache, ["k", "new"]) == ["k", "new"] and cache.verify().ok
        for change in (cache.clear, lambda: cache.discard("k")):
            with pytest.raises(CacheError, match=r"cannot be removed.*[Rr]ead-only"):
                change()
    return "cannot be written to .*[Rr]ead-only"


def read_only_and_empty(folder, origin):
    mount(folder, "ro")
    with SyncCache(folder / "cache") as cache:
        read_twice(cache, origin)
        fill(cache, ["k"])
        cache.discard("k")
    return "cannot be written to .*Read-only"


def docker_s_default(folder, origin):
    mount("/dev/shm", "size=64m")
    with SyncCache(folder) as cache:
        objects = read_twice(cache, origin, 300)
        assert budgets.free_space("/dev/shm") > 40 * MB and len(origin.log) == len(objects)


def a_budget_beyond_dev_shm(folder, origin):
    mount("/dev/shm", "size=8m")
    with SyncCache(folder, shared="1GB") as cache:
        read_twice(cache, origin, 100)
        in_forks(2, lambda me: fill(cache, [me]))
        assert budgets.free_space("/dev/shm") > 3 * MB
    return "shared=1.0 GB is more than it holds"


def dev_shm_that_fills(folder, origin):
    mount("/dev/shm", "size=16m")
    with SyncCache(folder) as cache:
        fill(cache, range(1000))
        view = cache.lookup("999")
        fill_up("/dev/shm/batches")
        objects = read_twice(cache, origin)
        assert len(origin.log) == len(objects) and view == value(999)
        assert len(present(cache, range(1000))) == 1000 and budgets.free_space("/dev/shm") > MB
    return "/dev/shm is too small"


def dev_shm_full_from_the_start(folder, origin):
    mount("/dev/shm", "size=1m")
    fill_up("/dev/shm/batches")
    with SyncCache(folder) as cache:
        objects = read_twice(cache, origin)
        assert len(origin.log) == len(objects)
        with Child(lambda: fill(cache, ["k"])) as worker:
            assert worker.wait() == "done" and present(cache, ["k"])
    return "Shared memory cannot be used"


def what_a_killed_job_left_is_reused(folder, origin):
    """Here no other test's cache can free it first."""

    def job():
        with SyncCache(folder, disk=0) as cache:
            fill(cache, ["k"])
            os._exit(0)

    with Child(job) as child:
        child.wait()
    with SyncCache(folder) as cache:
        assert present(cache, ["k"])


CASES = [
    disk_that_fills,
    disk_full_from_the_start,
    disk_too_full_to_rebuild_the_index,
    disk_that_fills_during_a_clear,
    read_only_with_entries,
    read_only_and_empty,
    docker_s_default,
    a_budget_beyond_dev_shm,
    dev_shm_that_fills,
    dev_shm_full_from_the_start,
    what_a_killed_job_left_is_reused,
]


def run_case(name, folder):
    """In the namespace. A case returns a pattern for the one warning that it may cost."""
    reaper.ensure = lambda *arguments: None
    mount("/dev/shm", "size=256m")
    with warnings.catch_warnings(record=True) as caught, contextlib.closing(Origin()) as origin:
        warnings.simplefilter("always", CacheWarning)
        expected = globals()[name](Path(folder), origin)
    messages = [str(each.message) for each in caught if each.category is CacheWarning]
    assert len(messages) == bool(expected) and all(re.search(expected, m) for m in messages), (
        messages
    )
    assert not [name for name in os.listdir("/dev/shm") if name.startswith("aiocache")]


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_it_costs_one_warning_and_never_the_job(tmp_path, case):
    if not may_mount():
        pytest.skip("this user may not mount a tmpfs in a private namespace")
    code = "import sys; from tests.stores.test_mounts import run_case; run_case(*sys.argv[1:])"
    run_python(code, case, tmp_path, prefix=UNSHARE)
