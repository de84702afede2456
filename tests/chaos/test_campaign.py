"""Short campaigns: the cache passes on every machine, and fails once a safeguard is broken."""

import re
import subprocess
import sys

import pytest

from tests.chaos.settings import BREAKAGES, SETTINGS
from tests.stores.test_mounts import may_mount
from tests.support import ROOT


def campaign(*arguments, start=("tests.chaos", "--seconds=90")):
    command = [sys.executable, "-m", *start, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=115)
    assert not done.stderr, done.stderr
    return done.returncode, done.stdout


def count(summary, name):
    return int(re.search(rf"\b{name}: ([\d,]+)", summary)[1].replace(",", ""))


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_short_campaign_finds_nothing(setting):
    if (SETTINGS[setting].needs_mounts or SETTINGS[setting].drops_root) and not may_mount():
        pytest.skip("this user may not make a private namespace")
    apart = ["--queue-apart"] * SETTINGS[setting].drops_root
    code, summary = campaign(f"--setting={setting}", "--kills=40", "--reads=60000", *apart)
    assert code == 0, summary
    assert all(count(summary, name) for name in ("stops", "files flipped", "plain bodies"))
    assert bool(count(summary, "warnings")) == SETTINGS[setting].needs_mounts


CAUGHT = {
    # Writers that overlap can also give two segments one number, and a reader that maps one and
    # measures the other dies of SIGBUS. A crash can have any cause, so the run goes on past it.
    "lock": ("--damage=0", "wrong bytes"),
    "checksum": ("--damage=30", "wrong bytes"),
    "block-checksum": ("--damage=30", "wrong bytes"),
    "removal": ("", "old value"),
    "check": ("", "old value"),
    "patience": ("--kills=0", "unexpected exception"),
    "budget": ("", "budget overrun"),
    "loans": ("", "budget overrun"),
    "wake-up": ("--patience=6 --kills=0", "hang"),
    "clean-up": ("--patience=3 --kills=0 --reads=1", "left in /dev/shm"),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_safeguard_is_caught(breakage):
    options, findings = CAUGHT[breakage]
    code, summary = campaign(f"--break={breakage}", f"--until={findings}", *options.split())
    assert code == 1 and re.search(f"FOUND ({findings})", summary), summary


def test_targets_that_are_missed_are_a_failure():
    code, summary = campaign("--seconds=0")
    assert code == 1 and "FOUND out of time" in summary


def test_a_short_training_campaign_finds_nothing():
    code, summary = campaign("--kills=12", start=["tests.chaos.training"])
    assert code == 0 and count(summary, "kills") == 12 and "epochs of" in summary, summary


def test_a_job_that_loses_its_state_is_caught():
    code, summary = campaign("--forget", start=["tests.chaos.training"])
    assert code == 1 and "did not come once" in summary, summary
