import csv
import gzip
import io
import json
import os
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiocache import CacheError, FormatError
from aiocache.cli._url_lists import entries
from aiocache.cli._url_lists.base import ListOptions

A, B = "https://h.example/a.jpg", "https://h.example/b.jpg"
SUM = "ab" * 32
BOTH = [(A, None), (B, None)]
CHECKED = [(A, SUM), (B, None)]


def read(data, notes=None, remote=False, **options):
    stream = io.BytesIO(data.encode() if isinstance(data, str) else data)
    note = [].append if notes is None else notes.append
    return list(entries.read(stream, "list", ListOptions(**options), note, remote=remote))


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}",
        f"\n\n  {A} \n\n# a comment, with https://h.example/c\n{B}\t\n\n",
        f'"{A}"\n"{B}"\n',
        f"URL\n{A}\nURL\n{B}\n",
        f"Cats, dogs and more\n\n{A}\n{B}\n",
        f"id,url\n1,{A}\n,\n2,{B}\n",
        f"sep=;\nid;Image URL;price\n1;{A};1,5\n2;{B};2,5\n",
        f"Export of today,,\n,,\nid, picture ,label\n1, {A} ,x\n2,{B}\n",
        f"id,url\n1,{A}\nid,url\n2,{B}\n",
        f"{A}\tcat\n{B}\tbig, black dog\n",
        f"1,{A}\n2,{B}\n",
        f'"A cat, it says\t{A}\nA 12" dog\t{B}\n',
        f'url\tcaption\n{A}\t"two\nlines"\n{B}\tone\n',
        f'caption\turl\n"two\nlines"\t{A}\none\t{B}\n',
        f'caption,url\n"two\nlines, ""quoted""",{A}\n"so" it is,{B}\n',
        f"url,label\n{A},big, black cat\n{B},dog\n",
        f'id,caption,image_url\n1,"Sea\nat dusk",{A}\n2,Fog,{B}\n',
        f'"Sea\nat dusk",{A}\nFog,{B}\n',
        f"id|url\n1|{A}\n2|{B}\n",
        f'{{"url": "{A}"}}\n\n{{"n": 1, "url": "{B}"}}\n',
        f'```jsonl\n// today\n{{"url": "{A}"}}\n"{B}"\n```\n',
        f'{{"picture": "{A}"}}\n{{"picture": "{B}"}}\n',
    ],
)
@pytest.mark.parametrize(
    "save",
    [str.encode, lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16"))],
    ids=["clean", "windows"],
)
def test_lists_that_need_no_option(text, save):
    assert read(save(text)) == BOTH


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (f"url,sha256\n{A},{SUM.upper()}\n{B},\n", {}),
        (f"SHA-256\turl\nsha256:{SUM}\t{A}\nNaN\t{B}\n", {}),
        (f"{A},{SUM}\n{B},\n", {"column": "1", "sha256_column": "2"}),
        (f"{SUM} {A}\n- {B}\n", {"column": "2", "sha256_column": "1", "delimiter": " "}),
        (f"a,b,c\n{B},{A},{SUM}\n{A},{B},\n", {"column": "b", "sha256_column": "c"}),
        (f'{{"u": "{A}", "s": "{SUM}"}}\n{{"u": "{B}"}}', {"column": "u", "sha256_column": "s"}),
    ],
)
def test_digests(text, options):
    assert read(text, **options) == CHECKED
    assert read(text, **{**options, "sha256_column": ""}) == BOTH


@pytest.mark.parametrize(
    "line",
    [
        "https://h.example/w_30,h_20/my cat.jpg",
        "https://h.example/get?ids=1,2&from=https://h.example/a.jpg",
        "https://h.example/{a,b}.jpg",
        "pipe:curl -s https://h.example/a.tar | cat",
        "images/my cat.jpg",
    ],
)
def test_a_line_is_kept_whole(line):
    assert read(f"{line}\n{line}\n") == [(line, None)] * 2


def test_paths_above_the_first_url_are_no_title():
    assert read(f"a.jpg\n/data/b\n{A}\n") == [("a.jpg", None), ("/data/b", None), (A, None)]


def test_what_is_passed_over_is_told(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "My list").touch()
    notes = []
    assert read(f"My list\n{A}\n{B}\n", notes) == read(f"n,url\n1,{A}\n2,\n3,{B}\n", notes) == BOTH
    assert read("id,url\n", notes) == []
    assert notes == [
        "list, line 1: skipped 'My list' as a title.",
        "list: skipped rows with no URL: 1, the first on line 3.",
        "list lists nothing.",
    ]


