"""From a binary stream to lines of text, however the file was saved.

    chunks    the stream's bytes, decompressed if their content says so
    blocks    whole lines in bulk, with no byte-order mark, each ended by one LF
    lines     one `str` per line, blank ones too, so that counting them gives line numbers

`name` is what messages call the file, and must hold no secret. All of them stream.
"""

from __future__ import annotations

import codecs
import io
import itertools
from collections.abc import Iterator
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
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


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
    """Undoes any compression. The first chunk is long enough to hold a byte-order mark."""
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


def codec_of(head: bytes, encoding: str | None) -> str:
    """A byte-order mark outranks `encoding`."""
    marked = (codec for mark, codec in _MARKS.items() if head.startswith(mark))
    return next(marked, check_encoding(encoding or "utf-8"))


def blocks(
    stream: BinaryIO, name: str, encoding: str | None = None, *, option: str = "encoding="
) -> Iterator[str]:
    """`option` is how the caller's user gives an encoding, for messages."""
    pieces = chunks(stream, name)
    head = next(pieces, b"")
    for start, what in _NOT_TEXT.items():
        if head.startswith(start):
            raise FormatError(f"This is {what}.", file=name)
    codec, line, rest = codec_of(head, encoding), 1, ""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)

    def fault(problem: str, before: str) -> FormatError:
        return FormatError(f"This line {problem}.", file=name, line=line + before.count("\n"))

    for piece in itertools.chain([head], pieces, [b""]):
        try:
            text = decoder.decode(piece, final=not piece)
        except UnicodeError as error:
            sound = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise fault(
                f"is not valid {codec.upper()}. Name the file's encoding with {option} (such as"
                " gbk, cp1252 or utf-16-le), or save it as UTF-8",
                sound.decode(codec, "ignore"),
            ) from None
        if (place := text.find("\0")) >= 0:
            raise fault(
                "holds a NUL byte, so the file is damaged or is not text. If it is text, name its"
                f" encoding with {option} (such as utf-16-le)",
                text[:place],
            )
        text += "\n" * (not piece and bool(rest or text) and not text.endswith("\n"))
        end = text.rfind("\n") + 1
        if len(rest) + (text.find("\n") if end else len(text)) > LONGEST_LINE:
            raise fault(f"is longer than {LONGEST_LINE // MIB} MiB. Put one entry on each line", "")
        if end:
            block, rest = rest + text[:end], ""
            line += block.count("\n")
            # Files joined by `cat` have a mark at the start of each.
            yield block.removeprefix("\ufeff").replace("\n\ufeff", "\n")
        rest += text[end:]


def lines(
    stream: BinaryIO, name: str, encoding: str | None = None, *, option: str = "encoding="
) -> Iterator[str]:
    """Lines come without their endings."""
    for block in blocks(stream, name, encoding, option=option):
        yield from block[:-1].split("\n")
