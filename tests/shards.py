"""Making shards, and reading them with the parser alone."""

import bz2
import gzip
import io
import lzma
import random
import tarfile
import tempfile
from pathlib import Path

import zstandard

from aiocache import SyncCache
from aiocache._formats.tar import Chunk, TarParser
from aiocache.datasets._shards.tools import write_manifest

COMPRESSORS = {
    "gzip": lambda data: gzip.compress(data, 1),
    "zstd": zstandard.compress,
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
}


def special(name, kind, target=""):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    return member


def hard_link(name, target):
    return special(name, tarfile.LNKTYPE, target)


def tar_of(members, format=tarfile.USTAR_FORMAT, mtime=0):
    """Members are `(name, bytes)` or `TarInfo`s."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, encoding="utf-8") as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size, info.mtime = len(member[1]), mtime
                archive.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def samples_of(count, size=100, prefix="s"):
    chance = random.Random(f"{prefix}{count}")
    return [
        {"__key__": f"{prefix}{n:05d}", "jpg": chance.randbytes(size), "cls": b"%d" % n}
        for n in range(count)
    ]


def shard_of(samples, **options):
    members = [
        (f"{sample['__key__']}.{extension}", data)
        for sample in samples
        for extension, data in sample.items()
        if extension != "__key__"
    ]
    return tar_of(members, **options)


def serve(origin, counts, size=100, pack=bytes):
    """The URLs of shards with so many samples each, and all their samples."""
    shards = [samples_of(count, size, f"s{n}-") for n, count in enumerate(counts)]
    urls = [origin.add(f"/{n}.tar", pack(shard_of(each))) for n, each in enumerate(shards)]
    return urls, [sample for shard in shards for sample in shard]


def publish(origin, counts, size=100, pack=bytes, suffix="tar"):
    """The URL of a manifest of shards with so many samples each, and the samples' keys."""
    keys = []
    with tempfile.TemporaryDirectory() as scratch, SyncCache(Path(scratch, "cache")) as cache:
        (folder := Path(scratch, "set")).mkdir()
        for number, count in enumerate(counts):
            samples = samples_of(count, size, f"s{number:03}-")
            (folder / f"{number:03}.{suffix}").write_bytes(pack(shard_of(samples)))
            keys += map(key_of, samples)
        write_manifest(cache, f"{folder}/*", folder / "set.json")
        for file in folder.iterdir():
            origin.add(f"/set/{file.name}", file.read_bytes())
    return origin.base + "/set/set.json", keys


def plain(samples):
    return [{k: v for k, v in sample.items() if k != "__url__"} for sample in samples]


def key_of(sample):
    return sample["__key__"]


def rewritten(header, at, data):
    """A header with `data` at `at`, and a checksum to match."""
    block = bytearray(header)
    block[at : at + len(data)] = data
    block[148:156] = b" " * 8
    block[148:155] = b"%06o\0" % sum(block)
    return bytes(block)


def rows(members):
    names, _, starts, sizes, unusual = members
    links = {row: each.target for row, each in unusual.items()}
    return zip(names, starts, sizes, map(links.get, range(len(names))), strict=True)


def parse(data, steps=None, dense=True, skim=False):
    """Yields each member's name, start, size and link. `steps` says how the bytes arrive."""
    parser, arrived = TarParser("shard"), 0
    parser.spacing = 0 if dense else 1 << 20
    while arrived < len(data):
        arrived = min(len(data), arrived + (next(steps) if steps else len(data)))
        base = min(parser.offset, arrived)
        if skim:
            yield from rows(parser.skim(lambda size, at: data[at : at + size], arrived))
        yield from rows(parser.feed(Chunk(data[base:arrived], base, arrived)))
    parser.finish(data[parser.offset :])


def by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as archive:
        return [
            (m.name, m.offset_data, m.size * m.isreg(), None if m.isreg() else m.linkname)
            for m in archive
            if m.isreg() or m.islnk() or m.issym()
        ]
