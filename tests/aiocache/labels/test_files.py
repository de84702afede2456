"""Label files as people save them."""

import csv
import gzip
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiocache import CacheWarning, FormatError, NotFoundError
from aiocache.datasets import LabelFileDataset
from aiocache.datasets._labels import parse
from aiocache.datasets._labels.parse import BadLine

CLEAN = "img/a.jpg\t北京 café\nimg/b c.png\t12\nimg/图.jpg\t\n"
SAMPLES = [("img/a.jpg", "北京 café"), ("img/b c.png", "12"), ("img/图.jpg", "")]

SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "joined-boms": "".join(f"\ufeff{line}" for line in CLEAN.splitlines(keepends=True)),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank-lines": "\n" + CLEAN.replace("\n", "\n\n  \n\u3000\n"),
    "empty-rows": "\t\n" + CLEAN.replace("\n", "\n\t\t\n\u00a0\t\n"),
    "no-final-newline": CLEAN[:-1],
    "header": "path\tlabel\n" + CLEAN,
    "joined-headers": "".join(f"path\tlabel\n{line}" for line in CLEAN.splitlines(keepends=True)),
    "header-again-far-down": "path\tlabel\n" + "\n" * 600_000 + "path\tlabel\n" + CLEAN,
    "spreadsheet-header": ("\t\r\nImage File\tGround truth\r\n" + CLEAN).encode("utf-16"),
    "header-after-a-block-of-blanks": "\n" * 300_000 + "filename\ttext\n" + CLEAN,
    "sizes": "img_path\tlabel\twidth\theight\n" + CLEAN.replace("\n", "\t100\t32.0\n"),
    "some-sizes": CLEAN.replace("\n", "\t100\t32\n", 1),
    "a-spoilt-size": CLEAN.replace("\n", "\t1.00E+02\t32\n").replace("1.00E+02", "1,200", 1),
    "empty-columns": CLEAN.replace("\n", "\t\t\n"),
    "sizes-then-an-empty-column": CLEAN.replace("\n", "\t100\t32\t\n"),
    "padded-paths": CLEAN.replace("img/", " img/").replace("\t", " \t"),
    "backslashes": CLEAN.replace("/", "\\"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_reads_like_the_clean_file(read, way):
    assert read(SAVED[way]) == SAMPLES


@pytest.mark.parametrize(("encoding", "label"), [("gbk", "北京"), ("cp1252", "café €")])
def test_another_encoding_needs_the_option(read, encoding, label):
    content = f"a.jpg\tplain\nb.jpg\t{label}\n".encode(encoding)
    assert read(content, encoding=encoding)[1] == ("b.jpg", label)
    with pytest.raises(FormatError, match=r"labels\.txt, line 2: .*encoding="):
        read(content)


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("a.jpg\tx\n\nb.jpg    y\n", 3, r"delimiter '\\t'.*uses spaces"),
        ("a.jpg,x y\n", 1, "set the delimiter to ','"),
        ("a.jpg\tx\nb.jpg", 2, "Expected the delimiter"),
        ("Training set\na.jpg\tx\n", 1, "title"),
        ("\nExport of 12.03.2024\t\na.jpg\tx\n", 2, "title or a header"),
        ("图片\t标签\na.jpg\tx\n", 1, "title or a header"),
        ("label\tpath\nx\ta.jpg\n", 1, "other columns"),
        ("path\tlabel\tsource\na.jpg\tx\tweb\n", 1, "other columns"),
        ("a.jpg\tx\t3\t4\n\t\t\nb.jpg\tcat\t0.9\n", 3, 'extra_columns="ignore".*"keep"'),
        ("a.jpg\tx\n\ty\n", 2, "no path"),
        ('a.jpg\tx\n"b.jpg"\t"y"\n', 2, "in quotes"),
        ("a.jpg\tx\n['b.jpg', 'c.jpg']\ty\n", 2, "not JSON"),
        ('a.jpg\tx\n["b.jpg"\ty\n', 2, "not JSON"),
        ('a.jpg\tx\n["图.jpg", "\u3000"]\ty\n', 2, "one or more paths"),
        ("a.jpg\tx\n[]\ty\n", 2, "one or more paths"),
        ('a.jpg\tx\n["b.jpg", 3]\ty\n', 2, "one or more paths"),
        pytest.param("a.jpg\tx\n" * 100_000 + "b.jpg y\n", 100_001, "delimiter", id="far-down"),
    ],
)
def test_a_bad_line_is_found_at_load(write, cache, content, line, cause):
    with pytest.raises(FormatError, match=cause) as caught:
        LabelFileDataset([write("z.jpg\tz\n", "good.txt"), write(content)], cache=cache)
    assert (caught.value.file.rpartition("/")[2], caught.value.line) == ("labels.txt", line)


