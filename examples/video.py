"""Random frames from six cameras over HTTP. Workers pass references; the main process decodes.

Needs the `video` and `torch` extras. Run it with `python examples/video.py`.
"""

import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
from _footage import decode_all, write_video
from _origin import Origin
from torch.utils.data import DataLoader, Dataset

from aiocache import SyncCache
from aiocache.video import SharedGopStore, VideoReader

CAMERAS = ("front", "front_left", "front_right", "back", "back_left", "back_right")
FRAMES = 60


class Moments(Dataset):
    """A sample is a frame number, and for each camera a reference to the GOP that holds it."""

    def __init__(self, reader: VideoReader, urls: list[str]) -> None:
        self.reader, self.urls = reader, urls

    def __len__(self) -> int:
        return FRAMES

    def __getitem__(self, frame: int):
        return frame, [self.reader.gop(url, frame) for url in self.urls]


def run_epoch(loader: DataLoader, reader: VideoReader, truth: list[list[np.ndarray]]) -> str:
    decoded = queued = referenced = 0
    for batch in loader:
        queued += len(pickle.dumps(batch))
        for frame, refs in batch:
            images = np.stack([reader.decode(ref, [frame])[0] for ref in refs])
            if not np.array_equal(images, [camera[frame] for camera in truth]):
                raise SystemExit(f"Frame {frame} differs from a sequential decode.")
            decoded += len(images)
            referenced += sum(ref.data_size for ref in refs)
    return f"{decoded} frames, {queued:,} bytes queued for {referenced:,} bytes of GOPs"


def main(folder: Path) -> None:
    videos = folder / "videos"
    videos.mkdir()
    paths = [write_video(videos / f"{name}.mp4", FRAMES, seed=n) for n, name in enumerate(CAMERAS)]
    truth = [decode_all(path) for path in paths]
    with (
        Origin(videos, latency=0.02) as origin,
        SyncCache(folder / "cache") as cache,
        SharedGopStore.create(capacity=120, store_id=os.getpid()) as store,
    ):
        reader = VideoReader(cache=cache, store=store)
        dataset = Moments(reader, [f"{origin.url}/{path.name}" for path in paths])
        loader = DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2, collate_fn=list)
        for epoch in (1, 2):
            before = origin.requests
            summary = run_epoch(loader, reader, truth)
            print(f"Epoch {epoch}: {summary}, {origin.requests - before} requests")
        print(f"GOPs in the store: {store.get_stats()['pool_usage']}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
