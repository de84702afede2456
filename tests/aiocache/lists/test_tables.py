"""Tables whose captions could take other rows with them, and tables past the limits."""

import io

import pytest

from aiocache import FormatError
from aiocache._formats import delimited
from aiocache.cli._url_lists import entries
from aiocache.cli._url_lists.base import ListOptions

A, B, C = (f"https://h.example/{name}.jpg" for name in "abc")


def read(text, **options):
    found = entries.read(io.BytesIO(text.encode()), "list", ListOptions(**options), print)
    return [url for url, _ in found]


@pytest.mark.parametrize(
    ("text", "urls"),
    [
        (f'url\tcaption\n{A}\t"open\nb.jpg\tx\nc.jpg\n{C}\ty\n', [A, "b.jpg", "c.jpg", C]),
        (f'url\tcaption\n{A}\t"open\nb.jpg\n', [A, "b.jpg"]),
        (f'url\tcaption\n{A}\t"open\nb.jpg\t5" nail\n', [A, "b.jpg"]),
        (f"caption,url,score\nx,{A},1\n#tag,{B}\n# a note\n", [A, B]),
    ],
)
def test_no_row_is_lost_to_a_caption(text, urls):
    assert read(text) == urls


@pytest.mark.parametrize("caption", ["one\ntwo", "one\n\ttwo\nthree", 'one\n""two""\n'])
def test_a_caption_of_several_lines_adds_no_row(caption):
    assert read(f'url\tcaption\n{A}\t"{caption}"\n{B}\tx\n') == [A, B]


@pytest.mark.parametrize("rows", [f'{A}\t"open\n{B}\tx\n{C}\t5"\n', f'{A}\t"open\n{B}\n{C}\t5"\n'])
def test_a_quote_that_may_swallow_rows_of_a_tsv_is_an_error(rows):
    with pytest.raises(FormatError, match=r"line 2: .*closes on line 4.*--quotes.*--no-quotes"):
        read(text := f"url\tcaption\n{rows}")
    assert (read(text, quotes=True), read(text, quotes=False)) == ([A], [A, B, C])


def test_a_row_of_endless_lines_is_refused(monkeypatch):
    monkeypatch.setattr(delimited, "LONGEST_LINE", 1000)
    with pytest.raises(FormatError, match="line 2: a quote opens"):
        read(f"url,caption\n{A}," + '"a\n",' * 1000)


def test_the_most_columns():
    more = ",x" * (delimited.MOST_COLUMNS - 1)
    assert read(f"url{more}\n{A}{more}\n") == [A]
    with pytest.raises(FormatError, match="over 16,384 columns"):
        read(f"url{more},x\n{A}{more},x\n")
    assert read(f"url\tvector\n{A}\t{more * 2}\n") == [A]


@pytest.mark.parametrize("url", ["az://box/a.jpg", "hf://datasets/a.jpg", "my-store://a.jpg"])
def test_the_column_of_urls_is_found_for_any_scheme(url):
    assert read(f"n,picture\n1,{url}\n") == [url]
