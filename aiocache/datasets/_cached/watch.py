"""Noticing that something a fingerprint was made of has changed, without making it again.

A fingerprint notes each *place* that it took a value from: a list, a dict, an object's attributes,
a global. A place has changed if it no longer holds the same objects, which takes some 30 ns a value
to tell. *Near* places are compared at each read. *Far* ones cost more: large collections and
arrays with all that is in them, and what lies outside this process's Python objects. They are
compared when an epoch begins: at a process's first read, and when it reads a sample again.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import math
import operator
import pickle
import sys
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128

from aiocache._formats import arrays
from aiocache._process import fork

#: A collection or an array is large if it has more items.
_LARGE = 1024
#: A collection that reads have grown by so many values is the dataset's memo, and is let go.
_MEMO = 4096
_MAPPINGS = dict, types.MappingProxyType
_COLLECTIONS = list, set, collections.deque, bytearray
#: Packages whose compiled objects are watched in another way, or hold no setting that can change.
_NOTHING_HIDDEN = {*sys.stdlib_module_names, "numpy", "pyarrow", "torch"}
_BY_VALUE = int, float, str, bytes, types.MethodType


class Lookup(functools.partial[object]):
    """A place that is no collection. It gives what is there now."""


class Places:
    def __init__(self) -> None:
        self.collections: list[Collection[object]] = []
        self.mappings: list[Mapping[Any, object]] = []
        self.lookups: list[Lookup] = []
        self._held: list[list[object]] = []

    def note(self, value: Any) -> None:
        """If it is a collection that can change."""
        if isinstance(value, _MAPPINGS):
            self.mappings.append(value)
        elif isinstance(value, _COLLECTIONS):
            self.collections.append(value)
        elif isinstance(value, np.ndarray) and value.dtype == object:
            self.collections.append(value.reshape(-1))

    def note_attributes(self, value: object) -> None:
        self.note(getattr(value, "__dict__", None))
        self.lookups += [Lookup(getattr, value, name, None) for name in _slots(type(value).__mro__)]

    def note_hidden_state(self, value: object) -> None:
        """Of a library's compiled object, such as a tokenizer or the columns of a data frame."""
        if _hides_state(type(value).__mro__):
            self.lookups.append(Lookup(_pickle_digest, value))

    def remember(self) -> int:
        """Returns the number of values."""
        self._held = list(map(list, self._contents()))
        return sum(map(len, self._held))

    def has_changed(self) -> bool:
        return not all(map(_are_same, self._held, map(list, self._contents())))

    def _contents(self) -> Iterable[Iterable[object]]:
        values = map(operator.methodcaller("values"), self.mappings)
        return (
            map(len, itertools.chain(self.collections, self.mappings)),
            itertools.chain.from_iterable(itertools.chain(self.collections, self.mappings, values)),
            map(operator.call, self.lookups),
        )


class Watch:
    def __init__(self, near: Places, far: Places) -> None:
        self.near, self._far = near, far
        self._most_near = near.remember() + _MEMO
        far.remember()
        self._generation = fork.generation()
        #: A byte for each sample that was read since the far places were compared, and the reads.
        self._read, self._reads = bytearray(), 0
        #: Whether making a sample changes a far place. None until one has been made.
        self._is_restless: bool | None = None

    def has_far_changed(self, indices: list[int], length: int) -> bool:
        """Before these of `length` samples are read. It looks only if they begin an epoch."""
        if self._generation != fork.generation() or len(self._read) != length:
            is_due = True
        elif self._is_restless:  # A sampler that repeats would cause a fingerprint a batch.
            is_due = self._reads >= length
        else:
            is_due = any(map(self._read.__getitem__, indices))
        if is_due:
            if self._far.has_changed():
                return True
            self._generation, self._read, self._reads = fork.generation(), bytearray(length), 0
        for index in indices:
            self._read[index] = 1
        self._reads += len(indices)
        return False

    def would_hide_change(self) -> bool:
        """Whether a far place has changed, which `has_made_sample` would blame on the sample."""
        return self._is_restless is None and self._far.has_changed()

    def has_made_sample(self) -> None:
        """What that changes, such as a file that it opens, makes no other dataset of it."""
        near = self.near
        if near.remember() > self._most_near:
            near.collections = [each for each in near.collections if len(each) <= _LARGE]
            near.mappings = [each for each in near.mappings if len(each) <= _LARGE]
            self._most_near = near.remember() + _MEMO
        if self._is_restless is None:
            self._is_restless = self._far.has_changed()
            if self._is_restless:
                self._far.remember()


def is_large(value: Any) -> bool:
    if arrays.library_of(value):
        return math.prod(value.shape) > _LARGE
    return isinstance(value, (*_MAPPINGS, *_COLLECTIONS, tuple)) and len(value) > _LARGE


@functools.lru_cache(256)
def _slots(kinds: tuple[type, ...]) -> list[str]:
    slotted = (vars(kind) for kind in kinds if "__slots__" in vars(kind))
    return [name for held in slotted for name in held if inspect.ismemberdescriptor(held[name])]


@functools.lru_cache(256)
def _hides_state(kinds: tuple[type, ...]) -> bool:
    ways = (
        vars(kind).get(name)
        for kind in kinds
        if kind.__module__.partition(".")[0] not in _NOTHING_HIDDEN
        for name in ("__reduce_ex__", "__reduce__", "__getstate__")
    )
    return any(way and not inspect.isfunction(way) for way in ways)


def _pickle_digest(value: object) -> bytes:
    found = xxh3_128()
    with contextlib.suppress(Exception):  # It holds a lambda, say.
        found.update(pickle.dumps(value, 5, buffer_callback=lambda each: found.update(each.raw())))
    return found.digest()


def _are_same(old: list[object], new: list[object]) -> bool:
    return all(map(operator.is_, old, new)) or all(map(_is_same, old, new))


def _is_same(old: object, new: object) -> bool:
    """Numbers, text and methods may be new objects each time that they are looked up."""
    return old is new or (type(old) is type(new) and type(old) in _BY_VALUE and old == new)
