"""Compressed files, known by content and undone in bounded pieces. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import zstandard
from isal import igzip_lib

from aiocache._sizes import GIB, KIB, MIB, format_size
from aiocache.errors import FormatError

#: A file may unpack to `ALWAYS_ALLOWED` bytes, or to `LARGEST_RATIO` times its size if larger.
ALWAYS_ALLOWED, LARGEST_RATIO = GIB, 500
_PIECE = 512 * KIB
_XZ_MEMORY = 1024 * MIB

_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bz2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
}


def compression_of(start: bytes) -> str | None:
    """From a file's first 10 bytes or more."""
    return next((name for name, magic in _MAGIC.items() if magic.match(start)), None)


class _Decoder(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class _Zstd:
    """The library sets no limit on its output, so it is given input that yields 64 MiB at most."""

    _FEED_SIZE = 2 * KIB

    def __init__(self) -> None:
        self._frame = zstandard.ZstdDecompressor().decompressobj()
        self._input = memoryview(b"")

    @property
    def eof(self) -> bool:
        return self._frame.eof

    @property
    def needs_input(self) -> bool:
        return not self._input

    @property
    def unused_data(self) -> bytes:
        return self._frame.unused_data + self._input

    def decompress(self, data: bytes, max_length: int, /) -> bytes:
        rest, frame, pieces = memoryview(data) or self._input, self._frame, []
        while rest and max_length > 0 and not frame.eof:
            if piece := frame.decompress(rest[: self._FEED_SIZE]):
                pieces.append(piece)
                max_length -= len(piece)
            rest = rest[self._FEED_SIZE :]
        self._input = rest
        return b"".join(pieces)


def _start(compression: str) -> tuple[_Decoder, Any]:
    """A decompressor, and what it raises. Python can be built without `bz2` and `lzma`, so they
    are imported only for a file that needs them."""
    if compression == "gzip":
        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP), igzip_lib.IsalError
    if compression == "zstd":
        return _Zstd(), zstandard.ZstdError
    if compression == "bz2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    import lzma

    return lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY), lzma.LZMAError


def _has_gzip_header(data: bytes) -> bool:
    """isal misreads a header that reaches it in parts, so it must wait for all of one."""
    flags, end = data[3:4] and data[3], 10
    if not flags or len(data) > MIB:
        return len(data) > end
    if flags & 4:
        end += 2 + int.from_bytes(data[10:12], "little")
    for text in (8, 16):
        if flags & text:
            end = data.find(0, end) + 1 or len(data)
    return len(data) > end + 2


class Decompressor:
    """Feed it whenever `take` gives nothing. Parallel compressors write many streams in a row.

    `size` is that of the compressed file, if known. Offsets in errors count unpacked bytes.
    """

    def __init__(self, compression: str, shown: str, size: int | None = None) -> None:
        self.fed = self.taken = 0
        self._compression = compression
        self._shown = shown
        self._size = size
        self._decoder: _Decoder | None = None
        self._failure: type[Exception] = OSError
        self._input = b""

    def feed(self, data: bytes) -> None:
        self._input += data
        self.fed += len(data)

    def take(self) -> bytes:
        while (decoder := self._current()) and (self._input or not decoder.needs_input):
            data = b""
            if decoder.needs_input:
                data, self._input = self._input, b""
            try:
                piece = decoder.decompress(data, _PIECE)
            except self._failure as error:
                if "memory" in str(error).lower():  # Neither library has a class for it.
                    raise self._too_demanding() from None
                raise self._error(f"cannot be unpacked ({error})") from None
            if decoder.eof:
                self._decoder, self._input = None, decoder.unused_data + self._input
            if piece:
                self.taken += len(piece)
                self._check(self.taken, self._size or self.fed)
                return piece
        return b""

    def _current(self) -> _Decoder | None:
        if self._decoder is None:
            self._input = self._input.lstrip(b"\0")
            if self._input and (self._compression != "gzip" or _has_gzip_header(self._input)):
                self._decoder, self._failure = _start(self._compression)
        return self._decoder

    def finish(self) -> None:
        if self._decoder is not None or self._input:
            raise self._error("is cut short")

    def expect(self, stop: int) -> None:
        """Refuse now what would be refused on the way to `stop`."""
        if self._size is not None:
            self._check(stop, self._size)

    def _check(self, unpacked: int, packed: int) -> None:
        if unpacked > max(ALWAYS_ALLOWED, LARGEST_RATIO * packed):
            raise FormatError(
                f"{format_size(packed)} would unpack to {format_size(unpacked)} or more, and the"
                f" limit is {LARGEST_RATIO} times the size. If you trust the file, store it"
                " uncompressed.",
                file=self._shown,
                offset=self.taken,
            )

    def _too_demanding(self) -> FormatError:
        return FormatError(
            f"the {self._compression} data needs too much memory to unpack. Compress it again with"
            " a smaller dictionary or window.",
            file=self._shown,
            offset=self.taken,
        )

    def _error(self, problem: str) -> FormatError:
        message = f"the {self._compression} data {problem}. Copy or write the file again."
        return FormatError(message, file=self._shown, offset=self.taken)


def decompress(compression: str, pieces: Iterable[bytes], shown: str) -> Iterator[bytes]:
    """What `pieces` unpack to. No piece of the result is empty."""
    decompressor = Decompressor(compression, shown)
    for piece in pieces:
        decompressor.feed(piece)
        yield from iter(decompressor.take, b"")
    decompressor.finish()
