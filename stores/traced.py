"""The tiers of a handle that traces. A subclass, so that other handles pay nothing."""

from __future__ import annotations

from aiocache import _trace
from aiocache._trace import DISK, HIT, MEMORY, SHARED, emit
from aiocache.stores.blobs.blob import Blob
from aiocache.stores.ipc.control_block import is_value
from aiocache.stores.log.records import Entry
from aiocache.stores.session import TierConfig
from aiocache.stores.tiers import Tiers


class TracedTiers(Tiers):
    """Reads of the user's own values are left out: no download stands behind their misses."""

    def __init__(self, config: TierConfig, *, quiet: bool = False) -> None:
        self.trace_id = _trace.serial()
        super().__init__(config, quiet=quiet)

    def get_quick(self, key: bytes, since: float) -> Entry | None:
        entry = self.peek_quick(key, since)
        if entry is not None and not key[15] & 1:
            held = self.memory.entries.get(key)
            tier = MEMORY if held and held[0] is entry else SHARED
            emit(HIT, tier, self.trace_id, key, len(entry.data))
        return entry

    def view_quick(self, key: bytes, since: float) -> memoryview | None:
        view = Tiers.view_quick(self, key, since)
        if view is not None and not key[15] & 1:
            held = self.memory.entries.get(key)
            tier = MEMORY if held and held[0].data is view.obj else SHARED
            emit(HIT, tier, self.trace_id, key, len(view))
        return view

    def get_slow(self, key: bytes, since: float, *, partial: bool = False) -> Entry | Blob | None:
        found = self.peek_slow(key, since, partial=partial)
        if found is None or is_value(key):
            return found
        if isinstance(found, Entry):
            emit(HIT, DISK, self.trace_id, key, len(found.data))
        elif found.is_complete():
            emit(
                HIT, DISK if found.log is self.disk else SHARED, self.trace_id, key, found.size or 0
            )
        return found

    def close(self, *, hurry: bool = False) -> None:
        super().close(hurry=hurry)
        emit(_trace.DETACH, 0, self.trace_id)
