"""What each sample of a dataset is made of, and the key of its decoded value."""

from __future__ import annotations

import operator
import os
from typing import Any, NamedTuple

from aiocache._core.client import Client, Target, keys, stamps
from aiocache.datasets._cached.fingerprint import Fingerprint, is_ours
from aiocache.datasets._nesting import Found, Mixed, Node, nesting_of
from aiocache.datasets._remote import RemoteDataset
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
    transform: object
    digest: bytes


class Origins:
    def __init__(self, dataset: Any, version: object) -> None:
        self.node = nesting_of(dataset)
        self._version = version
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
        transform = getattr(node.dataset, "transform", None)
        known = self._recipes.get(node)
        if known is None or not _is_same(known.transform, transform):
            leaves = list(node.leaves())
            found = Fingerprint((self._version, node.dataset), stamps_files=not leaves)
            if found.readers and not leaves:
                raise TypeError(
                    f"Cached cannot tell which objects a sample of this"
                    f" {type(node.dataset).__name__} reads, and so when they change. Subclass"
                    " RemoteDataset, and define urls_for."
                )
            known = self._recipes[node] = _Recipe(transform, found.digest)
        return known.digest

    def of(self, index: int, clients: dict[int, Client]) -> Origin:
        """`clients` holds one for each cache, by its id, from one call to the next."""
        node = self.node
        while node.only_picks():
            [(node, index)] = node.below(index)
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


def _is_same(old: object, new: object) -> bool:
    """A method is a new object each time that it is looked up."""
    return getattr(old, "__func__", old) is getattr(new, "__func__", new)


def _samples(node: Node, index: Any) -> list[Found]:
    if isinstance(node.dataset, RemoteDataset):
        return [(node.dataset, index)]
    return [found for below in node.below(index) for found in _samples(*below)]
