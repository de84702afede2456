"""Reading a tar archive's headers: v7, ustar, GNU and PAX. No I/O.

The parser is shown chunks on the archive, and says where each file's bytes are. It never needs
those bytes, so a caller may skip them. It wants `need` bytes at `offset`; both only move forward.

An archive is sound if every header's checksum holds, it ends with a block of zeros, and nothing but
zeros follows that. Anything else is a `FormatError`, raised after the members before it.
"""

from __future__ import annotations

import contextlib
import mmap
import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from isal.isal_zlib import adler32

from aiocache._formats import tar_bulk
from aiocache._formats.compression import compression_of, decompress
from aiocache._sizes import GIB, KIB, MIB, format_size
from aiocache.errors import FormatError
from aiocache.fetchers.urls import scrub

BLOCK = 512
#: All the headers of one member, with their long names and PAX records.
LARGEST_HEADER = MIB
LARGEST_MEMBER = 64 * GIB

#: The kinds of members whose bytes are not simply there.
HARD_LINK, SYMBOLIC_LINK, SPARSE = b"12S"
_FILES, _WITHOUT_DATA = b"0\x007", b"123456"
_LONG_NAME, _LONG_LINK, _GLOBAL = b"LKg"
_EXTENSIONS = b"LKxXg"
_ZEROS = bytes(BLOCK)
_COMMON = struct.Struct("100s24x11sB12x8sB188xB166x")
_OCTAL = re.compile(rb" *([0-7]*) *(?:\0.*)?", re.DOTALL)
_RECORD = re.compile(rb"([0-9]{1,8}) ([^=]+)=")
#: Python's tarfile, and so WebDataset's writer, puts such a record before every member.
_TIMES = b"|".join(rb"%d [acm]time=[0-9.]{%d}\n" % (n, n - 10) for n in range(30, 10, -1))
_ONLY_TIMES = re.compile(b"(?:%b)+" % _TIMES)

#: Members are small if their headers are this close together.
_DENSE = 8 * KIB
#: Headers are read in bulk from chunks of this many bytes: with small members, and with large.
_BULK, _BULK_WIDE = 64 * KIB, 8 * MIB

#: One read takes in a label or two, and the header of the large member after them.
_SKIM_READ = 2 * KIB

#: From a size and an offset, like `os.pread`.
Pread = Callable[[int, int], bytes]

_AGAIN = "Copy or write the shard again"

#: For checksum fields seen so far, the byte sum that Adler-32 reports for a sound header.
_sums: dict[bytes, int] = {}

_WORDS = {"gzip": "gzip", "zstd": "Zstandard", "bz2": "bzip2", "xz": "XZ"}


class Chunk(NamedTuple):
    """`data[0]` is at offset `base` in the archive, and `data` is good up to offset `stop`."""

    data: bytes | mmap.mmap
    base: int
    stop: int


class Unusual(NamedTuple):
    kind: int
    #: What a link points to.
    target: str


class Members(NamedTuple):
    """Files and links, as columns. `heads` is where each one's first header starts."""

    names: list[str]
    heads: list[int]
    starts: list[int]
    sizes: list[int]
    #: The rows that are links or sparse files.
    unusual: dict[int, Unusual]


