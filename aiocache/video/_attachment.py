"""One handle's hold on a GOP store in this process, and its life across fork and exit.

A store is a group of shared-memory files like a cache's, with the same control block, so the last
member to leave frees it, and the reaper does if that one is killed. A store is *live* while someone
holds the shared lock on `USES_SHARED`, which is taken and tested only under the join lock.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import hashlib
import os
import secrets

from aiocache._process import fork
from aiocache._process.files import File
from aiocache.errors import CacheError
from aiocache.stores.ipc import control_block, reaper
from aiocache.stores.ipc.control_block import CONTROL, USES_SHARED, Machine
from aiocache.stores.ipc.locks import LockTimeout
from aiocache.stores.janitor import Janitor
from aiocache.stores.log import audit, transaction
from aiocache.stores.log.media import SHM_FOLDER, SharedMedium
from aiocache.stores.log.writer import Writer
from aiocache.video._catalog import CATALOG, REMOVED, Catalog, Limits
from aiocache.video._keeper import Keeper
from aiocache.video._log import GopLog

_attached: set[Attachment] = set()


class StoreFull(CacheError, OSError):
    """/dev/shm refused a write."""


def no_room(error: OSError) -> Exception:
    if error.errno not in (errno.ENOSPC, errno.ENOMEM, None):
        return error
    return StoreFull(
        errno.ENOSPC,
        f"{SHM_FOLDER} has no room for the GOP store ({error.strerror or error}). Enlarge it (in"
        " Docker: --shm-size), or lower capacity, max_bytes= or grace_bytes=.",
    )


def name_of(store_id: int | str) -> str:
    text = f"gop store {os.geteuid()} {store_id}"
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:16]


class Attachment:
    """With `limits` it makes the store if there is none. With `join` it takes one that is live."""

    def __init__(self, store_id: int | str, limits: Limits | None, *, join: bool) -> None:
        self._name = name_of(store_id)
        self._medium = SharedMedium(self._name)
        self._janitor = Janitor(self._chores)
        self.closed = False
        if limits is not None:
            control_block.leftovers(remove=True)
        elif not os.path.exists(self._medium.path(CATALOG)):
            raise _absent(store_id)
        try:
            self._machine = Machine(self._name, 0)
            try:
                with self._machine.join_lock():
                    self._enter(store_id, limits, join)
            except BaseException:
                self._machine.leave(lambda: None)
                raise
        except OSError as error:
            raise (error if error.errno is None else no_room(error)) from None
        except LockTimeout:
            raise stopped() from None
        _attached.add(self)
        reaper.ensure(self._machine, os.devnull)

    def _enter(self, store_id: int | str, limits: Limits | None, join: bool) -> None:
        locks = self._machine.locks
        live = locks.held_by_others(USES_SHARED)
        if live and not join:
            raise FileExistsError(
                f"A GOP store with store_id={store_id!r} is in use. Use attach(), call cleanup() on"
                " it first, or choose another store_id."
            )
        if not live:
            if limits is None:
                raise _absent(store_id)
            self._unlink(keep=CONTROL)  # A dead store's files.
            made = File(self._medium.open(CATALOG, os.O_CREAT))
            Catalog.format(made, limits, secrets.randbits(64))
        self.catalog = Catalog(File(self._medium.open(CATALOG)), self._medium.path(CATALOG))
        if self.catalog.words[REMOVED]:
            raise _absent(store_id)
        self.log = GopLog(self._name, self.catalog.limits.grace_bytes)
        self.log.on_map = self._janitor.wake
        self.keeper = Keeper(self.log, self.catalog)
        try:
            self.log.attach()
            if not live:
                self.keeper.change(lambda writer: None, transaction.LOCK_WAIT)
        except BaseException:
            self.log.close()
            raise
        locks.try_lock(USES_SHARED, shared=True)

    def _chores(self) -> bool:
        """An idle process must not keep dropped segments alive through its mappings."""
        if self.catalog.words[REMOVED]:
            self.log.let_go()
        self.log.unpin_dropped()
        return self.log.is_mapping()

    def remove(self) -> None:
        """Take the store from everyone. The writers' lock keeps a put from making a file after."""
        words = self.catalog.words

        def empty(writer: Writer) -> None:
            words[REMOVED] = 1
            audit.clear(writer)

        with self._machine.join_lock():
            with contextlib.suppress(LockTimeout, OSError):
                self.keeper.change(empty, transaction.LOCK_WAIT)
            words[REMOVED] = 1
            if os.fstat(self._machine.locks.fd).st_nlink:  # Else the names are a successor's.
                self._unlink()

    def _unlink(self, keep: str | None = None) -> None:
        for name in sorted(self._medium.names(), key=lambda name: name == CONTROL):
            if name != keep:
                self._medium.unlink(name)

    def close(self) -> None:
        try:
            _attached.remove(self)
        except KeyError:
            return
        self.closed = True
        self._janitor.stop()
        self.keeper.close()
        self._machine.leave(lambda: None)


def _absent(store_id: int | str) -> FileNotFoundError:
    return FileNotFoundError(
        f"There is no GOP store with store_id={store_id!r}. Call SharedGopStore.create() first, and"
        " keep its handle open while others use the store."
    )


def stopped() -> CacheError:
    return CacheError(
        "A process that is stopped, or paused in a debugger, holds the GOP store's lock. Resume it"
        " or end it. Look-ups and reads go on working."
    )


def _close_all() -> None:
    for attachment in list(_attached):
        attachment.close()


def _disown_all() -> None:
    for attachment in _attached:
        attachment.closed = True
        attachment.log.close()  # Its mappings would pin the parent's segments.
    _attached.clear()


atexit.register(_close_all)
fork.in_child(_disown_all)
