"""`BatchMeta`: which rows and fields a batch is made of, without their data."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from types import MappingProxyType
from typing import Any, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike

from aiocache.transfer import _schema
from aiocache.transfer._codec import encode
from aiocache.transfer._schema import SHAPES, Entry, check_length

__all__ = ["BatchMeta"]


class BatchMeta:
    """Small and picklable. Arguments are copied, and every length must agree."""

    #: Whether the rows were found by key, which decides the form of their data.
    _keyed = False

    def __init__(
        self,
        global_indexes: Iterable[SupportsIndex] = (),
        partition_ids: Iterable[str] = (),
        field_schema: Mapping[str, Mapping[str, Any]] | None = None,
        production_status: ArrayLike | None = None,
        extra_info: Mapping[str, Any] | None = None,
        custom_meta: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self.global_indexes = list(map(operator.index, global_indexes))
        size = len(self.global_indexes)
        self.partition_ids = list(partition_ids)
        check_length("partition_ids", self.partition_ids, size)
        schema = field_schema or {}
        self.field_schema = {name: _schema.copied(name, schema[name], size) for name in schema}
        self.production_status = np.zeros(size, np.int8)
        if production_status is not None:
            self.production_status = np.asarray(production_status).astype(np.int8).reshape(-1)
            check_length("production_status", self.production_status, size)
        self.extra_info: dict[str, Any] = _own(extra_info)
        self.custom_meta: list[dict[str, Any]] = [{} for _ in range(size)]
        if custom_meta is not None:
            check_length("custom_meta", custom_meta, size)
            self.custom_meta = [_own(each) for each in custom_meta]
        #: The queues that numbered these rows. Another queue has other rows under those numbers.
        self._origins: frozenset[int] = frozenset()

    @classmethod
    def empty(cls, extra_info: Mapping[str, Any] | None = None) -> BatchMeta:
        return cls([], [], extra_info=extra_info)

    @property
    def size(self) -> int:
        return len(self.global_indexes)

    @property
    def field_names(self) -> list[str]:
        return sorted(self.field_schema)

    @property
    def is_ready(self) -> bool:
        return self.size > 0 and bool((self.production_status == 1).all())

    @property
    def samples(self) -> Samples:
        return Samples(self)

    def get_dtypes(self, field_name: str) -> list[Any]:
        return [self._entry(field_name).get("dtype")] * self.size

    def get_shapes(self, field_name: str) -> list[Any]:
        return _schema.shapes_of(self._entry(field_name), self.size)

    def _entry(self, name: str) -> Entry:
        if name not in self.field_schema:
            raise KeyError(f"This batch has no field {name!r}, only {self.field_names}.")
        return self.field_schema[name]

    def get_extra_info(self, key: str, default: Any = None) -> Any:
        return self.extra_info.get(key, default)

    def set_extra_info(self, key: str, value: Any) -> None:
        self.extra_info[key] = value

    def update_extra_info(self, info_dict: Mapping[str, Any]) -> None:
        self.extra_info.update(info_dict)

    def has_extra_info(self, key: str) -> bool:
        return key in self.extra_info

    def remove_extra_info(self, key: str) -> Any:
        return self.extra_info.pop(key, None)

    def clear_extra_info(self) -> None:
        self.extra_info.clear()

    def get_all_extra_info(self) -> dict[str, Any]:
        return deepcopy(self.extra_info)

    def get_all_custom_meta(self) -> list[dict[str, Any]]:
        return deepcopy(self.custom_meta)

    def update_custom_meta(self, custom_meta: Sequence[Mapping[str, Any]] | None) -> None:
        """Merge one dict into each sample's."""
        if custom_meta is not None:
            check_length("custom_meta", custom_meta, self.size)
            for mine, more in zip(self.custom_meta, custom_meta, strict=True):
                mine.update(more)

    def clear_custom_meta(self) -> None:
        self.custom_meta = [{} for _ in self.global_indexes]

    def add_fields(
        self, data: Any = None, set_all_ready: bool = True, *, tensor_dict: Any = None
    ) -> BatchMeta:
        """Describe the fields of `data` in this batch's schema. Nothing is stored. `tensor_dict` is
        TransferQueue's name for `data`."""
        fields, count = encode.fields_of(tensor_dict if data is None else data)
        if fields:
            check_length("data", range(count), self.size)
            self._describe(fields, set_all_ready)
        return self

    def _describe(self, fields: Mapping[str, encode.Field], ready: bool) -> None:
        for name, field in fields.items():
            self.field_schema[name] = _schema.entry_for(field.layout, field.shapes())
        if ready:
            self.production_status = np.ones(self.size, np.int8)

    def reorder(self, indices: Iterable[SupportsIndex]) -> None:
        order = list(map(operator.index, indices))
        if sorted(order) != list(range(self.size)):
            raise ValueError(f"The order must have each of the {self.size} positions exactly once.")
        vars(self).update(vars(self.select_samples(order)), extra_info=self.extra_info)

    def copy(self) -> BatchMeta:
        return self.select_fields(self.field_schema)

    def select_fields(self, field_names: Iterable[str]) -> BatchMeta:
        """The same rows with these fields. Names that it does not have are dropped."""
        names = [field_names] if isinstance(field_names, str) else field_names
        schema = {name: self.field_schema[name] for name in names if name in self.field_schema}
        rest = self.production_status, self.extra_info, self.custom_meta
        return BatchMeta(self.global_indexes, self.partition_ids, schema, *rest)._made_from(self)

    def select_samples(self, sample_indices: Iterable[SupportsIndex]) -> BatchMeta:
        """The rows at these positions."""
        positions = list(map(operator.index, sample_indices))
        if positions and not 0 <= min(positions) <= max(positions) < self.size:
            raise ValueError(f"A position is out of range for a batch of {self.size} samples.")
        return BatchMeta(
            [self.global_indexes[n] for n in positions],
            [self.partition_ids[n] for n in positions],
            {name: _schema.selected(each, positions) for name, each in self.field_schema.items()},
            self.production_status[positions],
            self.extra_info,
            [self.custom_meta[n] for n in positions],
        )._made_from(self)

    def chunk(self, chunks: int) -> list[BatchMeta]:
        """Exactly `chunks` batches, the larger ones first."""
        if chunks < 1:
            raise ValueError(f"chunks={chunks} must be at least 1.")
        return [self.select_samples(part) for part in np.array_split(np.arange(self.size), chunks)]

    def chunk_by_partition(self) -> list[BatchMeta]:
        positions: dict[str, list[int]] = {}
        for position, partition in enumerate(self.partition_ids):
            positions.setdefault(partition, []).append(position)
        return [self.select_samples(each) for each in positions.values()]

    @classmethod
    def concat(cls, data: Iterable[BatchMeta], validate: bool = True) -> BatchMeta:
        """The rows of several batches with the same fields. Empty batches are left out. Without
        `validate` the fields are the first batch's, whatever the others have."""
        if not (batches := [batch for batch in data if batch]):
            return cls.empty()
        for batch in batches if validate else ():
            if batch.field_names != batches[0].field_names:
                raise ValueError(
                    f"The batches cannot be joined: one has the fields {batches[0].field_names} and"
                    f" another {batch.field_names}. Use select_fields() first."
                )
        extra_info = _schema.joined_info(batch.extra_info for batch in batches)
        sizes, schema = [batch.size for batch in batches], {}
        for name in batches[0].field_schema:
            entries = [batch.field_schema.get(name, {}) for batch in batches]
            if validate:
                _schema.check_alike(name, entries, any(batch._keyed for batch in batches))
            schema[name] = _schema.joined(entries, sizes)
        return cls(
            itertools.chain.from_iterable(batch.global_indexes for batch in batches),
            itertools.chain.from_iterable(batch.partition_ids for batch in batches),
            schema,
            np.concatenate([batch.production_status for batch in batches]),
            extra_info,
            [each for batch in batches for each in batch.custom_meta],
        )._made_from(*batches)

    def union(self, other: BatchMeta) -> BatchMeta:
        """The fields of two batches of the same rows. Where both have something, `other` wins."""
        if not self or not other:
            return (other or self).copy()
        for name in ("global_indexes", "partition_ids"):
            if getattr(self, name) != getattr(other, name):
                raise ValueError(f"The batches have different {name}. To join rows, use concat().")
        return BatchMeta(
            self.global_indexes,
            self.partition_ids,
            self.field_schema | other.field_schema,
            (self.production_status == 1) & (other.production_status == 1),
            self.extra_info | other.extra_info,
            list(map(operator.or_, self.custom_meta, other.custom_meta)),
        )._made_from(self, other)

    def _made_from(self, *sources: BatchMeta) -> BatchMeta:
        self._origins = frozenset().union(*(source._origins for source in sources))
        self._keyed = any(source._keyed for source in sources)
        return self

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, at: SupportsIndex | slice) -> BatchMeta:
        try:
            found = range(self.size)[at]
        except IndexError:
            raise IndexError(f"{at} is out of range for a batch of {self.size} samples.") from None
        return self.select_samples([found] if isinstance(found, int) else found)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ray hands arrays over read-only."""
        vars(self).update(state, production_status=state["production_status"].copy())

    def __repr__(self) -> str:
        return (
            f"BatchMeta(size={self.size}, field_names={self.field_names}, is_ready={self.is_ready})"
        )


class Sample:
    __slots__ = ("_batch", "_position")

    def __init__(self, batch: BatchMeta, position: int) -> None:
        self._batch = batch
        self._position = position

    @property
    def global_index(self) -> int:
        return self._batch.global_indexes[self._position]

    @property
    def partition_id(self) -> str:
        return self._batch.partition_ids[self._position]

    @property
    def production_status(self) -> int:
        return int(self._batch.production_status[self._position])

    @property
    def custom_meta(self) -> Mapping[str, Any]:
        return MappingProxyType(self._batch.custom_meta[self._position])

    @property
    def fields(self) -> Mapping[str, Mapping[str, Any]]:
        schema = self._batch.field_schema
        return MappingProxyType({name: self._own(entry) for name, entry in schema.items()})

    def _own(self, entry: Entry) -> Mapping[str, Any]:
        own = dict(entry)
        if (shapes := own.pop(SHAPES, None)) is not None:
            own["shape"] = shapes[self._position]
        return MappingProxyType(own)

    def __repr__(self) -> str:
        return f"<sample {self.global_index} of partition {self.partition_id!r}>"


class Samples(Sequence[Sample]):
    def __init__(self, batch: BatchMeta) -> None:
        self._batch = batch

    def __len__(self) -> int:
        return len(self._batch)

    @overload
    def __getitem__(self, at: int) -> Sample: ...
    @overload
    def __getitem__(self, at: slice) -> list[Sample]: ...
    def __getitem__(self, at: int | slice) -> Sample | list[Sample]:
        found = range(len(self))[at]
        return Sample(self._batch, found) if isinstance(found, int) else [self[n] for n in found]


def _own(values: Mapping[str, Any] | None) -> dict[str, Any]:
    return deepcopy(dict(values)) if values else {}
