"""Why one request took as long as it did. No I/O."""

from __future__ import annotations

from typing import NamedTuple

#: The causes of waiting, as people read them. The first five are what settings can change.
CAUSES = {
    "latency": "latency",
    "bandwidth": "bandwidth",
    "throttling": "throttling",
    "cache": "a cache too small",
    "lookahead": "too little look-ahead",
    "errors": "failed attempts",
    "disk": "local reads",
    "other": "other work",
}


class Life(NamedTuple):
    """A request's stages, and what went on around it. All in seconds."""

    #: From when it was first asked for, by a hint or a read, until its first attempt.
    queued: float
    first_byte: float
    body: float
    lost_to_errors: float
    lost_to_throttling: float
    #: How long its process had been at work when it was asked for.
    notice: float
    #: How long its host had stood idle before the requests that it is among.
    idle: float
    #: Whether a limit on requests was in force: the host's own, or `rate=`.
    held_back: bool


class Shares(NamedTuple):
    latency: float
    bandwidth: float
    throttling: float
    lookahead: float
    errors: float


def shares(life: Life) -> Shares:
    """The parts of a wait for this request. They add up to 1.

    Asking sooner would have hidden the round trip only if there was a sooner, and no queue to wait
    in; and the body only as far as the link was idle. A queue is the fault of what drains it.
    """
    service, lost = life.first_byte + life.body, life.lost_to_errors + life.lost_to_throttling
    latency, bandwidth, lookahead = life.first_byte, life.body, 0.0
    throttling, errors = life.lost_to_throttling, life.lost_to_errors
    if life.held_back:
        throttling += life.queued
    elif life.queued > (service + lost) / 2:
        stretch = 1 + life.queued / service if service else 1
        latency, bandwidth = latency * stretch, bandwidth * stretch
    if life.queued <= service / 2 and life.notice > service:
        hidden = min(life.body, life.idle)
        latency, bandwidth, lookahead = 0.0, bandwidth - hidden, latency + hidden
    parts = latency, bandwidth, throttling, lookahead, errors
    total = sum(parts)
    return Shares(*(part / total for part in parts)) if total > 0 else Shares(1, 0, 0, 0, 0)
