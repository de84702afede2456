"""Signals end a command by an exception, so that it closes what it has open."""

from __future__ import annotations

import signal

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.status = 128 + number


def stop_on_signals() -> None:
    for number in ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:  # As `nohup` and `&` leave them.
            signal.signal(number, stop)


def stop(number: int, _frame: object) -> None:
    """A second signal kills at once. The cache survives that too."""
    for each in ENDING:
        if signal.getsignal(each) is stop:
            signal.signal(each, signal.SIG_DFL)
    raise Stopped(number)
