"""A *stamp* names one version of an object, so that what is derived from it is never used for
another. These functions block, and make no request."""

from __future__ import annotations

import os

from aiocache._core.download import ranges
from aiocache._core.keys import Target
from aiocache.fetchers import urls
from aiocache.fetchers.base import Version
from aiocache.stores.since import ANY_TIME, Since, Summary
from aiocache.stores.tiers import Tiers


def known(tiers: Tiers, target: Target, since: Since) -> bytes | None:
    """None if the cache knows no version that will do, or if a local file is missing."""
    if not target.key:
        try:
            status = os.stat(urls.local_path(target.url))
        except (OSError, ValueError):
            return None
        return b"%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if whole := tiers.summary(target.key):
        is_accepted = since.accepts(tiers, whole)
        return _stamp(whole.size, whole.meta, _token(whole)) if is_accepted else None
    outline = ranges.find_outline(tiers, target, since)
    return outline and _stamp(outline.size, outline.entry.meta, outline.token)


def keep(tiers: Tiers, target: Target) -> None:
    """Have the stamp of a whole copy outlast its bytes."""
    version = tiers.version(target.key) if target.key else 0
    if not target.key or (whole := tiers.summary(target.key)) is None:
        return
    if outline := ranges.find_outline(tiers, target, ANY_TIME):
        old = _stamp(outline.size, outline.entry.meta, outline.token)
        if old == _stamp(whole.size, whole.meta, _token(whole)):
            return
        version = tiers.forget(outline.entry.key, version)
    ranges.keep_outline(tiers, target, _token(whole), whole, version)


def _token(whole: Summary) -> bytes:
    return b"%016x" % whole.checksum


def _stamp(size: int, meta: bytes, token: bytes) -> bytes:
    validator = Version.decode(meta).validator
    return b"%d %b" % (size, validator.encode("utf-8", "surrogateescape") or token)
