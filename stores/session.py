"""One handle's attachment to a cache: folder, control block, budgets and the two logs."""

from __future__ import annotations

import contextlib
import errno
import time
import warnings
from typing import NamedTuple

from aiocache._sizes import MIB, format_size
from aiocache.errors import CacheWarning
from aiocache.stores import audit, budgets, machine, reaper, transaction
from aiocache.stores.folder import Folder
from aiocache.stores.locks import LockTimeout
from aiocache.stores.log import Log
from aiocache.stores.machine import DISK_BUDGET, DISK_PAUSED_UNTIL, SHARED_BUDGET, Machine
from aiocache.stores.media import SHM_FOLDER, FolderMedium
from aiocache.stores.shared import SharedLog

_DISK_TROUBLE, _SHARED_TROUBLE = 1, 2
#: Seconds for which a disk that refused a write is left alone.
_DISK_REST = 5.0


class Wishes(NamedTuple):
    directory: str
    memory: int | None = None
    shared: int | None = None
    disk: int | None = None
    epoch: bool = False
    #: When the user made the handle. Its copies in worker processes keep that time.
    created: float = 0.0


class Session:
    """Both logs are open even if this handle has them off, since it must forget keys in them."""

    def __init__(self, wishes: Wishes, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self.folder = folder = Folder(wishes.directory)
        folder.open()
        self.machine = self._join()
        self.words = words = self.machine.words
        self.shared: SharedLog | None = None
        self.disk: Log | None = None
        if folder.trusted:
            medium = FolderMedium(folder.path, folder.restore)
            self.disk = Log(medium, lambda: words[DISK_BUDGET], wishes.created)
        if self.machine.name is not None:
            self.shared = SharedLog(self.machine.name, lambda: words[SHARED_BUDGET], wishes.created)
        try:
            self._open(wishes)
        except BaseException:
            self.machine.leave(lambda: None)
            self.close_logs()
            raise

    def _join(self) -> Machine:
        folder_id = self.folder.settings.get("id", 0)
        name = self.folder.machine_name()
        try:
            try:
                joined = Machine(name, folder_id)
            except OSError:
                machine.leftovers(remove=True)
                joined = Machine(name, folder_id)
        except (OSError, LockTimeout) as error:
            self._warn_here(
                f"Shared memory cannot be used ({error or 'a stopped process holds its lock'}), so"
                " only the disk tier is on and processes may repeat each other's downloads. Make"
                " room in /dev/shm (in Docker: --shm-size)."
            )
            return Machine(None, folder_id)
        if joined.first:
            machine.leftovers(remove=True)
        return joined

    def _open(self, wishes: Wishes) -> None:
        used = 0
        if self.disk is not None:
            try:
                used = audit.used_bytes(transaction.read(self.disk, self.disk.header))
            except OSError as error:
                self.folder.problem = self.folder.problem or error
            except LockTimeout:
                used = 0
        with self.machine.door():
            if wishes.shared != 0 and self.shared is not None:
                self._settle("shared", wishes.shared, budgets.default_shared())
            if wishes.disk != 0:
                self._settle("disk", wishes.disk, budgets.default_disk(self.folder.path, used))
        if self.shared is not None:
            self._open_shared(self.shared)
        if self.folder.problem is not None and wishes.disk != 0:
            self.disk_failed(self.folder.problem)
        reaper.ensure(self.machine, wishes.directory)

    def _open_shared(self, shared: SharedLog) -> None:
        try:
            shared.attach()
            with contextlib.suppress(LockTimeout):
                transaction.read(shared, shared.header)
        except OSError as error:
            self.shared = None
            self.shared_failed(error)

    def _settle(self, tier: str, wish: int | None, default: int) -> None:
        """The first handle to use a tier sets its budget, which stands until the last has gone."""
        lock, word = (
            (machine.USES_DISK, DISK_BUDGET)
            if tier == "disk"
            else (machine.USES_SHARED, SHARED_BUDGET)
        )
        if not self.machine.locks.held_by_others(lock):
            self.words[word] = wish or self.folder.settings.get(tier) or default
            if wish is not None and wish != self.folder.settings.get(tier):
                with contextlib.suppress(OSError):
                    self.folder.update(**{tier: wish})
        elif wish not in (None, self.words[word], self.folder.settings.get(tier)):
            self._warn_here(
                f"{tier}={format_size(wish or 0)} is ignored: other processes are using this cache"
                f" with {tier}={format_size(self.words[word])}. Close them first, or use another"
                " directory."
            )
        self.machine.locks.try_lock(lock, shared=True)

    def disk_resting(self) -> bool:
        until = self.words[DISK_PAUSED_UNTIL]
        return until != 0 and time.monotonic_ns() < until

    def disk_failed(self, error: OSError) -> None:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            return
        self.words[DISK_PAUSED_UNTIL] = time.monotonic_ns() + int(_DISK_REST * 1e9)
        self._warn_once(
            _DISK_TROUBLE,
            f"The cache in {self.folder.directory} cannot be written to ({error}). Reading goes on,"
            " but new downloads are not kept on disk. Free some space, lower disk=, or use another"
            " directory.",
        )

    def shared_failed(self, error: OSError) -> None:
        """Give some memory back: the DataLoader needs /dev/shm more than we do."""
        if error.errno in (errno.EMFILE, errno.ENFILE):
            return
        if self.shared is not None and error.errno == errno.ENOSPC:
            with contextlib.suppress(Exception):
                smaller = max(MIB, audit.used_bytes(self.shared.header()) // 2)
                self.words[SHARED_BUDGET] = min(self.words[SHARED_BUDGET], smaller)
        self._warn_once(
            _SHARED_TROUBLE,
            f"{SHM_FOLDER} cannot take more ({error}), so the shared tier has been made smaller."
            " Enlarge it (in Docker: --shm-size), or lower shared=.",
        )

    def _warn_once(self, topic: int, message: str) -> None:
        if self.machine.first_to_warn(topic):
            warnings.warn(message, CacheWarning, stacklevel=2)

    def _warn_here(self, message: str) -> None:
        if not self._quiet:
            warnings.warn(message, CacheWarning, stacklevel=2)

    def close_logs(self) -> None:
        for log in (self.shared, self.disk):
            if log is not None:
                log.close()
