"""References: handing a cached object to another process without sending its bytes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from aiocache._core.keys import Target
from aiocache._core.operations import Operations
from aiocache._sizes import MIB
from aiocache.errors import EvictedError
from aiocache.fetchers.urls import Url, redact


@dataclass(frozen=True, slots=True, repr=False)
class Ref:
    """Stands for `size` bytes that `url` had. `resolve` turns it back into them."""

    url: str
    size: int
    _content: int
    #: The stored copy that was hashed. While it is still there, it need not be hashed again.
    _copy: int | None

    def __repr__(self) -> str:
        return f"Ref({redact(self.url)!r}, size={self.size})"


async def make(operations: Operations, url: Url) -> Ref:
    target = operations.target(url)
    tiers = operations.handle.attach()
    version = tiers.version(target.key) if target.key else None
    before = _copy_of(operations, target)
    view = _quick_view(operations, target, in_place=True)
    view = await operations.view(url) if view is None else view
    content = await _hash(operations, view)
    after = _copy_of(operations, target)
    is_same = after is not None and before in (None, after) and tiers.version(target.key) == version
    return Ref(target.url, len(view), content, after if is_same else None)


async def resolve(operations: Operations, refs: Iterable[Ref]) -> list[memoryview]:
    if isinstance(refs, Ref):
        raise TypeError("This takes an iterable of references. For one, pass [ref].")
    refs = list(refs)
    if stranger := [ref for ref in refs if not isinstance(ref, Ref)]:
        raise TypeError(f"resolve takes what `ref` returns, not {type(stranger[0]).__name__}.")
    targets = [operations.target(ref.url) for ref in refs]
    found = [_quick_view(operations, target) for target in targets]
    evicted = [target.url for target, view in zip(targets, found, strict=True) if view is None]
    if len(evicted) > 1:
        operations.hint(evicted)
    views = []
    for ref, target, view in zip(refs, targets, found, strict=True):
        view = await operations.view(ref.url) if view is None else view
        same_copy = ref._copy is not None and _copy_of(operations, target) == ref._copy
        if len(view) != ref.size or not (
            same_copy or await _hash(operations, view) == ref._content
        ):
            raise EvictedError(
                f"{redact(ref.url)} has changed since the reference to it was made, and the old"
                " bytes are no longer cached. Make a new reference."
            )
        views.append(view)
    return views


def _quick_view(
    operations: Operations, target: Target, *, in_place: bool = False
) -> memoryview | None:
    tiers = operations.handle.attach()
    return tiers.view_quick(target.key, target.since, in_place) if target.key else None


def _copy_of(operations: Operations, target: Target) -> int | None:
    shared = operations.handle.attach().shared
    if shared is None or not target.key or (place := shared.find(target.key)) is None:
        return None
    entry = shared.entry_at(place.slot, target.key, with_data=False)
    return None if entry is None else entry.checksum


async def _hash(operations: Operations, view: memoryview) -> int:
    if len(view) <= MIB:
        return xxh3_64_intdigest(view)
    return await operations.runner.blocking(xxh3_64_intdigest, view)
