"""What the supervisor checks from outside: hangs, budgets, and what is left behind."""

import contextlib
import os
import shutil
import time
from pathlib import Path

from aiocache.stores.folder import Folder, resolve
from aiocache.stores.ipc import control_block
from aiocache.stores.ipc.locks import LockFile
from aiocache.stores.queues import NAMED
from aiocache.video._attachment import name_of
from tests.chaos.board import WORKERS
from tests.stores.helpers import margin
from tests.support import allocated, own_folder, shm_files

#: A kill would end a hang, or free what it waits for, long before it could be told from a slow
#: step. So a worker is spared once its step has taken so many seconds, and later everyone is.
_SLOW, _SUSPICIOUS = 0.75, 5.0


class Watch:
    def __init__(self, stage, crew, patience):
        self._stage, self._board, self._crew = stage, stage.board, crew
        self._patience = patience
        self.slowest = 0.0
        #: The most bytes seen in each tier.
        self.peaks = dict.fromkeys(stage.setting.budgets, 0)
        self.row_peaks = dict(self.peaks)

    def suspects_a_hang(self):
        taken, number = max((self._board.busy_for(n), n) for n in range(WORKERS))
        self.slowest = max(self.slowest, taken)
        if taken > self._patience:
            self._board.report("hang", f"a step of worker {number} has taken {taken:.0f} s")
            self._crew.show_stacks(number)
            self._crew.kill([number])
        return taken > _SUSPICIOUS

    def spares(self, number):
        return self._board.busy_for(number) > _SLOW and number not in self._crew.stopped

    def check_budgets(self):
        for tier, budget in self._stage.setting.budgets.items():
            if (taken := self._taken(tier)) > budget + margin(budget):
                with self._crew.frozen():  # Files came and went while they were being added up.
                    taken, files = self._taken(tier), self._sizes(tier)
                if taken > budget + margin(budget):
                    self._board.report("budget overrun", f"{tier}: {taken:,} of {budget:,} {files}")
            self.peaks[tier] = max(self.peaks[tier], taken)
            self.row_peaks[tier] = max(self.row_peaks[tier], allocated(self._blocks(tier)))

    def _blocks(self, tier):
        """Those of the queue, if it is in the cache's folder."""
        directory = self._stage.directory
        if tier == "shared":
            name = Folder(resolve(directory)).machine_name()
            return list(Path("/dev/shm").glob(f"aiocache-queue-{name}-*-block-*"))
        with contextlib.suppress(FileNotFoundError):
            return list(own_folder(directory).glob("queues/*/block-*"))
        return []

    def _files(self, tier):
        """Less control blocks, the ledger and the files of `path`, which the margin allows for."""
        directory = self._stage.directory
        with contextlib.suppress(FileNotFoundError):
            paths = shm_files(directory) if tier == "shared" else own_folder(directory).iterdir()
            ours = [path for path in paths if not path.name.endswith(control_block.CONTROL)]
            return ours + self._blocks(tier)
        return []

    def _taken(self, tier):
        return allocated(self._files(tier))

    def _sizes(self, tier):
        return {path.name[-12:]: allocated([path]) for path in sorted(self._files(tier))}

    def leftovers(self):
        gops = Path("/dev/shm").glob(f"aiocache-{name_of(str(self._stage.directory))}-*")
        queue = Folder(resolve(self._stage.queue_directory)).machine_name()
        queues = Path("/dev/shm").glob(f"aiocache-*{queue}-*")
        return sorted({*shm_files(self._stage.directory), *gops, *queues})

    def without_a_reaper(self):
        """The names of the groups of files whose maker was killed before it had started one."""
        names = []
        for path in self.leftovers():
            if path.name.endswith(control_block.CONTROL):
                with contextlib.suppress(FileNotFoundError), open(path) as file:
                    probe = LockFile(lambda file=file: os.dup(file.fileno()))
                    with contextlib.closing(probe):
                        if not probe.held_by_others(control_block.REAPER):
                            names.append(path.name.removesuffix(control_block.CONTROL))
        return tuple(names)

    def _stay_for_a_full_disk(self, left):
        """A named queue's rows stay in shared memory if the disk cannot take them."""
        if not all(path.name.startswith(f"aiocache-{NAMED}") for path in left):
            return False
        return shutil.disk_usage(self._stage.directory.parent).free < allocated(left)

    def check_leftovers(self, when, but=()):
        deadline = time.monotonic() + self._patience
        while left := [path for path in self.leftovers() if not path.name.startswith(but)]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        if left and self._stay_for_a_full_disk(left) and not self._board.closing:
            print("The disk is full, so the queue's rows have stayed in shared memory.")
        elif left:
            self._board.report("left in /dev/shm", f"{when}: {[path.name for path in left]}")
        for path in left:
            path.unlink(missing_ok=True)
