"""Local shards: read in place, however they can be, and whatever their owner does meanwhile."""

import contextlib
import fcntl
import os
import random
import tarfile

import pytest

from aiocache import CorruptDataError, FormatError
from aiocache.datasets import IndexedShardDataset, iter_samples
from aiocache.datasets._shards.local import LeasedMapping, LocalFile
from tests.shards import hard_link, plain, samples_of, shard_of, tar_of
from tests.support import KB, python, run_python, until


@pytest.fixture(params=["mapped", "no lease", "no mapping"])
def path(request, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        if request.param == "no lease":
            stack.enter_context((tmp_path / "a.tar").open("wb"))
        elif request.param == "no mapping":
            monkeypatch.setattr(LocalFile, "mapping", None)
        yield tmp_path / "a.tar"


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_of_every_size_and_kind(cache, path, format, views):
    chance, members, expected = random.Random(0), [], []
    for number, size in enumerate([400 * KB] * 30 + [300] * 500 + [40 * KB] * 60 + [5000 * KB]):
        key = f"{number}{'é' * 70 * (number % 13 == 12)}"
        image, text = chance.randbytes(size), chance.randbytes(number * 97 % 2500)
        members += [(f"{key}.jpg", image), (f"{key}.txt", text)]
        expected.append({"__key__": key, "jpg": image, "txt": text})
        if number == 20:
            members.append(hard_link("20.same", "9.jpg"))
            expected[-1]["same"] = expected[9]["jpg"]
    path.write_bytes(tar_of(members, format, 1.5))
    for reader in (iter_samples, IndexedShardDataset):
        found = plain(reader(path, cache=cache, views=views))
        assert found == expected
        assert {type(sample["jpg"]) for sample in found} == {memoryview if views else bytes}


@pytest.mark.parametrize("extra", [0, 100, 512, 200 * KB])
def test_a_shard_of_large_members_that_is_cut_short(cache, path, extra):
    samples = samples_of(12, 600 * 512)
    path.write_bytes(shard_of(samples)[: 10 * 603 * 512 + extra])
    found = []
    with pytest.raises(FormatError, match="cut short"):
        found.extend(iter_samples(path, cache=cache))
    assert plain(found) == samples[: 9 + (extra >= 512)]
    with pytest.raises(FormatError, match="cut short"):
        IndexedShardDataset(path, cache=cache)


@pytest.mark.parametrize("size", [2 * KB, 400 * KB])
@pytest.mark.parametrize("change", ["cut", "overwritten"])
def test_a_file_that_changes_between_samples(cache, path, size, change):
    samples = samples_of(8000 * KB // (size + 2 * KB), size)
    path.write_bytes(data := shard_of(samples))
    os.utime(path, (1, 1))
    stream = iter_samples(path, cache=cache)
    found = [next(stream) for _ in range(5)]
    path.write_bytes(b"" if change == "cut" else data.replace(samples[-2]["jpg"], bytes(size)))
    with pytest.raises(CorruptDataError, match="changed while"):
        found.extend(stream)
    assert plain(found) == samples[: len(found)]


CUT_IN_A_COPY = """
    import os, sys
    from aiocache import CorruptDataError, SyncCache
    from aiocache.datasets import iter_samples
    from aiocache.datasets._shards import samples as module

    def cut_then_copy(*args, copy=module._cut):
        try:
            os.close(os.open(sys.argv[2], os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK))
        except BlockingIOError:
            pass  # A writer that blocks would have its turn after the copy.
        return copy(*args)

    module._cut = cut_then_copy
    try:
        samples = iter_samples(sys.argv[2], cache=SyncCache(sys.argv[1]))
        print(sum(len(each["jpg"]) for each in samples))
    except CorruptDataError:
        print("changed")
"""


def test_a_cut_in_the_instant_of_a_copy_does_not_kill(directory, path):
    path.write_bytes(shard_of(samples_of(50, 100 * KB)))
    printed = run_python(CUT_IN_A_COPY, directory, path).strip()
    assert printed == (str(5000 * KB) if path.stat().st_size else "changed")


def test_a_writer_waits_for_one_batch_only(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(bytes(100 * KB))
    in_place = LeasedMapping(LocalFile(str(path)))
    with in_place as data:
        if in_place.mapped is None:
            pytest.skip("This file system has no leases.")
        writer = python("import os, sys; os.truncate(sys.argv[1], 0)", path)
        until(lambda: fcntl.fcntl(in_place.file.fd, fcntl.F_GETLEASE) == fcntl.F_UNLCK)
        assert data[0 : 100 * KB] == bytes(100 * KB)
    assert writer.communicate(timeout=30) == ("", "")
    with pytest.raises(CorruptDataError, match="changed while"), in_place as data:
        data[0 : 100 * KB]
