"""Whether the members of some sample lie apart in a shard. No I/O.

A key that comes back with the same first extension is another sample. With another, it is the rest
of a sample that a stream would split. In most shards all samples start with one extension, so the
keys are only kept, as text, and are compared once a second has turned up.
"""

from __future__ import annotations

import itertools
import operator
from array import array
from typing import NamedTuple

import numpy as np

from aiocache._formats.tar_samples import NamingRules, bare
from aiocache.errors import FormatError


class Apart(NamedTuple):
    """The first key that comes back, and where, if that is known."""

    key: str | None = None
    offset: int | None = None

    def error(self, shown: str) -> FormatError:
        sample = "a sample" if self.key is None else f"the sample {self.key[:200]!r}"
        return FormatError(
            f"the members of {sample} are not next to each other, so a stream would split it. Write"
            " the shard with `tar --sort=name`, or read it with IndexedShardDataset, which joins"
            " them.",
            file=shown,
            offset=self.offset,
        )


class KeyLog:
    def __init__(self, naming: NamingRules) -> None:
        self._naming = naming
        self._open = ""
        #: For each run of members with one key: that key, joined with others by NULs; its head; and
        #: the number in `_kinds` of its first extension.
        self._keys: list[str] = []
        self._heads, self._leads = array("q"), array("I")
        self._kinds: dict[str, int] = {}
        self._hashes, self._hashed = array("q"), 0
        self._compared = 0

    @property
    def samples(self) -> int:
        return len(self._heads)

    def add(self, names: list[str], heads: list[int]) -> None:
        pattern = self._naming.pattern(names)
        if pattern is not None and not pattern.repeats_a_key():
            row, keys, extensions = pattern
            stop = row + len(extensions) * len(keys)
            self._add_each(names[:row], heads[:row])
            self._note(keys, heads[row : stop : len(extensions)])
            self._leads.extend(array("I", [self._kind(extensions[0])]) * len(keys))
            names, heads = names[stop:], heads[stop:]
        self._add_each(names, heads)

    def _add_each(self, names: list[str], heads: list[int]) -> None:
        parts, rows = self._naming.split_all(names, self._open)
        keys = [key for key, _, _ in parts]
        changes = map(operator.ne, keys, [self._open, *keys])
        if firsts := list(itertools.compress(itertools.count(), changes)):
            self._note([keys[n] for n in firsts], [heads[rows[n] if rows else n] for n in firsts])
            self._leads.extend(self._kind(parts[n][2]) for n in firsts)

    def _note(self, keys: list[str], heads: list[int]) -> None:
        self._keys.append("\0".join(keys))
        self._heads.extend(heads)
        self._open = keys[-1]

    def _kind(self, extension: str) -> int:
        return self._kinds.setdefault(extension, len(self._kinds))

    def apart(self, is_last: bool) -> Apart | None:
        """Until the last call it looks only each time that the keys have grown by a sixteenth."""
        if len(self._kinds) < 2 or (not is_last and self.samples * 16 < self._compared * 17):
            return None
        for text in self._keys[self._hashed :]:
            self._hashes.extend(map(hash, map(bare, text.split("\0"))))
        self._hashed, self._compared = len(self._keys), self.samples
        order = np.argsort(self._hashes, kind="stable")
        hashes, leads = np.asarray(self._hashes)[order], np.asarray(self._leads)[order]
        if not len(back := order[1:][(hashes[1:] == hashes[:-1]) & (leads[1:] != leads[:-1])]):
            return None
        keys = itertools.chain.from_iterable(text.split("\0") for text in self._keys)
        first = int(back.min())
        return Apart(next(itertools.islice(keys, first, None)), self._heads[first])
