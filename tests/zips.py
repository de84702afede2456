"""Zip archives as various tools write them."""

import io
import struct
import zipfile
import zlib

from tests.origin import content


def zip_of(members, method=zipfile.ZIP_STORED, comment=b""):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.comment = comment
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def files_of(count, size=1000, seed=0):
    return {f"d/{n:05}.bin": content(size, f"{seed}-{n}") for n in range(count)}


def streamed(members, zip64=False):
    """Written to a pipe, so that sizes and CRCs follow the data."""

    class Pipe(io.BytesIO):
        def tell(self):
            raise OSError

    with zipfile.ZipFile(pipe := Pipe(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
    return pipe.getvalue()


def record(name, data, offset, *, flags=0, method=0, extra=b"", size=None, mode=0):
    """A local header with its data, and its entry in the directory."""
    sizes = zlib.crc32(data), len(data), len(data) if size is None else size
    common = struct.pack("<HHH4xIIIH", 20, flags, method, *sizes, len(name))
    local = b"PK\3\4" + common + struct.pack("<H", 4) + name + bytes(4) + data
    rest = struct.pack("<H6xII", len(extra), mode << 16, offset)
    return local, b"PK\1\2\x14\x03" + common + rest + name + extra


def end_record(directory, offset, disk=0):
    return struct.pack("<4sHHHHIIH", b"PK\5\6", disk, disk, 1, 1, len(directory), offset, 0)


def by_hand(*members, disk=0):
    """Each member is a name in bytes, its data, and options for `record`."""
    body = directory = b""
    for name, data, options in members:
        local, central = record(name, data, **{"offset": len(body), **options})
        body, directory = body + local, directory + central
    return body + directory + end_record(directory, len(body), disk)
