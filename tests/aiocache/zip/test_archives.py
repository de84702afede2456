"""Zips as people make them, and those that cannot be read."""

import os
import struct
import zipfile
import zlib

import pytest

from aiocache import CacheError, CorruptDataError, FetchError, FormatError, HttpOptions
from aiocache._formats import zip as zips
from aiocache.datasets import list_urls
from tests.origin import content
from tests.support import KB, MB
from tests.zips import by_hand, end_record, files_of, record, streamed, zip_of

MEMBERS = {
    "a b/é 猫?#%20.txt": b"text " * 100,
    "empty": b"",
    "middling": content(200 * KB),
    "zeros": bytes(3 * MB),
}


def read_all(cache, archive):
    urls = list_urls(f"zip://::{archive}", cache=cache)
    return dict(
        zip((url[6:].partition("::")[0] for url in urls), cache.get_many(urls), strict=True)
    )


WRITERS = {
    "stored": zip_of,
    "deflate": lambda members: zip_of(members, zipfile.ZIP_DEFLATED),
    "bzip2": lambda members: zip_of(members, zipfile.ZIP_BZIP2),
    "lzma": lambda members: zip_of(members, zipfile.ZIP_LZMA),
    "descriptors": streamed,
    "zip64 descriptors": lambda members: streamed(members, zip64=True),
    "comment": lambda members: zip_of(members, comment=b"PK\5\6" + b"x" * 65531),
    "prepended": lambda members: b"#!/bin/sh\n" * 999 + zip_of(members),
    "padded": lambda members: zip_of(members) + bytes(300),
    "folders": lambda members: zip_of({"a b/": b"", **members, "__MACOSX/._empty": b"x"}),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_kind_is_read(origin, cache, writer):
    assert read_all(cache, origin.add("/a.zip", WRITERS[writer](MEMBERS))) == MEMBERS


def test_names_in_every_encoding(origin, cache):
    gbk = "猫.txt".encode("gbk")
    unicode_field = struct.pack("<HHBI", 0x7075, 12, 1, zlib.crc32(gbk)) + "猫.txt".encode()
    archive = by_hand(
        ("dos\\café.txt".encode("cp437"), b"1", {}),
        ("mac/cafe\u0301.txt".encode(), b"2", {}),
        (gbk, b"3", {"extra": unicode_field}),
        (b"./twice", b"old", {}),
        (b"/twice", b"new", {}),
    )
    url = origin.add("/a.zip", archive)
    expected = {"dos/café.txt": b"1", "mac/cafe\u0301.txt": b"2", "猫.txt": b"3", "twice": b"new"}
    assert read_all(cache, url) == expected
    assert cache.get(f"zip://mac/caf\xe9.txt::{url}") == b"2"
    assert cache.get(f"zip://dos\\café.txt::{url}") == b"1"


@pytest.mark.parametrize("prepended", [b"", b"stub" * 50])
def test_zip64_records_and_fields(origin, cache, monkeypatch, prepended):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1500)
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 2)
    archive = zip_of(members := {**files_of(3), "large": bytes(5000)}, zipfile.ZIP_DEFLATED)
    assert b"PK\6\6" in archive
    assert read_all(cache, origin.add("/a.zip", prepended + archive)) == members


def test_a_zip_of_18_gb_needs_no_cache_that_holds_it(tmp_path, open_cache):
    with (path := tmp_path / "huge.zip").open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("first", b"1")
        archive.start_dir = file.seek(18 << 30)
        archive.writestr("last", b"2")
    cache = open_cache(disk="8MB", shared="8MB")
    assert read_all(cache, path) == {"first": b"1", "last": b"2"}


def test_offsets_that_wrap_at_4_gib(tmp_path, cache):
    directory = b""
    with (path := tmp_path / "mac.zip").open("wb") as file:
        for number in range(4):
            offset = file.seek(number * (3 << 30))
            local, central = record(b"%d" % number, b"data %d" % number, offset % (1 << 32))
            file.write(local)
            directory += central
        file.write(directory + end_record(directory, file.tell() % (1 << 32)))
    assert read_all(cache, path) == {str(n): b"data %d" % n for n in range(4)}


