"""What each sample of a dataset is made of, and the key of its decoded value."""

from __future__ import annotations

import operator
import os
import warnings
from typing import Any, NamedTuple

from aiocache._core.client import Client, Target, keys, stamps
from aiocache.datasets._cached.fingerprint import Fingerprint, attributes_of, is_ours
from aiocache.datasets._nesting import Found, Mixed, Node, nesting_of
from aiocache.datasets._remote import RemoteDataset
from aiocache.errors import CacheWarning
from aiocache.stores.since import ANY_TIME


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


class Origins:
    def __init__(self, dataset: Any, version: object) -> None:
        self.node = nesting_of(dataset)
        self._version = version
        self._own = os.urandom(16)
        self._recipes: dict[Node, _Recipe] = {}
        self._prepare(self.node)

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
            raise TypeError(
                f"Cached cannot tell which objects a sample of this {kind} reads, and so when they"
                " change. Subclass RemoteDataset, and define urls_for."
            )
        if not found.opaque:
            return found.digest
        warnings.warn(
            f"This {kind} uses a {found.opaque[0].__name__} that cannot be compared with another"
            " job's, so each job decodes its samples anew. Hold a path, and open it at the first"
            " read.",
            CacheWarning,
            stacklevel=1,
        )
        return found.digest + self._own

    def has_read(self, index: int) -> None:
        """What a read changes, such as a file that it opens, makes no other dataset of it."""
        node, _ = self._maker(index)
        self._recipes[node] = self._recipes[node]._replace(held=_held(node.dataset))

    def _maker(self, index: int) -> tuple[Node, int]:
        node = self.node
        while node.only_picks():
            [(node, index)] = node.below(index)
        return node, index

    def of(self, index: int, clients: dict[int, Client]) -> Origin:
        """`clients` holds one for each cache, by its id, from one call to the next."""
        node, index = self._maker(index)
        # Our own datasets make a sample of its source alone, wherever it stands in them.
        place = None if is_ours(node.dataset) else operator.index(index) % len(node.dataset)
        names: list[object] = [place]
        origin = Origin(b"", [], _samples(node, index))
        for leaf, own in origin.samples:
            name, urls = leaf._origin_of(own)
            names.append(name)
            client = clients.get(id(leaf.cache)) or Client.of(leaf.cache)
            clients[id(leaf.cache)] = client
            origin.objects.extend((client, client.target(url)) for url in urls)
        return origin._replace(name=self._recipe(node) + ascii(names).encode())


def _held(dataset: Any) -> list[object]:
    """Its attributes and its transform's, which a user may set between epochs."""
    transform = getattr(dataset, "transform", None)
    own = () if is_ours(dataset) else attributes_of(dataset).values()
    return [transform, *own, *getattr(transform, "__dict__", {}).values()]


def _is_same(old: object, new: object) -> bool:
    """A method is a new object each time that it is looked up, and so is a number in a worker."""
    if old is new or getattr(old, "__func__", old) is getattr(new, "__func__", new):
        return True
    return type(old) is type(new) and type(old) in (int, float, str) and old == new


def _samples(node: Node, index: Any) -> list[Found]:
    if isinstance(node.dataset, RemoteDataset):
        return [(node.dataset, index)]
    return [found for below in node.below(index) for found in _samples(*below)]
