"""Undoing a Content-Encoding in bounded pieces. No I/O."""

from __future__ import annotations

import zlib

_PIECE = 1 << 20
SUPPORTED = ("gzip", "x-gzip", "deflate")


class Decoder:
    """Raises `zlib.error` on damage. A gzip body may have several members."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS)
        self._input = b""
        self._more = False

    @property
    def ended(self) -> bool:
        return self._stream.eof

    def feed(self, data: bytes) -> None:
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
