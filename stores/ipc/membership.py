"""Joining and leaving a *group*: the files in /dev/shm of one cache, GOP store or queue.

A member holds the lock on one byte of the control block's file, which the kernel frees if it dies.
Joining and leaving happen under `JOIN_LOCK`, so exactly one process finds itself first, and one
last. The last removes every file, the control block last of all; whoever had opened it meanwhile
sees that it has no link, and starts again. If the last is killed, the group's reaper does this, and
if that is killed too, the next process to start any group.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator

from aiocache._process.files import File, memory_file
from aiocache.errors import CacheError, FormatError
from aiocache.stores.ipc import reaper
from aiocache.stores.ipc.control_block import (
    CONTROL,
    FIRST_MEMBER,
    JOIN_LOCK,
    MAGIC,
    MEMBERS,
    REAPER,
    SIZE,
    Machine,
    signature,
)
from aiocache.stores.ipc.locks import LockFile, LockTimeout
from aiocache.stores.log.media import SHM_FOLDER, SHM_PREFIX, SharedMedium

_NAME = re.compile(rf"{SHM_PREFIX}([0-9a-f]{{16}})-")
#: Seconds to wait for the join lock, to join and to leave.
_JOIN_WAIT, _LEAVE_WAIT = 10.0, 3.0


class Membership:
    """With no `name` the group is private: for when /dev/shm is missing or full.

    Raises `LockTimeout` if a stopped process has the join lock.
    """

    def __init__(self, name: str | None, folder_id: int = 0, *, wait: float = _JOIN_WAIT) -> None:
        self.name = name
        self.locks, file = self._open(wait)
        #: Whether the group had no other member.
        self.first = False
        try:
            self.first = not _has_members(self.locks)
            self.machine = self._join(file, folder_id)
        except BaseException as error:
            if self.first and isinstance(error, OSError):
                self.remove_files()
            self.locks.close()
            raise
        self.locks.unlock(JOIN_LOCK)

    def _open(self, wait: float) -> tuple[LockFile, File]:
        """The control block's file, with the join lock held."""
        if self.name is None:
            file = memory_file()
            return LockFile(lambda: os.dup(file.fd)), file
        medium = SharedMedium(self.name)
        while True:
            locks = LockFile(lambda: medium.open(CONTROL, os.O_CREAT))
            try:
                locks.lock(JOIN_LOCK, wait)
                if _is_linked(locks):
                    return locks, File(medium.open(CONTROL))
            except BaseException:
                locks.close()
                raise
            locks.close()

    def _join(self, file: File, folder_id: int) -> Machine:
        found = file.read(0, len(expected := signature(folder_id)))
        if not self.first and not found.startswith(MAGIC):
            raise FormatError(
                f"another version of aiocache ({found[:8]!r}) is using this cache now."
                " Wait for it to finish, or use another directory.",
                file=f"{SHM_FOLDER}/{SHM_PREFIX}{self.name}-{CONTROL}",
            )
        if fresh := self.first and found != expected:
            self.remove_files(keep=CONTROL)  # A killed job's, from a folder that has since gone.
            os.ftruncate(file.fd, 0)
        os.posix_fallocate(file.fd, 0, SIZE)
        number = next((n for n in range(MEMBERS) if self.locks.try_lock(FIRST_MEMBER + n)), None)
        if number is None:
            # No `OSError`: a handle that went on alone would leave old values with the others.
            raise CacheError(
                f"{MEMBERS:,} handles are open on this cache already. Close some, and give a pool"
                " its cache through the initializer, not with every task."
            )
        machine = Machine(self.name, self.locks, file, number, folder_id, first=self.first)
        if fresh:
            machine.bump_all()  # So that no version repeats one from an earlier control block.
        return machine

    @contextlib.contextmanager
    def setting_up(
        self,
        directory: str = os.devnull,
        reap: str = "aiocache.stores.upkeep:reap",
        *,
        keep_files: Callable[[], bool] = bool,
    ) -> Iterator[None]:
        """Around the rest of a new member's set-up. If that fails the member leaves, and frees
        nothing if `keep_files()`. Otherwise the group gets a reaper, to call the function `reap`.
        """
        try:
            yield
        except BaseException:
            if keep_files():
                self.locks.close()
            else:
                self.leave()
            raise
        reaper.ensure(self.machine, directory, reap)

    @contextlib.contextmanager
    def using(self, *parts: int) -> Iterator[set[int]]:
        """Become a user of the parts of the group that these lock bytes stand for, unless the block
        fails. It runs under the join lock and is given the parts that nobody uses, to set up."""
        with self.join_lock():
            yield {part for part in parts if not self.locks.held_by_others(part)}
            for part in parts:
                self.locks.try_lock(part, shared=True)

    @contextlib.contextmanager
    def join_lock(self) -> Iterator[None]:
        with contextlib.suppress(LockTimeout):
            self.locks.lock(JOIN_LOCK, _JOIN_WAIT)
        try:
            yield
        finally:
            self.locks.unlock(JOIN_LOCK)

    def leave(self, finish: Callable[[], object] = bool) -> None:
        """The last member runs `finish`, then frees the shared memory."""
        try:
            self.locks.lock(JOIN_LOCK, _LEAVE_WAIT)
            if not _has_members(self.locks):
                finish()
                if _is_linked(self.locks):
                    self.remove_files()
                elif self.name is not None:  # Deleted under us, but we may have made more since.
                    abandoned(self.name, remove=True)
        except LockTimeout:
            pass  # A stopped member has the join lock, so we are not the last.
        finally:
            self.locks.close()

    def remove_files(self, keep: str | None = None) -> None:
        """Call it under the join lock. Once the control block has gone it does nothing, since the
        names may be those of a later group."""
        if self.name is not None and _is_linked(self.locks):
            _remove(SharedMedium(self.name), keep)


def _has_members(locks: LockFile) -> bool:
    return locks.held_by_others(FIRST_MEMBER, MEMBERS)


def _is_linked(locks: LockFile) -> bool:
    return os.fstat(locks.fd).st_nlink > 0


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
    name: str, *, remove: bool, as_reaper: bool = False, finish: Callable[[], object] | None = None
) -> bool:
    """Memory that has a reaper is left to it, since it will first finish the writes to disk.
    `finish` runs just before the removal, while nobody can join."""
    medium = SharedMedium(name)

    def open_control() -> int:
        """One is made only to lock what is left. It goes last, so if it is missing, any file that
        is listed afterwards is not that of a group which is just closing."""
        try:
            return medium.open(CONTROL)
        except FileNotFoundError:
            if remove and (finish is not None or medium.names()):
                return medium.open(CONTROL, os.O_CREAT)
            raise

    try:
        locks = LockFile(open_control)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    try:
        # Test without the join lock: if we were stopped with it, nobody could join.
        if _has_members(locks):
            return False
        if not locks.try_lock(JOIN_LOCK) or _has_members(locks):
            return False
        if not as_reaper and locks.held_by_others(REAPER):
            return False
        if remove and _is_linked(locks):
            try:
                if finish is not None:
                    finish()
            finally:
                _remove(medium)
        return True
    finally:
        locks.close()