def test_a_shown_line_keeps_its_secrets(read):
    with pytest.raises(FormatError) as caught:
        read("https://user:hunter2@example.invalid/a.jpg?token=hunter3 label\n")
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("delimiter", ["\t", " ", ",", "||", "\uff0c"])
def test_labels_are_kept_whole(read, delimiter):
    labels = [" two  words ", '"quoted", it\'s', f"a{delimiter}b{delimiter}c", f"x{delimiter}7"]
    labels += ['[{"transcription": "\\u4e2d", "points": [[1, 2]]}]', "a\u2028b\x0c", delimiter]
    text = "".join(f"a.jpg{delimiter}{label}\n" for label in labels)
    extra = "keep" if delimiter == "\t" else None
    assert [label for _, label in read(text, delimiter=delimiter, extra_columns=extra)] == labels


@pytest.mark.parametrize("header", ["", "path\tlabel\tscore\n"])
def test_extra_columns_can_be_ignored(read, header):
    found = read(f"{header}a.jpg\tcat\t0.9\nb.jpg\tdog\t0.8\tweb\n", extra_columns="ignore")
    assert found == [("a.jpg", "cat"), ("b.jpg", "dog")]


@pytest.mark.parametrize(
    ("delimiter", "label"), [("\t", 'say "hi"'), ("\t", '[{"points": []}]'), (",", "one, two")]
)
def test_labels_that_a_csv_writer_quoted_are_kept_with_one_warning(read, delimiter, label):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("a.jpg", "x"), *[("b.jpg", label)] * 30_000])
    with pytest.warns(CacheWarning, match=r"labels\.txt, line 2: .*looks quoted") as caught:
        samples = read(file.getvalue(), delimiter=delimiter)
    assert len(caught) == 1
    assert samples[1] == ("b.jpg", '"' + label.replace('"', '""') + '"')


@pytest.mark.parametrize("delimiter", ["\t", ",", " "])
def test_other_quotes_get_no_warning(read, delimiter):
    labels = ['"hello"', '""', '"a" and "b"', '{"text": "","x":["a","b,c","d"]}']
    text = "".join(f"a.jpg{delimiter}{label}\n" for label in labels)
    assert [label for _, label in read(text, delimiter=delimiter)] == labels


def test_a_long_first_line_takes_linear_time(read):
    assert len(read("a" + "/" * 2_000_000 + " b\tx\n")) == 1


def test_files_that_would_not_fit_in_memory_are_refused_as_they_are_read(write, cache, monkeypatch):
    monkeypatch.setattr("aiocache.datasets._labels.table.usable_memory", lambda: 4_000_000)
    endless = write(gzip.compress(b"a.jpg\tx\n" * 1_000_000) * 5_000)
    with pytest.raises(FormatError, match=r"over 2\.0 MB.*half of the memory") as caught:
        LabelFileDataset(endless, cache=cache)
    assert caught.value.line < 200_000


def test_blank_lines_take_no_memory(write, cache, monkeypatch):
    monkeypatch.setattr("aiocache.datasets._labels.table.usable_memory", lambda: 2_000_000)
    dataset = LabelFileDataset(write("\n" * 3_000_000 + "/nowhere.jpg\tx\n"), cache=cache)
    with pytest.raises(NotFoundError, match="line 3000001"):
        dataset[0]


def test_numbers_after_spaces_are_a_size_only_if_every_line_has_them(read):
    assert read("a.jpg room 4 12\nb.jpg hall\n", delimiter=" ")[0] == ("a.jpg", "room 4 12")
    assert read("a.jpg room 4 12\nb.jpg a hall 9 3\n", delimiter=" ")[1] == ("b.jpg", "a hall")


@pytest.mark.parametrize(
    "content",
    ["0001\tx\n0002\ty\n", "a\timage\nb\tphoto\n", "./top\tx\na.jpg\ty\n", "o/0\tx\na.jpg\ty\n"],
)
def test_a_first_line_without_an_extension_is_still_a_sample(read, content):
    assert len(read(content)) == 2


def test_a_bracket_may_start_a_plain_name(read):
    assert read("[1].jpg\tx\n[old] b.jpg\ty\n") == [("[1].jpg", "x"), ("[old] b.jpg", "y")]


@pytest.mark.parametrize("content", ["", "\n\n", "path\tlabel\n"])
def test_no_samples_is_an_error(read, content):
    with pytest.raises(FormatError, match="no samples"):
        read(content)


def test_a_missing_label_file_is_named(cache, tmp_path):
    with pytest.raises(NotFoundError, match=r"nowhere\.txt"):
        LabelFileDataset(tmp_path / "nowhere.txt", cache=cache)


PIECES = ["a", "b.jpg", "\t", " ", "|", "||", '"', "[", "]", '["a"]', '["a", "b"]', "\u3000", "字"]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lines=st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), max_size=4),
    delimiter=st.sampled_from(["\t", " ", "||", "字"]),
)
def test_the_bulk_pass_agrees_with_the_rules_for_one_line(read, lines, delimiter):
    lines = [f"first.jpg{delimiter}x", *lines]
    labels = []
    for number, line in enumerate(lines, 1):
        try:
            labels += (
                [] if parse.is_blank(line, delimiter) else [parse.split_line(line, delimiter)[1]]
            )
        except BadLine:
            with pytest.raises(FormatError) as caught:
                read("\n".join(lines), delimiter=delimiter, extra_columns="keep")
            assert caught.value.line == number
            return
    assert [
        label for _, label in read("\n".join(lines), delimiter=delimiter, extra_columns="keep")
    ] == labels
