"""What a cache knows of transfer queues: their files, and the room they have borrowed.

It needs the names of their files to count their loans, and to free what dead queues have left.

A *loan* is a small file among a queue's blocks, in shared memory or on disk. It is raised before
they grow and goes when they go, so the files are the truth, whoever is killed and when. The one on
disk is there even if it is 0, because it also tells which host the queue is on.

The cache's writers go by a copy of the total in the control block. Whoever changes a loan brings
that up to date, with no lock that a stopped process could keep. The cache also counts for itself
now and then, for the sake of a process killed in between, and of queues on other machines.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import struct
import time
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from aiocache._process.files import File
from aiocache.stores.ipc import control_block, membership
from aiocache.stores.ipc.control_block import Words
from aiocache.stores.ipc.locks import LockFile
from aiocache.stores.log.media import FolderMedium, Medium, SharedMedium

QUEUES, LOCK, LOAN = "queues", "lock", "loan"
CONTENTS = re.compile(r"(block|journal)-[0-9a-f]+|ledger|ledger-draft")
#: Each member of a queue locks one of this many bytes of `LOCK`.
SITES = 1 << 60
#: Starts the name of a named queue's shared memory, so that `leftovers` passes it over.
NAMED = "queue-"
_FOLDER = re.compile(r"named-([0-9a-f]{32})|unnamed-([0-9a-f]{16})")
_BODY, _CHECKSUM = struct.Struct("<Q8s"), struct.Struct("<Q")
#: What a file that is missing, or is no loan, gives. Other errors tell nothing of the loan.
_NO_LOAN = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EACCES, errno.ESPIPE)
#: Seconds between a cache's own counts.
_REVIEW = 1.0
_TRIES, _DAY = 8, 86400


class Queue(NamedTuple):
    #: That of its shared memory, on this machine.
    name: str
    shared: Medium
    folder: Medium


def memory_name(machine_name: str, digest: str, *, named: bool) -> str:
    return f"{NAMED}{machine_name}-{digest[:32]}" if named else digest[:16]


def folder_name(memory: str) -> str:
    return f"named-{memory[-32:]}" if memory.startswith(NAMED) else f"unnamed-{memory}"


def _list_queues(path: str, machine_name: str) -> list[Queue]:
    """Those in the user's part of a cache folder. A list of /dev/shm would find the open ones too,
    but takes longer with every block."""
    try:
        names = os.listdir(f"{path}/{QUEUES}")
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [
        Queue(name, SharedMedium(name), FolderMedium(f"{path}/{QUEUES}/{match[0]}", lambda: None))
        for match in filter(None, map(_FOLDER.fullmatch, names))
        for name in [memory_name(machine_name, match[1] or match[2], named=bool(match[1]))]
    ]


def contents(medium: Medium) -> list[str]:
    return list(filter(CONTENTS.fullmatch, medium.names()))


def remove_folder(folder: Medium) -> None:
    for name in contents(folder):
        folder.unlink(name)
    remove_bare_folder(folder)


def remove_bare_folder(folder: Medium) -> None:
    for name in (LOAN, LOCK):
        folder.unlink(name)
    with contextlib.suppress(OSError):
        os.rmdir(folder.path(""))


class _Loan(NamedTuple):
    size: int = 0
    #: Empty if the file is missing or damaged.
    boot: bytes = b""


class Loans:
    def __init__(self, path: str, machine_name: str, *, durable: bool) -> None:
        self._path = path
        self._machine_name = machine_name
        self._durable = durable
        # A container may share the folder and /dev/shm, yet have a shared tier of its own.
        self._name = LOAN if durable else f"{LOAN}-{machine_name}"
        self.word = control_block.DISK_LENT if durable else control_block.SHARED_LENT
        self._due = 0.0

    def _queues(self) -> list[Queue]:
        return _list_queues(self._path, self._machine_name)

    def of(self, medium: Medium) -> int:
        return _read(medium, self._name).size

    def record(self, medium: Medium, size: int) -> None:
        body = _BODY.pack(size, control_block.boot().encode())
        File(medium.open(self._name, os.O_CREAT)).write(0, body + _CHECKSUM.pack(xxh3(body)))

    def count(self, words: Words | None) -> int:
        """The total, which is copied to the control block if there is one. Each copy is followed by
        another count, so a process that was slow to write an old total puts it right itself."""
        for _ in range(_TRIES):
            total = sum(self.of(q.folder if self._durable else q.shared) for q in self._queues())
            if words is None or words[self.word] == total:
                break
            words[self.word] = total
        return total

    def sweep(self) -> None:
        """Free what unnamed queues left in both tiers, if their reapers were killed with them."""
        for queue in self._queues():
            if not queue.name.startswith(NAMED):
                with contextlib.suppress(OSError):
                    _remove_if_ended(queue)

    def audit(self, words: Words) -> int:
        """`count`, without the queues that have ended. If that fails, the last total stands."""
        with contextlib.suppress(OSError):
            self.sweep()
            self.count(words)
        return words[self.word]

    def review(self, words: Words) -> None:
        """`audit`, if it is due. Nobody borrows shared memory without telling this machine."""
        if (self._durable or words[self.word]) and time.monotonic() > self._due:
            self.audit(words)
            self._due = time.monotonic() + _REVIEW


def _read(medium: Medium, name: str) -> _Loan:
    try:
        file = File(medium.open(name))
        for _ in range(_TRIES):  # Its queue may be writing it.
            raw = file.read(0, _BODY.size + _CHECKSUM.size)
            if raw[_BODY.size :] == _CHECKSUM.pack(xxh3(raw[: _BODY.size])):
                return _Loan(*_BODY.unpack_from(raw))
    except OSError as error:
        if error.errno not in _NO_LOAN:
            raise
    return _Loan()


def _remove_if_ended(queue: Queue) -> None:
    """Rows go at once only if they are this host's and its lock shows that nobody has them open.
    Another host's locks may not show here, so in any doubt they are left for a day."""
    folder = queue.folder
    if os.path.islink(folder.path("").rstrip("/")) or _is_in_use(folder):
        return

    def remove() -> None:
        if in_use := _is_in_use(folder):
            return
        boot = _read(folder, LOAN).boot
        changed = os.stat(folder.path(LOAN if boot else "")).st_mtime
        if (
            boot == control_block.boot().encode() and in_use is False
        ) or time.time() - changed > _DAY:
            remove_folder(folder)
        elif not boot and not contents(folder):
            remove_bare_folder(folder)

    # Under its join lock, since a child of the dead job may start a queue of the same name.
    membership.abandoned(queue.name, remove=True, finish=remove)


def _is_in_use(folder: Medium) -> bool | None:
    """None if the lock's file has gone."""
    try:
        with contextlib.closing(LockFile(lambda: folder.open(LOCK))) as lock:
            return lock.held_by_others(0, SITES)
    except FileNotFoundError:
        return None
