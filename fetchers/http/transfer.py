"""The body of one response: decoded, and watched for stalls."""

from __future__ import annotations

import time
import zlib

from aiocache.fetchers.base import Refused
from aiocache.fetchers.http.connection import Interrupted, Response, TooSlow
from aiocache.fetchers.options import HttpOptions

#: Encoded bytes that may come beyond twice what they decode to. A body could be endless padding.
_OVERHEAD = 1 << 20
_PIECE = 1 << 20
_GZIP_START = 0x1F
_DECODED = ("gzip", "x-gzip", "deflate")
#: The other codings of HTTP. Any word but these is a label that an uploader put on plain bytes.
_UNSUPPORTED = ("br", "zstd", "compress", "x-compress", "dcb", "dcz", "aes128gcm")


def encoding_of(response: Response) -> str:
    """The coding to undo, or ""."""
    if not (labels := response.headers.get("Content-Encoding", "")):
        return ""
    words = map(str.strip, labels.lower().split(","))
    coding = ",".join(word for word in words if word in _DECODED or word in _UNSUPPORTED)
    if coding and coding not in _DECODED:
        message = f"Content-Encoding {coding[:40]!r} is not supported. Serve gzip, or none"
        raise Refused(message, response.status)
    return coding


class Transfer:
    def __init__(self, response: Response, options: HttpOptions, encoding: str = "") -> None:
        self._response = response
        self._options = options
        self._decoder = _Decoder(encoding) if encoding else None
        self._framed = response.is_framed()
        #: Whether it looks the same whole and cut. An encoding marks its own end.
        self.open_ended = not self._framed and not encoding
        self._received = self._decoded = 0
        # Since the rate was last judged: seconds spent waiting, and bytes.
        self._waited = 0.0
        self._arrived = 0

    async def read(self) -> bytes:
        if self._decoder is None:
            return await self._receive()
        try:
            return await self._decode(self._decoder)
        except zlib.error as error:
            raise Interrupted(f"the compressed body is damaged ({error})") from None

    async def _decode(self, decoder: _Decoder) -> bytes:
        while not (piece := decoder.take()):
            if self._received > 2 * self._decoded + _OVERHEAD:
                raise Interrupted("the compressed body goes on without content")
            if not (raw := await self._receive()):
                if not decoder.ended and (self._received or not self._framed):
                    raise Interrupted("the compressed body is cut short")
                break
            self._received += len(raw)
            decoder.feed(raw)
        self._decoded += len(piece)
        return piece

    async def _receive(self) -> bytes:
        options, began = self._options, time.monotonic()
        chunk = await self._response.read()
        self._waited += time.monotonic() - began
        self._arrived += len(chunk)
        if self._waited > options.stall_timeout and chunk:
            if self._arrived < options.min_rate * self._waited:
                raise TooSlow(f"the body came more slowly than min_rate={options.min_rate} B/s")
            self._waited, self._arrived = 0.0, 0
        return chunk


class _Decoder:
    """Undoes a Content-Encoding in bounded pieces, and raises `zlib.error` on damage. A gzip body
    may have several members."""

    def __init__(self, encoding: str) -> None:
        self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS)
        #: Some servers send deflate without its zlib header. The first byte tells.
        self._may_be_raw = encoding == "deflate"
        self._input = b""
        self._more = False

    @property
    def ended(self) -> bool:
        return self._stream.eof

    def feed(self, data: bytes) -> None:
        if self._may_be_raw and data[0] & 0x0F != zlib.DEFLATED and data[0] != _GZIP_START:
            self._stream = zlib.decompressobj(-zlib.MAX_WBITS)
        self._may_be_raw = False
        self._input += data

    def take(self) -> bytes:
        """Up to 1 MiB, or b"" if it must be fed first."""
        while self._input or self._more:
            if self._stream.eof:
                self._input = self._input.lstrip(b"\0")
                if not self._input:
                    break
                self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS)
            stream = self._stream
            piece = stream.decompress(self._input, _PIECE)
            self._input = stream.unused_data if stream.eof else stream.unconsumed_tail
            self._more = len(piece) == _PIECE and not stream.eof
            if piece:
                return piece
        return b""
