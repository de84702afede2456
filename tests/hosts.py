"""Many hosts on loopback in one thread, which can be throttled, silenced and taken down."""

import asyncio
import collections
import contextlib
import socket
import threading
import time

SILENT = None


class Hosts:
    """`answer(host, path)` gives a status, a status and headers, or `SILENT`. A body is its path,
    padded to `size`. `asked` counts requests by host, and `statuses` by what they were given."""

    def __init__(self, count=1, *, size=0, latency=0.0):
        self.answer = lambda host, path: 200
        self.size, self.latency = size, latency
        self.asked, self.statuses = collections.Counter(), collections.Counter()
        self._listeners = [_bound() for _ in range(count)]
        self.bases = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in self._listeners]
        self._links = collections.defaultdict(set)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start(range(count))

    def _run(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    def start(self, hosts):
        async def listen():
            for host in hosts:
                self._listeners[host].listen(2048)
                self._loop.add_reader(self._listeners[host], self._accept, host)

        self._run(listen())

    def stop(self, hosts):
        """They refuse connections. Closing would not do that, as forked workers have copies."""

        async def shut():
            for host in hosts:
                self._loop.remove_reader(self._listeners[host])
                for each in (self._listeners[host], *self._links[host]):
                    with contextlib.suppress(OSError):
                        each.shutdown(socket.SHUT_RDWR)

        self._run(shut())

    def _accept(self, host):
        with contextlib.suppress(OSError):
            while True:
                self._links[host].add(link := self._listeners[host].accept()[0])
                link.setblocking(False)
                self._loop.add_reader(link, self._read, host, link)

    def _read(self, host, link):
        try:
            path = link.recv(65536).split(b" ")[1].decode()
        except (OSError, IndexError):
            self._loop.remove_reader(link)
            self._links[host].discard(link)
            return link.close()
        given = self.answer(host, path)
        status, headers = given if isinstance(given, tuple) else (given, {})
        self.asked[host] += 1
        self.statuses[status] += 1
        if status is not SILENT:
            body = path.encode().ljust(self.size) if status == 200 else b""
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n{lines}\r\n"
            latency = self.latency(host) if callable(self.latency) else self.latency
            self._loop.call_later(latency, _send, link, head.encode() + body)
        return None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(range(len(self.bases)))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        for each in (*self._listeners, *(link for some in self._links.values() for link in some)):
            each.close()
        self._loop.close()


def _bound():
    """To a port given by number, which a socket keeps when it stops listening."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = probe.getsockname()
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setblocking(False)
        try:
            listener.bind(address)
            return listener
        except OSError:
            listener.close()


def _send(link, data):
    with contextlib.suppress(OSError):
        link.send(data)


def token_bucket(rate, status, burst=None):
    """An `answer` that serves `rate` requests a second, and refuses the rest with `status`."""
    tokens, last = (burst := burst or rate / 10), time.monotonic()

    def answer(host, path):
        nonlocal tokens, last
        now = time.monotonic()
        tokens, last = min(burst, tokens + rate * (now - last)), now
        if tokens < 1:
            return status
        tokens -= 1
        return 200

    return answer
