"""Fuzzes the zip parser: `python -m tests.fuzz_zip -max_total_time=60`.

Any input must end in members or in one of our errors, the same whole as in pieces. A member that
Python's zipfile reads too must have the same bytes.
"""

import contextlib
import io
import sys
import tempfile
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["aiocache._formats"]):
    from aiocache import CorruptDataError, FormatError
    from aiocache._formats import zip as parser

from tests.zips import streamed, zip_of


def unpacked(data, member, step):
    pieces, source = [], io.BytesIO(data[member.start : member.stop])
    try:
        unpacker = parser.Unpacker(member, str)
        while not unpacker.is_done:
            pieces.append(unpacker.step(source.read(step) if unpacker.needs_input else b""))
    except (FormatError, CorruptDataError):
        return None
    assert sum(map(len, pieces)) == member.size
    return b"".join(pieces)


def by_zipfile(data, name, member):
    with contextlib.suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:
        if archive.getinfo(name).header_offset == member.start:
            return archive.read(name)
    return None


def check(data):
    try:
        place = parser.find_directory(data[-parser.TAIL :], len(data), "archive")
        flat = parser.flatten(data[place.start : place.stop], place, "archive")
    except FormatError:
        return
    directory = parser.Directory(flat)
    for name in directory.names():
        if (member := directory.find(name)).size < 1 << 24:
            whole = unpacked(data, member, len(data))
            # Damage past the content's end is seen only if it comes in the same piece.
            assert whole is None or unpacked(data, member, 7) == whole
            assert whole is None or by_zipfile(data, name, member) in (None, whole)


def seeds():
    members = {"a/1.txt": b"one" * 40, "a/": b"", "é.txt": b"", "b\\2": bytes(range(99))}
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        yield zip_of(members, method)
    yield b"#!/bin/sh\n" + zip_of(members, comment=b"PK\5\6")
    yield streamed(members, zip64=True)
    limit, zipfile.ZIP64_LIMIT = zipfile.ZIP64_LIMIT, 1
    yield zip_of(members)
    zipfile.ZIP64_LIMIT = limit


def main():
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], "-max_len=4096", "-timeout=20", *sys.argv[1:], corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
