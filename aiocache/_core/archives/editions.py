"""Which version of an archive a job reads, and so which cached members will do.

A member is cached with its archive's *token* as its ETag. It is never confirmed by itself: it will
do as long as that is the token which this process has found for the archive in this job.
"""

from __future__ import annotations

import time
from typing import NamedTuple

from aiocache._process import fork
from aiocache.fetchers.base import Version
from aiocache.stores.log.records import without_name
from aiocache.stores.since import Since
from aiocache.stores.tiers import Tiers


class Edition(NamedTuple):
    """One version of an archive."""

    url: str
    key: bytes
    size: int
    version: Version
    token: str


class MemberRule(Since):
    """For the members of one archive. No copy meets it until it has been told the edition."""

    _known: tuple[Edition | None, bytes, Tiers, bytes, int, int, float] | None = None

    def learn(
        self, edition: Edition | None, tiers: Tiers, key: bytes, word: int, until: float
    ) -> None:
        """It holds until that time, or until any process drops the archive, which changes the
        version `word` of its `key`. With no edition, every copy will do."""
        meta = b"" if edition is None else edition.token.encode()
        self._known = edition, meta, tiers, key, word, fork.generation(), until

    def forget(self) -> None:
        self._known = None

    def _start_of_meta(self) -> bytes | None:
        if (known := self._known) is None:
            return None
        _, meta, tiers, key, word, generation, until = known
        holds = generation == fork.generation() and tiers.version(key) == word
        return meta if holds and time.time() < until else None

    @property
    def edition(self) -> Edition | None:
        known = self._known
        return known[0] if known and self._start_of_meta() else None

    def is_met(self, key: bytes, meta: bytes, checked: float) -> bool:
        start = self._start_of_meta()
        return start is not None and without_name(meta).startswith(start)