def test_more_members_than_the_end_record_can_count(origin, cache):
    body, directory = bytearray(), bytearray()
    for number in range(70_000):
        local, central = record(b"%d" % number, b"%x" % number, len(body))
        body += local
        directory += central
    url = origin.add("/a.zip", bytes(body + directory + end_record(directory, len(body))))
    assert cache.get(f"zip://69999::{url}") == b"%x" % 69999
    assert len(list_urls(f"zip://6*::{url}", cache=cache)) == 11_111


SOUND = zip_of({"a": content(5000)})
REFUSED = {
    "not a zip archive.*</html>": b"<html>Sign in</html>",
    "not a zip archive.*b''": b"",
    "cut short": SOUND[:-10],
    "is cut short": zip_of({"a": b"1", "inner.zip": SOUND})[:-60],
    "bytes are missing": SOUND[:1000] + SOUND[2000:],
    "entry 1 of its directory": SOUND.replace(b"PK\1\2", b"PK\1\1"),
    "split archive. Join": by_hand((b"a", b"1", {}), disk=2),
    "encrypted": by_hand((b"a", b"1", {"flags": 1})),
    "Deflate64": by_hand((b"a", b"1", {"method": 9})),
    "symbolic link": by_hand((b"a", b"target", {"mode": 0o120777})),
    "overlap": by_hand((b"a", b"1", {}), (b"b", b"1", {"offset": 0})),
    "like a zip bomb": by_hand((b"a", b"1", {"method": 12, "size": 3 << 30})),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_says_why(origin, cache, message):
    with pytest.raises(FormatError, match=rf"a\.zip.*{message}"):
        cache.get(f"zip://a::{origin.add('/a.zip', REFUSED[message])}")


def test_the_limits_on_members_and_their_size(origin, open_cache, monkeypatch):
    cache = open_cache(http=HttpOptions(max_bytes="1MB"))
    url = origin.add("/a.zip", zip_of(MEMBERS))
    assert cache.get(f"zip://middling::{url}") == MEMBERS["middling"]
    with pytest.raises(FetchError, match="max_bytes"):
        cache.get(f"zip://zeros::{url}")
    monkeypatch.setattr(zips, "MOST_MEMBERS", 3)
    with pytest.raises(FormatError, match="more than 3 members"):
        cache.get(f"zip://empty::{origin.add('/b.zip', zip_of(MEMBERS))}")


@pytest.mark.parametrize("size", [5000, 9 * MB])
def test_a_wrong_crc_is_an_error_and_nothing_is_kept(origin, cache, size):
    archive = bytearray(zip_of({"a": content(size), "b": b"sound"}))
    archive[size // 2] ^= 1
    url = origin.add("/a.zip", bytes(archive))
    with pytest.raises(CorruptDataError, match=r"zip://a::.*CRC"):
        cache.get(f"zip://a::{url}")
    with pytest.raises(CorruptDataError), cache.open(f"zip://a::{url}") as file:
        file.read()
    assert not cache.contains(f"zip://a::{url}")
    assert cache.get(f"zip://b::{url}") == b"sound"


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_any_damaged_byte_gives_the_right_bytes_or_our_error(method):
    sound = zip_of({"a": (data := os.urandom(20) * 20)}, method)

    def read(archive):
        place = zips.find_directory(archive, len(archive), "a.zip")
        flat = zips.flatten(archive[place.start : place.stop], place, "a.zip")
        if (member := zips.Directory(flat).find("a")) is None:
            return data
        unpacker, found = zips.Unpacker(member, str), b""
        pieces = (archive[at : at + 7] for at in range(member.start, member.stop, 7))
        while not unpacker.is_done:
            found += unpacker.step(next(pieces, b"") if unpacker.needs_input else b"")
        return found

    assert read(sound) == data
    refused = 0
    for at in range(len(sound)):
        for change in (1, 0x80, 0xFF):
            try:
                assert read(sound[:at] + bytes([sound[at] ^ change]) + sound[at + 1 :]) == data
            except CacheError:
                refused += 1
    assert refused > 100
