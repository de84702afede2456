"""Frames must equal a plain sequential decode, however the file was made."""

import contextlib
import random
import re
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from aiocache import FormatError
from aiocache.video import _mp4
from examples._footage import decode_all, write_video
from tests.aiocache.video.support import assert_same

OPEN = "bframes=3:b-adapt=0:open-gop=1"
CODECS = ["libx264", "libx265"]


def check_every_frame(reader, path, url=None):
    """One at a time, where most is skipped, and then all at once."""
    expected, url = decode_all(path), url or path
    order = random.Random(0).sample(range(len(expected)), len(expected))
    refs = [reader.gop(url, frame) for frame in order]
    found = [reader.decode(ref, [frame])[0] for ref, frame in zip(refs, order, strict=True)]
    assert_same(found, [expected[frame] for frame in order])
    assert_same(reader.frames(url, order), found)
    assert sum(ref.gop_len for ref in set(refs)) == len(expected)
    with pytest.raises(IndexError, match=f"has {len(expected)} frames"):
        reader.gop(url, len(expected))
    return len(expected)


def repack(source, target, change=lambda packets: packets, *, sound=False, **options):
    """The same packets, as `change` leaves them, in a new file."""
    with av.open(str(source)) as old, av.open(str(target), "w", options=options) as new:
        audio = new.add_stream("pcm_s16le", 48_000, layout="mono") if sound else None
        stream = new.add_stream_from_template(old.streams.video[0])
        for n, packet in enumerate(change([p for p in old.demux(video=0) if p.size])):
            packet.stream = stream
            new.mux(packet)
            if audio:
                noise = av.AudioFrame.from_ndarray(np.ones((1, 1600), np.int16), "s16", "mono")
                noise.sample_rate, noise.pts = 48_000, 1600 * n
                new.mux(audio.encode(noise))
    return target


def shifted(packets, ticks):
    for packet in packets:
        packet.pts, packet.dts = packet.pts - ticks, packet.dts - ticks
    return packets


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("layout", ["faststart", "", "frag_keyframe+empty_moov"])
@pytest.mark.parametrize("settings", ["bframes=0", "bframes=3:b-adapt=0:open-gop=0", OPEN])
def test_over_http(reader, origin, tmp_path, codec, layout, settings):
    options = {"codec": codec, "layout": layout, "settings": settings}
    path = write_video(tmp_path / "a.mp4", 38, (96, 64), gop=12, **options)
    data = path.read_bytes()
    assert (data.index(b"moov") > data.index(b"mdat")) == (layout == "")
    assert check_every_frame(reader, path, origin.add("/a.mp4", data)) == 38


@pytest.mark.parametrize(
    ("codec", "settings", "gop"),
    [
        ("libx264", "bframes=8:b-adapt=0:b-pyramid=normal:ref=6:open-gop=1", 16),
        ("libx264", "bframes=2:interlaced=1:colormatrix=bt709:fullrange=on", 10),
        ("libx264", "bframes=0", 1),
        ("libx264", OPEN, 100),
        ("libx265", "bframes=3:b-adapt=0:temporal-layers=3", 12),
        ("libx265", "bframes=3:b-adapt=0:open-gop=0:radl=2", 12),
        ("libvpx-vp9", "", 12),
        ("mpeg4", "", 12),
    ],
)
def test_other_structures(reader, tmp_path, codec, settings, gop):
    path = write_video(tmp_path / "a.mp4", 36, (100, 68), gop=gop, codec=codec, settings=settings)
    assert check_every_frame(reader, path) == 36


