"""Files cut, flipped or deleted under a running cache, and what is not ours to touch."""

import errno
import fcntl
import json
import os
import random
import shutil
import stat

import pytest

from aiocache import CacheWarning, FormatError, SyncCache
from aiocache._core import keys
from aiocache.stores import budgets
from aiocache.stores.blobs import blob, placement
from aiocache.stores.folder import Folder
from aiocache.stores.log import log
from aiocache.stores.log.index import Slot
from tests.stores.helpers import (
    BLOB,
    fill,
    flip,
    flush,
    only,
    present,
    read,
    segments,
    taken,
    tiers_of,
    value,
)
from tests.support import KB, MB, in_forks, own_folder, shm_files

pytestmark = pytest.mark.usefixtures("no_reaper")
DISK = only("disk", 64 * MB)

HARMS = {
    "emptied": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2 + 1),
    "first bit flipped": lambda path: flip(path, 12),
    "middle bit flipped": lambda path: flip(path, path.stat().st_size // 2 + 12),
    "overwritten": lambda path: path.write_bytes(random.Random(0).randbytes(path.stat().st_size)),
    "deleted": os.unlink,
}
harms = pytest.mark.parametrize("harm", HARMS)


@harms
@pytest.mark.parametrize(("size", "files"), [(20 * KB, "*.seg"), (BLOB, "*.bin"), (BLOB, "*.seg")])
def test_a_damaged_file_is_a_miss_and_then_right_bytes(
    open_cache, origin, directory, harm, size, files
):
    cache, url = open_cache(**DISK), origin.add("/o", value("o", size))
    assert cache.get(url) == cache.get(url)
    HARMS[harm](*segments(directory, files))
    assert cache.get(url) == value("o", size)
    cache.verify()
    assert cache.view(url) == value("o", size)
    requests = len(origin.log)
    assert open_cache(**DISK).get(url) == value("o", size)
    assert [seen.status for seen in origin.log[requests:]] == [304]


def test_no_flipped_bit_of_a_record_gives_wrong_bytes(open_cache, directory):
    cache = open_cache(**DISK)
    fill(cache, "ab", 64)
    [segment] = segments(directory)
    for offset in range(128):
        flip(segment, offset)
        entry = tiers_of(cache).disk.read(keys.of_value("a"))
        assert isinstance(entry, Slot) or entry[0].data == value("a", 64)
        flip(segment, offset)
    flip(segment, 70)
    assert present(cache, "ab", 64) == ["b"] and cache.stats().damaged == 1


@pytest.mark.parametrize(("size", "files"), [(20 * KB, "*.seg"), (BLOB, "*.bin")])
def test_verify_finds_and_drops_damage(open_cache, directory, size, files):
    cache = open_cache(**DISK)
    fill(cache, "ab", size)
    assert cache.verify().ok
    flip(segments(directory, files)[0], 5000)
    assert (cache.verify().damaged, cache.verify().damaged) == (1, 0)
    assert present(cache, "ab", size) == ["b"]


@harms
@pytest.mark.parametrize("name", ["index", "table"])
def test_a_damaged_index_or_table_is_rebuilt(open_cache, directory, harm, name):
    cache = open_cache(**only("disk", MB))
    fill(cache, range(150))
    cache.put("0", b"newer")
    cache.discard("1")
    HARMS[harm](own_folder(directory) / name)
    assert present(cache, range(1, 150)) == list(range(2, 150)) and read(cache, 0) == b"newer"
    assert cache.verify().index_rebuilt and cache.verify().ok
    fill(cache, range(200, 500))
    assert taken(directory, "disk") <= MB


@harms
def test_clear_leaves_nothing_for_a_rebuild_even_with_a_damaged_table(open_cache, directory, harm):
    cache = open_cache(**only("disk", MB))
    fill(cache, range(30))
    placement.put(tiers_of(cache), keys.of_value("blob"), memoryview(b"blob"))
    HARMS[harm](own_folder(directory) / "table")
    cache.clear()
    assert segments(directory) == []


def test_the_folder_removed_mid_run(open_cache, origin, directory):
    cache, objects = open_cache(memory=0, shared=0, disk="9MB"), origin.add_many(10, 4 * KB)
    for _ in range(2):
        assert cache.get_many(objects) == list(objects.values())
        shutil.rmtree(directory)
    cache.get_many(objects)
    cache.close()
    again = open_cache(offline=True)
    assert again.get_many(objects) == list(objects.values()) and len(origin.log) == 30
    assert again.stats().disk.budget == 9_000_000


def test_the_folder_removed_again_and_again_under_writers(open_cache, directory):
    cache = open_cache(memory=0, shared=128 * KB, disk=256 * KB)

    def work(me):
        for turn in range(150):
            if me == 0 and turn % 10 == 0:
                shutil.rmtree(directory, ignore_errors=True)
            cache.put(str(me), value(turn))
            assert read(cache, me) in (None, value(turn))
            flush(cache)

    in_forks(3, work)
    cache.verify()


def test_shared_memory_deleted_mid_run(open_cache, directory):
    """As systemd does when a user logs out. Old and new handles then have a tier each."""
    old = open_cache(**only("shared", MB))
    fill(old, range(50))
    for path in shm_files(directory):
        path.unlink(missing_ok=True)  # With no control file, any job's sweep may be quicker.
    new = open_cache(**only("shared", MB))
    for first in range(100, 700, 50):
        fill(old, range(first, first + 25))
        fill(new, range(first + 25, first + 50))
    assert present(old, range(700)) and present(new, range(700))
    new.close()
    old.close()


