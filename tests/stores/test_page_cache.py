"""Which writes to disk pass the page cache by."""

import errno

import pytest

from aiocache._process import syscalls
from tests.stores.helpers import fill, flush, present
from tests.support import KB, MB

pytestmark = pytest.mark.usefixtures("no_reaper", "no_janitor")
DONTCACHE = 0x80


@pytest.fixture(params=["as it is", "too old", "short writes"])
def uncached(request, monkeypatch):
    """The sizes of the writes that asked for it, on a kernel of each kind."""
    sizes, pwritev = [], syscalls.pwritev

    def write(fd, parts, offset, flags):
        if flags == DONTCACHE:
            sizes.append(sum(map(len, parts)))
            if request.param == "too old":
                raise OSError(errno.EOPNOTSUPP, "Operation not supported")
            if request.param == "short writes":
                return pwritev(fd, parts[:1], offset, 0)
        return pwritev(fd, parts, offset, flags)

    monkeypatch.setattr(syscalls, "pwritev", write)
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
