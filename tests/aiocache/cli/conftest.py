import json
import subprocess
import sys

import pytest

from tests.support import ROOT

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


class Command:
    """Runs the real command, in a process of its own, on one cache."""

    def __init__(self, directory):
        self.directory, self.started = directory, []

    def start(self, subcommand, *args, **options):
        line = [sys.executable, "-m", "aiocache", subcommand, "--dir", self.directory, *args]
        options = {**PIPES, "text": True, "cwd": ROOT, "start_new_session": True, **options}
        self.started.append(subprocess.Popen(list(map(str, line)), **options))
        return self.started[-1]

    def __call__(self, *args, status=0, given="", **options):
        """Its stdout and stderr."""
        return self.finish(self.start(*args, **options), status, given)

    def finish(self, process, status=0, given=None):
        out, err = process.communicate(given, timeout=60)
        assert process.returncode == status, (out, err)
        assert "Traceback" not in (err or "")
        return out, err

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options)[0])


@pytest.fixture
def command(directory, monkeypatch, tmp_path_factory):
    # Compiling our modules would take a third of each run.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    runner = Command(directory)
    yield runner
    for process in runner.started:
        with process:
            process.kill()
