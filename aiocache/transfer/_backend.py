"""What the client needs of a back end, and the address by which a process finds a queue."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from aiocache.errors import CacheError
from aiocache.transfer._codec.decode import Reader
from aiocache.transfer._codec.encode import Column
from aiocache.transfer._codec.layout import Run
from aiocache.transfer._ledger.terms import Custom, Settings, Target

LOCAL, RAY = "local", "ray"


class QueueFullError(CacheError, TimeoutError):
    """`put` found no room in time. None of its rows were added."""

    __module__ = "aiocache.transfer"


class Address(NamedTuple):
    backend: str
    name: str
    #: Whether the user chose the name. Only then do rows outlast the processes.
    named: bool
    directory: str


class Put(NamedTuple):
    rows: Target
    length: int
    custom: Custom | None
    columns: list[Column]


class Backend(Protocol):
    """One process's membership of a queue. Threads share it.

    A *version* stands for a state of the ledger. A waiter waits for the next.
    """

    settings: Settings
    #: Names this member in leases.
    owner: int
    #: The address at which the queue's other members can reach this one.
    host: str

    def call(self, command: str, *arguments: Any) -> tuple[Any, int]:
        """The result of a `Ledger` method, and the version after it."""

    def store(self, put: Put) -> tuple[Any, int]:
        """The result of `Ledger.put`, or None if there is no room now, and the version."""

    def locate(self, command: str, *arguments: Any) -> tuple[Mapping[str, list[Run]], Reader]:
        """The result of a `Ledger` method that finds runs, and a way to read them."""

    def wait(self, version: int, seconds: float) -> None: ...

    async def async_wait(self, version: int, seconds: float) -> None: ...

    def close(self) -> None: ...


def closed() -> CacheError:
    return CacheError("This queue's client has been closed. Call init() and get_client() again.")


def ended() -> CacheError:
    return CacheError(
        "That queue has ended: it had no name, and its last process has left. Keep one process in"
        " it until the others have joined, or give it a name, as in init(name=...)."
    )
