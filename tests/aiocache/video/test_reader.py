"""What a reader fetches, shares and notices."""

import concurrent.futures
import os
import pickle
import signal

import pytest

from aiocache import CacheError, CorruptDataError, EvictedError, NotFoundError
from aiocache.video import VideoReader, _index, _packets
from examples._footage import decode_all, write_video
from tests.aiocache.video.support import assert_same, store_files
from tests.origin import Reply
from tests.support import KB, in_forks, run_python


def ranges(origin):
    """But for the heads of keyframes, which are each asked for once."""
    heads = [seen.headers["range"] for seen in origin.log if seen.sent == 2 * KB]
    assert 0 < len(heads) == len(set(heads)) < 10
    return len(origin.log) - len(heads)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """The bytes and frames of two videos of ten GOPs, each with its index at the end."""
    folder = tmp_path_factory.mktemp("video")
    options = {"gop": 6, "layout": "", "settings": "bframes=2:crf=4"}
    paths = [write_video(folder / f"{n}.mp4", 60, (320, 192), seed=n, **options) for n in (0, 1)]
    return [(path.read_bytes(), decode_all(path)) for path in paths]


@pytest.fixture
def url(origin, videos):
    return origin.add("/a.mp4", videos[0][0])


@pytest.fixture
def expected(videos):
    return videos[0][1]


def test_a_frame_costs_the_index_the_keyframes_heads_and_one_range(reader, origin, url, videos):
    ref = reader.gop(url, 33)
    assert (ref.first_frame_id, ref.gop_len) == (30, 6)
    assert ranges(origin) == 3
    assert all("range" in seen.headers for seen in origin.log)
    assert sum(seen.sent for seen in origin.log) < 80 * KB + len(videos[0][0]) / 5
    assert reader.gop(url, 30) == reader.gop(url, 35) == ref != reader.gop(url, 36)
    assert ranges(origin) == 4


def test_indexing_and_demuxing_happen_once_per_machine(
    cache, origin, url, expected, monkeypatch, tmp_path
):
    def logged(owner, name):
        work = getattr(owner, name)

        def log_and_work(*arguments):
            with open(tmp_path / "work", "a") as log:
                log.write(f"{name}\n")
            return work(*arguments)

        monkeypatch.setattr(owner, name, log_and_work)

    logged(_packets, "index")
    logged(_index.VideoIndex, "cut")
    origin.always["*"] = Reply(delay=0.01)

    def work(_):
        with VideoReader(cache=cache) as own, concurrent.futures.ThreadPoolExecutor(3) as threads:
            return list(threads.map(lambda frame: own.gop(url, frame), range(0, 60, 2)))

    with VideoReader(cache=cache) as reader:
        refs = in_forks(4, work)
        assert refs == [refs[0]] * 4
        assert_same(reader.decode(refs[0][-1], [59, 54]), [expected[59], expected[54]])
    assert sorted((tmp_path / "work").read_text().split()) == ["cut"] * 10 + ["index"]
    assert ranges(origin) == 12


