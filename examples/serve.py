"""The server that the README and the docs read from: python examples/serve.py [PORT]

It has 100 JPEGs at /images/0.jpg to /images/99.jpg, and the working directory under /files.
"""

import socket
import sys
import tempfile
from pathlib import Path

from _origin import jpeg
from aiohttp import web


def serve(images: Path, port: int) -> None:
    for number in range(100):
        (images / f"{number}.jpg").write_bytes(jpeg(number))
    app = web.Application()
    app.router.add_static("/images", images)
    app.router.add_static("/files", ".")
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    print(f"Serving http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        serve(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 8000)
