"""A video's index, and a GOP cut out of it. No I/O, and both are stored formats.

Frames are numbered in the order in which a sequential decode shows them, and each belongs to the
last keyframe shown at or before it. In an open GOP, the frames shown just before a keyframe are
stored after it and need both it and the GOP before. So a GOP's packets run from its keyframe to its
last frame, which may take in the next keyframe.
"""

from __future__ import annotations

import bisect
import json
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiocache._sizes import GIB, MIB, format_size
from aiocache.errors import FormatError

Picture = NDArray[np.uint8]

INDEX_FORMAT, GOP_FORMAT = b"AIOVIDX2", b"AIOVGOP2"
#: In place of a frame number, for a packet that is decoded only for the sake of others: one that is
#: never shown, or is shown in the GOP before or the one after.
HIDDEN, EARLIER, LATER = -1, -2, -3
#: Packets further apart than this, with other tracks between them, are read separately.
_GAP = MIB
#: A GOP is read whole into memory.
LARGEST_GOP = GIB

_HEAD = struct.Struct("<8sQQQ")

Numbers = NDArray[np.int64]
#: From the packet at this position on, the decoder needs this `extradata`.
Change = tuple[int, str]


class Codec(NamedTuple):
    """What a decoder must be told."""

    name: str
    extradata: str
    #: Attributes of its context, such as the size and the container's word on colours.
    settings: dict[str, int | str]
    #: Whether the timestamps show that frames are stored out of order.
    reordered: bool
    #: The first two numbers of the first two rows of the container's display matrix.
    turn: list[float]
    #: For one GOP: whether its timestamps show that, and are even enough to be believed.
    is_timed: bool = False


class Gop(NamedTuple):
    video: str
    codec: Codec
    #: One column each per packet: its offset in the file, its size and its frame.
    packets: Numbers
    data: memoryview

    @classmethod
    def read(
        cls, video: str, codec: Codec, packets: Numbers, read: Callable[[int, int], bytes]
    ) -> Gop:
        if (size := int(packets[1].sum())) > LARGEST_GOP:
            raise FormatError(
                f"this GOP takes {format_size(size)}, and the limit is {format_size(LARGEST_GOP)}."
                " Re-encode the video with more keyframes.",
                file=video,
                offset=int(packets[0, 0]),
            )
        return cls(video, codec, packets, _gather(packets, read))

    def after(self, parameters: bytes) -> Gop:
        """With these at the start of its first packet."""
        packets = self.packets.copy()
        packets[1, 0] += len(parameters)
        return self._replace(packets=packets, data=memoryview(parameters + self.data))

    def to_bytes(self) -> bytes:
        return _pack(GOP_FORMAT, [self.video, self.codec], self.packets, self.data)

    @classmethod
    def parse(cls, raw: memoryview) -> Gop | None:
        if raw[:8] != GOP_FORMAT:
            return None
        (video, codec), packets, data = _unpack(raw)
        return cls(video, Codec(*codec), packets.reshape(3, -1), data)


class Span(NamedTuple):
    """A GOP's frames, and the packets that it takes to decode them."""

    first_frame: int
    length: int
    start: int
    stop: int
    is_timed: int


