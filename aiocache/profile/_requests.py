"""One request, put together from its events. No I/O."""

from __future__ import annotations

import dataclasses
from typing import Any

from aiocache.fetchers import urls


@dataclasses.dataclass(slots=True)
class Request:
    id: int
    handle: int
    cache: int
    key: int
    url: str
    is_range: int
    began: float
    sent: float | None = None
    replied: float | None = None
    size: int = 0
    retries: int = 0
    throttled: int = 0
    #: Seconds of failed attempts and the pauses after them: to errors, and to throttling.
    lost: list[float] = dataclasses.field(default_factory=lambda: [0.0, 0.0])
    #: Since when time is being lost, and whether to throttling.
    losing_since: float | None = None
    was_throttled: bool = False

    def send(self, time: float) -> None:
        """A redirect is sent too, and is part of the latency."""
        if self.replied is None and (self.sent is None or self.losing_since is not None):
            self.sent = time
        self._settle(time)

    def fail(self, time: float, *, throttled: bool) -> None:
        if self.losing_since is None:
            unanswered = self.replied is None and self.sent is not None
            self.losing_since = self.sent if unanswered else time
        self.was_throttled |= throttled
        self.throttled += throttled

    def _settle(self, time: float) -> None:
        if self.losing_since is not None:
            self.lost[self.was_throttled] += time - self.losing_since
        self.losing_since, self.was_throttled = None, False

    def reply(self, time: float) -> None:
        if self.sent is None:  # Files and commands have no gate to wait at.
            self.sent = self.began
        self.replied = time
        self._settle(time)

    def row(self, process: int, ended: float, outcome: str) -> tuple[Any, ...]:
        if outcome == "failed" and self.replied is None:  # A last attempt is followed by no retry.
            self.sent = self.began if self.sent is None else self.sent
            self.fail(ended, throttled=False)
        if self.losing_since is not None and self.replied is None:
            self.sent = None
        self._settle(ended)
        return (
            self.id, process, self.handle, self.cache, self.key, host_of(self.url), self.url,
            self.is_range, self.began, self.sent, self.replied, ended, self.size, self.retries,
            self.throttled, *self.lost, outcome,
        )  # fmt: skip


def host_of(url: str) -> str:
    if url.startswith(urls.PIPE):
        return urls.PIPE
    return urls.split(url)[0].replace("***@", "") or "local files"
