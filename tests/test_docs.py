"""A page's Python blocks run in order, as one script, against a loopback origin at `BASE`."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks import page as benchmarks_page
from benchmarks.results import Results
from examples._origin import Origin, jpeg
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path):
    for folder in ("images", "files"):
        (tmp_path / "served" / folder).mkdir(parents=True)
    for number in range(100):
        (tmp_path / f"served/images/{number}.jpg").write_bytes(jpeg(number, (96, 64)))
    with Origin(tmp_path / "served") as origin:
        (script := tmp_path / "page.py").write_text(f"BASE = {origin.url!r}\n{code_of(page)}")
        result = subprocess.run(
            [sys.executable, script],
            cwd=tmp_path / "served/files",
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")
        titles = re.findall(r"^#+ (.*)", text, re.M)
        anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_the_benchmarks_page_is_what_the_results_give():
    assert benchmarks_page.PAGE.read_text() == benchmarks_page.render(Results.load())
