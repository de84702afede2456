"""One handle's attachment to a cache: folder, control block, budgets and the two logs."""

from __future__ import annotations

import contextlib
import errno
import functools
import time
import warnings
from typing import NamedTuple

from aiocache._sizes import MIB, format_size
from aiocache.errors import CacheWarning
from aiocache.stores import budgets
from aiocache.stores.folder import Folder
from aiocache.stores.ipc import control_block
from aiocache.stores.ipc.control_block import (
    DISK_BUDGET,
    DISK_PAUSED_UNTIL,
    SHARED_BUDGET,
    USES_DISK,
    USES_SHARED,
)
from aiocache.stores.ipc.locks import LockTimeout
from aiocache.stores.ipc.membership import Membership, leftovers
from aiocache.stores.log import audit, transaction
from aiocache.stores.log.log import Log
from aiocache.stores.log.media import SHM_FOLDER, FolderMedium
from aiocache.stores.log.shared import SharedLog
from aiocache.stores.queues import Loans

_DISK_TROUBLE, _SHARED_TROUBLE = 1, 2
#: Seconds for which a disk that refused a write is left alone.
_DISK_REST = 5.0
_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


class TierConfig(NamedTuple):
    directory: str
    memory: int | None = None
    shared: int | None = None
    disk: int | None = None
    epoch: bool = False
    #: When the user made the handle. Its copies in worker processes keep that time.
    created: float = 0.0

    @classmethod
    def for_maintenance(cls, directory: str) -> TierConfig:
        """With every tier off, so that a job which starts meanwhile sets the budgets."""
        return cls(directory, 0, 0, 0)


