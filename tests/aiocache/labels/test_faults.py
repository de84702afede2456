"""Faults in label files, met as a user meets them: through a DataLoader, or the command."""

import itertools
import subprocess
import sys
import types

import pytest
from torch.utils.data import DataLoader

from aiocache import FormatError, NotFoundError
from aiocache._formats.text import LONGEST_LINE
from aiocache.datasets import LabelFileDataset, _on_error
from tests.support import ROOT


def test_every_image_missing_under_workers(numbered, origin, cache):
    dataset = LabelFileDataset(numbered(500), cache=cache, on_error="substitute")
    origin.objects.clear()
    with pytest.raises(NotFoundError, match=r"(?s)status 404.*part0\.txt, line 1\..*20 other"):
        next(iter(DataLoader(dataset, batch_size=500, num_workers=1)))
    assert cache.stats().bad_samples == 21


def test_slow_failures_end_the_search_for_a_substitute(numbered, origin, cache, monkeypatch):
    dataset = LabelFileDataset(numbered(50), cache=cache, on_error="substitute")
    origin.objects.clear()
    clock = types.SimpleNamespace(monotonic=itertools.count(0, 11).__next__)
    monkeypatch.setattr(_on_error, "time", clock)
    with pytest.raises(NotFoundError, match="\n3 other samples were tried"):
        dataset[0]


def test_the_longest_line(read):
    label = "x" * (LONGEST_LINE - len("b.jpg\t"))
    assert read(f"a.jpg\tx\nb.jpg\t{label}\n")[1] == ("b.jpg", label)
    with pytest.raises(FormatError, match=r"line 2: .*16 MiB"):
        read(f"a.jpg\tx\nb.jpg\t{label}x\n")


@pytest.mark.parametrize(
    ("content", "cause", "flags"),
    [
        ("a.jpg\t北京\n".encode("gbk"), "--encoding", ["--encoding", "gbk"]),
        ("a.jpg    two words\n", "delimiter '\\t'", ["--delimiter", " "]),
    ],
)
def test_the_command_names_the_line_and_the_way_out(write, origin, content, cause, flags):
    origin.add("/a.jpg", b"pixels")
    line = [sys.executable, "-m", "aiocache", "prefetch", "--labels", write(content)]
    line += ["--data-dir", origin.base]
    refused = subprocess.run(line, capture_output=True, text=True, cwd=ROOT)
    assert refused.returncode == 2
    assert "labels.txt, line 1: " in refused.stderr and cause in refused.stderr
    subprocess.run([*line, *flags], capture_output=True, cwd=ROOT, check=True)
    assert [seen.path for seen in origin.log] == ["/a.jpg"]
