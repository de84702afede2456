"""Noticing that something a fingerprint was made of has changed, without making it again.

A fingerprint notes each *place* that it took a value from: a list, a dict, an object's attributes,
a global. A place has changed if it no longer holds the same objects, which takes some 30 ns a value
to tell. *Near* places are compared at each read. *Far* ones cost more: large collections and
arrays with all that is in them, and what lies outside this process's Python objects. They are
compared when an epoch begins, which is at a process's first read and when it reads a sample again,
and while samples are made.

A change that making a sample causes itself, such as opening a file, does not count.
"""

from __future__ import annotations

import array
import collections
import contextlib
import functools
import inspect
import itertools
import math
import operator
import pickle
import sys
import time
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128

from aiocache._formats import arrays
from aiocache._process import fork

#: A collection or an array is large if it has more items.
_LARGE = 1024
#: So many values are near at most. An array that is not large takes as long as so many.
_MOST_NEAR, _ARRAY = 4096, 150
#: Comparing far places may take this part of the time, and so many seconds in a burst.
_TIME_PART, _BURST = 0.05, 0.25
#: A collection that reads have grown by so many values is the dataset's memo, and is let go.
_MEMO = 4096
#: In a longer dataset samples share a mark, which only causes a needless comparison.
_MOST_MARKS = 1 << 24
_MAPPINGS = dict, types.MappingProxyType
_COLLECTIONS = list, set, collections.deque, bytearray, array.array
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
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size + len(self.lookups) > _MOST_NEAR

    def note(self, value: Any) -> None:
        """If it is a collection that can change."""
        if isinstance(value, _MAPPINGS):
            self.mappings.append(value)
            self._size += 2 * len(value) + 2
        elif isinstance(value, _COLLECTIONS):
            self.collections.append(value)
            self._size += len(value) + 2
        elif isinstance(value, np.ndarray) and value.dtype == object:
            self.collections.append(value.reshape(-1))
            self._size += value.size + 2
        elif arrays.library_of(value):
            self._size += _ARRAY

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


class _Allowance:
    """The time that comparisons may still take."""

    def __init__(self) -> None:
        self._used_until = 0.0

    def is_left(self) -> bool:
        return self._used_until - time.monotonic() < _BURST / _TIME_PART

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._used_until = max(self._used_until, began) + (time.monotonic() - began) / _TIME_PART


class Watch:
    def __init__(self, near: Places, far: Places) -> None:
        self._near, self._far = near, far
        self._most_near = near.remember() + _MEMO
        far.remember()
        self._has_changed = False
        self._generation = fork.generation()
        #: A mark for each sample that was read in this epoch, and the number of reads.
        self._read, self._reads = bytearray(), 0
        self._for_repeats, self._for_making = _Allowance(), _Allowance()
        #: Whether making a sample changes a near place, and a far one. None until one was made.
        self.making_changes_near: bool | None = None
        self._making_changes_far: bool | None = None
        #: The keys of what was stored since the far places were last found unchanged.
        self.unchecked: list[bytes] | None = None
        _watches[id(self)] = self

    def has_changed(self) -> bool:
        self._has_changed = self._has_changed or self._near.has_changed()
        return self._has_changed

    def _compare_far(self) -> None:
        self._has_changed = self._has_changed or self._far.has_changed()
        if not self._has_changed:
            self.unchecked = None

    def will_read(self, indices: list[int], length: int) -> None:
        marks = min(length, _MOST_MARKS)
        indices = [index % marks for index in indices]
        if self._generation != fork.generation() or len(self._read) != marks:
            is_due = True
        elif self._making_changes_far:
            # Else a sampler that repeats samples would cause a new fingerprint for each batch.
            is_due = self._reads >= length
        else:
            is_due = any(map(self._read.__getitem__, indices)) and self._for_repeats.is_left()
        if is_due:
            with self._for_repeats.using():
                self._compare_far()
                self._generation, self._read, self._reads = fork.generation(), bytearray(marks), 0
        for index in indices:
            self._read[index] = 1
        self._reads += len(indices)

    def will_make(self) -> None:
        """Find the changes that would otherwise be blamed on the sample."""
        if self._making_changes_far is None:
            self._compare_far()
        if self.making_changes_near is not False:
            for watch in _all_watches():
                watch.has_changed()

    def has_made(self) -> None:
        if self._near.has_changed():
            # Other datasets may share the place. `will_make` has looked at theirs.
            for watch in [self] if self.making_changes_near is False else _all_watches():
                watch._accept_near()
            self.making_changes_near = True
        self.making_changes_near = bool(self.making_changes_near)
        if self._making_changes_far is None:
            self._making_changes_far = self._far.has_changed()
            if self._making_changes_far:
                self._far.remember()
        elif not self._making_changes_far and self._for_making.is_left():
            with self._for_making.using():
                self._compare_far()
        elif not self._making_changes_far and self.unchecked is None:
            self.unchecked = []

    def _accept_near(self) -> None:
        near = self._near
        if near.remember() > self._most_near:
            near.collections = [each for each in near.collections if len(each) <= _LARGE]
            near.mappings = [each for each in near.mappings if len(each) <= _LARGE]
            self._most_near = near.remember() + _MEMO


_watches: weakref.WeakValueDictionary[int, Watch] = weakref.WeakValueDictionary()


def _all_watches() -> list[Watch]:
    """Another thread may add one meanwhile."""
    return [watch for each in _watches.valuerefs() if (watch := each()) is not None]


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


def _are_same(old: Iterable[object], new: Iterable[object]) -> bool:
    return all(map(operator.is_, old, new)) or all(map(_is_same, old, new))


def _is_same(old: Any, new: Any) -> bool:
    """Numbers, text, methods and tuples may be new objects each time that they are looked up."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and _are_same(old, new)
    return type(old) in _BY_VALUE and bool(old == new)
