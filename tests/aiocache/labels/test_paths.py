"""What a label file's paths stand for, and what a remote one may not name."""

import itertools
import json

import pytest

from aiocache import FormatError
from aiocache.datasets import LabelFileDataset
from aiocache.datasets._labels.parse import named_urls


def test_local_paths_and_urls_mix(origin, write, cache, tmp_path):
    write(b"near", "near.jpg")
    absolute, url = write(b"absolute", "abs.jpg"), origin.add("/far.jpg", b"far")
    text = f"near.jpg\t0\n{absolute}\t1\nfile://{absolute}\t2\n{url}\t3\n"
    dataset = LabelFileDataset(write(text), data_dir=tmp_path, cache=cache)
    assert dataset[0] == {"img_path": f"{tmp_path}/near.jpg", "label": "0", "image": b"near"}
    assert [item["image"] for item in dataset] == [b"near", b"absolute", b"absolute", b"far"]


def test_without_data_dir_paths_start_at_the_working_directory(write, cache, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    write(b"here", "work/a.jpg")
    monkeypatch.chdir(tmp_path / "work")
    assert LabelFileDataset(write("a.jpg\tx\n"), cache=cache)[0]["image"] == b"here"


@pytest.mark.parametrize("slash", ["", "/"])
def test_a_name_under_a_url_is_still_a_file_name(origin, write, cache, slash):
    origin.add("/set/100%25%20%231%3F.jpg", b"odd")
    data_dir = f"{origin.base}/set{slash}?sv=1&sig=abc"
    dataset = LabelFileDataset(write("./100% #1?.jpg\tx\n"), data_dir=data_dir, cache=cache)
    assert dataset[0]["image"] == b"odd"
    assert origin.log[0].path.endswith("?sv=1&sig=abc")


def test_a_remote_file_finds_its_images_beside_it_and_is_fetched_once(origin, cache):
    origin.add("/set/img/a.jpg", b"beside")
    url = origin.add("/set/labels.txt", b"img/a.jpg\tx\n") + "?v=a/b"
    for _ in range(2):
        assert LabelFileDataset(url, cache=cache)[0]["image"] == b"beside"
    assert [seen.status for seen in origin.log] == [200, 200, 304, 304]


@pytest.mark.parametrize("data_dir", [None, "local", "remote"])
@pytest.mark.parametrize(
    "path",
    [
        "{}",
        " {}",
        "\u2003{}",
        "file://{}",
        "FILE://{}",
        "pipe:touch {}.ran",
        '["http://127.0.0.1/a.jpg", "{}"]',
        '["\\u0070ipe:touch {}.ran"]',
    ],
)
def test_a_remote_file_names_nothing_local(origin, open_cache, write, tmp_path, path, data_dir):
    line = path.format(write(b"private", "private.txt"))
    url = origin.add("/labels.txt", f"{origin.base}/a.jpg\tx\n{line}\ty\n".encode())
    data_dir = {"local": tmp_path, "remote": origin.base}.get(data_dir)
    with pytest.raises(FormatError, match="line 2: A remote label file cannot name"):
        LabelFileDataset(url, data_dir=data_dir, cache=open_cache(allow_pipe=True))
    assert not list(tmp_path.glob("*.ran"))


@pytest.mark.parametrize("path", ["private.txt", "../private.txt"])
def test_nor_anything_under_a_local_data_dir(origin, cache, tmp_path, path):
    url = origin.add("/labels.txt", f"{path}\tx\n".encode())
    with pytest.raises(FormatError, match=r"line 1: .*Make data_dir a URL"):
        LabelFileDataset(url, data_dir=tmp_path, cache=cache)


def test_a_commands_output_is_not_trusted_either(open_cache, write):
    source = write(f"{write(b'private', 'private.txt')}\tx\n")
    with pytest.raises(FormatError, match="remote label file"):
        LabelFileDataset(f"pipe:cat {source}", cache=open_cache(allow_pipe=True))


def test_data_dir_is_no_command(read):
    with pytest.raises(ValueError, match="data_dir"):
        read("a.jpg\tx\n", data_dir="pipe:cat ")


@pytest.mark.parametrize("delimiter", ["\t", " ", ","])
def test_a_list_gives_one_path_for_each_seed_epoch_and_index(origin, write, cache, delimiter):
    names = [f"{n}.jpg" for n in range(3)]
    urls = {origin.add(f"/{name}", name.encode()) for name in names}
    file = write(f"{json.dumps(names)}{delimiter}x\n" * 30)

    def drawn(seed, epoch):
        options = {"data_dir": origin.base, "delimiter": delimiter, "seed": seed, "cache": cache}
        dataset = LabelFileDataset(file, **options)
        dataset.set_epoch(epoch)
        items = list(dataset)
        assert {item["label"] for item in items} == {"x"}
        assert [[item["img_path"]] for item in items] == list(map(dataset.urls_for, range(30)))
        return [item["img_path"] for item in items]

    assert set(drawn(0, 0)) == urls
    assert drawn(0, 1) == drawn(0, 1)
    assert drawn(0, 1) not in (drawn(0, 0), drawn(1, 1), drawn(1, 0))


def test_everything_named_is_listed_for_prefetch(write, cache):
    file = write('path\tlabel\na.jpg\tx\n\n["b.jpg", "http://other/c.jpg"]\ty\t10\t20\n')
    found = named_urls(file, cache, data_dir="http://host/d")
    assert list(found) == ["http://host/d/a.jpg", "http://host/d/b.jpg", "http://other/c.jpg"]


def test_that_list_is_streamed(write, cache):
    found = named_urls(write("a.jpg\tx\n" * 200_000 + "bad line\n"), cache)
    assert list(itertools.islice(found, 2)) == ["a.jpg"] * 2
    with pytest.raises(FormatError, match="line 200001"):
        list(found)
