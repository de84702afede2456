"""What must happen around `fork`, in one place."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable

_guard = threading.RLock()
_generation = 0


def generation() -> int:
    """How many forks lie between this process and the first."""
    return _generation


def no_fork() -> threading.RLock:
    """Hold this while a descriptor is open that a child must not keep and would not yet close."""
    return _guard


def in_child(callback: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=callback)


def abandon(value: object) -> None:
    """Never collect `value`, not even at exit.

    A child shares its parent's sockets and epoll instance, so the finalizer of an inherited loop
    or HTTP client would unregister the parent's connections.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _renew() -> None:
    global _guard, _generation
    _guard, _generation = threading.RLock(), _generation + 1


os.register_at_fork(
    before=lambda: _guard.acquire(), after_in_parent=lambda: _guard.release(), after_in_child=_renew
)
