from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import json
import operator
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from aiocache._core.client import Client, keys
from aiocache._process import fork
from aiocache._process.threads import map_unordered
from aiocache._sizes import MIB
from aiocache._sync import SyncCache
from aiocache.errors import CacheError, CacheWarning, EvictedError, FetchError, FormatError
from aiocache.fetchers.urls import Url
from aiocache.video import _parameters
from aiocache.video._catalog import GopRef
from aiocache.video._file import Replaced, VideoFile
from aiocache.video._index import GOP_FORMAT, INDEX_FORMAT, Gop, Picture, Span, VideoIndex
from aiocache.video._store import SharedGopStore, shared_by_readers

T = TypeVar("T")

#: Bytes of parsed indexes that a process keeps, at 24 a frame.
_INDEXES_KEPT = 32 * MIB
#: GOPs that one call fetches and decodes at a time.
_AT_ONCE = 8
#: A whole download takes one, and so may a bad copy.
_TRIES = 4
_opening = fork.per_process(threading.RLock)


class VideoReader:
    """Random frames of MP4, MOV, Matroska and WebM videos, local or remote. It needs PyAV.

    It is safe in threads and across fork, and it pickles.

    Args:
        cache: Keeps the videos' indexes and the ranges read. By default, the default cache.
        store: Keeps the GOPs. By default, one that all readers of this cache share.
    """

    def __init__(
        self, *, cache: SyncCache | None = None, store: SharedGopStore | None = None
    ) -> None:
        _with_pyav("_packets")
        for name, given, kind in (("cache", cache, SyncCache), ("store", store, SharedGopStore)):
            if not isinstance(given, kind | None):
                raise TypeError(f"{name}= takes a {kind.__name__}, not {type(given).__name__}.")
        self.__setstate__((SyncCache() if cache is None else cache, store, cache is None))
        if not fork.is_loader_worker():  # A worker is in its parent's job.
            Client.of(self._cache).begin_job()
        # Attaching now keeps the GOPs between one epoch's workers and the next's.
        self._store()

    def __getstate__(self) -> tuple[SyncCache, SharedGopStore | None, bool]:
        return self._cache, self._given_store, self._owns_cache

    def __setstate__(self, state: tuple[SyncCache, SharedGopStore | None, bool]) -> None:
        self._cache, self._given_store, self._owns_cache = state
        self._own_store: tuple[int, SharedGopStore] | None = None
        self._indexes: dict[str, VideoIndex] = {}
        self._index_bytes = 0
        self._refusals = itertools.count()
        self._closed = False

    def _store(self) -> SharedGopStore:
        if self._closed:
            raise CacheError("This VideoReader has been closed. Make a new one.")
        if self._given_store is not None:
            return self._given_store
        with _opening():
            if self._own_store is None or self._own_store[0] != fork.generation():
                self._own_store = fork.generation(), shared_by_readers(self._cache.directory)
            return self._own_store[1]

    def frame_count(self, url: Url) -> int:
        """How many frames the video has. Of MP4 and MOV only the index is read. A Matroska or WebM
        file is downloaded whole."""
        return self._with_file(url, self._index).frame_count

    def gop(self, url: Url, frame_id: int) -> GopRef:
        """A reference to the GOP that holds the frame, demuxed now if no process has done it."""
        frame = operator.index(frame_id)

        def find(file: VideoFile) -> GopRef:
            ref = self._store().lookup(_stored_as(file), frame)
            return ref or self._demux(file, frame)

        return self._with_file(url, find)

    def decode(self, ref: GopRef, frame_ids: Iterable[int]) -> list[Picture]:
        """RGB arrays of shape (height, width, 3), for frames of the GOP. `frame_ids` count from the
        start of the video, and may come in any order."""
        gop, frames = Gop.parse(self._store().read(ref).data), _numbers(frame_ids)
        if gop is None:
            raise ValueError(f"{ref} was not stored by a VideoReader. Pass one from its gop().")
        for frame in frames:
            if not 0 <= frame - ref.first_frame_id < ref.gop_len:
                raise IndexError(
                    f"Frame {frame} is not in this GOP of {gop.video}, which holds frames"
                    f" {ref.first_frame_id} to {ref.first_frame_id + ref.gop_len - 1}. Get its own"
                    " with gop()."
                )
        return _in_order(_with_pyav("_decoding").decode(gop, set(frames)), frames) if frames else []

    def frames(self, url: Url, frame_ids: Iterable[int]) -> list[Picture]:
        """`decode` for any frames of a video. Their GOPs are fetched and decoded concurrently."""
        frames = _numbers(frame_ids)
        return _in_order(self._with_file(url, functools.partial(self._pictures, frames)), frames)

    def _pictures(self, frames: list[int], file: VideoFile) -> dict[int, Picture]:
        groups: dict[Span, set[int]] = {}
        index = self._index(file)
        for frame in frames:
            groups.setdefault(_span_of(index, file, frame), set()).add(frame)

        def decode(span: Span) -> Any:
            return _with_pyav("_decoding").decode(self._load(file, index, span), groups[span])

        parts = map_unordered(decode, groups, _AT_ONCE)
        return {frame: picture for part in parts for frame, picture in part.items()}

    def _load(self, file: VideoFile, index: VideoIndex, span: Span) -> Gop:
        store = self._store()
        ref = store.lookup(_stored_as(file), span.first_frame)
        while True:
            if ref is None:
                with self._claimed(file, span) as ref:
                    if ref is None:
                        return self._try_to_store(file, span, self._cut(file, index, span))
            with contextlib.suppress(EvictedError):
                if gop := Gop.parse(store.read(ref).data):
                    return gop
            ref = None

    def _try_to_store(self, file: VideoFile, span: Span, gop: Gop) -> Gop:
        """The caller has the GOP itself, so a store that refuses it costs only speed."""
        try:
            self._put(file, span, gop)
        except (CacheError, ValueError) as error:
            if next(self._refusals) == 0:
                message = f"A GOP was not kept, so it will be demuxed again. {error}"
                warnings.warn(message, CacheWarning, stacklevel=1)
        return gop

    def _demux(self, file: VideoFile, frame: int) -> GopRef:
        index = self._index(file)
        span = _span_of(index, file, frame)
        if (size := index.size_of(span)) > (most := self._store()._max_bytes()):
            raise ValueError(
                f"The GOP of frame {frame} in {file.name} takes {size:,} bytes, and the store has"
                f" max_bytes={most:,}. Pass a larger store=, or use frames()."
            )
        with self._claimed(file, span) as ref:
            return ref or self._put(file, span, self._cut(file, index, span))

    @contextlib.contextmanager
    def _claimed(self, file: VideoFile, span: Span) -> Iterator[GopRef | None]:
        """Be the one who demuxes the GOP. Gives its reference if another has just done so."""
        store, video = self._store(), _stored_as(file)
        with Client.of(self._cache).claim_blocking(
            keys.of_value(f"{video} {span.first_frame} {store.store_id}")
        ):
            yield store._lookup_again(video, span.first_frame)

    def _cut(self, file: VideoFile, index: VideoIndex, span: Span) -> Gop:
        with file.unchanged():
            gop = index.cut(span, file.name, file.read)
            name, first = gop.codec.name, gop.data[: gop.packets[1, 0]]
            if not (span.start and _parameters.may_change(name)):
                return gop
            own = _parameters.announced(name, bytes.fromhex(gop.codec.extradata), first)
            if _parameters.are_all(name, own or []):
                return gop
            since, units = index.extradata_at(span.start)[0], dict[str, None]()
            for position, unit in self._announcements(file, index):
                if since <= position < span.start:
                    units.pop(unit, None)
                    units[unit] = None
            return gop.after(bytes.fromhex("".join(units))) if units else gop

    def _announcements(self, file: VideoFile, index: VideoIndex) -> list[tuple[int, str]]:
        def make() -> bytes:
            return json.dumps(_parameters.in_keyframes(index, file.read_many)).encode()

        try:
            raw = self._cache.get_or_put(f"{INDEX_FORMAT!r} parameters {file.identity}", make)
        except FetchError:
            if not file.is_offline:
                raise
            message = f"Offline, {file.name} cannot be searched for changes of codec parameters."
            warnings.warn(message, CacheWarning, stacklevel=1)
            return []
        found: list[tuple[int, str]] = json.loads(raw)
        return found

    def _put(self, file: VideoFile, span: Span, gop: Gop) -> GopRef:
        return self._store().put(_stored_as(file), span.first_frame, span.length, gop.to_bytes())

    def _with_file(self, url: Url, work: Callable[[VideoFile], T]) -> T:
        self._store()
        for _ in range(_TRIES - 1):
            file = VideoFile(self._cache, url)
            try:
                return work(file)
            except Replaced:
                continue
            except FormatError:
                if not file.was_a_bad_copy:
                    raise
        return work(VideoFile(self._cache, url))

    def _index(self, file: VideoFile) -> VideoIndex:
        if (index := self._indexes.get(file.identity)) is not None:
            return index

        def make() -> Any:
            with file.unchanged():
                return _with_pyav("_packets").index(file)

        index = VideoIndex(self._cache.get_or_put(f"{INDEX_FORMAT!r} {file.identity}", make))
        if self._index_bytes > _INDEXES_KEPT:
            self._indexes, self._index_bytes = {}, 0
        self._indexes[file.identity] = index
        self._index_bytes += index.size + 2048
        return index

    def close(self) -> None:
        """Close the cache and the store if the reader opened them itself."""
        self._closed = True
        if self._own_store is not None:
            self._own_store[1].close()
        if self._owns_cache:
            self._cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _with_pyav(module: str) -> Any:
    try:
        return importlib.import_module(f"aiocache.video.{module}")
    except ModuleNotFoundError as error:
        if error.name != "av":
            raise
        raise ModuleNotFoundError(
            'VideoReader needs PyAV: pip install "aiocache-loader[video]"', name="av"
        ) from None


def _stored_as(file: VideoFile) -> str:
    return f"{GOP_FORMAT!r} {file.identity}"


def _span_of(index: VideoIndex, file: VideoFile, frame: int) -> Span:
    if not 0 <= frame < index.frame_count:
        raise IndexError(
            f"Frame {frame} is out of range: {file.name} has {index.frame_count} frames, 0 to"
            f" {index.frame_count - 1}."
        )
    return index.span_of(frame)


def _numbers(frame_ids: Iterable[int]) -> list[int]:
    try:
        return [operator.index(frame) for frame in frame_ids]
    except TypeError as error:
        raise TypeError(
            f"frame_ids must be a list of integers ({error}). For one frame, pass [frame_id]."
        ) from None


def _in_order(pictures: dict[int, Picture], frames: list[int]) -> list[Picture]:
    """A frame asked for twice comes as two arrays, since callers change them in place."""
    unused = dict(pictures)
    return [unused.pop(frame) if frame in unused else pictures[frame].copy() for frame in frames]
