import itertools
import random
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocache import FormatError
from aiocache._formats import tar, tar_bulk
from aiocache._formats.tar import Chunk, TarParser
from tests.shards import (
    by_tarfile,
    hard_link,
    parse,
    rewritten,
    samples_of,
    shard_of,
    special,
    tar_of,
)

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
INNER = tar_of([("inner.txt", b"a tar within the tar")])

words = st.text("abcé中 ._-", min_size=1, max_size=30)
names = st.lists(words, min_size=1, max_size=6).map("/".join)
contents = st.sampled_from([0, 1, 511, 512, 513, 3000]).map(b"x".__mul__) | st.just(INNER)
members = st.one_of(
    st.tuples(names, contents),
    st.tuples(names, contents),
    st.builds(hard_link, names, names),
    st.builds(special, names, st.sampled_from([tarfile.DIRTYPE, tarfile.SYMTYPE, b"6"])),
)


@settings(max_examples=120)
@given(
    st.lists(members, max_size=8),
    st.sampled_from(FORMATS),
    st.sampled_from([0, 1.5]),
    st.sampled_from([0, 70]),
    st.lists(st.integers(1, 3000) | st.just(70_000), min_size=1, max_size=5),
)
def test_reads_as_tarfile_does_whole_and_in_pieces(some, format, mtime, ordinary, steps):
    filler = [(f"{n}.bin", b"y" * n) for n in range(ordinary)]
    try:
        data = tar_of([*filler, *some, *filler], format, mtime)
    except ValueError:  # A name too long for ustar.
        data = tar_of([*filler, *some], tarfile.GNU_FORMAT, mtime)
    expected = by_tarfile(data)
    assert list(parse(data)) == expected
    assert list(parse(data, itertools.cycle([*steps, 700]), skim=True)) == expected
    assert list(parse(data, itertools.cycle([*steps, 700]))) == expected


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dense", [True, False])
def test_ordinary_headers_are_all_read_in_bulk(format, dense):
    data = shard_of(samples_of(100), format=format, mtime=1.5)
    run = tar_bulk.scan(data, 0, len(data), 0, dense=dense)
    assert run.starts == [start for _, start, _, _ in by_tarfile(data)]


def test_every_head_is_a_place_to_start_from():
    data = tar_of([(f"{'long' * (n % 50 == 49) * 40}{n}.a", b"1") for n in range(120)], 2, 1.5)
    whole = TarParser("shard").feed(Chunk(data, 0, len(data)))
    for row, head in enumerate(whole.heads):
        assert TarParser("shard", head).feed(Chunk(data, 0, len(data))).names == whole.names[row:]


def test_v7_headers_and_signed_checksums():
    data = tar_of([("é.txt", b"abc"), ("folder/", b"")])
    first, second = (rewritten(data[at : at + 512], 156, bytes(120)) for at in (0, 1024))
    signed = sum(b - 256 * (b > 127) for b in first[:148] + b" " * 8 + first[156:])
    data = first[:148] + b"%06o\0 " % signed + first[156:] + data[512:1024] + second + data[1536:]
    assert list(parse(data)) == by_tarfile(data) == [("é.txt", 512, 3, None)]


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_member_over_8_gib(format):
    member = tarfile.TarInfo("huge.bin")
    member.size = 9 << 30
    header, parser = member.tobuf(format), TarParser("shard")
    assert parser.feed(Chunk(header, 0, len(header))).sizes == [9 << 30]
    assert parser.offset == len(header) + (9 << 30)


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_anywhere_is_an_error(format):
    data = tar_of([("a.txt", b"1" * 600), ("b" * 99, b"2")], format, 1.5)
    end = by_tarfile(data)[-1][1] + 512 + 512
    for size in [*range(0, end, 512), *range(1, end, 97), end - 1]:
        with pytest.raises(FormatError) as caught:
            list(parse(data[:size]))
        assert caught.value.file == "shard"
        assert 0 <= caught.value.offset <= size + 1024
    assert list(parse(data[:end])) == by_tarfile(data)


@pytest.mark.parametrize("count", [3, 80])
def test_a_flipped_bit_in_a_header_is_an_error_after_the_members_before_it(count):
    data = tar_of([(f"{n}.a", b"1") for n in range(count)])
    chance = random.Random(0)
    for at in [*range(154), *range(156, 512)]:
        damaged = bytearray(data)
        damaged[2048 + at] ^= 1 << chance.randrange(4)
        seen = []
        with pytest.raises(FormatError, match=r"shard, offset 2048: .*checksum"):
            seen.extend(parse(bytes(damaged)))
        assert len(seen) == 2


@pytest.mark.parametrize("blocks", [1, 2, 8])
def test_zeros_do_not_hide_the_members_after_them(blocks):
    data = tar_of([(f"{n}.a", b"1") for n in range(9)])
    with pytest.raises(FormatError, match=r"offset 1024: .*more data follows"):
        list(parse(data[:1024] + bytes(512 * blocks) + data[1024 + 512 * blocks :]))


def test_limits_are_refused_at_the_header():
    header = tar_of([("a.txt", b"")])[:512]
    sized = rewritten(header, 124, b"%011o" % tar.LARGEST_HEADER)
    huge = rewritten(header, 124, b"\x80" + (tar.LARGEST_MEMBER + 1).to_bytes(11))
    for data, message in [
        (rewritten(sized, 156, b"L"), "limit of 1 MiB"),
        (rewritten(sized, 156, b"x"), "limit of 1 MiB"),
        (rewritten(header, 156, b"x") * 3000, "limit of 1 MiB"),
        (huge, "limit is 64 GiB"),
        (rewritten(header, 124, b"-0000001000"), "not a number"),
        (rewritten(header, 124, b"\xff" * 12), "not a number"),
    ]:
        with pytest.raises(FormatError, match=message):
            TarParser("shard").feed(Chunk(data, 0, len(data)))


@pytest.mark.parametrize("record", [b"99 path=a\n", b"0 path=a\n", b"x path=a\n", b"9 path=ab"])
def test_a_damaged_pax_record(record):
    data = tar_of([("x", record), ("a.txt", b"1")])
    with pytest.raises(FormatError, match="PAX header is damaged"):
        list(parse(rewritten(data[:512], 156, b"x") + data[512:]))


@pytest.mark.parametrize("repeats", [1, 100])
def test_what_is_no_tar_is_shown_without_its_secrets(repeats):
    page = b"<html>Go to https://sso.example/?token=hunter2 now</html>" * repeats
    with pytest.raises(FormatError, match="starts with '<html>Go to") as caught:
        list(parse(page))
    assert "hunter2" not in str(caught.value)
