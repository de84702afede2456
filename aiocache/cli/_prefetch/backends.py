"""Who does the fetching for `prefetch`: this process alone, or workers that it forks.

The parent reads the lists and hands a batch to whichever worker has room. Each worker has its own
pipe, so one that is killed holds no lock. The parent sends batches, then DRAIN to all, and FINISH
only once all have drained: until then, one worker's downloads may still evict another's.
"""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Protocol, cast

from aiocache._core.client import Client, drive
from aiocache._process.tuning import tune_for_downloads
from aiocache._sync import SyncCache
from aiocache.cli import _output, _signals
from aiocache.cli._prefetch.failures import Failure
from aiocache.cli._progress import Counts
from aiocache.cli._url_lists.entries import Entry
from aiocache.errors import CacheError
from aiocache.stores.upkeep import Capacity, lasting_capacity

#: Runs on each object once it is cached, and raises if the object is bad.
Check = Callable[[SyncCache, str], object]
OnFailure = Callable[[Failure], None]

_DRAIN, _FINISH = "drain", "finish"
_REPORT_EVERY = 0.2


class Summary(NamedTuple):
    """What a backend adds to the result: as JSON, and as text."""

    ok: bool
    fields: dict[str, Any]
    lines: list[str]


class Backend(Protocol):
    """`LocalBackend`, or the one in `on_ray`, which is apart because it imports Ray."""

    #: The smallest, if there are several caches.
    room: Capacity
    #: Whether each of its objects is an entry of the input.
    counts_entries: bool

    def counts(self) -> Counts: ...
    def is_overfull(self) -> bool: ...
    def run(self, batches: Iterable[list[Entry]]) -> None: ...
    def summary(self) -> Summary: ...
    def close(self) -> None: ...


class LocalBackend:
    counts_entries = True

    def __init__(
        self, cache: SyncCache, processes: int, check: Check | None, on_failure: OnFailure
    ) -> None:
        self.room = lasting_capacity(Client.of(cache).tiers)
        self._directory = str(cache.directory)
        tune_for_downloads()
        arguments = cache, check, on_failure
        self._fetcher = (
            _InProcess(*arguments) if processes == 1 else _ProcessPool(processes, *arguments)
        )

    def counts(self) -> Counts:
        return self._fetcher.counts()

    def is_overfull(self) -> bool:
        return self.counts().downloaded_bytes > self.room.budget

    def run(self, batches: Iterable[list[Entry]]) -> None:
        self._fetcher.run(batches)

    def summary(self) -> Summary:
        return Summary(True, {"directory": self._directory}, [])

    def close(self) -> None:
        self._fetcher.close()


class _InProcess:
    def __init__(self, cache: SyncCache, check: Check | None, on_failure: OnFailure) -> None:
        self._prefetch = Client.of(cache).prefetch(
            lambda url, digest, error: on_failure(Failure.of(url, digest, error)),
            None if check is None else lambda url: check(cache, url),
        )

    def counts(self) -> Counts:
        return Counts(*(getattr(self._prefetch, name) for name in Counts._fields))

    def run(self, batches: Iterable[list[Entry]]) -> None:
        for batch in batches:
            self.handle(batch)
        self.handle(_DRAIN)
        self.handle(_FINISH)

    def handle(self, message: list[Entry] | str) -> None:
        if isinstance(message, list):
            drive(self._prefetch.add([*message]))
        elif message == _DRAIN:
            drive(self._prefetch.drain())
        else:
            drive(self._prefetch.finish())

    def close(self) -> None:
        self._prefetch.close()


