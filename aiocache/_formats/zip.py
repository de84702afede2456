"""Zip archives, after PKWARE's APPNOTE: finding the directory, flattening it, unpacking a member.

A flat directory is the number of members, a `Member` for each, the offsets between their names,
and the names in UTF-8. All are in order of name, so a look-up is a binary search in place.
"""

from __future__ import annotations

import bisect
import itertools
import stat
import struct
import unicodedata
import zlib
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aiocache._formats.compression import ALWAYS_ALLOWED, LARGEST_RATIO
from aiocache._sizes import GIB, MIB, format_size
from aiocache.errors import CorruptDataError, FormatError
from aiocache.fetchers.urls import member_name

#: Of the flat directory.
FORMAT = 1
MOST_MEMBERS, LARGEST_DIRECTORY = 20_000_000, 2 * GIB

_END = struct.Struct("<4sHH4xIIH")
_LOCATOR_SIZE = 20
_END64 = struct.Struct("<4s12xII16xQQ")
_CENTRAL = struct.Struct("<4sxB2xHH4xIIIHHH4xII")
_LOCAL = struct.Struct("<4s22xHH")
_FIELD = struct.Struct("<HH")
_MEMBER = struct.Struct("<QQQQIHH")

#: The records that end an archive lie within this many bytes of its end.
TAIL = _END64.size + _LOCATOR_SIZE + _END.size + 0xFFFF
_LONGEST_HEADER = _LOCAL.size + 2 * 0xFFFF
_IN_ZIP64 = 0xFFFFFFFF
_ZIP64_FIELD, _UNICODE_FIELD = 0x0001, 0x7075
_ENCRYPTED, _UTF8 = 0x0001, 0x0800
#: Our own flag, in a bit that the format reserves.
_LINK = 0x8000
_UNIX = 3
_STORED, _DEFLATE, _BZIP2, _LZMA = 0, 8, 12, 14
_OTHER_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "xz", 98: "PPMd"}
_LZMA_HEAD = struct.Struct("<4xBI")


class Place(NamedTuple):
    """Where the directory is."""

    start: int
    stop: int
    #: What to add to its offsets: the length of whatever was put before the archive.
    shift: int
    #: macOS has written archives above 4 GiB without Zip64, whose offsets wrap around.
    wraps: bool


class Member(NamedTuple):
    #: The range of the archive that is sure to hold its header and its data.
    start: int
    stop: int
    packed: int
    size: int
    crc: int
    method: int
    flags: int

    @property
    def is_stored(self) -> bool:
        return self.method == _STORED


def find_directory(tail: bytes, size: int, shown: str) -> Place:
    """`tail` is the last `TAIL` bytes of an archive of `size` bytes."""
    at = len(tail)
    while (at := tail.rfind(b"PK\5\6", 0, at)) >= 0:
        if at + _END.size <= len(tail):
            _, disk, first_disk, length, offset, comment = _END.unpack_from(tail, at)
            end = at + _END.size + comment
            # With more than padding after it, it is part of a comment, or of a zip in a cut zip.
            if end <= len(tail) and not tail[end:].strip(b"\0\r\n "):
                break
    else:
        raise FormatError(
            "this is not a zip archive, or is cut short, or is one part of a split archive: it"
            f" ends with {tail[-24:]!r} and not with a directory. Check the URL and its size.",
            file=shown,
        )
    if is_zip64 := at >= _LOCATOR_SIZE and tail.startswith(b"PK\6\7", at - _LOCATOR_SIZE):
        if (at := tail.rfind(b"PK\6\6", 0, max(0, at - _LOCATOR_SIZE - _END64.size + 4))) < 0:
            raise _damaged("its Zip64 record is missing", shown)
        _, disk, first_disk, length, offset = _END64.unpack_from(tail, at)
    if disk or first_disk:
        raise FormatError(
            "this is the last part of a split archive. Join the parts with `zip -s 0 NAME.zip --out"
            " whole.zip`.",
            file=shown,
        )
    stop = size - len(tail) + at
    if (shift := stop - length - offset) < 0:
        raise _damaged("bytes are missing before its directory", shown)
    if length > LARGEST_DIRECTORY:
        raise _too_many(shown)
    wraps = not is_zip64 and shift > 0 and shift % (1 << 32) == 0
    return Place(stop - length, stop, 0 if wraps else shift, wraps)


