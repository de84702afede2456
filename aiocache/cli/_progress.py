"""A bar on a terminal, and a plain line now and then in a log. Both go to stderr."""

from __future__ import annotations

import contextlib
import datetime
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from aiocache._sizes import format_size
from aiocache.cli import _output

_REDRAW = 0.2
#: Rates are taken over about this many seconds, so a rerun's quick start is soon forgotten.
_WINDOW = 15.0


class Counts(NamedTuple):
    downloaded: int = 0
    downloaded_bytes: int = 0
    already_cached: int = 0
    failed: int = 0
    not_kept: int = 0
    #: Bytes that have come of objects that are not whole yet.
    arriving: int = 0

    @property
    def done(self) -> int:
        return self.downloaded + self.already_cached + self.failed


class Meter:
    """Words for how far a run has come. It takes the time as a value."""

    def __init__(self, began: float) -> None:
        self._history = [(began, Counts())]

    def describe(self, now: float, counts: Counts, total: int | None) -> str:
        history = self._history
        while len(history) > 1 and history[1][0] < now - _WINDOW:
            del history[0]
        then, old = history[0]
        if counts.done > history[-1][1].done or counts.arriving:
            history.append((now, counts))
        seconds = max(now - then, 1e-9)
        rate = max(0, counts.done - old.done) / seconds  # What a lost node had done is undone.
        size = counts.downloaded_bytes + counts.arriving
        flow = max(0, size - old.downloaded_bytes - old.arriving) / seconds
        parts = [
            f"{counts.done:,}" if total is None else f"{counts.done:,}/{total:,}",
            f"{rate:,.{0 if rate >= 10 else 2}f}/s",
            f"{format_size(size)} at {format_size(flow)}/s",
        ]
        if total is not None and rate:
            left = min(round(max(0, total - counts.done) / rate), 10**9)
            parts.append(f"ETA {datetime.timedelta(seconds=left)}")
        return ", ".join(parts + [f"{counts.failed:,} failed"] * bool(counts.failed))


Look = Callable[[], tuple[Counts, int | None]]


@contextlib.contextmanager
def showing(look: Look, log_interval: float) -> Iterator[None]:
    """`look` gives the counts so far, and the total if it is known."""
    ended, meter = threading.Event(), Meter(time.monotonic())
    on_terminal = sys.stderr is not None and sys.stderr.isatty()

    def show() -> None:
        with contextlib.suppress(OSError):
            _draw(look, meter, ended) if on_terminal else _log(look, meter, ended, log_interval)

    thread = threading.Thread(target=show, name="aiocache-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(1.0)  # Ctrl-S, or a full pipe, can hold it for ever.


def _log(look: Look, meter: Meter, ended: threading.Event, interval: float) -> None:
    while not ended.wait(interval):
        _output.remark(meter.describe(time.monotonic(), *look()))


def _draw(look: Look, meter: Meter, ended: threading.Event) -> None:
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # Its own is a semaphore in /dev/shm.
    with tqdm(bar_format="{desc}", dynamic_ncols=True, leave=False, file=sys.stderr) as bar:
        _output.above_bar = lambda text: bar.write(text, file=sys.stderr)
        try:
            while not ended.wait(_REDRAW):
                counts, total = look()
                bar.n, bar.total = counts.done, total and max(total, counts.done)
                bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}" if total else "{desc}"
                bar.set_description_str(meter.describe(time.monotonic(), counts, total))
        finally:
            _output.above_bar = None
