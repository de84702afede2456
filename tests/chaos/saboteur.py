"""Damage to the cache's folder while it is in use."""

import contextlib
import fcntl
import os
import random
import shutil

from aiocache.stores.queues import QUEUES
from tests.chaos.board import SUPERVISOR
from tests.stores.helpers import flip
from tests.support import own_folder

FILES = {"*.seg": 70, "*.bin": 20, "index": 5, "table": 4, "cache.json": 1}
HARMS = {"flipped": 6, "cut": 2, "deleted": 2}
COUNTS = [*(f"files {harm}" for harm in HARMS), "folders removed"]


class Saboteur:
    def __init__(self, stage):
        self._stage = stage
        self._folder = own_folder(stage.directory)
        self._chance = random.Random(f"saboteur {stage.seed}")

    def strike(self):
        [pattern] = self._chance.choices(list(FILES), FILES.values())
        [harm] = self._chance.choices(list(HARMS), HARMS.values())
        # The file may be gone or empty by now, or the truce may hold.
        with contextlib.suppress(OSError, IndexError, ValueError):
            path = self._chance.choice(sorted(self._folder.glob(pattern)))
            if path.with_suffix(".bin").exists():
                self._stage.board.note_strike()
            with self._unexposed() if pattern == "*.bin" else contextlib.nullcontext():
                self._harm(path, harm)
            self._stage.board.count(SUPERVISOR, f"files {harm}")

    def _harm(self, path, harm):
        if harm == "deleted":
            return path.unlink()
        size = path.stat().st_size
        # Half of the harm goes to the first header, which random offsets would seldom find.
        offset = self._chance.randrange(self._chance.choice((size, min(size, 192))))
        return flip(path, offset) if harm == "flipped" else os.truncate(path, offset)

    def remove_the_folder(self):
        with contextlib.suppress(BlockingIOError), self._unexposed():
            if self._stage.queue_directory == self._stage.directory:
                self._remove_all_but_the_queue()
            else:
                shutil.rmtree(self._stage.directory, ignore_errors=True)
            self._stage.board.count(SUPERVISOR, "folders removed")

    def _remove_all_but_the_queue(self):
        for path in self._folder.glob("*"):
            if not path.is_dir():
                path.unlink(missing_ok=True)
            elif path.name != QUEUES:
                shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _unexposed(self):
        """A `path`, or the view of a large object, is the cache's own file and is checked only
        when it is handed out. The docs say not to edit it, so workers hold a truce meanwhile."""
        with open(self._stage.truce) as truce:
            fcntl.flock(truce, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