def flatten(raw: bytes | bytearray, place: Place, shown: str) -> bytes:
    """Folders are left out. Of members with one name the last counts, as it was added later."""
    starts, rest, numbers = array("Q"), bytearray(), dict[bytes, int]()
    shift, before = place.shift, 0
    try:
        for name, offset, fields in _records(raw):
            if place.wraps:
                shift, before = shift + (1 << 32) * (offset < before), offset
            if name and not name.endswith(b"/"):
                numbers[name] = len(starts)
            starts.append(offset + shift)
            rest += _MEMBER.pack(0, 0, *fields)
            if len(starts) > MOST_MEMBERS:
                raise _too_many(shown)
    except (struct.error, ValueError, OverflowError):
        raise _damaged(f"entry {len(starts) + 1} of its directory is invalid", shown) from None
    limit = place.start
    for number in sorted(range(len(starts)), key=starts.__getitem__, reverse=True):
        start, at = starts[number], number * _MEMBER.size
        packed = _MEMBER.unpack_from(rest, at)[2]
        if start + _LOCAL.size + packed > limit:
            raise _damaged("its members overlap, as in a zip bomb", shown)
        struct.pack_into("<QQ", rest, at, start, min(limit, start + _LONGEST_HEADER + packed))
        limit = start
    names, flat = sorted(numbers), bytearray(struct.pack("<Q", len(numbers)))
    for name in names:
        at = numbers[name] * _MEMBER.size
        flat += rest[at : at + _MEMBER.size]
    flat += array("Q", itertools.accumulate(map(len, names), initial=0))
    for name in names:
        flat += name
    return bytes(flat)


def _records(raw: bytes | bytearray) -> Iterator[tuple[bytes, int, tuple[int, ...]]]:
    """The count in the end record is not used, as some writers let it wrap at 65,536."""
    at = 0
    while at < len(raw) and not raw.startswith(b"PK\5\5", at):  # A signature may follow them.
        mark, system, flags, method, crc, packed, size, *lengths, mode, offset = (
            _CENTRAL.unpack_from(raw, at)
        )
        name_at = at + _CENTRAL.size
        extra_at, at = name_at + lengths[0], name_at + sum(lengths)
        if mark != b"PK\1\2" or at > len(raw):
            raise ValueError
        name, extra = bytes(raw[name_at:extra_at]), raw[extra_at : extra_at + lengths[1]]
        if _IN_ZIP64 in (size, packed, offset) and (wide := _field(extra, _ZIP64_FIELD)):
            values = list(struct.unpack_from(f"<{len(wide) // 8}Q", wide))
            size, packed, offset = (
                values.pop(0) if each == _IN_ZIP64 and values else each
                for each in (size, packed, offset)
            )
        if not name.isascii() or b"up" in extra:
            name = _decode(name, flags, extra).encode()
        if b"\\" in name or b":" in name or name.startswith((b"/", b"./")):
            name = member_name(name.decode()).encode()
        is_link = system == _UNIX and stat.S_ISLNK(mode >> 16)
        yield name, offset, (packed, size, crc, method, flags & _ENCRYPTED | _LINK * is_link)


def _field(extra: bytes | bytearray, wanted: int) -> bytes:
    at = 0
    while at + _FIELD.size <= len(extra):
        kind, length = _FIELD.unpack_from(extra, at)
        at += _FIELD.size + length
        if kind == wanted:
            return bytes(extra[at - length : at])
    return b""


def _decode(name: bytes, flags: int, extra: bytes | bytearray) -> str:
    """macOS and Linux tools write UTF-8 without saying so. Other text is rarely valid as it."""
    field = _field(extra, _UNICODE_FIELD)
    if field[5:] and field[:5] == struct.pack("<BI", 1, zlib.crc32(name)):
        return field[5:].decode(errors="replace")
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode(errors="replace") if flags & _UTF8 else name.decode("cp437")


def _damaged(problem: str, shown: str) -> FormatError:
    return FormatError(f"this zip is damaged: {problem}. Test it with `unzip -t`.", file=shown)


def _too_many(shown: str) -> FormatError:
    return FormatError(
        f"this zip has more than {MOST_MEMBERS:,} members, or a directory of more than"
        f" {format_size(LARGEST_DIRECTORY)}. Make several archives of it.",
        file=shown,
    )


class Directory:
    def __init__(self, flat: bytes | memoryview) -> None:
        self._flat = view = memoryview(flat)
        (count,) = struct.unpack_from("<Q", view)
        edges_at = 8 + count * _MEMBER.size
        self._numbers = range(count)
        self._edges = view[edges_at : edges_at + 8 * count + 8].cast("Q")
        self._names = view[edges_at + 8 * count + 8 :]

    def _name(self, number: int) -> bytes:
        return self._names[self._edges[number] : self._edges[number + 1]].tobytes()

    def _first_from(self, name: bytes) -> int:
        return bisect.bisect_left(self._numbers, name, key=self._name)

    def find(self, name: str) -> Member | None:
        """macOS writes an accent apart from its letter, where a label file has the two as one."""
        for form in (None, "NFD", "NFC"):
            spelled = name if form is None else unicodedata.normalize(form, name)
            number = self._first_from(wanted := spelled.encode(errors="surrogatepass"))
            if number in self._numbers and self._name(number) == wanted:
                return Member(*_MEMBER.unpack_from(self._flat, 8 + number * _MEMBER.size))
        return None

    def names(self, prefix: str = "") -> Iterator[str]:
        start = prefix.encode(errors="surrogatepass")
        for number in range(self._first_from(start), self._first_from(start + b"\xff")):
            yield self._name(number).decode()


