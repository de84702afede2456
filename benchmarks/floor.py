"""The floor: the least work that a caching loader written in Python can do for a cold sample.

For each object it sends a request, parses the reply's head, hashes the URL, checksums the body,
writes it to shared memory and from there to disk, and reads it back. It has no claims, shared
index, retries or eviction, knows the whole order in advance, and trusts the server.
"""

import asyncio
import collections
import hashlib
import mmap
import os
import queue
import ssl
import threading
import zlib
from pathlib import Path
from urllib.parse import urlsplit

import httptools
import torch.utils.data
import xxhash

from benchmarks.harness import physical_memory
from benchmarks.loading import BATCH, WORKERS

#: The longest reply, head included.
MAX_REPLY = 128 << 10
#: Bytes that go to disk in one call.
SEGMENT = 8 << 20
#: Bytes that one worker keeps, in shared memory and on disk. Past them it overwrites the oldest.
#: Together the workers keep a quarter of memory, as our shared tier does by default.
CAPACITY = physical_memory() // (4 * WORKERS * SEGMENT) * SEGMENT
#: Connections that a worker opens at a time.
OPENING = 16


def floor_loader(
    urls: list[str], folder: Path, ca: str | None, connections: int
) -> torch.utils.data.DataLoader:
    """One shuffled epoch of the objects' CRC-32s, with `connections` in each worker."""
    order = torch.randperm(len(urls)).tolist()
    batches = [order[start : start + BATCH] for start in range(0, len(order), BATCH)]
    dataset = _Dataset(urls, batches, folder, ca, connections)
    return torch.utils.data.DataLoader(dataset, batch_sampler=batches, num_workers=WORKERS)


class _Dataset(torch.utils.data.Dataset):
    def __init__(
        self,
        urls: list[str],
        batches: list[list[int]],
        folder: Path,
        ca: str | None,
        connections: int,
    ) -> None:
        self._urls, self._batches, self._folder = urls, batches, folder
        self._ca, self._connections = ca, connections
        self._downloader: _Downloader | None = None

    def __len__(self) -> int:
        return len(self._urls)

    def __getitems__(self, indices: list[int]) -> list[int]:
        if self._downloader is None:
            # The DataLoader deals batches to its workers in turn.
            own = self._batches[torch.utils.data.get_worker_info().id :: WORKERS]
            self._downloader = _Downloader(self._urls, own, _Store(self._folder))
            self._downloader.start(self._ca, self._connections)
        self._downloader.wait_for_batch()
        read = self._downloader.store.read
        return [zlib.crc32(read(self._urls[index])) for index in indices]


class _Store:
    """A ring of bodies in shared memory, which a thread copies to disk a segment at a time."""

    def __init__(self, folder: Path) -> None:
        self._memory = os.open("/dev/shm", os.O_RDWR | os.O_TMPFILE)
        self._disk = os.open(folder, os.O_WRONLY | os.O_TMPFILE | os.O_DIRECT)
        self._index: dict[bytes, tuple[int, int, int]] = {}
        self._end = 0
        self._filled: queue.SimpleQueue[int] = queue.SimpleQueue()
        threading.Thread(target=self._copy_to_disk, daemon=True).start()

    def write(self, url: str, body: memoryview) -> None:
        start, size = self._end, len(body)
        os.pwrite(self._memory, body, start)
        checksum = xxhash.xxh3_64_intdigest(body)
        self._index[hashlib.sha256(url.encode()).digest()] = start, size, checksum
        self._end = start + size
        if self._end // SEGMENT > start // SEGMENT:
            self._filled.put(start - start % SEGMENT)
            if self._end >= CAPACITY:
                self._end = 0

    def read(self, url: str) -> bytes:
        start, size, _ = self._index[hashlib.sha256(url.encode()).digest()]
        return os.pread(self._memory, size, start)

    def _copy_to_disk(self) -> None:
        for start in iter(self._filled.get, None):
            with mmap.mmap(self._memory, SEGMENT, access=mmap.ACCESS_READ, offset=start) as pages:
                os.pwrite(self._disk, pages, start)


class _Downloader:
    """One worker's batches, fetched in order on a loop in another thread."""

    #: Batches that may be ahead of the reader, so that the ring never overwrites an unread body.
    MAX_AHEAD = CAPACITY // (BATCH * MAX_REPLY) - 2

    def __init__(self, urls: list[str], batches: list[list[int]], store: _Store) -> None:
        self.store = store
        self._origin = urlsplit(urls[0])
        self._path_start = len(f"{self._origin.scheme}://{self._origin.netloc}")
        self._request = f"GET %s HTTP/1.1\r\nHost: {self._origin.netloc}\r\n\r\n"
        self._waiting = collections.deque(
            (number, urls[index]) for number, batch in enumerate(batches) for index in batch
        )
        self._remaining = [len(batch) for batch in batches]
        self._complete: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._reading = 0
        self._idle: list[_Connection] = []
        self._loop = asyncio.new_event_loop()

    def start(self, ca: str | None, connections: int) -> None:
        asyncio.run_coroutine_threadsafe(self._connect(ca, connections), self._loop)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def wait_for_batch(self) -> None:
        if self._idle:
            self._loop.call_soon_threadsafe(self._resume)
        while self._remaining[self._reading]:
            self._complete.get(timeout=60)
        self._reading += 1

    def assign(self, connection: "_Connection") -> None:
        if not self._waiting:
            return
        if self._waiting[0][0] > self._reading + self.MAX_AHEAD:
            self._idle.append(connection)
            return
        connection.batch, connection.url = self._waiting.popleft()
        connection.transport.write((self._request % connection.url[self._path_start :]).encode())

    def received(self, connection: "_Connection", body: memoryview) -> None:
        batch = connection.batch
        self.store.write(connection.url, body)
        self._remaining[batch] -= 1
        if not self._remaining[batch]:
            self._complete.put(batch)
        self.assign(connection)

    def _resume(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            self.assign(connection)

    async def _connect(self, ca: str | None, connections: int) -> None:
        context = ssl.create_default_context(cafile=ca) if ca else None
        address = self._origin.hostname, self._origin.port
        for _ in range(0, connections, OPENING):
            opening = [
                self._loop.create_connection(lambda: _Connection(self), *address, ssl=context)
                for _ in range(OPENING)
            ]
            await asyncio.gather(*opening)


class _Connection(asyncio.BufferedProtocol):
    """Receives each reply into the same buffer. Only the head goes through the parser."""

    transport: asyncio.Transport
    batch: int
    url: str

    def __init__(self, downloader: _Downloader) -> None:
        self._downloader = downloader
        self._bytes = bytearray(MAX_REPLY)
        self._view = memoryview(self._bytes)
        self._received = self._head_size = self._body_size = 0

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._downloader.assign(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._view[self._received :]

    def buffer_updated(self, nbytes: int) -> None:
        self._received += nbytes
        if not self._head_size and not self._parse_head():
            return
        if self._received == self._head_size + self._body_size:
            body = self._view[self._head_size : self._received]
            self._received = self._head_size = 0
            self._downloader.received(self, body)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-length":
            self._body_size = int(value)

    def _parse_head(self) -> bool:
        blank_line = self._bytes.find(b"\r\n\r\n", 0, self._received)
        if blank_line < 0:
            return False
        self._head_size = blank_line + 4
        parser = httptools.HttpResponseParser(self)
        parser.feed_data(self._view[: self._head_size])
        if (status := parser.get_status_code()) != 200:
            raise ConnectionError(f"{self.url} gave status {status}")
        return True
