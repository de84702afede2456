"""From a GOP to its pictures, each the one that a sequential decode gives under that number.

It is the decoder that orders frames. So they are counted as they come out of it, unless the GOP's
timestamps are sound: then whatever is not needed can be left out.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import av
import numpy as np

from aiocache.errors import FormatError
from aiocache.video._index import EARLIER, LATER, Codec, Gop, Picture


class _Unsound(Exception):
    """Why the frames cannot be told."""


def decode(gop: Gop, wanted: Collection[int]) -> dict[int, Picture]:
    try:
        frames = (gop.codec.is_timed and _by_time(gop, wanted)) or _by_count(gop, wanted)
        return {
            number: _upright(frame.to_ndarray(format="rgb24"), gop.codec.turn)
            for number, frame in frames.items()
        }
    except (av.FFmpegError, _Unsound) as error:
        problem = getattr(error, "strerror", error)
    raise FormatError(
        f"frame {min(wanted)} cannot be decoded ({problem}). The video is damaged, or its keyframes"
        " cannot start a decode. Replace or re-encode it, and then give its URL to"
        " cache.invalidate().",
        file=gop.video,
        offset=int(gop.packets[0, 0]),
    )


def _by_time(gop: Gop, wanted: Collection[int]) -> dict[int, Any] | None:
    """None if the decoder disagrees with the timestamps."""
    numbers, found, last = gop.packets[2].tolist(), {}, -1
    needed = {position for position, number in enumerate(numbers) if number in wanted}
    # In HEVC a "non-reference" picture may yet be needed by a higher temporal layer.
    only = needed if gop.codec.name == "h264" else None
    for frame in run(new_decoder(gop.codec), gop, max(needed) + 1, only):
        if (number := numbers[_sound(frame).pts]) >= 0:
            if number < last:
                return None
            found.update({number: frame} if number in wanted else {})
            last = number
    return found if len(found) == len(wanted) else None


def _by_count(gop: Gop, wanted: Collection[int]) -> dict[int, Any]:
    """Where frames are reordered, the count is believed only once all have come."""
    decoder, kinds, found = new_decoder(gop.codec), gop.packets[2].tolist(), {}
    own = [position for position, kind in enumerate(kinds) if kind >= 0]
    first, count = min(map(kinds.__getitem__, own)), 0
    has_neighbours = EARLIER in kinds or LATER in kinds
    for frame in run(decoder, gop, len(kinds)):
        if (kind := kinds[frame.pts]) < 0:
            if (kind == EARLIER and count) or (kind == LATER and count < len(own)):
                raise _Unsound("its timestamps put frames on the wrong side of a keyframe")
            continue
        is_in_order = not (decoder.has_b_frames or has_neighbours or gop.codec.reordered)
        if is_in_order and own[count : count + 1] != [frame.pts]:
            break
        found.update({first + count: frame} if first + count in wanted else {})
        _sound(frame)
        count += 1
        if is_in_order and len(found) == len(wanted):
            return found
    if count != len(own):
        raise _Unsound(f"the decoder gave {count} of the {len(own)} frames after its keyframe")
    return found


def _sound(frame: Any) -> Any:
    if frame.is_corrupt:  # A frame that is shown earlier may refer to this one.
        raise _Unsound("the decoder found errors in it, or in a frame that it may need")
    return frame


def _upright(picture: Picture, turn: list[float]) -> Picture:
    """To the nearest quarter turn, and mirrored if the matrix says so."""
    a, b, c, d = turn
    if abs(b) > abs(a):
        picture, a, d = picture.transpose(1, 0, 2), c, b
    return np.ascontiguousarray(picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


def new_decoder(codec: Codec) -> Any:
    decoder: Any = av.CodecContext.create(codec.name, "r")
    decoder.extradata = bytes.fromhex(codec.extradata) or None
    for name, value in codec.settings.items():
        setattr(decoder, name, value)
    decoder.thread_count = 1  # The caller's workers and threads already fill the cores.
    if codec.reordered and codec.name == "h264":
        # Else it guesses how far frames are reordered, and drops those that prove it wrong.
        decoder.options = {"strict": "strict"}
    return decoder


def run(decoder: Any, gop: Gop, stop: int, only: Collection[int] | None = None) -> Iterator[Any]:
    """A frame's `pts` is the position of its packet. With `only`, those at other positions are
    decoded just if something may refer to them."""
    at = 0
    for position, size in enumerate(gop.packets[1, :stop].tolist()):
        packet: Any = av.Packet(size)  # A copy, with the padding that decoders read into.
        packet.update(gop.data[at : at + size])
        packet.pts, at = position, at + size
        if only is not None:
            decoder.skip_frame = "DEFAULT" if position in only else "NONREF"
        yield from decoder.decode(packet)
    yield from decoder.decode(None)
