"""From a binary stream to lines of text, however the file was saved.

Each step stands on the one before, and can be used without those after it:

    chunks        the stream's bytes, decompressed if their content says so
    utf8_blocks   whole lines in bulk: valid UTF-8, no BOM, every line ended by one LF
    lines         one `str` per line, blank ones too, so that counting them gives line numbers

`name` is what messages call the file, and must hold no secret. All of them stream.
"""

from __future__ import annotations

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO

from aiocache._formats.compression import compression_of, decompress
from aiocache._sizes import MIB
from aiocache.errors import FormatError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

LONGEST_LINE = 16 * MIB

_CHUNK = MIB // 4
_ENOUGH_TO_TELL = 16
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or plain text",
    b"{\\rtf": "rich text. Save it as plain text",
    b"%PDF-": "a PDF. Save the list as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the file itself",
}
# UTF-32-LE's mark starts with UTF-16-LE's, so it comes first.
_MARKED = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")


def read_head(stream: BinaryIO) -> bytes:
    """Enough to tell what the stream holds, without waiting on a slow pipe for more."""
    return _head_of(iter(lambda: _read_some(stream), b""))


def _head_of(pieces: Iterator[bytes]) -> bytes:
    head = b""
    while len(head) < _ENOUGH_TO_TELL and (more := next(pieces, b"")):
        head += more
    return head


def _read_some(stream: BinaryIO, size: int = _CHUNK) -> bytes:
    data: bytes = getattr(stream, "read1", stream.read)(size)
    return data


class Rejoined(io.RawIOBase):
    """A stream with its head put back."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self._head.read(len(view)) or _read_some(self._rest, len(view))
        view[: len(data)] = data
        return len(data)


def chunks(stream: BinaryIO, name: str) -> Iterator[bytes]:
    """Undoes any compression. The first chunk is long enough to tell an encoding by, if any is."""
    head = read_head(stream)
    pieces: Iterator[bytes] = iter(lambda: _read_some(stream), b"")
    if compression := compression_of(head):
        pieces = decompress(compression, itertools.chain([head], pieces), name)
        head = _head_of(pieces)
    for piece in itertools.chain([head], pieces) if head else ():
        yield from (piece[at : at + _CHUNK] for at in range(0, len(piece), _CHUNK))


def check_encoding(encoding: str) -> str:
    """The codec's usual name. Raises ValueError if it is not a text encoding."""
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, UnicodeError):
        message = f"{encoding!r} is not a known encoding. Examples are gbk, cp1252 and shift_jis."
        raise ValueError(message) from None


def detect_encoding(head: bytes, encoding: str | None = None) -> str:
    """The codec for a file that starts with `head`. A byte-order mark outranks `encoding`."""
    asked = None if encoding is None else check_encoding(encoding)
    for codec in _MARKED:
        if head.startswith("\ufeff".encode(codec)):
            return codec
    if asked not in (None, "utf-16", "utf-32"):
        return asked
    return _wide_encoding(head[:4096]) or (f"{asked}-le" if asked else "utf-8")


def _wide_encoding(head: bytes) -> str | None:
    """Paths and URLs are mostly ASCII, whose high bytes are zero in UTF-16 and UTF-32."""
    if 0 not in head:
        return None

    def share_of_ascii(codec: str) -> float:
        sample = head.decode(codec, "replace")
        share = len(re.findall(r"[\t\n\r -~]", sample)) / len(sample)
        return share if share > 0.5 or "\n" in sample or "\r" in sample else 0

    best = max(("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"), key=share_of_ascii)
    return best if share_of_ascii(best) > 0.05 else None


def utf8_blocks(
    stream: BinaryIO, name: str, encoding: str | None = None, *, option: str = "encoding="
) -> Iterator[bytes]:
    """`option` is how the caller's user gives an encoding, for messages."""
    pieces = chunks(stream, name)
    head = next(pieces, b"")
    for start, what in _NOT_TEXT.items():
        if head.startswith(start):
            raise FormatError(f"This is {what}.", file=name)
    codec = detect_encoding(head, encoding)
    pieces = itertools.chain([head], pieces)
    line = 1
    for block in _whole_lines(pieces if codec == "utf-8" else _transcoded(pieces, codec)):
        if fault := _fault(block, codec, option):
            raise FormatError(fault[1], file=name, line=line + block.count(b"\n", 0, fault[0]))
        line += block.count(b"\n")
        if 0xEF in block:  # Files joined by `cat` have a mark at the start of each.
            block = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        yield block


def lines(
    stream: BinaryIO, name: str, encoding: str | None = None, *, option: str = "encoding="
) -> Iterator[str]:
    """Lines come without their endings."""
    for block in utf8_blocks(stream, name, encoding, option=option):
        yield from block[:-1].decode().split("\n")


def _transcoded(pieces: Iterable[bytes], codec: str) -> Iterator[bytes]:
    """What cannot be decoded becomes invalid UTF-8, for `_fault` to find on its line."""
    decoder = codecs.getincrementaldecoder(codec)("aiocache.mark")
    for piece in pieces:
        yield decoder.decode(piece).encode(errors="surrogatepass")
    yield decoder.decode(b"", final=True).encode(errors="surrogatepass")


def _mark(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error("aiocache.mark", _mark)


def _whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """A line past the limit ends the blocks, and is given without an LF."""
    rest, after_cr = b"", False
    for piece in filter(None, pieces):
        if after_cr:
            piece = piece.removeprefix(b"\n")
        after_cr = piece.endswith(b"\r")
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = piece.rfind(b"\n") + 1
        if len(rest) + (piece.find(b"\n") if end else len(piece)) > LONGEST_LINE:
            yield rest
            return
        if end:
            yield rest + piece[:end]
            rest = b""
        rest += piece[end:]
    if rest:
        yield rest + b"\n"


def _fault(block: bytes, codec: str, option: str) -> tuple[int, str] | None:
    """Where in `block` the text goes wrong, and how."""
    if (place := block.find(0)) >= 0:
        return place, (
            "This line holds a NUL byte, so the file is damaged or is not text."
            f" If it is text, name its encoding with {option}."
        )
    if not block.endswith(b"\n"):
        return 0, f"This line is longer than {LONGEST_LINE // MIB} MiB. Put one entry on each line."
    try:
        block.isascii() or block.decode()
    except UnicodeDecodeError as error:
        return error.start, (
            f"This line is not valid {codec.upper()}. Name the file's encoding with {option}"
            " (such as gbk or cp1252), or save it as UTF-8."
        )
    return None