def test_a_worker_killed_while_demuxing_is_taken_over(reader, url, expected):
    if not (pid := os.fork()):
        _index.VideoIndex.cut = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        try:
            reader.gop(url, 0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    assert_same(reader.frames(url, [0]), expected[:1])


def test_the_default_reader_pickles_and_leaves_nothing(url, expected):
    code = """
        import pickle, sys
        reader = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(pickle.dumps(reader.gop(sys.argv[2], 7)).hex())
    """
    with VideoReader() as reader:
        store_id = reader._store().store_id
        ref = pickle.loads(bytes.fromhex(run_python(code, pickle.dumps(reader).hex(), url)))
        assert_same(reader.decode(ref, [7]), [expected[7]])
    assert not store_files(store_id)
    with pytest.raises(CacheError, match="closed"):
        reader.gop(url, 7)


def test_a_later_job_needs_no_network(open_cache, origin, url, expected):
    for offline in (False, True):
        with open_cache(offline=offline) as cache, VideoReader(cache=cache) as reader:
            assert_same(reader.frames(url, [40]), [expected[40]])
    assert ranges(origin) == 3


def test_frames_work_through_the_smallest_store(cache, create, origin, url, expected):
    reader = VideoReader(cache=cache, store=create(1, grace_bytes=0))
    ref = reader.gop(url, 0)
    for _ in range(2):
        assert_same(reader.frames(url, range(60)), expected)
    assert ranges(origin) == 12
    with pytest.raises(EvictedError, match="grace_bytes"):
        reader.decode(ref, [0])


@pytest.mark.parametrize("reply", [Reply(ranges=False), Reply(etag=False)])
@pytest.mark.parametrize("tiers", [{}, {"disk": 0}, {"shared": 0}, {"shared": 0, "disk": 0}])
def test_plainer_servers_and_caches(open_cache, store, origin, url, expected, reply, tiers):
    origin.always["*"] = reply
    reader = VideoReader(cache=open_cache(**tiers), store=store)
    assert_same(reader.frames(url, [59, 3]), [expected[59], expected[3]])
    assert reader.gop(url, 3) == reader.gop(url, 4)
    assert store.get_stats()["puts"] == 2


def test_a_prefetched_video_makes_no_more_requests(reader, cache, origin, url, expected):
    cache.prefetch([url])
    origin.log.clear()
    assert_same(reader.frames(url, [20]), [expected[20]])
    assert not origin.log


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("how", ["invalidate", "clear", "revalidate"])
def test_a_new_version_gives_new_frames(open_cache, store, origin, url, videos, how, whole):
    cache = open_cache(revalidate_after=0 if how == "revalidate" else None)
    reader = VideoReader(cache=cache, store=store)
    cache.prefetch([url] * whole)
    old = reader.gop(url, 8)
    assert reader.gop(url, 8) == old
    origin.add("/a.mp4", videos[1][0])
    {"invalidate": lambda: cache.invalidate(url), "clear": cache.clear}.get(how, list)()
    assert_same(reader.frames(url, [8, 50]), [videos[1][1][8], videos[1][1][50]])
    assert_same(reader.decode(old, [8]), [videos[0][1][8]])


def test_an_old_index_never_meets_new_bytes(reader, origin, url, videos):
    reader.gop(url, 0)
    origin.add("/a.mp4", videos[1][0])
    with pytest.raises(CorruptDataError, match="changed"):
        reader.gop(url, 30)
    assert_same(reader.frames(url, [0, 30]), [videos[1][1][0], videos[1][1][30]])


def test_a_local_file_replaced_in_the_middle_of_a_call(reader, videos, tmp_path, monkeypatch):
    (path := tmp_path / "a.mp4").write_bytes(videos[0][0])
    reader.gop(path, 0)
    cut = _index.VideoIndex.cut

    def replace_then_cut(*arguments):
        monkeypatch.setattr(_index.VideoIndex, "cut", cut)
        path.write_bytes(videos[1][0])
        return cut(*arguments)

    monkeypatch.setattr(_index.VideoIndex, "cut", replace_then_cut)
    assert_same(reader.frames(path, [30]), [videos[1][1][30]])
    assert_same(reader.frames(path.as_uri(), [0]), [videos[1][1][0]])


def test_frames_come_in_order_as_arrays_of_their_own(reader, url, expected):
    found = reader.frames(url, iter([7, 50, 7]))
    found[0][:] = 0
    assert_same(found[1:], [expected[50], expected[7]])
    assert reader.frames(url, []) == reader.decode(reader.gop(url, 0), []) == []


def test_bad_arguments(reader, origin, url, tmp_path):
    for frame in (-1, 60):
        for call in (reader.gop, lambda url, frame: reader.frames(url, [0, frame])):
            with pytest.raises(IndexError, match=f"Frame {frame} .*a.mp4 has 60 frames"):
                call(url, frame)
    with pytest.raises(IndexError, match="holds frames 6 to 11"):
        reader.decode(reader.gop(url, 6), [12])
    with pytest.raises(TypeError, match=r"\[frame_id\]"):
        reader.frames(url, 3)
    with pytest.raises(ValueError, match="not stored by a VideoReader"):
        reader.decode(reader._store().put("mine", 0, 1, b"x"), [0])
    for missing in (f"{origin.base}/missing.mp4", tmp_path / "missing.mp4"):
        with pytest.raises(NotFoundError):
            reader.gop(missing, 0)
    with pytest.raises(TypeError, match="cache= takes a SyncCache"):
        VideoReader(cache=tmp_path)


@pytest.mark.parametrize("version", [0, 1])
def test_a_cache_that_evicts_the_version_in_the_middle_of_a_read(
    open_cache, store, origin, url, videos, monkeypatch, version
):
    cache, cut = open_cache(memory=200 * KB, shared=0, disk=0), _index.VideoIndex.cut

    def flood():
        for number in range(30):
            cache.put(f"other {number}", bytes(10 * KB))

    def cut_among_other_reads(*arguments):
        flood()
        origin.add("/a.mp4", videos[version][0])
        gop = cut(*arguments)
        flood()
        return gop

    monkeypatch.setattr(_index.VideoIndex, "cut", cut_among_other_reads)
    found = VideoReader(cache=cache, store=store).frames(url, [30])
    assert_same(found, [videos[version][1][30]])


def test_a_server_that_names_no_version_is_read_whole(open_cache, store, origin, url, videos):
    origin.always["*"] = Reply(etag=False)
    found = VideoReader(cache=open_cache(revalidate_after=0), store=store).frames(url, [30])
    assert_same(found, [videos[0][1][30]])


def test_a_cached_copy_that_is_no_video_is_fetched_once_more(reader, cache, origin, url, expected):
    origin.scripts["/a.mp4"] = [Reply(body=b"<html>Sign in")]
    cache.get(url)
    assert_same(reader.frames(url, [20]), [expected[20]])


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "reply", [Reply(), Reply(etag=False, headers={"Cache-Control": "no-cache"})]
)
def test_a_new_reader_sees_a_replaced_video(cache, store, origin, url, videos, whole, reply):
    origin.always["*"] = reply
    for data, frames in videos:
        origin.add("/a.mp4", data)
        reader = VideoReader(cache=cache, store=store)
        cache.prefetch([url] * whole)
        assert_same(reader.frames(url, [20]), [frames[20]])
        origin.log.clear()
        assert_same(reader.decode(reader.gop(url, 21), [21]), [frames[21]])
        assert origin.log == []