def _check_readable(member: Member, shown: Callable[[], str]) -> None:
    if member.flags & _ENCRYPTED:
        problem = "is encrypted. Unpack the archive with its password, and zip it without one"
    elif member.flags & _LINK:
        problem = "is a symbolic link. Name its target, or zip the folder without `-y`"
    elif member.method not in (_STORED, _DEFLATE, _BZIP2, _LZMA):
        method = _OTHER_METHODS.get(member.method, f"method {member.method}")
        problem = f"is packed with {method}. Unpack the archive with 7-Zip, and use `zip -r`"
    elif member.size > max(ALWAYS_ALLOWED, LARGEST_RATIO * member.packed):
        problem = (
            f"would unpack from {format_size(member.packed)} to {format_size(member.size)}, like a"
            " zip bomb. If it is sound, unpack it yourself"
        )
    else:
        return
    raise FormatError(f"this member {problem}.", file=shown())


class Unpacker:
    """Turns the bytes of a member's range into its content, of which it never makes more than the
    directory declares. The last piece comes only if the CRC is right."""

    def __init__(self, member: Member, shown: Callable[[], str]) -> None:
        """`shown` gives its name for a message."""
        _check_readable(member, shown)
        self._member = member
        self._shown = shown
        self._head: bytes | None = b""
        self._codec: Any = None
        self._errors: tuple[type[Exception], ...] = (zlib.error, OSError, EOFError)
        self._packed_left, self._left, self._crc = member.packed, member.size, 0
        self.needs_input, self.is_done = True, False

    def step(self, data: bytes) -> bytes:
        """The next piece, which may be empty. Give it more `data` only if it `needs_input`."""
        if self.needs_input and not data:
            raise self._corrupt("its data ends early")
        try:
            if self._head is not None:
                data = self._past_header(self._head + data)
                if self._head is not None:
                    return b""
            data = data[: self._packed_left]
            self._packed_left -= len(data)
            piece = self._unpack(data) if self._left else b""
        except self._errors as error:
            raise self._corrupt(f"it cannot be unpacked ({error})") from None
        self._left -= len(piece)
        self._crc = zlib.crc32(piece, self._crc)
        if not self._left:
            if self._crc != self._member.crc:
                raise self._corrupt("its CRC is wrong")
            self.is_done = True
        return piece

    def _past_header(self, head: bytes) -> bytes:
        self._head, method = head, self._member.method
        if len(head) < _LOCAL.size:
            return b""
        mark, name, extra = _LOCAL.unpack_from(head)
        if mark != b"PK\3\4":
            raise self._corrupt("it is not where the directory says")
        start, more = _LOCAL.size + name + extra, _LZMA_HEAD.size * (method == _LZMA)
        if len(head) < start + more:
            return b""
        if method == _LZMA:
            import lzma  # Python can be built without it, or without bz2.

            self._errors += (lzma.LZMAError,)
            bits, window = _LZMA_HEAD.unpack_from(head, start)
            options = {"lc": bits % 9, "lp": bits // 9 % 5, "pb": bits // 45}
            options |= {"id": lzma.FILTER_LZMA1, "dict_size": min(window, self._left + 4096, GIB)}
            self._codec = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[options])
        elif method == _BZIP2:
            import bz2

            self._codec = bz2.BZ2Decompressor()
        elif method == _DEFLATE:
            self._codec = zlib.decompressobj(-15)
        self._head, self._packed_left = None, max(0, self._packed_left - more)
        return head[start + more :]

    def _unpack(self, data: bytes) -> bytes:
        codec, most = self._codec, min(self._left, MIB)
        if codec is None:
            return data[: self._left]
        if self._member.method == _DEFLATE:
            piece: bytes = codec.decompress(codec.unconsumed_tail + data, most)
            self.needs_input = len(piece) < most
        else:
            piece = codec.decompress(data, most)
            self.needs_input = codec.needs_input and len(piece) < most
        return piece

    def _corrupt(self, problem: str) -> CorruptDataError:
        return CorruptDataError(
            f"{self._shown()} is damaged in its archive: {problem}. Test that with `unzip -t`."
        )
