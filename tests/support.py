"""Helpers for tests that need other processes or must wait for something."""

import multiprocessing
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from aiocache.stores.folder import Folder, resolve

ROOT = Path(__file__).parent.parent
KB, MB = 1 << 10, 1 << 20


def until(condition, timeout=20.0):
    """Wait for something that another thread or process is bound to bring about."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def shm_files(directory):
    """What the cache in `directory` has in /dev/shm."""
    return sorted(Path("/dev/shm").glob(f"aiocache-{Folder(resolve(directory)).machine_name()}-*"))


def own_folder(directory):
    return Path(Folder(resolve(directory)).path)


def allocated(paths):
    """Bytes that the files really take."""
    total = 0
    for path in paths:
        try:
            total += path.stat().st_blocks * 512 if path.is_file() else 0
        except FileNotFoundError:
            continue
    return total


def python(code, *args, prefix=(), **options):
    """Start a fresh interpreter on `code`, with pipes for its three streams."""
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        **{
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            **options,
        },
        text=True,
        cwd=ROOT,
    )


def run_python(code, *args, **options):
    """Its output. It must succeed, and leave stderr clean."""
    process = python(code, *args, **options)
    try:
        out, err = process.communicate(timeout=100)
    finally:
        process.kill()
    assert (process.returncode, err) == (0, ""), f"exit {process.returncode}:\n{err}"
    return out


def in_forks(count, work):
    """`work(n)` in `count` forked processes that start together. Returns their results."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(count), context.Queue()

    def main(number):
        barrier.wait(60)
        try:
            results.put((number, work(number)))
        except BaseException as error:
            results.put((number, AssertionError(f"{os.getpid()}: {error!r}")))
            raise

    processes = [context.Process(target=main, args=(n,)) for n in range(count)]
    for process in processes:
        process.start()
    try:
        found = dict(results.get(timeout=100) for _ in processes)
        for process in processes:
            process.join(30)
    finally:
        for process in processes:
            process.kill()
    for value in found.values():
        if isinstance(value, AssertionError):
            raise value
    assert [process.exitcode for process in processes] == [0] * count
    return [found[number] for number in range(count)]
