"""Seeing through what wraps our datasets: `Subset`, `ConcatDataset`, `Mix` and transform wrappers.

Wrappers are known by their attributes, so torch's, Paddle's and a user's own all count.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from aiocache.datasets._order.permutation import Ints
from aiocache.datasets._order.storage import Storage
from aiocache.datasets._passes import EpochCounter, Moves
from aiocache.datasets._remote import RemoteDataset

#: One of our datasets, and an index into it.
Found = tuple[RemoteDataset, Any]

_DEEPEST = 16
NO_PART_OF_A_MIX = (
    "A Mix repeats samples at several indices, so a Subset of it would share samples with the"
    " rest. Split the sources, and make a Mix of each part."
)


class Mixture:
    """What the order needs of a `Mix`."""

    datasets: list[Any]
    weights: list[float]

    def _locate(self, index: Any) -> tuple[int, int]:
        raise NotImplementedError

    def _follow_epoch(self, epoch: int) -> None:
        raise NotImplementedError


class Node:
    """A dataset that is not ours and holds none of ours. Subclasses are the other kinds."""

    def __init__(self, dataset: Any, *children: Node) -> None:
        self.dataset, self.children = dataset, children

    def find(self, index: Any) -> Found | None:
        return None

    def below(self, index: Any) -> list[tuple[Node, Any]]:
        """The children that make the sample at `index`, and its index in each."""
        return [(child, index) for child in self.children]

    def only_picks(self) -> bool:
        """Whether its samples are surely its children's, unchanged."""
        return False

    def leaves(self) -> Iterator[RemoteDataset]:
        for child in self.children:
            yield from child.leaves()

    def identity(self) -> object:
        """Plain values that differ between data that one checkpoint cannot serve."""
        return len(self.dataset), *(child.identity() for child in self.children)

    def storage(self) -> Storage | None:
        """None if the samples do not lie in files."""
        return None

    def samples(self) -> Ints:
        """A number for the sample at each index, which stays with it if the dataset moves it."""
        return np.arange(len(self.dataset))

    def redraws(self) -> bool:
        """Whether a new epoch puts other samples at the indices."""
        return any(child.redraws() for child in self.children)

    def follow_epoch(self, counter: EpochCounter, moves: Moves) -> None:
        """A pass of the counter's epoch is about to begin."""
        for child in self.children:
            child.follow_epoch(counter, moves)

    def check_fixed_indices(self) -> None:
        """Raise if picking some of its indices, once and for all, would not pick samples."""
        for child in self.children:
            child.check_fixed_indices()


class _Leaf(Node):
    dataset: RemoteDataset

    def find(self, index: Any) -> Found | None:
        return self.dataset, index

    def leaves(self) -> Iterator[RemoteDataset]:
        yield self.dataset

    def identity(self) -> object:
        return super().identity(), self.dataset._identity()

    def storage(self) -> Storage | None:
        return self.dataset._storage()

    def samples(self) -> Ints:
        samples = self.dataset._samples_now()
        return super().samples() if samples is None else samples

    def redraws(self) -> bool:
        return self.dataset._redraws()

    def follow_epoch(self, counter: EpochCounter, moves: Moves) -> None:
        self.dataset._follow_epoch(counter, moves)

    def check_fixed_indices(self) -> None:
        self.dataset._check_fixed_indices()


class _Part(Node):
    """It picks samples by their indices, so those must stay as they are."""

    def __init__(self, dataset: Any, *children: Node) -> None:
        super().__init__(dataset, *children)
        for child in children:
            child.check_fixed_indices()

    def redraws(self) -> bool:
        return False

    def follow_epoch(self, counter: EpochCounter, moves: Moves) -> None:
        super().follow_epoch(counter, Moves.NEVER)


class _Subset(_Part):
    def find(self, index: Any) -> Found | None:
        return self.children[0].find(self.dataset.indices[index])

    def below(self, index: Any) -> list[tuple[Node, Any]]:
        return [(self.children[0], self.dataset.indices[index])]

    def only_picks(self) -> bool:
        return _is_a_frameworks(self.dataset)

    def identity(self) -> object:
        indices = self.dataset.indices
        if isinstance(indices, range):
            return super().identity(), indices.start, indices.step
        return super().identity(), xxh3_64_intdigest(np.asarray(indices, "<i8").tobytes())

    def storage(self) -> Storage | None:
        whole = self.children[0].storage()
        return whole and whole.subset(np.asarray(self.dataset.indices, np.int64).ravel())


