"""What the driver and the agents tell each other. A node is its position in `ClusterInfo`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiocache.cluster._placement import Identity
from aiocache.stores.upkeep import Capacity

#: A URL, and the SHA-256 that its object must have if one is given.
Item = tuple[str, str | None]
Failure = tuple[str, str | None, Exception]


class NodeInfo(NamedTuple):
    identity: Identity
    room: Capacity
    is_empty: bool


class ClusterInfo(NamedTuple):
    agents: list[Any]
    names: list[str]
    labels: list[str]
    budgets: list[int]
    #: Those whose caches held nothing at the start.
    empty: frozenset[int]
    replicate: bool
    tar: bool


@dataclass
class Totals:
    downloaded: int = 0
    downloaded_bytes: int = 0
    already_cached: int = 0
    failed: int = 0
    not_kept: int = 0
    #: From one node to another. An object counts once for each node that it went to.
    copied: int = 0
    copied_bytes: int = 0

    def add(self, other: Totals) -> None:
        for name, count in vars(other).items():
            setattr(self, name, getattr(self, name) + count)


@dataclass
class BatchResult:
    """Of one batch."""

    totals: Totals = field(default_factory=Totals)
    failures: list[Failure] = field(default_factory=list)
    #: Those that did not fail.
    done: list[Item] = field(default_factory=list)
    #: The sum of their sizes.
    size: int = 0
    unreachable: set[int] = field(default_factory=set)


class Heartbeat(NamedTuple):
    #: Bytes that have come from the origin for batches that have not ended.
    arriving: int
    warnings: list[str]
