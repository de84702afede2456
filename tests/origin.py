"""A loopback HTTP server that records every request and misbehaves on demand."""

import contextlib
import functools
import random
import re
import select
import socket
import socketserver
import struct
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from xxhash import xxh3_128_hexdigest


@functools.lru_cache(4)
def content(size, seed=0):
    return random.Random(f"{size}-{seed}").randbytes(size)


@dataclass
class Seen:
    path: str
    headers: dict
    status: int = 0
    sent: int = 0


@dataclass
class Reply:
    """How to answer. The default is a well-behaved server with ETags and ranges."""

    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytes | None = None
    ranges: bool = True
    etag: bool = True
    modified: str | None = None  # Last-Modified, which conditions may then name.
    framing: str = "length"  # or "chunked", "close"
    cut: int | None = None  # Close after this many bytes of the body.
    reset: bool = False  # Reset the connection without answering.
    wait: threading.Event | threading.Barrier | None = None  # Before the headers.
    pause_at: int | None = None  # Send this many bytes, then wait for `resume`.
    resume: threading.Event | None = None
    pace: tuple[int, float] | None = None  # Bytes, then seconds.
    delay: float = 0.0
    endless: bool = False


class Origin:
    """`scripts[path]` is a list of replies, used up one a request. `always[path]` is a reply, or a
    function of the request that gives one; the path "*" stands for any."""

    def __init__(self, tls=None):
        self.objects, self.scripts, self.always, self.log = {}, {}, {}, []
        self.active = self.peak = self.connections = 0
        self.changed = threading.Condition()
        self.stopping = threading.Event()
        self._tags = {}
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.origin, self._server.tls, self._server.sockets = self, tls, set()
        self.port = self._server.server_address[1]
        self.base = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, path, data, *script):
        self.objects[path] = data
        self._tags[path] = f'"{xxh3_128_hexdigest(data)}"'
        self.scripts[path] = list(script)
        return self.base + path

    def add_many(self, count, size, prefix="/o"):
        """URL to bytes, for `count` different objects."""
        return {
            self.add(f"{prefix}/{n}", data): data
            for n in range(count)
            for data in [content(size, f"{prefix}{n}")]
        }

    def requests(self, path=None):
        return [seen for seen in self.log if path in (None, seen.path)]

    def wait_for(self, condition, timeout=30):
        with self.changed:
            assert self.changed.wait_for(condition, timeout), "the origin waited in vain"

    def close(self):
        self.stopping.set()
        self._server.shutdown()
        self._server.server_close()
        for each in list(self._server.sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 2048

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        self.origin = self.server.origin
        self.origin.connections += 1
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.server.sockets.add(self.request)
        super().setup()

    def finish(self):
        self.server.sockets.discard(self.request)
        super().finish()
        self.request.close()

    def log_message(self, *args):
        pass

    def do_GET(self):
        origin = self.origin
        seen = Seen(self.requestline.split(" ")[1], {k.lower(): v for k, v in self.headers.items()})
        path = seen.path if seen.path in origin.objects else seen.path.partition("?")[0]
        self._counted = True
        with origin.changed:
            origin.log.append(seen)
            origin.active += 1
            origin.peak = max(origin.peak, origin.active)
            script = origin.scripts.get(path)
            reply = script.pop(0) if script else origin.always.get(path) or origin.always.get("*")
            reply = (reply(seen) if callable(reply) else reply) or Reply()
            origin.changed.notify_all()
        try:
            self._answer(seen, path, reply)
        finally:
            self._uncount()

    def do_CONNECT(self):
        """As a proxy, and only ever to loopback."""
        self.origin.log.append(Seen(self.path, {k.lower(): v for k, v in self.headers.items()}))
        self.close_connection = True
        if refusal := self.origin.always.get(self.path):
            return self.send_error(refusal.status)
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.request, self.request: far}
            while data := (side := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[side].sendall(data)
        return None

    def _uncount(self):
        with self.origin.changed:
            self.origin.active -= self._counted
            self._counted = False
            self.origin.changed.notify_all()

    def _wait(self, gate):
        if isinstance(gate, threading.Barrier):
            return gate.wait(30)
        for _ in range(120):
            if gate.wait(0.5) or self.origin.stopping.is_set():
                break
        return None

    def _answer(self, seen, path, reply):
        if reply.wait:
            self._wait(reply.wait)
        self.origin.stopping.wait(reply.delay)
        if reply.reset:
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return
        seen.status, headers, body = self._choose(seen, path, reply)
        if reply.framing == "length" and not reply.endless:
            headers["Content-Length"] = len(body)
        elif reply.framing == "close":
            headers["Connection"] = "close"
        else:
            headers["Transfer-Encoding"] = "chunked"
        if len(body) < 65536 and not (reply.pause_at or reply.pace or reply.endless):
            self._uncount()  # Before the client can know that this request is over.
        self.send_response(seen.status)
        for name, value in {**headers, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self._send(seen, reply, body, "Transfer-Encoding" in headers and seen.status != 304)

    def _choose(self, seen, path, reply):
        if reply.status is not None:
            return reply.status, {}, reply.body or b""
        data = self.origin.objects.get(path) if reply.body is None else reply.body
        if data is None:
            return 404, {}, b"missing"
        tag = self.origin._tags.get(path) if reply.etag else None
        headers = {"ETag": tag} if tag else {}
        if reply.modified:
            headers["Last-Modified"] = reply.modified
        known = seen.headers.get("if-none-match") or seen.headers.get("if-modified-since")
        if known and known in (tag, reply.modified):
            return 304, headers, b""
        if not reply.ranges:
            return 200, headers, data
        headers["Accept-Ranges"] = "bytes"
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", seen.headers.get("range", ""))
        current = tag, reply.modified, reply.headers.get("ETag")
        if not span or seen.headers.get("if-range", tag) not in current:
            return 200, headers, data
        start, stop = int(span[1]), min(len(data), int(span[2]) + 1 if span[2] else len(data))
        if start >= len(data):
            return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return 206, headers, memoryview(data)[start:stop]

    def _send(self, seen, reply, body, chunked):
        def write(piece):
            seen.sent += len(piece)  # Before the client can have it.
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)

        step = reply.pace[0] if reply.pace else 1 << 18
        end = len(body) if reply.cut is None else min(reply.cut, len(body))
        while seen.sent < end and not self.origin.stopping.is_set():
            pause = reply.pause_at if (reply.pause_at or 0) > seen.sent else end
            write(memoryview(body)[seen.sent : min(seen.sent + step, end, pause)])
            if seen.sent == reply.pause_at:
                with self.origin.changed:
                    self.origin.changed.notify_all()
                self._wait(reply.resume or threading.Event())
            if reply.pace:
                self.origin.stopping.wait(reply.pace[1])
        while reply.endless and seen.sent < 1 << 30 and not self.origin.stopping.is_set():
            write(bytes(1 << 16))
        if end < len(body):
            self.close_connection = True
        elif chunked:
            self.wfile.write(b"0\r\n\r\n")
