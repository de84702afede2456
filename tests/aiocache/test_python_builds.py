"""What a Python has depends on how it was built. conda-forge's and uv's lack parts of `os`."""

import os

import pytest

from aiocache._process import syscalls
from tests.shards import samples_of, shard_of
from tests.support import run_python

BARE_BUILD = """
import fcntl, os, sys
for module, prefixes in [(os, ("memfd", "MFD_", "RWF_", "pidfd", "copy_file")), (fcntl, "F_OFD_")]:
    for name in [name for name in dir(module) if name.startswith(prefixes)]:
        delattr(module, name)
for name in ("bz2", "lzma", "sqlite3"):
    sys.modules[name] = sys.modules["_" + name] = None

import aiocache.cli
from aiocache import SyncCache
from aiocache.datasets import Lookahead, ShardDataset, UrlDataset

directory, shard, *urls = sys.argv[1:]
with SyncCache(directory, memory=0, shared="1MB", disk="2MB") as cache:
    dataset = UrlDataset(urls, cache=cache, transform=len)
    batches = Lookahead([[n] for n in range(len(urls))], dataset)
    print(sum(dataset[n] for [n] in batches), cache.stats().shared.evictions > 0)
with SyncCache(directory) as cache:
    print(cache.contains(urls[-1]), cache.invalidate(urls[-1]), cache.contains(urls[-1]))
    print(sum(1 for _ in ShardDataset(shard, cache=cache)))
"""


def test_a_build_without_the_optional_parts(origin, directory, tmp_path):
    (shard := tmp_path / "a.tar").write_bytes(shard_of(samples_of(5)))
    said = run_python(BARE_BUILD, directory, shard, *origin.add_many(60, 50_000))
    assert said.split() == ["3000000", "True", "True", "None", "False", "5"]


def test_the_calls_that_go_past_os():
    fd = syscalls.memfd_create(b"test")
    try:
        assert not os.get_inheritable(fd)
        assert syscalls.pwritev(fd, [b"a\0b", b"", b"cd"], 1 << 33, syscalls.RWF_DSYNC) == 5
        assert syscalls.pread(fd, 9, (1 << 33) + 1, 0) == b"\0bcd"
    finally:
        os.close(fd)
    with pytest.raises(OSError, match="Bad file descriptor"):
        syscalls.pread(-1, 1, 0, 0)
