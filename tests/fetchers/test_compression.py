import lzma
import random
import zlib

import pytest
import zstandard

from aiocache import FormatError
from aiocache._formats import compression
from aiocache._formats.compression import Decompressor, compression_of, decompress
from aiocache._formats.tar import tar_compression
from tests.shards import COMPRESSORS, samples_of, shard_of, tar_of

DATA = shard_of(samples_of(20))
every_kind = pytest.mark.parametrize("kind", COMPRESSORS)


def unpack(kind, packed, step):
    return decompress(kind, (packed[at : at + step] for at in range(0, len(packed), step)), "shard")


@every_kind
@pytest.mark.parametrize("step", [1, 7, 1000, 1 << 20])
def test_several_streams_in_pieces_of_any_size(kind, step):
    packed = COMPRESSORS[kind](DATA[:5000]) + COMPRESSORS[kind](DATA[5000:]) + bytes(8)
    assert compression_of(packed[:512]) == kind
    assert b"".join(unpack(kind, packed, step)) == DATA


@pytest.mark.parametrize("step", [1, 3, 13])
def test_a_gzip_header_with_a_name_that_arrives_in_parts(step):
    packed = COMPRESSORS["gzip"](DATA)
    named = packed[:3] + b"\x0c" + packed[4:10] + b"\4\0abcd" + b"shard-0001.tar\0" + packed[10:]
    assert b"".join(unpack("gzip", named * 2, step)) == DATA * 2


def test_zstd_may_start_with_a_skippable_frame():
    packed = b"\x50\x2a\x4d\x18\4\0\0\0abcd" + zstandard.compress(DATA)
    assert b"".join(unpack(compression_of(packed), packed, 5)) == DATA


def test_a_zstd_window_over_the_limit_is_refused():
    def frame(window_log):
        return b"\x28\xb5\x2f\xfd\0%c\x09\0\0a" % ((window_log - 10) << 3)

    assert list(unpack("zstd", frame(27), 99)) == [b"a"]
    with pytest.raises(FormatError, match="too much memory"):
        list(unpack("zstd", frame(28), 99))


def test_a_name_that_looks_like_magic_is_a_name():
    assert tar_compression(tar_of([("BZh91AY&SY.txt", b"")])[:512]) is None


@every_kind
def test_cut_or_damaged(kind):
    checked = zstandard.ZstdCompressor(write_checksum=True).compress
    packed = (checked if kind == "zstd" else COMPRESSORS[kind])(DATA)
    for size in (5, len(packed) // 2, len(packed) - 1):
        with pytest.raises(FormatError, match="cut short"):
            list(unpack(kind, packed[:size], 999))
    middle = len(packed) // 2
    with pytest.raises(FormatError, match=f"shard, offset .*{kind} data"):
        list(
            unpack(kind, packed[:middle] + random.Random(0).randbytes(9) + packed[middle + 9 :], 99)
        )


@every_kind
def test_a_bomb_is_refused_after_bounded_pieces(kind, monkeypatch):
    monkeypatch.setattr(compression, "ALWAYS_ALLOWED", 1 << 20)
    monkeypatch.setattr(compression, "LARGEST_RATIO", 10)
    decompressor = Decompressor(kind, "shard")
    decompressor.feed(COMPRESSORS[kind](bytes(4 << 20)) * 100)
    with pytest.raises(FormatError, match="would unpack to"):
        list(iter(decompressor.take, b""))
    assert decompressor.taken < 30 << 20


def xz_with_dictionary(power):
    """Only the header is changed, since compressing with such a dictionary takes ten times it."""
    packed = bytearray(lzma.compress(DATA, preset=0))
    packed[16] = 2 * (power - 12)
    packed[20:24] = zlib.crc32(packed[12:20]).to_bytes(4, "little")
    return bytes(packed)


def test_an_xz_dictionary_over_the_limit_is_refused():
    assert b"".join(unpack("xz", xz_with_dictionary(26), 999)) == DATA
    with pytest.raises(FormatError, match=r"too much memory.*smaller dictionary"):
        list(unpack("xz", xz_with_dictionary(30), 999))
