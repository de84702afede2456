"""What the processes of a campaign tell each other. It takes no lock, so a kill leaves it sound:
each word has one writer, and each finding is one appended line.

For a thing that changes, `issued` is raised before a new version exists, and `floor` after the call
that removes the older ones has returned. A read that begins at floor F must give F or later.
"""

import collections
import json
import mmap
import os
import time

from tests.chaos import world

WORKERS = 8
#: Threads or tasks in one worker.
LANES = 3
#: Rows of counters: one per lane, then these.
ORIGIN, SUPERVISOR = WORKERS * LANES, WORKERS * LANES + 1
_NAMES = 128
#: What has happened to a row of the queue.
ACCEPTED, READ, CLEARED = range(3)
_ROWS = 1 << 24
#: Nanoseconds, several times what the campaign's retries take.
_OUTAGE = 1_200_000_000


def _words(count):
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")


class Board:
    def __init__(self, folder, names):
        self.findings_path, self.stderr_path = folder / "findings", folder / "stderr"
        self.findings_path.touch()
        self.stderr_path.touch()
        self._names = {name: number for number, name in enumerate(names)}
        self._counts = _words((SUPERVISOR + 1) * _NAMES)
        self.reads = _words(WORKERS * LANES)
        #: When each lane began its step, or 0.
        self.began = _words(WORKERS * LANES)
        self.issued, self.floor, self.cleared = (
            _words(world.CHANGING + world.VALUES) for _ in range(3)
        )
        self._flags = _words(4)
        self.rows = [mmap.mmap(-1, _ROWS) for _ in (ACCEPTED, READ, CLEARED)]
        self._rows_made = _words(WORKERS * LANES)

    def count(self, row, name):
        self._counts[row * _NAMES + self._names[name]] += 1

    def totals(self):
        sums = {name: sum(self._counts[number::_NAMES]) for name, number in self._names.items()}
        return collections.Counter(sums)

    def least(self, thing):
        return (
            0 if thing.number is None else max(self.floor[thing.number], self.cleared[thing.number])
        )

    def newest(self, thing):
        return 0 if thing.number is None else self.issued[thing.number]

    def new_row(self, lane):
        self._rows_made[lane] += 1
        return self._rows_made[lane] * WORKERS * LANES + lane

    def begin(self, row):
        self.began[row] = time.monotonic_ns()

    def busy_for(self, worker):
        """Seconds that the worker's oldest step has taken so far."""
        began = [each for each in self.began[worker * LANES :][:LANES] if each]
        return (time.monotonic_ns() - min(began)) / 1e9 if began else 0.0

    @property
    def token(self):
        return self._flags[0]

    def expire_token(self):
        self._flags[0] += 1

    @property
    def closing(self):
        return self._flags[1]

    @closing.setter
    def closing(self, value):
        self._flags[1] = value

    @property
    def strikes(self):
        """How often the saboteur has set about a large object's files."""
        return self._flags[2]

    def note_strike(self):
        self._flags[2] += 1

    @property
    def outage(self):
        """The number of the outage that is going on, or 0."""
        began = self._flags[3]
        return began * (time.monotonic_ns() - began < _OUTAGE)

    def begin_outage(self):
        """Unless the last is too recent: its waiters must get their turn."""
        if time.monotonic_ns() - self._flags[3] > 4 * _OUTAGE:
            self._flags[3] = time.monotonic_ns()

    def report(self, kind, detail):
        with open(self.findings_path, "ab", buffering=0) as file:
            file.write(json.dumps([kind, f"process {os.getpid()}: {detail}"]).encode() + b"\n")

    def has_findings(self):
        return bool(self.findings_path.stat().st_size or self.stderr_path.stat().st_size)

    def findings(self):
        lines = self.findings_path.read_text().splitlines()
        found = [json.loads(line) for line in lines if line.endswith("]")]
        said = self.stderr_path.read_text(errors="replace")
        return found + [["output on stderr", said]] * bool(said)
