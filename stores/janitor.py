"""A process's one background thread for the tiers. It starts when there is first work for it.

It is woken from the user's thread. Ctrl-C there can leave the lock of a `threading.Event` held for
good, so it uses only locks and queues that are written in C.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

#: Seconds between rounds while there is work, which lets writes gather into batches.
PERIOD = 0.05


class Janitor:
    """`chores` returns whether it should be called again even if nobody calls `wake`."""

    def __init__(self, chores: Callable[[], bool]) -> None:
        self._chores = chores
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = False
        #: Held until `stop`, so that waiting for it is a sleep which `stop` cuts short.
        self._alive = threading.Lock()
        self._alive.acquire()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        if not self._calls.empty():
            return
        with self._lock:
            if self._thread is None and not self._stopping:
                thread = threading.Thread(target=self._run, name="aiocache-janitor", daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    return  # The interpreter is exiting, and `close` does the chores.
                self._thread = thread
        self._calls.put(None)

    def is_stopping(self) -> bool:
        return self._stopping

    def _run(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return  # Its start was interrupted, so `stop` would not wait for it.
        while True:
            self._calls.get()
            self._calls.put(None)  # Until the round begins, further calls need do nothing.
            if self._alive.acquire(True, PERIOD):
                return
            while not self._calls.empty():
                self._calls.get()
            if self._chores() or self._stopping:
                self._calls.put(None)

    def stop(self) -> None:
        with self._lock:
            if not self._stopping:
                self._stopping = True
                self._alive.release()
            self._calls.put(None)
        if self._thread is not None:
            self._thread.join()
        self._chores = bool  # Its owner's files must not wait for the cycle collector.
