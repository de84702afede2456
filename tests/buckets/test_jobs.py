"""Buckets in datasets, label files, video and commands."""

import io
import json

import pytest

from aiocache import Cache, FormatError, NotFoundError
from aiocache.datasets import (
    IndexedShardDataset,
    LabelFileDataset,
    Lookahead,
    ShardDataset,
    UrlDataset,
    aiter_samples,
    iter_samples,
)
from tests.shards import plain, samples_of, shard_of


def put_shards(store):
    shards = [samples_of(4, prefix=f"s{n}-") for n in range(3)]
    for number, samples in enumerate(shards):
        store.put(f"tr ain/100% #{number}.tar", shard_of(samples))
    store.fill(["tr ain/README.md", "tr ain/._0.tar"])
    return [sample for shard in shards for sample in shard]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_glob_feeds_a_data_loader(s3, open_cache, start):
    from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

    keys = [f"train/{n:02d}.jpg" for n in range(24)]
    s3.fill([*keys, "train/notes.txt"])
    cache = open_cache()
    dataset = UrlDataset(s3.root + "train/*.jpg", cache=cache)
    batches = Lookahead(BatchSampler(SequentialSampler(dataset), 4, False), dataset)
    workers = 2 if start == "fork" else 1
    loader = DataLoader(
        dataset, batch_sampler=batches, num_workers=workers, multiprocessing_context=start
    )
    assert [item.decode() for batch in loader for item in batch] == keys
    assert cache.stats().requests == 1 + len(keys)
    offline = UrlDataset(s3.root + "train/*.jpg", cache=open_cache(offline=True))
    assert [offline[n].decode() for n in range(len(offline))] == keys


def test_the_items_of_a_list_are_never_patterns(gs, open_cache):
    urls = gs.fill(["a*", "ab", "{1,2}"])
    dataset = UrlDataset(urls, cache=open_cache())
    assert [dataset[n] for n in range(len(dataset))] == [b"a*", b"ab", b"{1,2}"]


def test_the_default_cache_follows_the_endpoint(origins, setenv):
    for data in b"one", b"two":
        (origin := origins()).add("/bucket/key", data)
        setenv(AWS_ENDPOINT_URL=origin.base, AWS_NO_SIGN_REQUEST="YES")
        dataset = UrlDataset(["s3://bucket/key"])
        assert dataset[0] == data
    dataset.cache.close()


def test_shards_by_glob_prefix_and_braces(store, open_cache):
    expected, cache = put_shards(store), open_cache()
    assert plain(iter_samples(store.root + "tr ain/*.tar", cache=cache)) == expected
    assert plain(ShardDataset(store.root + "tr ain/", cache=cache, shuffle=False)) == expected
    indexed = IndexedShardDataset(store.root + "tr ain/100% #{0..2}.tar", cache=cache)
    assert plain([indexed[5]]) == [expected[5]]
    store.fill(["other/a.jpg"])
    with pytest.raises(NotFoundError, match="named like a tar file"):
        ShardDataset(store.root + "other/", cache=cache)


async def test_shards_on_the_users_loop(gs, directory):
    expected = put_shards(gs)
    async with Cache(directory) as cache:
        found = [sample async for sample in aiter_samples(gs.root + "*/*.tar", cache=cache)]
    assert plain(found) == expected


def test_a_manifest_is_written_for_a_bucket_and_read_from_it(s3, command, tmp_path, open_cache):
    expected = put_shards(s3)
    command("index", s3.root + "tr ain/*.tar", "--output", tmp_path / "index.json")
    assert json.loads((tmp_path / "index.json").read_text())["shardlist"][0]["url"] == "100% #0.tar"
    for name in "index.idx", "index.json":
        url = s3.put(f"tr ain/{name}", (tmp_path / name).read_bytes())
    cache = open_cache()
    cache.clear()
    dataset = IndexedShardDataset(url, cache=cache)
    assert (len(dataset), plain([dataset[7]])) == (12, [expected[7]])


@pytest.mark.parametrize("given_folder", [False, True])
def test_label_files_and_their_folder(store, open_cache, given_folder):
    keys = ["d#1/100% a?.jpg", "d#1/sub/b.jpg", "up.jpg", "whole.jpg"]
    paths = ["100% a?.jpg", "./sub\\b.jpg", "../up.jpg", store.fill(keys)[-1]]
    text = "".join(f"{path}\tlabel\n" for path in paths).encode()
    url = store.put("labels.txt" if given_folder else "d#1/labels.txt", text)
    folder = store.root + "d#1" if given_folder else None
    dataset = LabelFileDataset(url, data_dir=folder, cache=open_cache())
    assert [dataset[n]["image"].decode() for n in range(4)] == keys


def test_a_label_file_in_a_bucket_names_no_local_file(gs, open_cache, tmp_path):
    with pytest.raises(FormatError, match="cannot name a local file"):
        LabelFileDataset(gs.put("l.txt", f"{tmp_path}/a.jpg\tx\n".encode()), cache=open_cache())


def test_video_frames(s3, open_cache):
    import av
    import numpy as np

    from aiocache.video import VideoReader

    with av.open(clip := io.BytesIO(), "w", "mp4") as file:
        stream = file.add_stream("libx264", 30, width=64, height=64, options={"g": "5"})
        for shade in range(0, 200, 10):
            picture = np.full((64, 64, 3), shade, np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode())
    with VideoReader(cache=open_cache()) as reader:
        frames = reader.frames(s3.put("my clip#1.mp4", clip.getvalue()), [3, 17])
    assert [round(frame.mean() / 10) for frame in frames] == [3, 17]


def test_prefetch_takes_globs_lists_and_label_files(store, command, open_cache, tmp_path):
    urls = store.fill(["a/1.jpg", "a/2 +.jpg", "b/c/3.jpg", "4 %.jpg", "5.jpg", "6.jpg", "a/no"])
    listed = store.put("list.csv", f"id,link\n1,{urls[3]}\n".encode())
    (tmp_path / "labels").write_text("5.jpg\tfive\n")
    patterns = store.root + "a/*.jpg", store.root + "b/", urls[5]
    others = "--from", listed, "--labels", tmp_path / "labels", "--data-dir", store.root
    report = command.json("prefetch", *patterns, *others)
    assert (report["total"], report["downloaded"]) == (6, 6)
    assert list(map(open_cache().contains, urls)) == [True] * 6 + [False]


def test_prefetch_of_shards_in_several_processes(s3, command, open_cache):
    expected = put_shards(s3)
    report = command.json("prefetch", "--tar", "--processes", 2, s3.root + "tr ain/")
    assert (report["total"], report["downloaded"]) == (3, 3)
    assert plain(iter_samples(s3.root + "tr ain/*.tar", cache=open_cache(offline=True))) == expected
    assert "No object matches" in command("prefetch", s3.root + "none/*", status=2)[1]
