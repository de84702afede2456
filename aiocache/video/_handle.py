"""A GOP store's handle as something that is copied, collected, closed and cleaned up."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from aiocache._process import fork
from aiocache.errors import CacheError
from aiocache.stores.ipc.locks import LockTimeout
from aiocache.stores.log.writer import Writer
from aiocache.video._attachment import Attachment, stopped
from aiocache.video._catalog import REMOVED

#: The capacity, the store's id, and the nonce that tells it from a later store with that id.
State = tuple[int, int | str, int]

#: Seconds for which a put waits for the writers' lock.
_LOCK_WAIT = 10.0
_attaching = fork.per_process(threading.RLock)


class StoreHandle:
    capacity: int
    store_id: int | str

    @classmethod
    def _around(cls, attachment: Attachment, store_id: int | str) -> Self:
        store, catalog = cls.__new__(cls), attachment.catalog
        store.__setstate__((catalog.limits.capacity, store_id, catalog.nonce))
        store._attachment = attachment
        return store

    def __getstate__(self) -> State:
        return self.capacity, self.store_id, self._nonce

    def __setstate__(self, state: State) -> None:
        self.capacity, self.store_id, self._nonce = state
        self._attachment: Attachment | None = None
        self._creator = 0
        self._closed = False

    def __repr__(self) -> str:
        return f"<SharedGopStore capacity={self.capacity} store_id={self.store_id!r}>"

    def _attached(self) -> Attachment:
        """A copy of a handle, forked or pickled, attaches on its first use."""
        if self._closed:
            raise CacheError("This GOP store's handle has been closed. Call create() or attach().")
        if self._attachment is None or self._attachment.closed:
            with _attaching():
                if self._attachment is None or self._attachment.closed:
                    self._attachment = self._reattach()
                    self._close_when_collected()
        if self._attachment.catalog.words[REMOVED]:
            raise self._gone()
        return self._attachment

    def _reattach(self) -> Attachment:
        try:
            attachment = Attachment(self.store_id, None, join=True)
        except FileNotFoundError:
            raise self._gone() from None
        if attachment.catalog.nonce != self._nonce:
            attachment.close()
            raise self._gone()
        return attachment

    def _close_when_collected(self) -> None:
        if self._attachment is not None:
            fork.close_with(self, self._attachment, self._attachment.close)

    def _gone(self) -> CacheError:
        return CacheError(
            f"The GOP store with store_id={self.store_id!r} has been removed, by cleanup() or when"
            " its last handle closed. Call create() for a new one."
        )

    def _change(self, action: Callable[[Writer], Any]) -> Any:
        """It waits in short turns, to notice a `close` by another thread."""
        deadline = time.monotonic() + _LOCK_WAIT
        while time.monotonic() < deadline:
            with contextlib.suppress(LockTimeout):
                result = self._attached().keeper.change(action, 0.25)
                if result is None:
                    self._attached()  # Raises if that is because the store has gone.
                return result
        raise stopped()

    def close(self) -> None:
        """Detach this handle. The last one to go frees the store."""
        self._closed, attachment, self._attachment = True, self._attachment, None
        if attachment is not None:
            attachment.close()

    def cleanup(self) -> None:
        """Remove the store, for every process. Arrays already read stay valid."""
        attachment = self._attachment
        try:
            with contextlib.suppress(CacheError):  # It has gone already.
                if attachment is None or attachment.closed:
                    attachment = self._reattach()
                with contextlib.closing(attachment):
                    attachment.remove()
        finally:
            self.close()

    def __enter__(self) -> Self:
        self._attached()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._creator == os.getpid():
            self.cleanup()
        else:
            self.close()
