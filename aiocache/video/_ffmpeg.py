"""All that needs PyAV: listing a video's packets, and decoding a GOP."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from aiocache.errors import FormatError
from aiocache.video import _index
from aiocache.video._file import VideoFile
from aiocache.video._index import Change, Codec, Gop, Numbers
from aiocache.video._mp4 import MOST_TABLES, SparseMp4

_COLOURS = ("colorspace", "color_range", "color_primaries", "color_trc")
_SETTINGS = ("width", "height", "bits_per_coded_sample", *_COLOURS)
#: The packets are zeros, so FFmpeg must neither parse them nor probe them for long.
_TABLES_ONLY = {"fflags": "+noparse+nofillin", "probesize": "32"}
#: Before PyAV 19, a title that is not UTF-8 is an error unless this is passed.
_ANY_TAGS: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_PACKET = np.dtype((np.int64, 5))


def index(file: VideoFile) -> bytes:
    try:
        codec, changes, table = _list_packets(file)
    except av.FFmpegError as error:
        raise _bad_index(file, f"its index cannot be read ({error.strerror})") from error
    places, times, keys = table[:2], table[2], np.flatnonzero(table[3])
    shown = table[4] == 0
    if len(keys):
        codec = codec._replace(reordered=_is_reordered(times, keys))
        _hide_undecodable(file, codec, table, keys, shown)
    if not (len(keys) and shown.any()):
        raise _bad_index(file, "its video track has no frames that can be shown")
    return _index.build_index(codec, changes, places, times, keys, shown)


def _list_packets(file: VideoFile) -> tuple[Codec, list[Change], Numbers]:
    sparse: Any = SparseMp4(file)
    with av.open(sparse, "r", "mp4", _TABLES_ONLY, **_ANY_TAGS) as container:
        if not container.streams.video:
            raise FormatError("it has no video track.", file=file.name, offset=0)
        stream = container.streams.video[0]
        context: Any = stream.codec_context
        if context is None:
            raise _bad_index(file, "this PyAV has no decoder for its video track")
        codec = _describe(context)
        changes: list[Change] = []
        listed = (
            (packet.pos, packet.size, packet.pts or 0, packet.is_keyframe, packet.is_discard)
            for packet in _noting(changes, _whole(container.demux(stream), file), file)
        )
        table: Any = np.fromiter(listed, _PACKET).T
        if sparse.overrun:
            raise _points_outside(file)
        return codec, changes, table


def _describe(context: Any) -> Codec:
    settings: dict[str, int | str] = {name: int(getattr(context, name)) for name in _SETTINGS}
    with contextlib.suppress(UnicodeError):  # Older PyAV takes only ASCII.
        settings["codec_tag"] = context.codec_tag
    return Codec(context.name, (context.extradata or b"").hex(), settings, False)


def _noting(changes: list[Change], packets: Iterator[Any], file: VideoFile) -> Iterator[Any]:
    """What the container hands a decoder beside a packet, as where an editor has joined clips."""
    size = 0
    for position, packet in enumerate(packets):
        if packet.has_sidedata("new_extradata"):
            changes.append((position, bytes(packet.get_sidedata("new_extradata")).hex()))
            if (size := size + len(changes[-1][1])) > MOST_TABLES:
                raise _bad_index(file, "its codec parameters change without end")
        if packet.is_keyframe and packet.has_sidedata("palette"):
            problem = "its colours come from a palette, which is not supported. Re-encode it."
            raise FormatError(problem, file=file.name, offset=0)
        yield packet


def _whole(packets: Iterator[Any], file: VideoFile) -> Iterator[Any]:
    for packet in packets:
        if packet.is_corrupt:
            raise _points_outside(file)
        if packet.size:
            yield packet


def _points_outside(file: VideoFile) -> FormatError:
    return _bad_index(file, "its index points past the end of the file")


def _bad_index(file: VideoFile, problem: str) -> FormatError:
    return FormatError(
        f"{problem}. Check it with ffprobe, or get it again.", file=file.name, offset=0
    )


def _is_reordered(times: Numbers, keys: Numbers) -> bool:
    steps = np.diff(times, append=times[-1])
    # An edit list may step back in time, but only at a keyframe.
    steps[keys - 1] = 0
    return bool((steps < 0).any())


def _hide_undecodable(
    file: VideoFile, codec: Codec, table: Numbers, keys: Numbers, shown: NDArray[np.bool_]
) -> None:
    """A clip cut from a longer video may start with frames that need what was cut off. A sequential
    decode leaves them out, and only a decoder can tell which they are."""
    stop = keys[1] if len(keys) > 1 else len(shown)
    if keys[0] or (shown[:stop] & (table[2, :stop] < table[2, 0])).any():
        packets = np.vstack([table[:2, :stop], np.arange(stop)])
        gop = Gop.read(file.name, codec, packets, file.read)
        try:
            decoded = [frame.pts for frame in _run(_decoder(codec), gop, stop)]
        except av.FFmpegError as error:
            raise _bad_index(file, f"its first frames are damaged ({error.strerror})") from error
        shown[:stop] &= np.isin(np.arange(stop), decoded)


def decode(gop: Gop, wanted: Collection[int]) -> dict[int, NDArray[np.uint8]]:
    pictures: dict[int, NDArray[np.uint8]] = {}
    problem = "the decoder gave no such frame"
    try:
        frames = _by_time(gop, wanted) if gop.codec.reordered else _by_count(gop, wanted)
        for number, frame in frames:
            if frame.is_corrupt:
                pictures.clear()  # A frame shown earlier may refer to this one.
                problem = "the decoder found errors in it, or in a frame that it may need"
                break
            if number in wanted:
                pictures[number] = np.ascontiguousarray(frame.to_ndarray(format="rgb24"))
    except av.FFmpegError as error:
        problem = str(error.strerror)
    if missing := [number for number in wanted if number not in pictures]:
        raise FormatError(
            f"frame {min(missing)} cannot be decoded ({problem}). The video is damaged, or its"
            " keyframes cannot start a decode. Replace or re-encode it, and then give its URL to"
            " cache.invalidate().",
            file=gop.video,
            offset=int(gop.packets[0, 0]),
        )
    return pictures


def _by_time(gop: Gop, wanted: Collection[int]) -> Iterator[tuple[int, Any]]:
    """Frames carry their packets' numbers, so whatever is not needed can be left out."""
    decoder = _decoder(gop.codec)
    stop = 1 + int(np.flatnonzero(np.isin(gop.packets[2], list(wanted)))[-1])
    # In HEVC a "non-reference" picture may yet be needed by a higher temporal layer.
    only = wanted if gop.codec.name == "h264" else None
    return ((frame.pts, frame) for frame in _run(decoder, gop, stop, only))


