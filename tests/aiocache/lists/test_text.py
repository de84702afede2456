import bz2
import gzip
import io
import lzma

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from aiocache import FormatError
from aiocache._formats import text

LINES = ["images/1.jpg\t中文 label", "", "images/2.jpg\tcafé \u2028 \U0001f600"]
CLEAN = "\n".join(LINES) + "\n"


class Trickle(io.BytesIO):
    def __init__(self, data, step):
        super().__init__(data)
        self.step = step

    def read1(self, size=-1):
        return super().read1(min(size, self.step))


def read(data, encoding=None):
    return list(text.lines(io.BytesIO(data), "list.txt", encoding))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    codec=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    mark=st.sampled_from(["", "\ufeff"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    final=st.booleans(),
    pack=st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress]),
    step=st.integers(1, 200),
)
def test_every_way_of_saving_reads_the_same(codec, mark, ending, final, pack, step):
    data = pack((mark + ending.join(LINES) + ending * final).encode(codec))
    assert list(text.lines(Trickle(data, step), "list.txt", None if mark else codec)) == LINES


def test_files_joined_with_cat():
    assert read(CLEAN.encode("utf-8-sig") * 2) == LINES * 2
    assert read(gzip.compress(CLEAN.encode("utf-16")) * 2) == LINES * 2


def test_an_empty_file_has_no_lines():
    assert read(b"") == read(gzip.compress(b"")) == []


@pytest.mark.parametrize(("codec", "word"), [("gbk", "中文"), ("cp1252", "café")])
def test_another_encoding_needs_the_option(codec, word):
    data = ("a.jpg\tplain\r\n" * 50_000 + f"b.jpg\t{word}\r\n").encode(codec)
    assert read(data, codec)[-1] == f"b.jpg\t{word}"
    with pytest.raises(FormatError, match=r"list\.txt, line 50001: .*encoding="):
        read(data)


def test_the_wrong_encoding_names_the_line():
    with pytest.raises(FormatError, match=r"line 2: .*not valid GBK"):
        read(b"a\nb\x81\n", "gbk")
    with pytest.raises(FormatError, match=r"line 3: .*not valid UTF-16"):
        read(CLEAN.encode("utf-16")[:-3])


def test_a_mark_outranks_the_option():
    assert read(CLEAN.encode("utf-8-sig"), "gbk") == LINES


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding(encoding):
    with pytest.raises(ValueError, match="not a known encoding"):
        read(b"a\n", encoding)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
        (lzma.compress(CLEAN.encode())[:-9], "cut short"),
        (CLEAN[:13].encode("utf-16-le"), "line 1: .*encoding=.*utf-16-le"),
        (b"PK\x03\x04" + bytes(40), "spreadsheet"),
        (b"a.jpg\nb.jpg\n" + bytes(4096), "line 3: .*NUL"),
        (gzip.compress(b"a\n" + b"x" * (text.LONGEST_LINE + 1), 1), "line 2: .*longer than 16 MiB"),
        (zstandard.compress(b"a\n" + b"x" * (text.LONGEST_LINE + 1) + b"\n"), "line 2: .*16 MiB"),
    ],
    ids=["gzip", "xz", "unmarked", "xlsx", "zeros", "endless", "in-one-piece"],
)
def test_what_is_not_a_text_file(data, cause):
    with pytest.raises(FormatError, match=cause):
        read(data)
