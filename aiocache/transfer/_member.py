"""A process's memberships of queues."""

from __future__ import annotations

import secrets
import threading
import warnings
from typing import TYPE_CHECKING, Any

from aiocache._process import fork
from aiocache.errors import CacheWarning
from aiocache.transfer import _backend, _samplers
from aiocache.transfer._backend import RAY, Address, Backend
from aiocache.transfer._ledger.terms import Settings
from aiocache.transfer._local.backend import LocalBackend

if TYPE_CHECKING:
    from aiocache.transfer._metrics import Metrics

_members: dict[Address, Member] = {}


class Member:
    """A process's membership of a queue, which its clients share. It joins when first used, and
    again after a fork."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._backend: Backend | None = None
        self._lock = fork.per_process(threading.Lock)
        self._metrics: Metrics | None = None
        self.closed = False

    def backend(self, sampler: Any, polling_mode: bool, create: bool = False) -> Backend:
        """The arguments count only if there is no such queue yet. An unnamed one is then made
        only with `create`: whoever was handed its address expects its rows."""
        if (backend := self._backend) is not None:
            return backend
        with self._lock():
            if self.closed:
                raise _backend.closed()
            if self._backend is None:
                fork.own(self)
                chosen = _samplers.SequentialSampler() if sampler is None else sampler
                settings = Settings(secrets.randbits(63), _samplers.describe(chosen), polling_mode)
                self._backend = _open(self.address, settings, create or self.address.named)
                if self.address.backend == RAY:
                    fork.at_exit(leave_all)  # Before Ray's own hook shuts Ray down.
            return self._backend

    def serve_metrics(self, port: int) -> None:
        """Unless a member does so already."""
        try:
            from aiocache.transfer._metrics import Metrics
        except ImportError:
            message = 'The queue serves no metrics: install the "metrics" extra.'
            warnings.warn(message, CacheWarning, stacklevel=3)
            return
        if (backend := self._backend) and backend.call("claim_endpoint", backend.owner)[0]:
            try:
                self._metrics = Metrics(backend, port)
            except BaseException:
                backend.call("serve", backend.owner, None)
                raise

    def close(self) -> None:
        with self._lock():
            backend, self._backend, self.closed = self._backend, None, True
            metrics, self._metrics = self._metrics, None
        fork.release(self)
        if _members.get(self.address) is self:
            del _members[self.address]
        if metrics is not None:
            metrics.stop()
        if backend is not None:
            backend.close()

    def close_at_exit(self, *, hurry: bool) -> None:
        self.close()

    def disown(self) -> None:
        if self.address.backend == RAY:
            fork.abandon(self._backend)  # Its finalizers would speak for the parent.
            self.closed = True
        if self._metrics is not None:
            self._metrics.disown()
        self._backend = self._metrics = None


def _open(address: Address, settings: Settings, create: bool) -> Backend:
    if address.backend == RAY:
        from aiocache.transfer._ray.backend import RayBackend

        return RayBackend(address, settings, create)
    return LocalBackend(address, settings, create)


def member_of(address: Address) -> Member:
    return _members.setdefault(address, Member(address))


def leave_all() -> None:
    while _members:
        _members.popitem()[1].close()
