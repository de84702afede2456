"""`KVBatchMeta`: a batch of keys and their tags, without their data."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, SupportsIndex

from aiocache.transfer import _schema


@dataclasses.dataclass
class KVBatchMeta:
    """Small and picklable. `tags` and `extra_info` are copied."""

    __module__ = "aiocache.transfer"

    keys: list[str] = dataclasses.field(default_factory=list)
    tags: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    partition_id: str | None = None
    fields: list[str] | None = None
    extra_info: dict[str, Any] | None = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        _schema.check_length("tags", self.tags, len(self.keys))
        check_unique("key", self.keys)
        check_unique("field", self.fields or [])
        self.tags, self.extra_info = deepcopy(self.tags), deepcopy(self.extra_info)

    @property
    def size(self) -> int:
        return len(self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    def __str__(self) -> str:
        return f"KVBatchMeta(size={self.size}, fields={self.fields}, extra_info={self.extra_info})"

    def _at(self, positions: Sequence[int]) -> KVBatchMeta:
        keys, tags = [self.keys[n] for n in positions], [self.tags[n] for n in positions]
        return dataclasses.replace(self, keys=keys, tags=tags)

    def select_keys(self, keys_to_select: Iterable[str]) -> KVBatchMeta:
        positions = {key: n for n, key in enumerate(self.keys)}
        try:
            return self._at([positions[key] for key in keys_to_select])
        except KeyError as error:
            raise RuntimeError(f"Key {error} is not in this batch.") from None

    def reorder(self, indexes: Iterable[SupportsIndex]) -> None:
        order = [range(self.size)[operator.index(n)] for n in indexes]
        if sorted(order) != list(range(self.size)):
            raise ValueError(f"The order must have each of the {self.size} positions exactly once.")
        self.keys, self.tags = [self.keys[n] for n in order], [self.tags[n] for n in order]

    def chunk(self, chunks: int) -> list[KVBatchMeta]:
        """Exactly `chunks` batches, the larger ones first."""
        if chunks < 1:
            raise ValueError(f"chunks={chunks} must be at least 1.")
        each, more = divmod(self.size, chunks)
        ends = [n * each + min(n, more) for n in range(chunks + 1)]
        return [self._at(range(start, stop)) for start, stop in itertools.pairwise(ends)]

    @classmethod
    def concat(cls, data: Iterable[KVBatchMeta]) -> KVBatchMeta:
        """The keys of several batches of one partition. Empty batches are left out."""
        if not (batches := [batch for batch in data if batch]):
            return cls()
        name, fields = batches[0].partition_id, batches[0].fields
        for batch in batches:
            if batch.partition_id != name:
                raise ValueError(
                    f"The batches cannot be joined: one is of partition {name!r} and another of"
                    f" {batch.partition_id!r}."
                )
            if batch.fields is not None and set(batch.fields) != set(fields or ()):
                raise ValueError(
                    f"The batches cannot be joined: one has the fields {fields} and another"
                    f" {batch.fields}."
                )
        keys = [key for batch in batches for key in batch.keys]
        tags = [tag for batch in batches for tag in batch.tags]
        extra_info = _schema.joined_info(batch.extra_info for batch in batches)
        return cls(keys, tags, name, fields, extra_info or None)


def check_unique(what: str, names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        twice = next(a for a, b in itertools.pairwise(sorted(names)) if a == b)
        raise ValueError(f"The {what} {twice!r} is given twice.")
