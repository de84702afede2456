"""The server that the README and the docs read from: python examples/serve.py [PORT]

It has 100 JPEGs at /images/0.jpg to /images/99.jpg, their labels in /labels.txt, and the working
directory under /files.
"""

import socket
import sys
import tempfile
from pathlib import Path

from _origin import write_images
from aiohttp import web


def serve(folder: Path, port: int) -> None:
    write_images(folder)
    app = web.Application()
    app.router.add_static("/files", ".")
    app.router.add_static("/", folder)
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    print(f"Serving http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        serve(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 8000)
