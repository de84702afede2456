"""A page's Python blocks run in order, as one script, against a loopback origin at `BASE`."""

import json
import re

import pytest

from benchmarks import page as benchmarks_page
from benchmarks.results import Results
from examples._origin import Origin, write_images
from tests.frameworks.jobs import run_together, torchrun
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = json.loads((ROOT / "tests/released/1.0.0-examples.json").read_text())


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.fixture
def run_page(tmp_path):
    (files := tmp_path / "served/files").mkdir(parents=True)
    write_images(files.parent, (96, 64))

    def run(code, *launcher):
        (script := tmp_path / "page.py").write_text(f"BASE = {origin.url!r}\n{code}")
        run_together([([*launcher, script], {"ACCELERATE_USE_CPU": "true"})], files)

    with Origin(files.parent) as origin:
        yield run


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_the_examples_run(page, run_page):
    run_page(code_of(page))


@pytest.mark.parametrize("page", RELEASED)
def test_the_examples_of_the_first_release_still_run(page, run_page):
    run_page("\n".join(RELEASED[page]))


def test_the_training_examples_run_on_two_ranks(run_page):
    run_page(code_of(ROOT / "docs/training.md"), *torchrun())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")
        titles = re.findall(r"^#+ (.*)", text, re.M)
        anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_the_benchmarks_page_is_what_the_results_give():
    assert benchmarks_page.PAGE.read_text() == benchmarks_page.render(Results.load())
