"""The names of a transfer queue's files.

They are known here because a cache must count what queues have borrowed, and free what dead ones
have left.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from aiocache.stores.log.media import FolderMedium, Medium, SharedMedium

QUEUES, LOCK, LOAN = "queues", "lock", "loan"
CONTENTS = re.compile(r"(block|journal)-[0-9a-f]+|ledger|ledger-draft")
#: Each member of a queue locks one of this many bytes of `LOCK`.
SITES = 1 << 60
#: Starts the name of a named queue's shared memory, so that `leftovers` passes it over.
NAMED = "queue-"
_FOLDER = re.compile(r"named-([0-9a-f]{32})|unnamed-([0-9a-f]{16})")


class Queue(NamedTuple):
    #: That of its shared memory, on this machine.
    name: str
    shared: Medium
    folder: Medium


def memory_name(machine_name: str, digest: str, *, named: bool) -> str:
    return f"{NAMED}{machine_name}-{digest[:32]}" if named else digest[:16]


def folder_name(memory: str) -> str:
    return f"named-{memory[-32:]}" if memory.startswith(NAMED) else f"unnamed-{memory}"


def queues(path: str, machine_name: str) -> list[Queue]:
    """Those in the user's part of a cache folder. A list of /dev/shm would find the open ones too,
    but takes longer with every block."""
    try:
        names = os.listdir(f"{path}/{QUEUES}")
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [
        Queue(name, SharedMedium(name), FolderMedium(f"{path}/{QUEUES}/{match[0]}", lambda: None))
        for match in filter(None, map(_FOLDER.fullmatch, names))
        for name in [memory_name(machine_name, match[1] or match[2], named=bool(match[1]))]
    ]


def contents(medium: Medium) -> list[str]:
    return list(filter(CONTENTS.fullmatch, medium.names()))


def remove_folder(folder: Medium) -> None:
    for name in contents(folder):
        folder.unlink(name)
    remove_bare_folder(folder)


def remove_bare_folder(folder: Medium) -> None:
    for name in (LOAN, LOCK):
        folder.unlink(name)
    with contextlib.suppress(OSError):
        os.rmdir(folder.path(""))
