"""What each sample of a dataset is made of, and the key of its decoded value."""

from __future__ import annotations

import collections
import contextlib
import logging
import operator
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiocache._core.client import Client, Target, keys, stamps
from aiocache.datasets._cached.fingerprint import Fingerprint, is_ours
from aiocache.datasets._cached.watch import Watch
from aiocache.datasets._nesting import Found, Mixed, Node, nesting_of
from aiocache.datasets._remote import RemoteDataset
from aiocache.errors import CacheWarning
from aiocache.stores.since import ANY_TIME

log = logging.getLogger("aiocache")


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
    #: Of its code and values, and of those with the files that they name.
    fingerprint: bytes
    digest: bytes
    #: None once it has been pickled: another process has other objects, and its own globals.
    watch: Watch | None
    #: Whether it has changed since `Cached` was made, and that is still to be logged.
    is_news: bool = False
    #: Whether it is watching what the first sample added to the dataset.
    is_settled: bool = False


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
        #: The keys of values that may have been made after a change, which are to be removed.
        self.doubted: list[bytes] = []
        self._prepare(self.node)

    def __getstate__(self) -> dict[str, Any]:
        recipes = {node: each._replace(watch=None) for node, each in self._recipes.items()}
        return {**vars(self), "_recipes": recipes}

    def _prepare(self, node: Node) -> None:
        """Before any sample is read, as reading may change what a dataset holds."""
        if isinstance(node, Mixed):
            raise TypeError("Cached cannot hold a Mix. Make a Mix of Cached datasets.")
        if not node.only_picks():
            self._renew(node)
        for child in node.children if node.only_picks() else ():
            self._prepare(child)

    def _watch(self, node: Node) -> Watch:
        return self._recipes[node].watch or self._renew(node)

    def _recipe(self, node: Node) -> bytes:
        if self._watch(node).has_changed():
            self._renew(node)
        return self._recipes[node].digest

    def _renew(self, node: Node) -> Watch:
        found, old = Fingerprint((self._version, node.dataset)), self._recipes.get(node)
        watch = Watch(found.near, found.far)
        if old is not None and old.fingerprint == found.digest:
            self._recipes[node] = old._replace(watch=watch)
        else:
            is_news = old is not None and old.watch is not None
            self.doubted += (old and old.watch and old.watch.unchecked) or ()
            self._recipes[node] = _Recipe(found.digest, self._digest(node, found), watch, is_news)
        return watch

    def _digest(self, node: Node, found: Fingerprint) -> bytes:
        kind, has_ours = type(node.dataset).__name__, any(True for _ in node.leaves())
        if found.readers and not has_ours:
            raise _unknown_objects(node)
        digest = found.digest + (b"" if has_ours else found.files())
        if not found.opaque:
            return digest
        warnings.warn(
            f"This {kind} uses a {found.opaque[0].__name__} that cannot be compared with another"
            " job's, so each job decodes its samples anew. Keep only its path in the dataset, and"
            " open it in __getitem__.",
            CacheWarning,
            stacklevel=1,
        )
        return digest + self._own

    def will_read(self, indices: Iterable[int]) -> None:
        by_node = collections.defaultdict(list)
        for index in indices:
            with contextlib.suppress(Exception):  # The read will meet the same fault.
                node, own = self._maker(index)
                by_node[node].append(operator.index(own) % len(node.dataset))
        for node, some in by_node.items():
            (watch := self._watch(node)).will_read(some, length := len(node.dataset))
            if watch.has_changed():
                self._renew(node).will_read(some, length)

    def will_make(self, index: int) -> None:
        (watch := self._watch(node := self._maker(index)[0])).will_make()
        if watch.has_changed():
            self._renew(node).will_make()

    def has_made(self, index: int) -> None:
        (watch := self._watch(node := self._maker(index)[0])).has_made()
        recipe = self._recipes[node]
        if recipe.is_news:
            log.warning(
                "Cached is decoding samples anew: something that this %s holds, or that its code"
                " uses, has changed during the job.",
                type(node.dataset).__name__,
            )
        if not recipe.is_settled and watch.making_changes_near and not watch.has_changed():
            found = Fingerprint((self._version, node.dataset))
            recipe = _Recipe(found.digest, recipe.digest, Watch(found.near, found.far))
        self._recipes[node] = recipe._replace(is_news=False, is_settled=True)

    def has_stored(self, index: int, key: bytes) -> None:
        if (unchecked := self._watch(self._maker(index)[0]).unchecked) is not None:
            unchecked.append(key)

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


def _samples(node: Node, index: Any) -> list[Found]:
    if isinstance(node.dataset, RemoteDataset):
        return [(node.dataset, index)]
    return [found for below in node.below(index) for found in _samples(*below)]
