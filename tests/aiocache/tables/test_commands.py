import gzip

import pytest

from aiocache.datasets import Cached, TableDataset
from tests.aiocache.cli.conftest import command  # noqa: F401
from tests.aiocache.tables import files
from tests.zips import zip_of


@pytest.fixture
def run(command):  # noqa: F811
    return command


@pytest.mark.parametrize("name", ["a.parquet", "a.json", "a.csv", "unnamed"])
def test_index_writes_a_manifest(run, origin, open_cache, tmp_path, name):
    rows = [{"id": str(n)} for n in range(70)]
    write = {"a.json": files.jsonl, "a.csv": files.delimited}.get(name, files.parquet)
    flags = ["--tables"] * (name == "unnamed")
    report = run.json(
        "index", origin.add(f"/{name}", write(rows)), "-o", tmp_path / "m.json", *flags
    )
    assert (report["files"], report["rows"]) == (1, 70)
    manifest = origin.add("/m.json", (tmp_path / "m.json").read_bytes())
    assert list(TableDataset(manifest, cache=open_cache())) == rows


def test_prefetch_warms_only_the_chosen_columns(run, origin, open_cache):
    files.serve(origin, 2, 200, size=4000)
    text = origin.add("/t.jsonl.gz", gzip.compress(files.jsonl(files.rows(5, 400))))
    sources = f"{origin.base}/{{0..1}}.parquet", text
    report = run.json("prefetch", "--columns", "id", *sources)
    assert report["ok"] and report["downloaded"] == 8
    assert files.sent(origin) < len(origin.objects["/0.parquet"]) / 5
    assert run.json("prefetch", "--columns", "id", *sources)["already_cached"] == 9
    dataset = TableDataset(sources, columns=["id"], cache=open_cache(offline=True))
    assert files.ids(dataset) == list(range(405))


def test_prefetch_says_what_is_wrong_with_columns(run, origin):
    [url] = files.serve(origin, 1, 2000, size=8000)
    assert "no column 'ID'" in run("prefetch", "--columns", "ID", url, status=2)[1]
    small = "--disk", "2MB", "--shared", "2MB"
    report = run.json("prefetch", "--columns", "id,text", url, *small, status=1)
    assert 0 < report["not_kept"] <= report["downloaded"] == 40


def test_tables_in_an_archive(origin, cache):
    members = {"d/a.parquet": files.parquet(files.rows(60)), "d/_SUCCESS": b"", "d/x.json": b"{}"}
    archive = origin.add(
        "/t.zip?v=1", zip_of(members | {"d/b.jsonl": files.jsonl(files.rows(5, 60))})
    )
    assert list(TableDataset(f"zip://d/::{archive}", cache=cache)) == files.rows(65)


def _text(row):
    return row["text"]


def test_decoded_rows_follow_their_file(origin, cache):
    def publish(text):
        url = origin.add("/a.parquet", files.parquet([{"text": text}] * 2))
        return Cached(TableDataset(url, cache=cache, transform=_text), 1)

    old = publish("old")
    assert old[0] == "old"
    new = publish("new")
    assert old[1] == "old" and list(new) == ["new"] * 2
