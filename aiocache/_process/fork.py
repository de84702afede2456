"""What happens at fork and at exit. No other module registers a hook for either.

Whatever holds shared memory is a `Resource`, listed here with `own`. It is closed when the process
exits, and disowned in a forked child, which must leave its parent's locks and sockets alone.

A child has only the thread that forked, so a lock that another thread held stays held for ever.
Our own locks are made anew (`per_process`). Those of the import system and of OpenSSL cannot be,
so a fork is put off while one of our threads is in such a call, and the event loop is paused so
that it starts no other. Otherwise a fork does not wait for downloads, hooks or credentials. A data
loader's fork always pauses the loop, which leaves no instant between that test and the fork.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import gc
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Protocol, TypeVar

T = TypeVar("T")

#: The most seconds by which a fork is put off for an import, and for any other call.
_IMPORT_WAIT, _CALL_WAIT = 10.0, 0.5
_LOADERS = ("torch.utils.data.", "torchdata.", "paddle.io.")


class Resource(Protocol):
    def close_at_exit(self, *, hurry: bool) -> None:
        """With `hurry`, another process is waiting for this one to end."""

    def disown(self) -> None:
        """In a forked child: forget the parent's state, and change nothing that they share."""


_guard = threading.RLock()
_generation = 0
_resources: dict[Resource, None] = {}
_child_hooks: list[Callable[[], None]] = []
_pause_hooks: list[Callable[[], Callable[[], None]]] = []
#: By forking thread, what undoes its pauses.
_resumes: dict[int, list[Callable[[], None]]] = {}
_exit_hooks: dict[Callable[[], None], Callable[[], None]] = {}
#: multiprocessing runs finalizers below 0 once its children have ended, highest first.
_priorities = itertools.count(-1, -1)
_worker_hooked = False
_exiting = False


def generation() -> int:
    """How many forks lie between this process and the first."""
    return _generation


def no_fork() -> threading.RLock:
    """Hold this while a descriptor is open that a child must not keep and would not yet close."""
    return _guard


def in_child(callback: Callable[[], None]) -> None:
    """Call `callback` in every forked child, before resources are disowned."""
    _child_hooks.append(callback)


def pause_at_fork(pause: Callable[[], Callable[[], None]]) -> None:
    """Call `pause` before a fork that needs our threads still, and its result afterwards."""
    _pause_hooks.append(pause)


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """A function that returns this process's own `make()`, such as a lock."""
    made = {_generation: make()}
    return lambda: (
        made[_generation] if _generation in made else made.setdefault(_generation, make())
    )