@pytest.fixture(scope="module", params=CODECS)
def open_gops(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "open.mp4"
    write_video(path, 40, (96, 64), gop=12, codec=request.param, settings=OPEN)
    with av.open(str(path)) as file:
        packets = [packet for packet in file.demux(video=0) if packet.size]
    key = next(n for n, packet in enumerate(packets) if n and packet.is_keyframe)
    assert packets[key + 1].pts < packets[key].pts, "the encoder made no open GOP"
    return path, key, packets[0].duration


def test_an_edit_list_hides_the_frames_before_its_start(reader, open_gops, tmp_path):
    path, _, tick = open_gops
    clip = repack(path, tmp_path / "a.mp4", lambda packets: shifted(packets, 15 * tick))
    assert check_every_frame(reader, clip) == 25


@pytest.mark.parametrize("early", [0, 3])
def test_a_clip_cut_from_a_longer_video(reader, open_gops, tmp_path, early):
    path, key, _ = open_gops
    clip = repack(path, tmp_path / "a.mp4", lambda all: all[key - early :], use_editlist="0")
    assert check_every_frame(reader, clip) >= 28


def test_a_variable_rate_with_sound_between_the_frames(reader, open_gops, tmp_path, monkeypatch):
    monkeypatch.setattr(_mp4, "MOST_PACKETS", 200)  # Sound's 64,000 samples are no packets.

    def uneven(packets):
        for packet in packets:
            packet.pts += max(0, packet.pts) ** 2 // 9000
            packet.dts += max(0, packet.dts) ** 2 // 9000
        return packets

    clip = repack(open_gops[0], tmp_path / "a.mov", uneven, sound=True)
    assert check_every_frame(reader, clip) == 40


def without_order(packets):
    for number, packet in enumerate(packets):
        packet.pts = packet.dts = 512 * number
    return packets


@pytest.mark.parametrize("codec", CODECS)
def test_b_frames_that_the_timestamps_do_not_show(reader, tmp_path, codec):
    path = write_video(tmp_path / "a.mp4", 30, (96, 64), codec=codec)
    assert check_every_frame(reader, repack(path, tmp_path / "b.mp4", without_order)) == 30


def test_open_gops_without_timestamps_are_an_error_not_other_frames(reader, open_gops, tmp_path):
    clip = repack(open_gops[0], tmp_path / "a.mp4", without_order)
    with pytest.raises(FormatError, match="re-encode"):
        reader.frames(clip, [14])


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", 45)


def test_colours_that_only_the_container_states(reader, intact, tmp_path):
    data = intact.read_bytes()
    at = data.index(b"btrt")
    path = tmp_path / "a.mp4"
    path.write_bytes(data[:at] + b"colrnclx" + struct.pack(">3H2x", 1, 1, 1) + data[at + 16 :])
    assert not np.array_equal(decode_all(path)[0], decode_all(intact)[0])
    check_every_frame(reader, path)


def test_a_trailer_after_the_last_box_is_ignored(reader, intact, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(intact.read_bytes() + b"added by the camera")
    assert check_every_frame(reader, path) == 45


def test_a_tag_that_is_not_utf_8_is_ignored(reader, intact, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(overwrite(intact.read_bytes(), b"Lavf", 0, b"\xff"))
    assert_same(reader.frames(path, [0]), decode_all(intact)[:1])


def overwrite(data, box, skip, new):
    at = data.index(box) + skip
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "not an MP4"),
        (lambda data: b"<html>Please sign in</html>", "starts with b'<html>Please"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:200], "cut short"),
        (lambda data: data.replace(b"moov", b"free"), "no index"),
        (lambda data: data.replace(b"trak", b"free"), "no video track|cannot be read"),
        (lambda data: overwrite(data, b"stco", 12, b"\x70"), "past the end"),
        (lambda data: overwrite(data, b"stsz", 12, b"\x7f"), "index|no frames"),
    ],
)
def test_a_damaged_file_is_named_and_not_kept(reader, origin, intact, spoil, message):
    url = origin.add("/a.mp4", spoil(intact.read_bytes())) + "?token=hush"
    with pytest.raises(FormatError, match=message) as caught:
        reader.frames(url, [0])
    assert "/a.mp4" in caught.value.file
    assert "hush" not in str(caught.value)
    origin.add("/a.mp4", intact.read_bytes())
    assert_same(reader.frames(url, [0]), decode_all(intact)[:1])


