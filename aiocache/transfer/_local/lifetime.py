"""Where a local queue lives, and what becomes of it when its last process goes.

A queue is a group of shared-memory files like a cache's, with the same control block and reaper,
and a folder beside the cache's files. The cache sees only what they have borrowed of its budgets,
so it cannot evict or clear them.

The last member out deletes a queue, unless it is named and has rows. Then it *saves* it: it copies
the blocks to disk, renames a dump into place, and zeroes the head. Shared memory is the truth while
the head is not 0, and the dump is otherwise, so a kill at any step loses nothing. A named queue's
memory has a name that `leftovers` passes over. All this happens under the join lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import time
import warnings

from aiocache._process.files import File
from aiocache.errors import CacheError, CacheWarning
from aiocache.stores import queues
from aiocache.stores.folder import Folder
from aiocache.stores.ipc import control_block
from aiocache.stores.ipc.control_block import USES_SHARED
from aiocache.stores.ipc.locks import LockFile, LockTimeout
from aiocache.stores.ipc.membership import Membership
from aiocache.stores.log.media import SHM_FOLDER, FolderMedium, Medium, SharedMedium
from aiocache.stores.queues import LOCK, NAMED, QUEUES, SITES
from aiocache.transfer._backend import Address, ended
from aiocache.transfer._ledger.ledger import Ledger
from aiocache.transfer._ledger.storage import DISK, SHARED
from aiocache.transfer._ledger.terms import Settings
from aiocache.transfer._local import journal
from aiocache.transfer._local.blocks import checksum_of, copy, name_of
from aiocache.transfer._local.journal import Journal
from aiocache.transfer._local.loan import WORDS, Loan

# A queue has no downloads, so the words of their claims are free.
HEAD, _SITE, _LOANS = range(control_block.CLAIMS_AT, control_block.CLAIMS_AT + 3)
_SAVED, _DRAFT = "ledger", "ledger-draft"
#: Seconds to wait for the join lock, which is held for as long as saving takes.
_JOIN_WAIT = 120.0
_REAP = f"{__name__}:reap"


def memory_name(address: Address) -> str:
    digest = hashlib.sha256(address.name.encode("utf-8", "surrogatepass")).hexdigest()
    machine_name = Folder(address.directory).machine_name()
    return queues.memory_name(machine_name, digest, named=address.named)


class QueueFiles:
    def __init__(self, directory: str, name: str) -> None:
        self._folder = Folder(directory)
        self._name = name
        self._named = name.startswith(NAMED)
        self.path = f"{self._folder.path}/{QUEUES}/{queues.folder_name(name)}"
        self.media: list[Medium] = [SharedMedium(name), FolderMedium(self.path, self._make_folder)]
        self._folder_lock: LockFile | None = None
        try:
            self.membership = Membership(name, wait=_JOIN_WAIT)
        except LockTimeout:
            raise stopped() from None
        self.words = self.membership.machine.words
        self.journal = Journal(self.media, self.words[HEAD:][:1])
        self.loans = [
            Loan(self._folder, medium, self.words[_LOANS + tier * WORDS :], self._register)
            for tier, medium in enumerate(self.media)
        ]
        self._ended = False

    def _make_folder(self) -> None:
        self._folder.restore()
        for path in (os.path.dirname(self.path), self.path):
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)

    def _register(self) -> None:
        if not os.path.isdir(self.path):
            with contextlib.suppress(OSError):
                self._make_folder()

    def open(self, settings: Settings, create: bool) -> None:
        """Join the queue, or with `create` make it with `settings`."""
        directory, group = self._folder.directory, self.membership
        try:
            with group.setting_up(directory, _REAP, keep_files=lambda: self.words[HEAD] != 0):
                self._folder.open()
                if self._folder.problem is not None:
                    raise self._folder.problem
                with group.using(USES_SHARED) as unused:
                    if not (create or self.words[HEAD]):
                        raise ended()
                    self._load(settings, first=bool(unused))
        except BaseException:
            self._close_files()
            raise

    def _load(self, settings: Settings, *, first: bool) -> None:
        if first:
            self.words[_SITE] = secrets.randbelow(SITES - 2) + 1
        existed = os.path.isdir(self.path)
        self._lock_folder(first)
        if self.words[HEAD] and first and not self._has_journal():
            self.words[HEAD] = 0
        if self.words[HEAD]:
            self.journal.catch_up()
        else:
            saved = self._load_saved()
            self.journal.start(saved or Ledger(settings), 0)
            if existed and saved is None:
                self._warn_of_loss()
        if first:
            self._remove_strays()
        for loan, used in zip(self.loans, self.journal.ledger.storage.used, strict=True):
            if first:
                loan.open(used)
            loan.refresh()

    def _warn_of_loss(self) -> None:
        warnings.warn(
            f"The queue in {self.path} starts empty. It was never closed, and its shared memory has"
            " gone, as after a restart of the machine or container. Put again any rows it had.",
            CacheWarning,
            stacklevel=2,
        )

    def _has_journal(self) -> bool:
        tier, name = journal.name_of(self.words[HEAD])
        return os.path.exists(self.media[tier].path(name))

    def _lock_folder(self, first: bool) -> None:
        """Each member locks a byte that only this control block's members know, so a lock on any
        other shows a process with the same folder and other shared memory."""
        self._folder_lock = lock = LockFile(lambda: self.media[DISK].open(LOCK, os.O_CREAT))
        lock.try_lock(site := self.words[_SITE], shared=True)
        deadline = time.monotonic() + 2  # A member that has just left may not have let go yet.
        while first and (lock.held_by_others(0, site) or lock.held_by_others(site + 1, SITES)):
            if time.monotonic() > deadline:
                raise CacheError(
                    f"The queue in {self.path} is in use by processes that have another"
                    f" {SHM_FOLDER}: on another host, in another container, or from before its"
                    ' files were deleted. Use another name, or backend="ray" to span machines.'
                )
            time.sleep(0.01)

    def _load_saved(self) -> Ledger | None:
        disk = self.media[DISK]
        try:
            return journal.read_dump(File(disk.open(_SAVED)), disk.path(_SAVED))
        except FileNotFoundError:
            return None

    def _remove_strays(self) -> None:
        """What a kill left between making a file and listing it, and the dump that is now stale."""
        blocks = self.journal.ledger.storage.blocks
        keep = {(block.tier, name_of(number)) for number, block in blocks.items()}
        self._remove(keep | {journal.name_of(self.words[HEAD])})

    def _remove(self, keep: set[tuple[int, str]]) -> None:
        for tier, medium in enumerate(self.media):
            for name in queues.contents(medium):
                if (tier, name) not in keep:
                    medium.unlink(name)

    def leave(self) -> None:
        try:
            self.membership.leave(self._finish)
        except (OSError, CacheError) as error:
            warnings.warn(
                f"The queue's rows could not be moved to {self.path} ({error}). They stay in"
                f" {SHM_FOLDER} until it is next opened, or the machine restarts.",
                CacheWarning,
                stacklevel=2,
            )
        finally:
            self._close_files()

    def _close_files(self) -> None:
        self.journal.close()
        if self._folder_lock is not None:
            self._folder_lock.close()
        for loan in self.loans if self._ended else ():
            with contextlib.suppress(OSError):
                loan.announce()

    def _finish(self) -> None:
        self._ended = True
        if self._named and not self.words[HEAD]:
            return  # It is saved already.
        if self._named and os.path.isdir(self._folder.path):
            self.journal.catch_up()
            if not self.journal.ledger.is_empty():
                self._try_to_save()
                return
        queues.remove_folder(self.media[DISK])
        self.words[HEAD] = 0

    def _try_to_save(self) -> None:
        """If it fails, the copies made so far must not keep the disk full."""
        storage = self.journal.ledger.storage
        used = storage.used[DISK]
        copies = [name_of(n) for n, block in storage.blocks.items() if block.tier == SHARED]
        try:
            self._save()
        except OSError:
            if self.words[HEAD]:
                for name in (*copies, _DRAFT):
                    self.media[DISK].unlink(name)
                self.loans[DISK].settle(used)
            raise

    def _save(self) -> None:
        ledger, disk = self.journal.ledger, self.media[DISK]
        self.journal.seen = 0
        ledger.release_dead(lambda owner: False)
        storage = ledger.storage
        for block in storage.open:
            storage.seal(block)
        for block in list(storage.garbage):
            storage.deleted(block)
        for entry in storage.blocks.values():
            entry.size = entry.filled  # None will be filled further.
        storage.used = [0, sum(entry.size for entry in storage.blocks.values())]
        self.loans[DISK].take(storage.used[DISK])
        pieces: dict[int, list[int]] = {}
        for number, piece in storage.pieces.items():
            if storage.blocks[piece.block].tier == SHARED:
                pieces.setdefault(piece.block, []).append(number)
        for block, numbers in pieces.items():
            self._move_to_disk(ledger, block, numbers)
        journal.write_dump(File(disk.open(_DRAFT, os.O_CREAT | os.O_TRUNC)), ledger)
        os.replace(disk.path(_DRAFT), disk.path(_SAVED))
        self.words[HEAD] = 0
        self._remove({(DISK, _SAVED), *((DISK, name_of(block)) for block in storage.blocks)})

    def _move_to_disk(self, ledger: Ledger, block: int, numbers: list[int]) -> None:
        name, pieces = name_of(block), ledger.storage.pieces
        ledger.storage.blocks[block].tier = DISK
        try:
            source = File(self.media[SHARED].open(name))
        except FileNotFoundError:
            return  # Reading these rows says so. The others are still worth keeping.
        copy(source, File(self.media[DISK].open(name, os.O_CREAT | os.O_TRUNC)))
        for n in numbers:
            pieces[n] = pieces[n]._replace(checksum=checksum_of(source, pieces[n]))


def stopped() -> CacheError:
    return CacheError(
        "A process that is stopped, or paused in a debugger, holds the queue's lock. Resume it or"
        " end it."
    )


def reap(directory: str, name: str) -> None:
    """Leave for a last member that was killed. If that fails, the rows stay where they are."""
    files = QueueFiles(directory, name)
    try:
        files.membership.leave(files._finish)
    finally:
        files._close_files()
