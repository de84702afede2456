"""The names of a transfer queue's files, and removing those of queues that have ended.

They are known here because a cache must not go short of the room that a dead queue borrowed.
"""

from __future__ import annotations

import contextlib
import os
import re

from aiocache.stores import machine
from aiocache.stores.locks import LockFile
from aiocache.stores.media import FolderMedium, Medium

QUEUES, LOCK, LOAN = "queues", "lock", "loan"
CONTENTS = re.compile(r"(block|journal)-[0-9a-f]+|ledger|ledger-draft")
#: Each member of a queue locks one of this many bytes of `LOCK`.
SITES = 1 << 60
_FOLDER = re.compile(r"named-[0-9a-f]{32}|unnamed-[0-9a-f]{16}")


def folders(path: str) -> dict[str, Medium]:
    """The queues in the user's part of a cache folder, by the names of their own folders."""
    try:
        names = os.listdir(f"{path}/{QUEUES}")
    except OSError:
        return {}
    found = filter(_FOLDER.fullmatch, names)
    return {name: FolderMedium(f"{path}/{QUEUES}/{name}", lambda: None) for name in found}


def remove_if_ended(name: str, folder: Medium) -> None:
    """Remove an unnamed queue whose reaper was killed with it."""
    kind, _, memory = name.partition("-")
    with contextlib.suppress(OSError):
        if kind == "unnamed" and machine.abandoned(memory, remove=True) and not _is_in_use(folder):
            remove_folder(folder)


def _is_in_use(folder: Medium) -> bool:
    with contextlib.closing(LockFile(lambda: folder.open(LOCK))) as lock:
        return lock.held_by_others(0, SITES)


def remove_folder(folder: Medium) -> None:
    for name in (*filter(CONTENTS.fullmatch, folder.names()), LOAN, LOCK):
        folder.unlink(name)
    with contextlib.suppress(OSError):
        os.rmdir(folder.path(""))
