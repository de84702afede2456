"""Which node an object belongs to.

A node goes by the number stored in its cache folder, not by anything of Ray's or the network's, so
its share stays with its disk through restarts and new addresses. Every node gives every object a
score, and the highest owns it: a node that comes or goes changes no other node's scores.

Caches outlive releases, so the names and the scores are part of the stored format.
"""

from __future__ import annotations

import collections
import os
import socket
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as xxh3

from aiocache._core.client import Keys
from aiocache.stores.tiers import Tiers


class Identity(NamedTuple):
    folder: int
    host: str
    #: The same for nodes that are one machine to the cache: they share its folder and its memory.
    machine: str


def identify(tiers: Tiers) -> Identity:
    folder = tiers.session.folder
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    memory = os.stat("/dev/shm").st_dev if os.path.exists("/dev/shm") else 0
    machine = f"{boot} {memory} {folder.machine_name()}"
    return Identity(folder.settings.get("id", 0), socket.gethostname(), machine)


def names(identities: Sequence[Identity | None]) -> dict[int, str]:
    """By position, a name for each distinct cache. Folders that have one number, as those cloned
    from a disk image do, are told apart by their hosts."""
    firsts: dict[tuple[int, str], tuple[int, Identity]] = {}
    for position, each in enumerate(identities):
        if each is not None:
            firsts.setdefault((each.folder, each.machine), (position, each))
    folders = collections.Counter(each.folder for _, each in firsts.values())
    taken: collections.Counter[str] = collections.Counter()
    named = {}
    for position, each in firsts.values():
        name = str(each.folder) if folders[each.folder] == 1 else f"{each.folder} {each.host}"
        named[position] = f"{name} {taken[name]}" if taken[name] else name
        taken[name] += 1
    return named


def fingerprint(keys: Keys, url: str) -> int:
    """Of the cache key, so that two signatures of one URL go to one node."""
    try:
        key = keys.of_url(url)
    except Exception:  # The node that gets it will say what is wrong.
        key = b""
    return xxh3(key or url.encode("utf-8", "surrogatepass"))


class Placement:
    def __init__(self, named: Sequence[str]) -> None:
        self._seeds = np.array([xxh3(name.encode()) for name in named], np.uint64)

    def owners(self, fingerprints: Sequence[int], without: Collection[int] = ()) -> list[int]:
        """For each object, the position of its node."""
        nodes, scores = self._scores(fingerprints, without)
        owners: list[int] = nodes[scores.argmax(axis=1)].tolist()
        return owners

    def ranked(
        self, fingerprints: Sequence[int], without: Collection[int], count: int
    ) -> list[list[int]]:
        """For each object, the positions of the first `count` nodes in line for it."""
        nodes, scores = self._scores(fingerprints, without)
        ranked: list[list[int]] = nodes[np.argsort(~scores, axis=1)[:, :count]].tolist()
        return ranked

    def _scores(
        self, fingerprints: Sequence[int], without: Collection[int]
    ) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
        nodes = np.delete(np.arange(len(self._seeds)), list(without))
        mixed = np.array(fingerprints, np.uint64)[:, None] ^ self._seeds[nodes]
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's.
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        return nodes, mixed ^ (mixed >> np.uint64(31))
