"""The README's first loop, run against the server that it names, and the docs' public modules."""

import importlib
import re
import subprocess
import sys

from tests.support import ROOT, run_python


def test_five_lines_train_and_then_need_no_server(tmp_path):
    readme = (ROOT / "README.md").read_text()
    [code] = re.findall(r'^```python title="train.py"\n(.*?)^```', readme, re.S | re.M)
    assert len([line for line in code.splitlines() if line]) == 5
    command = [sys.executable, ROOT / "examples/serve.py", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert "http://127.0.0.1:8000" in code
            code = code.replace("http://127.0.0.1:8000", url)
            assert run_python(code).split() == ["25"] * 4
        finally:
            server.terminate()
    assert run_python(code).split() == ["25"] * 4


def test_the_table_of_public_names_is_what_the_modules_export():
    section = (ROOT / "docs/api.md").read_text().partition("## What is public")[2]
    rows = re.findall(r"^\| \[?`(aiocache[\w.]*)`.*? \| (.*) \|$", section, re.M)
    assert len(rows) == 13
    for module, names in rows:
        assert set(re.findall(r"`(\w+)`", names)) == set(importlib.import_module(module).__all__)
