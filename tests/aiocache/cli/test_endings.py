"""Signals, deaths, closed pipes and a real terminal."""

import fcntl
import os
import pty
import signal
import struct
import termios
import threading
from pathlib import Path

import pytest

from tests.origin import Reply
from tests.support import KB, shm_files, until


def start_stuck(command, origin, *flags, **options):
    """A prefetch with one object that never comes, and a list on stdin that never ends."""
    url = origin.add("/stuck", b"x", Reply(wait=threading.Event()))
    process = command.start("prefetch", "-", *flags, **options)
    print(url, file=process.stdin, flush=True)
    origin.wait_for(lambda: origin.requests("/stuck"))
    return process


def children(process):
    listed = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
    return [int(pid) for pid in listed.split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def with_ctrl_c():
    """A shell starts background jobs, which may include these tests, with it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly(command, origin, tmp_path, number, processes):
    failures = tmp_path / "failed"
    failures.write_text("earlier")
    flags = "--processes", processes, "--failures", failures, "--quiet"
    process = start_stuck(command, origin, *flags, preexec_fn=with_ctrl_c)
    workers = children(process)
    os.killpg(process.pid, number)
    assert process.wait(30) == 128 + number
    assert process.stderr.read() == "" and "Stopped" in process.stdout.read()
    assert not shm_files(command.directory) and not any(map(is_running, workers))
    assert failures.read_text() == "earlier" and not list(tmp_path.glob("*.partial"))


def test_a_killed_worker_is_an_error(command, origin):
    process = start_stuck(command, origin, "--processes", 2)
    os.kill(children(process)[0], signal.SIGKILL)
    assert "was killed" in command.finish(process, status=2)[1]


def test_workers_end_with_a_killed_parent(command, origin):
    process = start_stuck(command, origin, "--processes", 2)
    workers = children(process)
    assert len(workers) == 2
    process.kill()
    until(lambda: not any(map(is_running, workers)))
    assert process.stderr.read() == ""


def test_a_closed_stdout_ends_a_watch(command):
    process = command.start("stats", "--watch", "--interval", 0.05)
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(30) == 128 + signal.SIGPIPE and process.stderr.read() == ""


def test_a_closed_log_does_not_stop_the_work(command, origin, cache):
    url = origin.add("/a", b"a")
    process = command.start("prefetch", "-")
    process.stderr.close()
    process.stdin.write(f"A title to remark on\n{url}\n")
    process.stdin.close()
    assert process.wait(30) == 0 and cache.contains(url)


@pytest.fixture
def terminal():
    screen, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    yield screen, device
    os.close(screen)
    os.close(device)


def read_until(screen, text):
    shown = b""
    while text not in shown:
        shown += os.read(screen, 4096)
    return shown.decode(errors="replace")


def test_a_terminal_gets_a_bar(command, origin, terminal):
    screen, device = terminal
    release = threading.Event()
    urls = [*origin.add_many(3, KB), origin.add("/slow", b"x", Reply(wait=release))]
    process = command.start("prefetch", *urls, stderr=device)
    shown = read_until(screen, b" 75%|")
    release.set()
    assert "\r" in shown and "3/4" in shown and "/s" in shown and "ETA" in shown
    assert "4 downloaded" in command.finish(process)[0]


@pytest.mark.parametrize(("answer", "status"), [(b"n\n", 1), (b"y\n", 0)])
def test_clear_asks_on_a_terminal(command, cache, terminal, answer, status):
    screen, device = terminal
    cache.put("key", b"value")
    process = command.start("clear", stdin=device, stderr=device)
    read_until(screen, b"Remove 1 entry")
    os.write(screen, answer)
    command.finish(process, status)
    assert (cache.lookup("key") is None) == (answer == b"y\n")