def _by_count(gop: Gop, wanted: Collection[int]) -> Iterator[tuple[int, Any]]:
    """Frames are numbered as they come, since a raw stream put in an MP4 has B-frames but no
    timestamps to show it. If it has, they are believed only once all have come."""
    decoder, numbers, last = _decoder(gop.codec), gop.packets[2].tolist(), max(wanted)
    kept, count = [], 0
    for count, frame in enumerate(_run(decoder, gop, len(numbers)), 1):
        number = numbers[min(count, len(numbers)) - 1]
        if not decoder.has_b_frames and frame.pts != number:
            break
        if number in wanted or frame.is_corrupt:
            kept.append((number, frame))
        if number == last and not decoder.has_b_frames:
            return iter(kept)
    return iter(kept if count == len(numbers) and decoder.has_b_frames else ())


def _decoder(codec: Codec) -> Any:
    decoder: Any = av.CodecContext.create(codec.name, "r")
    decoder.extradata = bytes.fromhex(codec.extradata) or None
    for name, value in codec.settings.items():
        setattr(decoder, name, value)
    decoder.thread_count = 1  # The caller's workers and threads already fill the cores.
    if codec.reordered and codec.name == "h264":
        # Else it guesses how far frames are reordered, and drops those that prove it wrong.
        decoder.options = {"strict": "strict"}
    return decoder


def _run(decoder: Any, gop: Gop, stop: int, only: Collection[int] | None = None) -> Iterator[Any]:
    """With `only`, other frames are decoded just if something may refer to them."""
    at = 0
    for size, number in gop.packets[1:, :stop].T.tolist():
        packet: Any = av.Packet(size)  # A copy, with the padding that decoders read into.
        packet.update(gop.data[at : at + size])
        packet.pts, at = number, at + size
        if only is not None:
            decoder.skip_frame = "DEFAULT" if number in only else "NONREF"
        yield from decoder.decode(packet)
    yield from decoder.decode(None)
