"""A stand-in for a remote bucket: serves a folder on loopback, with latency, ETags and ranges."""

import asyncio
import io
import multiprocessing
import random
import socket
from pathlib import Path
from typing import Self

from aiohttp import web


class Origin:
    """`with Origin(folder, latency=0.05) as origin:` serves it at `origin.url`, from a process of
    its own. `origin.requests` counts what it has been asked."""

    def __init__(self, folder: Path, latency: float = 0.0) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        context = multiprocessing.get_context("fork")
        self._count = context.RawValue("q")
        self._process = context.Process(target=self._serve, args=(folder, latency), daemon=True)

    @property
    def requests(self) -> int:
        return self._count.value

    def __enter__(self) -> Self:
        self._process.start()
        self._listener.close()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._process.kill()
        self._process.join()

    def _serve(self, folder: Path, latency: float) -> None:
        @web.middleware
        async def far_away(request, handler):
            self._count.value += 1
            await asyncio.sleep(latency)
            return await handler(request)

        app = web.Application(middlewares=[far_away])
        app.router.add_static("/", folder)
        web.run_app(app, sock=self._listener, backlog=4096, print=None, access_log=None)


def jpeg(seed: int, size: tuple[int, int] = (256, 256)) -> bytes:
    """A picture of coloured discs, the same for the same seed."""
    from PIL import Image, ImageDraw

    chance = random.Random(seed)
    image = Image.new("RGB", size, tuple(chance.choices(range(256), k=3)))
    draw = ImageDraw.Draw(image)
    for _ in range(30):
        x, y, radius = chance.randrange(size[0]), chance.randrange(size[1]), chance.randint(4, 40)
        colour = tuple(chance.choices(range(256), k=3))
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def write_images(folder: Path, size: tuple[int, int] = (256, 256)) -> None:
    """100 pictures in `images`, and `labels.txt`, which gives each the last digit of its number."""
    (folder / "images").mkdir()
    for number in range(100):
        (folder / f"images/{number}.jpg").write_bytes(jpeg(number, size))
    (folder / "labels.txt").write_text("".join(f"images/{n}.jpg\t{n % 10}\n" for n in range(100)))
