"""A process's one background thread for the tiers. It starts when there is first work for it.

It is woken through queues, since an `Event` has a lock that Ctrl-C can leave held.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

#: Seconds between rounds while there is work, which lets writes gather into batches.
PERIOD = 0.05


class Janitor:
    """`chores` returns whether it should be called again even if nobody calls `wake`."""

    def __init__(self, chores: Callable[[], bool]) -> None:
        self._chores = chores
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopping = False
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def wake(self) -> None:
        if self._thread is None:
            self._start()
        if self._wakes.empty():
            self._wakes.put(None)

    def _start(self) -> None:
        with self._lock:
            if self._thread is None and not self._stopping:
                thread = threading.Thread(target=self._run, name="aiocache-janitor", daemon=True)
                # If the interpreter is exiting, `close` does the chores.
                with contextlib.suppress(RuntimeError):
                    thread.start()
                    self._thread = thread

    def is_stopping(self) -> bool:
        return self._stopping

    def _run(self) -> None:
        while not self._stopping:
            self._wakes.get()
            with contextlib.suppress(queue.Empty):
                return self._stops.get(timeout=PERIOD)
            with contextlib.suppress(queue.Empty):
                self._wakes.get_nowait()
            if self._chores():
                self.wake()
        return None

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._stops.put(None)
            self._wakes.put(None)
        if self._thread is not None:
            self._thread.join()
        self._chores = bool  # Its owner's files must not wait for the cycle collector.