def test_a_damaged_gop_fails_alone(reader, open_gops, tmp_path):
    path, _, _ = open_gops
    data, expected = bytearray(path.read_bytes()), decode_all(path)
    with av.open(str(path)) as file:
        lost = [packet for packet in file.demux(video=0) if packet.size][1]
    data[lost.pos : lost.pos + lost.size] = b"\xff" * lost.size
    (path := tmp_path / "a.mp4").write_bytes(data)
    for frame in (4, 8):
        with pytest.raises(FormatError, match=f"a.mp4, offset .*frame {frame} cannot be decoded"):
            reader.frames(path, [frame])
    assert_same(reader.frames(path, [0, 30]), [expected[0], expected[30]])


def test_any_damage_to_the_index_gives_frames_or_a_clear_error(reader, intact, tmp_path):
    data, chance, errors = intact.read_bytes(), random.Random(0), 0
    for number in range(200):
        spoiled = bytearray(data)
        for _ in range(3):
            spoiled[chance.randrange(data.index(b"mdat") + 4)] = chance.randrange(256)
        (path := tmp_path / f"{number}.mp4").write_bytes(spoiled)
        try:
            assert reader.frames(path, [20])[0].shape[2] == 3
        except (FormatError, IndexError) as error:
            assert re.search(f"{number}.mp4", str(error))
            errors += 1
    assert errors > 20


def encode(path, codec, pixels, **options):
    noise = np.random.default_rng(0).integers(0, 256, (6, 64, 96, 3), np.uint8)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 25, options, width=96, height=64, pix_fmt=pixels)
        for picture in noise:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("codec", "pixels", "options"),
    [
        ("prores_ks", "yuva444p10le", {"profile": "4"}),
        ("qtrle", "rgb24", {"g": "3"}),
        ("rawvideo", "rgb24", {}),
        ("rawvideo", "yuyv422", {}),
        ("mjpeg", "yuvj420p", {}),
        ("mpeg2video", "yuv420p", {"g": "3", "bf": "2"}),
        ("libx264", "yuv444p10le", {"g": "3"}),
    ],
)
def test_codecs_that_the_container_must_describe(reader, tmp_path, codec, pixels, options):
    assert check_every_frame(reader, encode(tmp_path / "a.mov", codec, pixels, **options)) == 6


def test_a_palette_in_the_container_is_an_error_not_other_colours(reader, tmp_path):
    with pytest.raises(FormatError, match="come from a palette"):
        reader.frames(encode(tmp_path / "a.mov", "qtrle", "gray"), [0])


def test_clips_joined_by_an_editor_keep_their_own_parameters(reader, tmp_path):
    """The file then has a sample description for each."""
    first, second = (
        write_video(tmp_path / f"{n}.mp4", 20, gop=10, settings=f"bframes=2:chroma-qp-offset={n}")
        for n in (0, 6)
    )
    with av.open(str(second)) as file:
        later = shifted([p for p in file.demux(video=0) if p.size], -20 * 512)
        parameters = file.streams.video[0].codec_context.extradata
        kind = av.packet.packet_sidedata_type_from_literal("new_extradata")
        change = av.packet.PacketSideData(kind, len(parameters))
        change.update(parameters)
        later[0].set_sidedata(change)
        joined = repack(first, tmp_path / "a.mp4", lambda packets: packets + later)
    assert_same(decode_all(joined), decode_all(first) + decode_all(second))
    assert check_every_frame(reader, joined) == 40


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("settings", ["bframes=3:b-adapt=0:open-gop=0", OPEN])
def test_garbled_timestamps_never_give_other_frames(reader, tmp_path, codec, settings):
    path = write_video(tmp_path / "a.mp4", 36, (96, 64), gop=12, codec=codec, settings=settings)
    chance, right = random.Random(0), 0

    def tied(packets):
        packets[chance.randrange(1, 36)].pts += 512

    def crowded(packets):
        for packet in packets[(first := chance.randrange(30)) : first + chance.randrange(2, 14)]:
            packet.pts = packet.dts

    def backwards(packets):
        for number, packet in enumerate(packets[(first := chance.randrange(1, 30)) : first + 5]):
            packet.pts += 9000 - 1500 * number

    for number, garble in enumerate([tied, crowded, backwards] * 6):
        clip = tmp_path / f"{number}.mp4"
        repack(path, clip, lambda all, garble=garble: garble(all) or all, use_editlist="0")
        expected = decode_all(clip)
        assert reader.frame_count(clip) == len(expected)
        for frame in range(len(expected)):
            with contextlib.suppress(FormatError):
                assert_same(reader.frames(clip, [frame]), [expected[frame]])
                right += 1
    assert right > 18 * 36 * 0.6


