"""The room that a folder's transfer queues have borrowed from one of its budgets.

A *loan* is a small file among a queue's blocks, in shared memory or on disk. It is raised before
they grow and goes when they go, so the files are the truth, whoever is killed and when.

The cache's writers go by a copy of the total in the control block. Whoever changes a loan brings
that up to date, with no lock that a stopped process could keep. The cache also counts for itself
now and then, for the sake of a process killed in between, and of queues on other machines.
"""

from __future__ import annotations

import contextlib
import os
import re
import struct
import time
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from aiocache.stores import machine, queue_files
from aiocache.stores.files import File
from aiocache.stores.machine import Words
from aiocache.stores.media import SHM_FOLDER, SHM_PREFIX, Medium, SharedMedium

_BODY, _CHECKSUM = struct.Struct("<Q8s"), struct.Struct("<Q")
_UNNAMED = re.compile(r"[0-9a-f]{16}")
#: Seconds between a cache's own counts.
_REVIEW = 1.0
_TRIES, _DAY = 8, 86400


class _Loan(NamedTuple):
    size: int = 0
    #: Whether another host may be using it. That host's locks may not show here.
    foreign: bool = False


class Loans:
    def __init__(self, path: str, machine_name: str, *, durable: bool) -> None:
        self._path = path
        self._durable = durable
        # The name of an unnamed queue's memory does not tell its folder, so the loan's must.
        self._name = queue_files.LOAN if durable else f"{queue_files.LOAN}-{machine_name}"
        self.word = machine.DISK_LENT if durable else machine.SHARED_LENT
        self._due = 0.0

    def _queues(self) -> dict[str, Medium]:
        if self._durable:
            return queue_files.folders(self._path)
        try:
            files = os.listdir(SHM_FOLDER)
        except OSError:
            return {}
        end = f"-{self._name}"
        ours = (file for file in files if file.endswith(end) and file.startswith(SHM_PREFIX))
        names = (file[len(SHM_PREFIX) : -len(end)] for file in ours)
        return {name: SharedMedium(name) for name in names}

    def _read(self, queue: Medium) -> _Loan:
        try:
            file = File(queue.open(self._name))
            raw = file.read(0, _BODY.size + _CHECKSUM.size)
            body = raw[: _BODY.size]
            if raw[_BODY.size :] != _CHECKSUM.pack(xxh3(body)):
                return _Loan()
            size, boot = _BODY.unpack(body)
            foreign = boot != machine.boot().encode()
            return _Loan(size, foreign and time.time() - os.fstat(file.fd).st_mtime < _DAY)
        except OSError:
            return _Loan()

    def of(self, queue: Medium) -> int:
        return self._read(queue).size

    def record(self, queue: Medium, size: int) -> None:
        if size:
            body = _BODY.pack(size, machine.boot().encode())
            File(queue.open(self._name, os.O_CREAT)).write(0, body + _CHECKSUM.pack(xxh3(body)))
        else:
            queue.unlink(self._name)

    def count(self, words: Words | None) -> int:
        """The total, which is copied to the control block if there is one. Each copy is followed by
        another count, so a process that was slow to write an old total puts it right itself."""
        for _ in range(_TRIES):
            total = sum(map(self.of, self._queues().values()))
            if words is None or words[self.word] == total:
                break
            words[self.word] = total
        return total

    def sweep(self) -> None:
        """Free what unnamed queues left, if their reapers were killed with them."""
        for name, queue in self._queues().items():
            if self._durable:
                if not self._read(queue).foreign:
                    queue_files.remove_if_ended(name, queue)
            elif _UNNAMED.fullmatch(name):
                with contextlib.suppress(OSError):
                    machine.abandoned(name, remove=True)

    def audit(self, words: Words | None) -> int:
        """`count`, without the queues that have ended."""
        if not self.count(words):
            return 0
        self.sweep()
        return self.count(words)

    def review(self, words: Words) -> None:
        """`audit`, if it is due. Nobody borrows shared memory without telling this machine."""
        if (self._durable or words[self.word]) and time.monotonic() > self._due:
            self.audit(words)
            self._due = time.monotonic() + _REVIEW
