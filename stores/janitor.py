"""A process's one background thread for the tiers. It starts when there is first work for it."""

from __future__ import annotations

import threading
from collections.abc import Callable

#: Seconds between rounds while there is work, which lets writes gather into batches.
PERIOD = 0.05


class Janitor:
    """`chores` returns whether it should be called again even if nobody calls `wake`."""

    def __init__(self, chores: Callable[[], bool]) -> None:
        self._chores = chores
        self._wanted = threading.Event()
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        if self._wanted.is_set():
            return
        with self._lock:
            if self._thread is None and not self._stopping.is_set():
                thread = threading.Thread(target=self._run, name="aiocache-janitor", daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    return  # The interpreter is exiting, and `close` does the chores.
                self._thread = thread
        self._wanted.set()

    def is_stopping(self) -> bool:
        return self._stopping.is_set()

    def _run(self) -> None:
        while self._wanted.wait() and not self._stopping.wait(PERIOD):
            self._wanted.clear()
            if self._chores() or self._stopping.is_set():
                self._wanted.set()

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
            self._wanted.set()
        if self._thread is not None:
            self._thread.join()
        self._chores = bool  # Its owner's files must not wait for the cycle collector.
