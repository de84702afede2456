"""A shard's index, in two stored forms. No I/O.

A *listing* has every file in the tar, and is what a manifest publishes. After its header come four
columns of 64-bit numbers (head, start, size, xxh3), a text, and the names joined by NULs. The text
is the version of a local file whose bytes were not read, and whose checksums are therefore zero. A
symbolic link or a sparse file has 0 for its start, and its kind for its size.

A *sample table* is a listing grouped into samples by one naming. It is read in place, from shared
memory. After its header come a record per sample and one more, a record per member, the same text,
the extensions joined by NULs, and the keys.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import struct
from array import array
from collections.abc import Iterator

import numpy as np

from aiocache._formats.tar import BLOCK, unreadable
from aiocache._formats.tar_samples import NamingRules, bare, repeated
from aiocache.errors import FormatError

FORMAT = 1
_COMPRESSED, _SCATTERED, _REPEATS = 1, 2, 4
_TAKEN = frozenset(["__key__", "__url__"])

#: Magic, format, flags, the shard's size as stored, members, and the length of the text.
_LISTING = struct.Struct("<8sIIQQQ")
_MAGIC = b"aiotarix"
#: Flags, the shard's size, samples, members, and the lengths of the text and the extensions.
_TABLE = struct.Struct("<6Q")
_SAMPLES_AT = _TABLE.size
#: A sample's head, its first member and where its key starts; then the same of the next.
_SAMPLE = np.dtype([("head", "<u8"), ("row", "<u4"), ("key", "<u4")])
_TWO_SAMPLES = struct.Struct("<QII8xII")
_MEMBER = np.dtype([("start", "<u8"), ("size", "<u8"), ("sum", "<u8"), ("extension", "<u4")])
_ONE_MEMBER = struct.Struct("<QQQI")
_AT_ONCE = 1 << 14
#: Where a key starts is stored in 32 bits.
_MOST_KEY_BYTES = (1 << 32) - 1

#: Start, size, checksum, and the number of its extension.
Member = tuple[int, int, int, int]


class ListingWriter:
    def __init__(self) -> None:
        self.heads, self.starts, self.sizes, self.sums = (array("Q") for _ in range(4))
        self._names = bytearray()

    def add(self, names: list[str], *columns: list[int]) -> None:
        self._names += _encode("\0".join([*names, ""]))
        for own, more in zip(
            (self.heads, self.starts, self.sizes, self.sums), columns, strict=True
        ):
            own.extend(more)

    def finish(self, size: int, compressed: bool, unread_version: str) -> bytes:
        text, count = unread_version.encode(), len(self.heads)
        header = _LISTING.pack(_MAGIC, FORMAT, _COMPRESSED * compressed, size, count, len(text))
        columns = (self.heads, self.starts, self.sizes, self.sums)
        return b"".join([header, *(np.asarray(c, "<u8").data for c in columns), text, self._names])


def build_table(listing: bytes, naming: NamingRules, shown: str) -> bytes:
    """Members join their key's sample wherever they lie. But a key that comes back with the same
    first extension starts another sample, as it does in a stream."""
    flags, size, columns, text, names = _decode(listing, shown)
    keys, kinds = list[str](), dict[str, int]()
    rows, owners, extensions, first_kinds = array("q"), array("q"), array("q"), array("q")
    latest: dict[str, int] = {}
    current, owner = "", -1
    for first in range(0, len(names), _AT_ONCE):
        some = names[first : first + _AT_ONCE]
        parts, kept = naming.split_all(some, current)
        rows.extend(first + row for row in (range(len(some)) if kept is None else kept))
        for key, _, extension in parts:
            kind = kinds.setdefault(extension, len(kinds))
            if key != current:
                current, owner = key, latest.get(plain := bare(key), -1)
                if owner < 0 or first_kinds[owner] == kind:
                    owner = latest[plain] = len(keys)
                    keys.append(key)
                    first_kinds.append(kind)
                else:
                    flags |= _SCATTERED
            owners.append(owner)
            extensions.append(kind)
    if len(lacking := np.asarray(rows)[columns[1, np.asarray(rows)] == 0]):
        head, _, kind, _ = columns[:, lacking[0]].tolist()
        raise unreadable(kind, names[lacking[0]], shown, head)
    order = np.argsort(owners, kind="stable")
    grouped = _Grouped(
        keys,
        list(kinds),
        np.asarray(owners)[order],
        np.asarray(extensions)[order],
        columns[:, np.asarray(rows)[order]],
    )
    return grouped.encode(flags | _REPEATS * grouped.has_repeats(), size, text, shown)


class _Grouped:
    """Members in the order of their samples. `owners` and `kinds` index `keys` and `extensions`."""

    def __init__(
        self,
        keys: list[str],
        extensions: list[str],
        owners: np.ndarray,
        kinds: np.ndarray,
        columns: np.ndarray,
    ) -> None:
        self._keys, self._extensions = keys, extensions
        self._owners, self._kinds, self._columns = owners, kinds, columns

    def has_repeats(self) -> bool:
        pairs = self._owners * len(self._extensions) + self._kinds
        return len(np.unique(pairs)) < len(pairs) or not _TAKEN.isdisjoint(self._extensions)

    def encode(self, flags: int, size: int, text: bytes, shown: str) -> bytes:
        keys, count = list(map(_encode, self._keys)), len(self._keys)
        if sum(map(len, keys)) > _MOST_KEY_BYTES:
            raise FormatError(
                "its samples' keys add up to 4 GiB or more, which no index holds. Split it into"
                " smaller shards.",
                file=shown,
            )
        samples, members = np.zeros(count + 1, _SAMPLE), np.zeros(len(self._owners), _MEMBER)
        samples["row"] = np.searchsorted(self._owners, np.arange(count + 1))
        samples["key"] = np.fromiter(itertools.accumulate(map(len, keys), initial=0), np.uint32)
        samples["head"][:-1] = self._columns[0, samples["row"][:-1]]
        members["start"], members["size"], members["sum"] = self._columns[1:]
        members["extension"] = self._kinds
        extensions = _encode("\0".join(self._extensions))
        header = _TABLE.pack(flags, size, count, len(members), len(text), len(extensions))
        return b"".join([header, samples.tobytes(), members.tobytes(), text, extensions, *keys])


def _decode(listing: bytes, shown: str) -> tuple[int, int, np.ndarray, bytes, list[str]]:
    magic, version, flags, size, count, length = _LISTING.unpack_from(listing.ljust(_LISTING.size))
    if magic == _MAGIC and version > FORMAT:
        raise FormatError(
            f"its index has format {version}, and this aiocache reads format {FORMAT}. Upgrade"
            " aiocache-loader.",
            file=shown,
        )
    text_at = _LISTING.size + 32 * count
    names = listing[text_at + length :].decode("utf-8", "surrogatepass").split("\0")[:-1]
    if magic != _MAGIC or len(names) != count or text_at > len(listing):
        raise FormatError("its index is damaged. Run `aiocache index` again.", file=shown)
    columns = np.frombuffer(listing, "<u8", 4 * count, _LISTING.size).reshape(4, count)
    return flags, size, columns, listing[text_at : text_at + length], names


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


@functools.lru_cache(64)
def _extensions(joined: bytes) -> list[str]:
    return joined.decode("utf-8", "surrogatepass").split("\0")


class SampleTable:
    """A worker keeps thousands, so it holds offsets into one view."""

    __slots__ = (
        "_data",
        "_keys_at",
        "_members",
        "_members_at",
        "count",
        "extensions",
        "has_repeats",
        "is_compressed",
        "is_scattered",
        "is_whole",
        "size",
        "unread_version",
    )

    def __init__(self, data: memoryview) -> None:
        flags, self.size, self.count, self._members, text, extensions = _TABLE.unpack_from(data)
        self.is_compressed, self.is_scattered = bool(flags & _COMPRESSED), bool(flags & _SCATTERED)
        #: Whether a run of its samples is no range of the file.
        self.is_whole = self.is_compressed or self.is_scattered
        #: Whether some sample has an extension twice. The others are sound.
        self.has_repeats = bool(flags & _REPEATS)
        self._data = data
        self._members_at = _SAMPLES_AT + _SAMPLE.itemsize * (self.count + 1)
        text_at = self._members_at + _MEMBER.itemsize * self._members
        self._keys_at = text_at + text + extensions
        #: The version of the local file, if that stands in for checksums.
        self.unread_version = str(data[text_at : text_at + text], "ascii", "replace")
        self.extensions = _extensions(data[text_at + text : self._keys_at].tobytes())

    @property
    def is_private(self) -> bool:
        """Whether it is this process's own copy, and not a view of shared memory."""
        return isinstance(self._data.obj, bytes | bytearray)

    def sample(self, number: int) -> tuple[str, Iterator[Member]]:
        data, members_at, keys_at = self._data, self._members_at, self._keys_at
        _, row, key, next_row, next_key = _TWO_SAMPLES.unpack_from(data, _SAMPLES_AT + number * 16)
        # Before 3.12.7, collecting a cycle that holds such an iterator over a view crashes Python.
        rows = data[members_at + row * 28 : members_at + next_row * 28].tobytes()
        name = data[keys_at + key : keys_at + next_key].tobytes().decode("utf-8", "surrogatepass")
        return name, _ONE_MEMBER.iter_unpack(rows)

    @property
    def unpacked_size(self) -> int:
        """About. A tar ends with a few blocks of zeros."""
        members = np.frombuffer(self._data, _MEMBER, self._members, self._members_at)
        return int((members["start"] + members["size"]).max(initial=0)) + 32 * BLOCK

    @property
    def whole(self) -> int | None:
        """If it must be cached whole, about how many bytes that takes."""
        if self.is_compressed:
            return int(self.size) + self.unpacked_size
        return self.size if self.is_whole else None

    def head(self, number: int) -> int:
        head: int = _TWO_SAMPLES.unpack_from(self._data, _SAMPLES_AT + number * 16)[0]
        return head

    def number_from(self, offset: int) -> int:
        """Of the first sample that starts there or later, in a shard that is not scattered."""
        return bisect.bisect_left(range(self.count), offset, key=self.head)

    def check(self, shown: str, only: int | None = None) -> None:
        """Raise for the first sample that repeats an extension, or just for that one if it does."""
        numbers = range(self.count) if only is None else [only]
        for number in numbers if self.has_repeats else ():
            key, members = self.sample(number)
            taken = set(_TAKEN)
            for start, _, _, kind in members:
                if (extension := self.extensions[kind]) in taken:
                    raise repeated(shown, key, extension, max(self.head(number), start - BLOCK))
                taken.add(extension)
