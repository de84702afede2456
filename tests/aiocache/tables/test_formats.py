import bz2
import datetime
import decimal
import gzip
import lzma
import random
import zoneinfo

import numpy as np
import pyarrow as pa
import pytest
import zstandard

from aiocache import FormatError
from aiocache.datasets import TableDataset
from aiocache.datasets._tables import arrow, arrow_packing, lines
from tests.aiocache.tables import files
from tests.support import run_python


@pytest.fixture
def read(origin, cache):
    def read(name, body, **options):
        return list(TableDataset(origin.add(f"/{name}", body), cache=cache, **options))

    return read


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK", 300)
    monkeypatch.setattr(lines, "_STEP", 100)
    monkeypatch.setattr(arrow, "BLOCK", 3000)


WRITERS = {
    "a.parquet": files.parquet,
    "a.arrow": files.arrow,
    "a.feather": lambda rows: files.arrow(rows, compression="zstd"),
    "a.arrows": files.arrows,
    "a.jsonl": files.jsonl,
    "a.json": files.jsonl,
    "a.json.gz": lambda rows: gzip.compress(files.jsonl(rows)),
    "a.jsonl.zst": lambda rows: zstandard.compress(files.jsonl(rows)),
    "a.csv": files.delimited,
    "a.csv.bz2": lambda rows: bz2.compress(files.delimited(rows)),
    "a.tsv.xz": lambda rows: lzma.compress(files.delimited(rows, "\t")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_its_rows(name, read, small_groups, tmp_path, cache):
    rows = [{"id": str(n), "text": f'é "{n}",\t\n' * (n % 4)} for n in range(330)]
    body = WRITERS[name](rows)
    assert read(name, body) == rows
    assert read("no-suffix", body, columns=["text"]) == [{"text": row["text"]} for row in rows]
    (tmp_path / name).write_bytes(body)
    local = TableDataset(tmp_path / name, cache=cache)
    assert [local[-n] for n in range(1, 331)] == rows[::-1] and local.columns == ["id", "text"]
    assert (local._catalog.groups > 1) == (name.count(".") == 1)
    with pytest.raises(IndexError):
        local[330]


@pytest.mark.parametrize("write", [files.parquet, files.arrow, files.arrows])
def test_values_come_as_they_are_stored(write, read):
    paris = datetime.datetime(2024, 10, 27, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    row = {
        "image": {"bytes": b"\xff\xd8", "path": None},
        "boxes": [[1.5, 2.0], []],
        "a.b": True,
        "a": {"b": [datetime.date(2020, 2, 29)]},
        "when": paris,
        "time": datetime.time(1, 2, 3, 4),
        "took": datetime.timedelta(-1, 5, 7),
        "price": decimal.Decimal("1.50"),
        "nothing": None,
    }
    typed = {
        "big": (2**64 - 1, pa.uint64()),
        "tags": ([("k", 1)], pa.map_(pa.string(), pa.int8())),
        "kind": ("cat", pa.dictionary(pa.int32(), pa.string())),
        "pair": ([1, 2], pa.list_(pa.int8(), 2)),
    }
    table = pa.Table.from_pylist([row] * 3)
    for name, (value, kind) in typed.items():
        table, row[name] = table.append_column(name, pa.array([value] * 3, kind)), value
    table = table.append_column("fine", pa.array([[1_001]] * 3, pa.list_(pa.timestamp("ns"))))
    row["fine"] = [datetime.datetime(1970, 1, 1, microsecond=1)]
    found = read("t", body := write(table, 2))
    assert found == [row] * 3 and found[2]["when"].tzinfo is paris.tzinfo
    assert type(found[0]["fine"][0]) is datetime.datetime
    assert read("t", body, columns=["pair", "a.b"])[2] == {"pair": [1, 2], "a.b": True}


def test_json_values_do_not_depend_on_other_lines(read):
    body = (
        b'{"a": 1, "b": "2020-01-01"}\r\n\n  {"a": 1.0} \n{"a": [123456789012345678901], "c": {}}'
    )
    expected = [{"a": 1, "b": "2020-01-01"}, {"a": 1.0}, {"a": [123456789012345678901], "c": {}}]
    assert repr(read("a.jsonl", body)) == repr(expected)
    assert read("a.jsonl", body, columns=["c"]) == [{"c": None}, {"c": None}, {"c": {}}]


@pytest.mark.parametrize(
    "body",
    [
        "\ufeffname,n\r\nZoë,007\r\nb,\r\n".encode(),
        "name\tn\nZoë\t007\nb\t".encode("utf-16"),
        "sep=;\nname;n\nZoë;007\n;\nb;\n".encode(),
        'My report,,\n,,\n name ,n,\n"Zoë",007,\nb,,\n'.encode(),
        'name, n\nZoë, "007"\nb, \n'.encode(),
        "name|n\rZoë|007\rname|n\rb|\r".encode(),
    ],
)
def test_csv_as_people_save_it(body, read):
    assert read("a.csv", body) == [{"name": "Zoë", "n": "007"}, {"name": "b", "n": ""}]


def test_csv_options_and_stray_quotes(read):
    body = '"Hi" she said\ta\n"open\tb\nc\t"open\nZoë\td\n'.encode("cp1252")
    found = read("a.tsv", body, names=["x", "y"], encoding="cp1252")
    assert [list(row.values()) for row in found] == [
        ['"Hi" she said', "a"],
        ['"open', "b"],
        ["c", '"open'],
        ["Zoë", "d"],
    ]
    assert read("b.csv", b"a b\n1,5 2\n", delimiter=" ") == [{"a": "1,5", "b": "2"}]
    assert read("c.csv", b'text\n"a, b"\nc; d\n') == [{"text": "a, b"}, {"text": "c; d"}]


def test_a_group_may_start_like_another_kind_of_file(read, small_groups):
    rows = [{"a": "%PDF-1.4", "b": str(n)} for n in range(200)]
    assert read("a.csv", files.delimited(rows)) == rows


GOOD = files.rows(200)
BAD = {
    "cut.parquet": (files.parquet(GOOD)[:-100], r"cut.parquet, offset \d+: .*cut short"),
    "empty.parquet": (b"", "does not start as a .parquet"),
    "pointer.parquet": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.arrow": (files.arrow(GOOD)[:-100], "cut.arrow: the Arrow data cannot be read"),
    "cut.arrows": (files.arrows(GOOD)[:-100], r"cut.arrows, offset \d+: batch 3"),
    "cut.jsonl": (files.jsonl(GOOD)[:-9], "cut.jsonl, line 200: .*not JSON"),
    "cut.jsonl.gz": (gzip.compress(files.jsonl(GOOD))[:-9], r"offset \d+: .*cut short"),
    "array.json": (b'[{"a": 1}]', "line 1: .*jq -c"),
    "long.jsonl.gz": (gzip.compress(b"{}\n" + b"1" * (17 << 20), 1), "line 2: .*longer than 16"),
    "cut.csv": (b"a,b\n1,2\n3", "cut.csv, line 3: this row has 1 cells"),
    "quote.csv": (b'a,b\n1,"2\n3,4\n', "line 2: a quote opens"),
    "twice.csv": (b"a,a\n1,2\n", "line 1: .*two columns 'a'"),
    "latin.csv": (b"a,b\n1,\xe9\n", "line 2: .*encoding="),
    "page.csv": (b"\n<!DOCTYPE html><p>Sign in", "a web page"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_or_left_out(name, origin, cache):
    urls = [origin.add("/good.parquet", files.parquet(GOOD)), origin.add(f"/{name}", BAD[name][0])]
    with pytest.raises(FormatError, match=BAD[name][1]):
        TableDataset(urls, cache=cache)
    assert len(TableDataset(urls, cache=cache, on_error="substitute")) == 200


@pytest.mark.parametrize(
    ("name", "write", "line"), [("a.jsonl", files.jsonl, 152), ("a.csv", files.delimited, 153)]
)
def test_a_bad_line_fails_alone(name, write, line, origin, cache, small_groups):
    body = write(GOOD).replace(b"\n", b"\n\n", 1).replace(GOOD[150]["text"].encode(), b'x",,y')
    dataset = TableDataset(url := origin.add(f"/{name}", body), cache=cache)
    with pytest.raises(FormatError) as raised:
        dataset[150]
    assert (raised.value.file, raised.value.line) == (url, line)
    assert files.ids([dataset[149], dataset[151]]) == [149, 151]
    lenient = TableDataset(url, cache=cache, on_error="substitute")
    assert files.ids(lenient.__getitems__([150, 7])) == [7, 7]


def test_a_damaged_row_group_fails_alone(origin, cache):
    body = files.parquet(GOOD, compression="none", write_page_checksum=True)
    body = body.replace(GOOD[120]["text"].encode(), b"0" * 40, 1)
    dataset = TableDataset(origin.add("/a.parquet", body), cache=cache)
    for index in (100, 149):
        with pytest.raises(FormatError, match=r"a.parquet, offset \d+: row group 2 cannot be read"):
            dataset[index]
    assert dataset[150] == GOOD[150]
    lenient = TableDataset(origin.add("/a.parquet", body), cache=cache, on_error="substitute")
    assert files.ids(lenient.filter(bool, ["text"])) == [*range(100), *range(150, 200)]


def test_a_row_group_that_unpacks_without_end_is_refused(origin, cache):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 900_000, pa.int8()), ["x" * 2000])
    body = files.parquet(pa.table({"a": column}), 10**6, store_schema=False)
    with pytest.raises(FormatError, match=r"row group 0 unpacks to 1.8 GB"):
        TableDataset(origin.add("/a.parquet", body), cache=cache)[0]


def test_schemas_must_agree_on_the_chosen_columns(origin, cache):
    def dataset(other, **options):
        tables = [{"id": 1, "tags": [], "x": None}], other
        urls = [origin.add(f"/{n}.parquet", files.parquet(each)) for n, each in enumerate(tables)]
        return TableDataset(urls, cache=cache, **options)

    narrower = pa.table({"x": ["a"], "tags": [["t"]], "id": pa.array([2], pa.int8())})
    assert dataset(narrower)[1] == {"id": 2, "tags": ["t"], "x": "a"}
    with pytest.raises(FormatError, match=r"1.parquet: .*'id' holds strings, .*0.parquet .*integ"):
        dataset([{"id": "2", "tags": [], "x": 1}])
    with pytest.raises(FormatError, match=r"1.parquet: it has no column 'tags', which .*0.parquet"):
        dataset([{"id": 2, "x": 1}])
    assert list(dataset([{"id": "2", "x": 1}], columns=["x"])) == [{"x": None}, {"x": 1}]
    with pytest.raises(ValueError, match=r"no column 'ID'. It has 'id', 'tags', 'x'"):
        dataset(narrower, columns=["ID"])


def test_a_folder_gives_its_tables(tmp_path, cache):
    (folder := tmp_path / "data[1]/_temporary").mkdir(parents=True)
    for name in ("b.jsonl", "a.jsonl", "_temporary/c.jsonl", "._a.jsonl", "state.json", "README"):
        (folder.parent / name).write_text(f'{{"name": "{name}"}}')
    (folder.parent / "empty.jsonl").touch()
    folder.parent.rename(tmp_path / "data")
    found = TableDataset(tmp_path / "data", cache=cache)
    assert [row["name"] for row in found] == ["a.jsonl", "b.jsonl"]


def test_text_needs_no_pyarrow(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n")
    (tmp_path / "a.parquet").write_bytes(files.parquet(GOOD))
    code = """
        import sys
        sys.modules["pyarrow"] = sys.modules["msgpack"] = None
        from aiocache import CacheError
        from aiocache.datasets import TableDataset
        print(TableDataset(sys.argv[1] + "/a.csv")[0])
        try:
            TableDataset(sys.argv[1] + "/a.parquet")
        except CacheError as error:
            print(error)
    """
    out = run_python(code, tmp_path)
    assert "{'a': '1', 'b': '2'}" in out and "pip install 'aiocache-loader[parquet]'" in out


def test_bulk_packing_gives_what_pyarrow_does(monkeypatch):
    monkeypatch.setattr(arrow_packing, "_LEAST_IN_BULK", 0)
    chance = random.Random(0)

    def value(kind, nulls):
        if chance.random() < nulls:
            return None
        if pa.types.is_integer(kind):
            limits = np.iinfo(kind.to_pandas_dtype())
            edges = [limits.min, limits.max, 0, 127, 128, 255, 256, -128, -129]
            return chance.choice([n for n in edges if limits.min <= n <= limits.max])
        if pa.types.is_struct(kind):
            return {field.name: value(field.type, nulls) for field in kind}
        if hasattr(kind, "value_type"):
            length = getattr(kind, "list_size", chance.randrange(3))
            return [value(kind.value_type, nulls / 4) for _ in range(length)]
        text = "é猫" * chance.randrange(20)
        return chance.random() if pa.types.is_floating(kind) else text

    numbers = [pa.int8(), pa.uint8(), pa.int32(), pa.int64(), pa.uint64(), pa.float32()]
    kinds = [*numbers, pa.float64(), pa.string(), pa.large_string(), pa.binary(), pa.struct([])]
    kinds += [pa.list_(each) for each in numbers] + [pa.list_(pa.int16(), 2)]
    kinds += [pa.large_list(pa.string()), pa.struct([(str(n), k) for n, k in enumerate(kinds)])]
    decode = arrow_packing.decoder([str(n) for n in range(len(kinds))])
    for _ in range(60):
        nulls, count = chance.choice([0, 0.3, 1]), chance.randrange(4, 9)
        columns = [pa.array([value(k, nulls) for _ in range(count)], k)[1:-1] for k in kinds]
        rows = [list(decode(bytes(each)).values()) for each in arrow_packing.packed(columns)]
        assert repr(rows) == repr([*map(list, zip(*(c.to_pylist() for c in columns), strict=True))])


def test_an_unclear_csv_names_the_option(read):
    with pytest.raises(FormatError, match=r"line 1: .*header of a single column.*delimiter="):
        read("a.csv", body := b"tags\na|b\nc|d\n")
    assert read("a.csv", body, delimiter=",") == [{"tags": "a|b"}, {"tags": "c|d"}]
    with pytest.raises(FormatError, match=r"line 2: .*quotes=False"):
        read("a.tsv", body := b'a\tb\n1\t"open\n2\t5"\n')
    assert [row["b"] for row in read("a.tsv", body, quotes=False)] == ['"open', '5"']


def test_one_column_keeps_all_of_its_rows(read):
    assert read("a.csv", b",text\n0,hello\n1,world\n") == [
        {"": "0", "text": "hello"},
        {"": "1", "text": "world"},
    ]
    with pytest.raises(FormatError, match="header of a single column"):
        read("b.csv", b"text\nfirst\nsecond\nwell, yes\nno, thanks\n")


@pytest.mark.parametrize("header", [b"a,b,,", b"a ,b"])
def test_an_untidy_header_that_comes_again_is_no_row(read, header):
    assert read("a.csv", (header + b"\n1,2\n") * 2) == [{"a": "1", "b": "2"}] * 2


def test_what_spark_left_unfinished_is_no_data(tmp_path, cache):
    for folder in ("date=1", "_key=1", "_temporary/0/date=1"):
        (tmp_path / "set" / folder).mkdir(parents=True)
        (tmp_path / "set" / folder / "part.parquet").write_bytes(files.parquet(GOOD[:2]))
    assert len(TableDataset(tmp_path / "set", cache=cache)) == 4
