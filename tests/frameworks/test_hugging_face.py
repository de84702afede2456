"""Hugging Face `datasets` streams through the cache."""

import gzip
import json

import pandas as pd

from tests.aiocache.test_fsspec import FRAME
from tests.buckets.conftest import gs, hf, setenv  # noqa: F401
from tests.origin import content
from tests.support import KB, python
from tests.zips import zip_of

JOB = """
    import json, sys
    import datasets, torch

    sources, options = json.loads(sys.argv[1]), {"aiocache": {"directory": sys.argv[2]}}
    streams = [
        datasets.load_dataset(
            kind, data_files=f"aiocache://{url}", split="train", streaming=True,
            storage_options=options,
        )
        for kind, url in sources
    ]
    for workers in (0, 1):
        loaders = [torch.utils.data.DataLoader(s, 100, num_workers=workers) for s in streams]
        print([sum(int(batch["n"].sum()) for batch in each) for each in loaders], flush=True)
        sys.stdin.readline()
"""


def test_epoch_2_fetches_no_body(origins, directory, tmp_path, monkeypatch, gs, hf):  # noqa: F811
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hugging-face"))
    web, lines = origins(), FRAME.to_json(orient="records", lines=True).encode()
    wide = pd.DataFrame({"n": range(1000), "bytes": [content(2 * KB, n) for n in range(1000)]})
    for store in (gs, hf):
        for number in range(2):
            store.put(f"data/{number}.parquet", FRAME.to_parquet())
    sources = [
        ("parquet", web.add("/wide.parquet", wide.to_parquet(row_group_size=100))),
        ("json", web.add("/t.jsonl.gz", gzip.compress(lines))),
        ("csv", web.add("/t.zip", zip_of({"t.csv": FRAME.to_csv(index=False)}))),
        ("parquet", f"{gs.root}data/*.parquet"),
        ("parquet", f"{hf.root}data/*.parquet"),
    ]
    servers, sums = (web, gs.api.origin, hf.api.origin), f"{[499_500] * 3 + [999_000] * 2}\n"
    with python(JOB, json.dumps(sources), directory) as job:
        try:
            assert job.stdout.readline() == sums, job.communicate()[1]
            for server in servers:
                assert any(seen.sent for seen in server.log)
                server.log.clear()
            assert job.communicate("\n\n", timeout=100)[0] == sums
        finally:
            job.kill()
    assert [seen.path for server in servers for seen in server.log if seen.sent] == []
