"""One of a cache's tiers as a queue sees it: its budget, its use, and having it make room.

A queue is no member of the cache, so it neither fixes the budgets nor keeps the shared tier alive.
It attaches only to evict. It records its loan before it reads the tier's header, and a writer marks
that header busy before it reads the loans, so at least one of the two sees the other.
"""

from __future__ import annotations

import contextlib
import time

from aiocache._process.files import File
from aiocache.errors import CacheError
from aiocache.stores.folder import Folder
from aiocache.stores.ipc import control_block
from aiocache.stores.janitor import PERIOD
from aiocache.stores.log import audit, media
from aiocache.stores.log.index import PAGE, Header, Index, IndexDamaged
from aiocache.stores.log.media import FolderMedium, Medium, SharedMedium
from aiocache.stores.log.policy import left_by_queues
from aiocache.stores.queues import Loans
from aiocache.stores.session import TierConfig
from aiocache.stores.tiers import Tiers


class Lender:
    def __init__(self, folder: Folder, *, durable: bool) -> None:
        self._folder = folder
        self._durable = durable
        self._name = name = folder.machine_name()
        self._medium: Medium = (
            FolderMedium(folder.path, folder.restore) if durable else SharedMedium(name)
        )
        self.loans = Loans(folder.path, name, durable=durable)

    def budget(self) -> int:
        """The one that open handles go by, else the stored one, else 0."""
        words = control_block.visit(self._name)
        word = control_block.DISK_BUDGET if self._durable else control_block.SHARED_BUDGET
        if words is not None and (budget := words[word]):
            return budget
        with contextlib.suppress(OSError, CacheError):
            return int((self._folder.read() or {}).get("disk" if self._durable else "shared", 0))
        return 0

    def lent(self) -> int:
        """The total of the loans. The cache hears of it too."""
        return self.loans.count(control_block.visit(self._name))

    def used(self) -> int:
        return self._used_by(self._look()[0])

    def _used_by(self, header: Header | None) -> int:
        if header is not None:
            return audit.used_bytes(header)
        # The disk's segments outlast their index. A list of /dev/shm would be slow.
        with contextlib.suppress(OSError):
            if self._durable:
                return sum(size for size, _ in audit.measure(self._medium).values())
        return 0

    def _look(self) -> tuple[Header | None, bool]:
        """The tier's header, with what a writer has announced; and whether one is at work."""
        try:
            index = Index(File(self._medium.open(media.INDEX)))
            for _ in range(3):  # A writer may be saving the header.
                with contextlib.suppress(IndexDamaged):
                    header, busy = index.load()
                    header.main += index.announced() if busy else 0
                    return header, busy
        except OSError:
            return None, False
        return None, True

    def could_make_room(self, budget: int, lent: int) -> bool:
        """Whether evicting everything would do. The index never shrinks."""
        header = self._look()[0]
        return header is None or (header.buckets + 2) * PAGE <= left_by_queues(budget, lent)

    def make_room(self, budget: int, lent: int) -> bool:
        """Evict until the cache fits beside the loans. False if views or a stopped process keep it
        from that."""
        header, busy = self._look()
        if not busy and self._used_by(header) <= left_by_queues(budget, lent):
            return True
        with contextlib.suppress(OSError, CacheError):
            tiers = Tiers(TierConfig.for_maintenance(self._folder.directory), quiet=True)
            try:
                self._evict(tiers, budget)
            finally:
                tiers.close(hurry=True)
        return self._excess(budget) <= 0

    def _excess(self, budget: int) -> int:
        return self.used() - left_by_queues(budget, self.lent())

    def _evict(self, tiers: Tiers, budget: int) -> None:
        log = tiers.session.disk if self._durable else tiers.session.shared
        if log is None:
            return
        log.budget = lambda: budget  # The control block has none if no handle has the tier on.
        before, waited = self._excess(budget), False
        while True:
            # If it only takes a writer to finish, a stopped one is not worth the usual wait.
            timeout = PERIOD if before <= 0 else None
            done = tiers.mover.in_tier(
                log, lambda _, room: room.shrink(), urgent=True, timeout=timeout
            )
            if (excess := self._excess(budget)) <= 0:
                return
            if excess >= before:
                if waited or done is None:
                    return
                time.sleep(2 * PERIOD)  # Idle readers have been asked to let go of their mappings.
                waited = True
            before = excess
