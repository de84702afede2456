"""Which writes to disk pass the page cache by."""

import errno
import fcntl
import os

import pytest

from aiocache.stores.log import writer
from tests.stores.helpers import fill, flush, present
from tests.support import KB, MB

pytestmark = pytest.mark.usefixtures("no_reaper", "no_janitor")


@pytest.fixture(params=["as it is", "refused", "short writes"])
def uncached(request, monkeypatch):
    """The sizes of the writes that asked for it, on a file system of each kind."""
    sizes, pwritev = [], os.pwritev

    def write(fd, parts, offset):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            sizes.append(size := sum(map(len, parts)))
            assert offset % 4096 == size % 4096 == 0
            if request.param == "refused":
                raise OSError(errno.EINVAL, "Invalid argument")
            if request.param == "short writes":
                return pwritev(fd, [parts[0][:8192]], offset)
        return pwritev(fd, parts, offset)

    monkeypatch.setattr(os, "pwritev", write)
    monkeypatch.setattr(writer, "_LEAST_DIRECT", 128 * KB)  # A small tier has short segments.
    return sizes


@pytest.mark.parametrize(
    ("policy", "count", "passes_by"),
    [("epoch", 30, True), ("lru", 30, False), ("epoch", 1, False), ("epoch", 48, False)],
    ids=["kept in shared memory", "may be evicted", "a short run", "the disk is behind"],
)
def test_only_a_spare_copy_passes_it_by(open_cache, uncached, policy, count, passes_by):
    with open_cache(policy=policy, shared=16 * MB, disk=1000 * MB) as cache:
        fill(cache, range(count), 100 * KB)
        flush(cache)
    assert bool(uncached) == passes_by
    assert len(present(open_cache(shared=0), range(count), 100 * KB)) == count


def test_what_the_shared_tier_has_no_room_for_stays_in_it(open_cache, uncached):
    cache = open_cache(policy="epoch", shared=16 * MB, disk=1000 * MB)
    fill(cache, range(200), 100 * KB)
    flush(cache)
    uncached.clear()
    fill(cache, range(200, 205), 100 * KB)
    flush(cache)
    assert not uncached


def test_runs_that_pass_it_by_are_found_again_without_the_index(open_cache, directory, uncached):
    """Each is put in line with the pages by a filler, which a walk must step over."""
    with open_cache(policy="epoch", shared=64 * MB, disk=100 * MB) as cache:
        for first in range(0, 60, 6):
            fill(cache, range(first, first + 6), 100 * KB + 1)
            flush(cache)
            open_cache(shared=0).put(f"between {first}", bytes(first * 37))
    assert len(uncached) >= 8
    for index in directory.rglob("index"):
        index.unlink()
    with open_cache(shared=0) as cache:
        assert len(present(cache, range(60), 100 * KB + 1)) == 60
        assert cache.verify().damaged == 0