class TarParser:
    """`shown` names the archive in errors. `offset` may be the head of any member."""

    def __init__(self, shown: str, offset: int = 0) -> None:
        self.offset = offset
        self.need = BLOCK
        #: The mean distance between the latest members.
        self.spacing = 0
        self._shown = shown
        self._head = offset
        #: The kind of the extension whose body is awaited, and what extensions have said so far.
        self._awaited: int | None = None
        self._overrides: dict[bytes, bytes] = {}
        #: The name and stored size of a sparse member, while more blocks of its map follow.
        self._sparse = b"", 0
        self._marker_at: int | None = None
        self._failure: FormatError | None = None

    @property
    def is_dense(self) -> bool:
        return self.spacing <= _DENSE

    def feed(self, chunk: Chunk) -> Members:
        found = Members([], [], [], [], {})
        self.raise_failure()
        began = self.offset
        try_bulk = chunk.stop - began >= (_BULK if self.is_dense else _BULK_WIDE)
        try:
            while self.offset + self.need <= chunk.stop:
                if self._marker_at is not None:
                    self._trailer(chunk)
                elif self._awaited is not None or self._overrides:
                    self._step(chunk, found)
                elif try_bulk:
                    try_bulk = False
                    self._bulk(chunk, found)
                elif not self._run(chunk, found):
                    self._step(chunk, found)
        except FormatError as error:
            self._failure = error
            if not found.names:
                raise
        return self._spaced(found, began)

    def skim(self, read: Pread, until: int) -> Members:
        """The ordinary members from here to about `until`, with little read but their headers."""
        found, began = Members([], [], [], [], {}), self.offset
        if self._marker_at is None and self._awaited is None and not self._overrides:
            self._run(Chunk(b"", began, began), found, read, until)
        return self._spaced(found, began)

    def _spaced(self, found: Members, began: int) -> Members:
        if found.names:
            self.spacing = (self.offset - began) // len(found.names)
        return found

    def raise_failure(self) -> None:
        """Raise the fault that ended the last `feed`, if one did."""
        if self._failure is not None:
            raise self._failure

    def finish(self, rest: bytes) -> None:
        """The input has ended, with `rest` at `offset`."""
        self.raise_failure()
        if self._marker_at is not None and self.offset >= (self._marker_at or BLOCK) + BLOCK:
            return
        if not self.offset and not rest[257:].startswith(b"ustar"):
            raise self._no_tar(rest)
        raise cut_short(self._shown, self._head)

    def _bulk(self, chunk: Chunk, found: Members) -> None:
        data, base, stop = chunk
        if run := tar_bulk.scan(data, self.offset - base, stop - base, base, dense=self.is_dense):
            run.heads[0] = self._head
            found.names.extend(_text(run.names).split("\0"))
            found.heads.extend(run.heads)
            found.starts.extend(run.starts)
            found.sizes.extend(run.sizes)
            self.offset = self._head = run.end

    def _run(self, chunk: Chunk, found: Members, read: Pread | None = None, until: int = 0) -> bool:
        """Take the headers of the commonest kinds, fast. It stops at any that it doubts."""
        data, base, stop = chunk
        at, last, head = self.offset - base, stop - base - BLOCK, self._head
        unpack, expected = _COMMON.unpack, _sums.get
        names: list[bytes] = []
        _, heads, starts, sizes, _ = found
        while True:
            if at > last:
                base, at = base + at, 0
                if (
                    not read
                    or base >= until
                    or (last := len(data := read(_SKIM_READ, base)) - 512) < 0
                ):
                    break
            header = data[at : at + 512]
            name, digits, ending, checksum, kind, prefix = unpack(header)
            if expected(checksum) != adler32(header) & 0xFFFF and not is_header(header):
                break
            if prefix or ending & 0xDF or digits.strip(b"01234567"):
                break
            size = int(digits, 8)
            if kind == 48:
                at += 512
                names.append(name.partition(b"\0")[0])
                heads.append(head)
                starts.append(at + base)
                sizes.append(size)
                at += (size + 511) & -512
                head = at + base
            elif kind != 120 or not 0 < size < 512 or at + base != head:
                break
            elif at + 512 > last and at:
                last = -1  # Its record lies past these bytes.
            elif _ONLY_TIMES.fullmatch(data, at + 512, at + 512 + size) and at + 512 <= last:
                at += 1024
            else:
                break
        if names:
            found.names.extend(_text(b"\0".join(names)).split("\0"))
        moved = at + base != self.offset
        self.offset, self._head = at + base, head
        return moved

    def _step(self, chunk: Chunk, found: Members) -> None:
        at = self.offset - chunk.base
        raw = chunk.data[at : at + self.need]
        if self._awaited == SPARSE:
            self._sparse_map(raw, found)
        elif self._awaited is not None:
            self._extension(raw)
        elif raw == _ZEROS:
            if self._overrides:
                raise self._error(f"a long name or PAX header has no member. {_AGAIN}.")
            self._marker_at, self.need = self.offset, 1
        elif is_header(raw):
            self._header(raw, found)
        elif self.offset or raw[257:262] == b"ustar":
            raise self._error(f"a tar header does not match its checksum. {_AGAIN}.")
        else:
            raise self._no_tar(raw)

    def _header(self, raw: bytes, found: Members) -> None:
        kind, said = raw[156], self._overrides
        size = _number(raw[124:136])
        if kind not in _EXTENSIONS and (digits := said.get(b"size")):
            size = int(digits) if digits.isdigit() and len(digits) < 30 else None
        if size is None:
            raise self._error(f"a tar header's size is not a number. {_AGAIN}.")
        if kind in _EXTENSIONS:
            return self._await(kind, size)
        name = said.get(b"sparse") or said.get(b"path") or _name(raw)
        if kind in _WITHOUT_DATA or (not kind and name.endswith(b"/")):
            size = 0
        if size > LARGEST_MEMBER:
            raise self._error(
                f"the member {_text(name)[:200]!r} has {format_size(size)}, and the limit is"
                f" {LARGEST_MEMBER // GIB} GiB. Store it outside the shard."
            )
        if kind == SPARSE and raw[482]:
            self._sparse = name, size
            return self._await(SPARSE, BLOCK)
        target = said.get(b"linkpath") or _string(raw[157:257])
        return self._member(found, SPARSE if b"sparse" in said else kind, name, size, target)

    def _member(self, found: Members, kind: int, name: bytes, size: int, target: bytes) -> None:
        """Its data starts after the block at `offset`."""
        if is_unusual := kind in (HARD_LINK, SYMBOLIC_LINK, SPARSE):
            found.unusual[len(found.names)] = Unusual(kind, _text(target))
        if is_unusual or (kind in _FILES and (kind or not name.endswith(b"/"))):
            found.names.append(_text(name))
            found.heads.append(self._head)
            found.starts.append(self.offset + BLOCK)
            found.sizes.append(size)
        self._head = self.offset = self.offset + BLOCK + padded(size)
        self._overrides.clear()

    def _sparse_map(self, block: bytes, found: Members) -> None:
        if block[504]:
            return self._await(SPARSE, BLOCK)
        self._awaited = None
        return self._member(found, SPARSE, *self._sparse, b"")

    def _await(self, kind: int, size: int) -> None:
        if self.offset + BLOCK + size - self._head > LARGEST_HEADER:
            raise self._error(
                f"a member's headers are over the limit of {LARGEST_HEADER // MIB} MiB. Write the"
                " shard without such long names or attributes."
            )
        self.offset += BLOCK
        if size:
            self._awaited, self.need = kind, size

    def _extension(self, body: bytes) -> None:
        kind, said = self._awaited, self._overrides
        if kind in (_LONG_NAME, _LONG_LINK):
            said.setdefault(b"path" if kind == _LONG_NAME else b"linkpath", _string(body))
        elif kind != _GLOBAL:
            for keyword, value in dict(self._records(body)).items():
                if keyword in (b"path", b"linkpath", b"size"):
                    said.setdefault(keyword, _string(value))
                elif keyword.startswith(b"GNU.sparse."):
                    name = _string(value) if keyword == b"GNU.sparse.name" else b""
                    said[b"sparse"] = name or said.get(b"sparse", b"")
        self.offset += padded(len(body))
        self._awaited, self.need = None, BLOCK

    def _records(self, body: bytes) -> Iterator[tuple[bytes, bytes]]:
        at = 0
        while at < len(body) and body[at]:
            match = _RECORD.match(body, at)
            end = at + int(match[1]) if match else 0
            if not match or not match.end() < end <= len(body) or body[end - 1] != ord("\n"):
                raise self._error(f"a PAX header is damaged. {_AGAIN}.")
            yield match[2], body[match.end() : end - 1]
            at = end

    def _trailer(self, chunk: Chunk) -> None:
        """Zeros in place of a header may be damage, which would hide all the members after it."""
        stop = min(chunk.stop, self.offset + MIB)
        rest = chunk.data[self.offset - chunk.base : stop - chunk.base]
        if rest != bytes(len(rest)):
            if not self._marker_at:
                raise self._no_tar(_ZEROS)
            raise FormatError(
                "the archive ends here, but more data follows. If archives were joined with cat,"
                f" join them with `tar --concatenate`. Otherwise it is damaged. {_AGAIN}.",
                file=self._shown,
                offset=self._marker_at,
            )
        self.offset = stop

    def _no_tar(self, start: bytes) -> FormatError:
        shown = scrub(start.decode(errors="replace"))[:100]
        what = f"it starts with {shown!r}" if start else "it is empty"
        message = f"this is not a tar archive: {what}. Check the URL, and any login that it needs."
        return NotATarError(message, file=self._shown, offset=0)

    def _error(self, message: str) -> FormatError:
        return FormatError(message, file=self._shown, offset=self.offset)


