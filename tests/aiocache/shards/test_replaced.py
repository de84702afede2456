"""One job after another with default settings, each a process with a real DataLoader."""

import gzip
import json
import os
import zlib

import numpy as np
import pytest

from aiocache.datasets._shards.tools import write_manifest
from tests.shards import samples_of, shard_of
from tests.support import KB, run_python

pytest.importorskip("torch")

#: Every reader runs two epochs, and marks in the origin's log where the first ends.
JOB = """
import json, sys, urllib.request, warnings, zlib
import numpy as np, torch, webdataset
import aiocache.torch
from aiocache.datasets import IndexedShardDataset, ShardDataset, iter_samples
from aiocache.records import read_records
from aiocache.video import VideoReader
from aiocache.webdataset import cached_tarfile_to_samples

base, marks = sys.argv[1:]
warnings.simplefilter("ignore")
shards = lambda folder: f"{base}/{folder}/{{0..2}}.tar"
seen = lambda sample: sample["__key__"] + " " + sample["cls"].decode()
loader = lambda dataset: torch.utils.data.DataLoader(dataset, 8, num_workers=2)

class Frames(torch.utils.data.Dataset):
    def __init__(self):
        self.reader, self.url = VideoReader(), base + "/a.mp4"
    def __len__(self):
        return self.reader.frame_count(self.url)
    def __getitem__(self, n):
        return str(zlib.crc32(self.reader.frames(self.url, [n])[0].tobytes()))

listed = lambda folder: f"{base}/{folder}/set.json"
loaders = {
    "stream": loader(ShardDataset(shards("stream"), transform=seen)),
    "counted": loader(ShardDataset(shards("counted"), transform=seen, index=True)),
    "listed": loader(ShardDataset(listed("listed"), transform=seen)),
    "gzip": loader(ShardDataset(listed("gzip"), transform=seen)),
    "indexed": loader(IndexedShardDataset(shards("indexed"), transform=seen)),
    "ranges": loader(IndexedShardDataset(listed("ranges"), transform=seen)),
    "unpacked": loader(IndexedShardDataset(listed("unpacked"), transform=seen)),
    "blocks": aiocache.torch.DataLoader(
        IndexedShardDataset(listed("blocks"), transform=seen), 8, shuffle=True, num_workers=2
    ),
    "pipeline": loader(webdataset.DataPipeline(
        webdataset.SimpleShardList(shards("pipeline")), webdataset.split_by_worker,
        cached_tarfile_to_samples(), webdataset.map(seen),
    )),
    "video": loader(Frames()),
}
counted = [name for name in loaders if name not in ("stream", "pipeline")]
found = {"len": [len(loaders[name].dataset) for name in counted]}
found["samples"] = sorted(map(seen, iter_samples(shards("samples"))))
arrays = read_records([base + "/log.slice_0"], np.dtype([("a", "S1"), ("b", "u1")]), magic=b"R")
found["records"] = np.concatenate(list(arrays))["b"].tolist()
for epoch in range(2):
    for name, batches in loaders.items():
        items = sorted({item for batch in batches for item in batch})
        assert found.setdefault(name, items) == items
    urllib.request.urlopen(marks).close() if marks and not epoch else None
print(json.dumps(found))
"""
FOLDERS = [
    "stream",
    "counted",
    "listed",
    "gzip",
    "indexed",
    "ranges",
    "unpacked",
    "blocks",
    "pipeline",
    "samples",
]


def release(origin, cache, folder, counts, label):
    """Put a version of everything at the origin, and return what a job must find."""
    shards = [
        [{**each, "cls": label} for each in samples_of(count, 2 * KB, f"s{n}-")]
        for n, count in enumerate(counts)
    ]
    for name in FOLDERS:
        (own := folder / label.decode() / name).mkdir(parents=True)
        pack = gzip.compress if name in ("gzip", "unpacked") else bytes
        for n, shard in enumerate(shards):
            (own / f"{n}.tar").write_bytes(pack(shard_of(shard)))
        write_manifest(cache, f"{own}/*.tar", own / "set.json")
        for file in own.iterdir():
            origin.add(f"/{name}/{file.name}", file.read_bytes())
    frames = write_clip(folder / "a.mp4", sum(counts) // 4, label[0])
    origin.add("/a.mp4", (folder / "a.mp4").read_bytes())
    origin.add("/log.slice_0", b"".join(b"R%c" % count for count in counts))
    items = sorted(f"{each['__key__']} {label.decode()}" for shard in shards for each in shard)
    lengths = [len(items)] * 7 + [sum(counts) // 4]
    return dict.fromkeys(FOLDERS, items) | {
        "len": lengths,
        "video": frames,
        "records": counts,
    }


def write_clip(path, count, shade):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 30, width=32, height=32, options={"g": "4"})
        for n in range(count):
            picture = np.full((32, 32, 3), shade + 8 * n, np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode())
    with av.open(str(path)) as file:
        pictures = (frame.to_ndarray(format="rgb24") for frame in file.decode(video=0))
        return sorted({str(zlib.crc32(picture.tobytes())) for picture in pictures})


def test_each_job_sees_the_origin_as_it_is(origin, cache, tmp_path):
    def job(marks):
        origin.log.clear()
        environment = {**os.environ, "AIOCACHE_DIR": str(tmp_path / "machine")}
        found = json.loads(run_python(JOB, origin.base, marks, env=environment))
        assert not marks or origin.log[-1].path == "/mark", "the second epoch made requests"
        return found

    mark = origin.add("/mark", b"")
    old = release(origin, cache, tmp_path, [16, 8, 16], b"A")
    assert job(mark) == old
    assert job(mark) == old
    assert [seen.path for seen in origin.log if seen.status != 304] == ["/mark"]
    # The first shard keeps its size and its count.
    new = release(origin, cache, tmp_path, [16, 24, 8], b"B")
    assert job(mark) == new
    origin.close()
    assert job(marks="") == new