class Mixed(_Part):
    dataset: Mixture

    @functools.cached_property
    def sources_in_files(self) -> int:
        return sum(child.storage() is not None for child in self.children)

    def find(self, index: Any) -> Found | None:
        source, index = self.dataset._locate(index)
        return self.children[source].find(index)

    def check_fixed_indices(self) -> None:
        raise ValueError(NO_PART_OF_A_MIX)

    def identity(self) -> object:
        """Its weights and length may change."""
        return tuple(child.identity() for child in self.children)

    def follow_epoch(self, counter: EpochCounter, moves: Moves) -> None:
        self.dataset._follow_epoch(counter.epoch)
        super().follow_epoch(counter, moves)


class _Joined(Node):
    def __init__(self, dataset: Any, *children: Node) -> None:
        super().__init__(dataset, *children)
        self._starts = [0, *dataset.cumulative_sizes]

    def find(self, index: Any) -> Found | None:
        [(child, index)] = self.below(index)
        return child.find(index)

    def below(self, index: Any) -> list[tuple[Node, Any]]:
        index = index + self._starts[-1] if index < 0 else index
        part = bisect.bisect_right(self._starts, index) - 1
        return [(self.children[part], index - self._starts[part])]

    def only_picks(self) -> bool:
        return _is_a_frameworks(self.dataset)

    def storage(self) -> Storage | None:
        parts = [child.storage() for child in self.children]
        if not any(parts):
            return None
        lengths = (stop - start for start, stop in itertools.pairwise(self._starts))
        return Storage.joined(
            [a or Storage.of_loose(n) for a, n in zip(parts, lengths, strict=True)]
        )

    def samples(self) -> Ints:
        return np.concatenate([each.samples() + (n << 40) for n, each in enumerate(self.children)])


class _Wrapper(Node):
    """It passes its indices on to the datasets that it holds. The first decides the order."""

    def find(self, index: Any) -> Found | None:
        return self.children[0].find(index)

    def storage(self) -> Storage | None:
        return self.children[0].storage()

    def samples(self) -> Ints:
        return self.children[0].samples()


def is_subset(dataset: Any) -> bool:
    attributes = _attributes(dataset)
    indices: Any = attributes.get("indices")
    if _length(attributes.get("dataset")) is None or _length(indices) != (_length(dataset) or 0):
        return False
    return all(hasattr(index, "__index__") for index in itertools.islice(indices, 1))


def nesting_of(dataset: Any, depth: int = 0) -> Node:
    def nodes(datasets: Sequence[Any]) -> Iterator[Node]:
        return (nesting_of(each, depth + 1) for each in datasets)

    if isinstance(dataset, RemoteDataset):
        return _Leaf(dataset)
    if isinstance(dataset, Mixture):
        return Mixed(dataset, *nodes(dataset.datasets))
    if depth > _DEEPEST:
        return Node(dataset)
    if is_subset(dataset):
        return _Subset(dataset, *nodes([dataset.dataset]))
    attributes = _attributes(dataset)
    if "datasets" in attributes and "cumulative_sizes" in attributes:
        return _Joined(dataset, *nodes(dataset.datasets))
    held = [each for each in attributes.values() if each is not dataset and _is_dataset(each)]
    found = nodes([each for each in held if _length(each) == _length(dataset)])
    children = [node for node in found if node.children or isinstance(node, _Leaf)]
    if mix := next((node for node in children if isinstance(node, Mixed)), None):
        return mix
    return _Wrapper(dataset, *children) if children else Node(dataset)


def _is_a_frameworks(dataset: object) -> bool:
    return type(dataset).__module__.startswith(("torch.", "paddle."))


def _attributes(value: object) -> dict[str, Any]:
    """Its own, since a wrapper's `__getattr__` would show those of what it wraps."""
    return getattr(value, "__dict__", {})


def _is_dataset(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and bool(_attributes(value))


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:
        return None