class NotATarError(FormatError, ValueError):
    """WebDataset's users catch `ValueError`."""


def unreadable(kind: int, name: str, shown: str, offset: int) -> FormatError:
    """For a symbolic link or a sparse file that a sample needs."""
    what = "a sparse file. Write the shard without tar's --sparse"
    if kind == SYMBOLIC_LINK:
        what = "a symbolic link, which holds no data. Write the shard with `tar --dereference`"
    message = f"{name[:200]!r} is {what}, or leave the member out with select=."
    return FormatError(message, file=shown, offset=offset)


def cut_short(shown: str, offset: int) -> FormatError:
    message = f"the shard is cut short: its end marker is missing. {_AGAIN}."
    return FormatError(message, file=shown, offset=offset)


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def is_header(block: bytes) -> bool:
    """Whether `block` starts with a header whose checksum holds. Old tars summed signed bytes."""
    field = block[148:156]
    if len(block) < BLOCK or (written := _number(field)) is None:
        return False
    total = sum(block[:BLOCK])
    if written == total - sum(field) + 256:
        if len(_sums) < 1 << 14:
            _sums[field] = (total + 1) % 65521
        return True
    return written == sum(struct.unpack_from("148b8x356b", block)) + 256


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    match = _OCTAL.fullmatch(field)
    return int(match[1] or b"0", 8) if match else None


