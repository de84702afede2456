"""The supervisor's children. It signals only those, and only while it has not yet reaped them."""

import contextlib
import ctypes
import faulthandler
import itertools
import os
import signal
import time

from tests.chaos.board import LANES, SUPERVISOR, WORKERS
from tests.chaos.worker import Worker
from tests.stores.helpers import Child

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def fork(board, work):
    """A child that dies with the supervisor, and whose stderr counts as a finding."""

    def run():
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(os.open(board.stderr_path, os.O_WRONLY | os.O_APPEND), 2)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        work()

    return Child(run).pid


class Crew:
    def __init__(self, stage):
        self._stage, self._board = stage, stage.board
        self._lives = itertools.count()
        self.pids = {}
        #: When each stopped worker is to go on.
        self.stopped = {}

    def fill(self):
        for number in set(range(WORKERS)) - set(self.pids):
            self.start(number, lambda life, n=number: Worker(self._stage, n, life).run())

    def start(self, number, work):
        life = next(self._lives)
        self.pids[number] = fork(self._board, lambda: work(life))

    def kill(self, numbers):
        numbers = list(numbers)
        for number in numbers:
            os.kill(self.pids[number], signal.SIGKILL)
        for number in numbers:
            self._ended(number, os.waitpid(self.pids[number], 0)[1], -signal.SIGKILL)

    def stop(self, number, seconds):
        os.kill(self.pids[number], signal.SIGSTOP)
        self.stopped[number] = time.monotonic() + seconds
        self._board.count(SUPERVISOR, "stops")

    def tend(self):
        """Resume those whose time has come, and notice those that have ended by themselves."""
        for number, until in list(self.stopped.items()):
            if time.monotonic() >= until:
                os.kill(self.pids[number], signal.SIGCONT)
                del self.stopped[number]
        for number, pid in list(self.pids.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._ended(number, status, 0 if self._board.closing else None)

    def _ended(self, number, status, expected):
        pid, code = self.pids.pop(number), os.waitstatus_to_exitcode(status)
        self.stopped.pop(number, None)
        for row in range(number * LANES, (number + 1) * LANES):
            self._board.began[row] = 0
        if code != expected and not (code == 0 and self._board.closing):
            self._board.report("crash", f"worker {pid} ended with {code}")

    @contextlib.contextmanager
    def frozen(self):
        running = [pid for number, pid in self.pids.items() if number not in self.stopped]
        for pid in running:
            os.kill(pid, signal.SIGSTOP)
        for pid in running:
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        try:
            yield
        finally:
            for pid in running:
                os.kill(pid, signal.SIGCONT)

    def show_stacks(self, number):
        for each in (signal.SIGUSR1, signal.SIGUSR2):
            os.kill(self.pids[number], each)
            time.sleep(0.5)
