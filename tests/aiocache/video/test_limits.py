"""Videos past a limit, stores that refuse, and Ctrl-C."""

import signal
import struct
import threading

import pytest

from aiocache import CacheWarning, FormatError
from aiocache.video import VideoReader, _index, _log, _mp4
from examples._footage import decode_all, write_video
from tests.aiocache.video.support import assert_same
from tests.origin import Reply
from tests.support import python


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "a.mp4"
    return write_video(path, 30, (320, 192), gop=10, settings="bframes=2:crf=4")


@pytest.mark.parametrize(
    ("layout", "box", "fields"),
    [("faststart", b"stsz", (0, 1, 2**26)), ("frag_keyframe+empty_moov", b"trun", (0, 2**26))],
)
def test_a_small_file_that_claims_endless_frames_is_refused(reader, tmp_path, layout, box, fields):
    path = write_video(tmp_path / "a.mp4", 5, layout=layout)
    data = bytearray(path.read_bytes())
    struct.pack_into(f">{len(fields)}I", data, data.index(box) + 4, *fields)
    path.write_bytes(data)
    with pytest.raises(FormatError, match="over the limit of 10,000,000 packets"):
        reader.frames(path, [0])


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [("MOST_TABLES", 500, "500 B"), ("MOST_BOXES", 2, "2 boxes"), ("MOST_PACKETS", 29, "29 pack")],
)
def test_the_limits_of_an_index(reader, clip, monkeypatch, limit, value, message):
    with monkeypatch.context() as patch, pytest.raises(FormatError, match=f"limit of.* {message}"):
        patch.setattr(_mp4, limit, value)
        reader.frame_count(clip)
    monkeypatch.setattr(_mp4, "MOST_PACKETS", 30)
    assert reader.frame_count(clip) == 30


def test_a_gop_past_a_limit_is_refused_before_it_is_fetched(
    cache, create, origin, clip, monkeypatch
):
    reader = VideoReader(cache=cache, store=create(max_bytes=1000))
    url = origin.add("/a.mp4", clip.read_bytes())
    assert reader.frame_count(url) == 30
    with pytest.raises(ValueError, match=r"a\.mp4.*max_bytes=1,000.*frames\(\)"):
        reader.gop(url, 25)
    monkeypatch.setattr(_index, "LARGEST_GOP", 1000)
    with pytest.raises(FormatError, match="more keyframes"):
        reader.frames(url, [25])
    assert {seen.headers["range"] for seen in origin.log} == {"bytes=0-65535"}


@pytest.mark.parametrize("cause", ["max_bytes", "no room"])
def test_frames_do_not_need_the_store_to_take_the_gop(cache, create, clip, monkeypatch, cause):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    store = create(max_bytes=1000 if cause == "max_bytes" else None)
    monkeypatch.setattr(_log, "store", full)
    with pytest.warns(CacheWarning, match=cause) as caught:
        found = VideoReader(cache=cache, store=store).frames(clip, range(30))
    assert_same(found, decode_all(clip))
    assert len(caught) == 1


def test_ctrl_c_ends_a_call_whose_gops_have_stalled(origin, clip, directory):
    code = """
        import signal, sys
        from aiocache import SyncCache
        from aiocache.video import VideoReader
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        reader = VideoReader(cache=SyncCache(sys.argv[1]))
        try:
            reader.frames(sys.argv[2], [15, 25])
        except KeyboardInterrupt:
            print("interrupted")
    """
    never = threading.Event()
    url = origin.add("/a.mp4", clip.read_bytes(), Reply(), Reply(wait=never), Reply(wait=never))
    with python(code, directory, url) as process:
        try:
            origin.wait_for(lambda: len(origin.log) == 3)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20) == ("interrupted\n", "")
        finally:
            process.kill()
            never.set()