@pytest.mark.parametrize(
    ("text", "options", "line", "cause"),
    [
        (f"{A},cat\n", {}, 1, "--column.*--format lines"),
        (f"{A}?w=300,cat\n{B},dog\n", {}, 1, "--column.*--format lines"),
        (f"{A},cats/big.png\n", {}, 1, "--column.*--format lines"),
        (f"{A};1,5\n", {"column": "1"}, 1, "commas and semicolons.*--delimiter"),
        (f"{A} 3\n", {}, 1, "--delimiter ' '"),
        (f"3 {A}\n", {}, 1, "several columns"),
        (f"{A}\n{B}\tdog\n", {}, 2, "several columns"),
        (f"url\tlabel\n{A}\tcat\n{B}    dog\n", {}, 3, "separated by a tab"),
        (f"label\turl\ncat\t{A}\ndog {B}\n", {}, 3, "separated by a tab"),
        (f"label,url\ncat,{A}\nbig, dog,{B}\n", {}, 3, "double quotes"),
        ("url,label\nhttps://h.example/w_3,h_2/a.jpg,cat\n", {}, 2, "double quotes"),
        (f'label,url\n"cat,{A}\ndog,{B}\n', {}, 2, "quote opens"),
        (f"id,link\n1,{A}\n", {"column": "lnk"}, 1, "no column 'lnk'.*'id', 'link'"),
        (f"small,large\n{A},{B}\n", {}, 1, "not clear which.*--column"),
        (f"url,sha256\n{A},{SUM[:32]}\n", {}, 2, "64 hexadecimal"),
        (f'{{"url": "{A}"}}\n{{"uri": "{B}"}}\n', {}, 2, "has no 'url'"),
        ('{"url": 7}\n', {}, 1, "not a URL"),
        (f'[\n"{A}"\n]\n', {}, 1, "jq -c"),
        ('{"url": ' + "[" * 100_000, {}, 1, "not JSON"),
        (f'{{"url": "{A}", "aiocache_failure": 2}}', {}, 1, "format '2'"),
        (f"n,url\né,{A}\n".encode("cp1252"), {}, 2, "--encoding"),
        ("<!DOCTYPE html>\n<title>Sign in</title>\n", {}, None, "web page"),
        (b"PAR1\x15" + bytes(50), {}, None, "damaged or cut"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals_name_line_and_cause(text, options, line, cause):
    with pytest.raises(FormatError, match=cause) as caught:
        read(text, **options)
    assert (caught.value.file, caught.value.line) == ("list", line)


def test_the_options_that_refusals_name_work():
    assert read(f"{A},cat\n{B},dog\n", column="1") == BOTH
    assert read(f"{A} 3\n{B} 4\n", column="1", delimiter=" ") == BOTH
    assert read(f"{A},cat\n", format="lines") == [(f"{A},cat", None)]
    assert read(f"名,网址\n猫,{A}\n狗,{B}\n".encode("gbk"), encoding="gbk", column="网址") == BOTH


def test_messages_hold_no_secret():
    with pytest.raises(FormatError) as caught:
        read(f"{A}\nhttps://me:hunter2@h.example/b?token=hunter2\tdog\n")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("entry", ["/etc/hostname", "file:///etc/hostname", "pipe:true", "a.jpg"])
def test_a_remote_list_names_only_urls(entry):
    with pytest.raises(FormatError, match=r"line 2: .*not an http"):
        read(f"{A}\n{entry}\n", remote=True)


@given(
    labels=st.lists(st.text(' \t\n,;|"a中', max_size=6), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    url_first=st.booleans(),
)
def test_labels_never_disturb_the_urls(labels, delimiter, url_first):
    urls = [f"https://h.example/{n},x;y.jpg" for n in range(len(labels))]
    rows = [("url", "label"), *zip(urls, labels, strict=True)]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows(row if url_first else row[::-1] for row in rows)
    assert read(file.getvalue(), quotes=delimiter == "\t" or None) == [(url, None) for url in urls]


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=2)
    return file.getvalue()


def test_parquet():
    data = parquet(TEXT=["a", "b", "c"], URL=[A, None, B], sha256=[bytes.fromhex(SUM), None, None])
    assert read(data) == CHECKED
    assert read(parquet(n=[1, 2], picture=[A, B])) == BOTH
    assert entries.rough_length(io.BytesIO(data), "list", ListOptions()) == 3
    with pytest.raises(FormatError, match="'TEXT', 'URL'"):
        read(data, column="link")


def test_parquet_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, parquet(url=[A, B]))
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        assert list(entries.read(pipe, "-", ListOptions(), print)) == BOTH


def test_parquet_without_pyarrow(monkeypatch):
    data = parquet(url=[A])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(CacheError, match=r"aiocache-loader\[parquet\]"):
        read(data)


def test_a_long_list_is_not_read_ahead():
    stream = io.BytesIO((json.dumps({"url": A}) + "\n").encode() * 200_000)
    assert next(entries.read(stream, "list", ListOptions(), print)) == (A, None)
    assert stream.tell() < 1 << 20


def test_a_hashtag_is_no_comment_and_an_indented_comment_is_one():
    rows = read("caption,path\ncat,a.jpg\n#sunset,b.jpg\n# one, two\n", column="path")
    assert rows == [("a.jpg", None), ("b.jpg", None)]
    assert read(f'{{"url": "{A}"}}\n  # note\n{{"url": "{B}"}}\n') == BOTH
