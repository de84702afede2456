"""Which cached copies will do for a reader."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from aiocache.stores.log.records import Entry

if TYPE_CHECKING:
    from aiocache.stores.tiers import Tiers


class Summary(NamedTuple):
    """What is known of a complete entry without reading it."""

    key: bytes
    size: int
    meta: bytes
    checked: float
    checksum: int


class Since(float):
    """Those that their source confirmed at or after this time. The core refines the rule."""

    #: What ends the meta of the copies that are fetched under this rule.
    tag = b""

    def is_met(self, key: bytes, meta: bytes, checked: float) -> bool:
        """It never waits, and may refuse a copy that `accepts` would take."""
        return checked >= self

    def accepts(self, tiers: Tiers, found: Entry | Summary) -> bool:
        return self.is_met(found.key, found.meta, found.checked)


ANY_TIME = Since("-inf")
