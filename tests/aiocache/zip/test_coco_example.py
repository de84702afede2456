import subprocess
import sys

from tests.support import ROOT


def test_two_epochs_over_a_coco_style_zip(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, ROOT / "examples/coco.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    first, second = done.stdout.splitlines()
    assert first.startswith("Epoch 1: 300 images with 600 boxes")
    assert 0 < int(first.split()[-2]) <= 300 + 3
    assert second.startswith("Epoch 2: 300 images") and second.endswith(" 0 requests")
