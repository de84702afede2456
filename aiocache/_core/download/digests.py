"""The SHA-256 that a caller may ask of an object."""

from __future__ import annotations

import hashlib

from aiocache._core.keys import Target
from aiocache._core.schedule.pending import Stored
from aiocache.errors import CorruptDataError
from aiocache.fetchers import urls
from aiocache.stores.blobs.blob import Blob, Damaged, Missing


def digest_of(found: Stored | bytes) -> str:
    if not isinstance(found, Blob):
        return hashlib.sha256(found if isinstance(found, bytes) else found.data).hexdigest()
    digest = hashlib.sha256()
    for _, data in found.chunks():
        digest.update(data)
    return digest.hexdigest()


def is_wanted(found: Stored, target: Target) -> bool:
    """Whether a cached object has the digest that was asked for, if one was."""
    try:
        return target.sha256 is None or digest_of(found) == target.sha256
    except (Damaged, Missing):
        return False


def wrong_digest(target: Target, actual: str) -> CorruptDataError:
    return CorruptDataError(
        f"{urls.redact(target.url)} has SHA-256 {actual}, not {target.sha256}. Nothing was kept."
        " Check the digest, and the object at its source."
    )
