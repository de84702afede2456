"""How members become samples. Every way of reading must agree."""

import itertools
import os
import re
import subprocess
import tarfile

import pytest
import webdataset
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiocache import FormatError
from aiocache.datasets import IndexedShardDataset, ShardDataset, iter_samples
from aiocache.datasets._shards import index
from tests.shards import COMPRESSORS, hard_link, plain, samples_of, shard_of, special, tar_of

READERS = [iter_samples, IndexedShardDataset, ShardDataset]
_numbers = itertools.count()


@pytest.fixture
def save(tmp_path):
    def save(data):
        path = tmp_path / f"{next(_numbers)}.tar"
        path.write_bytes(data)
        return str(path)

    return save


@pytest.fixture(params=READERS)
def read(request, cache, save):
    return lambda data, **options: plain(request.param(save(data), cache=cache, **options))


def named(*names):
    return tar_of([(name, name.encode()) for name in names])


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_same_as_webdataset(read, save, format):
    names = ["__meta__", "a.JPG", "a.seg.png", "v1.0/b.jpg", "v1.0/b.cls", "README", "__x__/c.txt"]
    names += [f"./{'é' * 90}.txt", "d/__e__.txt", "f."]
    data = tar_of([(name, name.encode()) for name in names], format, 1.5)
    with open(save(data), "rb") as stream:
        files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": stream}])
        expected = plain(webdataset.tariterators.group_by_keys(files))
    assert len(expected) == 5
    assert read(data) == expected


def test_no_stray_or_split_samples(read):
    members = [special("./", tarfile.DIRTYPE), ("./._a.jpg", b"fork"), ("./a.jpg", b"1")]
    members += [("._a.cls", b"fork"), ("LICENSE", b""), ("a.cls", b"2"), ("./.DS_Store", b"")]
    members += [special("x.y", tarfile.DIRTYPE), ("x.y/._b.jpg", b""), ("x.y/b.jpg", b"3")]
    members += [
        ("x.y/dotless", b""),
        special("latest", tarfile.SYMTYPE, "a.jpg"),
        ("./__m.x__", b""),
    ]
    assert read(tar_of(members)) == [
        {"__key__": "./a", "jpg": b"1", "cls": b"2"},
        {"__key__": "x.y/b", "jpg": b"3"},
    ]


def by_the_rule(names, last_dot):
    samples = []
    for name in names:
        split = r"((?:.*/)?[^./][^/]*)\.([^./]*)" if last_dot else r"((?:.*/)?[^./]+)\.([^/]*)"
        if (match := re.fullmatch(split, name)) and not re.match(r"(\./)?__[^/]*__(/|$)", name):
            if not samples or samples[-1]["__key__"] != match[1]:
                samples.append({"__key__": match[1]})
            samples[-1][match[2].lower()] = name.encode()
    return samples


ODD = [
    "{}.extra",
    "._{}.jpg",
    "x.y/{}.jpg",
    "x{}",
    "__{}__/a.jpg",
    "z{}.a.jpg",
    "q{}/.jpg",
    "q{}.jpg",
]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    folder=st.sampled_from(["", "./", "v1.0/", "a/b/"]),
    extensions=st.sampled_from([["jpg"], ["JPG", "cls"], ["jpg", "seg.png", "txt"]]),
    odd=st.dictionaries(st.integers(0, 11), st.sampled_from(ODD), max_size=2),
    last_dot=st.booleans(),
)
def test_exceptions_to_a_pattern_are_noticed(cache, save, folder, extensions, odd, last_dot):
    names = []
    for n in range(12):
        names += [f"{folder}{n}.{each}" for each in extensions if not (last_dot and "." in each)]
        names += [folder + odd[n].format(n)] if n in odd else []
    found = iter_samples(save(named(*names)), cache=cache, last_dot=last_dot)
    assert plain(found) == by_the_rule(names, last_dot)


def test_last_dot_select_and_rename(read):
    data = named("a.1.jpg", "a.1.txt", "a.2.jpg", "b_mask.png", "b.jpg", "dotless")
    assert [s["__key__"] for s in read(data, last_dot=True)] == ["a.1", "a.2", "b_mask", "b"]
    found = read(
        data,
        rename=lambda name: name.replace("_mask.png", ".mask"),
        select=lambda name: name.endswith((".mask", "b.jpg")),
    )
    assert found == [{"__key__": "b", "mask": b"b_mask.png", "jpg": b"b.jpg"}]
    assert read(data, select=lambda name: False) == []


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("remote", [False, True])
def test_views_outlast_their_reader(reader, remote, cache, save, origin):
    samples = samples_of(30, 90_000)
    url = origin.add("/a.tar", shard_of(samples)) if remote else save(shard_of(samples))
    found = plain(reader(url, cache=cache, views=True))
    cache.clear()
    assert found == samples
    assert all(type(s[e]) is memoryview and s[e].readonly for s in found for e in ("jpg", "cls"))


@pytest.mark.parametrize("twice", [0, 1, 9, 18, 19])
def test_a_repeat_within_a_pattern_is_an_error(read, twice):
    with pytest.raises(FormatError, match=f"the sample '{twice}' has the extension 'jpg' twice"):
        read(named(*(f"{n}.jpg" for n in sorted([*range(20), twice]))))


@pytest.mark.parametrize("second", ["a.JPG", "a.__key__"])
def test_a_repeated_extension_is_an_error(read, second):
    with pytest.raises(FormatError, match="offset 1024: the sample 'a' has the extension"):
        read(named("a.jpg", second, "b.jpg"))


