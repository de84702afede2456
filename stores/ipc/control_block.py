"""The control block: the shared memory through which a cache's processes know of each other.

Every open handle is a *member*: it holds the lock on one byte, which the kernel frees if it dies,
and owns one row of counters. Joining and leaving happen under the `JOIN_LOCK`, so exactly one
process finds itself first, and one last. The last removes every file, the control block last of
all; whoever had opened it meanwhile sees that it has no link, and starts again.

A key's *version* is a word that changes whenever its value is replaced or forgotten. Keys share
words, so a change means "maybe". Memory tiers, and copies between tiers, are checked against it.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from aiocache._process.files import File, memory_file
from aiocache.errors import CacheError, FormatError
from aiocache.stores.ipc.locks import LockFile, LockTimeout
from aiocache.stores.log.media import SHM_FOLDER, SHM_PREFIX, SharedMedium

CONTROL = "control"
_MAGIC = int.from_bytes(b"AIOCTRL1", "little")
_NAME = re.compile(rf"{SHM_PREFIX}([0-9a-f]{{16}})-")

# Locked bytes.
JOIN_LOCK, CLAIMS_LOCK, HOSTS_LOCK, REAPER, USES_SHARED, USES_DISK, DISK_LOCK = range(0, 14, 2)
FIRST_MEMBER, MEMBERS = 16, 1024

# The block, in 8-byte words.
_FOLDER_ID, SHARED_BUDGET, DISK_BUDGET, _WARNED, DISK_PAUSED_UNTIL = 1, 2, 3, 4, 5
SHARED_LENT, DISK_LENT = 6, 7
BACKLOG_HEAD, BACKLOG_TAIL, BACKLOG_PUSHED, BACKLOG_DONE = 8, 9, 10, 11
#: The bytes of each partition's shuffle window. Partitions beyond these share words.
WINDOWS_AT, WINDOWS = 16, 48
_ROW = 16
_MEMBERS_AT = 64
_VERSIONS_AT = _MEMBERS_AT + MEMBERS * _ROW
_VERSIONS = 1 << 14
FINISHED_AT = _VERSIONS_AT + _VERSIONS
FINISHED = 1 << 14
CLAIMS_AT = FINISHED_AT + FINISHED
CLAIMS = 1 << 16
HOSTS_AT = CLAIMS_AT + 2 * CLAIMS
HOSTS = 2048
BACKLOG_AT = HOSTS_AT + 4 * HOSTS
BACKLOG = 8192
#: The tags of the keys being written to the shared tier, then to the disk.
INTENTS_AT = BACKLOG_AT + 3 * BACKLOG
INTENTS = 256
SIZE = 8 * (INTENTS_AT + 2 * INTENTS)

#: A member that has not beaten for this long is stopped, and others take over its downloads.
SILENCE = 4.0


class Count(enum.IntEnum):
    """Positions in a member's row, after its token and its heartbeat."""

    memory_hits = 2
    shared_hits = 3
    disk_hits = 4
    downloads = 5
    downloaded_bytes = 6
    requests = 7
    retries = 8
    throttled = 9
    not_modified = 10
    failures = 11
    damaged = 12
    bad_samples = 13


def version_at(key: bytes) -> int:
    """Keys that end in the same three bytes share a version. The last bit halves the table, so
    that the user's own values never disturb a download."""
    return _VERSIONS_AT + (key[14] << 6 | key[13] & 62 | key[15] & 1)


def windows(words: memoryview) -> int:
    return sum(words[WINDOWS_AT : WINDOWS_AT + WINDOWS])


def is_value(key: bytes) -> bool:
    return bool(key[15] & 1)


