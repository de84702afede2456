"""A small process that outlives a job killed by a signal, to free its shared memory.

A signal handler could not do this: SIGKILL has none, and one for SIGTERM would take the signal from
the user and never run while the main thread is stuck in native code. The reaper waits without
importing anything of ours, and is gone a moment after an ordinary `close`. If it is killed too, the
next process to open any cache cleans up.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys

from aiocache._process.syscalls import F_OFD_GETLK
from aiocache.stores.ipc.control_block import CONTROL, FIRST_MEMBER, MEMBERS, REAPER, Machine
from aiocache.stores.ipc.locks import LockFile
from aiocache.stores.log.media import SharedMedium

_WAIT = f"""
import fcntl, os, struct, sys, time  # aiocache: frees shared memory if the job is killed
fd, query = int(sys.argv[1]), struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, {FIRST_MEMBER}, {MEMBERS}, 0)
while os.fstat(fd).st_nlink:
    if struct.unpack_from("h", fcntl.fcntl(fd, {F_OFD_GETLK}, query))[0] == fcntl.F_UNLCK:
        if os.fstat(fd).st_nlink:
            import json, pkgutil, site
            site.main()
            sys.path[:0] = json.loads(sys.argv[4])
            pkgutil.resolve_name(sys.argv[5])(sys.argv[2], sys.argv[3])
    time.sleep(0.25)
"""
# The shell only detaches the reaper, so that it is nobody's child. Its script is fixed.
_DETACH = 'trap "" INT TERM HUP; "$@" &'


def ensure(machine: Machine, directory: str, reap: str) -> None:
    """`reap` names the function to call with `directory` and the machine's name."""
    if machine.name is None or not sys.executable or getattr(sys, "frozen", False):
        return
    if machine.locks.held_by_others(REAPER):
        return
    medium = SharedMedium(machine.name)
    with (
        contextlib.suppress(OSError),
        contextlib.closing(LockFile(lambda: medium.open(CONTROL))) as held,
    ):
        if held.try_lock(REAPER):
            search = json.dumps(
                [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
            )
            python = [sys.executable, "-P", "-S", "-c", _WAIT]
            arguments = [str(held.fd), directory, machine.name, search, reap]
            subprocess.run(
                ["/bin/sh", "-c", _DETACH, "sh", *python, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[held.fd],
                cwd="/",
                start_new_session=True,
                check=False,
            )
