"""A campaign from end to end. The supervisor has one thread and no handle on the cache, so it forks
quickly and keeps nothing alive. Faults are paced by the reads done, and so do not depend on the
machine's speed."""

import asyncio
import gc
import os
import random
import re
import signal
import time

from tests.chaos import origin, saboteur, settings, steps, worker
from tests.chaos.audit import audit
from tests.chaos.board import SUPERVISOR, WORKERS, Board
from tests.chaos.crew import Crew, fork
from tests.chaos.watch import Watch

#: Some workers live for a moment, and some long enough to finish anything.
_VICTIMS = [1, 2, 4, 8, 8, 12, 12, 16]
#: Seconds of a long stop: enough for its downloads to be taken over, not for a `put` to give up.
_LONG_STOP = 4.5
#: Of each so many kills, those during which a stranger's file fills the cramped medium.
_HOG_PERIOD, _HOGGED = 100, range(10, 25)
COUNTS = ["stops", "all killed at once", *saboteur.COUNTS, *origin.COUNTS, *worker.COUNTS]


class Stage:
    """What every process of the campaign inherits."""

    def __init__(self, folder, seed, setting, damage, queue_apart):
        self.seed, self.setting, self.damage = seed, setting, damage
        self.directory, self.hog = setting.prepare(folder)
        self.board = Board(folder, dict.fromkeys([*COUNTS, *(s.__name__ for s in steps.STEPS)]))
        self.addresses = origin.Addresses(folder)
        self.queue_directory = folder / "queue" if queue_apart else self.directory
        self.truce = folder / "truce"
        self.truce.touch()


class Campaign:
    def __init__(self, stage, options):
        self.stage, self.board, self._options = stage, stage.board, options
        self._chance = random.Random(f"campaign {stage.seed}")
        self._naps = random.Random(f"naps {stage.seed}")  # How many there are depends on timing.
        self._crew = Crew(stage)
        self._saboteur = saboteur.Saboteur(stage)
        self.watch = Watch(stage, self._crew, options.patience)
        self.kills = 0

    def run(self):
        server = origin.Origin(self.board, self.stage.addresses, self.stage.seed)
        gc.freeze()
        serving = fork(self.board, lambda: asyncio.run(server.serve()))
        try:
            if self._storm():
                self._close_in_peace()
                self._audit()
                self._end_by_force()
        finally:
            self._crew.kill(self._crew.pids)
            os.kill(serving, signal.SIGKILL)
            os.waitpid(serving, 0)
            if self.stage.hog:
                self.stage.hog.unlink(missing_ok=True)
            self._see_the_memory_freed()

    def _see_the_memory_freed(self):
        """By the reapers where there are any, and else by the next job."""
        orphans = self.watch.without_a_reaper()
        self.watch.check_leftovers("after the last kill", but=orphans)
        if orphans:
            self.board.closing = True
            self._crew.start(0, lambda life: worker.Worker(self.stage, 0, life).come_and_go())
            self._wait_for_the_crew()
            self.watch.check_leftovers("after the next job")

    def _storm(self):
        """Returns whether it reached its targets."""
        options, deadline = self._options, time.monotonic() + self._options.seconds
        while (reads := sum(self.board.reads)) < options.reads or self.kills < options.kills:
            if self._has_found_enough():
                return False
            if time.monotonic() > deadline:
                self.board.report("out of time", f"the targets took over {options.seconds:g} s")
                return False
            self._crew.fill()
            time.sleep(self._naps.uniform(0.002, 0.02))
            self._crew.tend()
            due = self.kills * options.reads < options.kills * reads
            if not self.watch.suspects_a_hang() and due and len(self._crew.pids) == WORKERS:
                self._strike()
        return True

    def _has_found_enough(self):
        if self._options.keep_going or not self.board.has_findings():
            return False
        return any(re.match(self._options.until, kind) for kind, _ in self.board.findings())

    def _strike(self):
        chance, crew, hog = self._chance, self._crew, self.stage.hog
        if chance.random() < 0.5:
            self.watch.check_budgets()
        for _ in range(self.stage.damage):
            self._saboteur.strike()
        if self.stage.damage and chance.random() < 0.02:
            self._saboteur.remove_the_folder()
        if hog and hog.exists() != (self.kills % _HOG_PERIOD in _HOGGED):
            settings.toggle(hog)
        seconds = _LONG_STOP if chance.random() < 0.01 else chance.uniform(0, 0.1)
        if (number := chance.randrange(5 * WORKERS)) < WORKERS and not crew.stopped:
            crew.stop(number, seconds)
        # The first in a weighted shuffle who is not spared.
        order = sorted(range(WORKERS), key=lambda n: chance.expovariate(_VICTIMS[n]))
        victims = [number for number in order if not self.watch.spares(number)][:1]
        # With /dev/shm full and nobody attached, each newcomer would be a machine of its own.
        if chance.random() < 0.01 and not (hog and hog.exists()):
            victims = range(WORKERS)
            self.board.count(SUPERVISOR, "all killed at once")
        crew.kill(victims)
        self.kills += len(victims)

    def _close_in_peace(self):
        """With nobody killed any more, every step and every `close` must come to an end."""
        self.board.closing = True
        if self.stage.hog:
            self.stage.hog.unlink(missing_ok=True)
        self._wait_for_the_crew()
        self.watch.check_leftovers("after the last close")
        self.watch.check_budgets()

    def _wait_for_the_crew(self, enough=bool):
        while self._crew.pids and not enough():
            time.sleep(0.02)
            self._crew.tend()
            self.watch.suspects_a_hang()

    def _audit(self):
        self._crew.start(0, lambda life: audit(self.stage, life))
        self._wait_for_the_crew()

    def _end_by_force(self):
        """Start the crew again, for `run` to kill in the midst of its work."""
        self.board.closing = False
        goal = sum(self.board.reads) + 2000
        self._crew.fill()
        self._wait_for_the_crew(lambda: sum(self.board.reads) >= goal)
