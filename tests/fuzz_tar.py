"""Fuzzes the tar parser and the decompressors: `python -m tests.fuzz_tar -max_total_time=60`.

Any input must end in members or in a FormatError, the same whole as in pieces. Random changes never
get past a checksum, so most inputs have theirs put right first.
"""

import contextlib
import itertools
import sys
import tarfile
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["aiocache._formats", "aiocache.datasets._shards"]):
    from aiocache import FormatError
    from aiocache._formats import tar
    from aiocache._formats.compression import Decompressor
    from aiocache._formats.tar import describe, tar_compression
    from aiocache._formats.tar_samples import NamingRules
    from aiocache.datasets._shards.index import ListingWriter, SampleTable, build_table

from tests.shards import COMPRESSORS, hard_link, parse, rewritten, tar_of


def mended(data):
    blocks = (data[at : at + 512] for at in range(0, len(data), 512))
    return b"".join(rewritten(b, 0, b"") if b[257:262] == b"ustar" else b for b in blocks)


def outcome(data, steps, bulk_from, **how):
    tar._BULK = tar._BULK_WIDE = bulk_from
    members = []
    try:
        members.extend(parse(data, steps, **how))
    except FormatError as error:
        return members, error.offset
    return members, None


def check_grouping(names):
    writer, numbers = ListingWriter(), list(range(1, len(names) + 1))
    writer.add(names, numbers, numbers, numbers, numbers)
    for naming in (NamingRules(), NamingRules(last_dot=True)):
        if pattern := naming.pattern(names):
            expected = [(key, ".", each) for key in pattern.keys for each in pattern.extensions]
            assert naming.split_all(names[pattern.row :][: len(expected)]) == (expected, None)
        with contextlib.suppress(FormatError):
            layout = SampleTable(
                memoryview(build_table(writer.finish(0, False, ""), naming, "shard"))
            )
            rows = [member[0] for n in range(layout.count) for member in layout.sample(n)[1]]
            assert len(set(rows)) == len(rows) == len(naming.split_all(names)[0])


def check_unpacking(kind, data, step):
    decompressor = Decompressor(kind, "shard")
    with contextlib.suppress(FormatError):
        for at in range(0, len(data), step):
            decompressor.feed(data[at : at + step])
            while decompressor.take():
                if decompressor.taken > 1 << 24:
                    return
        decompressor.finish()


def check(data):
    choice, data = data[0] if data else 0, data[1:]
    describe(data)
    if kind := tar_compression(data[:512]):
        return check_unpacking(kind, data, 1 + choice)
    data = mended(data) if choice % 8 else data
    whole = outcome(data, None, 512)
    assert whole == outcome(data, None, 512, dense=False)
    assert whole == outcome(data, itertools.repeat(700), 512, skim=True)
    assert whole == outcome(data, itertools.repeat(37 + 5 * choice), 1 << 60)
    return check_grouping([name for name, *_ in whole[0]])


def seeds():
    odd = [("é" * 70 + "/b.txt", b"2"), hard_link("c.jpg", "a.jpg"), ("./._d.jpg", b"")]
    regular = [(f"{n}.{extension}", b"") for n in range(6) for extension in ("jpg", "cls")]
    yield tar_of(regular)[: 14 * 512]
    for format in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        data = tar_of([("a.jpg", b"1" * 600), *odd], format, 1.5)
        yield data
        yield from (pack(data) for pack in COMPRESSORS.values())


def main():
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(b"\1" + seed)
        atheris.Setup([sys.argv[0], "-max_len=16384", "-timeout=20", *sys.argv[1:], corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
