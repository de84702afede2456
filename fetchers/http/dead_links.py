"""Links and hosts that have failed in this job, for readers that can do without a sample.

Such a reader is told of the failure at once. When another try is due it is made in the background,
and a reply clears the failure for the next read.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import contextvars
import enum
import functools
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, NamedTuple

from aiocache.errors import FetchError, NotFoundError
from aiocache.fetchers import urls
from aiocache.fetchers.http.health import NETWORK, Health

#: A dataset cannot do without a host that has this share of its links, even one that never answers.
MOST_LINKS = 0.5
#: Seconds until the next try: at first, their growth with each, and at most.
_FIRST_REST, _GROWTH, _LONGEST_REST = 30, 4, 3600
#: Seconds between a process's tries, and how many requests it keeps in the background.
_TRY_GAP, _MOST_AT_ONCE = 0.05, 128


class HostShares:
    """How a dataset's links are spread over hosts, judged by `some` of them."""

    def __init__(self, some: Sequence[str], name_of: Callable[[str], str]) -> None:
        self._some, self._name_of = some, name_of

    @functools.cached_property
    def _counts(self) -> collections.Counter[str]:
        return collections.Counter(map(self._name_of, self._some))

    def __len__(self) -> int:
        return len(self._some)

    def of(self, host: str) -> float:
        return self._counts[host] / len(self._some)


#: Set by a reader that can do without what it is reading.
optional: contextvars.ContextVar[HostShares | None] = contextvars.ContextVar(
    "optional", default=None
)


@contextlib.contextmanager
def reading_for(shares: HostShares | None) -> Iterator[None]:
    token = optional.set(shares)
    try:
        yield
    finally:
        optional.reset(token)


class Cause(enum.IntEnum):
    """A cause of 100 or more is a status."""

    BROKEN = 1
    UNREACHABLE = 2
    SILENT = 3
    #: No failure: the host answers, but too late to be told from a silent one.
    SLOW = 4


_SAID = {
    Cause.BROKEN: "The transfer failed",
    Cause.UNREACHABLE: "The host could not be reached",
    Cause.SILENT: "The host was silent",
}


class Failure(NamedTuple):
    name: bytes
    due: int
    cause: int
    tries: int

    def error(self, url: str) -> FetchError:
        status = self.cause if self.cause >= 100 else None
        said = f"The server answered {status}" if status else _SAID[Cause(self.cause)]
        error = (NotFoundError if status in (404, 410) else FetchError)(
            f"{said} earlier in this job, so no request was sent this time. Check the URL",
            url=urls.redact(url),
            status=status,
            attempts=0,
        )
        error.is_hasty = self.name != link(url)
        return error


def link(url: str) -> bytes:
    return b"\0" + url.encode(errors="surrogatepass")


class DeadLinks:
    def __init__(self, health: Health) -> None:
        self._health, self._board = health, health.board
        #: The shares of the list that the current task reads for, if all its readers are optional.
        self.shares: Callable[[], HostShares | None] = lambda: None
        self._background: dict[bytes, asyncio.Task[Any]] = {}
        self._next_try = 0.0

    def has_any(self) -> bool:
        return bool(self._health.read(NETWORK).has_failures)

    def failure_of(self, url: str, host: str, shares: HostShares) -> Failure | None:
        if shares.of(host) >= MOST_LINKS:
            return self.find(link(url))
        return self.find(host.encode(), link(url))

    def find(self, *names: bytes) -> Failure | None:
        if self.has_any():
            for name in names:
                if (found := self._board.failure(name)) and found[0]:
                    return Failure(name, *found)
        return None

    def remember(self, name: bytes, cause: int, rest: float = 0.0) -> None:
        if self.find(name) is None:
            self._health.write(NETWORK).has_failures = 1
            self._board.remember(name, int(time.monotonic() + max(rest, _FIRST_REST)), cause, 1)

    def forget(self, name: bytes) -> None:
        if self.find(name):
            self._board.remember(name, 0, 0, 0)

    def note_slow(self, name: bytes) -> None:
        self._board.remember(name, 0, Cause.SLOW, 0)

    def is_slow(self, name: bytes) -> bool:
        return self._board.failure(name) == (0, Cause.SLOW, 0)

    def is_due(self, failure: Failure) -> bool:
        return time.monotonic() >= max(failure.due, self._next_try) and self._has_room(failure.name)

    def try_again(self, failure: Failure, attempt: Coroutine[Any, Any, Any]) -> None:
        now, (name, _, cause, tries) = time.monotonic(), failure
        rest = min(_LONGEST_REST, _FIRST_REST * _GROWTH**tries)
        self._board.remember(name, int(now + rest), cause, min(tries + 1, 100))
        self._next_try = now + _TRY_GAP
        self.keep(name, asyncio.create_task(attempt))

    def _has_room(self, name: bytes) -> bool:
        return name not in self._background and len(self._background) < _MOST_AT_ONCE

    def keep(self, name: bytes, task: asyncio.Task[Any]) -> None:
        """Let a request that nobody waits for go on, if there is room for it."""
        if self._has_room(name):
            self._background[name] = task
            task.add_done_callback(lambda _: self._background.pop(name))
        else:
            task.cancel()

    def __len__(self) -> int:
        return len(self._background)

    async def close(self) -> None:
        if tasks := list(self._background.values()):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
