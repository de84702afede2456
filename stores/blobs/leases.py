"""Local files that stay for the length of a `with` block, whatever the tiers do meanwhile.

A lease is a hard link to a blob's file, or a copy, pinned by its holder. One that is not pinned was
left by a killed process, and whoever takes the next lease removes it. Another host's pins may not
show here, so a name tells which boot made it, and another boot's lease is left alone for a day.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import secrets
import shutil
import time

from aiocache._process.files import File, memory_file
from aiocache.stores.blobs.blob import Blob
from aiocache.stores.ipc import control_block
from aiocache.stores.tiers import Tiers

_NAME = re.compile(r"lease-([0-9a-f]{8})[0-9a-f]{16}(\.[A-Za-z0-9.]{1,16})?")
_SUFFIX = re.compile(r"(\.tar)?\.[A-Za-z0-9]{1,10}$")
_DAY = 86400
_KEPT = "-kept"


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


class KeptPaths:
    """One process's paths that outlast their leases, for as long as the disk's budget allows.

    They are hard links in a folder that goes with one lease, so they take no descriptors. That of a
    blob goes soon after the blob. A small object's is a copy, so it counts twice.
    """

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._anchor: Lease | None = None
        #: By name, oldest first: the bytes that it takes, and whether it is a blob's.
        self._kept = collections.OrderedDict[str, tuple[int, bool]]()
        self._size = 0

    def keep(self, tiers: Tiers, lease: Lease, key: bytes) -> str:
        """The lease's own path, if it cannot be kept."""
        if lease._made is None or (disk := tiers.disk) is None:
            return lease.path
        if self._anchor is None or not os.path.exists(self._anchor.path):
            self._anchor = Lease(tiers, b"", "")
        folder, suffix = self._anchor.path + _KEPT, os.path.basename(lease.path).partition(".")[1:]
        path = f"{folder}/{key.hex()}{''.join(suffix)}"
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            status = os.stat(lease.path)
            if not (os.path.exists(path) and os.path.samestat(status, os.stat(path))):
                os.link(lease.path, f"{path}-new")
                os.replace(f"{path}-new", path)
        except OSError:
            return lease.path
        is_blob = isinstance(lease._held, Blob)
        self._size -= self._kept.pop(path, (0, False))[0]
        self._kept[path] = size, _ = status.st_size * (2 - is_blob), is_blob
        self._size += size
        self._trim(disk.own_budget())
        return path

    def _trim(self, budget: int) -> None:
        while len(self._kept) > 1:
            path, (size, is_blob) = next(iter(self._kept.items()))
            with contextlib.suppress(OSError):
                if self._size <= budget and not (is_blob and os.stat(path).st_nlink == 1):
                    return
                os.unlink(path)
            del self._kept[path]
            self._size -= size

    def release(self) -> None:
        if self._anchor is not None and self.owner == os.getpid():
            shutil.rmtree(self._anchor.path + _KEPT, ignore_errors=True)
            self._anchor.release()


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
            shutil.rmtree(path + _KEPT, ignore_errors=True)
            os.unlink(path)
        file.unlock()