@pytest.mark.parametrize("pack", [bytes, COMPRESSORS["gzip"]])
def test_hard_links_give_their_target(read, pack):
    members = [("a.jpg", b"old"), ("blob", b"unnamed"), hard_link("b.jpg", "./a.jpg")]
    members += [("b.cls", b"1"), ("a.jpg", b"new"), hard_link("c.jpg", "b.jpg")]
    members += [hard_link("c.cls", "blob"), hard_link("d.jpg", "a.jpg")]
    assert read(pack(tar_of(members))) == [
        {"__key__": "a", "jpg": b"old"},
        {"__key__": "b", "jpg": b"old", "cls": b"1"},
        {"__key__": "a", "jpg": b"new"},
        {"__key__": "c", "jpg": b"old", "cls": b"unnamed"},
        {"__key__": "d", "jpg": b"new"},
    ]
    with pytest.raises(FormatError, match=r"hard link to 'gone.jpg'"):
        read(pack(tar_of([hard_link("a.jpg", "gone.jpg")])))


@pytest.mark.parametrize("count", [2, 8192])
def test_scattered_members_are_joined_by_the_index_and_refused_by_a_stream(cache, save, count):
    path = save(named(*(f"{n}.{extension}" for extension in ("jpg", "cls") for n in range(count))))
    with pytest.raises(FormatError, match=r"not next to each other.*--sort=name.*Indexed"):
        list(iter_samples(path, cache=cache))
    joined = IndexedShardDataset(path, cache=cache)
    assert len(joined) == count
    assert plain([joined[1]]) == [{"__key__": "1", "jpg": b"1.jpg", "cls": b"1.cls"}]
    with pytest.raises(FormatError, match="not next to each other"):
        next(iter(ShardDataset(path, cache=cache)))


@pytest.mark.parametrize("other", ["jpg", "png"])
def test_a_stream_names_the_key_that_comes_back(cache, save, other):
    names = [f"{n}.{other if n % 2 else 'jpg'}" for n in range(60)]
    for back in (0, 7, 52, 58):
        data = tar_of([*((name, bytes(20_000)) for name in names), (f"{back}.cls", b"")])
        with pytest.raises(FormatError, match=f"'{back}' are not next to each other"):
            list(iter_samples(save(data), cache=cache))


@pytest.mark.parametrize("format", ["v7", "ustar", "gnu", "posix"])
def test_what_gnu_tar_writes(read, tmp_path, format):
    folder = tmp_path / "v1.0"
    folder.mkdir()
    for n in range(60):
        (folder / f"{n:02}.jpg").write_bytes(b"%d" % n)
        os.link(folder / "00.jpg", folder / f"{n:02}.same")
    command = ["tar", "c", f"--format={format}", "--sort=name", "-C", tmp_path, "./v1.0"]
    assert read(subprocess.run(command, capture_output=True, check=True).stdout) == [
        {"__key__": f"./v1.0/{n:02}", "jpg": b"%d" % n, "same": b"0"} for n in range(60)
    ]


@pytest.mark.parametrize("reader", READERS)
def test_one_key_in_two_shards_and_an_empty_shard(reader, cache, save):
    paths = [save(named("a.jpg")), save(tar_of([])), save(named("a.cls"))]
    assert list(reader(paths, cache=cache)) == [
        {"__key__": "a", "__url__": paths[0], "jpg": b"a.jpg"},
        {"__key__": "a", "__url__": paths[2], "cls": b"a.cls"},
    ]


def test_more_keys_than_an_index_holds_are_refused_by_name(save, cache, monkeypatch):
    samples = samples_of(5)
    total = sum(len(sample["__key__"]) for sample in samples)
    path = save(shard_of(samples))
    monkeypatch.setattr(index, "_MOST_KEY_BYTES", total - 1)
    with pytest.raises(FormatError, match="keys add up to") as caught:
        IndexedShardDataset(path, cache=cache)
    assert caught.value.file == path
    monkeypatch.setattr(index, "_MOST_KEY_BYTES", total)
    assert len(IndexedShardDataset(path, cache=cache)) == 5


def test_one_zero_block_ends_a_shard(read):
    assert len(read(named("a.txt", "b.txt")[: 5 * 512])) == 2


@pytest.mark.parametrize("others", [[], [("a.txt", b"1")]])
def test_a_symbolic_link_is_an_error_unless_left_out(read, others):
    data = tar_of([*others, special("a.wav", tarfile.SYMTYPE, "/data/a.wav")])
    with pytest.raises(FormatError, match=r"'a\.wav' is a symbolic link.*--dereference"):
        read(data)
    if others:
        assert read(data, select=lambda name: "wav" not in name) == [{"__key__": "a", "txt": b"1"}]


@pytest.mark.parametrize("format", ["gnu", "pax"])
@pytest.mark.parametrize("pieces", [1, 60])
def test_a_sparse_member_is_an_error_unless_left_out(read, tmp_path, format, pieces):
    with open(tmp_path / "a.bin", "wb") as file:
        for number in range(1, pieces + 1):
            file.seek(number << 16)
            file.write(b"x" * 4096)
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(name)
    command = ["tar", "-cS", f"--format={format}", "a.txt", "a.bin", "b.txt"]
    data = subprocess.check_output(command, cwd=tmp_path)
    with pytest.raises(FormatError, match=r"'a\.bin' is a sparse file"):
        read(data)
    found = read(data, select=lambda name: name.endswith(".txt"))
    assert [sample["txt"] for sample in found] == [b"a.txt", b"b.txt"]
