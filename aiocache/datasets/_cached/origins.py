"""What each sample of a dataset is made of, and the key of its decoded value."""

from __future__ import annotations

import itertools
import operator
import os
import types
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiocache._core.client import Client, Target, keys, stamps
from aiocache.datasets._cached.fingerprint import Fingerprint, attributes_of, is_ours
from aiocache.datasets._nesting import Found, Mixed, Node, nesting_of
from aiocache.datasets._remote import RemoteDataset
from aiocache.errors import CacheWarning
from aiocache.stores.since import ANY_TIME

#: So many values inside a dataset's transforms are watched for a change.
_MOST_PARTS = 2048


class Origin(NamedTuple):
    #: All that decides the sample but its objects' versions.
    name: bytes
    objects: list[tuple[Client, Target]]
    #: Our datasets that it is read from.
    samples: list[Found]

    def key(self, *, is_guess: bool = False) -> bytes | None:
        """None unless each object's version is known. A guess goes by unconfirmed ones too."""
        parts = [self.name]
        for client, target in self.objects:
            stamp = stamps.known(client.tiers, target, ANY_TIME if is_guess else target.since)
            if stamp is None:
                return None
            parts += target.key or os.fsencode(os.path.abspath(target.url)), stamp
        return keys.of_decoded(b"\0".join(parts))


class _Recipe(NamedTuple):
    #: What its dataset held when it was made, or when a sample was last read.
    held: list[object]
    digest: bytes


@dataclass
class Known:
    """What holds over one batch: each cache's client, by the cache's id, and each node's recipe."""

    clients: dict[int, Client] = field(default_factory=dict)
    recipes: dict[Node, bytes] = field(default_factory=dict)


class Origins:
    def __init__(self, dataset: Any, version: object) -> None:
        self.node = nesting_of(dataset)
        self._version = version
        self._own = os.urandom(16)
        self._recipes: dict[Node, _Recipe] = {}
        self._prepare(self.node)

    def __getstate__(self) -> dict[str, Any]:
        """What a dataset holds may include what it leaves out of its own pickle."""
        return {**vars(self), "_recipes": {node: self._recipe(node) for node in self._recipes}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._recipes = {
            node: _Recipe(_held(node.dataset), digest) for node, digest in state["_recipes"].items()
        }

    def _prepare(self, node: Node) -> None:
        """Before any sample is read, as reading may change what a dataset holds."""
        if isinstance(node, Mixed):
            raise TypeError("Cached cannot hold a Mix. Make a Mix of Cached datasets.")
        if not node.only_picks():
            self._recipe(node)
        for child in node.children if node.only_picks() else ():
            self._prepare(child)

    def _recipe(self, node: Node) -> bytes:
        held, known = _held(node.dataset), self._recipes.get(node)
        if (
            known is None
            or len(held) != len(known.held)
            or not all(map(_is_same, held, known.held))
        ):
            known = self._recipes[node] = _Recipe(held, self._digest(node))
        return known.digest

    def _digest(self, node: Node) -> bytes:
        kind, has_ours = type(node.dataset).__name__, any(True for _ in node.leaves())
        found = Fingerprint((self._version, node.dataset), stamps_files=not has_ours)
        if found.readers and not has_ours:
            raise _unknown_objects(node)
        if not found.opaque:
            return found.digest
        warnings.warn(
            f"This {kind} uses a {found.opaque[0].__name__} that cannot be compared with another"
            " job's, so each job decodes its samples anew. Keep only its path in the dataset, and"
            " open it in __getitem__.",
            CacheWarning,
            stacklevel=1,
        )
        return found.digest + self._own

    def has_read(self, index: int) -> None:
        """What a read changes, such as a file that it opens, makes no other dataset of it."""
        node, _ = self._maker(index)
        self._recipes[node] = self._recipes[node]._replace(held=_held(node.dataset))

    def is_wrapped(self, index: int) -> bool:
        """Whether the user's own wrapper stands between the sample and our datasets."""
        return bool(self._maker(index)[0].children)

    def check_reads(self, index: int, origin: Origin, asked: list[tuple[object, Any]]) -> None:
        """A wrapper that reads other samples than we expect would miss their changes."""
        expected = [(id(leaf), own) for leaf, own in origin.samples]
        leaves = {id(leaf) for leaf in self.node.leaves()} if asked else ()
        if any(id(leaf) in leaves and (id(leaf), own) not in expected for leaf, own in asked):
            raise _unknown_objects(self._maker(index)[0])

    def _maker(self, index: int) -> tuple[Node, int]:
        node = self.node
        while node.only_picks():
            [(node, index)] = node.below(index)
        return node, index

    def of(self, index: int, known: Known) -> Origin:
        node, index = self._maker(index)
        # Our own datasets make a sample of its source alone, wherever it stands in them.
        place = None if is_ours(node.dataset) else operator.index(index) % len(node.dataset)
        names: list[object] = [place]
        origin = Origin(b"", [], _samples(node, index))
        for leaf, own in origin.samples:
            name, urls = leaf._origin_of(own)
            names.append(name)
            client = known.clients.get(id(leaf.cache)) or Client.of(leaf.cache)
            known.clients[id(leaf.cache)] = client
            origin.objects.extend((client, client.target(url)) for url in urls)
        recipe = known.recipes[node] = known.recipes.get(node) or self._recipe(node)
        return origin._replace(name=recipe + ascii(names).encode())


def _unknown_objects(node: Node) -> TypeError:
    return TypeError(
        f"Cached cannot tell which objects a sample of this {type(node.dataset).__name__} reads,"
        " and so when they change. Subclass RemoteDataset, and define urls_for."
    )


def _held(dataset: Any) -> list[object]:
    """What a user may set between epochs: its attributes, and all that its transforms are composed
    of, nearest first."""
    own = () if is_ours(dataset) else attributes_of(dataset).values()
    held = [getattr(dataset, "transform", None), *own]
    parts = list(filter(callable, held))
    for part in parts:
        if len(parts) > _MOST_PARTS:
            break
        if isinstance(part, list | tuple | dict):
            parts += itertools.islice(
                part.values() if isinstance(part, dict) else part, _MOST_PARTS
            )
        elif callable(part) and not isinstance(part, type):
            parts += getattr(part, "__dict__", {}).values()
    return held + parts


def _is_same(old: object, new: object) -> bool:
    """A method is a new object each time that it is looked up."""
    if old is new or (isinstance(old, types.MethodType) and old == new):
        return True
    return type(old) is type(new) and type(old) in (int, float, str) and old == new


def _samples(node: Node, index: Any) -> list[Found]:
    if isinstance(node.dataset, RemoteDataset):
        return [(node.dataset, index)]
    return [found for below in node.below(index) for found in _samples(*below)]