class Session:
    """Both logs are open even if this handle has them off, since it must forget keys in them."""

    def __init__(self, config: TierConfig, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self.folder = folder = Folder(config.directory)
        folder.open()
        self.membership, self.shared = self._join(config)
        self.machine = self.membership.machine
        self.words = words = self.machine.words
        self.disk: Log | None = None
        if folder.trusted:
            medium = FolderMedium(folder.path, folder.restore)
            self.disk = Log(medium, lambda: words[DISK_BUDGET], config.created)
            # The lock in the folder is for other machines. It fails if its file is deleted, and
            # on some mounts, so this machine's writers also keep each other out in shared memory.
            self.disk.mutex.outer = self.machine.locks, control_block.DISK_LOCK
        for log in filter(None, (self.shared, self.disk)):
            log.windows = functools.partial(control_block.windows, words)
        try:
            with self.membership.setting_up(config.directory):
                self._open(config)
        except BaseException:
            self.close_logs()
            raise

    def _join(self, config: TierConfig) -> tuple[Membership, SharedLog | None]:
        folder_id = self.folder.settings.get("id", 0)
        name = self.folder.machine_name()
        try:
            try:
                joined, shared = _attach(name, folder_id, config.created)
            except OSError:
                leftovers(remove=True)
                joined, shared = _attach(name, folder_id, config.created)
        except (OSError, LockTimeout) as error:
            if isinstance(error, OSError) and error.errno in _NO_DESCRIPTORS:
                raise
            cause = str(error) or "a stopped process holds its lock"
            self._warn_here(
                f"Shared memory cannot be used ({cause}), so only the disk tier is on and processes"
                " may repeat each other's downloads. Make room in /dev/shm (in Docker: --shm-size)."
            )
            return Membership(None, folder_id), None
        if joined.first:
            leftovers(remove=True)
        return joined, shared

    def _open(self, config: TierConfig) -> None:
        if self.disk is not None:
            try:
                with contextlib.suppress(FileNotFoundError):  # The first write tries again.
                    self.disk.attach()
            except OSError as error:
                self.folder.problem = self.folder.problem or error
        for log in (self.disk, self.shared):
            _used(log)  # Create or repair the index before taking the join lock.
            if log is not None and self.folder.trusted:
                self._follow_loans(log)
        parts = [USES_SHARED] if config.shared != 0 and self.shared is not None else []
        parts += [USES_DISK] if config.disk != 0 else []
        with self.membership.using(*parts) as unused:
            if USES_SHARED in parts:
                self._set_budget("shared", config.shared, first=USES_SHARED in unused)
            if USES_DISK in parts:
                self._set_budget("disk", config.disk, first=USES_DISK in unused)
        if self.folder.problem is not None and config.disk != 0:
            self._disk_failed(self.folder.problem)

    def queued(self, log: Log) -> int:
        """What queues have of the tier's budget, counted afresh."""
        return self._loans(log).audit(self.words) if self.folder.trusted else 0

    def _loans(self, log: Log) -> Loans:
        return Loans(self.folder.path, self.machine.name or "", durable=log.medium.durable)

    def _follow_loans(self, log: Log) -> None:
        loans, words = self._loans(log), self.words
        loans.audit(words)
        log.lent = functools.partial(words.__getitem__, loans.word)
        log.review_loans = functools.partial(loans.review, words)

    def _default(self, tier: str) -> int:
        if tier == "disk":
            return budgets.default_disk(self.folder.path, _used(self.disk))
        return budgets.default_shared(_used(self.shared))

    def _set_budget(self, tier: str, wanted: int | None, *, first: bool) -> None:
        """The first handle to use a tier sets its budget, which stands until the last has gone."""
        word = DISK_BUDGET if tier == "disk" else SHARED_BUDGET
        if first:
            budget = self.words[word] = (
                wanted or self.folder.settings.get(tier) or self._default(tier)
            )
            if wanted is not None and wanted != self.folder.settings.get(tier):
                with contextlib.suppress(OSError):
                    self.folder.update(**{tier: wanted})
            # A tier that filled /dev/shm would kill the DataLoader's workers with SIGBUS.
            if tier == "shared" and budget > budgets.shared_memory_size():
                cause = f"shared={format_size(budget)} is more than it holds"
                self._shrink_shared(_used(self.shared), cause)
        elif tier == "shared" and self.machine.has_warned(_SHARED_TROUBLE):
            pass  # The tier has had to shrink, whatever anyone asked for.
        elif wanted not in (None, self.words[word], self.folder.settings.get(tier)):
            self._warn_here(
                f"{tier}={format_size(wanted or 0)} is ignored: other processes are using this"
                f" cache with {tier}={format_size(self.words[word])}. Close them first, or use"
                " another directory."
            )

    def disk_resting(self) -> bool:
        until = self.words[DISK_PAUSED_UNTIL]
        return until != 0 and time.monotonic_ns() < until

    def failed(self, log: Log, error: OSError) -> None:
        """A write to the tier has failed. Missing files and descriptors come back by themselves."""
        if error.errno in (errno.ENOENT, *_NO_DESCRIPTORS):
            return
        if log.medium.durable:
            self._disk_failed(error)
        else:
            self._shrink_shared(_used(log), str(error))

    def _disk_failed(self, error: OSError) -> None:
        cause = explain(error)
        self.words[DISK_PAUSED_UNTIL] = time.monotonic_ns() + int(_DISK_REST * 1e9)
        self._warn_once(
            _DISK_TROUBLE,
            f"The cache in {self.folder.directory} cannot be written to ({cause}). Reading goes on,"
            " but new downloads are not kept on disk. Free some space, lower disk=, or use another"
            " directory.",
        )

    def _shrink_shared(self, used: int, cause: str) -> None:
        """Give some memory back: the DataLoader needs /dev/shm more than we do."""
        smaller = max(MIB, (used + budgets.free_space(SHM_FOLDER)) // 2)
        self.words[SHARED_BUDGET] = min(self.words[SHARED_BUDGET], smaller)
        self._warn_once(
            _SHARED_TROUBLE,
            f"{SHM_FOLDER} is too small ({cause}), so the shared tier has been made smaller."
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


def explain(error: OSError) -> str:
    """Files that cannot be opened for writing are opened for reading, and writes then say EBADF."""
    return "it is read-only" if error.errno == errno.EBADF else str(error)


def _attach(name: str, folder_id: int, created: float) -> tuple[Membership, SharedLog]:
    """Both or neither: a member without the shared tier could not remove a value from it."""
    joined = Membership(name, folder_id)
    shared = SharedLog(name, lambda: joined.machine.words[SHARED_BUDGET], created)
    try:
        shared.attach()
    except BaseException:
        joined.leave()
        raise
    return joined, shared


def _used(log: Log | None) -> int:
    """What is taken of the tier's budget, by the cache and by queues."""
    if log is None:
        return 0
    header = transaction.guarded(log, log.header)
    return log.lent() + (0 if header is None else audit.used_bytes(header))
