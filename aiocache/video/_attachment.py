"""One handle's attachment to a GOP store in this process.

A store is a group of shared-memory files like a cache's (`stores.ipc.membership`). It is *live*
while some member uses `USES_SHARED`.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import secrets

from aiocache._process import fork
from aiocache._process.files import File
from aiocache.errors import CacheError
from aiocache.stores.ipc.control_block import CONTROL, USES_SHARED
from aiocache.stores.ipc.locks import LockTimeout
from aiocache.stores.ipc.membership import Membership, leftovers
from aiocache.stores.janitor import Janitor
from aiocache.stores.log import audit, transaction
from aiocache.stores.log.media import SHM_FOLDER, SharedMedium
from aiocache.stores.log.writer import Writer
from aiocache.video._catalog import CATALOG, REMOVED, Catalog, Limits
from aiocache.video._log import GopLog
from aiocache.video._writer import GopWriter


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
            leftovers(remove=True)
        elif not os.path.exists(self._medium.path(CATALOG)):
            raise _absent(store_id)
        try:
            self._membership = group = Membership(self._name)
            with group.setting_up(), group.using(USES_SHARED) as unused:
                self._open(store_id, limits, join=join, live=not unused)
        except OSError as error:
            raise (error if error.errno is None else no_room(error)) from None
        except LockTimeout:
            raise stopped() from None
        fork.own(self)

    def _open(self, store_id: int | str, limits: Limits | None, *, join: bool, live: bool) -> None:
        if live and not join:
            raise FileExistsError(
                f"A GOP store with store_id={store_id!r} is in use. Use attach(), call cleanup() on"
                " it first, or choose another store_id."
            )
        if not live:
            if limits is None:
                raise _absent(store_id)
            self._membership.remove_files(keep=CONTROL)  # A dead store's files.
            made = File(self._medium.open(CATALOG, os.O_CREAT))
            Catalog.format(made, limits, secrets.randbits(64))
        self.catalog = Catalog(File(self._medium.open(CATALOG)), self._medium.path(CATALOG))
        if self.catalog.words[REMOVED]:
            raise _absent(store_id)
        self.log = GopLog(self._name, self.catalog.limits.grace_bytes)
        self.log.on_map = self._janitor.wake
        self.writer = GopWriter(self.log, self.catalog)
        try:
            self.log.attach()
            if not live:
                self.writer.change(lambda writer: None, transaction.LOCK_WAIT)
        except BaseException:
            self.log.close()
            raise

    def _chores(self) -> bool:
        """An idle process must not keep dropped segments alive through its mappings."""
        if self.catalog.words[REMOVED]:
            self.log.let_go()
        self.log.tidy()
        return self.log.is_mapping()

    def remove(self) -> None:
        """Take the store from everyone. The writers' lock keeps a put from making a file after."""
        words = self.catalog.words

        def empty(writer: Writer) -> None:
            words[REMOVED] = 1
            audit.clear(writer)

        with self._membership.join_lock():
            with contextlib.suppress(LockTimeout, OSError):
                self.writer.change(empty, transaction.LOCK_WAIT)
            words[REMOVED] = 1
            self._membership.remove_files()

    def close(self) -> None:
        if not fork.release(self):
            return
        self.closed = True
        self._janitor.stop()
        self.writer.close()
        self._membership.leave()

    def close_at_exit(self, *, hurry: bool) -> None:
        self.close()

    def disown(self) -> None:
        self.closed = True
        self.log.close()  # Its mappings would pin the parent's segments.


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
