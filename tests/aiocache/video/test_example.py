import subprocess
import sys

from tests.support import ROOT


def test_six_cameras_through_a_dataloader(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, ROOT / "examples/video.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    first, second, held = done.stdout.splitlines()
    assert first.startswith("Epoch 1: 360 frames")
    assert first.endswith(f" {6 + 24} requests")  # One for each index, and one for each GOP.
    assert second.endswith(" 0 requests")
    assert held.endswith("24/120")
