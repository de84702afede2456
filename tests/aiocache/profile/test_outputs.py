"""The command, the report in a real browser, and the file for Perfetto."""

import collections
import gzip
import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest

from aiocache.profile import _perfetto, watch
from tests.origin import Reply
from tests.support import KB, MB, ROOT, in_forks

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;</td><script>alert(2)</script>日本"


def command(*args, status=0):
    line = [sys.executable, "-m", "aiocache", "profile", *map(str, args)]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture
def job(trace, open_cache, origin, monkeypatch):
    """Two workers read twice through a small cache. The parent waits for an awkward URL."""
    monkeypatch.setenv("RANK", "<i>0</i>")
    urls = list(origin.add_many(40, 50 * KB))
    origin.scripts["/o/0"] = [Reply(status=429)]
    cache = open_cache(memory=0, shared=0, disk=MB)
    in_forks(2, lambda n: [len(cache.get(url)) for url in urls[n::2] * 2])
    origin.always["*"] = Reply(body=b"abc", delay=0.5)
    awkward = f"{origin.base.replace('//', '//me:hunter2@')}/{MARKUP}?X-Amz-Signature=hunter3"
    assert list(watch(map(cache.get, [awkward]))) == [b"abc"]
    cache.close()


def test_the_command(job, trace, tmp_path):
    text = command(trace)
    assert "3 processes, 81 reads" in text and "The loop waited for data" in text
    assert "Change: " in text and f"{trace}/aiocache-report.html" in text
    before = sorted(trace.iterdir())
    found = json.loads(command(trace, "--json", "--out", tmp_path / "new/out"))
    assert sorted(trace.iterdir()) == before  # It does not trace itself.
    assert sorted(found["files"].values()) == sorted(map(str, (tmp_path / "new/out").iterdir()))
    assert found["waiting"]["seconds"] == pytest.approx(sum(found["waiting"]["causes"].values()))
    assert found["waiting"]["seconds"] >= 0.5 and found["findings"][0]["advice"]
    for path in (tmp_path / "new/out").iterdir():
        raw = path.read_bytes()
        assert b"hunter" not in (gzip.decompress(raw) if path.suffix == ".gz" else raw)


def test_the_command_without_a_trace_or_reads(trace, open_cache, tmp_path):
    assert "does not exist" in command(trace, status=2)
    trace.mkdir()
    assert f"AIOCACHE_TRACE={trace}" in command(trace, "--out", tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()
    open_cache().close()
    assert "Nothing was read" in command(trace)


@pytest.fixture
def page():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        sync_playwright = None
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not (chromium and sync_playwright):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{'playwright' if chromium else 'chromium'} is not installed")
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:  # It turns off background networking and updates.
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser.new_page(viewport={"width": 1200, "height": 900})
        browser.close()


def test_the_report_in_a_browser(job, profiled, origin, page):
    profile, heard = profiled(), []
    page.on("request", lambda request: heard.append(request.url))
    for trouble in ("console", "pageerror", "dialog"):
        page.on(trouble, lambda event: heard.append(event))
    page.goto(address := profile.paths["report"].as_uri())

    assert "The loop waited for data" in page.inner_text("#waiting h2")
    assert profile.main.advice in page.inner_text("#waiting")
    assert f"source {profile.metrics.reads['source']} " in page.inner_text("#tiers")
    assert page.inner_text("#hosts td") == origin.base
    assert "1.0 MB (this run)" in page.inner_text("#replay-1")
    assert page.locator("#timeline .lane").count() == 4
    marks = ("#throughput .line.downloaded", "#tiers polygon.source", "#timeline polygon.cache")
    for mark in (*marks, "#replay-1 .line.lru", "#replay-1 .line.epoch"):
        box = page.locator(mark).first.bounding_box()
        chart = page.locator(f"{mark.split()[0]} svg").bounding_box()
        assert 0 < box["width"] <= chart["width"] and 0 < box["height"] <= chart["height"], mark
    fill = page.eval_on_selector("#tiers polygon.source", "mark => getComputedStyle(mark).fill")
    assert fill == "rgb(217, 72, 43)"

    assert MARKUP in page.inner_text("#slowest")
    assert "rank <i>0</i>" in page.text_content("#timeline")
    assert page.locator("script, img, svg i").count() == 0
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert heard == [address]


def perfetto_events(profile):
    by_phase = collections.defaultdict(list)
    for event in json.loads(gzip.decompress(profile.paths["perfetto"].read_bytes()))["traceEvents"]:
        by_phase[event["ph"]].append(event)
    return by_phase


def test_the_perfetto_trace(job, profiled, monkeypatch):
    events = perfetto_events(profile := profiled())
    begun, ended = ({(e["cat"], e["id2"]["local"]): e for e in events[phase]} for phase in "be")
    assert begun.keys() == ended.keys()
    assert all(0 <= begun[id]["ts"] <= ended[id]["ts"] for id in begun)
    requests = [event["args"] for event in events["b"] if event["cat"] == "request"]
    assert sum(each["bytes"] for each in requests) == profile.metrics.downloaded_bytes
    assert any(MARKUP in each["url"] for each in requests)
    assert [event["name"] for event in events["i"]] == ["throttled"]
    assert {event["pid"] for event in events["M"]} == {e["pid"] for e in events["X"] + events["C"]}
    # Perfetto drops spans of one thread that overlap without nesting.
    spans = sorted((e["pid"], e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events["X"])
    assert all(a[:2] != b[:2] or a[3] <= b[2] for a, b in itertools.pairwise(spans))
    [(waited,)] = profile.rows("SELECT sum(seconds) FROM blame")
    assert sum(event["dur"] for event in events["X"]) / 1e6 == pytest.approx(waited, rel=0.01)

    monkeypatch.setattr(_perfetto, "MOST", 5)
    longest = sorted((event["dur"] for event in events["X"]), reverse=True)[:5]
    assert [event["dur"] for event in perfetto_events(profiled())["X"]] == longest
