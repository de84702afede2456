"""`SharedGopStore`: a handle on a GOP store, which may be copied, collected or closed."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable
from operator import index
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from xxhash import xxh3_128_digest

from aiocache._formats.buffers import flatten
from aiocache._process import fork
from aiocache._sizes import GIB, format_size, parse_size
from aiocache.errors import CacheError, EvictedError
from aiocache.stores import budgets
from aiocache.stores.ipc.locks import LockTimeout
from aiocache.stores.log.log import ORDERED_MEMORY, READ_TRIES
from aiocache.stores.log.writer import Writer
from aiocache.video._attachment import Attachment, no_room, stopped
from aiocache.video._catalog import (
    END,
    EVICTED_BYTES,
    LIVE_COUNT,
    REMOVED,
    ROW,
    WHERE,
    GopRef,
    Limits,
)
from aiocache.video._log import Array

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MOST_GOPS = 10_000_000
_READERS_CAPACITY = 65_536
_FRAMES = 1 << 56
_NO_BUDGET = 1 << 62
#: Seconds for which `get_batch` waits for its chance to free data.
_SWEEP_WAIT = 0.05
#: How many arrived references a handle remembers, so as not to count one of them twice.
_REMEMBERED = 4096

_BYTE = np.dtype(np.uint8)
_place = struct.Struct("QQ32s").unpack_from
#: The capacity, the store's id, and the nonce that tells it from a later store with that id.
State = tuple[int, int | str, int]

#: Seconds for which a put waits for the writers' lock.
_LOCK_WAIT = 10.0
_attaching = fork.per_process(threading.RLock)


class SharedGopStore:
    """Groups of pictures in shared memory, for all of a job's processes.

    Make it with `create` and reach it from other processes with `attach`. A handle may also be
    used by threads, inherited by a forked child or pickled.
    """

    capacity: int
    store_id: int | str

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise RuntimeError(
            "SharedGopStore cannot be instantiated directly. Use SharedGopStore.create() in the"
            " main process and SharedGopStore.attach() in its workers."
        )

    @classmethod
    def create(
        cls,
        capacity: int,
        store_id: int | str = 0,
        *,
        max_bytes: int | str | None = None,
        grace_bytes: int | str | None = None,
    ) -> Self:
        """Make a store. It lasts until `cleanup`, or until its last handle has gone.

        Args:
            capacity: How many GOPs it holds before it evicts the least recently used.
            store_id: Tells apart one user's stores on a machine, typically the local rank.
            max_bytes: Also evict when the GOPs take more than this, in bytes or like "2GB".
            grace_bytes: How much evicted data stays readable for references still under way. By
                default 1 GiB, or a third of what /dev/shm has free if that is less.
        """
        limits = Limits(
            _whole(capacity, "capacity", 1, MOST_GOPS),
            _NO_BUDGET if max_bytes is None else parse_size(max_bytes, "max_bytes"),
            default_grace() if grace_bytes is None else parse_size(grace_bytes, "grace_bytes"),
        )
        if not limits.max_bytes:
            raise ValueError("max_bytes=0 would hold nothing. For no byte budget, pass None.")
        store = cls._from_attachment(Attachment(_checked(store_id), limits, join=False), store_id)
        store._creator = os.getpid()
        return store

    @classmethod
    def attach(cls, capacity: int, store_id: int | str = 0) -> Self:
        """Open the store that `create` made with the same arguments."""
        capacity = _whole(capacity, "capacity", 1, MOST_GOPS)
        store = cls._from_attachment(Attachment(_checked(store_id), None, join=True), store_id)
        if store.capacity != capacity:
            store.close()
            raise ValueError(
                f"The GOP store with store_id={store_id!r} has capacity={store.capacity}, not"
                f" {capacity}. Pass what create() was given."
            )
        store._close_when_collected()
        return store

    @classmethod
    def _from_attachment(cls, attachment: Attachment, store_id: int | str) -> Self:
        store, catalog = cls.__new__(cls), attachment.catalog
        store.__setstate__((catalog.limits.capacity, store_id, catalog.nonce))
        store._attachment = attachment
        return store

    def __getstate__(self) -> State:
        return self.capacity, self.store_id, self._nonce

    def __setstate__(self, state: State) -> None:
        self.capacity, self.store_id, self._nonce = state
        self._attachment: Attachment | None = None
        self._creator = 0
        self._closed = False
        self._arrived: dict[int, str] = {}
        self._arrived_before: dict[int, str] = {}
        self._hits = self._misses = self._puts = self._evictions = 0

    def __repr__(self) -> str:
        return f"<SharedGopStore capacity={self.capacity} store_id={self.store_id!r}>"

    def _attached(self) -> Attachment:
        """A copy of a handle, forked or pickled, attaches on its first use."""
        if self._closed:
            raise CacheError("This GOP store's handle has been closed. Call create() or attach().")
        if self._attachment is None or self._attachment.closed:
            with _attaching():
                if self._attachment is None or self._attachment.closed:
                    self._attachment = self._reattach()
                    self._close_when_collected()
        if self._attachment.catalog.words[REMOVED]:
            raise self._gone()
        return self._attachment

    def _reattach(self) -> Attachment:
        try:
            attachment = Attachment(self.store_id, None, join=True)
        except FileNotFoundError:
            raise self._gone() from None
        if attachment.catalog.nonce != self._nonce:
            attachment.close()
            raise self._gone()
        return attachment

    def _close_when_collected(self) -> None:
        if self._attachment is not None:
            fork.close_with(self, self._attachment, self._attachment.close)

    def _gone(self) -> CacheError:
        return CacheError(
            f"The GOP store with store_id={self.store_id!r} has been removed, by cleanup() or when"
            " its last handle closed. Call create() for a new one."
        )

    def _change(self, action: Callable[[Writer], Any]) -> Any:
        """It waits in short turns, to notice a `close` by another thread."""
        deadline = time.monotonic() + _LOCK_WAIT
        while time.monotonic() < deadline:
            with contextlib.suppress(LockTimeout):
                result = self._attached().writer.change(action, 0.25)
                if result is None:
                    self._attached()  # Raises if that is because the store has gone.
                return result
        raise stopped()

    def _digest(self, video_path: str | os.PathLike[str]) -> bytes:
        path = os.fspath(video_path)
        name = path.encode("utf-8", "surrogatepass") if isinstance(path, str) else path
        return xxh3_128_digest(name, self._nonce)

    def _max_bytes(self) -> int:
        return self._attached().catalog.limits.max_bytes

    def put(
        self,
        video_path: str | os.PathLike[str],
        first_frame_id: int,
        gop_len: int,
        data: ReadableBuffer | np.ndarray[Any, Any],
    ) -> GopRef:
        """Store the raw bytes of any array or buffer. If the store has this GOP already, it keeps
        that copy."""
        attachment, video, raw = self._attached(), self._digest(video_path), _raw(data)
        first = _whole(first_frame_id, "first_frame_id", 0, _FRAMES)
        length = _whole(gop_len, "gop_len", 1, _FRAMES)
        if len(raw) > (budget := self._max_bytes()):
            raise ValueError(
                f"A GOP of {len(raw):,} bytes cannot fit in max_bytes={budget:,}. Raise max_bytes=."
            )
        put = functools.partial(
            attachment.writer.put, video=video, first=first, length=length, data=raw
        )
        try:
            ref, evicted = self._change(put)
        except OSError:
            try:
                self._change(attachment.writer.make_space)
                ref, evicted = self._change(put)
            except OSError as error:
                with contextlib.suppress(OSError):
                    self._change(attachment.writer.make_space)  # What the failed write took.
                raise no_room(error) from None
        if evicted is not None:
            self._puts += 1
            self._evictions += evicted
        return ref  # type: ignore[no-any-return]

    def lookup(self, video_path: str | os.PathLike[str], frame_id: int) -> GopRef | None:
        """A GOP of the video that holds the frame, or None. It takes no lock."""
        attachment = self._attachment
        if attachment is None or attachment.closed or attachment.catalog.words[REMOVED]:
            attachment = self._attached()
        try:
            video = xxh3_128_digest(video_path.encode(), self._nonce)  # type: ignore[union-attr]
        except (AttributeError, UnicodeError):
            video = self._digest(video_path)
        ref = attachment.catalog.find(video, index(frame_id))
        if ref is not None and (ORDERED_MEMORY or attachment.log.confirms(ref, video)):
            self._hits += 1
            return ref
        self._misses += 1
        return None

    def _lookup_again(self, video_path: str, frame_id: int) -> GopRef | None:
        """After a miss that has been counted."""
        ref = self.lookup(video_path, frame_id)
        self._misses -= 1
        return ref

    def read(self, ref: GopRef) -> Array:
        """The GOP's bytes, read-only. The array stays valid whatever the store does."""
        attachment = self._attachment
        if attachment is None or attachment.closed or attachment.catalog.words[REMOVED]:
            attachment = self._attached()
        catalog = attachment.catalog
        try:
            token = ref.shm_name
            row = int(token[24:], 16)
            if catalog.start <= row <= catalog.words[END] - ROW:
                # The token is read last: if it is still there, so was the place.
                where, size, found = _place(catalog.memory, 8 * (row + WHERE))
                if found == token.encode():
                    log, segment, offset = attachment.log, where >> 32, where & 0xFFFFFFFF
                    if len(data := log.areas[segment][offset : offset + size]) == size:
                        return np.frombuffer(log.private_view(segment, offset, data), _BYTE)
        except (AttributeError, KeyError, TypeError, ValueError):
            pass
        return self._read_by_index(attachment, ref)

    def _read_by_index(self, attachment: Attachment, ref: GopRef) -> Array:
        if not isinstance(ref, GopRef) or not isinstance(ref.shm_name, str):
            raise TypeError(
                f"Expected one GopRef from put() or lookup(), not {ref!r:.100}. Give a DataLoader"
                " collate_fn=list, so that it leaves references whole."
            )
        catalog = attachment.catalog
        for _ in range(READ_TRIES):  # A writer may be moving it.
            if not catalog.row_of(ref.shm_name):
                raise self._evicted(ref)
            if (array := attachment.log.array(bytes.fromhex(ref.shm_name))) is not None:
                return array
        self._attached()
        if not catalog.row_of(ref.shm_name):
            raise self._evicted(ref)
        raise CacheError(
            f"The store holds {ref}, but its file in /dev/shm cannot be opened. Check that nothing"
            " has deleted it, and that this process is within `ulimit -n`."
        )

    def _evicted(self, ref: GopRef) -> EvictedError:
        catalog = self._attached().catalog
        if not catalog.issued(ref.shm_name):
            return EvictedError(
                f"{ref} is not from this GOP store. Read it from the store that gave it."
            )
        return EvictedError(
            f"The GOP of frames {ref.first_frame_id} to {ref.first_frame_id + ref.gop_len - 1} was"
            " evicted and has been freed. If its reference was still on its way to the main"
            f" process, raise grace_bytes= (now {format_size(catalog.limits.grace_bytes)}) or"
            f" capacity (now {self.capacity}). If it had been through get_batch(), look it up"
            " again."
        )

    def get_batch(self, refs: Iterable[GopRef]) -> list[Array]:
        """`read` for each, in order. It also tells the store that these references have arrived,
        and frees the evicted GOPs that have no reference still in transit."""
        if isinstance(refs, GopRef):
            raise TypeError("get_batch() takes a list of references. For one, pass [ref].")
        attachment, refs = self._attached(), list(refs)
        arrays = [self.read(ref) for ref in refs]
        rows = {self._note_arrival(attachment, ref.shm_name) for ref in refs} - {0}
        if attachment.catalog.words[EVICTED_BYTES] or attachment.log.has_retired():
            with contextlib.suppress(LockTimeout, OSError):  # The next call will do it.
                sweep = functools.partial(attachment.writer.sweep, arrived=rows)
                attachment.writer.change(sweep, _SWEEP_WAIT)
        return arrays

    def _note_arrival(self, attachment: Attachment, token: str) -> int:
        """Each look-up makes its own token object, and pickling keeps them apart. So one reference
        that is listed twice does not settle what another is owed."""
        row = attachment.catalog.row_of(token)
        if row and id(token) not in self._arrived and id(token) not in self._arrived_before:
            if len(self._arrived) >= _REMEMBERED:
                self._arrived_before, self._arrived = self._arrived, {}
            self._arrived[id(token)] = token
            attachment.catalog.settle(row)
        return row

    def get_stats(self) -> dict[str, Any]:
        """This handle's counts, and how many GOPs the store holds."""
        used = self._attached().catalog.words[LIVE_COUNT]
        hits, misses = self._hits, self._misses
        return {
            "hits": hits,
            "misses": misses,
            "hit_rate": hits / (hits + misses) if hits else 0.0,
            "puts": self._puts,
            "evictions": self._evictions,
            "pool_usage": f"{used}/{self.capacity}",
        }

    def reset_stats(self) -> None:
        self._attached()
        self._hits = self._misses = self._puts = self._evictions = 0

    def close(self) -> None:
        """Detach this handle. The store is freed when its last handle closes."""
        self._closed, attachment, self._attachment = True, self._attachment, None
        if attachment is not None:
            attachment.close()

    def cleanup(self) -> None:
        """Remove the store, for every process. Arrays already read stay valid."""
        attachment = self._attachment
        try:
            with contextlib.suppress(CacheError):  # It has gone already.
                if attachment is None or attachment.closed:
                    attachment = self._reattach()
                with contextlib.closing(attachment):
                    attachment.remove()
        finally:
            self.close()

    def __enter__(self) -> Self:
        self._attached()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._creator == os.getpid():
            self.cleanup()
        else:
            self.close()


def shared_by_readers(directory: os.PathLike[str]) -> SharedGopStore:
    """The store of the readers that were given none: whoever comes first makes it."""
    store_id, size = f"readers of {os.fspath(directory)}", max(default_grace() // 2, 1)
    attachment = Attachment(store_id, Limits(_READERS_CAPACITY, size, size), join=True)
    store = SharedGopStore._from_attachment(attachment, store_id)
    store._close_when_collected()
    return store


def default_grace() -> int:
    return min(GIB, budgets.default_shared())


def _whole(value: int, name: str, least: int, most: int) -> int:
    try:
        number = index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.") from None
    if not least <= number <= most:
        raise ValueError(f"{name}={number} is out of range. Give {least} to {most:,}.")
    return number


def _checked(store_id: int | str) -> int | str:
    return (
        store_id if isinstance(store_id, str) else _whole(store_id, "store_id", -_FRAMES, _FRAMES)
    )


def _raw(data: Any) -> bytes | memoryview:
    if hasattr(data, "__array__") and not (array := np.asarray(data)).dtype.hasobject:
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return flatten(data)
