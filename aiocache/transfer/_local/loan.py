"""A queue's loan from one of the folder's budgets. See `aiocache.stores.queues`.

Two words of the queue's control block save looking at the file. `asked` is never less than it, so
the next call repays what a killed member asked for. `granted` is the part that the cache has left
free. Both change under the queue's lock; evicting, which may be slow, happens outside it.

Queues take no lock against each other. Each records its loan and then counts them all, so of two
that ask for the same room at least one sees the other, and withdraws.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from aiocache._sizes import MIB
from aiocache.stores import budgets
from aiocache.stores.folder import Folder
from aiocache.stores.lender import Lender
from aiocache.stores.log import policy
from aiocache.stores.log.media import SHM_FOLDER, Medium

#: The words that a loan takes.
WORDS = 3
_ASKED, _GRANTED, _DEFAULT = range(WORDS)
_LARGEST_STEP = 8 * MIB
#: Seconds for which puts spill without asking again for shared memory that was refused.
_RETRY_AFTER = 0.02


class Request(NamedTuple):
    """What must be asked of the cache before a recorded loan may be used."""

    #: The bytes that the queue cannot do without, its loan, and all queues' loans.
    need: int
    size: int
    lent: int


class Loan:
    """`used` is always the bytes of the queue's blocks in this tier."""

    def __init__(
        self, folder: Folder, medium: Medium, words: memoryview, register: Callable[[], None]
    ) -> None:
        """`register` makes the queue's folder, by which others find its loans, if that has gone."""
        self._register = register
        self._lender = Lender(folder, durable=medium.durable)
        self._medium = medium
        self._words = words
        self.budget = self._step = 0
        #: A need that has been refused, and until when that answer stands.
        self._refused = 0, 0.0

    def open(self, used: int) -> None:
        """For the first member, who may find what a killed one left."""
        self._lender.loans.sweep()
        self._words[_GRANTED] = used
        self.settle(used)
        self._choose_default()

    def _choose_default(self) -> None:
        held = self._lender.lent() + self._lender.used()
        if self._medium.durable:
            self._words[_DEFAULT] = budgets.default_disk(self._medium.path(""), held)
        else:
            self._words[_DEFAULT] = budgets.default_shared(held)

    def refresh(self) -> None:
        self.budget = self._lender.budget() or self._default()
        self._step = min(_LARGEST_STEP, self.budget // 32)

    def _default(self) -> int:
        # A cache that holds more has since been open with a larger default of its own.
        if self._medium.durable and self._lender.used() > self._words[_DEFAULT]:
            self._choose_default()
        return self._words[_DEFAULT]

    def limit(self) -> int:
        return policy.lendable(self.budget)

    def room(self, used: int) -> int:
        """Bytes that the queue may take without asking."""
        return min(self._words[_GRANTED] - used, self._free_space())

    def _free_space(self) -> int:
        if self._medium.durable:
            return budgets.free_space(self._medium.path("")) or self.budget
        # A full /dev/shm would kill a DataLoader's workers with SIGBUS.
        spared = min(budgets.shared_memory_size() // 4, self.budget)
        return (budgets.free_space(SHM_FOLDER) or self.budget + spared) - spared

    def ask(self, used: int, size: int) -> Request | None:
        """Raise the loan to cover `size` more bytes, and a step beyond if there is that much."""
        need = used + size
        if need >= self._refused[0] and time.monotonic() < self._refused[1]:
            return None
        self.refresh()
        if (others := self._others(need)) is not None and self._would_fit(size, others + need):
            wanted = min(need + self._step, self.limit() - others)
            if (lent := self._record(wanted)) <= self.limit():
                return Request(need, wanted, lent)
            self._record(used)
        elif not self._medium.durable:
            self._refused = need, time.monotonic() + _RETRY_AFTER
        return None

    def _others(self, need: int) -> int | None:
        """The other queues' loans, if they leave enough."""
        if need > self.limit():
            return None
        loans = self._lender.loans
        own = loans.of(self._medium)
        if (others := loans.count(None) - own) + need > self.limit():
            loans.sweep()
            others = loans.count(None) - own
        return max(0, others) if others + need <= self.limit() else None

    def _would_fit(self, size: int, lent: int) -> bool:
        """Whether the cache can evict enough, and the medium itself has the room once it has."""
        if not self._lender.could_make_room(self.budget, lent):
            return False
        short = size - self._free_space()
        return short <= 0 or short <= self._lender.used() + lent - self.budget

    def make_room(self, request: Request) -> bool:
        """Have the cache evict. Without the lock."""
        began = time.monotonic()
        if self._lender.make_room(self.budget, request.lent):
            return True
        now = time.monotonic()  # Asking in vain is slow, and must not take most of the time.
        self._refused = request.need, now + 4 * (now - began)
        return False

    def grant(self, request: Request) -> None:
        words = self._words
        words[_GRANTED] = max(words[_GRANTED], min(words[_ASKED], request.size))

    def is_excessive(self, used: int) -> bool:
        return self._words[_ASKED] > used + 2 * self._step

    def settle(self, used: int) -> None:
        """Make the loan just what is used. A full disk must not keep anyone from clearing rows."""
        with contextlib.suppress(OSError):
            self._record(used)

    def repay(self, used: int) -> None:
        if self.is_excessive(used):
            self._record(used + self._step)

    def take(self, size: int) -> None:
        """Make the loan `size`, whatever the budget: the rows have nowhere else to go."""
        self.refresh()
        with contextlib.suppress(OSError):
            self._lender.make_room(self.budget, self._record(size))

    def announce(self) -> None:
        """Tell the cache that the loan has gone with the queue's files."""
        self._lender.lent()

    def _record(self, size: int) -> int:
        """Returns all queues' loans."""
        words = self._words
        words[_GRANTED], words[_ASKED] = min(words[_GRANTED], size), max(words[_ASKED], size)
        self._register()
        self._lender.loans.record(self._medium, size)
        lent = self._lender.lent()
        words[_ASKED] = size
        return lent
