"""Where a log keeps its files: POSIX shared memory, or a folder."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Callable
from typing import Protocol

import posix_ipc

SHM_FOLDER = "/dev/shm"
SHM_PREFIX = "aiocache-"

INDEX, TABLE = "index", "table"
_SEGMENT = re.compile(r"([0-9a-f]{8})\.(seg|bin)")


def segment_name(segment: int) -> str:
    return f"{segment:08x}.seg"


def content_name(segment: int) -> str:
    """The plain file that holds a blob's bytes."""
    return f"{segment:08x}.bin"


class Medium(Protocol):
    #: Whether the files outlast the processes, and so may be found damaged.
    durable: bool

    def open(self, name: str, flags: int = 0) -> int: ...
    def path(self, name: str) -> str: ...
    def names(self) -> list[str]: ...
    def unlink(self, name: str) -> None: ...


def segment_files(medium: Medium) -> dict[str, int]:
    """Segment number by file name, for the files that a log could have made."""
    found = (_SEGMENT.fullmatch(name) for name in medium.names())
    return {match[0]: int(match[1], 16) for match in found if match}


class SharedMedium:
    durable = False

    def __init__(self, name: str) -> None:
        self._prefix = f"{SHM_PREFIX}{name}-"

    def open(self, name: str, flags: int = 0) -> int:
        full = f"/{self._prefix}{name}"
        try:
            fd: int = posix_ipc.SharedMemory(full, flags, mode=0o600).fd
        except posix_ipc.ExistentialError:
            code = errno.EEXIST if flags & os.O_EXCL else errno.ENOENT
            raise OSError(code, os.strerror(code), full) from None
        except OSError as error:  # posix_ipc gives a text and no number.
            code = error.errno or (errno.EMFILE if "files open" in str(error) else errno.ENOSPC)
            raise OSError(code, str(error), full) from None
        except (posix_ipc.Error, MemoryError, ValueError) as error:
            raise OSError(errno.EACCES, str(error), full) from None
        if os.fstat(fd).st_uid != os.geteuid():
            os.close(fd)
            raise PermissionError(errno.EACCES, "It belongs to another user", full)
        return fd

    def path(self, name: str) -> str:
        return f"{SHM_FOLDER}/{self._prefix}{name}"

    def names(self) -> list[str]:
        entries = os.listdir(SHM_FOLDER)
        return [name[len(self._prefix) :] for name in entries if name.startswith(self._prefix)]

    def unlink(self, name: str) -> None:
        with contextlib.suppress(posix_ipc.ExistentialError):
            posix_ipc.unlink_shared_memory(f"/{self._prefix}{name}")


class FolderMedium:
    durable = True

    def __init__(self, folder: str, restore: Callable[[], None]) -> None:
        self._folder = folder
        self._restore = restore

    def open(self, name: str, flags: int = 0) -> int:
        path = self.path(name)
        try:
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
        except FileNotFoundError:
            if not flags & os.O_CREAT:
                raise
            with contextlib.suppress(FileExistsError):
                self._restore()
            return os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES) or flags & os.O_EXCL:
                raise
            try:
                return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
            except FileNotFoundError:
                raise error from None

    def path(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def unlink(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(name))
