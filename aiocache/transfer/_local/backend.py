"""The back end for one machine: no server, only files and a lock.

Data is written before the event that lists it, so a row is never ready before it is whole. A small
put goes into its tier's open block, under the lock. A large one reserves a block, fills it without
the lock, then lists it; if its writer dies, the next process to look takes the block back. Any put
that needs a larger loan is made like a large one, since the cache evicts outside the lock too.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from aiocache._process.files import File
from aiocache._sizes import KIB, MIB, format_size
from aiocache.errors import CacheError, EvictedError
from aiocache.stores.ipc.control_block import CLAIMS_LOCK
from aiocache.stores.ipc.locks import LockTimeout, Mutex
from aiocache.stores.log.media import SHM_FOLDER
from aiocache.transfer import _backend
from aiocache.transfer._backend import Address, Put, QueueFullError
from aiocache.transfer._codec.layout import Run, aligned
from aiocache.transfer._ledger.ledger import Ledger
from aiocache.transfer._ledger.storage import DISK, SHARED
from aiocache.transfer._ledger.terms import Settings
from aiocache.transfer._local import lifetime
from aiocache.transfer._local.blocks import BlockReader, is_full, name_of, write
from aiocache.transfer._local.lifetime import HEAD, QueueFiles
from aiocache.transfer._local.loan import Request

T = TypeVar("T")

LOCK_WAIT = 30.0
_SMALL, _OPEN_BLOCK = 128 * KIB, 2 * MIB
#: Each member locks the byte at this offset plus its token, which no other will ever have.
_OWNERS = 1 << 16
_READING = frozenset(
    {"names", "everything", "production", "consumption", "is_produced", "is_consumed"}
    | {"keys_of", "tags", "figures"}
)


class LocalBackend:
    host = "127.0.0.1"

    def __init__(self, address: Address, settings: Settings, create: bool) -> None:
        try:
            self._files = files = QueueFiles(address.directory, lifetime.memory_name(address))
            files.open(settings, create)
        except OSError as error:
            raise CacheError(
                f"The queue cannot be opened ({error}). It needs 2 MB in {SHM_FOLDER} (in Docker:"
                f" --shm-size) and to write to {address.directory} (pass another as directory=)."
            ) from error
        self._journal, self._locks = files.journal, files.membership.locks
        self.settings, self.owner = self._journal.ledger.settings, files.membership.machine.token
        # In a crowd, frequent tries cost more than the calls, and each change of holder a replay.
        self._locks.longest_pause = 0.032
        self._locks.try_lock(_OWNERS + self.owner)
        # In the order of taking: this process's writers, all writers, this process's ledger.
        self._own_writers, self._writers = Mutex(None), Mutex(self._locks, CLAIMS_LOCK)
        self._threads = Mutex(None)
        self._verified: set[tuple[int, ...]] = set()
        self._closed = False

    def _locked(self, mutex: Mutex, action: Callable[[], T]) -> T:
        try:
            return mutex.run(action, LOCK_WAIT, patient=True)
        except LockTimeout:
            raise (_backend.closed() if self._closed else lifetime.stopped()) from None

    def _read(self, action: Callable[[Ledger], T]) -> T:
        def current() -> T:
            if self._closed:
                raise _backend.closed()
            self._journal.catch_up()
            return action(self._journal.ledger)

        return self._locked(self._threads, current)

    def _change(self, action: Callable[[Ledger], T]) -> tuple[T, int]:
        """What `action` emits is published all together, or not at all."""
        journal = self._journal

        def publish(ledger: Ledger) -> tuple[T, int]:
            head, journal.seen = journal.seen, 0
            try:
                ledger.release_dead(self._is_alive)
                result = action(ledger)
            except (EvictedError, ValueError, OSError):
                journal.commit(head)  # These come between events, so the ledger is whole.
                raise
            journal.commit(head)
            return result, journal.seen

        def as_writer() -> tuple[T, int]:
            if self._closed or self._files.words[HEAD] != journal.seen:
                self._read(id)  # Others need not wait while we catch up.
            return self._locked(self._writers, lambda: self._read(publish))

        return self._locked(self._own_writers, as_writer)

    def _is_alive(self, owner: int) -> bool:
        return owner == self.owner or self._locks.held_by_others(_OWNERS + owner)

    def call(self, command: str, *arguments: Any) -> tuple[Any, int]:
        method = getattr(Ledger, command)
        if command in _READING:
            return self._read(lambda ledger: (method(ledger, *arguments), self._journal.seen))
        answer = self._change(lambda ledger: method(ledger, *arguments))
        self._collect()
        return answer

    def _collect(self) -> bool:
        """Delete garbage, without the lock, and repay its room. A failure must not hide the call's
        own success."""
        storage, (shared, disk) = self._journal.ledger.storage, self._files.loans
        used = storage.used
        if storage.garbage or shared.is_excessive(used[SHARED]) or disk.is_excessive(used[DISK]):
            with contextlib.suppress(CacheError, OSError):
                self._delete_garbage()
                return True
        return False

    def _delete_garbage(self) -> None:
        found = self._read(lambda it: {b: it.storage.blocks[b].tier for b in it.storage.garbage})
        for block, tier in found.items():
            self._files.media[tier].unlink(name_of(block))

        def forget(ledger: Ledger) -> None:
            if found:
                ledger.emit("deleted", list(found))
            for loan, used in zip(self._files.loans, ledger.storage.used, strict=True):
                loan.repay(used)

        self._change(forget)

    def store(self, put: Put) -> tuple[Any, int]:
        size = sum(aligned(column.size) for column in put.columns)
        self._check_size(size)
        version = self._files.words[HEAD]
        for tier in (SHARED, DISK):
            try:
                first = self._write(put, tier, size)
                if first is None and self._collect():
                    first = self._write(put, tier, size)
            except OSError as error:
                if not is_full(error):
                    raise
                first, version = None, 0  # Not the budget, so no event will tell when it is over.
            finally:
                self._collect()
            if first is not None:
                break
        return first, version or self._files.words[HEAD]

    def _check_size(self, size: int) -> None:
        shared, disk = self._files.loans
        if size <= shared.limit() or size <= disk.limit():
            return
        shared.refresh()
        disk.refresh()
        if size > max(shared.limit(), disk.limit()):
            raise QueueFullError(
                f"This put of {format_size(size)} is larger than both what queues may take of the"
                f" shared budget ({format_size(shared.limit())}) and of the disk budget"
                f" ({format_size(disk.limit())}). Put fewer rows at a time, or raise a budget with"
                " SyncCache(directory, shared=, disk=)."
            )

    def _write(self, put: Put, tier: int, size: int) -> Any:
        first = self._append(put, tier, size) if size <= _SMALL else None
        return self._fill(put, tier, size) if first is None else first

    def _append(self, put: Put, tier: int, size: int) -> Any:
        def append(ledger: Ledger) -> Any:
            _check(ledger, put)
            storage, loan = ledger.storage, self._files.loans[tier]
            if (file := self._open_block(ledger, tier, size)) is None:
                if (room := loan.room(storage.used[tier])) < size:
                    return None
                usual = min(_OPEN_BLOCK, loan.budget // 16, room)
                ledger.emit("reserve", tier, max(size, usual), 0)
                file = self._create(tier, storage.open[tier])
            number = storage.open[tier]
            pieces = write(file, tier, number, storage.blocks[number].filled, put.columns)
            return ledger.put(put.rows, put.length, put.custom, pieces)

        return self._change(append)[0]

    def _open_block(self, ledger: Ledger, tier: int, size: int) -> File | None:
        """None if it has no room, or has lost bytes: a write past those would make them zeros."""
        if not (number := ledger.storage.open[tier]):
            return None
        block = ledger.storage.blocks[number]
        if block.filled + size > block.size:
            return None
        with contextlib.suppress(FileNotFoundError):
            file = File(self._files.media[tier].open(name_of(number)))
            if file.size() >= block.filled:
                return file
        ledger.emit("seal", number)
        return None

    def _create(self, tier: int, block: int) -> File:
        return File(self._files.media[tier].open(name_of(block), os.O_CREAT | os.O_TRUNC))

    def _fill(self, put: Put, tier: int, size: int) -> Any:
        block, loan = 0, self._files.loans[tier]

        def reserve(ledger: Ledger) -> Request | None:
            nonlocal block
            _check(ledger, put)
            storage, request = ledger.storage, None
            used = storage.used[tier]
            if loan.room(used) >= size or (request := loan.ask(used, size)):
                block = storage.next_block
                ledger.emit("reserve", tier, size, self.owner)
            elif (idle := storage.open[tier]) and not storage.blocks[idle].pieces:
                ledger.emit("seal", idle)  # An empty open block is not left in the way.
            return request

        def abandon(ledger: Ledger) -> None:
            if ledger.storage.reserved.get(block) == self.owner:
                ledger.emit("seal", block)

        try:
            if request := self._change(reserve)[0]:
                if not loan.make_room(request):
                    self._change(abandon)
                    return None
                self._change(lambda _: loan.grant(request))
            if not block:
                return None
            pieces = write(self._create(tier, block), tier, block, 0, put.columns)
            return self._change(lambda it: it.put(put.rows, put.length, put.custom, pieces))[0]
        except BaseException:
            if block:
                with contextlib.suppress(CacheError, OSError):
                    self._change(abandon)
            raise

    def locate(self, command: str, *arguments: Any) -> tuple[Mapping[str, list[Run]], BlockReader]:
        def find(ledger: Ledger) -> tuple[Mapping[str, list[Run]], BlockReader]:
            found, blocks = getattr(ledger, command)(*arguments), ledger.storage.blocks
            used = {run.piece.block for runs in found.values() for run in runs}
            tiers = {block: blocks[block].tier for block in used}
            return found, BlockReader(self._files.media, tiers, self._verified)

        return self._read(find)

    def _pauses(self, version: int, seconds: float) -> Iterator[float]:
        deadline, pause = time.monotonic() + seconds, 0.00005
        while self._files.words[HEAD] == version and not self._closed:
            if (left := deadline - time.monotonic()) <= 0:
                return
            yield min(pause, left)
            pause = min(pause * 1.25, 0.004)

    def wait(self, version: int, seconds: float) -> None:
        for pause in self._pauses(version, seconds):
            time.sleep(pause)

    async def async_wait(self, version: int, seconds: float) -> None:
        for pause in self._pauses(version, seconds):
            await asyncio.sleep(pause)

    def close(self) -> None:
        self._closed = True
        for mutex in (
            self._own_writers,
            self._threads,
        ):  # Leaving frees the lock, so calls finish first.
            with contextlib.suppress(LockTimeout):
                mutex.run(lambda: None, LOCK_WAIT, patient=True)
        self._files.leave()


def _check(ledger: Ledger, put: Put) -> None:
    ledger.check_put(put.rows, {column.name: column.layout for column in put.columns})