class _ProcessPool:
    """Make it before any thread starts, since it forks."""

    def __init__(
        self, size: int, cache: SyncCache, check: Check | None, on_failure: OnFailure
    ) -> None:
        self._on_failure = on_failure
        self._counts: dict[Connection, Counts] = {}
        self._idle: queue.SimpleQueue[Connection | CacheError] = queue.SimpleQueue()
        self._workers: dict[Connection, multiprocessing.process.BaseProcess] = {}
        context = multiprocessing.get_context("fork")
        # A signal must not find a worker before it has its own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _signals.ENDING)
        try:
            for _ in range(size):
                ours, theirs = context.Pipe()
                arguments = theirs, [*self._workers, ours], cache, check
                self._workers[ours] = context.Process(target=_work, args=arguments, daemon=True)
                self._workers[ours].start()
                self._counts[ours] = Counts()
                theirs.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._listener = threading.Thread(target=self._listen, name="aiocache-workers", daemon=True)
        self._listener.start()

    def counts(self) -> Counts:
        return Counts(*map(sum, zip(*self._counts.values(), strict=True)))

    def run(self, batches: Iterable[list[Entry]]) -> None:
        size, sent = len(self._workers), 0
        for batch in batches:
            while batch:
                # Shares start small, so that a short list of large objects is spread too.
                share = 1 + sent // (4 * size)
                self._send(self._next_idle(), batch[:share])
                sent, batch = sent + len(batch[:share]), batch[share:]
        for message in (_DRAIN, _FINISH):
            for pipe in [self._next_idle() for _ in range(size)]:
                self._send(pipe, message)
        for _ in range(size):
            self._next_idle()

    def _send(self, pipe: Connection, message: list[Entry] | str) -> None:
        with contextlib.suppress(OSError):  # The listener reports a death.
            pipe.send(message)

    def _next_idle(self) -> Connection:
        idle = self._idle.get()
        if isinstance(idle, CacheError):
            raise idle
        return idle

    def _listen(self) -> None:
        pipes = list(self._workers)
        while pipes:
            for pipe in cast(list[Connection], wait(pipes)):
                try:
                    self._counts[pipe], failures, state = pipe.recv()
                except (EOFError, OSError):
                    pipes.remove(pipe)
                    failures = []
                    state = (
                        f"Worker process {self._workers[pipe].pid} was killed, perhaps for lack of"
                        " memory. What was fetched is kept: run the command again for the rest."
                    )
                for failure in failures:
                    self._on_failure(failure)
                if state:
                    self._idle.put(pipe if state is True else CacheError(state))

    def close(self) -> None:
        for worker in self._workers.values():
            worker.terminate()
        deadline = time.monotonic() + 10.0
        for worker in self._workers.values():
            worker.join(max(0.0, deadline - time.monotonic()))
            worker.kill()
        self._listener.join(1.0)


class _Reporter:
    """A worker's side of its pipe. `state` is True when idle, False when busy, or an error."""

    def __init__(self, pipe: Connection) -> None:
        self.failures: collections.deque[Failure] = collections.deque()
        self.counts: Callable[[], Counts] = Counts
        self._pipe = pipe
        self._lock = threading.Lock()

    def send(self, state: bool | str) -> None:
        with self._lock:
            failures = [self.failures.popleft() for _ in range(len(self.failures))]
            self._pipe.send((self.counts(), failures, state))

    def keep_sending(self, ended: threading.Event) -> None:
        try:
            while not ended.wait(_REPORT_EVERY):
                self.send(False)
        except OSError:  # The parent was killed.
            os.kill(os.getpid(), signal.SIGTERM)


def _work(
    pipe: Connection, others: list[Connection], cache: SyncCache, check: Check | None
) -> None:
    for other in others:
        other.close()
    reporter, ended = _Reporter(pipe), threading.Event()
    with contextlib.suppress(_signals.Stopped, EOFError, OSError), cache:
        try:
            _leave_signals_to_parent()
            with contextlib.closing(_InProcess(cache, check, reporter.failures.append)) as fetcher:
                reporter.counts = fetcher.counts
                threading.Thread(target=reporter.keep_sending, args=[ended], daemon=True).start()
                while True:
                    reporter.send(True)
                    fetcher.handle(pipe.recv())
        except (CacheError, OSError) as error:
            reporter.send(_output.explain(error))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ended.set()


def _leave_signals_to_parent() -> None:
    """It ends us with SIGTERM. If the whole group got one, a second must not cut the closing."""

    def stop(number: int, _frame: Any) -> None:
        signal.signal(number, signal.SIG_IGN)
        raise _signals.Stopped(number)

    for number in _signals.ENDING:
        signal.signal(number, stop if number == signal.SIGTERM else lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _signals.ENDING)