def abandon(value: object) -> None:
    """Never collect `value`, not even at exit.

    A child shares its parent's sockets and epoll instance, so the finalizer of an inherited loop
    or HTTP client would unregister the parent's connections.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def is_loader_worker() -> bool:
    """Whether this process is a worker of torch's or Paddle's DataLoader."""
    modules = (sys.modules.get(name) for name in ("torch.utils.data", "paddle.io"))
    return any(getattr(each, "get_worker_info", lambda: None)() is not None for each in modules)


def own(resource: Resource) -> None:
    global _worker_hooked
    _resources[resource] = None
    multiprocessing = sys.modules.get("multiprocessing")
    if not _worker_hooked and multiprocessing and multiprocessing.parent_process() is not None:
        _worker_hooked = True
        _after_children(_close_worker)


def release(resource: Resource) -> bool:
    """Undo `own`. Only the first of several callers gets True."""
    return _resources.pop(resource, False) is None


def close_soon(close: Callable[[], None]) -> None:
    """Call `close` in a new thread, since this one may hold any lock that it needs."""
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
        _thread.start_new_thread(close, ())


def close_with(owner: object, resource: Resource, close: Callable[[], None]) -> None:
    """Call `close` when `owner` is collected, if `resource` is open then."""

    def collected() -> None:
        if resource in _resources:
            close_soon(close)

    weakref.finalize(owner, collected).atexit = False


def at_exit(callback: Callable[[], None]) -> None:
    """Call `callback` at exit, once, before the exit hooks that are registered so far.

    If multiprocessing has children to wait for, it is called after they have ended, since they may
    have yet to join what this process keeps alive.
    """

    def hook() -> None:
        util = sys.modules.get("multiprocessing.util")
        if util and not util.is_exiting() and sys.modules["multiprocessing"].active_children():
            _after_children(callback)
        else:
            callback()

    registered = _exit_hooks.setdefault(callback, hook)
    atexit.unregister(registered)
    atexit.register(registered)


def end_daemon_at_exit() -> None:
    """Call this before reporting that something is closed. If the exit has closed it, a user's
    daemon thread ends here, as silently as any other daemon."""
    if _exiting and (thread := threading.current_thread()).daemon and not _is_ours(thread):
        raise SystemExit


def _after_children(callback: Callable[[], None]) -> None:
    from multiprocessing.util import Finalize

    Finalize(None, callback, exitpriority=next(_priorities))


def _close_all(*, hurry: bool = False) -> None:
    global _exiting
    _exiting = True
    with contextlib.ExitStack() as stack:  # Newest first, and one failure does not stop the rest.
        for resource in list(_resources):
            stack.callback(resource.close_at_exit, hurry=hurry)


def _close_worker() -> None:
    """A child of multiprocessing may never run `atexit`, and runs this before it joins its threads.
    If one of those may still be reading, the reaper is left to clean up."""
    others = set(threading.enumerate()) - {threading.current_thread(), threading.main_thread()}
    if all(thread.daemon or _is_ours(thread) for thread in others):
        _close_all(hurry=True)


def _is_ours(thread: threading.Thread) -> bool:
    return thread.name.startswith("aiocache")


def _stack(frame: FrameType | None) -> Iterator[tuple[str, str]]:
    """The module and function of each call, innermost first."""
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame.f_code.co_qualname
        frame = frame.f_back


def _may_be_in_openssl(module: str, function: str) -> bool:
    """For a thread's innermost Python call. Some of OpenSSL's have no wrapper in `ssl`."""
    if module == "ssl":
        return function != "SSLSocket.read"  # That waits for the network, and holds no lock.
    return module.startswith("aiocache.") and hasattr(sys.modules.get(module), "ssl")


def _longest_wait() -> float:
    """The seconds by which a fork may be put off for what our other threads are doing, or 0."""
    # A finalizer could let another thread run and free the frames, which crashes CPython 3.11.
    collects = gc.isenabled()
    gc.disable()
    try:
        return _wait_for_frames()
    finally:
        if collects:
            gc.enable()


def _wait_for_frames() -> float:
    frames, wait = sys._current_frames(), 0.0
    del frames[threading.get_ident()]  # A cycle through this frame would keep our callers alive.
    for thread in filter(_is_ours, threading.enumerate()):
        calls = list(_stack(frames.get(thread.ident or 0)))
        if any(function == "_find_and_load" for _, function in calls):
            return _IMPORT_WAIT
        # A child would keep the pipes of a command that is being started from ever closing.
        if (calls and _may_be_in_openssl(*calls[0])) or ("subprocess", "Popen.__init__") in calls:
            wait = _CALL_WAIT
    return wait


def _before_fork() -> None:
    callers = [module for module, _ in _stack(sys._getframe().f_back)]
    _guard.acquire()
    if callers[:1] == ["subprocess"]:  # The child is about to exec.
        return
    if not (_longest_wait() or any(module.startswith(_LOADERS) for module in callers)):
        return
    began = time.monotonic()
    _guard.release()  # Our threads may need it to get out of their calls.
    _resumes[threading.get_ident()] = [pause() for pause in _pause_hooks]
    _guard.acquire()
    while time.monotonic() - began < _longest_wait():
        _guard.release()
        time.sleep(0.0005)
        _guard.acquire()


def _after_fork_in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # Ctrl-C cut `_before_fork` short.
        _guard.release()
    for resume in _resumes.pop(threading.get_ident(), ()):
        resume()


def _after_fork_in_child() -> None:
    global _guard, _generation, _worker_hooked, _exiting
    _guard, _generation = threading.RLock(), _generation + 1
    _worker_hooked = _exiting = False
    hooks = [*_child_hooks, *(resource.disown for resource in _resources)]
    _resources.clear()
    _resumes.clear()
    with contextlib.ExitStack() as stack:  # In order, and one failure does not stop the rest.
        for hook in reversed(hooks):
            stack.callback(hook)


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
at_exit(_close_all)