@pytest.mark.parametrize("locks", ["succeed", "fail"])
def test_locks_that_do_nothing(directory, origin, monkeypatch, locks):
    """Each process stands for a host: they share the folder, and nothing else."""
    real_fcntl, real_flock = fcntl.fcntl, fcntl.flock

    def unless_in_folder(real):
        def call(fd, *arguments):
            if not os.readlink(f"/proc/self/fd/{fd}").startswith(str(directory)):
                return real(fd, *arguments)
            if locks == "fail":
                raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
            return 0

        return call

    monkeypatch.setattr(fcntl, "fcntl", unless_in_folder(real_fcntl))
    monkeypatch.setattr(fcntl, "flock", unless_in_folder(real_flock))
    objects = origin.add_many(2, KB)

    def work(me):
        monkeypatch.setattr(Folder, "machine_name", lambda self: f"{os.getpid():016x}")
        with SyncCache(directory, **only("disk", 512 * KB)) as cache:
            chance, hits = random.Random(me), 0
            for _ in range(400):
                name = chance.randrange(200)
                hits += len(present(cache, [name])) or fill(cache, [name]) or 0
            first, second = objects
            with cache.path(first) as path, cache.path(second):
                assert path.read_bytes() == objects[first]
        return hits

    assert sum(in_forks(3, work)) > 0


@pytest.mark.parametrize("size", [4 * KB, BLOB])
def test_off_x86_shared_memory_is_checked_too(open_cache, origin, directory, monkeypatch, size):
    """A flipped bit stands for a write that this processor cannot see yet."""
    monkeypatch.setattr(log, "ORDERED_MEMORY", False)
    cache, url = open_cache(**only("shared", 64 * MB)), origin.add("/o", value("o", size))
    for method in (cache.get, cache.view):
        assert method(url) == method(url) == value("o", size)
        flip(max(shm_files(directory), key=_is_newest_data), 1000)
        assert method(url) == value("o", size)
        cache.clear()
    assert len(origin.log) == 4


def _is_newest_data(path):
    return path.suffix == ".bin", path.suffix == ".seg", path.name


def test_strangers_files_are_left_alone(open_cache, origin, directory):
    own = own_folder(directory)
    (own / "leases").mkdir(parents=True)
    theirs = [
        directory / "00000001.seg",
        directory / "index",
        own / "notes.seg",
        own / "leases" / "lease-a",
    ]
    for path in theirs:
        path.write_text("mine")
    cache = open_cache(**only("disk", 256 * KB))
    fill(cache, range(200))
    with cache.path(origin.add("/o", b"x")):
        (own / "index").unlink()
    cache.verify()
    cache.clear()
    cache.close()
    assert [path.read_text() for path in theirs] == ["mine"] * 4


def test_a_link_in_place_of_our_folder_is_not_followed(open_cache, directory, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    directory.mkdir()
    own_folder(directory).symlink_to(tmp_path / "elsewhere")
    with pytest.warns(CacheWarning, match="not a folder that belongs to this user"):
        cache = open_cache()
    fill(cache, ["k"])
    assert present(cache, ["k"])
    cache.close()
    assert not any((tmp_path / "elsewhere").iterdir())


def test_everything_is_private_whatever_the_umask(open_cache, origin, directory):
    before = os.umask(0)
    try:
        cache = open_cache(disk=64 * MB)
        fill(cache, ["small"])
        fill(cache, ["large"], BLOB)
        flush(cache)
        with cache.path(origin.add("/o", b"x")), cache.lookup("large"):
            paths = [*directory.rglob("*"), *shm_files(directory)]
            assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    finally:
        os.umask(before)


def test_a_newer_format_is_refused_and_left_untouched(open_cache, directory):
    with open_cache() as cache:
        fill(cache, ["k"])
    (own_folder(directory) / "cache.json").write_text(json.dumps({"format": 2, "id": "new"}))
    before = {path: path.read_bytes() for path in own_folder(directory).iterdir()}
    with pytest.raises(FormatError, match="has format 2 and this aiocache reads format 1"):
        open_cache()
    assert before == {path: path.read_bytes() for path in own_folder(directory).iterdir()}
    assert not shm_files(directory)


def test_a_newer_control_block_in_use_is_refused(open_cache, directory):
    memory = tiers_of(open_cache()).machine.memory
    memory[:8] = b"AIOCTRL2"
    with pytest.raises(FormatError, match="AIOCTRL2"):
        open_cache()
    assert memory[:8] == b"AIOCTRL2"


@pytest.mark.parametrize("text", ["", "[1]", '{"format": 1, "id": -1}', "\udcff"])
def test_damaged_settings_cost_no_entry(open_cache, directory, text):
    with open_cache() as cache:
        fill(cache, ["k"])
    (own_folder(directory) / "cache.json").write_text(text, errors="surrogateescape")
    assert present(open_cache(), ["k"])


@pytest.mark.parametrize("gone", ["index", "folder"])
def test_a_deletion_is_not_taken_for_a_full_disk(open_cache, directory, monkeypatch, gone):
    """It comes just as a large object's room is being looked for."""
    cache, real = open_cache(**DISK), blob.cost

    def delete(*arguments):
        monkeypatch.setattr(blob, "cost", real)
        shutil.rmtree(directory) if gone == "folder" else (own_folder(directory) / gone).unlink()
        return real(*arguments)

    monkeypatch.setattr(blob, "cost", delete)
    fill(cache, "ab", BLOB)
    assert present(cache, "b", BLOB) and budgets.default_disk(f"{directory}/gone", 0) > MB
