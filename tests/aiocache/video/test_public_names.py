"""Every name here is a promise."""

import pkgutil

from aiocache import video
from tests.faces import public_face


def test_the_package():
    assert video.__all__ == ["GopRef", "SharedGopStore", "VideoReader"]
    assert all(each.name.startswith("_") for each in pkgutil.iter_modules(video.__path__))
    assert video.GopRef._fields == ("shm_name", "data_size", "first_frame_id", "gop_len")


def test_the_store(store):
    assert public_face(store) == (
        "(*args, **kwargs) attach(capacity, store_id=0) capacity cleanup() close()"
        " create(capacity, store_id=0, *, max_bytes=None, grace_bytes=None) get_batch(refs)"
        " get_stats() lookup(video_path, frame_id) put(video_path, first_frame_id, gop_len, data)"
        " read(ref) reset_stats() store_id"
    )


def test_the_reader(reader):
    assert public_face(reader) == (
        "(*, cache=None, store=None) close() decode(ref, frame_ids) frame_count(url)"
        " frames(url, frame_ids) gop(url, frame_id)"
    )
