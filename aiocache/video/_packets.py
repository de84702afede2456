"""Listing a video's packets, with PyAV."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from aiocache.errors import FormatError
from aiocache.video import _index, _matroska
from aiocache.video._decoding import new_decoder, run
from aiocache.video._file import BLOCK, VideoFile
from aiocache.video._index import Change, Codec, Gop, Numbers
from aiocache.video._mp4 import MOST_PACKETS, MOST_TABLES, UPRIGHT, SparseMp4

_COLOURS = ("colorspace", "color_range", "color_primaries", "color_trc")
_SETTINGS = ("width", "height", "bits_per_coded_sample", *_COLOURS)
#: The packets are zeros, so FFmpeg must neither parse them nor probe them for long.
_TABLES_ONLY = {"fflags": "+noparse+nofillin", "probesize": "32"}
#: Before PyAV 19, a title that is not UTF-8 is an error unless this is passed.
_ANY_TAGS: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_PACKET = np.dtype((np.int64, 5))


def index(file: VideoFile) -> bytes:
    try:
        is_matroska = file.read(0, BLOCK).startswith(_matroska.MAGIC)
        codec, changes, table = (_of_matroska if is_matroska else _of_mp4)(file)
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


def _of_mp4(file: VideoFile) -> tuple[Codec, list[Change], Numbers]:
    sparse: Any = SparseMp4(file)
    with av.open(sparse, "r", "mp4", _TABLES_ONLY, **_ANY_TAGS) as container:
        stream = _track(container, file)
        codec = _describe(stream.codec_context, sparse.turn())
        changes: list[Change] = []
        listed = (
            (packet.pos, packet.size, packet.pts or 0, packet.is_keyframe, packet.is_discard)
            for packet in _noting(changes, _whole(container.demux(stream), file), file)
        )
        table: Any = np.fromiter(listed, _PACKET).T
        if sparse.overrun:
            raise _points_outside(file)
        return codec, changes, table


def _of_matroska(file: VideoFile) -> tuple[Codec, list[Change], Numbers]:
    with file.whole() as raw, av.open(raw, "r", "matroska", **_ANY_TAGS) as container:
        _matroska.check_whole(fd := raw.fileno(), file.name)
        stream, changes = _track(container, file), list[Change]()
        codec, rows = _describe(stream.codec_context, UPRIGHT), []
        decodes = True
        for packet in _noting(changes, _whole(container.demux(stream), file), file):
            start = _matroska.start_of(fd, packet.pos or 0, data := bytes(packet), file.name)
            is_hidden = not _matroska.is_shown(codec.name, data)
            rows.append((start, len(data), packet.pts or 0, packet.is_keyframe, is_hidden))
            if len(rows) > MOST_PACKETS:
                raise _bad_index(file, f"it has over {MOST_PACKETS:,} packets, which is the limit")
            for frame in packet.decode()[:1] if decodes else ():  # Only a frame shows the matrix.
                codec, decodes = codec._replace(turn=_turn_of(frame)), False
        return codec, changes, np.array(rows, np.int64).reshape(-1, 5).T


def _turn_of(frame: Any) -> list[float]:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return UPRIGHT
    found: list[float] = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].tolist()
    return found


def _track(container: Any, file: VideoFile) -> Any:
    if not container.streams.video:
        raise FormatError("it has no video track.", file=file.name, offset=0)
    if container.streams.video[0].codec_context is None:
        raise _bad_index(file, "this PyAV has no decoder for its video track")
    return container.streams.video[0]


def _describe(context: Any, turn: list[float]) -> Codec:
    settings: dict[str, int | str] = {name: int(getattr(context, name)) for name in _SETTINGS}
    with contextlib.suppress(UnicodeError):  # Older PyAV takes only ASCII.
        settings["codec_tag"] = context.codec_tag
    return Codec(context.name, (context.extradata or b"").hex(), settings, False, turn)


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
            decoded = [frame.pts for frame in run(new_decoder(codec), gop, stop)]
        except av.FFmpegError as error:
            raise _bad_index(file, f"its first frames are damaged ({error.strerror})") from error
        shown[:stop] &= np.isin(np.arange(stop), decoded)