@pytest.mark.parametrize("codec", CODECS)
def test_parameters_that_only_one_keyframe_announces(reader, origin, tmp_path, codec):
    name = "chroma-qp-offset" if codec == "libx264" else "cbqpoffs"
    first, second = (
        write_video(tmp_path / f"{n}.mp4", 30, gop=10, codec=codec, settings=settings)
        for n in (0, 6)
        for settings in [f"bframes=0:open-gop=0:{name}={n}"]
    )
    with av.open(str(second)) as file:
        old = shifted([p for p in file.demux(video=0) if p.size], -30 * 512)
        header, units = file.streams.video[0].codec_context.extradata, b""
        for found in re.finditer(rb"(?s)\0(.)(?=[\x67\x68]|[\x40\x42\x44]\x01)", header[6:]):
            units += b"\0\0" + header[6 + found.start() :][: 2 + found[1][0]]
        key = av.Packet(units + bytes(old[0]))
        key.pts, key.dts, key.time_base, key.is_keyframe = (
            old[0].pts,
            old[0].dts,
            old[0].time_base,
            True,
        )
        joined = repack(first, tmp_path / "a.mp4", lambda packets: [*packets, key, *old[1:]])
    assert_same(decode_all(joined), decode_all(first) + decode_all(second))
    assert check_every_frame(reader, joined, origin.add("/a.mp4", joined.read_bytes())) == 60


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True)]
)
def test_frames_are_upright(reader, intact, tmp_path, suffix, degrees, mirrored):
    with av.open(str(intact)) as old, av.open(str(path := tmp_path / f"a.{suffix}"), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        stream.set_display_rotation(degrees, hflip=mirrored)
        for packet in filter(lambda each: each.size, old.demux(video=0)):
            packet.stream = stream
            new.mux(packet)
    expected = np.rot90(decode_all(intact)[20], degrees // 90)  # FFmpeg counts anticlockwise too.
    assert_same(reader.frames(path, [20]), [expected[:, ::-1] if mirrored else expected])


def matroska(path, codec, **options):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, Fraction(30000, 1001), options, width=96, height=64)
        for picture in np.random.default_rng(0).integers(0, 256, (40, 8, 12, 3), np.uint8):
            picture = picture.repeat(8, 0).repeat(8, 1)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.webm", "libvpx"), ("a.webm", "libvpx-vp9"), ("a.webm", "libsvtav1"), ("a.mkv", "libx264")],
)
def test_matroska_and_webm(reader, origin, tmp_path, name, codec):
    data = (path := matroska(tmp_path / name, codec, g="12")).read_bytes()
    assert check_every_frame(reader, path, origin.add("/a", data)) == 40
    assert sum(seen.sent for seen in origin.log) <= len(data) + (64 << 10)
    with pytest.raises(FormatError, match="cut short"):
        reader.frame_count(origin.add("/cut", data[: len(data) * 3 // 4]))