class VideoIndex:
    def __init__(self, raw: bytes) -> None:
        (codec, packets, self._changes), numbers, _ = _unpack(memoryview(raw))
        self.codec = Codec(*codec)
        self.size = len(raw)
        self._packets = numbers[: 3 * packets].reshape(3, -1)
        self._spans = numbers[3 * packets :].reshape(5, -1)
        self.frame_count = int(self._spans[1].sum())

    def span_of(self, frame: int) -> Span:
        number = np.searchsorted(self._spans[0], frame, "right") - 1
        return Span(*self._spans[:, number].tolist())

    def size_of(self, span: Span) -> int:
        return int(self._packets[1, span.start : span.stop].sum())

    def keyframes(self) -> list[tuple[int, int, int]]:
        """The position, offset and size of each that another follows."""
        positions = self._spans[2, :-1]
        return list(zip(positions.tolist(), *self._packets[:2, positions].tolist(), strict=True))

    def extradata_at(self, position: int) -> Change:
        made = bisect.bisect_right(self._changes, position, key=lambda change: change[0])
        return tuple(self._changes[made - 1]) if made else (0, self.codec.extradata)

    def cut(self, span: Span, video: str, read: Callable[[int, int], bytes]) -> Gop:
        packets = self._packets[:, span.start : span.stop].copy()
        frames = packets[2]
        frames[(frames >= 0) & (frames < span.first_frame)] = EARLIER
        frames[frames >= span.first_frame + span.length] = LATER
        extradata = self.extradata_at(span.start)[1]
        codec = self.codec._replace(extradata=extradata, is_timed=bool(span.is_timed))
        return Gop.read(video, codec, packets, read)


def _gather(packets: Numbers, read: Callable[[int, int], bytes]) -> memoryview:
    """The packets' bytes end to end, in as few reads as is reasonable."""
    starts, stops = packets[0], packets[0] + packets[1]
    gaps = starts[1:] - stops[:-1]
    parts = []
    for run in np.split(np.arange(len(starts)), np.flatnonzero((gaps < 0) | (gaps > _GAP)) + 1):
        base = int(starts[run[0]])
        data = memoryview(read(base, int(stops[run[-1]])))
        parts += [data[starts[n] - base : stops[n] - base] for n in run]
    return memoryview(b"".join(parts))


def build_index(
    codec: Codec,
    changes: list[Change],
    places: Numbers,
    times: Numbers,
    keys: Numbers,
    shown: NDArray[np.bool_],
) -> bytes:
    """From each packet's offset and size, time and visibility, and the keyframes' positions."""
    positions = np.arange(len(times))
    owners = np.maximum(np.searchsorted(keys, positions, "right") - 1, 0)
    owners -= (times < times[keys[owners]]) & (owners > 0)
    visible = positions[shown]
    in_order = visible[np.lexsort((times[visible], owners[visible]))]
    frames = np.full(len(times), HIDDEN)
    frames[in_order] = np.arange(len(in_order))
    gops, firsts, lengths = np.unique(owners[in_order], return_index=True, return_counts=True)
    starts = np.where(gops > 0, keys[gops], 0)
    ends = np.append(keys, len(times))[gops + 1]
    stops = np.maximum(np.maximum.reduceat(in_order, firsts) + 1, ends)
    timed = [codec.reordered and _is_timed(times[a:b]) for a, b in zip(starts, stops, strict=True)]
    for number in np.flatnonzero(stops[:-1] > ends[:-1]):
        if not timed[number + 1]:  # Only the decoder can tell which of its frames are this one's.
            stops[number], timed[number] = max(stops[number], ends[number + 1]), False
    numbers = np.concatenate([*places, frames, firsts, lengths, starts, stops, timed])
    return _pack(INDEX_FORMAT, [codec, len(times), changes], numbers, memoryview(b""))


def _is_timed(times: Numbers) -> bool:
    """Tools that join or repair clips leave times that tie, crowd, or only count the packets."""
    steps = np.diff(np.sort(times))
    return bool((np.diff(times) < 0).any() and 2 * steps.max() < 3 * steps.min())


def _pack(magic: bytes, description: object, numbers: Numbers, data: memoryview) -> bytes:
    text = json.dumps(description).encode()
    text += b" " * (-len(text) % 8)
    head = _HEAD.pack(magic, len(text), numbers.size, len(data))
    return b"".join([head, text, numbers.astype("<i8").tobytes(), data])


def _unpack(raw: memoryview) -> tuple[list, Numbers, memoryview]:  # type: ignore[type-arg]
    _, text_size, count, data_size = _HEAD.unpack_from(raw)
    at = _HEAD.size + text_size
    description = json.loads(bytes(raw[_HEAD.size : at]))
    return description, np.frombuffer(raw, "<i8", count, at), raw[len(raw) - data_size :]
