"""The control block: the shared memory through which a cache's processes know of each other.

Every open handle is a member (see `membership`), and owns one row of counters.

A key's *version* is a word that changes whenever its value is replaced or forgotten. Keys share
words, so a change means "maybe". Memory tiers, and copies between tiers, are checked against it.
"""

from __future__ import annotations

import enum
import functools
import itertools
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from aiocache._process.files import File
from aiocache.stores.ipc.locks import LockFile
from aiocache.stores.log.media import SharedMedium

CONTROL = "control"
MAGIC = b"AIOCTRL1"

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
#: For each of so many groups of hosts, a word for each of so many members: its connections.
SHARES_AT = INTENTS_AT + 2 * INTENTS
HOST_GROUPS, SHARERS = 64, 128
#: See `job_board`, which also has a table past the end.
JOBS_AT = SHARES_AT + HOST_GROUPS * SHARERS
JOB_ROWS, JOB_ROW = 512, 52
SIZE = 8 * (JOBS_AT + JOB_ROWS * JOB_ROW)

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


def signature(folder_id: int) -> bytes:
    """How the control block of the folder with this id starts."""
    return MAGIC + folder_id.to_bytes(8, "little")


class Machine:
    """The control block as member `number` sees it. The `first` member resets it."""

    def __init__(
        self,
        name: str | None,
        locks: LockFile,
        file: File,
        number: int,
        folder_id: int,
        *,
        first: bool,
    ) -> None:
        self.name = name
        self.locks = locks
        self.memory = file.map(SIZE, writable=True)
        self.words = words = memoryview(self.memory).cast("Q")
        if first:
            self.memory[8 * _MEMBERS_AT : 8 * _VERSIONS_AT] = bytes(8 * MEMBERS * _ROW)
            words[_WARNED] = words[DISK_PAUSED_UNTIL] = 0
        words[_FOLDER_ID], words[0] = folder_id, int.from_bytes(MAGIC, "little")
        self.counts = words[_MEMBERS_AT + number * _ROW :][:_ROW]
        self.token = self.counts[0] = (secrets.randbits(47) + 1) * MEMBERS + number
        #: Words that no process has used before.
        self.unique: Iterator[int] = itertools.count(secrets.randbits(62) + 1)
        self.beat()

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
    return words if words[0] == int.from_bytes(MAGIC, "little") else None


@functools.cache
def boot() -> str:
    """Eight characters that tell this start of this host from any other."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    except OSError:
        return secrets.token_hex(4)
