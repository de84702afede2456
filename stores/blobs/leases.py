"""Local files that stay for the length of a `with` block, whatever the tiers do meanwhile.

A lease is a hard link to a blob's file, or a copy, pinned by its holder. One that is not pinned was
left by a killed process, and whoever takes the next lease removes it. Another host's pins may not
show here, so a name tells which boot made it, and another boot's lease is left alone for a day.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import time

from aiocache._process.files import File, memory_file
from aiocache.stores.blobs.blob import Blob
from aiocache.stores.ipc import control_block
from aiocache.stores.tiers import Tiers

_NAME = re.compile(r"lease-([0-9a-f]{8})[0-9a-f]{16}(\.[A-Za-z0-9.]{1,16})?")
_SUFFIX = re.compile(r"(\.tar)?\.[A-Za-z0-9]{1,10}$")
_DAY = 86400


class Lease:
    """`name` only lends its suffix, which many libraries go by."""

    def __init__(self, tiers: Tiers, content: Blob | bytes, name: str) -> None:
        self._made: str | None = None
        self._owner = os.getpid()
        self._held: object = content
        if isinstance(content, Blob):
            content.check()
        if tiers.disk is not None and not tiers.session.disk_resting():
            try:
                self.path = self._in_folder(tiers, content, name)
                return
            except OSError:
                self.release()
        if isinstance(content, Blob):
            file = content.content
        else:
            file = memory_file()
            file.write(0, content)
        self._held = file
        self.path = f"/proc/{os.getpid()}/fd/{file.fd}"

    def _in_folder(self, tiers: Tiers, content: Blob | bytes, name: str) -> str:
        folder = _folder(tiers)
        os.makedirs(folder, 0o700, exist_ok=True)
        sweep(tiers)
        suffix = _SUFFIX.search(name)
        while True:
            unique = control_block.boot() + secrets.token_hex(8)
            path = f"{folder}/lease-{unique}{suffix[0] if suffix else ''}"
            self._made = path
            if isinstance(content, Blob):
                if content.path is None or content.log is not tiers.disk:
                    raise OSError("its bytes are not in the folder")
                os.link(content.path, path)
                if os.stat(path).st_ino != os.fstat(content.content.fd).st_ino:
                    raise OSError("the folder has been replaced")
                return path
            file = self._held = File(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            if file.pin():  # Else a sweep came between making it and pinning it.
                file.write(0, content)
                return path

    def release(self) -> None:
        if self._made is not None and self._owner == os.getpid():
            with contextlib.suppress(OSError):
                os.unlink(self._made)
        self._made = self._held = None


def _folder(tiers: Tiers) -> str:
    return f"{tiers.session.folder.path}/leases"


def sweep(tiers: Tiers) -> None:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(_folder(tiers))):
            if match := _NAME.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    _remove_if_left(entry.path, match[1])


def _remove_if_left(path: str, boot: str) -> None:
    file, probe = (File(os.open(path, os.O_RDWR | os.O_NOFOLLOW)) for _ in range(2))
    if file.seize():
        pins_show = boot == control_block.boot() and not probe.seize()
        if pins_show or time.time() - os.fstat(file.fd).st_ctime > _DAY:
            os.unlink(path)
        file.unlock()
