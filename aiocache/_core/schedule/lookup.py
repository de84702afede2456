"""Is it cached? `unfound` looks without waiting, and the rest block."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from aiocache import _trace
from aiocache._core.download.digests import digest_of, is_wanted, wrong_digest
from aiocache._core.keys import Keys, Target
from aiocache._core.schedule.pending import Stored
from aiocache.fetchers import local
from aiocache.fetchers.urls import Url, as_text
from aiocache.stores.blobs.blob import Blob, Damaged, Missing
from aiocache.stores.log.records import Entry
from aiocache.stores.tiers import Tiers


def unfound(tiers: Tiers, keys: Keys, urls: Iterable[Url], *, looks: bool = True) -> list[Target]:
    """Those that may need the disk or the network. Local files are left out, and so are bad URLs,
    for the read itself to report."""
    holds, key_of, since_of = tiers.holds_quick, keys.of_url, keys.since
    targets = []
    for url in urls:
        try:
            if key := key_of(url):
                since = since_of(url)
                if not (looks and holds(key, since)):
                    targets.append(Target(url if type(url) is str else as_text(url), key, since))
        except Exception:
            continue
    return targets


def locate(tiers: Tiers, targets: Iterable[Target]) -> list[tuple[Target, int]]:
    """Give a ticket to each target that no tier has any trace of, unless it has a good one. Returns
    the others, each with the ticket that it would have had."""
    ticket_of, has_ended = tiers.claims.ticket, tiers.claims.has_ended
    # Tickets come first, so that a download that ends during the look-up is noticed.
    asked = [
        (target, ticket_of(target.key))
        for target in targets
        if target.key and (target.ticket is None or has_ended(target.key, target.ticket))
    ]
    listed = tiers.listed([target.key for target, _ in asked]) if asked else ()
    for target, ticket in asked:
        target.ticket, target.old = None if target.key in listed else ticket, None
    return [each for each in asked if each[0].ticket is None] if listed else []


def examine(tiers: Tiers, targets: Iterable[Target], *, read_ahead: bool = False) -> set[bytes]:
    """`locate`, which also gives a ticket to each target whose copy will not do. Returns the keys
    of those whose copy will."""
    if not (listed := locate(tiers, targets)):
        return set()
    summaries = tiers.summaries([target.key for target, _ in listed], read_ahead=read_ahead)
    copies, ready = {each.key: each for each in summaries}, set()
    for target, ticket in listed:
        if (found := copies.get(target.key)) is None:
            continue
        if target.since.accepts(tiers, found):
            ready.add(target.key)
        else:
            target.ticket, target.old = ticket, found
    return ready


def read(tiers: Tiers, target: Target) -> Stored | None:
    """From the cache or a local file. None if it must be downloaded."""
    if not target.key:
        data = local.read(target.url)
        if target.sha256 is not None and (actual := digest_of(data)) != target.sha256:
            raise wrong_digest(target, actual)
        return Entry(b"", data, b"", 0.0, 0, 0)
    if target.ticket is None or tiers.claims.has_ended(target.key, target.ticket):
        target.ticket = None
        if (found := tiers.get(target.key, target.since)) is None:
            examine(tiers, [target])
        elif is_wanted(found, target):
            return found
    if tiers.trace_id:
        _trace.emit(_trace.MISS, _trace.WHOLE, tiers.trace_id, target.key)
    return None


def read_now(blob: Blob) -> Blob | bytes:
    """An open blob holds two descriptors. One that is damaged is left for its reader to mend."""
    try:
        return blob.read(0, blob.size or 0)
    except (Damaged, Missing):
        return blob


def to_fetch(tiers: Tiers, keys: Keys, urls: Iterable[Url]) -> list[Target]:
    """Those that need a download. The kernel starts reading those that are on disk."""
    urls = list(urls)
    # Where the first is missing most are, and `locate` looks in the shared tier anyway.
    is_cold = bool(unfound(tiers, keys, urls[:1]))
    targets = unfound(tiers, keys, urls, looks=not is_cold)
    return list(itertools.compress(targets, needs_download(tiers, targets)))


def needs_download(tiers: Tiers, targets: list[Target]) -> list[bool]:
    ready = examine(tiers, targets, read_ahead=True)
    return [bool(each.key) and each.key not in ready for each in targets]