class Machine:
    def __init__(self, name: str | None, folder_id: int) -> None:
        """With no `name` the block is private: for when /dev/shm is missing or full."""
        self.name = name
        self._medium = None if name is None else SharedMedium(name)
        self.locks, file = self._enter()
        self.first = False
        try:
            self.first = not self.locks.held_by_others(FIRST_MEMBER, MEMBERS)
            self._join(file, folder_id)
        except BaseException as error:
            if self.first and isinstance(error, OSError):
                self._remove_all()
            self.locks.close()
            raise
        self.locks.unlock(JOIN_LOCK)

    def _enter(self) -> tuple[LockFile, File]:
        medium = self._medium
        if medium is None:
            file = memory_file()
            return LockFile(lambda: os.dup(file.fd)), file
        while True:
            locks = LockFile(lambda: medium.open(CONTROL, os.O_CREAT))
            try:
                locks.lock(JOIN_LOCK, 10.0)
                if os.fstat(locks.fd).st_nlink:
                    return locks, File(medium.open(CONTROL))
            except BaseException:
                locks.close()
                raise
            locks.close()

    def _join(self, file: File, folder_id: int) -> None:
        expected = _MAGIC.to_bytes(8, "little") + folder_id.to_bytes(8, "little")
        found = file.read(0, 16)
        if not self.first and found[:8] != expected[:8]:
            raise FormatError(
                f"another version of aiocache ({found[:8]!r}) is using this cache now."
                " Wait for it to finish, or use another directory.",
                file=f"{SHM_FOLDER}/{SHM_PREFIX}{self.name}-{CONTROL}",
            )
        if self.first and found != expected:
            self._remove_all(keep=CONTROL)  # A killed job's, from a folder that has since gone.
            os.ftruncate(file.fd, 0)
        if self.first:
            os.posix_fallocate(file.fd, 0, SIZE)
        self.memory = file.map(SIZE, writable=True)
        self.words = words = memoryview(self.memory).cast("Q")
        if self.first:
            self.memory[8 * _MEMBERS_AT : 8 * _VERSIONS_AT] = bytes(8 * MEMBERS * _ROW)
            words[_WARNED] = words[DISK_PAUSED_UNTIL] = 0
        words[_FOLDER_ID], words[0] = folder_id, _MAGIC
        number = next((n for n in range(MEMBERS) if self.locks.try_lock(FIRST_MEMBER + n)), None)
        if number is None:
            # No `OSError`: a handle that went on alone would leave old values with the others.
            raise CacheError(
                f"{MEMBERS:,} handles are open on this cache already. Close some, and give a pool"
                " its cache through the initializer, not with every task."
            )
        self.counts = words[_MEMBERS_AT + number * _ROW :][:_ROW]
        self.token = self.counts[0] = (secrets.randbits(47) + 1) * MEMBERS + number
        #: Words that no process has used before.
        self.unique: Iterator[int] = itertools.count(secrets.randbits(62) + 1)
        self.beat()
        if found != expected and self.first:
            self.bump_all()  # So that no version repeats one from an earlier control block.

    @contextlib.contextmanager
    def join_lock(self) -> Iterator[None]:
        with contextlib.suppress(LockTimeout):
            self.locks.lock(JOIN_LOCK, 10.0)
        try:
            yield
        finally:
            self.locks.unlock(JOIN_LOCK)

    def leave(self, finish: Callable[[], None]) -> None:
        """The last member runs `finish`, then frees the shared memory."""
        try:
            self.locks.lock(JOIN_LOCK, 3.0)
            if not self.locks.held_by_others(FIRST_MEMBER, MEMBERS):
                finish()
                if os.fstat(self.locks.fd).st_nlink:
                    self._remove_all()
                elif self.name is not None:  # Deleted under us, but we may have made more since.
                    abandoned(self.name, remove=True)
        except LockTimeout:
            pass  # A stopped member has the join lock, so we are not the last.
        finally:
            self.locks.close()

    def _remove_all(self, keep: str | None = None) -> None:
        if self._medium is not None:
            _remove(self._medium, keep)

    def beat(self) -> None:
        self.counts[1] = time.monotonic_ns()

    def is_running(self, token: int) -> bool:
        """Whether the member that `token` names is neither dead nor stopped."""
        number = token % MEMBERS
        row = _MEMBERS_AT + number * _ROW
        if self.words[row] != token or time.monotonic_ns() - self.words[row + 1] > SILENCE * 1e9:
            return False
        return token == self.token or self.locks.held_by_others(FIRST_MEMBER + number)

    def members(self) -> int:
        used = (n for n in range(MEMBERS) if self.words[_MEMBERS_AT + n * _ROW])
        return 1 + sum(self.locks.held_by_others(FIRST_MEMBER + n) for n in used)

    def total(self, count: Count) -> int:
        return sum(self.words[_MEMBERS_AT + count : _VERSIONS_AT : _ROW])

    def bump(self, key: bytes) -> tuple[int, int]:
        """Change the key's version. Returns the old one and the new."""
        word, after = version_at(key), next(self.unique)
        before, self.words[word] = self.words[word], after
        return before, after

    def bump_all(self) -> None:
        word = next(self.unique).to_bytes(8, "little")
        self.memory[8 * _VERSIONS_AT : 8 * FINISHED_AT] = word * _VERSIONS

    def has_warned(self, topic: int) -> bool:
        return bool(self.words[_WARNED] & topic)

    def first_to_warn(self, topic: int) -> bool:
        warned = self.words[_WARNED]
        self.words[_WARNED] = warned | topic
        return not warned & topic


