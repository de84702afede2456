"""Sorting a batch of URLs into those that are cached and those that are not. It blocks."""

from __future__ import annotations

import contextlib

from aiocache._core.keys import Keys, Target, Url
from aiocache._core.schedule.flights import LOOK_AGAIN
from aiocache.stores.log.records import BLOB
from aiocache.stores.log.transaction import guarded
from aiocache.stores.tiers import ANY_TIME, Tiers


def maybe_cached(tiers: Tiers, wanted: list[bytes]) -> set[bytes]:
    """The disk's index is read once for all: each read would take the GIL from the loop."""
    shared, disk = tiers.shared, tiers.disk

    def on_disk() -> set[bytes] | None:
        assert disk is not None
        buckets = disk.header().buckets
        listed = disk.index.listed(wanted, buckets)
        return listed if disk.index.load()[0].buckets == buckets else None

    # Entries move from the shared tier to the disk, so that is the order to look in.
    near = {k for k in wanted if (shared and shared.slot_of(k)) or k in tiers.memory.entries}
    found = set() if disk is None else guarded(disk, on_disk)
    return set(wanted) if found is None else near | found


def packed_on_disk(tiers: Tiers, wanted: list[bytes]) -> set[bytes]:
    """Keys whose record is on disk, whole. It may overlook some, and leaves out blobs."""
    disk = tiers.disk
    slots = disk and guarded(disk, lambda: disk.index.slots(wanted, disk.header().buckets))
    if disk is None or not slots:
        return set()
    packed = (item for item in slots.items() if not item[1][5] & BLOB)
    return {key for key, slot in packed if disk.entry_at(slot, key, with_data=False)}


def to_fetch(tiers: Tiers, keys: Keys, hinted: list[Url]) -> list[tuple[Target, int]]:
    """The hints that need a download, with their tickets. Those on disk start being read."""
    targets = []
    for url in hinted:
        with contextlib.suppress(Exception):  # A bad URL is for the demand read to report.
            if (target := keys.target(url)).key:
                targets.append(target)
    return missing(tiers, targets)


def missing(tiers: Tiers, targets: list[Target]) -> list[tuple[Target, int]]:
    # Tickets come first, so that a download that ends during the look-up is noticed.
    tickets = [tiers.claims.ticket(target.key) for target in targets]
    known = maybe_cached(tiers, [target.key for target in targets])
    return [
        (target, LOOK_AGAIN if target.key in known else ticket)
        for target, ticket in zip(targets, tickets, strict=True)
        if target.key not in known or not _is_ready(tiers, target)
    ]


def _is_ready(tiers: Tiers, target: Target) -> bool:
    if target.since == ANY_TIME:
        return tiers.holds_quick(target.key) or bool(tiers.read_ahead(target.key))
    found = tiers.summary(target.key)
    return found is not None and found.checked >= target.since
