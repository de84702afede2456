"""Generated video, in which every frame differs from every other."""

from pathlib import Path

import av
import numpy as np


def write_video(
    path: Path,
    frames: int = 60,
    size: tuple[int, int] = (160, 96),
    *,
    seed: int = 0,
    gop: int = 15,
    codec: str = "libx264",
    settings: str = "bframes=3:b-adapt=0:open-gop=0",
    layout: str = "faststart",
) -> Path:
    """A camera panning over a landscape. `settings` are x264's or x265's, `layout` is movflags."""
    width, height = size
    patches = np.random.default_rng(seed).integers(
        0, 256, (height // 8 + 1, (width + 2 * frames) // 8 + 1, 3), np.uint8
    )
    landscape = patches.repeat(8, 0).repeat(8, 1)
    settings = f"keyint={gop}:min-keyint={gop}:scenecut=0:{settings}"
    options = {
        "libx264": {"preset": "veryfast", "x264-params": settings},
        "libx265": {"preset": "ultrafast", "x265-params": f"{settings}:log-level=none:pools=none"},
    }.get(codec, {"g": str(gop)})
    with av.open(str(path), "w", "mp4", options={"movflags": layout} if layout else {}) as file:
        stream = file.add_stream(codec, 30, options=options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, "yuv420p"
        for number in range(frames):
            picture = np.ascontiguousarray(landscape[:height, 2 * number : 2 * number + width])
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode())
    return path


def decode_all(path: Path) -> list[np.ndarray]:
    """Every frame, by a plain sequential decode."""
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