class Visitor:
    """A control block's words for a process that is no member. It may be cut, so is not mapped."""

    def __init__(self, file: File) -> None:
        self._file = file

    def __getitem__(self, word: int) -> int:
        return int.from_bytes(self._file.read(8 * word, 8), "little")

    def __setitem__(self, word: int, value: int) -> None:
        self._file.write(8 * word, value.to_bytes(8, "little"))


Words = memoryview | Visitor


def visit(name: str) -> Visitor | None:
    """None if there is no such control block, or its first member has yet to set it up."""
    try:
        words = Visitor(File(SharedMedium(name).open(CONTROL)))
    except OSError:
        return None
    return words if words[0] == _MAGIC else None


@functools.cache
def boot() -> str:
    """Eight characters that tell this start of this host from any other."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    except OSError:
        return secrets.token_hex(4)


def _remove(medium: SharedMedium, keep: str | None = None) -> None:
    for name in sorted(medium.names(), key=lambda name: name == CONTROL):
        if name != keep:
            medium.unlink(name)


def leftovers(*, remove: bool = False) -> dict[str, int]:
    """Bytes of this user's shared memory that no living process uses, by the cache's name."""
    sizes: dict[str, int] = {}
    with contextlib.suppress(OSError):
        for entry in os.scandir(SHM_FOLDER):
            with contextlib.suppress(OSError):
                if (match := _NAME.match(entry.name)) and entry.stat().st_uid == os.geteuid():
                    sizes[match[1]] = sizes.get(match[1], 0) + entry.stat().st_blocks * 512
    return {name: size for name, size in sizes.items() if abandoned(name, remove=remove)}


def abandoned(
    name: str, *, remove: bool, as_reaper: bool = False, finish: Callable[[], object] = bool
) -> bool:
    """Memory that has a reaper is left to it, since it will first finish the writes to disk.
    `finish` runs just before the removal, while nobody can join."""
    medium = SharedMedium(name)
    try:
        locks = LockFile(lambda: medium.open(CONTROL, os.O_CREAT if remove else 0))
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    try:
        # Test without the join lock: if we were stopped with it, nobody could join.
        if locks.held_by_others(FIRST_MEMBER, MEMBERS):
            return False
        if not locks.try_lock(JOIN_LOCK) or locks.held_by_others(FIRST_MEMBER, MEMBERS):
            return False
        if not as_reaper and locks.held_by_others(REAPER):
            return False
        if remove and os.fstat(locks.fd).st_nlink:
            try:
                finish()
            finally:
                _remove(medium)
        return True
    finally:
        locks.close()