def _name(header: bytes) -> bytes:
    name = _string(header[:100])
    # GNU keeps times where ustar has the prefix.
    prefix = b"" if header[257:265] == b"ustar  \0" else _string(header[345:500])
    return prefix + b"/" + name if prefix else name


def _string(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _text(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def tar_compression(start: bytes) -> str | None:
    """From a file's first 512 bytes. A plain tar starts with a name, which may look like magic."""
    found = compression_of(start)
    return None if found is None or is_header(start) else found


def describe(start: bytes) -> str:
    """What a file that starts so holds, in the words of `file`."""
    if compression := tar_compression(start):
        pieces, unpacked = decompress(compression, [start], ""), b""
        with contextlib.suppress(FormatError):
            while len(unpacked) < BLOCK and (piece := next(pieces, b"")):
                unpacked += piece
        packing = f"{_WORDS[compression]} compressed data"
        return f"{kind} ({packing})" if (kind := _tar_kind(unpacked)) else packing
    return _tar_kind(start) or ("HTML document" if is_page(start) else "data" if start else "empty")


def is_page(start: bytes) -> bool:
    return bool(re.match(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)", start))


def _tar_kind(start: bytes) -> str | None:
    if is_header(start):
        return "POSIX tar archive" if start[257:262] == b"ustar" else "tar archive"
    return "empty tar archive" if len(start) >= 2 * BLOCK and not start.strip(b"\0") else None
