"""The README's first loop, run against the server that it names, and the docs' public modules."""

import importlib
import json
import re
import subprocess
import sys

from tests.frameworks.jobs import run_together, torchrun
from tests.support import ROOT


def test_the_first_loop(tmp_path):
    """On one rank, and then on two with no server."""
    readme = (ROOT / "README.md").read_text()
    [code] = re.findall(r'^```python title="train.py"\n(.*?)^```', readme, re.S | re.M)
    assert len([line for line in code.splitlines() if line]) == 6

    def labels(*launcher):
        said = run_together([([*launcher, "train.py"], {})], tmp_path)
        batches = [json.loads(each.replace("'", '"')) for each in re.findall(r"\['.*?'\]", said)]
        assert list(map(len, batches)) == [25] * 4
        return sorted(int(label) for batch in batches for label in batch)

    command = [sys.executable, ROOT / "examples/serve.py", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert "http://127.0.0.1:8000" in code
            (tmp_path / "train.py").write_text(code.replace("http://127.0.0.1:8000", url))
            assert labels() == sorted([*range(10)] * 10)
        finally:
            server.terminate()
    assert labels(*torchrun()) == sorted([*range(10)] * 10)


def test_the_table_of_public_names_is_what_the_modules_export():
    section = (ROOT / "docs/api.md").read_text().partition("## What is public")[2]
    rows = re.findall(r"^\| \[?`(aiocache[\w.]*)`.*? \| (.*) \|$", section, re.M)
    assert len(rows) == 15
    for module, names in rows:
        assert set(re.findall(r"`(\w+)`", names)) == set(importlib.import_module(module).__all__)
