"""What the client asks the ledger, and what it answers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocache.errors import EvictedError
from aiocache.transfer._ledger.partition import Numbers

#: Rows by partition, in stretches that keep a batch's order.
Rows = list[tuple[str, list[int]]]
#: For each row, its custom keys and values, both as JSON.
Custom = list[dict[str, str]]


class StorageKeyNotFoundError(EvictedError, KeyError):
    """A row has been cleared since its metadata was made."""

    __module__ = "aiocache.transfer"
    __str__ = EvictedError.__str__


class Keys(NamedTuple):
    partition: str
    keys: list[str]


class Hold(NamedTuple):
    """Keeps pieces for a checkpoint that is being saved or loaded, while its member lives."""

    number: int
    owner: int


#: Where a put goes: to rows, to new rows of a partition, to keys old or new, or to no row yet.
Target = Rows | str | Keys | Hold


class Settings(NamedTuple):
    """What the creator of a queue chose."""

    #: Random, so that metadata from another queue, or an earlier one of this name, is known.
    origin: int
    sampler: list[Any]
    polling_mode: bool


class Claim(NamedTuple):
    """What one fetch took, and so what giving it back undoes."""

    partition: str
    task: str
    rows: list[int]
    #: The rank and the number under which the batch is remembered.
    batch_key: tuple[int, int] | None
    #: The lease's number and holder, or 0.
    lease: int
    owner: int


class Request(NamedTuple):
    partition: str
    task: str
    fields: tuple[str, ...]
    size: int
    #: Rows to a group.
    group: int = 1
    batch_key: tuple[int, int] | None = None
    #: The member that wants a lease, or 0.
    owner: int = 0
    #: How many ranks share one balanced batch of `size` rows each, or 0.
    ranks: int = 0


class Batch(NamedTuple):
    rows: list[int]
    #: Each field's layout, and each row's shape unless it is dense.
    fields: dict[str, tuple[str, list[list[int] | None] | None]]
    ready: NDArray[np.bool_]
    custom: Custom | None
    claim: Claim | None = None


class Status(NamedTuple):
    rows: Numbers
    values: NDArray[np.int8]
    #: Whether the partition holds any tensors.
    torch: bool


class Figures(NamedTuple):
    """How many rows a partition has, how many have each field, and each task has consumed."""

    rows: int
    filled: dict[str, int]
    consumed: dict[str, int]
